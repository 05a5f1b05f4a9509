"""Starts and stops the brokers, all on loopback."""

import json
import os
import shutil
import signal
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .plan import PERF
from .process import Failure, output, running
from .results import FLOOR, KAFKA, KEROLOX

START_SECONDS = 120
METRICS_SECONDS = 1.1
DATA = "data"
KEROLOX_PORTS, ROCKETMQ_PORTS, KAFKA_PORTS = 19100, 19200, 19300
"""The first of a hundred each."""


@dataclass(frozen=True)
class Broker:
    label: str
    pid: int
    address: str
    """What clients are given."""
    http: str | None = None
    grpc: str = ""
    credentials: tuple[str, ...] = ()
    """The flags with which a command gets in."""

    def metric(self, name: str) -> float:
        """One of Kerolox's. It first waits until they are gathered anew."""
        time.sleep(METRICS_SECONDS)
        values = dict(line.rpartition(" ")[::2] for line in fetch(f"http://{self.http}/metrics").splitlines())
        return float(values[f"kerolox_{name}"])


def fetch(url: str) -> str:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=30) as answer:
        return str(answer.read().decode())


def loopback(port: int) -> str:
    return f"127.0.0.1:{port}"


@contextmanager
def folder(path: Path) -> Iterator[Path]:
    """An empty one, which is removed on leaving."""
    path.mkdir()
    try:
        yield path
    finally:
        shutil.rmtree(path)
        os.sync()


@contextmanager
def kerolox(
    program: Path, data: Path, flags: Sequence[str], node: int = 0, under: Sequence[str] = (), label: str = KEROLOX
) -> Iterator[Broker]:
    broker, namesrv, http, grpc = (loopback(KEROLOX_PORTS + 10 * node + offset) for offset in (0, 1, 2, 4))
    command = [*under, str(program), "serve", f"--data-dir={data / DATA}", f"--listen={broker}"]
    command += [f"--namesrv-listen={namesrv}", f"--http-listen={http}", f"--grpc-listen={grpc}", *flags]
    with running(command, data / "kerolox.log") as child:
        child.line(START_SECONDS)
        yield Broker(label, child.process.pid, namesrv, http, grpc)


@contextmanager
def kerolox_cluster(program: Path, data: Path, flags: Sequence[str], first_node: int = 0) -> Iterator[Broker]:
    """Two copies and a witness. Yields the primary once both copies are in sync."""
    peers = [loopback(KEROLOX_PORTS + 10 * (first_node + node) + 3) for node in range(3)]
    with ExitStack() as stack:
        nodes = {}
        for node, peer in enumerate(peers):
            own = [f"--peer-listen={peer}", f"--peers={','.join(peers)}", f"--witness={str(node == 2).lower()}"]
            own.append("--relay-grace=0s")
            nodes[peer] = stack.enter_context(kerolox(program, data / str(node), [*flags, *own], first_node + node))
        for _ in range(100):
            time.sleep(0.3)
            status = output([program, "cluster", "status", "--json", f"--namesrv={nodes[peers[0]].address}"])
            for group in json.loads(status)["groups"]:
                if group["writable"]:
                    yield next(nodes[member["peer"]] for member in group["members"] if member["role"] == "primary")
                    return
        raise Failure("the cluster did not form")


@contextmanager
def peer(label: str, command: Sequence[str], data: Path, port: int) -> Iterator[Broker]:
    with folder(data), running(command, data / f"{data.name}.log") as child:
        pid = int(child.line(START_SECONDS).partition("pid=")[2])
        try:
            yield Broker(label, pid, loopback(port))
        finally:
            # An orderly stop is slow, and saves only data that is about to be removed.
            if child.process.poll() is None:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


@contextmanager
def floor(program: Path, data: Path) -> Iterator[Broker]:
    with folder(data), running([program, data / "file"], data / "floor.log") as child:
        yield Broker(FLOOR, child.process.pid, child.line(START_SECONDS).partition("namesrv=")[2].strip())


@contextmanager
def kafka(scratch: Path, partitions: int) -> Iterator[Broker]:
    data = scratch / "kafka"
    command = ["env", f"KAFKA_PARTITIONS={partitions}", str(PERF / "kafka/serve"), str(data), str(KAFKA_PORTS)]
    with peer(KAFKA, command, data, KAFKA_PORTS) as broker:
        yield broker
