"""What a kernel file declares, and the variants that follow from it."""

import importlib
import itertools
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from generators import kernels

ITEM_SIZES = {"fp32": 4, "fp16": 2, "bf16": 2}
VECTOR_BYTES = 16


@dataclass(frozen=True)
class Operand:
    """A tensor among the operator's arguments."""

    # A vector, such as a weight, has the last axis alone. If the caller leaves
    # it out it is empty, so every element reads as `padding`.
    is_vector: bool = False
    # What a read past the end gives.
    padding: float = 0


@dataclass(frozen=True)
class Kernel:
    """A NineToothed kernel, whose parameters are named as the operator's arguments are.

    A call that sets any other argument is refused.
    """

    # Takes the block size and the tensors, and returns them tiled.
    arrangement: Callable[..., tuple[Any, ...]]
    # Takes the tiles, and then the real numbers.
    application: Callable[..., None]
    # The first gives the shape, and is not a vector.
    tensors: Mapping[str, Operand]
    ranks: tuple[int, ...]
    blocks: tuple[int, ...]
    reals: tuple[str, ...] = ()
    # Lets the launcher reorder the axes, and join rows that lie end to end.
    is_elementwise: bool = False


@dataclass(frozen=True)
class Variant:
    dtypes: tuple[str, ...]  # One for each tensor.
    rank: int
    block: int
    # Every row starts and ends at a multiple of VECTOR_BYTES.
    is_aligned: bool = False
    # A vector may have any stride; the other tensors' last stride is always 1.
    has_vector_steps: bool = False
    # Wider rows go to a larger block.
    max_width: int | None = None

    @property
    def label(self) -> str:
        dtypes = self.dtypes[:1] if len(set(self.dtypes)) == 1 else self.dtypes
        suffix = "_aligned" if self.is_aligned else ""
        return f"{'_'.join(dtypes)}_r{self.rank}_b{self.block}{suffix}"


@dataclass(frozen=True)
class Parameter:
    """One value that the launcher passes. The roles are those of table.h."""

    name: str
    role: str
    member: int = 0  # Which of the kernel's tensors or reals.
    axis: int = 0


@dataclass(frozen=True)
class Program:
    """A variant as Triton source, ready to compile."""

    name: str
    variant: Variant
    source: Path
    function: str
    # Triton's type for each parameter, in order.
    types: Mapping[Parameter, str]
    constants: Mapping[str, int]
    # Values that the code may take to be multiples of something.
    divisors: Mapping[str, int]
    grid: str  # The number of programs, over extent_0, extent_1, ...


@dataclass(frozen=True)
class Binary:
    image: bytes = b""
    entry: str = ""
    threads: int = 0
    shared_bytes: int = 0
    # Why there is no image.
    failure: str = ""


class Compiler(Protocol):
    # Those for aligned rows, for strided vectors and for mixed dtypes.
    makes_extra_variants: bool
    # What the launcher compares with the device.
    architecture: int

    def rewrite(self, source: str) -> str:
        """Adapts Triton source to this compiler."""

    def compile(self, program: Program) -> Binary: ...


def find_kernels() -> dict[str, Kernel]:
    names = sorted(module.name for module in pkgutil.iter_modules(kernels.__path__))
    return {name: importlib.import_module(f"{kernels.__name__}.{name}").KERNEL for name in names}


def variants(kernel: Kernel, *, extra: bool) -> Iterator[Variant]:
    """Yields the variants in the order in which the launcher tries them."""
    count = len(kernel.tensors)
    blocks = sorted(kernel.blocks)
    for is_aligned, dtype, rank, block in itertools.product(
        (True, False) if extra else (False,), ITEM_SIZES, sorted(kernel.ranks), blocks
    ):
        max_width = None if block == blocks[-1] else block
        yield Variant(
            (dtype,) * count, rank, block, is_aligned, extra and not is_aligned, max_width
        )
    # A variant serves every lower rank too, so rare mixtures need only one each.
    for dtypes in itertools.product(ITEM_SIZES, repeat=count):
        if extra and len(set(dtypes)) > 1:
            yield Variant(dtypes, max(kernel.ranks), blocks[-1], has_vector_steps=True)
