"""Writes results as tables, in plain text or Markdown."""

from __future__ import annotations

import collections
import itertools
import statistics
from collections.abc import Iterable, Iterator, Sequence

from treadle.bench import targets
from treadle.bench.cases import PEERS
from treadle.bench.results import EAGER_F32, LIMIT, OURS, Environment, Row

_WORST_SHOWN = 8

Table = list[list[str]]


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
        return "failed" if column in row.errors else ""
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


def _operator_table(rows: Sequence[Row]) -> Table:
    columns = columns_of(rows)
    axes = " x ".join(axis for axis in rows[0].case.family.axes if axis != "...")
    table = [[axes, *columns, "of limit", "vs best peer", "rate", "provider"]]
    for row in rows:
        times = [_time(row, column) for column in columns]
        ratios = [_ratio(row.speed_over(*against), against) for against in ((LIMIT,), PEERS)]
        table.append([row.case.label, *times, *ratios, _rate(row), row.provider])
    filled = [any(cells[1:]) for cells in zip(*table, strict=True)]
    return [list(itertools.compress(line, filled)) for line in table]


def _mean_and_worst(rows: Iterable[Row], against: Sequence[str]) -> list[str]:
    ratios = [ratio for row in rows if (ratio := row.speed_over(*against))]
    if not ratios:
        return ["", ""]
    return [_ratio(statistics.geometric_mean(ratios), against), _ratio(min(ratios), against)]


def _overview(by_op: dict[str, list[Row]]) -> Table:
    table = [["operator", "shapes", "vs best peer", "worst", "of limit, out of cache", "worst"]]
    for op, rows in by_op.items():
        cold = _mean_and_worst((row for row in rows if row.cold), (LIMIT,))
        table.append([op, str(len(rows)), *_mean_and_worst(rows, PEERS), *cold])
    return table


def _target_table(outcomes: Sequence[targets.Outcome]) -> Table:
    table = [["work", "against", "target", "shapes", "mean", "worst", "below", "verdict"]]
    for outcome in outcomes:
        target, against = outcome.target, outcome.target.against
        table.append(
            [
                target.work,
                "best peer" if against == PEERS else against[0],
                ("mean " if target.on_average else "each ") + _ratio(target.least, against),
                str(len(outcome.ratios)),
                _ratio(outcome.mean, against),
                _ratio(outcome.ratios[0][0], against),
                str(len(outcome.below)),
                "met" if outcome.met else "missed",
            ]
        )
    return table


def _shortfalls(outcomes: Sequence[targets.Outcome]) -> Iterator[str]:
    for outcome in outcomes:
        if not outcome.met and (below := outcome.below):
            worst = [
                f"{row.case.op} {row.case.label} ({_ratio(ratio, outcome.target.against)})"
                for ratio, row in below[:_WORST_SHOWN]
            ]
            more = [f"and {len(below) - len(worst)} more"] if len(below) > len(worst) else []
            yield f"- {outcome.target.work}: {', '.join(worst + more)}"


def _failures(rows: Sequence[Row]) -> Iterator[str]:
    groups: dict[tuple[str, str], list[Row]] = collections.defaultdict(list)
    for row in rows:
        for column in row.errors:
            groups[row.case.op, column].append(row)
    for (op, column), failed in groups.items():
        first = min(failed, key=lambda row: row.errors[column].startswith("skipped"))
        others = f" and {len(failed) - 1} more" if len(failed) > 1 else ""
        yield f"- {op} {first.case.label}{others}, {column}: {first.errors[column]}"


def render(environment: Environment, rows: Sequence[Row], markdown: bool = False) -> str:
    rows = sorted(rows, key=lambda row: row.case.sort_key())
    by_op = {op: list(group) for op, group in itertools.groupby(rows, lambda row: row.case.op)}
    outcomes = targets.assess(environment, rows)
    sections = {op: _layout(_operator_table(group), markdown) for op, group in by_op.items()}
    sections |= {
        "Operators (geometric means)": _layout(_overview(by_op), markdown),
        "Targets": _layout(_target_table(outcomes), markdown) if outcomes else "",
        "Furthest below a target": "\n".join(_shortfalls(outcomes)),
        "Failures": "\n".join(_failures(rows)),
    }
    heading = "### {}\n\n" if markdown else "{}\n"
    parts = [f"{environment}\nTimes are microseconds a call, in bf16 unless stated."]
    parts += [heading.format(title) + body for title, body in sections.items() if body]
    return "\n\n".join(parts)
