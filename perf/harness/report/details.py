"""The figures behind the verdicts, as sections of Markdown."""

from collections import Counter
from collections.abc import Iterator
from statistics import median

from .. import disk
from ..plan import GIB, MIB
from ..results import KEROLOX, Row, middle
from ..rows.long_run import STALL_MS
from ..rows.shards import GROWING, SAME
from .summary import markdown, spread, title
from .verdict import culprit

Rows = dict[str, Row]


def ms(micros: float | None) -> str:
    return "" if micros is None else f"{micros / 1e3:,.2f} ms"


def samples(rows: Rows) -> Iterator[str]:
    lines = [
        [
            title(name, row) if label == KEROLOX else "",
            label,
            spread([sample.rate for sample in side]),
            "" if (read := middle(side, "delivered")) is None else f"{read:,.0f}",
            *(ms(middle(side, "latency_us", percentile)) for percentile in ("p50", "p99")),
            "" if (cpu := middle(side, "cpu_us")) is None else f"{cpu:,.1f} µs",
            f"{sum(sample.errors for sample in side):,}",
        ]
        for name, row in rows.items()
        for label, side in row.sides.items()
        if side[0].cores is None
    ]
    if lines:
        yield "### Samples"
        yield markdown(
            [
                "Row",
                "Side",
                "Messages/s: median (range)",
                "Read by each group",
                "p50",
                "p99",
                "CPU a message",
                "Errors",
            ],
            lines,
        )


def disk_use(rows: Rows) -> Iterator[str]:
    lines = []
    for name, row in rows.items():
        for job, rates in row.fio.items():
            moved = middle(row.sides[KEROLOX], "read" if job == disk.READS else "written") if row.sides else None
            if job == disk.SYNCED_4K:
                figures = [f"{spread(rates, 4096)}/s", f"{moved / 1e6:,.0f} MB/s" if moved else "", ""]
            else:
                ours = [f"{moved / 1e6:,.0f} MB/s", f"{moved / median(rates):.0%}"] if moved else ["", ""]
                figures = [f"{spread(rates, 1e6)} MB/s", *ours]
            lines.append([title(name, row), job, *figures])
    if lines:
        yield "### The disk"
        yield markdown(["Row", "fio's job", "fio", "Kerolox", "Share of fio"], lines)


def stages(rows: Rows) -> Iterator[str]:
    if staged := {title(name, row): row.facts["stages"] for name, row in rows.items() if "stages" in row.facts}:
        names = list(dict.fromkeys(stage for medians in staged.values() for stage in medians))
        yield "### Stages of a send"
        lines = [[label, *(f"{medians.get(name, 0):,}" for name in names)] for label, medians in staged.items()]
        yield markdown(["Median, in µs", *(f"`{name}`" for name in names)], lines)


def open_loops(rows: Rows) -> Iterator[str]:
    columns = [("latency_us", "p99"), ("latency_us", "max"), ("end_to_end_us", "p99"), ("send_delay_us", "p99")]
    lines = [
        [title(name, row) if label == KEROLOX else "", label, *(ms(middle(side, *column)) for column in columns)]
        for name, row in rows.items()
        for label, side in row.sides.items()
        if side[0].send_delay_us
    ]
    if lines:
        yield "### Open loops"
        yield markdown(
            ["Row", "Side", "Send p99", "Slowest send", "End-to-end p99", "The load's own delay, p99"], lines
        )


def remarks(rows: Rows) -> Iterator[str]:
    notes = []
    if row := rows.get("backlog"):
        for label, side in row.sides.items():
            read = (middle(side, "read") or 0) / 1e6
            notes.append(
                f"{label} gave {middle(side, 'per_pull')} messages a pull, and read {read:,.0f} MB/s from disk."
            )
    if row := rows.get("beside-drain"):
        notes.append(f"Beside the sends, the drain ran at {spread(row.facts['drain_rates'])} messages/s.")
    if row := rows.get("beside-expiry"):
        first, last = row.facts["removed_between"]
        size, count = row.facts["removed_bytes"] / GIB, row.facts["removed_files"]
        notes.append(
            f"In the expiry, {count} segments ({size:.1f} GiB) went between {first} s and {last} s of the sends."
        )
    if row := rows.get("migration"):
        notes.append(f"The copier had at most {row.facts['copier_memory'] / MIB:,.0f} MiB resident.")
    if row := rows.get("tier-sends"):
        shares = ", ".join(f"{share:.0%}" for share in row.facts["uploaded_meanwhile"][1:])
        notes.append(f"Of what each sample sent, this much reached the tier while it ran: {shares}.")
    if row := rows.get("idle"):
        notes.append(f"The idle broker had {row.facts['resident'] / MIB:,.0f} MiB resident.")
    if notes:
        yield "### Notes"
        yield "\n".join(f"- {note}" for note in notes)


def long_run(rows: Rows) -> Iterator[str]:
    if not (row := rows.get("long-run")):
        return
    facts = row.facts
    yield f"### {title('long-run', row)}"
    yield (
        f"In {facts['seconds']:.0f} s, retention dropped {facts['expired_bytes'] / GIB:,.1f} GiB."
        f" The longest time without an answer was {facts['longest_stall_ms']:,.0f} ms."
    )
    if stalls := sorted(facts["stalls"], key=lambda stall: -stall["wait_ms"]):
        counts = ", ".join(f"{who} {count}" for who, count in Counter(map(culprit, stalls)).most_common())
        yield f"Intervals in which a send had waited over {STALL_MS} ms, by cause: {counts}. The longest come first."
        waits = "wait_ms", "disk_ms", "machine_ms"
        lines = [[f"{it['at']} s", *(f"{it[wait]:,} ms" for wait in waits), culprit(it)] for it in stalls]
        yield markdown(["At", "Slowest send", "Disk witness", "Sleeping witness", "Put down to"], lines)


def restart(rows: Rows) -> Iterator[str]:
    if row := rows.get("restart"):
        facts = row.facts
        yield f"### {title('restart', row)}"
        cache = "was dropped before each start" if facts["cold"] else "could not be dropped"
        yield f"The log held {facts['log_bytes'] / GIB:.1f} GiB on {facts['queues']:,} queues. The page cache {cache}."
        kinds = {"ready": "Ports open", "serving": "A send and a pull answered"}
        lines = [[label, *(f"{it:.2f} s" for it in facts[kind])] for kind, label in kinds.items()]
        yield markdown(["Kill", *(str(number + 1) for number in range(len(facts["ready"])))], lines)


def shards(rows: Rows) -> Iterator[str]:
    if row := rows.get("shards"):
        facts = row.facts
        yield f"### {title('shards', row)}"
        kinds = {SAME: "in flight", GROWING: "in flight for each shard"}
        lines = [[f"{facts['in_flight']:,} {text}", *(f"{it:,}" for it in facts[kind])] for kind, text in kinds.items()]
        yield markdown(["Shards", *map(str, facts["shards"])], lines)


def sections(rows: Rows) -> Iterator[str]:
    whole = {name: row for name, row in rows.items() if row.is_measured()}
    for section in samples, disk_use, stages, open_loops, remarks, long_run, restart, shards:
        yield from section(whole)
