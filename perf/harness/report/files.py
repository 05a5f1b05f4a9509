"""Writes the report and its plots, and copies them into the documentation."""

import shutil
from pathlib import Path

from ..plan import FULL, GIB
from ..process import Failure
from ..results import Row
from ..table import TABLE
from . import details, plots, summary

BEGIN, END = "<!-- figures -->", "<!-- end of figures -->"
STALLS_PUBLISHED = 5
QUICK = "**Rows marked quick only show that the harness runs. Their figures mean nothing.**"


def write(rows: dict[str, Row], out: Path) -> Path:
    rows, report = ordered(rows), out / "report.md"
    times = [[f"`{name}`", row.started, f"{row.seconds} s"] for name, row in rows.items()]
    parts = ["# Kerolox against its peers", "## Figures", figures(rows, "", None), "## When"]
    report.write_text("\n\n".join([*parts, summary.markdown(["Row", "Began", "Took"], times)]) + "\n")
    plots.draw(plots.describe(rows), out)
    return report


def publish(rows: dict[str, Row], out: Path, page: Path) -> None:
    rows, (before, after) = ordered(rows), around_figures(page)
    (page.parent / "plots").mkdir(exist_ok=True)
    for name in plots.describe(rows):
        shutil.copy(out / f"{name}.svg", page.parent / "plots")
    page.write_text(f"{before}{BEGIN}\n\n{figures(rows, 'plots/', STALLS_PUBLISHED)}\n\n{END}{after}")


def around_figures(page: Path) -> tuple[str, str]:
    before, _, rest = page.read_text().partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise Failure(f"{page} needs the line {BEGIN}, and later {END}")
    return before, after


def ordered(rows: dict[str, Row]) -> dict[str, Row]:
    return {name: rows[name] for name in TABLE if name in rows}


def figures(rows: dict[str, Row], folder: str, stalls_shown: int | None) -> str:
    parts = [QUICK] if any(row.quick for row in rows.values()) else []
    parts += [summary.setting(rows), summary.outcomes(rows)]
    parts += [f"![{plots.TITLES[name]}]({folder}{name}.svg)" for name in plots.describe(rows)]
    method = (
        (Path(__file__).parent / "method.md").read_text().format(plan=FULL, retention_gib=FULL.retention_size // GIB)
    )
    return "\n\n".join([*parts, *details.sections(rows, stalls_shown), method.strip()])
