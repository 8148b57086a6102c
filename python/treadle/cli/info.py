"""List the devices and the providers, and say why any is unavailable."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import treadle
from treadle import _native
from treadle._providers import ProviderReport, device_type_of, reports_on
from treadle.cli._examples import FLOATS, default_shape, explain_example

_CAN_RUN = ("available", "denied")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--support",
        action="store_true",
        help="print, in Markdown, the dtypes in which each provider here serves each operator",
    )


def _by_provider(device: str) -> dict[str, dict[str, ProviderReport]]:
    reports: dict[str, dict[str, ProviderReport]] = {}
    for op in _native.operator_names():
        for report in reports_on(op, device):
            reports.setdefault(report.provider, {})[op] = report
    return reports


def _state(reports: Sequence[ProviderReport]) -> str:
    available = sum(report.verdict == "available" for report in reports)
    others = [r for r in reports if r.verdict not in ("available", "not implemented")]
    parts = [f"{available} of {len(reports)} operators"] if available or not others else []
    if others:
        where = f" for {len(others)}" if available else ""
        parts.append(f"{others[0].verdict}{where}: {others[0].reason}")
    return "; ".join(parts)


def _summary() -> Iterator[str]:
    yield f"treadle {treadle.__version__} in {Path(_native.__file__).parent}"
    for device in _native.device_types():
        yield ""
        try:
            for index, text in enumerate(_native.describe_devices(device_type_of(device))):
                yield f"{device}:{index}  {text}"
        except (RuntimeError, ValueError) as error:
            yield f"{device}  none: {error}"
        for provider, by_op in _by_provider(device).items():
            reports = list(by_op.values())
            kind = ":".join(filter(None, (reports[0].kind, reports[0].vendor)))
            yield f"  {provider:12} {kind:14} {_state(reports)}"


def _served(op: str, device: str, provider: str) -> str:
    """The dtypes in which it takes a typical call, of many rows or of one."""
    many = default_shape(op)
    return " ".join(
        dtype
        for dtype in FLOATS
        if any(
            explain_example(op, shape, dtype, device, provider=provider).provider
            for shape in (many, (1, *many[1:]))
        )
    )


def _support() -> Iterator[str]:
    for device in _native.device_types():
        able = {
            provider: {op for op, report in by_op.items() if report.verdict in _CAN_RUN}
            for provider, by_op in _by_provider(device).items()
        }
        names = [provider for provider, ops in able.items() if ops]
        if not names:
            continue
        yield f"## {device}\n"
        yield f"| Operator | {' | '.join(f'`{name}`' for name in names)} |"
        yield "|---" * (len(names) + 1) + "|"
        for op in _native.operator_names():
            cells = [_served(op, device, name) if op in able[name] else "" for name in names]
            yield f"| `{op}` | {' | '.join(cell or '-' for cell in cells)} |"
        yield ""


def run(args: argparse.Namespace) -> int:
    try:
        print("\n".join(_support() if args.support else _summary()).rstrip())
    except ValueError as error:  # A TREADLE_* variable is wrong.
        print(f"treadle info: {error}", file=sys.stderr)
        return 2
    return 0
