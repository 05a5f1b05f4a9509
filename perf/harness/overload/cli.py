"""Runs each load at its usual size and at ten times that, on a new broker, and prints a table."""

import argparse
import resource
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from .. import brokers, link
from ..link import Link
from ..plan import MIB, PERF
from ..process import Failure, memory, progress
from ..report.summary import markdown
from .loads import BODY, LOADS, QUEUES, TOPIC, Load, Target

SCALES = 1, 10
DESCRIPTORS = 11_000
PATIENCE_SECONDS = 3
"""A stock client's, for a send."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loads", nargs="*", metavar="LOAD", help=f"of {', '.join(LOADS)} (default: all)")
    parser.add_argument("--kerolox", type=Path, default=PERF.parent / "target/release/kerolox", help="the program")
    parser.add_argument("--dir", type=Path, default=PERF / "target", help="a folder with 5 GB free")
    args = parser.parse_args()
    if unknown := set(args.loads) - set(LOADS):
        parser.error(f"there is no load {', '.join(sorted(unknown))}")
    if not args.kerolox.is_file():
        parser.error(f"{args.kerolox} is missing: run `cargo build --release`")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= most < DESCRIPTORS:
        parser.error(f"this needs `ulimit -n {DESCRIPTORS}`")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    args.dir.mkdir(parents=True, exist_ok=True)
    lines = [
        measure(args.kerolox, args.dir, LOADS[name], scale * LOADS[name].usual)
        for name in args.loads or LOADS
        for scale in SCALES
    ]
    print(markdown(["Load", "Size", "Took", "Peak memory", "The well-behaved client's longest wait", "Faults"], lines))
    sys.exit(any(line[-1] != "none" for line in lines))


def measure(program: Path, folder: Path, load: Load, size: int) -> list[str]:
    progress(f"{load.title}: {size:,}")
    under = ["prlimit", f"--nofile={load.descriptors}"] if load.descriptors else []
    flags = [f"--memory={load.memory}B", "--retention-size=4GiB"]
    with (
        tempfile.TemporaryDirectory(dir=folder) as data,
        brokers.kerolox(program, Path(data), flags, under=under) as broker,
    ):
        target = Target(program, brokers.loopback(brokers.KEROLOX_PORTS), broker.address, broker.grpc, broker.http)
        faults, done, longest = [], threading.Event(), 0.0
        with closing(Link(target.broker)) as polite, ThreadPoolExecutor() as pool:
            polite.call(link.create(TOPIC, QUEUES))
            behaving, began = pool.submit(behave, polite, done), time.monotonic()
            try:
                load.run(target, size)
            except (Failure, OSError) as fault:
                faults.append(f"the load: {fault}")
            finally:
                done.set()
            seconds = time.monotonic() - began
            try:
                longest = behaving.result()
                await_newcomer(target)
            except (Failure, OSError) as fault:
                faults.append(f"the well-behaved client: {fault}")
        if longest > PATIENCE_SECONDS:
            faults.append("the well-behaved client waited too long")
        if (peak := memory(broker.pid, "VmHWM")) > load.memory:
            faults.append("over the budget")
    figures = [f"{size:,}", f"{seconds:.1f} s", f"{peak / MIB:.0f} MiB", f"{longest * 1e3:,.0f} ms"]
    return [load.title, *figures, "; ".join(faults) or "none"]


def behave(polite: Link, done: threading.Event) -> float:
    """Sends a message and pulls it, over and over. Gives the longest that the two took."""
    longest = 0.0
    while not done.wait(0.02):
        began = time.monotonic()
        receipt, _ = polite.call(link.send(TOPIC, QUEUES - 1, BODY))
        if BODY not in polite.call(link.pull(TOPIC, QUEUES - 1, int(receipt["queueOffset"])))[1]:
            raise Failure("a pull did not return the message")
        longest = max(longest, time.monotonic() - began)
    return longest


def await_newcomer(target: Target) -> None:
    """The load's connections may take a moment to be seen closed."""
    for attempts_left in reversed(range(50)):
        try:
            with closing(Link(target.broker)) as newcomer:
                newcomer.call(link.send(TOPIC, 0, BODY))
            return
        except (Failure, ConnectionError):
            if not attempts_left:
                raise
            time.sleep(0.1)
