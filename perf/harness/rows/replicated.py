"""Two synced copies on each side.

RocketMQ opens its replication port on every interface, so this row runs in a process of its own, on a network that
has only loopback.
"""

import pickle
import subprocess
import sys

from .. import brokers, disk, process
from ..plan import PERF
from ..process import Failure, output
from ..results import Row
from ..rig import Rig
from .sends import compare


def two_copies(rig: Rig, row: Row) -> None:
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-m", __name__]
    given = pickle.dumps((Rig(rig.program, rig.scratch, rig.plan), row, process.BEGAN))
    # If interrupted, this waits for the other process to stop its servers.
    with subprocess.Popen(command, cwd=PERF, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as isolated:
        try:
            measured, _ = isolated.communicate(given)
        finally:
            isolated.wait()
    if isolated.returncode:
        raise Failure("it could not run under `unshare --map-root-user --net`: see standard error")
    vars(row).update(vars(pickle.loads(measured)))


def measure(rig: Rig, row: Row) -> None:
    output(["ip", "link", "set", "lo", "up"])
    try:
        theirs = rig.rocketmq("REPLICATED")
        with rig.data() as data, brokers.kerolox_cluster(rig.program, data, rig.bounded_flags()) as ours:
            loads = {broker.label: rig.load(broker, "in-flight-1024") for broker in (ours, theirs)}
            compare(rig, row, loads, disk.SYNCED_1M)
    finally:
        rig.keep_only(None)


def main() -> None:
    rig, row, process.BEGAN = pickle.load(sys.stdin.buffer)
    try:
        measure(rig, row)
    except Failure as failure:
        row.failure = str(failure)
    pickle.dump(row, sys.stdout.buffer)


if __name__ == "__main__":
    main()
