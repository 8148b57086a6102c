"""One autograd function for each side of a decoder layer's attention. Either serves alone.

With a function for each operator, Python takes longer over the forward than a GPU does. These
compute the same, for a layer of Llama's form whose tensors all have one dtype. They also run with
gradients off, which then gives the same bits. There they get no context, and save nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from treadle import _policy
from treadle._native import Operator, empty_for_linear, empty_like, empty_per_row
from treadle._patch.autograd import begin_backward, caller_of
from treadle._patch.llama_heads import rotate, rotation_gradients
from treadle._patch.norms import HeadNorm
from treadle._patch.projections import shared_input_gradients, split_heads
from treadle._torch.activations import activate
from treadle._torch.functional import Context
from treadle._torch.fused_products import FEW_ROWS, fuses, gated_linear, shared_input_outputs
from treadle._torch.gated_projection import gated_projection_backward
from treadle._torch.operators import OPERATORS

_RMS_NORM, _ADD_RMS_NORM = Operator("rms_norm"), Operator("add_rms_norm")
_GEMM, _LINEAR = Operator("gemm"), Operator("linear")
add_rms_norm_backward = OPERATORS["add_rms_norm"].backward


def _product_can_add(x: Tensor) -> bool:
    """Whether the residual should be added by our `gemm`.

    For 16-bit operands on CUDA it is no slower than torch's product, and reads the addend where it
    lies. `torch.addmm` copies the addend into the output first.
    """
    return x.dtype != torch.float32 and x.device.type == "cuda"


def _our_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = empty_for_linear(x, weight)
    _LINEAR(x, weight, bias, out)
    return out


def _add_linear(addend: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = empty_for_linear(x, weight)
    rows = x.flatten(0, 1), weight, addend.flatten(0, 1), bias
    _GEMM(*rows, out.flatten(0, 1), beta=1.0, trans_b=True)
    return out


def _normalize(
    ctx: Context, x: Tensor, weight: Tensor, eps: float, is_fusing: bool
) -> tuple[Tensor, dict[str, Any], Any, Any]:
    """Returns the next products' input, their options if they normalise it, and what to save."""
    is_left_to_products = is_fusing and x.numel() <= FEW_ROWS * x.shape[-1]
    normed = rstd = None
    if ctx is not None or not is_left_to_products:
        normed, rstd = empty_like(x), None if ctx is None else empty_per_row(x)
        _RMS_NORM(x, weight, normed, rstd, eps, round_before_weight=True)
    if normed is None or is_left_to_products:
        return x, {"norm_weight": weight, "norm_eps": eps}, normed, rstd
    return normed, {}, normed, rstd


def _norm_gradients(
    ctx: Context, grad: Tensor, grad_residual: Tensor, saved: Sequence[Tensor], for_weight: bool
) -> tuple[Tensor, Tensor | None]:
    """`saved` is the norm's input, weight and r. The first result includes `grad_residual`."""
    options = (0.0, grad.dtype, False, for_weight)
    grad_x, _, grad_weight = add_rms_norm_backward.after(ctx, grad, grad_residual, *saved, *options)
    return grad_x, grad_weight


class _BeforeAttention(torch.autograd.Function):
    """Returns the rotated query and key, the value, and x to be used as the residual.

    `linears` is the weight and bias of q_proj, k_proj and v_proj. `options` is eps, the heads'
    `HeadNorm` or None, the head size, and `takes_over(x)`.
    """

    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        weight: Tensor,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        options: tuple[float, HeadNorm | None, int, bool],
        *linears: Any,
    ) -> tuple[Tensor, ...]:
        eps, head_norm, head_size, takes_over = options
        is_fusing = fuses(x, decodes=True)
        source, norm, normed, rstd = _normalize(ctx, x, weight, eps, is_fusing)
        if is_fusing:
            projected = shared_input_outputs(source, linears[::2], linears[1::2], **norm)
        else:
            multiply = _our_linear if takes_over else linear
            projected = [multiply(source, linears[i], linears[i + 1]) for i in (0, 2, 4)]
        query, key, value = split_heads(projected, head_size)
        fields = (q_weight, k_weight, cos, sin, head_norm, head_size)
        rotated, rotation = rotate(ctx, query, key, fields)

        if ctx is not None:
            ctx.choice = (None, _policy.thread.policy)
            kept = normed if any(ctx.needs_input_grad[7::2]) else None
            ctx.save_for_backward(x, weight, rstd, kept, *linears[::2], *rotation)
        return *rotated, value, x

    @staticmethod
    def backward(ctx: Context, *given: Tensor) -> tuple[Tensor | None, ...]:
        begin_backward()
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad
        norm, normed, weights, rotation = saved[:3], saved[3], saved[4:7], saved[7:]
        grads, of_heads = rotation_gradients(ctx, given, rotation, needs[2:4])
        grad_normed, *of_linears = shared_input_gradients(ctx, normed, weights, grads, needs[7:])
        of_norm = _norm_gradients(ctx, grad_normed, given[3], norm, needs[1])
        return *of_norm, *of_heads, None, None, None, *of_linears


class _AfterAttention(torch.autograd.Function):
    """Returns the layer's output.

    `linears` is the weight and bias of o_proj, gate_proj, up_proj and down_proj. Those of o_proj
    are None if `attended` has been through it. `options` is eps, the activation, and
    `takes_over(residual)`.
    """

    @staticmethod
    def forward(
        ctx: Context,
        attended: Tensor,
        residual: Tensor,
        weight: Tensor,
        options: tuple[float, str, bool],
        *linears: Any,
    ) -> Tensor:
        eps, activation, takes_over = options
        gate_weight, gate_bias, up_weight, up_bias = linears[2:6]
        is_fusing = fuses(residual, decodes=True)
        is_gated = is_fusing and gate_bias is None and up_bias is None
        multiply = _our_linear if takes_over or is_fusing else linear
        if linears[0] is not None and is_fusing:
            total = _add_linear(residual, attended, *linears[:2])
            source, norm, normed, rstd = _normalize(ctx, total, weight, eps, is_gated)
        else:
            addend = attended if linears[0] is None else multiply(attended, *linears[:2])
            total = empty_like(attended) if linears[0] is None else addend
            normed, rstd = empty_like(total), None if ctx is None else empty_per_row(total)
            source, norm = normed, {}
            tensors = addend, residual, weight, normed, total, rstd
            _ADD_RMS_NORM(*tensors, eps, round_before_weight=True)
        if is_gated:
            weights, keeps = (gate_weight, up_weight), ctx is not None
            product, gate, up = gated_linear(source, *weights, activation, keeps, **norm)
        else:
            gate, up = multiply(source, *linears[2:4]), multiply(source, *linears[4:6])
            product = empty_like(up)
            activate(activation, gate, up, product)
        down_weight, down_bias = linears[6:]
        if _product_can_add(total):
            out = _add_linear(total, product, down_weight, down_bias)
        else:
            out = total + multiply(product, down_weight, down_bias)

        if ctx is not None:
            ctx.choice, ctx.activation = (None, _policy.thread.policy), activation
            for_output, _, for_gate, _, for_up = ctx.needs_input_grad[4:9]
            kept = attended if for_output else None, normed if for_gate or for_up else None
            ctx.save_for_backward(total, weight, rstd, *kept, gate, up, *linears[::2])
        return out

    @staticmethod
    def backward(ctx: Context, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        begin_backward()
        *norm, attended, normed, gate, up, of_o, of_gate, of_up, of_down = ctx.saved_tensors
        _, _, for_norm, _, *needs, for_down, for_down_bias = ctx.needs_input_grad
        *grads, grad_down = gated_projection_backward.after(
            ctx, grad_out, gate, up, of_down, ctx.activation, for_down
        )
        grad_bias = grad_out.sum((0, 1)) if for_down_bias else None
        grad_normed, *of_mlp = shared_input_gradients(
            ctx, normed, (of_gate, of_up), grads, needs[2:]
        )
        grad_total, grad_weight = _norm_gradients(ctx, grad_normed, grad_out, norm, for_norm)
        grad_attended, *of_output = (
            (grad_total, None, None)
            if of_o is None
            else shared_input_gradients(ctx, attended, (of_o,), (grad_total,), needs[:2])
        )
        of_linears = (*of_output, *of_mlp, grad_down, grad_bias)
        return grad_attended, grad_total, grad_weight, None, *of_linears


before_attention = caller_of(_BeforeAttention)
after_attention = caller_of(_AfterAttention)
