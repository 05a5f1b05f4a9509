"""The rows: how each is measured, what it needs, and its target."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from . import disk
from .report import verdict
from .report.verdict import Verdict
from .results import Row
from .rig import Rig
from .rows import access, backlog, expiry, java, kafka, replicated, restart, sends, shards, soak

ASYNC, SYNC = "ASYNC_FLUSH", "SYNC_FLUSH"
ROCKETMQ_WARM_UP_GB = 5
NO_TARGET = partial(verdict.throughput, times=None)


@dataclass(frozen=True)
class Entry:
    title: str
    measure: Callable[[Rig, Row], None]
    judge: Callable[[Row], list[Verdict]]
    gb: float = 11
    """Of disk while it runs, apart from what RocketMQ holds."""
    rocketmq: str | None = None
    """The mode of the RocketMQ that it shares with its neighbours."""
    rocketmq_gb: float = 0
    """What it adds to that RocketMQ's store."""
    peer: str | None = None
    """The folder whose `serve` it needs."""


def send_row(title: str, workload: str, times: float, rocketmq_gb: float, stages: bool = False) -> Entry:
    measure = partial(sends.against_rocketmq, workload=workload, stages=stages)
    return async_row(title, measure, partial(verdict.throughput, times=times), rocketmq_gb)


def async_row(
    title: str, measure: Callable[[Rig, Row], None], judge: Callable[[Row], list[Verdict]], rocketmq_gb: float
) -> Entry:
    return Entry(title, measure, judge, rocketmq=ASYNC, rocketmq_gb=rocketmq_gb, peer="rocketmq")


TABLE = {
    "in-flight-1024": send_row("1,024 in flight", "in-flight-1024", 6, 2, stages=True),
    "small": send_row("128 bytes, 1,024 in flight", "small-128", 10, 1),
    "in-flight-64": send_row("64 in flight", "in-flight-64", 2, 1),
    "batch": send_row("Batches of 32", "batch-32", 2, 6),
    "open-loop": async_row(
        "Open loop at 10,000/s", sends.open_loop, partial(verdict.tails, times=0.5, end_to_end=True), 1
    ),
    "open-loop-one-cpu": async_row(
        "Open loop, all on one vCPU",
        partial(sends.open_loop, one_cpu=True),
        partial(verdict.tails, times=None, end_to_end=True),
        1,
    ),
    "java": async_row("Stock Java producer", java.stock_producer, partial(verdict.cpu, times=0.25), 2),
    "backlog": async_row("Backlog from disk, 32 a pull", backlog.drain, partial(verdict.throughput, times=1.5), 6),
    "in-flight-1": Entry(
        "1 in flight",
        partial(sends.against_rocketmq, workload="in-flight-1", mode=SYNC, job=disk.SYNCED_4K, stages=True),
        partial(verdict.throughput, times=2),
        rocketmq=SYNC,
        peer="rocketmq",
    ),
    "kafka": Entry(
        "Batches of 32, against Kafka", kafka.batches, partial(verdict.throughput, times=1.5), 35, peer="kafka"
    ),
    "recycled": Entry("Batches of 32, into reused segments", sends.recycled_batches, verdict.of_disk),
    "queues": Entry("10,000 queues", sends.many_queues, partial(verdict.throughput, times=0.8)),
    "beside-drain": Entry("10,000/s beside a drain", backlog.sends_beside_drain, partial(verdict.tails, times=2)),
    "beside-expiry": Entry("10,000/s as 10 GiB expire", expiry.at_once, partial(verdict.worst_tail, times=2), 15),
    "ten-minutes": Entry("Ten minutes flat out", soak.flat_out, verdict.soak),
    "restart": Entry("Restart after `kill -9`", restart.after_kill, partial(verdict.restart, seconds=5), 42),
    "replicated": Entry("Two synced copies", replicated.two_copies, NO_TARGET, 25, peer="rocketmq"),
    "accounts": Entry("1,024 in flight, signed", partial(access.accounts, tls=False), NO_TARGET, 22),
    "tls": Entry("1,024 in flight, signed and by TLS", partial(access.accounts, tls=True), NO_TARGET, 22),
    "peer-tls": Entry("Two synced copies, by `--peer-tls`", access.encrypted_links, NO_TARGET, 25),
    "shards": Entry("Instructions a message, by shards", shards.instructions, verdict.shards, 1),
}
"""In the order in which they run."""


def disk_needs(entries: list[Entry]) -> tuple[float, float]:
    """The most bytes that these rows take, and the most while RocketMQ runs."""
    store = ROCKETMQ_WARM_UP_GB + sum(entry.rocketmq_gb for entry in entries)
    needs = [(entry.gb + (store if entry.rocketmq == ASYNC else 0), entry.peer) for entry in entries]
    return 1e9 * max(gb for gb, _ in needs), 1e9 * max((gb for gb, peer in needs if peer == "rocketmq"), default=0)
