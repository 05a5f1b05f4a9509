"""Runs rows, and saves the results after each."""

import os
import shutil
import subprocess
import tempfile
import time
import traceback
from pathlib import Path

from . import disk, results, setting
from .plan import FULL, PERF, Plan
from .process import Failure, output, progress
from .results import Row
from .rig import Rig
from .rows import shards
from .table import TABLE, disk_needs


def run(names: list[str], plan: Plan, program: Path | None, folder: Path, saved: Path) -> list[str]:
    """Gives the rows that failed."""
    rows = results.load(saved)
    folder.mkdir(parents=True, exist_ok=True)
    disk.require_room(folder, *(need * plan.disk_share for need in disk_needs([TABLE[name] for name in names])))
    built = prepare(names, program)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        # A build in the meantime must not change what is measured.
        rig = Rig(Path(shutil.copy(built, Path(scratch, "program"))), Path(scratch), plan)
        described = setting.describe(rig.program, rig.scratch)
        try:
            for number, name in enumerate(names, 1):
                progress(f"{name} ({number} of {len(names)})")
                rows[name] = one_row(rig, name, described)
                results.save(saved, rows)
        finally:
            rig.keep_only(None)
    return [name for name in names if rows[name].failure]


def prepare(names: list[str], program: Path | None) -> Path:
    """Checks the tools, fetches the peers and, if no program is given, builds one."""
    peers = sorted({peer for name in names if (peer := TABLE[name].peer)})
    tools = ["cargo", "fio", "java", "findmnt", "openssl", *(["mvn", "javac", "ss"] if peers else [])]
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        raise Failure(f"install {', '.join(missing)} first")
    if "shards" in names and (fault := shards.valgrind_fault()):
        progress(f"the row `shards` will fail: {fault}")
    for peer in peers:
        output([PERF / peer / "serve", "--fetch"])
    if program:
        return program
    progress("building")
    if subprocess.run(["cargo", "build", "--release", "--locked"], cwd=PERF.parent, check=False).returncode:
        raise Failure("the build failed")
    return PERF.parent / os.environ.get("CARGO_TARGET_DIR", "target") / "release/kerolox"


def one_row(rig: Rig, name: str, described: dict[str, str]) -> Row:
    entry, began = TABLE[name], time.monotonic()
    row = Row(time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()), rig.plan != FULL, described)
    try:
        rig.keep_only(entry.rocketmq)
        entry.measure(rig, row)
        for verdict in [] if row.failure else entry.judge(row):
            progress("  " + "; ".join(filter(None, [verdict.aspect, verdict.ours, verdict.theirs])))
    except Failure as failure:
        row.failure = str(failure)
    except Exception as error:
        traceback.print_exc()
        row.failure = repr(error)
    if row.failure:
        row.failure = row.failure.replace(f"{rig.scratch}/", "")
        progress(f"  failed: {row.failure}")
        # It may be what failed.
        rig.keep_only(None)
    row.seconds = round(time.monotonic() - began)
    return row
