"""The status page of a broker with traffic, a stalled shrink, and a member whose client id is markup."""

import json
import socket
import struct
import time
import urllib.request
from pathlib import Path

from broker import serving
from browser import PATIENCE_SECONDS, Browser, heights, table_rows

MARKUP = '</code></table><img src=x onerror="alert(1)"><script>alert(2)</script> & 同步'


def heartbeat(client_id: str) -> bytes:
    consumer = {"groupName": "billing", "subscriptionDataSet": [{"topic": "t", "subString": "*", "subVersion": 1}]}
    header, body = b'{"code":34}', json.dumps({"clientID": client_id, "consumerDataSet": [consumer]}).encode()
    return struct.pack(">II", 4 + len(header) + len(body), len(header)) + header + body


def await_text(url: str, texts: list[str]) -> None:
    deadline, opener = time.monotonic() + PATIENCE_SECONDS, urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while not all(text in opener.open(url).read().decode() for text in texts):
        assert time.monotonic() < deadline, f"the page never had all of {texts}"
        time.sleep(0.2)


def check(browser: Browser, scratch: Path) -> None:
    with serving(scratch / "data") as broker:
        broker.run("topic", "create", "t", "--queues=2")
        for queue in "0111":
            broker.run("send", "t", "hello", f"--queue={queue}")
        broker.run("consume", "t", "--to-end")
        host, port = json.loads(broker.run("topic", "describe", "t", "--json"))["brokers"][0]["address"].split(":")
        with socket.create_connection((host, int(port))) as member:
            member.sendall(heartbeat(MARKUP))
            member.recv(1)
            broker.run("topic", "resize", "t", "--queues=1")
            url = f"http://{broker.http}/"
            await_text(url, ["3 to go", "Stages of a pull"])
            page = browser.visit(url, "status")

    assert not page.locator("img, script").count(), "a client id became markup"
    [group] = table_rows(page, "#groups")
    assert (group["Group"], group["Lag"], group["Client ids"]) == ("billing", "4", MARKUP), group
    assert [(row["Topic"], row["Retained"]) for row in table_rows(page, "#topics")] == [("t", "4")]
    [resize] = table_rows(page, "#resizes")
    assert (resize["Phase"], resize["Waits for"]) == ("draining", "billing, which is behind (3 to go)"), resize
    counts = {(row["Request"], row["Stage"]): row["Count"] for row in table_rows(page, "#latency")}
    assert counts["send", "sync"] == counts["send", "total"] == "4", counts
    charts = heights(page, "figure svg")
    assert len(charts) == 4 and all(height > 200 for height in charts), charts
