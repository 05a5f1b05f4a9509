"""Holds each row against its target."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from .. import disk
from ..plan import MIB
from ..results import FLOOR, KAFKA, KEROLOX, ROCKETMQ, THREADS, Json, Row, Sample, middle
from ..rows.access import OPEN
from ..rows.backlog import QUIET
from ..rows.long_run import STALL_MS
from ..rows.shards import SAME

MEMORY_SHARE = 1.1
EXPLAINED_SHARE = 0.5
"""A stall is not the broker's own if a witness was held up for this much of it."""


@dataclass(frozen=True)
class Gauge:
    """One figure of a sample, and how it is shown."""

    read: Callable[[Sample], float]
    pattern: str
    is_cost: bool
    """Less is better."""

    def of(self, row: Row, side: str) -> float:
        return median(map(self.read, row.sides[side]))

    def shown(self, row: Row, side: str) -> str:
        return self.pattern.format(self.of(row, side)) if side in row.sides else ""


def live_rate(sample: Sample) -> float:
    """Where there are readers, only the sends that they keep up with count."""
    return sample.rate if sample.delivered is None else min(sample.rate, sample.delivered)


RATE = Gauge(live_rate, "{:,.0f}/s", is_cost=False)
SEND_P99 = Gauge(lambda sample: sample.latency_us["p99"] / 1e3, "{:,.2f} ms", is_cost=True)
END_TO_END_P99 = Gauge(lambda sample: (sample.end_to_end_us or {})["p99"] / 1e3, "{:,.2f} ms", is_cost=True)
CPU = Gauge(lambda sample: sample.cpu_us or 0, "{:,.1f} µs", is_cost=True)
IDLE_CPU = Gauge(lambda sample: 100 * (sample.cores or 0), "{:.2f}%", is_cost=True)


@dataclass
class Verdict:
    """One line of the table."""

    ours: str = ""
    threads: str = ""
    rocketmq: str = ""
    held_against: str = ""
    ratio: str = ""
    target: str = ""
    attained: float | None = None
    """1 is the target, and more is better."""
    lead: float | None = None
    """How io_uring compares with threads. Above 1, it is better."""
    aspect: str = ""
    """Tells a row's later verdicts from its first."""
    errors: int = 0

    def is_met(self) -> bool | None:
        if self.errors:
            return False
        return None if self.attained is None else self.attained >= 1

    def at_least(self, ratio: float, target: float | None) -> "Verdict":
        self.ratio = f"{ratio:.2f}"
        if target:
            self.target, self.attained = f"≥ {target:g}", ratio / target
        return self

    def at_most(self, ratio: float, target: float | None) -> "Verdict":
        self.ratio = f"{ratio:.2f}"
        if target:
            self.target, self.attained = f"≤ {target:g}", divide(target, ratio)
        return self


def divide(a: float, b: float) -> float:
    return a / b if b else float("inf")


def figures(row: Row, gauge: Gauge) -> Verdict:
    """A verdict with the columns of the brokers filled in."""
    verdict = Verdict(gauge.shown(row, KEROLOX), gauge.shown(row, THREADS), gauge.shown(row, ROCKETMQ))
    if THREADS in row.sides:
        uring, threads = gauge.of(row, KEROLOX), gauge.of(row, THREADS)
        verdict.lead = divide(threads, uring) if gauge.is_cost else divide(uring, threads)
    return verdict


def against(row: Row, side: str, target: float | None, gauge: Gauge) -> Verdict:
    verdict, ratio = figures(row, gauge), divide(gauge.of(row, KEROLOX), gauge.of(row, side))
    verdict.held_against = side if side == ROCKETMQ else f"{side}: {gauge.shown(row, side)}"
    return verdict.at_most(ratio, target) if gauge.is_cost else verdict.at_least(ratio, target)


def threads_share(row: Row, target: float) -> Verdict:
    verdict = Verdict(threads=RATE.shown(row, THREADS), held_against="io_uring", aspect="on threads")
    return verdict.at_least(divide(RATE.of(row, THREADS), RATE.of(row, KEROLOX)), target)


def guarded(row: Row, target: float) -> list[Verdict]:
    """The load signs and encrypts on the same CPUs, so the share may also be reached by the broker's own CPU."""
    verdict, by_cpu = against(row, OPEN, target, RATE), divide(CPU.of(row, OPEN), CPU.of(row, KEROLOX))
    verdict.ratio += f"; by CPU {by_cpu:.2f}"
    verdict.attained = max(verdict.attained or 0, by_cpu / target)
    return [verdict]


def of_disk(row: Row, target: float) -> list[Verdict]:
    """fio's bytes become messages by what one takes in the log, so reading more than is needed gains nothing."""
    verdict, most = figures(row, RATE), median(row.fio[disk.READS]) / float(row.facts["stored_bytes"])
    verdict.held_against = f"fio: {most:,.0f}/s"
    return [verdict.at_least(divide(RATE.of(row, KEROLOX), most), target)]


def disk_share(row: Row) -> float | None:
    """What Kerolox moved, as a share of what fio did. Rows that wait for single syncs have none."""
    for job, rates in row.fio.items():
        if job != disk.SYNCED_4K and KEROLOX in row.sides:
            return (middle(row.sides[KEROLOX], "read" if job == disk.READS else "written") or 0) / median(rates)
    return None


def worst_tail(row: Row, target: float) -> list[Verdict]:
    """For an event that happens once, and may span several samples."""
    worst = max(map(SEND_P99.read, row.sides[KEROLOX]))
    verdict = Verdict(SEND_P99.pattern.format(worst), held_against=f"{QUIET}: {SEND_P99.shown(row, QUIET)}")
    return [verdict.at_most(divide(worst, SEND_P99.of(row, QUIET)), target)]


def idle(row: Row, percent: float) -> list[Verdict]:
    verdict, most = figures(row, IDLE_CPU), max(IDLE_CPU.of(row, side) for side in row.sides)
    verdict.target, verdict.attained, verdict.lead = f"≤ {percent:g}% of a core", divide(percent, round(most, 2)), None
    return [verdict]


def culprit(stall: Json) -> str:
    for witness in "machine", "disk":
        if stall[f"{witness}_ms"] >= EXPLAINED_SHARE * stall["wait_ms"]:
            return witness
    return KEROLOX


def long_run(row: Row) -> list[Verdict]:
    facts = row.facts
    own = [stall["wait_ms"] for stall in facts["stalls"] if culprit(stall) == KEROLOX]
    stalls = Verdict(
        f"{len(own)} in {facts['seconds']:.0f} s" + (f", up to {max(own):,} ms" if own else ""),
        held_against=f"the disk's or the machine's: {len(facts['stalls']) - len(own)}",
        target=f"none over {STALL_MS} ms",
        attained=STALL_MS / max(own) if own else float("inf"),
        aspect="stalls",
    )
    peak, budget = facts["peak_memory"] / MIB, facts["memory"] / MIB
    memory = Verdict(f"{peak:,.0f} MiB", held_against=f"`--memory`: {budget:,.0f} MiB", aspect="peak memory")
    return [stalls, memory.at_most(peak / budget, MEMORY_SHARE)]


def restart(row: Row, seconds: float) -> list[Verdict]:
    times = row.facts["serving"]
    ours = f"{median(times):.2f} s (most: {max(times):.2f} s)"
    return [Verdict(ours, target=f"≤ {seconds:g} s", attained=divide(seconds, max(times)))]


def shards(row: Row, target: float) -> list[Verdict]:
    one, *_, most = row.facts[SAME]
    return [Verdict(f"{most:,}", held_against=f"1 shard: {one:,}").at_most(divide(most, one), target)]


def fetched(row: Row, share: float) -> list[Verdict]:
    read, whole = row.facts["fetched_bytes"] / MIB, row.facts["log_bytes"] / MIB
    return [Verdict(f"{read:,.1f} MiB", held_against=f"the log: {whole:,.0f} MiB").at_most(read / whole, share)]


def growth(row: Row, target: float) -> list[Verdict]:
    verdicts = []
    for aspect, fact, unit, size in ("memory", "resident", "MiB", MIB), ("start", "ready", "ms", 0.001):
        small, large = (figure / size for figure in row.facts[fact])
        verdict = Verdict(f"{large:,.0f} {unit}", held_against=f"a tenth: {small:,.0f} {unit}", aspect=aspect)
        verdicts.append(verdict.at_most(divide(large, small), target))
    return verdicts


def errors(row: Row) -> int:
    """Kerolox's. With any, no target is met."""
    own = [sample for side, samples in row.sides.items() if side not in (ROCKETMQ, KAFKA, FLOOR) for sample in samples]
    return sum(sample.errors for sample in own) + int(row.facts.get("drain_errors", 0))
