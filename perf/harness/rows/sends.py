"""The rows that hold one kind of send against another."""

import json
import os
from functools import partial

from .. import disk
from ..brokers import Broker
from ..load import Load
from ..process import confined, output
from ..results import KEROLOX, Json, Row
from ..rig import Rig

FEW_QUEUES = "Kerolox, 8 queues"


def against_rocketmq(
    rig: Rig, row: Row, workload: str, mode: str = "ASYNC_FLUSH", job: str = disk.SYNCED_1M, stages: bool = False
) -> None:
    theirs = rig.rocketmq(mode)
    with rig.kerolox() as ours:
        load = rig.load(ours, workload)
        compare(rig, row, {KEROLOX: load, theirs.label: rig.load(theirs, workload)}, job, stages)
        row.facts["stored_bytes"] = rig.stored_bytes(load)


def recycled_batches(rig: Rig, row: Row) -> None:
    """As a broker runs once retention has begun: over the blocks of expired segments, as fio does."""
    with rig.kerolox() as ours:
        load = rig.load(ours, "batch-32")
        while ours.metric("log_committed_bytes_total") < rig.plan.retention_size + 2 * rig.plan.memory:
            load.sample(rig.plan.sample_time)
        compare(rig, row, {KEROLOX: load}, disk.SYNCED_1M)
        row.facts["stored_bytes"] = rig.stored_bytes(load)


def open_loop(rig: Rig, row: Row, one_cpu: bool = False) -> None:
    theirs = rig.rocketmq("ASYNC_FLUSH")
    with rig.kerolox() as ours, confined([os.getpid(), ours.pid, theirs.pid] if one_cpu else []):
        # The warm-up keeps new connections out of the tail.
        flags = "--warm-up=500ms", "--check=ids"
        loads = {broker.label: rig.load(broker, "end-to-end-10000", *flags) for broker in (ours, theirs)}
        compare(rig, row, loads, disk.SYNCED_4K)


def many_queues(rig: Rig, row: Row) -> None:
    with rig.kerolox() as ours:
        many, few = rig.load(ours, "queues-10000"), rig.load(ours, "in-flight-1024")
        compare(rig, row, {KEROLOX: many, FEW_QUEUES: few}, disk.SYNCED_1M)
        row.facts["stored_bytes"] = rig.stored_bytes(few)


def compare(rig: Rig, row: Row, loads: dict[str, Load], job: str, stages: bool = False) -> None:
    running = [load.broker for load in loads.values()]
    for load in loads.values():
        load.sample(rig.plan.row_warm_up)
    rig.fio(row, job, *running)
    rig.take_turns(row, {label: partial(load.sample, rig.plan.sample_time) for label, load in loads.items()}, running)
    if stages:
        row.facts["stages"] = stage_medians(rig, loads[KEROLOX].broker)
    rig.fio(row, job, *running)


def stage_medians(rig: Rig, broker: Broker) -> Json:
    """In microseconds, over the samples of the last half minute."""
    shown = output([rig.program, "latency", "--once", "--json", "--window=30s", f"--namesrv={broker.address}"])
    stages = json.loads(shown)["brokers"][0]["stages"]
    return {stage["stage"]: stage["p50_us"] for stage in stages if stage["request"] == "send"}
