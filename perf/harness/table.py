"""The rows: how each is measured, what it needs, and its target."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from . import disk, isolated
from .report import verdict
from .report.verdict import CPU, END_TO_END_P99, RATE, SEND_P99, Gauge, Verdict
from .results import FLOOR, KAFKA, ROCKETMQ, Row
from .rig import Rig
from .rows import (
    access,
    backlog,
    expiry,
    idle,
    java,
    kafka,
    leases,
    long_run,
    migration,
    new_log,
    outside,
    replicated,
    restart,
    sends,
    shards,
    tenants,
    tier,
)

Judge = Callable[[Row], list[Verdict]]


@dataclass(frozen=True)
class Entry:
    title: str
    measure: Callable[[Rig, Row], None]
    judge: Judge
    gb: float = 10
    """Of disk while it runs, RocketMQ's included."""
    peer: str | None = None
    """The folder whose `serve` it needs."""
    shares_rocketmq: bool = False
    """Such rows run first, so that one RocketMQ is warmed up for them all."""


def against(side: str, target: float | None, gauge: Gauge = RATE) -> Judge:
    return lambda row: [verdict.against(row, side, target, gauge)]


def rocketmq_row(title: str, measure: Callable[[Rig, Row], None], judge: Judge, gb: float = 16) -> Entry:
    return Entry(title, measure, judge, gb, "rocketmq", shares_rocketmq=True)


def isolated_row(title: str, measure: Callable[[Rig, Row], None], judge: Judge, gb: float = 10) -> Entry:
    return Entry(title, partial(isolated.run, measure), judge, gb, "rocketmq")


def floor_row(title: str, workload: str, judge: Judge, job: str = disk.SYNCED_1M) -> Entry:
    return rocketmq_row(title, partial(sends.against_floor, workload=workload, job=job), judge)


def busiest(row: Row) -> list[Verdict]:
    return [verdict.against(row, FLOOR, 0.75, RATE), verdict.threads_share(row, 0.75)]


TABLE = {
    "in-flight-1024": floor_row("1,024 in flight", "in-flight-1024", busiest),
    "small": floor_row("The same, 128 bytes", "small-128", against(FLOOR, 0.65)),
    "in-flight-64": floor_row("64 in flight", "in-flight-64", against(FLOOR, 0.9)),
    "connections-256": floor_row("256 connections, one in flight each", "connections-256", against(FLOOR, 0.9)),
    "connections-5000": floor_row("5,000 connections, one in flight each", "connections-5000", against(FLOOR, 0.9)),
    "in-flight-1": floor_row("One in flight", "in-flight-1", against(FLOOR, 0.85), disk.SYNCED_4K),
    "open-loop": floor_row(
        "Open loop at 10,000/s, send p99", "open-10000", against(FLOOR, 1.2, SEND_P99), disk.SYNCED_4K
    ),
    "accounts": Entry("Signed", access.signed, partial(verdict.guarded, target=0.8)),
    "tls": Entry("Signed and by TLS", access.signed_and_encrypted, partial(verdict.guarded, target=0.7)),
    "replicated": isolated_row(
        "Two synced copies, RocketMQ's too", replicated.two_copies, against(replicated.STANDALONE, 0.55), 20
    ),
    "backlog": rocketmq_row("Backlog from disk, 32 a pull", backlog.drain, partial(verdict.of_disk, target=0.5)),
    "groups": rocketmq_row("Sends that three groups read live", sends.beside_readers, against(sends.NO_READERS, 0.5)),
    "shards": Entry("Instructions a message, 8 shards", shards.instructions, partial(verdict.shards, target=1.2), 2),
    "timers": Entry("Sends beside 5 million timers", new_log.beside_timers, against(new_log.NO_TIMERS, 0.9), 20),
    "idle": Entry("CPU of an idle broker", idle.after_load, partial(verdict.idle, percent=0.1), 2),
    "open-messaging": rocketmq_row("OpenMessaging benchmark", outside.open_messaging, against(ROCKETMQ, None)),
    "java": rocketmq_row("Stock Java producer, CPU a message", java.stock_producer, against(ROCKETMQ, 0.25, CPU)),
    "grpc-send": isolated_row("gRPC, CPU a send", leases.grpc_sends, against(ROCKETMQ, 0.2, CPU)),
    "grpc-lease": isolated_row(
        "gRPC, CPU a message received and acknowledged", leases.grpc_leases, against(ROCKETMQ, 0.2, CPU)
    ),
    "pop": Entry("Leases by remoting, 32 a receive", leases.pops, against(leases.PULLS, 0.5)),
    "end-to-end": rocketmq_row(
        "Open loop at 10,000/s, end-to-end p99",
        partial(sends.against_rocketmq, workload="end-to-end-10000", job=disk.SYNCED_4K),
        against(ROCKETMQ, 0.5, END_TO_END_P99),
    ),
    "batch": rocketmq_row("Batches of 32", partial(sends.against_rocketmq, workload="batch-32"), against(ROCKETMQ, 2)),
    "kafka": Entry("Batches of 32, against Kafka", kafka.batches, against(KAFKA, 1.5), 18, "kafka"),
    "new-log": Entry("1,024 in flight, into a new log", new_log.against_reused, against(new_log.REUSED, None)),
    "queues": Entry("10,000 queues", sends.many_queues, against(sends.FEW_QUEUES, 0.8)),
    "peer-tls": Entry("Two copies, by `--peer-tls`", access.encrypted_links, against(access.OPEN, None), 18),
    "beside-drain": Entry(
        "10,000/s beside a drain, send p99", backlog.sends_beside_drain, against(backlog.QUIET, 2, SEND_P99)
    ),
    "beside-expiry": Entry("10,000/s as 5 GiB expire, send p99", expiry.at_once, partial(verdict.worst_tail, target=2)),
    "beside-quota": Entry(
        "10,000/s beside a slowed account, send p99", tenants.beside_slowed, against(backlog.QUIET, 2, SEND_P99)
    ),
    "migration": isolated_row("A migration's copy, against a drain", migration.copy, against(ROCKETMQ, None)),
    "tier-sends": Entry("1,024 in flight, with a tier", tier.sends, against(tier.NO_TIER, 0.85), 20),
    "tier-tail": Entry("10,000/s beside an upload, send p99", tier.tail, against(backlog.QUIET, 2, SEND_P99)),
    "tier-replay": Entry("Backlog from a tier 30 ms away", tier.replay, against(tier.LOCAL, 0.5), 14),
    "tier-small": Entry("Bytes fetched for 1% of the log", tier.small_topic, partial(verdict.fetched, share=0.05)),
    "tier-growth": Entry("A tier ten times the size", tier.growth, partial(verdict.growth, target=1.2)),
    "long-run": Entry("The long run", long_run.flat_out, verdict.long_run),
    "restart": Entry("Restart after `kill -9`, 10 GiB", restart.after_kill, partial(verdict.restart, seconds=5), 20),
}
"""In the order of the report."""


def running_order(names: list[str]) -> list[str]:
    return sorted(names, key=lambda name: not TABLE[name].shares_rocketmq)


def disk_needs(entries: list[Entry]) -> tuple[float, float]:
    """The most bytes that these rows take, and the most while RocketMQ runs."""
    with_rocketmq = [entry.gb for entry in entries if entry.peer == "rocketmq"]
    return 1e9 * max(entry.gb for entry in entries), 1e9 * max(with_rocketmq, default=0)
