"""Time whole jobs, of training and of generation, beside the peers."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from treadle.bench import reader, report, results, workers
from treadle.bench._options import choices, positive
from treadle.bench._train_step import FIRST_LOSS_TOLERANCE
from treadle.bench.job_list import FP8, FP8_SIDES, JOBS, OURS_FP8, SIDES
from treadle.bench.results import OURS, Environment, JobRow

_TIMEOUT = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "runs",
        nargs="*",
        metavar="JOB[:SIDE,...]",
        help=f"of {', '.join(JOBS)} (default: all), each with its own sides if you give them",
    )
    add("--sides", **choices(SIDES), help="default: all that a job has, but those in FP8")
    add("--tiny", action="store_true", help="a dry run on tiny models, as always on the CPU")
    # `treadle bench` has these too, and a default here would replace one given before `jobs`.
    add = functools.partial(parser.add_argument, default=argparse.SUPPRESS)
    add("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    add("--timeout", type=positive, help=f"seconds for one side (default: {_TIMEOUT})")
    add("--json", type=Path, metavar="FILE", help="store the results, each as it comes")
    add(
        "--from",
        dest="stored",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="report stored results instead of measuring",
    )
    add("--markdown", action="store_true", help="print the tables as Markdown")
    add("--plot", type=Path, metavar="FILE", help="draw each side's time (.svg or .png)")


def _select(runs: Sequence[str], sides: Sequence[str]) -> list[tuple[str, str]]:
    chosen = []
    for run in runs or JOBS:
        job, colon, own = run.partition(":")
        if job not in JOBS:
            raise ValueError(f"there is no job {job!r}; known: {', '.join(JOBS)}")
        known = JOBS[job].sides
        for side in own.split(",") if colon else sides:
            if side in known:
                chosen.append((job, side))
            elif colon:
                raise ValueError(f"{job} has no side {side!r}; it has {', '.join(known)}")
    if not chosen:
        raise ValueError("none of these jobs has any of these sides")
    return list(dict.fromkeys(chosen))


def _open_session(device: str | None, is_tiny: bool) -> Any:
    from treadle.bench._job_session import Session

    return Session(device, is_tiny)


def _measure(
    chosen: Sequence[tuple[str, str]], args: argparse.Namespace
) -> Iterator[tuple[Environment, JobRow]]:
    """One process runs the sides, until one of them hangs, fails or spoils it."""
    worker = None
    try:
        for job, side in chosen:
            worker = worker or workers.Worker(
                functools.partial(_open_session, args.device, args.tiny)
            )
            environment = worker.environment()
            worker.send("measure", job, side)
            try:
                row, fatal_side = worker.receive(args.timeout or _TIMEOUT)
            except workers.WorkerLost as error:
                row, fatal_side = JobRow(job, side, error=str(error)), side
            if fatal_side:
                worker.stop()
                worker = None
            yield environment, row
    finally:
        if worker:
            worker.stop()


def _outcome(row: JobRow) -> str:
    if row.timing:
        return f"{row.timing.ms:.1f} ms"
    return f"missing {row.missing}" if row.missing else f"failed: {row.error}"


def _disagreeing(rows: Sequence[JobRow]) -> list[JobRow]:
    """The peers whose first loss is not Treadle's. Their times do not compare."""
    ours = {row.job: row.timing.first_loss for row in rows if row.timing and row.side == OURS}
    return [
        row
        for row in rows
        if row.timing and row.job in ours and row.side not in FP8_SIDES
        if abs(row.timing.first_loss - ours[row.job]) > FIRST_LOSS_TOLERANCE * abs(ours[row.job])
    ]


def _number(value: float | None, decimals: int) -> str:
    return "" if value is None else f"{value:.{decimals}f}"


def _side_table(rows: Sequence[JobRow]) -> report.Table:
    table = [["job", "side", "ms", "peak GiB", "first s", "first loss"]]
    for row in rows:
        if timing := row.timing:
            cells = [_number(timing.ms, 1), _number(timing.peak_gib, 2)]
            cells += [_number(timing.first_s, 1), _number(timing.first_loss, 4)]
        else:
            cells = ["missing" if row.missing else "failed", "", "", ""]
        table.append([row.job, row.side, *cells])
    return table


def _best_peer_table(rows: Sequence[JobRow]) -> report.Table:
    table = [["job", "treadle, ms", "best peer", "its ms", "speed", "treadle, GiB", "its GiB"]]
    left_out = _disagreeing(rows)
    in_16_bits = [side for side in SIDES if side not in (OURS, *FP8_SIDES)]
    for job in JOBS:
        timed = {r.side: r.timing for r in rows if r.job == job and r.timing and r not in left_out}
        for name, own, peers in ((job, OURS, in_16_bits), (f"{job} in fp8", OURS_FP8, [FP8])):
            times = {side: timing.ms for side, timing in timed.items() if side in peers}
            if own not in timed or not times:
                continue
            best = min(times, key=times.__getitem__)
            ours, theirs = timed[own], timed[best]
            cells = [
                _number(ours.ms, 1),
                best,
                _number(theirs.ms, 1),
                f"{theirs.ms / ours.ms:.2f}x",
            ]
            table.append([name, *cells, _number(ours.peak_gib, 2), _number(theirs.peak_gib, 2)])
    return table


def render(environment: Environment, rows: Sequence[JobRow], markdown: bool = False) -> str:
    rows = sorted(rows, key=lambda row: (list(JOBS).index(row.job), SIDES.index(row.side)))
    tables = {"Sides": _side_table(rows), "Beside the best peer": _best_peer_table(rows)}
    notes = [f"- {row.job}, {row.side}: {_outcome(row)}" for row in rows if not row.timing]
    notes += [
        f"- {row.job}, {row.side}: it and treadle disagree on the first loss"
        for row in _disagreeing(rows)
    ]
    return report.document(str(environment), tables, {"Not compared": notes}, markdown)


def run(args: argparse.Namespace) -> int:
    """Returns 1 if Treadle failed, or disagrees with a peer. A bad request raises ValueError."""
    by_default = [side for side in SIDES if side not in FP8_SIDES or args.stored]
    chosen = _select(args.runs, args.sides or by_default)
    if args.stored:
        environment, rows = reader.load_jobs(args.stored)
        rows = [row for row in rows if (row.job, row.side) in chosen]
        if args.json:
            results.write_jobs(args.json, environment, rows)
    else:
        if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise ValueError("jobs need PyTorch and transformers: pip install 'treadle[bench]'")
        rows = []
        for environment, row in _measure(chosen, args):
            print(f"{row.job}, {row.side}: {_outcome(row)}", file=sys.stderr, flush=True)
            rows.append(row)
            if args.json:
                results.write_jobs(args.json, environment, rows)
    print(render(environment, rows, args.markdown))
    if args.plot:
        from treadle.bench import plot

        plot.draw_jobs(environment, rows, args.plot)
    return int(
        any(row.error for row in rows if row.side in (OURS, OURS_FP8)) or bool(_disagreeing(rows))
    )
