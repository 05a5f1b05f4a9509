"""Loads Kerolox's pages in headless Chromium, and checks what is rendered and that nothing else is loaded.

KEROLOX_BIN names the program (default: target/debug/kerolox), and CHROMIUM the browser (default: found on PATH).
Each case_NAME.py beside this file is a case: it defines `check(browser: Browser, scratch: Path) -> None`.
"""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

from browser import open_browser

CASES = sorted(path.stem.removeprefix("case_") for path in Path(__file__).resolve().parent.glob("case_*.py"))


def main() -> None:
    parser = argparse.ArgumentParser(
        "tests/browser/run", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--screenshots", type=Path, metavar="DIR", help="save pictures of each page here")
    args = parser.parse_args()
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"no case is named {', '.join(unknown)}: choose from {', '.join(CASES)}")
    if not __debug__:
        sys.exit("the checks are assertions: unset PYTHONOPTIMIZE")
    with open_browser(args.screenshots) as browser:
        for name in args.cases or CASES:
            with tempfile.TemporaryDirectory() as scratch:
                importlib.import_module(f"case_{name}").check(browser, Path(scratch))
            print(f"{name}: ok")


if __name__ == "__main__":
    main()
