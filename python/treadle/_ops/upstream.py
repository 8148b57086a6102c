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


def with_dense_rows(run: Callable[..., Sequence[Any]], grad_out: Array, _: None) -> Sequence[Any]:
    """Autograd chooses this layout: the gradient of a sum, for one, is a number expanded."""
    if not _has_tuned_layout(grad_out):
        # `contiguous` would keep an offset.
        grad_out = grad_out.new_empty(grad_out.shape).copy_(grad_out)
    return run(grad_out, None)
