"""Drains of a backlog that is larger than Kerolox's memory."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from .. import disk
from ..brokers import Broker
from ..load import Load
from ..process import Failure
from ..results import KEROLOX, Row, Sample
from ..rig import Rig

TIMES_MEMORY = 4
QUIET = "Kerolox, quiet"
FROM_DISK_MAX = 0.01
"""Of what RocketMQ serves, if it is to count as reading from the page cache."""


def filled(rig: Rig, broker: Broker) -> Load:
    rig.load(broker, "backlog-fill").fill(TIMES_MEMORY * rig.plan.memory)
    return rig.load(broker, "backlog-drain")


def steady_sends(rig: Rig, broker: Broker) -> Load:
    # The warm-up keeps new connections out of the tail.
    return rig.load(broker, "open-10000", "--warm-up=500ms")


def drain(rig: Rig, row: Row) -> None:
    theirs = rig.rocketmq("ASYNC_FLUSH")
    with rig.kerolox() as ours:
        loads = {broker.label: filled(rig, broker) for broker in (ours, theirs)}
        _, run = loads[KEROLOX].play()
        row.facts["stored_bytes"] = round(ours.metric("log_committed_bytes_total") / run["messages"], 1)
        loads[theirs.label].play()
        rig.fio(row, disk.READS, ours, theirs)
        sides = {label: partial(whole_drain, load) for label, load in loads.items()}
        rig.take_turns(row, sides, [ours, theirs], rig.plan.drains)
        rig.fio(row, disk.READS, ours, theirs)
    for sample in row.sides[theirs.label]:
        if (sample.per_pull or 0) < run["pull_size"] - 1:
            raise Failure(f"RocketMQ gave {sample.per_pull} messages a pull, not {run['pull_size']}")
        if (sample.read or 0) > FROM_DISK_MAX * sample.rate * run["body_bytes"]:
            raise Failure("RocketMQ read from the disk: the page cache is too small for the backlog")


def whole_drain(load: Load) -> Sample:
    return load.play()[0]


def sends_beside_drain(rig: Rig, row: Row) -> None:
    with rig.kerolox() as ours:
        backlog, sends = filled(rig, ours), steady_sends(rig, ours)
        sends.sample(rig.plan.row_warm_up)
        rig.fio(row, disk.SYNCED_4K, ours)
        drains: list[Sample] = []

        def drain_until(done: threading.Event) -> None:
            while not done.is_set():
                drains.append(whole_drain(backlog))

        def beside_drain() -> Sample:
            done = threading.Event()
            with ThreadPoolExecutor() as pool:
                draining = pool.submit(drain_until, done)
                try:
                    sample = sends.sample(rig.plan.sample_time)
                finally:
                    done.set()
                draining.result()
            # Much of the broker's work was for the drain.
            sample.cpu_us = sample.read = None
            return sample

        rig.take_turns(row, {KEROLOX: beside_drain, QUIET: partial(sends.sample, rig.plan.sample_time)}, [ours])
    row.facts["drain_rates"] = [sample.rate for sample in drains]
    row.facts["drain_errors"] = sum(sample.errors for sample in drains)
