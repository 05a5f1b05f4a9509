"""Walks through the console of a broker with traffic, a stalled shrink, and clients whose text is markup."""

import json
import socket
import struct
import time
import urllib.request
from pathlib import Path

from playwright.sync_api import Page

from broker import Broker, serving
from browser import PATIENCE_SECONDS, Browser, heights, table_rows

MARKUP = '</code></table><img src=x onerror="alert(1)"><script>alert(2)</script> & 同步'
# This name means something to a shell and in an address.
TOPIC = "a|b%20c"


def heartbeat(client_id: str) -> bytes:
    consumer = {"groupName": "billing", "subscriptionDataSet": [{"topic": TOPIC, "subString": "*", "subVersion": 1}]}
    header, body = b'{"code":34}', json.dumps({"clientID": client_id, "consumerDataSet": [consumer]}).encode()
    return struct.pack(">II", 4 + len(header) + len(body), len(header)) + header + body


def await_text(url: str, texts: list[str]) -> None:
    deadline, opener = time.monotonic() + PATIENCE_SECONDS, urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while not all(text in opener.open(url).read().decode() for text in texts):
        assert time.monotonic() < deadline, f"the page never had all of {texts}"
        time.sleep(0.2)


def follow(browser: Browser, page: Page, selector: str, name: str) -> Page:
    """Opens the page that the first such link leads to."""
    opened = browser.visit(page.locator(selector).first.evaluate("link => link.href"), name)
    assert not opened.locator("img, script").count(), f"a client's text became markup on the page {name}"
    return opened


def check(browser: Browser, scratch: Path) -> None:
    with serving(scratch / "data") as broker:
        broker.run("topic", "create", TOPIC, "--queues=2")
        for queue in "0111":
            broker.run("send", TOPIC, f"\n{MARKUP}", f"--queue={queue}", "--key=order-7", f"--property=note={MARKUP}")
        broker.run("consume", TOPIC, "--to-end")
        host, port = json.loads(broker.run("topic", "describe", TOPIC, "--json"))["brokers"][0]["address"].split(":")
        with socket.create_connection((host, int(port))) as member:
            member.sendall(heartbeat(MARKUP))
            member.recv(1)
            broker.run("topic", "resize", TOPIC, "--queues=1")
            root = f"http://{broker.http}/"
            await_text(root, ["a queue that no member reads", "<svg"])
            overview = browser.visit(root, "overview")
            assert overview.locator("#verdict").text_content() == "1 problem"
            assert len(heights(overview, "#history svg")) == 3
            check_latency(follow(browser, overview, "nav a:text('Latency')", "latency"))
            check_group(follow(browser, overview, "#findings a", "group"))
            topics = follow(browser, overview, "nav a:text('Topics')", "topics")
            check_topic(follow(browser, topics, "#topics td a", "topic"), broker)
            check_messages(browser, follow(browser, overview, "nav a:text('Messages')", "search"))
            assert table_rows(follow(browser, overview, "nav a:text('Groups')", "groups"), "#groups")[0]["Lag"] == "4"
            assert "standalone" in follow(browser, overview, "nav a:text('Cluster')", "cluster").inner_text("main")


def check_latency(page: Page) -> None:
    assert page.inner_text("#slowest-send").startswith("The slowest stage is ")
    assert {row["Count"] for row in table_rows(page, "#send-stages")} == {"4"}
    assert max(heights(page, "#send-stages .bars i")) > 20
    charts = heights(page, "figure svg")
    assert len(charts) == 4 and all(height > 200 for height in charts), charts


def check_group(page: Page) -> None:
    assert "No member pulls queue" in page.inner_text("#findings")
    assert [row["Client id"] for row in table_rows(page, "#members")] == [MARKUP]
    assert [(row["Queue"], row["Lag"]) for row in table_rows(page, "#queues")] == [("1", "3"), ("0", "1")]


def check_topic(page: Page, broker: Broker) -> None:
    assert "Group billing has 3 messages to go." in page.inner_text("#resize")
    assert [(row["State"], row["Messages"]) for row in table_rows(page, "#queues")] == [
        ("active", "1"),
        ("draining", "3"),
    ]
    [dry_run] = [line for line in page.locator(".command").all_text_contents() if "--dry-run" in line]
    assert "Nothing was changed" in broker.run_line(dry_run)


def check_messages(browser: Browser, page: Page) -> None:
    page.fill("[name=key]", " order-7 ")
    with page.expect_navigation():
        page.click("button")
    results = browser.visit(page.url, "messages")
    assert [row["Topic"] for row in table_rows(results, "#messages")] == [TOPIC] * 4
    message = follow(browser, results, "#messages td a", "message")
    assert message.locator("#body").text_content() == f"\n{MARKUP}"
    assert {"Name": "note", "Value": MARKUP} in table_rows(message, "#properties")
    assert [(row["Group"], row["State"]) for row in table_rows(message, "#groups")] == [
        ("billing", "not delivered yet")
    ]
