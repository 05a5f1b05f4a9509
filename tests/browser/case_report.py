"""The report of `kerolox bench`: a ladder, overlaid with a run in which the broker froze."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from broker import Broker, serving
from chromium import Browser

MARKUP = '</svg><img src=x> & "同步"'
NAMES = [f"{MARKUP} at 200/s", f"{MARKUP} at 400/s", "frozen at 500/s"]


def run_with_a_freeze(broker: Broker) -> str:
    broker.run("topic", "create", "t", "--queues=1")
    load = "bench --json --label=frozen --topic=t --rate=500 --in-flight=8 --size=16 --warm-up=0s --duration=3s"
    with ThreadPoolExecutor() as pool:
        bench = pool.submit(broker.run, *load.split())
        while not bench.done() and not has_messages(broker):
            time.sleep(0.1)
        os.kill(broker.pid, signal.SIGSTOP)
        time.sleep(1)
        os.kill(broker.pid, signal.SIGCONT)
        return bench.result()


def has_messages(broker: Broker) -> bool:
    return bool(json.loads(broker.run("topic", "describe", "t", "--json"))["brokers"][0]["queues"][0]["max_offset"])


def check(browser: Browser, scratch: Path) -> None:
    ladder, frozen, page = scratch / "ladder.json", scratch / "frozen.json", scratch / "report.html"
    with serving(scratch / "data") as broker:
        load = "bench --json --mode=end-to-end --rate=200,400 --repeat=2 --warm-up=0s --duration=300ms"
        ladder.write_text(broker.run(*load.split(), f"--label={MARKUP}"))
        frozen.write_text(run_with_a_freeze(broker))
        broker.run("bench", "report", str(ladder), str(frozen), f"--html={page}")
    browser.visit(page.as_uri(), "report")

    assert not browser.strings("img, script"), "a label became markup"
    rows = [(row["Run"], row["Repeats"], row["Arrived"]) for row in browser.rows("#throughput")]
    assert rows == [
        (NAMES[0], "2", "all 120, by id"),
        (NAMES[1], "2", "all 240, by id"),
        (NAMES[2], "1", "all 1,500, by id"),
    ], rows
    tail = browser.rows("#latency")[-1]
    assert float(tail["p99"].replace(",", "")) >= 800, tail

    captions = browser.strings("figcaption")
    assert {"Latency by percentile", "Throughput over time", "Latency against rate"} <= set(captions), captions
    assert all(float(height) > 300 for height in browser.strings("svg", "it.getBoundingClientRect().height"))
    for section in ("#by-percentile", "#over-time"):
        legend = browser.strings(f"{section} figure:first-child text", "it.textContent.trim()")[-3:]
        assert legend == NAMES, legend

    # The frozen run's curve climbs above the grid line of 500 ms, or that of 100 ms on an axis of powers of ten.
    chart = "#by-percentile figure:first-child"
    curves = browser.strings(f"{chart} polyline", "it.points.length > 100 ? it.getBBox().y : ''")
    tops = [float(top) for top in curves if top]
    ticks = dict(
        map(json.loads, browser.strings(f"{chart} text", "JSON.stringify([it.textContent.trim(), it.getBBox().y])"))
    )
    assert len(tops) == 3 and tops[-1] < ticks["500" if "500" in ticks else "100"], (tops, ticks)
