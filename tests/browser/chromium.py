"""Drives headless Chromium through the DevTools protocol, on a pair of pipes."""

import base64
import fcntl
import json
import os
import select
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PATIENCE_SECONDS = 90
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--hide-scrollbars",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
]
# The name of each view, its width in pixels and its colour scheme. A page is left in the last.
VIEWS = [("narrow", 420, "light"), ("dark", 1200, "dark"), ("light", 1200, "light")]

Json = dict[str, Any]


class Browser:
    """One tab."""

    def __init__(self, commands: int, answers: int, screenshots: Path | None) -> None:
        self._commands, self._answers, self._screenshots = commands, answers, screenshots
        self._input, self._calls = b"", 0
        self._events: list[Json] = []
        self._address: Json = {}
        target = self._call("Target.createTarget", url="about:blank")["targetId"]
        self._address = self._call("Target.attachToTarget", targetId=target, flatten=True)
        for domain in ("Page", "Network", "Log"):
            self._call(f"{domain}.enable")

    def visit(self, url: str, name: str) -> None:
        """Fails if the page asks for anything else, logs an error, or is wider than the screen in any view."""
        self._events.clear()
        outcome = self._call("Page.navigate", url=url)
        assert "errorText" not in outcome, f"{url}: {outcome}"
        while not self._seen("Page.loadEventFired"):
            self._events.append(self._read())
        for view, width, scheme in VIEWS:
            self._call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
            self._call("Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False)
            assert self.is_true("document.documentElement.scrollWidth <= innerWidth"), f"too wide in view {view}"
            if self._screenshots:
                self._screenshots.mkdir(parents=True, exist_ok=True)
                picture = self._call("Page.captureScreenshot", captureBeyondViewport=True)["data"]
                (self._screenshots / f"{name}-{view}.png").write_bytes(base64.b64decode(picture))
        requested = {event["request"]["url"] for event in self._seen("Network.requestWillBeSent")}
        assert requested - {"data:,"} == {url}, f"the page asked for {requested}"
        errors = [
            event["entry"]["text"] for event in self._seen("Log.entryAdded") if event["entry"]["level"] == "error"
        ]
        assert not errors, errors

    def strings(self, selector: str, expression: str = "it.textContent") -> list[str]:
        """A JavaScript expression of `it`, for each element that matches."""
        found = self._evaluate(
            f"[...document.querySelectorAll({json.dumps(selector)})].map(it => String({expression}))"
        )
        return list(found["value"])

    def rows(self, table: str) -> list[dict[str, str]]:
        """The rows of a table, by the titles of its columns."""
        rows = self.strings(f"{table} tr", "JSON.stringify([...it.cells].map(cell => cell.textContent))")
        titles, *body = map(json.loads, rows)
        return [dict(zip(titles, cells, strict=True)) for cells in body]

    def is_true(self, expression: str) -> bool:
        return self._evaluate(expression)["value"] is True

    def _evaluate(self, expression: str) -> Json:
        outcome = self._call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in outcome, outcome
        return dict(outcome["result"])

    def _seen(self, method: str) -> list[Json]:
        return [event["params"] for event in self._events if event.get("method") == method]

    def _call(self, method: str, **params: object) -> Json:
        self._calls += 1
        command = {"id": self._calls, "method": method, "params": params, **self._address}
        os.write(self._commands, json.dumps(command).encode() + b"\0")
        while (message := self._read()).get("id") != self._calls:
            self._events.append(message)
        assert "error" not in message, f"{method}: {message['error']}"
        return dict(message["result"])

    def _read(self) -> Json:
        while b"\0" not in self._input:
            assert select.select([self._answers], [], [], PATIENCE_SECONDS)[0], "Chromium has stopped answering"
            chunk = os.read(self._answers, 1 << 20)
            assert chunk, "Chromium has exited"
            self._input += chunk
        message, _, self._input = self._input.partition(b"\0")
        return dict(json.loads(message))


@contextmanager
def open_browser(screenshots: Path | None) -> Iterator[Browser]:
    names = [os.environ["CHROMIUM"]] if "CHROMIUM" in os.environ else ["chromium", "chromium-browser", "google-chrome"]
    program = next(filter(None, map(shutil.which, names)), None)
    if not program:
        sys.exit("install Chromium, or set CHROMIUM to its path")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile, tempfile.TemporaryFile("w+") as log:
        # Chromium does not start as root with its sandbox on.
        flags = [*FLAGS, f"--user-data-dir={profile}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
        (its_commands, commands), (answers, its_answers) = os.pipe(), os.pipe()
        # It reads descriptor 3 and writes 4. The copies lie above those, so that placing one overwrites no other.
        copies = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 5) for fd in (*[log.fileno()] * 2, its_commands, its_answers)]
        places = [(os.POSIX_SPAWN_DUP2, fd, place) for place, fd in enumerate(copies, start=1)]
        pid = os.posix_spawn(program, [program, *flags], os.environ, file_actions=places, setpgroup=0)
        for fd in (*copies, its_commands, its_answers):
            os.close(fd)
        browser = None
        try:
            browser = Browser(commands, answers, screenshots)
            yield browser
        finally:
            os.killpg(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            if not browser:
                log.seek(0)
                print(log.read(), file=sys.stderr)
