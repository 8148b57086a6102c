"""Runs a program that may crash or hang, and keeps what it printed."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import NamedTuple

_POLL_SECONDS = 0.5
_SECONDS_TO_DIE = 2  # A process that is stuck in a driver may never die.


class Outcome(NamedTuple):
    text: str
    problem: str = ""
    was_cut_short: bool = False


def python(*arguments: str) -> list[str]:
    """This interpreter, which then prints at once, and shows its stack if it crashes."""
    return [sys.executable, *["-S"] * sys.flags.no_site, "-u", "-X", "faulthandler", *arguments]


def _wait(process: subprocess.Popen[bytes], output: int, seconds: float, silence: float) -> str:
    """Says why it stopped waiting, if the program is still running."""
    start = last_growth = time.monotonic()
    size = 0
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
            return ""
        now = time.monotonic()
        if (current := os.fstat(output).st_size) > size:
            size, last_growth = current, now
        if now - start > seconds:
            return f"stopped at its limit of {seconds:.0f} s"
        if now - last_growth > silence:
            return f"stopped after {silence:.0f} s with no output"


def run(command: Sequence[str], seconds: float, silence: float | None = None) -> Outcome:
    """Stops the program and its children after `seconds`, or `silence` seconds with no output."""
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | {"TQDM_DISABLE": "1"},
                start_new_session=True,
            )
        except OSError as error:
            return Outcome("", f"could not start: {error}")
        try:
            problem = _wait(process, output.fileno(), seconds, silence or seconds)
        finally:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_DIE)
        output.seek(0)
        text = output.read().decode(errors="replace").rstrip()
    if problem:
        return Outcome(text, problem, True)
    if process.returncode < 0:
        number = -process.returncode
        return Outcome(text, f"ended by signal {number} ({signal.strsignal(number)})", True)
    return Outcome(text, f"ended with status {process.returncode}" if process.returncode else "")
