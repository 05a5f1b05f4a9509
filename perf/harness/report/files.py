"""Writes the full report, and puts its short form and the plots into the documentation."""

from pathlib import Path

from ..process import Failure
from ..results import Row
from ..table import TABLE
from . import details, plots, summary

BEGIN, END = "<!-- figures -->", "<!-- end of figures -->"
QUICK = "**Rows marked quick only show that the harness runs. Their figures mean nothing.**"
DURABILITY = (
    "**Kerolox and the floor sync every message before they answer. RocketMQ and Kafka sync none before they answer**,"
    " as is their default, except that RocketMQ's two copies both sync."
)


def write(rows: dict[str, Row], out: Path) -> Path:
    rows, report = ordered(rows), out / "report.md"
    times = [[f"`{name}`", row.started, f"{row.seconds} s"] for name, row in rows.items()]
    method = "The method is in docs/reference/performance.md."
    parts = ["# Kerolox against its peers", method, "## Figures", figures(rows)]
    parts += [*details.sections(rows), "## When", summary.markdown(["Row", "Began", "Took"], times)]
    report.write_text("\n\n".join(parts) + "\n")
    return report


def publish(rows: dict[str, Row], page: Path) -> None:
    rows, (before, after) = ordered(rows), around_figures(page)
    described = plots.describe(rows)
    links = ", ".join(f"[{plots.TITLES[name]}](plots/{name}.svg)" for name in described)
    block = figures(rows) + (f"\nPlots: {links}." if links else "")
    page.write_text(f"{before}{BEGIN}\n\n{block}\n\n{END}{after}")
    (page.parent / "plots").mkdir(exist_ok=True)
    plots.draw(described, page.parent / "plots")


def around_figures(page: Path) -> tuple[str, str]:
    before, _, rest = page.read_text().partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise Failure(f"{page} needs the line {BEGIN}, and later {END}")
    return before, after


def ordered(rows: dict[str, Row]) -> dict[str, Row]:
    return {name: rows[name] for name in TABLE if name in rows}


def figures(rows: dict[str, Row]) -> str:
    parts = [QUICK] if any(row.quick for row in rows.values()) else []
    notes = [summary.io_paths(rows), summary.setting(rows), f"The disk, by fio: {summary.disk_speeds(rows)}."]
    return "\n\n".join([*parts, DURABILITY, summary.outcomes(rows), "\n".join(notes)])
