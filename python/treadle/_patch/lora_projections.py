"""One autograd function for projections of one input, with their LoRA adapters.

It also runs with gradients off, and then gives the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from treadle import _policy
from treadle._patch.autograd import backward_of, caller_of, saved_tensors
from treadle._patch.kernels import autocast_dtype
from treadle._patch.lora import read_all, runs_in_fp8
from treadle._patch.projection_fields import (
    autocast_fields,
    field_gradients,
    from_fields,
)
from treadle._patch.shared_input import Factors, SharedInput
from treadle._torch.functional import Context
from treadle._torch.fused_products import fuses
from treadle._torch.tensors import autocast


class _Projections(torch.autograd.Function):
    """`fields` are those of each projection."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, shared: SharedInput, *fields: Any) -> tuple[Tensor, ...]:
        projections = from_fields(fields)
        factors = shared.factors(x, projections)
        outputs = shared.outputs(factors, projections, x.shape[:-1])
        if ctx is not None:
            ctx.shared, ctx.policy = shared, _policy.thread.policy
            needs = from_fields(ctx.needs_input_grad[2:])
            ctx.save_for_backward(*shared.kept(factors, needs).flat())
            if not ctx.needs_input_grad[0]:
                pairs = zip(outputs, needs, strict=True)
                ctx.mark_non_differentiable(*(out for out, need in pairs if not any(need)))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Context, *given: Tensor) -> tuple[Tensor | None, ...]:
        for_x, _, *needs = ctx.needs_input_grad
        factors = Factors.from_flat(saved_tensors(ctx, ctx.policy))
        with backward_of("linear_sum", ctx.policy, given) as grads, _policy.for_gradients():
            leading = given[0].shape[:-1] if for_x else None
            grad_x, of_fields = field_gradients(
                ctx.shared, factors, grads, from_fields(needs), leading
            )
        return grad_x, None, *of_fields


_project = caller_of(_Projections)


def project_with_lora(
    x: Tensor, linears: Sequence[Module], takes_over: bool
) -> Sequence[Tensor] | None:
    """Applies each layer to x, unless one of them must be called or they run in FP8."""
    if torch.compiler.is_compiling() or runs_in_fp8(linears[0], x):
        return None
    is_fusing = fuses(x, autocast_dtype(x))
    projections = read_all(linears, x, is_fusing)
    if projections is None:
        return None
    shared = SharedInput(projections, fuses=is_fusing, takes_over=takes_over)
    return _project(*autocast(x), shared, *autocast_fields(projections))
