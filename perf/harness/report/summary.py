"""The setting, and the table of verdicts."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from statistics import median

from .. import disk
from ..results import Row
from ..table import TABLE
from .verdict import Verdict, disk_share, errors

HEADER = ["Row", "Kerolox", "On threads", "RocketMQ", "Of fio", "Held against", "Ratio", "Target", "Outcome"]
OUTCOMES = {True: "met", False: "**missed**", None: ""}


def markdown(header: list[str], lines: Iterable[list[str]]) -> str:
    rows = [" | ".join(cell.replace("|", "/") for cell in cells) for cells in (header, *lines)]
    return "\n".join([f"| {rows[0]} |", "|" + "---|" * len(header), *(f"| {row} |" for row in rows[1:])])


def title(name: str, row: Row, aspect: str = "") -> str:
    return TABLE[name].title + (f": {aspect}" if aspect else "") + (" (quick)" if row.quick else "")


def verdicts(name: str, row: Row) -> list[Verdict]:
    judged = TABLE[name].judge(row) if row.is_measured() else []
    return [replace(verdict, errors=errors(row)) for verdict in judged]


def lines(name: str, row: Row) -> Iterator[list[str]]:
    """The row's part of the table of outcomes."""
    if not row.is_measured():
        outcome = f"**failed**: {row.failure}" if row.failure else f"skipped: {row.skipped}"
        yield [title(name, row), *[""] * (len(HEADER) - 2), outcome]
    for it in verdicts(name, row):
        share = None if it.aspect else disk_share(row)
        figures = [it.ours, it.threads, it.rocketmq, f"{share:.0%}" if share else ""]
        outcome = OUTCOMES[it.is_met()] + (f": {it.errors:,} errors" if it.errors else "")
        yield [title(name, row, it.aspect), *figures, it.held_against, it.ratio, it.target, outcome]


def outcomes(rows: dict[str, Row]) -> str:
    return markdown(HEADER, (line for name, row in rows.items() for line in lines(name, row)))


def io_paths(rows: dict[str, Row]) -> str:
    """Says whether io_uring is at least as fast as threads in every row that has both."""
    leads = {name: it.lead for name, row in rows.items() for it in verdicts(name, row) if it.lead is not None}
    behind = [f"`{name}` ({lead:.2f})" for name, lead in leads.items() if round(lead, 2) < 1]
    outcome = f"{OUTCOMES[False]} in {', '.join(behind)}" if behind else OUTCOMES[True]
    return f"io_uring must be at least as fast as threads in the {len(leads)} rows that have both: {outcome}."


def disk_speeds(rows: dict[str, Row]) -> str:
    """Each of fio's jobs, over all the rows."""
    texts = []
    for job in disk.SYNCED_1M, disk.FRESH_1M, disk.SYNCED_4K, disk.READS:
        if rates := [rate for row in rows.values() for rate in row.fio.get(job, [])]:
            shown = f"{spread(rates, 4096)}/s" if job == disk.SYNCED_4K else f"{spread(rates, 1e6)} MB/s"
            texts.append(f"{job}, {shown}")
    return "; ".join(texts)


def spread(values: list[float], unit: float = 1) -> str:
    mid, low, high = (f"{pick / unit:,.0f}" for pick in (median(values), min(values), max(values)))
    return mid if len(values) == 1 else f"{mid} ({low} to {high})"


def setting(rows: dict[str, Row]) -> str:
    """Where the rows differ, it says which had what."""
    seen: dict[str, dict[str, list[str]]] = {}
    for name, row in rows.items():
        for subject, value in row.setting.items():
            seen.setdefault(subject, {}).setdefault(value, []).append(f"`{name}`")
    days = sorted({row.started.split()[0] for row in rows.values()})
    subjects = [f"Measured: {days[0]}." if len(days) == 1 else f"Measured: {days[0]} to {days[-1]}."]
    for subject, values in seen.items():
        texts = [value if len(values) == 1 else f"{value} for {', '.join(names)}" for value, names in values.items()]
        subjects.append(f"{subject}: {'; '.join(texts)}.")
    return " ".join(subjects)
