"""A broker whose history is on an S3 server."""

import os
import signal
import time
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from statistics import median

from .. import brokers, disk, s3
from ..brokers import Broker
from ..plan import MIB
from ..process import Failure, memory, output
from ..results import KEROLOX, Row, Sample
from ..rig import Rig
from .backlog import QUIET, whole_drain

NO_TIER = "no tier"
LOCAL = "from disk"
DELAY_SECONDS = 0.03
PATIENCE_SECONDS = 600
LEAVE_THE_DISK = ("--local-retention=1s", "--tier-interval=1s")
SMALL_TOPIC = "--topic=kerolox-bench-small"
ROUNDS = 25
"""A small topic is sent to this often, between the sends to a large one."""


def tiered(rig: Rig, data: Path, address: str, *flags: str) -> AbstractContextManager[Broker]:
    all_flags = [*rig.flags(), "--tier-url=s3://tier/perf", *flags]
    return brokers.kerolox(rig.program, data, all_flags, under=s3.variables(address))


def await_metric(broker: Broker, name: str, at_most: float) -> None:
    give_up_at = time.monotonic() + PATIENCE_SECONDS
    while broker.metric(name) > at_most:
        if time.monotonic() > give_up_at:
            raise Failure(f"{name} stays above {at_most}")


def sends(rig: Rig, row: Row) -> None:
    """Each sample begins with nothing to upload. The store's own work is not the broker's, but takes the same CPUs."""
    local = f"--local-retention-size={rig.plan.retention_size}B"
    with (
        s3.start(rig.scratch) as store,
        rig.data() as data,
        tiered(rig, data, store.address, local) as ours,
        rig.kerolox(NO_TIER, node=1) as plain,
    ):
        shares = row.facts["uploaded_meanwhile"] = []

        def uploading() -> Sample:
            before = [ours.metric(name) for name in ("log_committed_bytes_total", "tier_log_bytes")]
            sample = rig.load(ours, "in-flight-1024").sample(rig.plan.tier_sample_time, rig.plan.sample_warm_up)
            uploaded = ours.metric("tier_log_bytes") - before[1]
            shares.append(round(uploaded / (ours.metric("log_committed_bytes_total") - before[0]), 2))
            await_metric(ours, "tier_waiting_bytes", 0)
            return sample

        without = partial(rig.load(plain, "in-flight-1024").sample, rig.plan.tier_sample_time, rig.plan.sample_warm_up)
        for warm_up in uploading, without:
            warm_up()
        rig.fio(row, disk.SYNCED_1M, ours, plain)
        rig.take_turns(row, {KEROLOX: uploading, NO_TIER: without}, [ours, plain], rig.plan.few_samples)


def tail(rig: Rig, row: Row) -> None:
    """The store is frozen while a backlog is written, so the broker uploads as fast as it can during each sample."""
    with s3.start(rig.scratch) as store, rig.data() as data, tiered(rig, data, store.address) as ours:
        steady = rig.load(ours, "open-10000")
        steady.sample(rig.plan.row_warm_up)
        rig.fio(row, disk.SYNCED_4K, ours)

        def beside_upload() -> Sample:
            os.kill(store.pid, signal.SIGSTOP)
            rig.load(ours, "backlog-fill").fill(rig.plan.copied)
            disk.settle([ours.pid])
            os.kill(store.pid, signal.SIGCONT)
            sample = rig.sample(steady)
            await_metric(ours, "tier_waiting_bytes", 0)
            sample.cpu_us = sample.read = None
            return sample

        rig.take_turns(row, {KEROLOX: beside_upload, QUIET: partial(rig.sample, steady)}, [ours], rig.plan.few_samples)


def replay(rig: Rig, row: Row) -> None:
    with (
        s3.start(rig.scratch) as store,
        s3.delayed(DELAY_SECONDS) as far,
        rig.data() as data,
        rig.data("plain") as plain_data,
    ):
        with tiered(rig, data, store.address, *LEAVE_THE_DISK) as ours:
            rig.load(ours, "backlog-fill").fill(rig.plan.backlog)
            await_metric(ours, "log_retained_bytes", MIB)
        with rig.reopened(plain_data, LOCAL) as plain:
            rig.load(plain, "backlog-fill").fill(rig.plan.backlog)

        def after_start(start: partial[AbstractContextManager[Broker]]) -> Sample:
            with start() as broker:
                disk.settle([broker.pid])
                return whole_drain(rig.load(broker, "backlog-drain"))

        starts = {KEROLOX: partial(tiered, rig, data, far), LOCAL: partial(rig.reopened, plain_data, LOCAL)}
        sides = {side: partial(after_start, start) for side, start in starts.items()}
        rig.take_turns(row, sides, [], rig.plan.few_samples)


def small_topic(rig: Rig, row: Row) -> None:
    with s3.start(rig.scratch) as store, rig.data() as data:
        with tiered(rig, data, store.address) as ours:
            for _ in range(ROUNDS):
                rig.load(ours, "backlog-fill").fill(rig.plan.copied * 99 // 100 // ROUNDS)
                rig.load(ours, "backlog-fill", SMALL_TOPIC).fill(rig.plan.copied // 100 // ROUNDS)
            row.facts["log_bytes"] = ours.metric("log_committed_bytes_total")
        with tiered(rig, data, store.address, *LEAVE_THE_DISK) as ours:
            await_metric(ours, "log_retained_bytes", MIB)
        with tiered(rig, data, store.address) as ours:
            row.add(KEROLOX, whole_drain(rig.load(ours, "backlog-drain", SMALL_TOPIC)))
            row.facts["fetched_bytes"] = ours.metric("tier_read_bytes_total")


def growth(rig: Rig, row: Row) -> None:
    """Small segments make many objects. The memory is taken once the broker has served its oldest message."""
    flags = ("--segment-size=16MiB", *LEAVE_THE_DISK)
    row.facts = {"tier_bytes": [], "resident": [], "ready": []}
    with s3.start(rig.scratch) as store, rig.data() as data:
        for more in 1, 9:
            with tiered(rig, data, store.address, *flags) as ours:
                rig.load(ours, "backlog-fill").fill(more * rig.plan.tiered)
                await_metric(ours, "log_retained_bytes", MIB)
                row.facts["tier_bytes"].append(ours.metric("tier_log_bytes"))
            ready, resident = [], []
            for _ in range(rig.plan.samples):
                began = time.monotonic()
                with tiered(rig, data, store.address, "--local-retention=1s") as ours:
                    ready.append(time.monotonic() - began)
                    output([rig.program, "consume", "kerolox-bench-backlog", "--count=1", f"--namesrv={ours.address}"])
                    resident.append(memory(ours.pid, "VmRSS"))
            row.facts["ready"].append(round(median(ready), 3))
            row.facts["resident"].append(median(resident))
