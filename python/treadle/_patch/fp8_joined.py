"""One autograd function for FP8 projections of one input, and one for a whole gated MLP.

Either may start with a norm, which then writes FP8 itself, as the activation and its gradient do.
They also run with gradients off, and then give the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from treadle import _policy
from treadle._native import Operator
from treadle._patch.bypass import is_untraced, linear_parameters
from treadle._patch.fp8_linear import Fp8Linear, suits_fp8
from treadle._patch.functions import backward_of, caller_of
from treadle._patch.kernels import autocast_dtype, promote
from treadle._patch.norms import Settings, add_rms_norm_backward
from treadle._torch import fp8
from treadle._torch.activations import gelu_flags
from treadle._torch.fp8 import Scaled
from treadle._torch.functional import Context
from treadle._torch.tensors import as_rows

_NORM, _GATED = Operator("rms_norm_fp8_tiles"), Operator("gated_fp8_tiles")
_GATED_GRADIENTS = Operator("gated_gradients_fp8_tiles")


class _Options(NamedTuple):
    # Of the products' results.
    dtype: torch.dtype
    # The norm's eps and the offset of its weight, or None without a norm.
    norm: tuple[float, float] | None


def _cast_input(
    x: Tensor, norm_weight: Tensor | None, options: _Options, keeps_transposed: bool
) -> tuple[Scaled, tuple[Any, ...]]:
    """The products' input, and the five tensors that a backward needs of it."""
    rows = as_rows(x)
    if options.norm is None:
        plain, transposed = fp8.cast([rows], True, keeps_transposed)
        return plain, (*transposed, None, None, None)
    plain, transposed = fp8.empty_pair(rows.shape, x.device, True, keeps_transposed)
    rstd = x.new_empty(len(rows), 1, dtype=torch.float32)
    _NORM(rows, norm_weight, *plain, *transposed, rstd, *options.norm)
    return plain, (*transposed, x, norm_weight, rstd)


def _remember(ctx: Context, x: Tensor, options: _Options) -> None:
    ctx.options, ctx.shape, ctx.dtype = options, x.shape, x.dtype
    ctx.choice = (None, _policy.thread.policy)


def _input_gradients(
    ctx: Context,
    grad: Scaled,
    weights: Sequence[Tensor],
    of_norm: Sequence[Any],
    grad_residual: Tensor | None,
) -> tuple[Tensor | None, Tensor | None]:
    """Those of x and of the norm's weight, unless `grad` is absent."""
    if grad.values is None:
        return None, None
    grad_x = fp8.input_gradient(grad, ctx.shape[:-1].numel(), weights, ctx.dtype)
    grad_weight = None
    if ctx.options.norm is not None:
        x, weight, rstd = of_norm
        options = (ctx.options.norm[1], ctx.dtype, False, ctx.needs_input_grad[1])
        grad_x, _, grad_weight = add_rms_norm_backward.after(
            ctx, grad_x, grad_residual, as_rows(x), weight, rstd, *options
        )
    return grad_x.view(ctx.shape), grad_weight


def _weight_gradients(
    grad: Scaled, x: Sequence[Tensor], weights: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """`grad` and `x` are transposed, and absent if all the weights are frozen."""
    if grad.values is None:
        return [None] * len(weights)
    return fp8.weight_gradients(grad, Scaled(*x), weights)


def _bias_gradient(grad: Tensor, is_needed: bool) -> Tensor | None:
    return grad.sum(0, dtype=torch.float32) if is_needed else None


class _Projections(torch.autograd.Function):
    """`linears` is a weight and a bias for each. After a norm it also returns x, the residual."""

    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        norm_weight: Tensor | None,
        addend: Tensor | None,
        options: _Options,
        *linears: Any,
    ) -> tuple[Tensor, ...]:
        for_weights = ctx is not None and any(ctx.needs_input_grad[4::2])
        weights, leading = linears[::2], x.shape[:-1]
        plain, kept = _cast_input(x, norm_weight, options, for_weights)
        addend = None if addend is None else as_rows(addend)
        outputs = fp8.project(plain, leading.numel(), weights, linears[1::2], options.dtype, addend)
        if ctx is not None:
            _remember(ctx, x, options)
            ctx.save_for_backward(*kept, *weights)
        results = tuple(fp8.shaped(out, (*leading, out.shape[1])) for out in outputs)
        return results if options.norm is None else (*results, x)

    @staticmethod
    def backward(ctx: Context, *given: Tensor) -> tuple[Tensor | None, ...]:
        for_x, for_norm, for_addend, _, *needs = ctx.needs_input_grad
        with backward_of("linear_fp8", ctx.choice[1], given) as grads:
            saved = ctx.saved_tensors
            weights, grad_residual = saved[5:], None if ctx.options.norm is None else grads.pop()
            plain, transposed = fp8.cast(grads, for_x or for_norm, any(needs[::2]))
            of_weights = _weight_gradients(transposed, saved[:2], weights)
            of_input = _input_gradients(ctx, plain, weights, saved[2:5], grad_residual)
        pairs = zip(of_weights, map(_bias_gradient, grads, needs[1::2]), strict=True)
        of_linears = (gradient for pair in pairs for gradient in pair)
        return *of_input, given[0] if for_addend else None, None, *of_linears


class _GatedMlp(torch.autograd.Function):
    """With a norm, x is added to the result."""

    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        norm_weight: Tensor | None,
        activation: str,
        options: _Options,
        of_gate: Tensor,
        of_up: Tensor,
        of_down: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        for_weights = (False,) * 3 if ctx is None else ctx.needs_input_grad[4:7]
        leading, dtype = x.shape[:-1], options.dtype
        plain, kept = _cast_input(x, norm_weight, options, any(for_weights[:2]))
        gate, up = fp8.project(plain, leading.numel(), (of_gate, of_up), (None, None), dtype)
        plain, transposed = fp8.empty_pair(gate.shape, x.device, True, for_weights[2])
        _GATED(gate, up, *plain, *transposed, **gelu_flags(activation))
        addend = None
        if options.norm is not None:
            addend, dtype = as_rows(x), promote(x.dtype, dtype)
        (out,) = fp8.project(plain, len(gate), (of_down,), (bias,), dtype, addend)
        if ctx is not None:
            _remember(ctx, x, options)
            ctx.activation = activation
            ctx.save_for_backward(*kept, *transposed, gate, up, of_gate, of_up, of_down)
        return fp8.shaped(out, (*leading, len(of_down)))

    @staticmethod
    def backward(ctx: Context, given: Tensor) -> tuple[Tensor | None, ...]:
        for_x, for_norm, _, _, for_gate, for_up, for_down, for_bias = ctx.needs_input_grad
        wanted = for_x or for_norm, for_gate or for_up
        with backward_of("linear_fp8", ctx.choice[1], (given,)) as (grad_out,):
            *saved, gate, up, of_gate, of_up, of_down = ctx.saved_tensors
            plain, transposed = fp8.cast([grad_out], any(wanted), for_down)
            (grad_down,) = _weight_gradients(transposed, saved[5:], (of_down,))
            transposed = Scaled()
            if any(wanted):
                grad_hidden = fp8.input_gradient(plain, len(gate), (of_down,), gate.dtype)
                shape = len(gate), 2 * fp8.padded(gate.shape[1])
                plain, transposed = fp8.empty_pair(shape, gate.device, *wanted)
                flags = gelu_flags(ctx.activation)
                _GATED_GRADIENTS(grad_hidden, gate, up, *plain, *transposed, **flags)
                del grad_hidden
            of_weights = _weight_gradients(transposed, saved[:2], (of_gate, of_up))
            of_input = _input_gradients(ctx, plain, (of_gate, of_up), saved[2:5], grad_out)
        return *of_input, None, None, *of_weights, grad_down, _bias_gradient(grad_out, for_bias)


_project, _gated_mlp = caller_of(_Projections), caller_of(_GatedMlp)


def fp8_parameters(linears: Sequence[Module], x: Tensor, width: int = 0) -> list[Any] | None:
    """Each one's weight and bias, if all are FP8 layers that need not be called.

    With a width, their input is not x but its like of that width.
    """
    if type(linears[0]) is not Fp8Linear or torch.compiler.is_compiling():
        return None
    if not is_untraced(linears[0], x):
        return None
    tensors: list[Any] = []
    for linear in linears:
        parameters = linear_parameters(linear, Fp8Linear)
        if parameters is None or not suits_fp8(x, *parameters, width):
            return None
        tensors += parameters
    fp8.require_fp8(x.device)
    return tensors


def _norm_and_options(x: Tensor, norm: Settings | None) -> tuple[Tensor | None, _Options]:
    dtype = autocast_dtype(x) or x.dtype
    return (None, _Options(dtype, None)) if norm is None else (norm[0], _Options(dtype, norm[1:3]))


def project_in_fp8(
    x: Tensor, linears: Sequence[Any], norm: Settings | None = None
) -> tuple[Tensor, ...]:
    """`linears` is from `fp8_parameters`. After a norm, the last result is x as the residual."""
    norm_weight, options = _norm_and_options(x, norm)
    return _project(x, norm_weight, None, options, *linears)


def add_projection_in_fp8(residual: Tensor, x: Tensor, linear: Sequence[Any]) -> Tensor:
    """`residual + linear(x)`, of one shape."""
    options = _Options(promote(residual.dtype, autocast_dtype(x) or x.dtype), None)
    return _project(x, None, residual, options, *linear)[0]


def mlp_in_fp8(
    x: Tensor, linears: Sequence[Module], activation: str, norm: Settings | None = None
) -> Tensor | None:
    """`down(act(gate(x)) * up(x))`, or x plus that of `norm(x)`. None if it cannot stand in."""
    first = fp8_parameters(linears[:2], x)
    if first is None:
        return None
    of_gate, gate_bias, of_up, up_bias = first
    last = fp8_parameters(linears[2:], x, len(of_up))
    # A bias's gradient would need those of gate and up, which exist only in FP8.
    if last is None or gate_bias is not None or up_bias is not None or len(of_gate) != len(of_up):
        return None
    if norm is not None and len(last[0]) != x.shape[-1]:
        return None
    norm_weight, options = _norm_and_options(x, norm)
    return _gated_mlp(x, norm_weight, activation, options, of_gate, of_up, *last)
