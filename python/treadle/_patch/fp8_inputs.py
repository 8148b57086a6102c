"""The input of FP8 layers, and its gradient, inside an autograd function.

A norm before the layers writes FP8 itself, and so does its gradient. That gradient is the residual
stream's, and the products that need it in FP8 belong to the function before. So the FP8 is handed
to that function's node, beside the gradient that autograd passes.

The function's first two arguments are x and the norm's weight.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _policy
from treadle._native import Operator, empty_like, empty_per_row
from treadle._patch.fp8_products import Gradients, Layers
from treadle._torch import fp8
from treadle._torch.fp8 import ABSENT, Cast, Scaled, Wanted
from treadle._torch.functional import Context
from treadle._torch.tensors import as_rows

_NORM, _NORM_GRADIENT = Operator("rms_norm_fp8_tiles"), Operator("rms_norm_gradient_fp8_tiles")
_ENGINE = torch.autograd.Variable._execution_engine
_NOTHING = Wanted(False, False)

# A norm's eps and the offset of its weight, or None without a norm.
Norm = tuple[float, float] | None
# The number of tensors that a backward needs of the input.
KEPT = 3


def cast_input(
    ctx: Context, x: Tensor, norm_weight: Tensor | None, norm: Norm, layers: Layers, needs: Any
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
    _NORM(rows, norm_weight, *part, *ABSENT, rstd, *norm, normed=normed)
    keeps = for_weights or (ctx is not None and any(ctx.needs_input_grad[:2]))
    kept = (x, norm_weight, rstd) if keeps else (None,) * KEPT
    return plain, rows if normed is None else normed, kept


def transposed_input(ctx: Context, kept: Sequence[Any], wanted: Wanted) -> Scaled:
    """A norm's result is computed again, which takes no longer than to keep it."""
    if not wanted.transposed:
        return ABSENT
    if ctx.norm is None:
        return Scaled(*kept[:2])
    x, norm_weight, rstd = as_rows(kept[0]), kept[1], kept[2]
    transposed = fp8.empty_transposed_input(x, *x.shape)
    _NORM(x, norm_weight, *ABSENT, *transposed, None, *ctx.norm, rstd=rstd)
    return transposed


def input_gradients(
    ctx: Context, gradients: Gradients, kept: Sequence[Any], grad_residual: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """Those of x and of the norm's weight."""
    for_x, for_weight = ctx.needs_input_grad[:2]
    if not (for_x or for_weight):
        return None, None
    count = ctx.shape[:-1].numel()
    if ctx.norm is None:
        return gradients.of_input(count, ctx.dtype).view(ctx.shape), None
    x, weight, rstd = kept[:KEPT]
    grad, rows = gradients.of_input(count, ctx.layers.dtype), as_rows(x)
    # No version would show a change by a hook through `data`, or any change in inference mode.
    is_exposed = ctx.has_hooks or x._backward_hooks or torch.is_inference_mode_enabled()
    taker: Any = None if is_exposed else _node_before(ctx)
    wanted = getattr(taker, "wanted_in_fp8", _NOTHING)
    cast, outputs = fp8.empty_for_gradient(rows, rows.shape, wanted)
    grad_x, grad_weight = rows.new_empty(ctx.shape), empty_like(weight) if for_weight else None
    results = (*outputs, as_rows(grad_x), grad_weight)
    _NORM_GRADIENT(grad, grad_residual, rows, weight, rstd, *results, ctx.norm[1])
    if wanted is not _NOTHING:
        taker.handed_over = grad_x, grad_x._version, cast
        # A backward may stop before that node.
        _ENGINE.queue_callback(lambda: setattr(taker, "handed_over", None))
    return grad_x, grad_weight


def _node_before(ctx: Context) -> Any:
    node, index = ctx.next_functions[0]
    # FSDP2 passes each layer's inputs through this.
    if type(node).__name__ == "RegisterPostBackwardFunctionBackward":
        return node.next_functions[index][0]
    return node


def ask_for_gradient(ctx: Context, wanted: Wanted) -> None:
    """In the forward of a function with one result."""
    ctx.wanted_in_fp8, ctx.handed_over = wanted, None


def gradient_in_fp8(ctx: Context, given: Tensor, rows: Tensor) -> Cast:
    """What was asked for. It is cast here unless `given` comes unchanged from a norm's gradient."""
    handed_over, ctx.handed_over = ctx.handed_over, None
    if handed_over is not None and handed_over[0] is given and handed_over[1] == given._version:
        return handed_over[2]
    return fp8.cast_gradients([rows], ctx.wanted_in_fp8)
