"""The report of `kerolox bench`: a ladder, overlaid with a run in which the broker froze."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from broker import Broker, serving
from browser import Browser, heights, table_rows

MARKUP = '</svg><img src=x> & "同步"'
NAMES = [f"{MARKUP} at 200/s", f"{MARKUP} at 400/s", "frozen at 500/s"]
SEND = "from when the send was due until its acknowledgement"
END_TO_END = "from when the send was due until a consumer had the message"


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
    ladder, frozen, report = scratch / "ladder.json", scratch / "frozen.json", scratch / "report.html"
    with serving(scratch / "data") as broker:
        load = "bench --json --mode=end-to-end --rate=200,400 --repeat=2 --warm-up=0s --duration=300ms"
        ladder.write_text(broker.run(*load.split(), f"--label={MARKUP}"))
        frozen.write_text(run_with_a_freeze(broker))
        broker.run("bench", "report", str(ladder), str(frozen), f"--html={report}")
    page = browser.visit(report.as_uri(), "report")

    assert not page.locator("img, script").count(), "a label became markup"
    rows = [(row["Run"], row["Repeats"], row["Arrived"]) for row in table_rows(page, "#throughput")]
    assert rows == [
        (NAMES[0], "2", "all 120, by id"),
        (NAMES[1], "2", "all 240, by id"),
        (NAMES[2], "1", "all 1,500, by id"),
    ], rows
    tail = table_rows(page, "#latency")[-1]
    assert float(tail["p99"].replace(",", "")) >= 800, tail

    captions = page.locator("figcaption").all_text_contents()
    assert captions == [
        f"Latency by percentile: {SEND}",
        f"Latency by percentile, end to end: {END_TO_END}",
        "Throughput over time: each message counts when its send was acknowledged",
        f"Worst latency over time: {SEND}",
        f"Worst latency over time, end to end: {END_TO_END}",
        f"Latency against rate: {SEND}, or {END_TO_END}",
    ], captions
    assert all(height > 300 for height in heights(page, "svg"))
    for section in ("#by-percentile", "#over-time"):
        texts = page.locator(f"{section} figure:first-child text").all_text_contents()
        legend = [text.strip() for text in texts[-3:]]
        assert legend == NAMES, legend

    # The frozen run's curve climbs above the grid line of 500 ms, or that of 100 ms on an axis of powers of ten.
    chart = page.locator("#by-percentile figure:first-child")
    curve_tops = "lines => lines.filter(it => it.points.length > 100).map(it => it.getBBox().y)"
    tops = chart.locator("polyline").evaluate_all(curve_tops)
    ticks = dict(
        chart.locator("text").evaluate_all("texts => texts.map(it => [it.textContent.trim(), it.getBBox().y])")
    )
    assert len(tops) == 3 and tops[-1] < ticks["500" if "500" in ticks else "100"], (tops, ticks)
