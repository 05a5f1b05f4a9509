"""An S3 server on loopback, and a proxy that makes it seem far away."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .brokers import Broker, peer
from .plan import MIB, PERF

FIRST_PORT = 19400
PORTS = 8
METHODS = (b"GET ", b"PUT ", b"POST ", b"HEAD ", b"DELETE ")


@contextmanager
def start(scratch: Path) -> Iterator[Broker]:
    """It has the lowest priority, since a real store takes none of the broker's CPU."""
    ports = [str(FIRST_PORT + offset) for offset in range(PORTS)]
    command = ["chrt", "--idle", "0", str(PERF.parent / "tests/s3/serve"), str(scratch / "s3"), *ports]
    with peer("S3", command, scratch / "s3", FIRST_PORT) as server:
        yield server


def variables(address: str) -> list[str]:
    """Put these before a command that is to use the server at `address`."""
    keys = ["AWS_ACCESS_KEY_ID=tester", "AWS_SECRET_ACCESS_KEY=tester-secret"]
    return ["env", f"AWS_ENDPOINT_URL=http://{address}", *keys, "NO_PROXY=*"]


@contextmanager
def delayed(seconds: float) -> Iterator[str]:
    """Yields an address at which each request waits this long before it reaches the server."""
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        threading.Thread(target=accept, args=(listener, seconds), daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


def accept(listener: socket.socket, seconds: float) -> None:
    with suppress(OSError):
        while True:
            client = listener.accept()[0]
            server = socket.create_connection(("127.0.0.1", FIRST_PORT))
            for end in client, server:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=pass_requests, args=(client, server, seconds), daemon=True).start()
            threading.Thread(target=pass_answers, args=(server, client), daemon=True).start()


def pass_requests(client: socket.socket, server: socket.socket, seconds: float) -> None:
    with suppress(OSError):
        while data := client.recv(MIB):
            if data.startswith(METHODS):
                time.sleep(seconds)
            server.sendall(data)
        server.shutdown(socket.SHUT_WR)


def pass_answers(server: socket.socket, client: socket.socket) -> None:
    """The bytes go through a pipe, so that they stay in the kernel."""
    out, into = os.pipe()
    with suppress(OSError), server, client:
        while left := os.splice(server.fileno(), into, MIB):
            while left:
                left -= os.splice(out, client.fileno(), left)
    os.close(out)
    os.close(into)
