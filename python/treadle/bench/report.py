"""Writes results as tables, in plain text or Markdown."""

from __future__ import annotations

import collections
import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from treadle.bench.cases import PEERS, Case
from treadle.bench.groups import GROUPS
from treadle.bench.results import EAGER_F32, LIMIT, OURS, REFUSED, Environment, Row

# Times closer than this count as equal.
_TIE = 0.03

Table = list[list[str]]


class _Spread(NamedTuple):
    shapes: int
    mean: str
    worst: str
    worst_case: Case


def columns_of(rows: Sequence[Row]) -> list[str]:
    """The limit, Treadle and its providers, then the peers."""
    present = {column for row in rows for column in (*row.microseconds, *row.errors)}
    first, last = (LIMIT, OURS), (*PEERS, EAGER_F32)
    providers = sorted(present.difference(first, last))
    return [column for column in (*first, *providers, *last) if column in present]


def _layout(table: Table, markdown: bool) -> str:
    """The first column is set to the left and the others to the right."""
    if markdown:
        rule = ["---", *["--:"] * (len(table[0]) - 1)]
        return "\n".join(f"| {' | '.join(line)} |" for line in (table[0], rule, *table[1:]))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip()
        for line in table
    )


def _time(row: Row, column: str) -> str:
    if column not in row.microseconds:
        return "refused" if row.is_refused(column) else "failed" if column in row.errors else ""
    time = row.microseconds[column]
    return f"{time:.{2 if time < 10 else 1 if time < 1000 else 0}f}"


def _ratio(value: float | None, against: Sequence[str]) -> str:
    if value is None:
        return ""
    return f"{value:.1%}" if LIMIT in against else f"{value:.2f}x"


def _rate(row: Row) -> str:
    if OURS not in row.microseconds:
        return ""
    if row.flops and LIMIT not in row.microseconds:
        return f"{row.flops / row.microseconds[OURS] / 1e3:.0f} GFLOP/s"
    return f"{row.bytes / row.microseconds[OURS] / 1e3:.1f} GB/s"


def _shape_table(rows: Sequence[Row]) -> Table:
    columns = columns_of(rows)
    axes = " x ".join(axis for axis in rows[0].case.family.axes if axis != "...")
    table = [[axes, *columns, "of limit", "vs best peer", "rate", "provider"]]
    for row in rows:
        times = [_time(row, column) for column in columns]
        ratios = [_ratio(row.speed_over(*against), against) for against in ((LIMIT,), PEERS)]
        table.append([row.case.label, *times, *ratios, _rate(row), row.provider])
    filled = [any(cells[1:]) for cells in zip(*table, strict=True)]
    return [list(itertools.compress(line, filled)) for line in table]


def _mean_and_worst(
    rows: Iterable[Row], against: Sequence[str], side: str = OURS
) -> _Spread | None:
    ratios = [(ratio, row.case) for row in rows if (ratio := row.speed_over(*against, side=side))]
    if not ratios:
        return None
    mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
    worst, case = min(ratios, key=lambda each: each[0])
    return _Spread(len(ratios), _ratio(mean, against), _ratio(worst, against), case)


def _operator_table(by_op: dict[str, list[Row]]) -> Table:
    table = [
        ["operator", "shapes", "vs best peer", "worst", "of limit, out of cache", "worst", "at"]
    ]
    for op, rows in by_op.items():
        peer = _mean_and_worst(rows, PEERS)
        limit = _mean_and_worst((row for row in rows if row.cold), (LIMIT,))
        line = [op, str(len(rows))]
        line += [peer.mean, peer.worst] if peer else [""] * 2
        line += [limit.mean, limit.worst, limit.worst_case.label] if limit else [""] * 3
        table.append(line)
    return table


def _group_table(rows: Sequence[Row]) -> Table:
    table = [["work", "against", "shapes", "mean", "worst", "at"]]
    for name, covers, against, side in GROUPS:
        if spread := _mean_and_worst(filter(covers, rows), against, side):
            versus = "best peer" if against == PEERS else against[0]
            worst_case = f"{spread.worst_case.op} {spread.worst_case.label}"
            table.append([name, versus, str(spread.shapes), spread.mean, spread.worst, worst_case])
    return table


def _loss_table(rows: Sequence[Row]) -> Table:
    """Every case that Treadle loses, the worst first."""
    table = [["case", OURS, "best peer", "its time", "vs best peer"]]
    ratios = [(ratio, row) for row in rows if (ratio := row.speed_over(*PEERS))]
    for ratio, row in sorted(ratios, key=lambda each: each[0]):
        if ratio < 1 / (1 + _TIE):
            best = min(PEERS, key=lambda peer: row.microseconds.get(peer, math.inf))
            case = f"{row.case.op} {row.case.label}"
            table.append([case, _time(row, OURS), best, _time(row, best), _ratio(ratio, PEERS)])
    return table


def _errors(rows: Sequence[Row], *, are_refusals: bool) -> Iterator[str]:
    groups: dict[tuple[str, str], list[Row]] = collections.defaultdict(list)
    for row in rows:
        for column in row.errors:
            if row.is_refused(column) == are_refusals:
                groups[row.case.op, column].append(row)
    for (op, column), failed in groups.items():
        first = min(failed, key=lambda row: row.errors[column].startswith("skipped"))
        others = f" and {len(failed) - 1} more" if len(failed) > 1 else ""
        reason = first.errors[column].removeprefix(REFUSED)
        yield f"- {op} {first.case.label}{others}, {column}: {reason}"


def document(
    head: str, tables: Mapping[str, Table], lists: Mapping[str, Sequence[str]], markdown: bool
) -> str:
    """Each table and then each list of lines under its title, less those that are empty."""
    sections = {title: _layout(table, markdown) for title, table in tables.items() if table[1:]}
    sections |= {title: "\n".join(lines) for title, lines in lists.items() if lines}
    heading = "### {}\n\n" if markdown else "{}\n"
    return "\n\n".join([head, *(heading.format(title) + body for title, body in sections.items())])


def render(
    environment: Environment, rows: Sequence[Row], markdown: bool = False, summary: bool = False
) -> str:
    """The report. A summary leaves out each operator's table of shapes."""
    rows = sorted(rows, key=lambda row: row.case.sort_key())
    by_op = {op: list(group) for op, group in itertools.groupby(rows, lambda row: row.case.op)}
    tables = {} if summary else {op: _shape_table(group) for op, group in by_op.items()}
    tables |= {
        "Operators (geometric means)": _operator_table(by_op),
        "Kinds of work (geometric means)": _group_table(rows),
        f"More than {_TIE:.0%} behind the best peer": _loss_table(rows),
    }
    head = f"{environment}\nTimes are microseconds a call, in bf16 unless stated."
    lists = {
        "Refused": list(_errors(rows, are_refusals=True)),
        "Failures": list(_errors(rows, are_refusals=False)),
    }
    return document(head, tables, lists, markdown)
