"""Compiles a kernel's variants."""

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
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
    for variant in variants(kernel, extra=compiler.makes_extra_variants):
        yield sources[variant.rank, variant.block].specialise(variant)


def _compile(compiler: Compiler, program: Program) -> Entry:
    return Entry(program, compiler.architecture, compiler.compile(program))


def workers() -> Executor:
    count = int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0)))
    # A fork is safe only while this process compiles nothing: MLIR starts threads.
    return ProcessPoolExecutor(min(count, 8), multiprocessing.get_context("fork"))


def build(
    op: str, kernel: Kernel, compilers: Sequence[Compiler], folder: Path, pool: Executor
) -> list[Entry]:
    """The compilers are one back end's, for different platforms."""
    every = list(programs(op, kernel, compilers[0], folder))
    # A device takes the first variant that it can run, so the newest chip comes first.
    ordered = sorted(compilers, key=lambda compiler: -compiler.architecture)
    jobs = [pool.submit(_compile, compiler, program) for compiler in ordered for program in every]
    return [job.result() for job in jobs]
