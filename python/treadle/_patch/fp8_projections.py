"""One autograd function for FP8 projections of one input, which may start with a norm.

It also runs with gradients off, and then gives the same bits.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from treadle._patch.autograd import backward_of, caller_of
from treadle._patch.fp8_inputs import KEPT, Norm, cast_input, input_gradients, transposed_input
from treadle._patch.fp8_norm_gradients import ask_for_gradient, gradient_in_fp8
from treadle._patch.fp8_products import Gradients, Layers, Readout
from treadle._patch.kernels import promote
from treadle._torch import fp8
from treadle._torch.functional import Context
from treadle._torch.tensors import as_rows


class _Projections(torch.autograd.Function):
    """After a norm it also returns x, the residual. Only a single layer has an addend."""

    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        norm_weight: Tensor | None,
        addend: Tensor | None,
        norm: Norm | None,
        layers: Layers,
        *parameters: Any,
    ) -> tuple[Tensor, ...]:
        needs, dtype = None if ctx is None else ctx.needs_input_grad[5:], layers.dtype
        if addend is not None:
            addend, dtype = as_rows(addend), promote(addend.dtype, dtype)
        plain, rows, kept = cast_input(ctx, x, norm_weight, norm, layers, needs)
        outputs, saved = layers.project(plain, rows, parameters, needs, dtype, addend)
        if needs is not None:
            ctx.save_for_backward(*kept, *saved)
            ctx.wanted = layers.wanted(any(ctx.needs_input_grad[:2]), needs)
            if layers.count == 1:
                ask_for_gradient(ctx, ctx.wanted)
        results = tuple([fp8.shaped(out, x.shape[:-1]) for out in outputs])
        return results if norm is None else (*results, x)

    @staticmethod
    def backward(ctx: Context, *given: Tensor) -> tuple[Tensor | None, ...]:
        _, _, for_addend, _, _, *needs = ctx.needs_input_grad
        with backward_of("linear_fp8", ctx.choice[1], given) as grads:
            saved = ctx.saved_tensors
            grad_residual = None if ctx.norm is None else grads.pop()
            if ctx.layers.count == 1:
                cast = gradient_in_fp8(ctx, given[0], grads[0])
            else:
                cast = fp8.cast_gradients(grads, ctx.wanted)
            gradients = Gradients(ctx.layers, saved[KEPT:], needs, cast, grads)
            of_parameters = gradients.of_parameters(transposed_input(ctx, saved, ctx.wanted))
            of_input = input_gradients(ctx, gradients, saved, grad_residual)
        return *of_input, given[0] if for_addend else None, None, None, *of_parameters


_project = caller_of(_Projections)


def project_in_fp8(
    x: Tensor, readout: Readout, norm_weight: Tensor | None = None, norm: Norm | None = None
) -> tuple[Tensor, ...]:
    """After a norm, the last result is x as the residual."""
    return _project(x, norm_weight, None, norm, readout.layers, *readout.parameters)


def add_projection_in_fp8(residual: Tensor | None, x: Tensor, readout: Readout) -> Tensor:
    """`linear(x)`, plus any residual of that shape."""
    return _project(x, None, residual, None, readout.layers, *readout.parameters)[0]
