"""Opens pages in the installed Chromium through Playwright, and makes the checks that every page must pass."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from playwright.sync_api import Browser as Chromium
from playwright.sync_api import ConsoleMessage, Page, sync_playwright

PATIENCE_SECONDS = 90
# Playwright turns off Chromium's background traffic. These keep whatever remains on loopback.
FLAGS = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
# The name of each view, its width in pixels and its colour scheme. A page is left in the last.
VIEWS: list[tuple[str, int, Literal["light", "dark"]]] = [
    ("phone", 390, "light"),
    ("dark", 1280, "dark"),
    ("light", 1280, "light"),
]


@dataclass
class Browser:
    """A running Chromium, and the folder for pictures of the pages that it visits, if any are wanted."""

    chromium: Chromium
    screenshots: Path | None

    def visit(self, url: str, name: str) -> Page:
        """Fails if the page asks for anything else, logs an error, or is wider than the screen in any view."""
        requested: set[str] = set()
        logged: list[ConsoleMessage] = []
        page = self.chromium.new_page()
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        page.on("request", lambda request: requested.add(request.url))
        page.on("console", lambda message: logged.append(message))
        page.goto(url)
        # Some pages reload themselves, which must not happen between two checks.
        page.evaluate("window.stop()")
        for view, width, scheme in VIEWS:
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), f"too wide in view {view}"
            if self.screenshots:
                page.screenshot(path=self.screenshots / f"{name}-{view}.png", full_page=True)
        assert requested - {"data:,"} == {url}, f"the page asked for {requested}"
        errors = [message.text for message in logged if message.type == "error"]
        assert not errors, errors
        return page


def table_rows(page: Page, table: str) -> list[dict[str, str]]:
    """The rows of a table, by the titles of its columns."""
    titles, *body = [row.locator("th, td").all_text_contents() for row in page.locator(f"{table} tr").all()]
    return [dict(zip(titles, cells, strict=True)) for cells in body]


def heights(page: Page, selector: str) -> list[float]:
    """The rendered height of each element that matches, in pixels."""
    return list(page.locator(selector).evaluate_all("all => all.map(it => it.getBoundingClientRect().height)"))


@contextmanager
def open_browser(screenshots: Path | None) -> Iterator[Browser]:
    names = [os.environ["CHROMIUM"]] if "CHROMIUM" in os.environ else ["chromium", "chromium-browser", "google-chrome"]
    program = next(filter(None, map(shutil.which, names)), None)
    if not program:
        sys.exit("install Chromium, or set CHROMIUM to its path")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=FLAGS) as chromium:
        yield Browser(chromium, screenshots)
