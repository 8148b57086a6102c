"""Draws the results: an operator's speed against its shapes, or each job's sides."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from treadle.bench import svg
from treadle.bench.cases import CALL
from treadle.bench.job_list import OURS_FP8
from treadle.bench.report import columns_of
from treadle.bench.results import LIMIT, OURS, Environment, JobRow, Row

_PANELS_ACROSS = 2
_JOBS_ACROSS = 4
_MOST_LABELS = 24
_STYLES: dict[str, dict[str, Any]] = {
    LIMIT: {"color": "black", "linestyle": "--", "marker": "", "zorder": 4},
    OURS: {"color": "#d55e00", "linewidth": 2, "zorder": 3},
    "eager": {"color": "#0072b2", "label": "PyTorch eager"},
    "compile": {"color": "#009e73", "label": "torch.compile"},
    "liger": {"color": "#cc79a7", "label": "Liger"},
    "flashinfer": {"color": "#56b4e9", "label": "FlashInfer"},
    "trl": {"color": "#7f3c8d", "label": "TRL"},
    "fla": {"color": "#e7298a", "label": "flash-linear-attention"},
    "cudnn": {"color": "#76b900", "label": "cuDNN"},
    "flash": {"color": "#a6761d", "label": "PyTorch's FlashAttention"},
    "efficient": {"color": "#666666", "label": "PyTorch's efficient attention"},
    "varlen": {"color": "#17becf", "label": "varlen_attn"},
    "flex": {"color": "#9467bd", "label": "FlexAttention"},
}
# Text stays text, a "$" in a name starts no formula, and the same results give the same file.
_SETTINGS = {"svg.fonttype": "none", "text.parse_math": False, "svg.hashsalt": "treadle"}
_PROVIDER_COLORS = ("#e69f00", "#999999", "#8c564b", "#bcbd22")


def _printable(name: str) -> str:
    """SVG cannot hold control characters."""
    return "".join(char if char.isprintable() else " " for char in name)


def _amount(row: Row) -> int:
    return row.flops if row.case.is_attention else row.bytes


def _is_drawn(row: Row) -> bool:
    has_limit = LIMIT in row.microseconds and row.case.family is not CALL
    return has_limit or (row.case.is_attention and bool(row.microseconds))


def _draw_panel(axes: Any, rows: Sequence[Row], styles: dict[str, dict[str, Any]]) -> None:
    unit = "GFLOP/s" if rows[0].case.is_attention else "GB/s"
    for column in columns_of(rows):
        rates = [_amount(row) / row.microseconds.get(column, math.nan) / 1e3 for row in rows]
        axes.plot(rates, **{"marker": ".", "linewidth": 1, "label": column, **styles[column]})
    labelled = range(len(rows) - 1, -1, -math.ceil(len(rows) / _MOST_LABELS))
    axes.set_xticks(labelled, [rows[i].case.label for i in labelled], rotation=90, fontsize=7)
    if cached := sum(not row.cold for row in rows):
        axes.axvspan(-0.5, cached - 0.5, color="0.94", zorder=0, label="fits in the cache")
    axes.set(title=rows[0].case.op, ylabel=unit, ylim=(0, None), xlim=(-0.5, len(rows) - 0.5))
    axes.spines[["top", "right"]].set_visible(False)


def _figure(environment: Environment, rows: Sequence[Row]) -> Figure:
    drawn = [row for row in rows if _is_drawn(row)]
    if not drawn:
        raise ValueError("there is nothing to plot: no result is of attention, or bound by memory")
    ops = dict.fromkeys(row.case.op for row in sorted(drawn, key=lambda r: r.case.sort_key()))
    others = [column for column in columns_of(drawn) if column not in _STYLES]
    styles = _STYLES | {
        column: {"color": _PROVIDER_COLORS[index % len(_PROVIDER_COLORS)]}
        for index, column in enumerate(others)
    }
    across = min(len(ops), _PANELS_ACROSS)
    down = math.ceil(len(ops) / across)
    figure = Figure(figsize=(max(7, 5 * across), 3.2 * down + 0.7), layout="constrained")
    legend: dict[str, object] = {}
    for index, op in enumerate(ops, 1):
        axes = figure.add_subplot(down, across, index)
        own = [row for row in drawn if row.case.op == op]
        _draw_panel(axes, sorted(own, key=lambda row: (row.cold, _amount(row))), styles)
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    figure.suptitle(_printable(environment.hardware))
    figure.legend(
        legend.values(), map(_printable, legend), loc="outside lower center", ncols=4, frameon=False
    )
    return figure


def _jobs_figure(environment: Environment, rows: Sequence[JobRow]) -> Figure:
    timed = [row for row in rows if row.timing]
    jobs = dict.fromkeys(row.job for row in timed)
    if not jobs:
        raise ValueError("there is nothing to plot: no side was timed")
    across = min(len(jobs), _JOBS_ACROSS)
    down = math.ceil(len(jobs) / across)
    figure = Figure(figsize=(max(7, 3 * across), 2.3 * down + 0.5), layout="constrained")
    for index, job in enumerate(jobs, 1):
        axes = figure.add_subplot(down, across, index)
        times = {row.side: row.timing.ms for row in timed if row.timing and row.job == job}
        sides = sorted(times, key=times.__getitem__, reverse=True)
        colors = [_STYLES[OURS]["color"] if side in (OURS, OURS_FP8) else "0.7" for side in sides]
        axes.bar_label(axes.barh(sides, [times[s] for s in sides], color=colors), fmt=" %.1f")
        axes.set(title=job, xlabel="ms; shorter is faster", xlim=(0, 1.4 * times[sides[0]]))
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(_printable(environment.hardware))
    return figure


def _save(figure: Figure, path: Path) -> None:
    if path.suffix == ".svg":
        drawing = io.StringIO()
        figure.savefig(drawing, format="svg")
        path.write_text(svg.compact(drawing.getvalue()), encoding="utf-8")
    else:
        figure.savefig(path, dpi=100)


def draw(environment: Environment, rows: Sequence[Row], path: Path) -> None:
    """Draws attention and the rows that have a limit, from the least work to the most."""
    with matplotlib.rc_context(_SETTINGS):
        _save(_figure(environment, rows), path)


def draw_jobs(environment: Environment, rows: Sequence[JobRow], path: Path) -> None:
    with matplotlib.rc_context(_SETTINGS):
        _save(_jobs_figure(environment, rows), path)
