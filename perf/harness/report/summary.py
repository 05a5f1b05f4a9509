"""The setting, and the table of verdicts."""

from collections.abc import Iterable, Iterator

from ..results import Row
from ..table import TABLE
from .verdict import Verdict, errors


def markdown(header: list[str], lines: Iterable[list[str]]) -> str:
    rows = [" | ".join(cell.replace("|", "/") for cell in cells) for cells in (header, *lines)]
    return "\n".join([f"| {rows[0]} |", "|" + "---|" * len(header), *(f"| {row} |" for row in rows[1:])])


def title(name: str, row: Row, aspect: str = "") -> str:
    return TABLE[name].title + (f": {aspect}" if aspect else "") + (" (quick)" if row.quick else "")


def verdicts(name: str, row: Row) -> list[Verdict]:
    judged = [] if row.failure else TABLE[name].judge(row)
    for verdict in judged:
        if count := errors(row):
            verdict.ours, verdict.met = f"{verdict.ours}; {count:,} errors", False
    return judged


def outcomes(rows: dict[str, Row]) -> str:
    def lines() -> Iterator[list[str]]:
        for name, row in rows.items():
            if row.failure:
                yield [title(name, row), "", "", "", "", f"**failed**: {row.failure}"]
            for it in verdicts(name, row):
                ratio = "" if it.ratio is None else f"{it.ratio:.2f}×"
                outcome = {True: "met", False: "**missed**", None: ""}[it.met]
                yield [title(name, row, it.aspect), it.ours, it.theirs, ratio, it.target, outcome]

    return markdown(["Row", "Kerolox", "Against", "Ratio", "Target", "Outcome"], lines())


def setting(rows: dict[str, Row]) -> str:
    """Where the rows differ, it says which had what."""
    seen: dict[str, dict[str, list[str]]] = {}
    for name, row in rows.items():
        for subject, value in {"Measured": row.started.split()[0], **row.setting}.items():
            seen.setdefault(subject, {}).setdefault(value, []).append(f"`{name}`")
    lines = []
    for subject, values in seen.items():
        texts = [value if len(values) == 1 else f"{value} for {', '.join(names)}" for value, names in values.items()]
        lines.append(f"- {subject}: {'; '.join(texts)}")
    return "\n".join(lines)
