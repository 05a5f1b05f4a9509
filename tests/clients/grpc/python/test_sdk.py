"""The stock Python SDK against the broker at $ENDPOINT. `../run` has made the topics and the groups."""

import contextlib
import io
import os
import queue
import re
import time
import unittest
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from rocketmq import (
    ClientConfiguration,
    ConsumeResult,
    Credentials,
    FilterExpression,
    Message,
    MessageListener,
    Producer,
    PushConsumer,
    SimpleConsumer,
    TransactionChecker,
    TransactionResolution,
)
from rocketmq.grpc_protocol import FilterType
from rocketmq.v5.util import Misc

# The SDK would find its own address by aiming a socket at a public one.
Misc._Misc__LOCAL_IP = "127.0.0.1"

ENDPOINT = os.environ["ENDPOINT"]
ACCESS_KEY = os.environ.get("KEROLOX_ACCESS_KEY", "")
CONFIG = ClientConfiguration(ENDPOINT, Credentials(ACCESS_KEY, os.environ.get("KEROLOX_SECRET", "")))
ON_ROCKETMQ = "ON_ROCKETMQ" in os.environ
PATIENCE_SECONDS = 60

Client = TypeVar("Client", Producer, SimpleConsumer, PushConsumer)


def message(topic: str, body: str, **fields: object) -> Message:
    made = Message()
    made.topic, made.body = topic, body.encode()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def deliveries(consumer: SimpleConsumer) -> Iterator[Message]:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        yield from consumer.receive(1, 30)
    raise TimeoutError("no message has come")


class CommitAll(TransactionChecker):
    def check(self, half: Message) -> TransactionResolution:
        return TransactionResolution.COMMIT


class Listener(MessageListener):
    """Notes the body, the attempt and the time of each delivery, and fails those that `fails` picks."""

    def __init__(self, fails: Callable[[bytes], bool]) -> None:
        self.fails = fails
        self.seen: queue.Queue[tuple[bytes, int, float]] = queue.Queue()

    def consume(self, delivered: Message) -> ConsumeResult:
        self.seen.put((delivered.body, delivered.delivery_attempt, time.monotonic()))
        return ConsumeResult.FAILURE if self.fails(delivered.body) else ConsumeResult.SUCCESS

    def take(self, count: int) -> list[tuple[bytes, int, float]]:
        return [self.seen.get(timeout=PATIENCE_SECONDS) for _ in range(count)]


class SdkTest(unittest.TestCase):
    def started(self, client: Client) -> Client:
        client.startup()
        self.addCleanup(client.shutdown)
        return client

    def producer(self, topic: str) -> Producer:
        return self.started(Producer(CONFIG, (topic,), CommitAll()))

    def consumer(self, topic: str, wanted: FilterExpression | None = None) -> SimpleConsumer:
        group = topic.replace("%DLQ%", "dead-")
        consumer = self.started(SimpleConsumer(CONFIG, group, {topic: wanted or FilterExpression()}, 5))
        if ON_ROCKETMQ:
            # The SDK does not wait for its settings to arrive, and RocketMQ fails a receive without them.
            time.sleep(1)
        return consumer

    def acknowledged_bodies(self, topic: str, count: int) -> list[bytes]:
        consumer, bodies = self.consumer(topic), []
        for _, delivered in zip(range(count), deliveries(consumer), strict=False):
            consumer.ack(delivered)
            bodies.append(delivered.body)
        return bodies

    def test_a_message_that_passes_the_filter_arrives_with_its_fields(self) -> None:
        producer = self.producer("python-fields")
        producer.send_async(message("python-fields", "unwanted", tag="paid")).result()
        wanted = message("python-fields", "héllo", tag="paid", keys="order-1")
        wanted.add_property("region", "eu")
        receipt = producer.send(wanted)
        consumer = self.consumer("python-fields", FilterExpression("region = 'eu'", FilterType.SQL))
        got = next(deliveries(consumer))
        self.assertEqual((got.body.decode(), got.tag, got.keys), ("héllo", "paid", {"order-1"}))
        self.assertEqual((got.message_id, got.properties["region"], got.corrupted), (receipt.message_id, "eu", False))
        consumer.ack(got)

    def test_a_lease_that_is_cut_short_returns_as_the_next_attempt(self) -> None:
        self.producer("python-lease").send(message("python-lease", "again"))
        consumer = self.consumer("python-lease")
        first = next(deliveries(consumer))
        consumer.change_invisible_duration(first, 1)
        second = next(deliveries(consumer))
        self.assertEqual((first.delivery_attempt, second.delivery_attempt, second.body), (1, 2, b"again"))
        consumer.ack(second)

    def test_a_timer_fires_unless_it_is_recalled(self) -> None:
        producer, due = self.producer("python-delay"), int(time.time()) + 5
        receipt = producer.send(message("python-delay", "recalled", delivery_timestamp=due))
        self.assertEqual(producer.recall_message("python-delay", receipt.recall_handle), receipt.message_id)
        producer.send(message("python-delay", "kept", delivery_timestamp=due + 2))
        self.assertEqual(self.acknowledged_bodies("python-delay", 1), [b"kept"])
        self.assertGreaterEqual(time.time(), due + 1)

    def test_a_transaction_is_delivered_if_its_producer_or_its_checker_commits(self) -> None:
        producer = self.producer("python-transaction")
        transactions = {body: producer.begin_transaction() for body in ["rolled back", "committed", "checked"]}
        for body, transaction in transactions.items():
            producer.send(message("python-transaction", body), transaction)
        transactions["rolled back"].rollback()
        transactions["committed"].commit()
        self.assertCountEqual(self.acknowledged_bodies("python-transaction", 2), [b"committed", b"checked"])

    def test_a_push_consumer_retries_by_the_groups_policy_until_the_dead_letter(self) -> None:
        self.producer("python-retry").send(message("python-retry", "poison"))
        listener = Listener(lambda _: True)
        self.started(PushConsumer(CONFIG, "python-retry", listener, {"python-retry": FilterExpression()}))
        seen = listener.take(3)
        self.assertEqual([attempt for _, attempt, _ in seen], [1, 2, 3])
        self.assertGreater(seen[1][2] - seen[0][2], 1.9)
        self.assertEqual(self.acknowledged_bodies("%DLQ%python-retry", 1), [b"poison"])

    def test_an_orderly_group_goes_on_only_after_the_dead_letter(self) -> None:
        producer = self.producer("python-fifo")
        for body in ["first", "poison", "last"]:
            producer.send(message("python-fifo", body, message_group="account-1"))
        listener = Listener(lambda body: body == b"poison")
        self.started(PushConsumer(CONFIG, "python-fifo", listener, {"python-fifo": FilterExpression()}))
        self.assertEqual([body for body, _, _ in listener.take(5)], [b"first", *[b"poison"] * 3, b"last"])
        self.assertEqual(self.acknowledged_bodies("%DLQ%python-fifo", 1), [b"poison"])

    @unittest.skipUnless(ACCESS_KEY, "there are no accounts")
    def test_a_wrong_secret_is_refused(self) -> None:
        producer = self.started(Producer(ClientConfiguration(ENDPOINT, Credentials(ACCESS_KEY, "wrong"))))
        with self.assertRaisesRegex(Exception, "failed to fetch"):
            producer.send(message("python-fields", "forged"))
        # The SDK only logs the cause.
        self.assertIn("the secret is wrong", (Path.home() / "logs/rocketmq_python/rocketmq_client.log").read_text())

    @unittest.skipIf(ACCESS_KEY or ON_ROCKETMQ, "it needs a new broker without accounts")
    def test_the_example_in_the_guide_runs(self) -> None:
        guide = (Path(__file__).parents[4] / "docs/guides/grpc.md").read_text()
        example = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)[0]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(example.replace("127.0.0.1:8081", ENDPOINT), {})
        self.assertEqual(printed.getvalue(), "b'hello'\n")


if __name__ == "__main__":
    unittest.main(verbosity=2)
