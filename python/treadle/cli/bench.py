"""Time the operators beside the hardware's limit and other libraries."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from treadle.bench import cases, jobs, reader, report, results, train, workers
from treadle.bench._options import choices, list_of, positive
from treadle.cli._dtypes import short_name

_Item = TypeVar("_Item")
_TIMEOUT = 600


def _shape(text: str) -> cases.Shape:
    return tuple(positive(size) for size in text.split("x"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "what to measure (commas separate the items of a list)"
    ).add_argument
    add("--device", help="cpu, cuda, cuda:N, npu or npu:N (default: an NPU or GPU if there is one)")
    add(
        "--ops",
        type=list_of(str),
        default=(),
        help="operators, or patterns such as '*_backward'; call and call_out are the cost of "
        "calling rms_norm from Python (default: all)",
    )
    add(
        "--suite",
        **choices(cases.SUITES),
        default=["quick"],
        help="a few shapes (default); the full grid; shapes off that grid; f16, strided and "
        "unaligned inputs and extreme widths; or the common operators, as in `treadle report`",
    )
    add("--rows", type=list_of(positive), default=(), help="replaces the suite's first axis")
    add("--widths", type=list_of(positive), default=(), help="replaces the suite's widths")
    add("--shapes", type=list_of(_shape), default=(), help="whole shapes, as in 8x4096,1x128")
    add(
        "--dtype",
        **choices(cases.DTYPES, short_name),
        default=(),
        help="replaces the suite's dtypes",
    )
    add("--layout", **choices(cases.LAYOUTS), default=(), help="replaces the suite's layouts")
    add(
        "--peers",
        **choices((*cases.PEERS, "all", "none")),
        help="default: all that are installed but flex, and in the quick and brief suites compile, "
        "since those compile for long",
    )
    add(
        "--providers",
        type=list_of(str),
        help="providers to time beside the default choice, or none (default: ninetoothed)",
    )

    add = parser.add_argument_group("how to run").add_argument
    add("--jobs", type=positive, default=1, help="processes that first compile the peers' kernels")
    add("--warm-only", action="store_true", help="fill the compilers' caches and time nothing")
    add("--timeout", type=positive, help=f"seconds for one shape (default: {_TIMEOUT})")

    add = parser.add_argument_group("results").add_argument
    add("--json", type=Path, metavar="FILE", help="store the results, each as it comes")
    add(
        "--from",
        dest="stored",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="report stored results, of the operators in --ops, instead of measuring",
    )
    add("--markdown", action="store_true", help="print the tables as Markdown")
    add("--summary", action="store_true", help="print only the means and the losses")
    add("--plot", type=Path, metavar="FILE", help="draw speed against shape (.svg or .png)")

    commands = parser.add_subparsers(dest="benchmark", title="other benchmarks")
    for name, module in (("jobs", jobs), ("train", train)):
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))


def _progress(items: Iterable[_Item], total: int, action: str) -> Iterable[_Item]:
    try:
        from tqdm import tqdm
    except ImportError:
        return items
    interval = 0.2 if sys.stderr.isatty() else 10
    return tqdm(items, action, total, leave=False, unit="shape", mininterval=interval, smoothing=0)


def _peers(args: argparse.Namespace) -> list[str]:
    if args.peers is None:
        slow = ("flex", "compile") if set(args.suite) <= {"quick", "brief"} else ("flex",)
        return [peer for peer in cases.PEERS if peer not in slow]
    return [peer for peer in cases.PEERS if peer in args.peers or "all" in args.peers]


def _check_outputs(args: argparse.Namespace) -> None:
    for path in (args.json, args.plot):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"cannot write a file at {path}")
    if args.plot and args.plot.suffix not in (".svg", ".png"):
        raise ValueError(f"--plot writes .svg or .png, not {args.plot.name}")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install 'treadle[bench]'")


def _measure(args: argparse.Namespace) -> tuple[results.Environment, list[results.Row]]:
    def select(on_cpu: bool) -> list[cases.Case]:
        return cases.select(
            on_cpu=on_cpu,
            ops=args.ops,
            suites=args.suite,
            shapes=args.shapes,
            rows=args.rows,
            widths=args.widths,
            dtypes=args.dtype,
            layouts=args.layout,
        )

    # Selecting here too reports a mistake before any process has started.
    processes = min(args.jobs, len(select(args.device == "cpu")))
    if not importlib.util.find_spec("torch"):
        raise ValueError("measuring needs PyTorch: pip install 'treadle[bench]'")
    providers = [name for name in args.providers or ["ninetoothed"] if name != "none"]
    timeout = args.timeout or _TIMEOUT
    settings = workers.Settings(args.device, _peers(args), providers, processes, timeout)
    rows: list[results.Row] = []
    with contextlib.closing(workers.Workers(settings)) as pool:
        environment = pool.environment()
        chosen = select(environment.device == "cpu")
        if processes > 1 or args.warm_only:
            list(_progress(pool.warm(chosen), len(chosen), "compiling"))
        if args.warm_only:
            return environment, rows
        writer = args.json and results.Writer(args.json, environment)
        try:
            for row in _progress(pool.measure(chosen), len(chosen), "measuring"):
                rows.append(row)
                if writer:
                    writer.add(row)
        except KeyboardInterrupt:
            print(report.render(environment, rows, args.markdown, args.summary))
            raise
    for name in {*(args.providers or ()), *(args.peers or ())} - {"all", "none"}:
        if name not in report.columns_of(rows):
            print(f"treadle bench: {name} is missing or serves none of these", file=sys.stderr)
    return environment, rows


def _load(args: argparse.Namespace) -> tuple[results.Environment, list[results.Row]]:
    ops = cases.match_operators(args.ops or ["*"])
    environment, rows = reader.load(args.stored)
    rows = [row for row in rows if row.case.op in ops]
    if args.json:
        writer = results.Writer(args.json, environment)
        for row in rows:
            writer.add(row)
    return environment, rows


def run(args: argparse.Namespace) -> int:
    """Returns 1 if Treadle failed on a shape, and 2 for a bad request."""
    if args.benchmark == "train":
        return train.run(args)
    try:
        _check_outputs(args)
        if args.benchmark == "jobs":
            return jobs.run(args)
        environment, rows = _load(args) if args.stored else _measure(args)
        if args.warm_only:
            return 0
        print(report.render(environment, rows, args.markdown, args.summary))
        if args.plot:
            from treadle.bench import plot

            plot.draw(environment, rows, args.plot)
    except (OSError, ValueError) as error:
        print(f"treadle bench: {error}", file=sys.stderr)
        return 2
    return int(any(row.failed for row in rows))
