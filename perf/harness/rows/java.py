"""The broker's CPU under the stock Java producer."""

import json
from contextlib import ExitStack
from functools import partial

from .. import brokers, disk
from ..brokers import Broker
from ..plan import PERF
from ..process import Child, Failure, running, usage
from ..results import Row, Sample
from ..rig import Rig

PATIENCE_SECONDS = 60


def stock_producer(rig: Rig, row: Row) -> None:
    theirs = rig.rocketmq("ASYNC_FLUSH")
    with rig.kerolox() as ours, brokers.folder(rig.scratch / "producer") as home, ExitStack() as producers:
        sides = {}
        for broker in ours, theirs:
            # This makes the topic, and says what the workload is.
            _, run = rig.load(broker, "in-flight-1024").play("--duration=100ms")
            command = ["java", "-cp", f"{PERF}/rocketmq/target/lib/*", f"-Duser.home={home}"]
            command += ["-Drmq.logback.configurationFile=rmq.client.logback.xml", f"{PERF}/rocketmq/Producer.java"]
            command += [broker.address, *(str(run[name]) for name in ("topic", "body_bytes", "in_flight"))]
            producer = producers.enter_context(running(command, home / f"producer to {broker.label}.log"))
            sample(producer, broker, rig.plan.java_warm_up)
            sides[broker.label] = partial(sample, producer, broker, rig.plan.sample_time)
        rig.fio(row, disk.SYNCED_1M, ours, theirs)
        rig.take_turns(row, sides, [ours, theirs])


def sample(producer: Child, broker: Broker, seconds: int) -> Sample:
    before = usage(broker.pid)
    producer.tell(str(seconds))
    sent = json.loads(producer.line(seconds + PATIENCE_SECONDS))
    used = usage(broker.pid).since(before)
    if not sent["messages"]:
        raise Failure(f"the Java producer got no send through to {broker.label}")
    return Sample(
        rate=round(sent["messages"] / sent["seconds"]),
        latency_us=sent["latency_us"],
        errors=sent["errors"],
        cpu_us=round(used.cpu_seconds * 1e6 / sent["messages"], 2),
        written=round(used.written / sent["seconds"]),
    )
