"""A broker of the built program, on ports that the kernel picks."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

KEROLOX = os.environ.get("KEROLOX_BIN", str(Path(__file__).resolve().parents[2] / "target/debug/kerolox"))


@dataclass
class Broker:
    pid: int
    name_server: str
    http: str

    def run(self, *args: str) -> str:
        """What a command that must succeed prints."""
        return subprocess.check_output([KEROLOX, *args], env={"NAMESRV_ADDR": self.name_server}, text=True)

    def run_line(self, line: str) -> str:
        """The same for a line that begins with `kerolox`, as a shell runs it."""
        script = f'kerolox() {{ "$PROGRAM" "$@"; }}; {line}'
        return subprocess.check_output(["/bin/sh", "-c", script], env={"PROGRAM": KEROLOX}, text=True)


@contextmanager
def serving(data: Path) -> Iterator[Broker]:
    if not os.access(KEROLOX, os.X_OK):
        sys.exit(f"there is no {KEROLOX}: run `cargo build`, or set KEROLOX_BIN")
    ports = [f"--{name}=127.0.0.1:0" for name in ("listen", "namesrv-listen", "http-listen")]
    command = [KEROLOX, "serve", f"--data-dir={data}", "--segment-size=16MiB", *ports]
    with subprocess.Popen(command, env={"RUST_LOG": "error"}, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline() if process.stdout else ""
            assert line.startswith("kerolox ready"), "the broker did not start"
            fields = dict(word.split("=", 1) for word in line.split() if "=" in word)
            yield Broker(process.pid, fields["namesrv"], fields["http"])
        finally:
            process.kill()
