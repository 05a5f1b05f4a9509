"""Draws the JSON on standard input as SVG files in the given folder. It runs in matplotlib's own environment."""

import json
import sys
from pathlib import Path
from typing import Any

import matplotlib  # type: ignore[import-not-found]
from matplotlib.figure import Figure  # type: ignore[import-not-found]

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#555555"
WIDTH_INCHES = 8
BAR_MAX = 3
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "kerolox",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}


def targets(bars: list[tuple[str, float, bool]]) -> Figure:
    figure = Figure(figsize=(WIDTH_INCHES, 0.7 + 0.26 * len(bars)))
    axes = figure.subplots()
    labels, values, met = zip(*bars, strict=True)
    drawn = axes.barh(labels, [min(value, BAR_MAX) for value in values], color=[BLUE if it else ORANGE for it in met])
    texts = [f"{value:.2f}" + ("" if it else ", missed") for value, it in zip(values, met, strict=True)]
    axes.bar_label(drawn, texts, padding=3, bbox={"color": "white", "pad": 0.5})
    axes.axvline(1, color=GREY, linestyle="--", linewidth=1)
    axes.set(
        xlim=(0, BAR_MAX * 1.1),
        ylim=(len(bars) - 0.4, -0.6),
        xlabel=f"The target is 1, more is better, and bars end at {BAR_MAX}",
    )
    return figure


def open_loop(kinds: dict[str, dict[str, dict[str, float]]]) -> Figure:
    figure = Figure(figsize=(WIDTH_INCHES, 2.8))
    panels = figure.subplots(1, len(kinds), sharey=True)
    for axes, (title, sides) in zip(panels, kinds.items(), strict=True):
        for (label, curve), color, marker in zip(sides.items(), (BLUE, ORANGE), "os", strict=True):
            axes.plot(list(curve), list(curve.values()), color=color, marker=marker, label=label)
        axes.set(title=title, xlabel="Percentile")
        logarithmic(axes.yaxis)
    panels[0].set_ylabel("Latency, ms")
    panels[0].legend(frameon=False)
    return figure


def ten_minutes(facts: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(WIDTH_INCHES, 4.8))
    rate, worst, memory = figure.subplots(3, sharex=True)
    seconds, rates, latencies = zip(*facts["timeline"], strict=True)
    rate.plot(seconds, [it / 1e3 for it in rates], color=BLUE, linewidth=1)
    rate.set(ylabel="Thousand\nmessages/s", ylim=(0, None))
    worst.plot(seconds, latencies, color=BLUE, linewidth=1)
    worst.axhline(facts["stall_ms"], color=GREY, linestyle="--", linewidth=1)
    worst.set_ylabel("Slowest\nsend, ms")
    logarithmic(worst.yaxis)
    memory.plot(*zip(*facts["resident"], strict=True), color=BLUE, linewidth=1)
    memory.axhline(facts["memory"] >> 20, color=GREY, linestyle="--", linewidth=1, label="--memory")
    memory.set(ylabel="Resident\nmemory, MiB", ylim=(0, 1.15 * max(facts["memory"], facts["peak_memory"]) / 2**20))
    memory.set_xlabel("Seconds")
    memory.legend(frameon=False, loc="best")
    figure.align_ylabels()
    return figure


def logarithmic(axis: "matplotlib.axis.YAxis") -> None:
    axis.axes.set_yscale("log")
    axis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 3)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")
    axis.grid(color="#dddddd")


def main() -> None:
    matplotlib.rcParams.update(STYLE)
    painters: dict[str, Any] = {"targets": targets, "open-loop": open_loop, "ten-minutes": ten_minutes}
    for name, data in json.load(sys.stdin).items():
        painters[name](data).savefig(Path(sys.argv[1], f"{name}.svg"), facecolor="white", metadata={"Date": None})


if __name__ == "__main__":
    main()
