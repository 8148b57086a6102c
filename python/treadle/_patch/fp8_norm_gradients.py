"""A norm's gradient writes FP8 for the products that made the norm's input.

Those belong to the autograd function before. So the FP8 is handed to that function's node, beside
the gradient that autograd passes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _policy
from treadle._native import Operator, empty_like
from treadle._patch.autograd import backward_of
from treadle._torch import fp8
from treadle._torch.fp8 import Cast, Wanted
from treadle._torch.functional import Context, bare_apply
from treadle._torch.operators import OPERATORS
from treadle._torch.tensors import as_rows

_IN_TILES, _IN_ROWS = Operator("rms_norm_gradient_fp8_tiles"), Operator("add_rms_norm_backward")
_rms_norm = OPERATORS["rms_norm"].forward
_ENGINE = torch.autograd.Variable._execution_engine
_NOTHING = Wanted(False, False)
# With wider rows that kernel's blocks wait so long for each other that a separate cast is faster.
_WIDEST_IN_TILES = 4096


def norm_gradients(
    ctx: Context,
    grad: Tensor,
    grad_residual: Tensor | None,
    saved: Sequence[Any],
    weight_offset: float,
    follows_products: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of x and of the norm's weight. `saved` holds those two and rstd.

    `ctx.has_hooks` says whether x had any in the forward. The two kernels round differently, so the
    choice may not depend on the graph, which checkpointing changes.
    """
    x, weight, rstd = saved
    rows, grad_x = as_rows(x), x.new_empty(x.shape)
    inputs = grad, grad_residual, rows, weight, as_rows(rstd)
    grad_weight = empty_like(weight) if ctx.needs_input_grad[1] else None
    if not follows_products or rows.shape[1] > _WIDEST_IN_TILES:
        _IN_ROWS(*inputs, as_rows(grad_x), None, grad_weight, weight_offset)
        return grad_x, grad_weight
    # No version would show a change by a hook through `data`, or any change in inference mode.
    is_exposed = ctx.has_hooks or x._backward_hooks or torch.is_inference_mode_enabled()
    taker: Any = None if is_exposed else _node_before(ctx)
    wanted = getattr(taker, "wanted_in_fp8", _NOTHING)
    cast, outputs = fp8.empty_for_gradient(rows, rows.shape, wanted)
    _IN_TILES(*inputs, *outputs, as_rows(grad_x), grad_weight, weight_offset)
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
    """Called in a forward, to have the gradient of its first result handed over in FP8."""
    ctx.wanted_in_fp8, ctx.handed_over = wanted, None


def gradient_in_fp8(ctx: Context, given: Tensor, rows: Tensor) -> Cast:
    """`given` in FP8. It is cast here unless it comes unchanged from a norm's gradient."""
    handed_over, ctx.handed_over = ctx.handed_over, None
    if handed_over is not None and handed_over[0] is given and handed_over[1] == given._version:
        return handed_over[2]
    return fp8.cast_gradients([rows], ctx.wanted_in_fp8)


class _NormAfterProducts(torch.autograd.Function):
    """`options` are the offset of the weight, whether it rounds first, and the result's dtype."""

    @staticmethod
    def forward(
        ctx: Context, x: Tensor, weight: Tensor | None, eps: float, *options: Any
    ) -> Tensor:
        out, rstd = _rms_norm(x, weight, eps, *options, None)
        ctx.weight_offset, ctx.policy = options[0], _policy.thread.policy
        ctx.has_hooks = bool(x._backward_hooks)
        ctx.save_for_backward(x, weight, rstd)
        return out

    @staticmethod
    def backward(ctx: Context, given: Tensor) -> tuple[Tensor | None, ...]:
        with backward_of("rms_norm", ctx.policy, (given,)) as (grad,):
            grads = norm_gradients(ctx, grad, None, ctx.saved_tensors, ctx.weight_offset)
        return *grads, None, None, None, None


norm_after_products = bare_apply(_NormAfterProducts)
