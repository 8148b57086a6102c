"""Gives an upstream gradient the layout that the tuned kernels need."""

from collections.abc import Callable, Sequence
from typing import Any

from treadle._arrays import Array

# The tuned kernels read a row in pieces of this many bytes.
_ALIGNMENT = 16


def _has_tuned_layout(tensor: Array) -> bool:
    """Whether its rows are dense and distinct, and as well aligned as a copy's would be."""
    *outer, inner = tensor.stride()
    steps = [step for step, extent in zip(outer, tensor.shape, strict=False) if extent > 1]
    if inner != 1 or any(step == 0 for step in steps):
        return False
    vector = _ALIGNMENT // tensor.element_size()
    offsets = (*steps, tensor.storage_offset())
    return tensor.shape[-1] % vector != 0 or all(each % vector == 0 for each in offsets)


def _in_tuned_layout(gradient: Array | None) -> Array | None:
    if gradient is None or _has_tuned_layout(gradient):
        return gradient
    # `contiguous` would keep an offset.
    return gradient.new_empty(gradient.shape).copy_(gradient)


def with_dense_rows(run: Callable[..., Sequence[Any]], *given: Array | None) -> Sequence[Any]:
    """Runs a backward on dense gradients. Autograd may give others, such as a number expanded."""
    return run(*map(_in_tuned_layout, given))
