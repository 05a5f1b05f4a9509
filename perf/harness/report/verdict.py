"""Holds each row against its target."""

from dataclasses import dataclass
from statistics import median

from .. import disk
from ..plan import MIB
from ..results import KEROLOX, Json, Row, Sample, middle
from ..rows.shards import GROWING, SAME
from ..rows.soak import STALL_MS

DISK_SHARE = 0.85
MEMORY_SHARE = 1.1
EXPLAINED_SHARE = 0.5
"""A stall is not the broker's own if a witness was held up for this much of it."""


@dataclass
class Verdict:
    ours: str
    theirs: str = ""
    ratio: float | None = None
    target: str = "none"
    met: bool | None = None
    attained: float | None = None
    """1 is the target, and more is better."""
    aspect: str = ""
    """Tells the verdicts of one row apart."""


def figure(samples: list[Sample], name: str, percentile: str | None = None) -> float:
    return middle(samples, name, percentile) or 0.0


def divide(a: float, b: float) -> float:
    return a / b if b else float("inf")


def other_side(row: Row) -> tuple[str, list[Sample]]:
    return next((label, samples) for label, samples in row.sides.items() if label != KEROLOX)


def disk_rate(row: Row) -> float:
    """The messages a second that fio's figure stands for. With one in flight, each needs a sync of its own."""
    job, rates = next(iter(row.fio.items()))
    return median(rates) / (4096 if job == disk.SYNCED_4K else float(row.facts["stored_bytes"]))


def throughput(row: Row, times: float | None) -> list[Verdict]:
    label, others = other_side(row)
    ours, theirs = figure(row.sides[KEROLOX], "rate"), figure(others, "rate")
    verdict = Verdict(f"{ours:,.0f}/s", f"{theirs:,.0f}/s ({label})", divide(ours, theirs))
    if times:
        by_peer, by_disk = times * theirs, DISK_SHARE * disk_rate(row)
        bounds = [f"{times:g}×: {by_peer:,.0f}/s", f"{DISK_SHARE:.0%} of fio: {by_disk:,.0f}/s"]
        applies, other = bounds if by_peer <= by_disk else reversed(bounds)
        verdict.target = f"**{applies}** ({other})"
        verdict.attained = divide(ours, min(by_peer, by_disk))
        verdict.met = verdict.attained >= 1
    return [verdict]


def of_disk(row: Row) -> list[Verdict]:
    ours, most = figure(row.sides[KEROLOX], "rate"), disk_rate(row)
    return [Verdict(f"{ours:,.0f}/s", f"{most:,.0f}/s (fio)", divide(ours, most))]


def at_most(ours: float, theirs: float, label: str, times: float | None, unit: str, aspect: str = "") -> Verdict:
    shown = f"{ours:,.2f} {unit}", f"{theirs:,.2f} {unit} ({label})"
    if not times:
        return Verdict(*shown, divide(ours, theirs), aspect=aspect)
    attained = divide(times * theirs, ours)
    return Verdict(*shown, divide(ours, theirs), f"at most {times:g}×", attained >= 1, attained, aspect)


def tails(row: Row, times: float | None, end_to_end: bool = False) -> list[Verdict]:
    label, others = other_side(row)
    kinds = {"latency_us": "send p99"} | ({"end_to_end_us": "end-to-end p99"} if end_to_end else {})
    return [
        at_most(
            figure(row.sides[KEROLOX], kind, "p99") / 1e3, figure(others, kind, "p99") / 1e3, label, times, "ms", it
        )
        for kind, it in kinds.items()
    ]


def worst_tail(row: Row, times: float) -> list[Verdict]:
    """For an event that happens once, and may span several samples."""
    label, others = other_side(row)
    worst = max(sample.latency_us["p99"] for sample in row.sides[KEROLOX])
    return [at_most(worst / 1e3, figure(others, "latency_us", "p99") / 1e3, label, times, "ms", "send p99")]


def cpu(row: Row, times: float) -> list[Verdict]:
    label, others = other_side(row)
    return [
        at_most(figure(row.sides[KEROLOX], "cpu_us"), figure(others, "cpu_us"), label, times, "µs", "CPU a message")
    ]


def culprit(stall: Json) -> str:
    for witness in "machine", "disk":
        if stall[f"{witness}_ms"] >= EXPLAINED_SHARE * stall["wait_ms"]:
            return witness
    return KEROLOX


def soak(row: Row) -> list[Verdict]:
    facts = row.facts
    own = [stall["wait_ms"] for stall in facts["stalls"] if culprit(stall) == KEROLOX]
    stalls = Verdict(
        f"{len(own)} of its own" + (f", up to {max(own):,} ms" if own else ""),
        f"{len(facts['stalls']) - len(own)} of the disk or the machine",
        target=f"none of its own over {STALL_MS} ms",
        met=not own,
        attained=STALL_MS / max(own) if own else None,
        aspect="stalls",
    )
    peak = at_most(facts["peak_memory"], facts["memory"], "", MEMORY_SHARE, "", "peak memory")
    peak.ours, peak.theirs = f"{facts['peak_memory'] / MIB:,.0f} MiB", f"{facts['memory'] / MIB:,.0f} MiB (`--memory`)"
    return [stalls, peak]


def restart(row: Row, seconds: float) -> list[Verdict]:
    times = row.facts["serving"]
    ours, attained = f"{median(times):.2f} s (most: {max(times):.2f} s)", divide(seconds, max(times))
    return [Verdict(ours, target=f"each within {seconds:g} s", met=attained >= 1, attained=attained)]


def shards(row: Row) -> list[Verdict]:
    counts, verdicts = row.facts["shards"], []
    for kind, aspect in (SAME, "the same load"), (GROWING, "load that grows with them"):
        first, *_, last = row.facts[kind]
        shown = f"{last:,} with {counts[-1]}", f"{first:,} with {counts[0]}"
        verdicts.append(Verdict(*shown, divide(last, first), aspect=aspect))
    return verdicts


def errors(row: Row) -> int:
    """Kerolox's. With any, no target is met."""
    own = [sample for label, samples in row.sides.items() if label.startswith(KEROLOX) for sample in samples]
    return sum(sample.errors for sample in own) + int(row.facts.get("drain_errors", 0))
