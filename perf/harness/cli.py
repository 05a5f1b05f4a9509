"""Measures Kerolox against the floor, Apache RocketMQ, Apache Kafka and fio, and writes a report.

After the build, all the rows take about 50 minutes, 20 GB of disk and 16 GB of memory. They need cargo, a JDK 17,
Maven, fio and openssl. `shards` needs a valgrind later than 3.19, which VALGRIND may name. `open-messaging` is skipped
unless OMB_HOME names an installation of the OpenMessaging benchmark.
The exit status is 1 if a row could not be measured. A missed target is a result.
"""

import argparse
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

from . import measure, results
from .plan import FULL, PERF, QUICK, Plan
from .process import Failure, progress
from .report import files
from .table import TABLE


def row_names(text: str) -> list[str]:
    names = text.split(",")
    if unknown := [name for name in names if name not in TABLE]:
        raise argparse.ArgumentTypeError(f"no row is named {unknown[0]!r}: choose from {', '.join(TABLE)}")
    return [name for name in TABLE if name in names]


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def full_path(text: str) -> Path:
    return Path(text).resolve()


def program(text: str) -> Path:
    if not (os.path.isfile(text) and os.access(text, os.X_OK)):
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return full_path(text)


def arguments() -> argparse.Namespace:
    rows = "rows:\n" + "\n".join(f"  {name:18}{entry.title}" for name, entry in TABLE.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=rows, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--rows", type=row_names, default=list(TABLE), metavar="A,B", help="measure only these; other saved rows stay")
    add("--quick", action="store_true", help="tiny times and sizes, to see that it all runs")
    add("--samples", type=count, metavar="N", help="of each side in every row (default: 5 or 3); more take more disk")
    add("--long-run", type=count, metavar="SECONDS", help=f"the length of `long-run` (default: {FULL.long_run_time})")
    add("--kerolox", type=program, metavar="PATH", help="the program to measure (default: build it)")
    add("--dir", type=full_path, default=PERF / "target", help="a folder on the disk to measure (default: perf/target)")
    add(
        "--out", type=full_path, default=PERF / "results", metavar="DIR", help="for the results (default: perf/results)"
    )
    add("--report-only", action="store_true", help="measure nothing, and make the report from the saved results")
    add(
        "--publish",
        nargs="?",
        const=PERF.parent / "docs/reference/performance.md",
        type=full_path,
        metavar="PAGE",
        help="also put the table into this page, and the plots beside it (default: docs/reference/performance.md)",
    )
    return parser.parse_args()


def plan_of(args: argparse.Namespace) -> Plan:
    plan = QUICK if args.quick else FULL
    if args.samples:
        plan = replace(plan, samples=args.samples, few_samples=args.samples)
    return replace(plan, long_run_time=args.long_run or plan.long_run_time)


def main() -> None:
    args = arguments()
    # The servers are then stopped and their data is removed, as after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # These would change the broker's defaults.
    for name in [name for name in os.environ if name.startswith("KEROLOX_")]:
        del os.environ[name]
    saved, failed = args.out / "rows.json", []
    try:
        if args.publish:
            files.around_figures(args.publish)
        if not args.report_only:
            args.out.mkdir(parents=True, exist_ok=True)
            failed = measure.run(args.rows, plan_of(args), args.kerolox, args.dir, saved)
        if not (rows := results.load(saved)):
            raise Failure(f"there are no results in {args.out}")
        progress(f"wrote {files.write(rows, args.out)}")
        if args.publish:
            files.publish(rows, args.publish)
            progress(f"wrote {args.publish}")
    except (Failure, OSError) as failure:
        sys.exit(f"error: {failure}")
    except KeyboardInterrupt:
        sys.exit("interrupted: the finished rows are saved, and --report-only reports them")
    if failed:
        sys.exit(f"error: could not measure {', '.join(failed)}")
