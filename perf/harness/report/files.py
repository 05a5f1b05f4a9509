"""Writes the report and its plots, and copies them into the documentation."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from ..plan import FULL, GIB, PERF
from ..process import Failure, last_lines, output, progress
from ..results import Json, Row, middle
from ..rows.soak import STALL_MS
from ..table import TABLE
from . import details, summary

MATPLOTLIB = "matplotlib==3.11.2"
BEGIN, END = "<!-- figures -->", "<!-- end of figures -->"
PLOTS = {
    "targets": "Each row against its target",
    "open-loop": "Latency by percentile in the open loop",
    "ten-minutes": "Throughput, worst latency and memory over the ten minutes",
}
PERCENTILES = {"p50": "50%", "p90": "90%", "p99": "99%", "p999": "99.9%", "p9999": "99.99%"}
STALLS_PUBLISHED = 5
QUICK = "**Rows marked quick only show that the harness runs. Their figures mean nothing.**"


def write(rows: dict[str, Row], out: Path) -> Path:
    rows, report = ordered(rows), out / "report.md"
    times = [[f"`{name}`", row.started, f"{row.seconds} s"] for name, row in rows.items()]
    parts = ["# Kerolox against its peers", "## Figures", figures(rows, "", None), "## When"]
    report.write_text("\n\n".join([*parts, summary.markdown(["Row", "Began", "Took"], times)]) + "\n")
    draw(plotted(rows), out)
    return report


def publish(rows: dict[str, Row], out: Path, page: Path) -> None:
    rows, (before, after) = ordered(rows), around_figures(page)
    (page.parent / "plots").mkdir(exist_ok=True)
    for name in plotted(rows):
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


def figures(rows: dict[str, Row], plots: str, stalls_shown: int | None) -> str:
    parts = [QUICK] if any(row.quick for row in rows.values()) else []
    parts += [summary.setting(rows), summary.outcomes(rows)]
    parts += [f"![{PLOTS[name]}]({plots}{name}.svg)" for name in plotted(rows)]
    method = (
        (Path(__file__).parent / "method.md").read_text().format(plan=FULL, retention_gib=FULL.retention_size // GIB)
    )
    return "\n\n".join([*parts, *details.sections(rows, stalls_shown), method.strip()])


def plotted(rows: dict[str, Row]) -> Json:
    """What `plots.py` draws, by the name of each plot."""
    plots: Json = {}
    if bars := [
        [summary.title(name, row, verdict.aspect).replace("`", ""), verdict.attained, verdict.met]
        for name, row in rows.items()
        for verdict in summary.verdicts(name, row)
        if verdict.attained is not None
    ]:
        plots["targets"] = bars
    if (row := rows.get("open-loop")) and not row.failure:
        plots["open-loop"] = {
            title: {
                label: {shown: (middle(side, kind, it) or 0) / 1e3 for it, shown in PERCENTILES.items()}
                for label, side in row.sides.items()
            }
            for kind, title in {"latency_us": "Send", "end_to_end_us": "End to end"}.items()
        }
    if (row := rows.get("ten-minutes")) and not row.failure:
        plots["ten-minutes"] = {**row.facts, "stall_ms": STALL_MS}
    return plots


def draw(plots: Json, out: Path) -> None:
    for name in PLOTS:
        (out / f"{name}.svg").unlink(missing_ok=True)
    venv = PERF / "target/plots"
    if not (venv / MATPLOTLIB).exists():
        progress(f"installing {MATPLOTLIB}")
        output([sys.executable, "-m", "venv", venv])
        output([venv / "bin/python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check", MATPLOTLIB])
        (venv / MATPLOTLIB).touch()
    command = [venv / "bin/python", Path(__file__).parent / "plots.py", out]
    done = subprocess.run(command, input=json.dumps(plots), text=True, capture_output=True, check=False)
    if done.returncode:
        raise Failure(f"cannot draw the plots: {last_lines(done.stderr)}")
