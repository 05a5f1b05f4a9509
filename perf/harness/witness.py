"""Notes, apart from any broker, when the disk or the whole machine holds things up."""

import mmap
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

BLOCK_BYTES = 4096
PAUSE_SECONDS = 0.02
NOTED_SECONDS = 0.03


@dataclass
class Witness:
    holdups: list[tuple[float, float]] = field(default_factory=list)
    """From and until when, since 1970."""

    def watch(self, step: Callable[[], None], done: threading.Event) -> None:
        while not done.is_set():
            due = time.time() + PAUSE_SECONDS
            time.sleep(PAUSE_SECONDS)
            step()
            if (now := time.time()) - due > NOTED_SECONDS:
                self.holdups.append((due, now))

    def longest_ms(self, start: float, end: float) -> int:
        """The longest hold-up, as far as it lies between those times."""
        return round(1e3 * max([0, *(min(until, end) - max(since, start) for since, until in self.holdups)]))


@contextmanager
def witnesses(path: Path) -> Iterator[tuple[Witness, Witness]]:
    """One syncs a direct write to `path` between its sleeps, and the other only sleeps."""
    disk, machine, done = Witness(), Witness(), threading.Event()
    # A mapping is aligned, as direct IO requires.
    block = mmap.mmap(-1, BLOCK_BYTES)
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)

    def write() -> None:
        os.pwrite(file, block, 0)
        os.fdatasync(file)

    try:
        write()
        with ThreadPoolExecutor() as pool:
            watching = [pool.submit(disk.watch, write, done), pool.submit(machine.watch, lambda: None, done)]
            try:
                yield disk, machine
            finally:
                done.set()
            for thread in watching:
                thread.result()
    finally:
        os.close(file)
        path.unlink()
