"""The loads. Each takes a size, and raises if the broker fails a request that it should have served."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from .. import brokers, link
from ..link import Link
from ..plan import GIB, MIB
from ..process import Failure, output, progress
from . import http2

TOPIC = "overload"
QUEUES = 4
BODY = bytes(1024)
ABUSE_SECONDS = 10
PAGES = (
    "/",
    "/topics",
    "/topics?search=77",
    "/topics?sort=Topic&page=150",
    "/topic?name=topic-7",
    "/groups",
    "/group?name=g7",
)
VISITS = 20


@dataclass(frozen=True)
class Target:
    program: Path
    broker: str
    namesrv: str
    grpc: str
    http: str | None


@contextmanager
def links(address: str, count: int) -> Iterator[list[Link]]:
    opened: list[Link] = []
    try:
        opened.extend(Link(address) for _ in range(count))
        yield opened
    finally:
        for each in opened:
            each.close()


def connections(target: Target, count: int) -> None:
    """Each is a member of a group of ten, and sends once."""
    with links(target.broker, count) as opened:
        for number, each in enumerate(opened):
            each.socket.sendall(link.heartbeat(f"c{number}", f"g{number // 10}", TOPIC) + link.send(TOPIC, 0, BODY))
        for each in opened:
            each.answer()
            each.answer()


def sends_in_flight(target: Target, count: int, *more: str) -> None:
    flags = [f"--in-flight={count}", "--connections=50", "--warm-up=0s", "--duration=5s", *more]
    output([target.program, "bench", f"--namesrv={target.namesrv}", *flags])


def large_grpc_sends(target: Target, count: int) -> None:
    sends_in_flight(target, count, f"--grpc={target.grpc}", "--size=1MiB")


def topics(target: Target, count: int) -> None:
    with links(target.broker, 1) as [one]:
        one.call_all(link.create(f"topic-{number}", QUEUES) for number in range(count))
        one.call_all(link.send(f"topic-{number}", queue, BODY) for number in range(count) for queue in range(QUEUES))


def console(target: Target, count: int) -> None:
    """A group reads every tenth topic. It also prints how long each page took."""
    topics(target, count)
    with links(target.broker, 1) as [one]:
        one.call_all(link.commit(f"g{number}", f"topic-{10 * number}", 0) for number in range(count // 10))
    times: dict[str, list[float]] = {page: [] for page in PAGES}
    for page in PAGES * VISITS:
        time.sleep(0.2)
        began = time.monotonic()
        brokers.fetch(f"http://{target.http}{page}")
        times[page].append(1e3 * (time.monotonic() - began))
    for page, taken in times.items():
        progress(f"  {page}: {median(taken):.0f} ms at the median, {max(taken):.0f} ms at most")


def offsets(target: Target, count: int) -> None:
    with links(target.broker, 1) as [one]:
        one.call(link.create("wide", 100))
        one.call_all(link.commit(f"g{number // 100}", "wide", number % 100) for number in range(count))


def timers(target: Target, count: int) -> None:
    with links(target.broker, 1) as [one]:
        one.call_all(link.send(TOPIC, 0, BODY[:128], "TIMER_DELAY_SEC\x013600\x02") for _ in range(count))


def leases(target: Target, count: int) -> None:
    """None is acknowledged."""
    with links(target.broker, 1) as [one]:
        one.call_all(link.send(TOPIC, 0, BODY[:128]) for _ in range(count))
        one.call_all(link.pop("lessee", TOPIC, 0) for _ in range(count // 32))


def never_reading(target: Target, count: int) -> None:
    """Each asks for a gigabyte."""
    with links(target.broker, 1) as [one]:
        one.call_all(link.send(TOPIC, 1, bytes(32 << 10)) for _ in range(32))
    abuse(target.broker, count, link.pull(TOPIC, 1, 0) * 1000, b"")


def never_reading_grpc(target: Target, count: int) -> None:
    """Each asks for 100 MiB."""
    with links(target.broker, 1) as [one]:
        one.call(link.create("large", 1))
        one.call_all(link.send("large", 0, bytes(32 << 10)) for _ in range(3200))
    receives = (http2.receive(f"g{number}", "large") for number in range(100))
    abuse(target.grpc, count, http2.calls("ReceiveMessage", receives), b"")


def idle_calls(target: Target, count: int) -> None:
    """Each connection opens 1,000, and sends nothing on them."""
    abuse(target.grpc, count // 1000, http2.calls("Telemetry", [None] * 1000), b"")


def trickling(target: Target, count: int) -> None:
    """Each sends half of a message of 4 MiB, and then a byte at a time."""
    abuse(target.broker, count, link.send(TOPIC, 1, bytes(4 << 20))[: 2 << 20], b"\0")


def abuse(address: str, count: int, first: bytes, then: bytes) -> None:
    """The broker may close these connections."""
    with links(address, count) as opened:
        unsent = {each: memoryview(first) for each in opened}
        for each in opened:
            each.socket.setblocking(False)
        for _ in range(10 * ABUSE_SECONDS):
            for each, rest in unsent.items():
                with suppress(OSError):
                    unsent[each] = rest[each.socket.send(rest or then) :]
            time.sleep(0.1)


def out_of_descriptors(target: Target, count: int) -> None:
    """With every connection taken, the log grows by several segments and is read back."""
    with links(target.broker, 1) as [one], links(target.broker, count) as crowd:
        with suppress(Failure, ConnectionError):
            crowd[-1].call(link.send(TOPIC, 0, BODY))
            raise AssertionError("the broker did not run out of connections")
        one.call_all(link.send(TOPIC, 2, bytes(1 << 20)) for _ in range(600))
        for offset in range(0, 600, 10):
            one.call(link.pull(TOPIC, 2, offset))


@dataclass(frozen=True)
class Load:
    title: str
    run: Callable[[Target, int], None]
    usual: int
    descriptors: int | None = None
    """The broker's limit on open files."""
    memory: int = 512 * MIB


LOADS = {
    "connections": Load("Connections, each a group member", connections, 1_000),
    "in-flight": Load("Sends in flight, for 5 s", sends_in_flight, 5_000),
    "topics": Load(f"Topics of {QUEUES} queues, each queue sent to", topics, 10_000),
    "console": Load("The same topics, and five of the console's pages a second", console, 10_000),
    "offsets": Load("Consumer offsets", offsets, 20_000),
    "timers": Load("Timers", timers, 100_000),
    "leases": Load("Open leases, with the default 1 GiB", leases, 100_000, memory=GIB),
    "never-reading": Load(f"Clients that never read, for {ABUSE_SECONDS} s", never_reading, 100),
    "trickling": Load(f"Clients that trickle half a frame, for {ABUSE_SECONDS} s", trickling, 100),
    "grpc-sends": Load("gRPC sends of 1 MiB in flight, for 5 s", large_grpc_sends, 40),
    "grpc-calls": Load(f"gRPC calls that send nothing, for {ABUSE_SECONDS} s", idle_calls, 100_000),
    "grpc-never-reading": Load(f"gRPC clients that never read, for {ABUSE_SECONDS} s", never_reading_grpc, 100),
    "descriptors": Load("Connections, with 512 descriptors", out_of_descriptors, 500, descriptors=512),
}
