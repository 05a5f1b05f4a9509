"""How long and how large the measurements are."""

from dataclasses import dataclass
from pathlib import Path

PERF = Path(__file__).resolve().parent.parent
MIB = 1 << 20
GIB = 1 << 30


@dataclass(frozen=True)
class Plan:
    """Times are in seconds, and sizes in bytes."""

    samples: int = 5
    sample_time: int = 4
    row_warm_up: int = 3
    rocketmq_sends: int = 60
    rocketmq_pulls: int = 40
    java_warm_up: int = 16
    kafka_warm_up: int = 30
    fio_time: int = 2
    fio_size: int = GIB
    memory: int = GIB
    """Kerolox's default."""
    retention_size: int = 8 * GIB
    drains: int = 3
    expiring: int = 10 * GIB
    soak_time: int = 600
    restart_size: int = 30 * GIB
    restart_queues: int = 100_000
    kills: int = 5
    shard_counts: tuple[int, ...] = (1, 2, 4, 8)
    counted_messages: tuple[int, int] = (10_000, 60_000)
    """In the short and the long run under valgrind."""
    disk_share: float = 1.0
    """Of the space that a row needs in a full run."""


FULL = Plan()
QUICK = Plan(
    samples=1,
    sample_time=1,
    row_warm_up=1,
    rocketmq_sends=3,
    rocketmq_pulls=1,
    java_warm_up=1,
    kafka_warm_up=2,
    fio_time=1,
    fio_size=64 * MIB,
    memory=128 * MIB,
    retention_size=GIB,
    drains=1,
    expiring=256 * MIB,
    soak_time=8,
    restart_size=256 * MIB,
    restart_queues=10_000,
    kills=1,
    shard_counts=(1, 2),
    counted_messages=(2_000, 10_000),
    disk_share=0.15,
)
