"""What the rows share: the programs, the disk, and a RocketMQ that has been warmed up."""

import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from . import brokers, disk
from .brokers import Broker
from .load import Load
from .plan import FULL, Plan
from .process import Failure, progress
from .results import Row, Sample


@dataclass
class Rig:
    program: Path
    scratch: Path
    plan: Plan
    _rocketmq: tuple[str, Broker] | None = None
    _stack: ExitStack = field(default_factory=ExitStack)

    def load(self, broker: Broker, workload: str, *flags: str) -> Load:
        return Load(self.program, broker, workload, flags)

    def data(self) -> AbstractContextManager[Path]:
        return brokers.folder(self.scratch / "kerolox")

    def memory_flags(self) -> list[str]:
        return [] if self.plan.memory == FULL.memory else [f"--memory={self.plan.memory}B"]

    def bounded_flags(self) -> list[str]:
        return [*self.memory_flags(), f"--retention-size={self.plan.retention_size}B"]

    @contextmanager
    def kerolox(self) -> Iterator[Broker]:
        """On an empty directory."""
        with self.data() as data, brokers.kerolox(self.program, data, self.bounded_flags()) as broker:
            yield broker

    def rocketmq(self, mode: str) -> Broker:
        """It runs on for later rows, until `keep_only` stops it."""
        self.keep_only(mode)
        if not self._rocketmq:
            progress(f"  starting and warming up {brokers.ROCKETMQ_MODES[mode]}")
            broker = self._stack.enter_context(brokers.rocketmq(self.scratch, mode))
            _, run = self.load(broker, "in-flight-1024").play(f"--duration={self.plan.rocketmq_sends}s")
            # No row pulls from it in its other modes.
            until = time.monotonic() + (self.plan.rocketmq_pulls if mode == "ASYNC_FLUSH" else 0)
            while time.monotonic() < until:
                self.load(broker, "backlog-drain", f"--topic={run['topic']}").play()
            self._rocketmq = mode, broker
        return self._rocketmq[1]

    def keep_only(self, mode: str | None) -> None:
        if not self._rocketmq or self._rocketmq[0] != mode:
            self._rocketmq = None
            self._stack.close()

    def fio(self, row: Row, job: str, *idle: Broker) -> None:
        disk.settle([broker.pid for broker in idle])
        row.fio.setdefault(job, []).append(disk.fio(job, self.scratch, self.plan))

    def take_turns(
        self, row: Row, sides: Mapping[str, Callable[[], Sample]], running: list[Broker], turns: int | None = None
    ) -> None:
        """Interleaves the samples, so that a slow spell of the machine falls on all sides."""
        for _ in range(turns or self.plan.samples):
            for label, sample in sides.items():
                disk.settle([broker.pid for broker in running])
                row.add(label, sample())

    def stored_bytes(self, load: Load) -> float:
        """What a message of this load takes in Kerolox's log when frames are large, and so have little padding."""
        before = load.broker.metric("log_committed_bytes_total")
        _, run = load.play("--in-flight=1024", "--duration=1s")
        size = load.broker.metric("log_committed_bytes_total") - before
        return round(size / int(run["check"]["expected"]), 1)

    def fill_log(self, loads: list[Load], size: int) -> int:
        """Sends until Kerolox's log holds `size` bytes, with all the loads at once. Says what it holds."""
        sent, held = 0, 0.0
        while held < size:
            # The first round is half of the size, and shows what a byte of a body takes in the log.
            share = round(((size - held) * sent / held * 1.01 if sent else size / 2) / len(loads)) + (1 << 20)
            with ThreadPoolExecutor() as pool:
                list(pool.map(Load.fill, loads, [share] * len(loads)))
            sent, before, held = sent + share * len(loads), held, loads[0].broker.metric("log_retained_bytes")
            if held <= before:
                raise Failure("Kerolox's log does not grow")
        return int(held)
