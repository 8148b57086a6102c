"""Compiles a kernel's variants."""

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from generators.source import Source
from generators.spec import Compiler, Kernel, Program, variants
from generators.table import Entry


def programs(op: str, kernel: Kernel, compiler: Compiler, folder: Path) -> Iterator[Program]:
    sources = {
        (rank, block): Source(op, kernel, rank, block, folder, compiler.rewrite)
        for rank in kernel.ranks
        for block in kernel.blocks
    }
    for variant in variants(kernel, aligned=compiler.uses_alignment):
        yield sources[variant.rank, variant.block].specialise(variant)


def _compile(compiler: Compiler, program: Program) -> Entry:
    return Entry(program, compiler.architecture, compiler.compile(program))


def build(op: str, kernel: Kernel, compilers: Sequence[Compiler], folder: Path) -> list[Entry]:
    """The compilers are one back end's, for different platforms."""
    every = list(programs(op, kernel, compilers[0], folder))
    # A device takes the first variant that it can run, so the newest chip comes first.
    ordered = sorted(compilers, key=lambda compiler: -compiler.architecture)
    jobs = [(compiler, program) for compiler in ordered for program in every]
    # Triton sets itself up in its first compilation; the forked workers inherit that.
    entries = [_compile(*jobs[0])]
    workers = int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(min(workers, 8), multiprocessing.get_context("fork")) as pool:
        entries += pool.map(_compile, *zip(*jobs[1:], strict=True))
    return entries
