"""Compiles every kernel for one back end, and writes OUTPUT/<operator>.cc."""

import argparse
import importlib
import os
import pkgutil
import sys
from pathlib import Path

from generators import backends


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m generators", description=__doc__)
    names = [module.name for module in pkgutil.iter_modules(backends.__path__)]
    parser.add_argument("--backend", required=True, choices=names)
    parser.add_argument("--platform", required=True, nargs="+", help="such as 90 or Ascend910")
    parser.add_argument("--output", required=True, type=Path)
    parser.add_argument("--tools", type=Path, help="a folder to search before the PATH")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    output = arguments.output.resolve()
    sources = output / "sources"
    sources.mkdir(parents=True, exist_ok=True)
    # NineToothed and Triton write below the home folder, the first as it is imported.
    os.environ.update(HOME=str(output), TRITON_DISABLE_LINE_INFO="1")
    os.environ.pop("TRITON_INTERPRET", None)
    if arguments.tools is not None:
        os.environ["PATH"] = f"{arguments.tools.resolve()}:{os.environ.get('PATH', os.defpath)}"
    from generators.build import build, workers
    from generators.spec import find_kernels
    from generators.table import render

    backend = importlib.import_module(f"{backends.__name__}.{arguments.backend}")
    try:
        compilers = [backend.Compiler(platform) for platform in arguments.platform]
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    kernels = find_kernels()
    with workers() as pool:
        built = {op: build(op, kernel, compilers, sources, pool) for op, kernel in kernels.items()}
    for op, entries in built.items():
        (output / f"{op}.cc").write_text(render(op, kernels[op], entries))
        failures = [entry.binary.failure for entry in entries if entry.binary.failure]
        print(f"{op}: {len(entries) - len(failures)} of {len(entries)} variants have a binary")
        for failure in dict.fromkeys(failures):
            print(f"  {failures.count(failure)} left out: {failure}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
