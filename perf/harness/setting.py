"""The hardware and the versions that a row was measured with."""

import hashlib
import os
import platform
import re
from pathlib import Path

from .plan import GIB, PERF
from .process import output, table


def jar_version(peer: str) -> str:
    found = re.search(rf"<{peer}\.version>(.+?)<", (PERF / peer / "pom.xml").read_text())
    return found[1] if found else "unknown"


def describe(program: Path, scratch: Path) -> dict[str, str]:
    model = table(Path("/proc/cpuinfo")).get("model name", platform.machine())
    memory = int(table(Path("/proc/meminfo"))["MemTotal"].split()[0]) << 10
    file_system = output(["findmnt", "--noheadings", "--output=FSTYPE", "--target", scratch]).split()[-1]
    with program.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:8]
    return {
        "Machine": f"{len(os.sched_getaffinity(0))} CPUs ({model}), {memory / GIB:.0f} GiB, {file_system}",
        "Linux": platform.release().partition("-")[0],
        "Kerolox": f"{output([program, '--version']).split()[-1]} (SHA-256 {digest})",
        "Peers": f"RocketMQ {jar_version('rocketmq')}, Kafka {jar_version('kafka')}",
        "Tools": ", ".join(output([tool, "--version"]).splitlines()[0] for tool in ("java", "fio")),
    }
