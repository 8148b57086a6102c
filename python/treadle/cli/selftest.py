"""Check every operator and provider on this machine against a float64 oracle."""

import argparse
import subprocess
import sys
from pathlib import Path

from treadle import _native


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("options", nargs=argparse.REMAINDER)


def program() -> Path:
    # In an editable installation the built files are not beside the sources.
    return Path(_native.__file__).parent / "bin" / "treadle-selftest"


def run(args: argparse.Namespace) -> int:
    if not program().is_file():
        print(
            f"treadle selftest: {program()} is missing; build with TREADLE_BUILD_SELFTEST=ON",
            file=sys.stderr,
        )
        return 1
    status = subprocess.run([program(), *args.options], check=False).returncode
    if status < 0:
        print(f"treadle selftest: ended by signal {-status}", file=sys.stderr)
        return 128 - status
    return status
