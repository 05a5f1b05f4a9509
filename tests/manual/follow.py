"""Follows a page of the manual as its reader would, in an empty directory and with two terminals.

- A `sh` block is run in the second terminal, and every command in it must succeed.
- A block that starts a server is run in the first terminal instead. "Ctrl-C" in the text stops it.
- Each line of a `text` block must be in what the block before it has printed. Numbers and spacing may differ.
- A `python` block is saved under the name that the text before it gives.
- A quotation must be on the page of the console that the text has last linked to.

`cargo` is replaced by a script that uses the program under test, since a release build would take ten minutes.
"""

import html
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PATIENCE_SECONDS = 120
PARTS = re.compile(r"^```(?P<language>\w*)\n(?P<code>.*?)^```$|^> (?P<quotation>[^\n]*)$", re.MULTILINE | re.DOTALL)
SERVERS = re.compile(r"kerolox serve|cargo run .* serve|tools/cluster$")
CARGO = """#!/bin/bash
case $* in
    "install --locked --path .") ln -sf "$KEROLOX_BIN" "$(dirname "$0")/kerolox" ;;
    "run --release -- "*) exec "$KEROLOX_BIN" "${@:4}" ;;
    test) ;; # .ci/run does that itself.
    *) echo "this test does not know: cargo $*" >&2 && exit 1 ;;
esac
"""
DONE = "the block is done"


class Terminal:
    """A shell that ends at the first command that fails."""

    def __init__(self, directory: Path, log: Path) -> None:
        self.log = log
        environment = os.environ | {"PATH": f"{directory}/bin:{os.environ['PATH']}", "HOME": str(directory)}
        with log.open("w") as output:
            self.shell = subprocess.Popen(
                ["bash", "-e", "-o", "pipefail"],
                cwd=directory,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                text=True,
                start_new_session=True,
                # A script that runs in the background has this signal ignored, and would pass that on.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def run(self, commands: str, last_words: str) -> str:
        """Returns what the commands have printed, once that has the pattern `last_words`."""
        assert self.shell.stdin
        earlier = len(self.log.read_text())
        print(commands, file=self.shell.stdin, flush=True)

        def has_finished() -> bool:
            if self.shell.poll() is not None:
                sys.exit(f"this has failed:\n{commands}\n{self.log.read_text()[earlier:]}")
            return bool(re.search(last_words, self.log.read_text()[earlier:]))

        wait_for(has_finished, lambda: f"this does not finish:\n{commands}\n{self.log.read_text()[earlier:]}")
        return self.log.read_text()[earlier:]

    def interrupt(self) -> None:
        assert self.shell.stdin
        self.shell.stdin.close()
        os.killpg(self.shell.pid, signal.SIGINT)
        self.shell.wait(PATIENCE_SECONDS)


def wait_for(holds: Callable[[], bool], complaint: Callable[[], str]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds():
        if time.monotonic() > deadline:
            sys.exit(complaint())
        time.sleep(0.1)


def outline(text: str) -> str:
    """The text without what differs from one run to the next."""
    return " ".join(re.sub(r"\d[\d,.]*", "0", text).split())


def check_console(address: str, quotation: str) -> None:
    def text() -> str:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as answer:
            return html.unescape(re.sub("<[^>]*>", "", answer.read().decode()))

    wait_for(lambda: quotation in text(), lambda: f"{address} does not say: {quotation}\n{text()}")


def follow(page: str, directory: Path) -> None:
    first: Terminal | None = None
    second = Terminal(directory, directory / "second.log")
    printed, read_to = "", 0
    for part in PARTS.finditer(page):
        prose, read_to, code = page[read_to : part.start()], part.end(), part["code"]
        if first and "Ctrl-C" in prose:
            first.interrupt()
        if part["quotation"]:
            check_console(re.findall(r"<(http://[^>]*)>", prose)[-1], part["quotation"])
        elif part["language"] == "python":
            (directory / re.findall(r"`(\S+\.py)`", prose)[-1]).write_text(code)
        elif part["language"] == "text":
            if missing := [line for line in code.splitlines() if outline(line) not in outline(printed)]:
                sys.exit(f"the page shows {missing}, but the commands have printed:\n{printed}")
        elif SERVERS.match(code):
            first = Terminal(directory, directory / "first.log")
            printed = first.run(code, "kerolox ready.*\n|export NAMESRV_ADDR.*\n")
        else:
            printed = second.run(f"{{\n{code}}} </dev/null\necho {DONE}", DONE)
            print(f"{code}{printed.removesuffix(DONE + chr(10))}", flush=True)


def main() -> None:
    # The servers that are still running end with the network that `run` has made for them.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        directory = Path(scratch)
        (directory / "tools").symlink_to(ROOT / "tools")
        (directory / "bin").mkdir()
        (directory / "bin/cargo").write_text(CARGO)
        (directory / "bin/cargo").chmod(0o755)
        follow(Path(sys.argv[1]).read_text(), directory)
    print(f"{sys.argv[1]}: ok")


if __name__ == "__main__":
    main()
