"""How long and how large the measurements are."""

from dataclasses import dataclass
from pathlib import Path

PERF = Path(__file__).resolve().parent.parent
MIB = 1 << 20
GIB = 1 << 30


@dataclass(frozen=True)
class Plan:
    """Times are in seconds, and sizes in bytes. docs/reference/performance.md quotes the defaults."""

    samples: int = 5
    few_samples: int = 3
    """For the rows whose samples take long, or whose margin is wide."""
    sample_time: float = 1.5
    sample_warm_up: float = 0.25
    """It keeps new connections out of each sample."""
    row_warm_up: float = 1.5
    rocketmq_sends: int = 60
    rocketmq_pulls: int = 40
    proxy_warm_up: int = 90
    java_warm_up: int = 16
    kafka_warm_up: int = 30
    outside_warm_up: int = 2
    outside_samples: int = 3
    """The OpenMessaging benchmark's warm-up and samples are counted in its reports, which come every 10 s."""
    fio_time: int = 1
    fio_size: int = GIB
    memory: int = GIB
    """Kerolox's default."""
    retention_size: int = 2 * GIB
    backlog: int = 3 * GIB
    copied: int = GIB
    leased: int = 512 * MIB
    leased_by_grpc: int = 48 * MIB
    new_log: int = 1536 * MIB
    """The bodies of one sample that runs without retention."""
    timers: int = 5_000_000
    expiring: int = 5 * GIB
    idle_time: int = 10
    tier_sample_time: float = 4
    """Long enough for several segments to be uploaded."""
    tiered: int = 512 * MIB
    """The smaller of two tiers. The other has ten times as much."""
    long_run_time: int = 60
    restart_size: int = 10 * GIB
    restart_queues: int = 100_000
    shard_counts: tuple[int, ...] = (1, 8)
    counted_messages: tuple[int, int] = (10_000, 60_000)
    """In the short and the long run under valgrind."""
    disk_share: float = 1.0
    """Of the space that a row needs in a full run."""
    is_quick: bool = False


FULL = Plan()
QUICK = Plan(
    samples=1,
    few_samples=1,
    sample_time=0.5,
    sample_warm_up=0.1,
    row_warm_up=0.3,
    rocketmq_sends=3,
    rocketmq_pulls=1,
    proxy_warm_up=3,
    java_warm_up=1,
    kafka_warm_up=2,
    outside_warm_up=0,
    outside_samples=1,
    fio_size=64 * MIB,
    memory=256 * MIB,
    retention_size=512 * MIB,
    backlog=64 * MIB,
    copied=32 * MIB,
    leased=16 * MIB,
    leased_by_grpc=2 * MIB,
    new_log=32 * MIB,
    timers=20_000,
    expiring=256 * MIB,
    idle_time=2,
    tier_sample_time=0.5,
    tiered=32 * MIB,
    long_run_time=8,
    restart_size=128 * MIB,
    restart_queues=10_000,
    shard_counts=(1, 2),
    counted_messages=(2_000, 10_000),
    disk_share=0.2,
    is_quick=True,
)
