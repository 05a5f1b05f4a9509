"""Says what each plot shows. `perf/plots.rs` defines the format, and draws the plots with the broker's chart code."""

import json
import math
import subprocess
from pathlib import Path

from ..plan import MIB, PERF
from ..process import Failure, last_lines, progress
from ..results import Json, Row, middle
from ..rows.soak import STALL_MS
from . import summary

TITLES = {
    "targets": "Each row against its target",
    "open-loop": "Latency by percentile in the open loop",
    "ten-minutes": "Throughput, worst latency and memory over the ten minutes",
}
PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "p999": 99.9, "p9999": 99.99}


def describe(rows: dict[str, Row]) -> Json:
    """The plots that these rows have figures for, by name."""
    plots: Json = {}
    if bars := targets(rows):
        plots["targets"] = {"bars": bars}
    for name, panels in ("open-loop", open_loop), ("ten-minutes", ten_minutes):
        if name in rows and not rows[name].failure:
            plots[name] = {"panels": panels(rows[name])}
    return plots


def targets(rows: dict[str, Row]) -> list[Json]:
    return [
        {
            "label": summary.title(name, row, verdict.aspect).replace("`", ""),
            "attained": verdict.attained if math.isfinite(verdict.attained) else None,
            "is_met": bool(verdict.met),
        }
        for name, row in rows.items()
        for verdict in summary.verdicts(name, row)
        if verdict.attained is not None
    ]


def open_loop(row: Row) -> Json:
    def panel(kind: str, title: str) -> Json:
        lines = [
            (label, [(percent, (middle(samples, kind, name) or 0) / 1e3) for name, percent in PERCENTILES.items()])
            for label, samples in row.sides.items()
        ]
        return {"x": ("percentile", "Percentile"), "y": ("log", title), "lines": lines}

    panels = [panel("latency_us", "Send, ms"), panel("end_to_end_us", "End to end, ms")]
    return {"columns": 2, "height": 280, "panels": panels}


def ten_minutes(row: Row) -> Json:
    facts = row.facts
    end = round(facts["seconds"], 1)
    rates = [(at, rate) for at, rate, _ in facts["timeline"]]
    slowest = [(at, ms) for at, _, ms in facts["timeline"]]
    resident = [(at, mib) for at, mib in facts["resident"] if 0 <= at <= end]

    def limit(value: float) -> list[tuple[float, float]]:
        return [(0, value), (end, value)]

    charts = {
        ("linear", "Messages a second"): [("Throughput", rates)],
        ("log", "ms"): [("Slowest send", slowest), ("Slower than this is a stall", limit(STALL_MS))],
        ("linear", "MiB"): [("Resident memory", resident), ("--memory", limit(facts["memory"] / MIB))],
    }
    panels = [{"x": ("linear", "Seconds"), "y": y, "lines": lines} for y, lines in charts.items()]
    return {"columns": 1, "height": 200, "panels": panels}


def draw(plots: Json, out: Path) -> None:
    """Writes NAME.svg into `out` for each plot, in place of those of an earlier report."""
    for name in TITLES:
        (out / f"{name}.svg").unlink(missing_ok=True)
    progress("building the program that draws the plots")
    command = ["cargo", "run", "--quiet", "--release", "--locked", "--example", "perf-plots"]
    files = json.dumps({str(out / f"{name}.svg"): plot for name, plot in plots.items()})
    done = subprocess.run(command, cwd=PERF.parent, input=files, text=True, capture_output=True, check=False)
    if done.returncode:
        raise Failure(f"cannot draw the plots: {last_lines(done.stderr)}")
