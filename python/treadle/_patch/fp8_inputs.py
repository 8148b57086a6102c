"""The input of FP8 layers, and its gradient, inside an autograd function.

A norm before the layers writes FP8 itself. The function's first two arguments are x and the norm's
weight.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from treadle import _policy
from treadle._native import Operator, empty_per_row
from treadle._patch.fp8_norm_gradients import norm_gradients
from treadle._patch.fp8_products import Gradients, Layers
from treadle._torch import fp8
from treadle._torch.fp8 import ABSENT, Scaled, Wanted
from treadle._torch.functional import Context
from treadle._torch.tensors import as_rows

_NORM = Operator("rms_norm_fp8_tiles")


class Norm(NamedTuple):
    eps: float
    weight_offset: float
    # Each block has a second norm after it, as in Gemma. No product then meets the residual.
    is_sandwich: bool


# The number of tensors that a backward needs of the input.
KEPT = 3


def cast_input(
    ctx: Context,
    x: Tensor,
    norm_weight: Tensor | None,
    norm: Norm | None,
    layers: Layers,
    needs: Any,
) -> tuple[Scaled, Tensor, tuple[Any, ...]]:
    """The first two arguments of `layers.project`, and the tensors to save."""
    rows = as_rows(x)
    if ctx is not None:
        ctx.norm, ctx.shape, ctx.dtype, ctx.layers = norm, x.shape, x.dtype, layers
        ctx.choice, ctx.has_hooks = (None, _policy.thread.policy), bool(x._backward_hooks)
    for_weights = ctx is not None and layers.trains_weights(needs)
    if norm is None:
        plain, transposed = fp8.cast_input(rows, transposed=for_weights, room=layers.room)
        return plain, rows, (*transposed, None)
    (plain, part), rstd = fp8.empty_with_room(rows, rows.shape, layers.room), empty_per_row(rows)
    normed = None if layers.adapters is None else rows.new_empty(rows.shape, dtype=layers.dtype)
    _NORM(rows, norm_weight, *part, *ABSENT, rstd, *norm[:2], normed=normed)
    keeps = for_weights or (ctx is not None and any(ctx.needs_input_grad[:2]))
    kept = (x, norm_weight, rstd) if keeps else (None,) * KEPT
    return plain, rows if normed is None else normed, kept


def transposed_input(ctx: Context, kept: Sequence[Any], wanted: Wanted) -> Scaled:
    """The input's transpose in FP8. After a norm it is recomputed, as fast as it is kept."""
    if not wanted.transposed:
        return ABSENT
    if ctx.norm is None:
        return Scaled(*kept[:2])
    x, norm_weight, rstd = as_rows(kept[0]), kept[1], kept[2]
    transposed = fp8.empty_transposed_input(x, *x.shape)
    _NORM(x, norm_weight, *ABSENT, *transposed, None, *ctx.norm[:2], rstd=rstd)
    return transposed


def input_gradients(
    ctx: Context, gradients: Gradients, kept: Sequence[Any], grad_residual: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of x and of the norm's weight."""
    for_x, for_weight = ctx.needs_input_grad[:2]
    if not (for_x or for_weight):
        return None, None
    count = ctx.shape[:-1].numel()
    if ctx.norm is None:
        return gradients.of_input(count, ctx.dtype).view(ctx.shape), None
    grad, (_, offset, is_sandwich) = gradients.of_input(count, ctx.layers.dtype), ctx.norm
    return norm_gradients(ctx, grad, grad_residual, kept[:KEPT], offset, not is_sandwich)
