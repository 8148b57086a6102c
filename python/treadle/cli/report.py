"""Write the versions, the self-test and a short benchmark to one file for a bug report."""

import argparse
import collections
import datetime
import importlib.util
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from treadle import _native
from treadle.bench._options import positive
from treadle.cli import _privacy, _programs, _versions, selftest
from treadle.cli._programs import Outcome

_TIMEOUT = 300
# The most of the whole time that each part may take. A program named in _TOOLS has "tool".
_SHARES = {"tool": 0.03, "info": 0.07, "torch": 0.1, "selftest": 0.35, "bench": 0.35}
_SILENCE = 0.3  # Of the self-test's time: a case that takes this long hangs.
# A failure's kind is its provider and its operator.
_FAILURE = re.compile(r"^FAILED (\S+: \w+)", re.MULTILINE)
_FAILURES_OF_A_KIND = 3
_MOST_LINES = 600
_MOST_COLUMNS = 600

_TOOLS = (
    ("npu-smi", "info"),
    (
        "nvidia-smi",
        "--query-gpu=index,name,driver_version,memory.total,memory.used",
        "--format=csv",
    ),
    ("nvcc", "--version"),
)
_SELFTEST_OPTIONS = ("--quick",)
_BENCH_OPTIONS = ("--suite", "brief", "--providers", "none")
_TORCH_PROGRAM = """
import importlib.util, torch
print("torch", torch.__version__, "for CUDA", torch.version.cuda)
if importlib.util.find_spec("torch_npu"):
    import torch_npu
    print("torch_npu", getattr(torch_npu, "__version__", "of no version"))
    print("NPUs:", torch.npu.device_count())
print("GPUs:", torch.cuda.device_count())
"""


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|(cuda|npu|ascend)(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"expected cpu, cuda[:N] or npu[:N], not {text!r}")
    return text.replace("npu", "ascend")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--device",
        type=_device,
        help="cpu, cuda, cuda:N, npu or npu:N (default: an NPU or GPU if Treadle finds one)",
    )
    add(
        "--output",
        type=Path,
        default=Path("treadle-report.txt"),
        metavar="FILE",
        help="default: treadle-report.txt",
    )
    add(
        "--timeout",
        type=positive,
        default=_TIMEOUT,
        help=f"seconds for all the parts, each of which has a share (default: {_TIMEOUT})",
    )


def _tool(command: tuple[str, ...], seconds: float) -> Outcome:
    outcome = _programs.run(command, seconds)
    # npu-smi ends with a table of everyone's processes.
    return outcome._replace(text=re.split(r"(?im)^\|.*process", outcome.text)[0].rstrip())


def _first_accelerator(info: str) -> str | None:
    found = re.search(r"^((?:cuda|ascend):\d+) (?!.*unusable)", info, re.MULTILINE)
    return found[1] if found else None


def _without_cases(log: str) -> Iterator[str]:
    """The self-test's lines but for each case's own, and a few failures of each kind."""
    totals = collections.Counter(_FAILURE.findall(log))
    seen: collections.Counter[str] = collections.Counter()
    for line in log.splitlines():
        if failure := _FAILURE.match(line):
            kind = failure[1]
            seen[kind] += 1
            if seen[kind] <= _FAILURES_OF_A_KIND:
                yield line
            elif seen[kind] == totals[kind]:
                yield f"FAILED {kind}: {totals[kind] - _FAILURES_OF_A_KIND} more cases"
        elif not line.startswith(("run ", "  refused: ")):
            yield line


def _selftest(device: str, seconds: float) -> Outcome:
    """After a crash or a hang it goes on with the operators that have not yet run."""
    deadline = time.monotonic() + seconds
    command = [str(selftest.program()), "--device", device, "--verbose", *_SELFTEST_OPTIONS]
    waiting = list(_native.operator_names())
    chosen: list[str] = []
    lines: list[str] = []
    problem = ""
    while True:
        left = deadline - time.monotonic()
        outcome = _programs.run([*command, *chosen], left, seconds * _SILENCE)
        lines += _without_cases(outcome.text)
        problem = problem or outcome.problem
        cases = re.findall(r"^run (\S+: (\w+).*)", outcome.text, re.MULTILINE)
        if not (outcome.was_cut_short and cases):
            break
        ran = list(dict.fromkeys(op for _, op in cases))
        lines.append(f"FAILED {cases[-1][0]}: {outcome.problem}")
        lines.append(f"It had run {len(cases) - 1} cases, of: {' '.join(ran)}\n")
        waiting = [op for op in waiting if op not in ran]
        if not waiting or time.monotonic() >= deadline:
            break
        chosen = ["--op", ",".join(waiting)]
    return Outcome("\n".join(lines), problem)


def _bench(device: str, seconds: float) -> Outcome:
    bench = _programs.python("-m", "treadle", "bench")
    with tempfile.TemporaryDirectory() as folder:
        stored = Path(folder, "results.json")
        for_a_shape = str(max(1, round(seconds / 3)))
        options = ["--device", device, "--json", str(stored), "--timeout", for_a_shape]
        outcome = _programs.run([*bench, *options, *_BENCH_OPTIONS], seconds)
        if outcome.was_cut_short and stored.exists():
            measured = _programs.run([*bench, "--from", str(stored)], seconds / 10).text
            return outcome._replace(text=f"{outcome.text}\n{measured}".strip())
    return outcome


def _abridged(text: str) -> str:
    lines = [line[:_MOST_COLUMNS] for line in text.splitlines()]
    if len(lines) > _MOST_LINES:
        half = _MOST_LINES // 2
        lines[half:-half] = [f"({len(lines) - 2 * half} lines left out)"]
    return "\n".join(lines)


class _Report:
    """The file is written again around each part, so it is whole whenever the command ends."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._states: dict[str, str] = {}
        self._texts: dict[str, str] = {}
        self.has_failed = False

    def add(self, title: str, part: Callable[..., Outcome], *arguments: object) -> str:
        self.note(title, "not finished")
        print(f"{title} ... ", end="", file=sys.stderr, flush=True)
        outcome = part(*arguments)
        self._texts[title] = _abridged(_privacy.scrub(outcome.text))
        self.has_failed |= bool(outcome.problem)
        self.note(title, f"FAILED: {_privacy.scrub(outcome.problem)}" if outcome.problem else "ok")
        print(self._states[title], file=sys.stderr)
        return outcome.text

    def note(self, title: str, state: str) -> None:
        self._states[title] = state
        summary = "\n".join(f"{name:24} {each}" for name, each in self._states.items())
        sections = [f"==== {name}\n\n{text}" for name, text in self._texts.items() if text]
        head = f"Treadle's report of {datetime.date.today().isoformat()}"
        self._path.write_text("\n\n".join([head, summary, *sections]) + "\n", encoding="utf-8")


def _collect(report: _Report, device: str | None, timeout: float) -> None:
    seconds = {part: share * timeout for part, share in _SHARES.items()}
    report.add("versions", lambda: Outcome(_versions.describe()))
    for command in _TOOLS:
        if shutil.which(command[0]):
            report.add(command[0], _tool, command, seconds["tool"])
    listing = _programs.python("-m", "treadle", "info")
    info = report.add("devices and providers", _programs.run, listing, seconds["info"])
    device = device or _first_accelerator(info) or "cpu"
    report.add(f"self-test on {device}", _selftest, device, seconds["selftest"])
    if importlib.util.find_spec("torch") is None:
        report.note(f"benchmark on {device}", "skipped: PyTorch is not installed")
        return
    report.add("PyTorch", _programs.run, _programs.python("-c", _TORCH_PROGRAM), seconds["torch"])
    report.add(f"benchmark on {device}", _bench, device, seconds["bench"])


def run(args: argparse.Namespace) -> int:
    """Returns 1 if a part failed, and 2 if the file cannot be written."""
    report = _Report(args.output)
    try:
        _collect(report, args.device, args.timeout)
    except OSError as error:
        print(f"treadle report: {error}", file=sys.stderr)
        return 2
    print(f"Wrote {args.output}. Read it before you attach it.")
    return int(report.has_failed)
