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
from treadle._native import Operator, empty_like, empty_per_row
from treadle._patch.bypass import is_untraced, linear_parameters
from treadle._patch.fp8_linear import Fp8Linear, suits_fp8
from treadle._patch.functions import backward_of, begin_backward, caller_of
from treadle._patch.kernels import autocast_dtype, promote
from treadle._patch.llama_heads import Rotation, by_token, rotate, rotation_gradients
from treadle._patch.norms import Settings, add_rms_norm_backward
from treadle._torch import fp8
from treadle._torch.activations import gelu_flags
from treadle._torch.fp8 import ABSENT, Scaled
from treadle._torch.functional import Context
from treadle._torch.tensors import as_rows

_NORM, _GATED = Operator("rms_norm_fp8_tiles"), Operator("gated_fp8_tiles")
_GATED_GRADIENTS = Operator("gated_gradients_fp8_tiles")
_ROTARY_GRADIENTS = Operator("rotary_gradients_fp8_tiles")
_FUSED_HEAD_SIZES = (16, 32, 64, 128)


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
        plain, transposed = fp8.cast_input(rows, transposed=keeps_transposed)
        return plain, (*transposed, None, None, None)
    plain, rstd = fp8.empty(rows, *rows.shape), empty_per_row(rows)
    _NORM(rows, norm_weight, *plain, *ABSENT, rstd, *options.norm)
    return plain, (*ABSENT, x, norm_weight, rstd)


def _transposed_input(kept: Sequence[Any], options: _Options) -> Scaled:
    """A norm's result is computed again, which takes no longer than to keep it."""
    if options.norm is None:
        return Scaled(*kept[:2])
    x, norm_weight, rstd = as_rows(kept[2]), *kept[3:5]
    transposed = fp8.empty_transposed_input(x)
    _NORM(x, norm_weight, *ABSENT, *transposed, None, *options.norm, rstd=rstd)
    return transposed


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
    ctx: Context, grad: Scaled, kept: Sequence[Any], weights: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """`grad` is transposed, and absent if all the weights are frozen."""
    if grad.values is None:
        return [None] * len(weights)
    return fp8.weight_gradients(grad, _transposed_input(kept, ctx.options), weights)


def _bias_gradient(grad: Tensor, is_needed: bool) -> Tensor | None:
    return grad.sum(0, dtype=torch.float32) if is_needed else None


def _project_all(
    x: Scaled,
    rows: int,
    linears: Sequence[Any],
    dtype: torch.dtype,
    addend: Tensor | None,
    keeps_all: bool = False,
) -> Sequence[Tensor]:
    """`keeps_all` says that the backward will read every result, as a norm of the heads does."""
    weights, biases = linears[::2], linears[1::2]
    if keeps_all or len(weights) != 3:
        return fp8.project(x, rows, weights, biases, dtype, addend)
    # Attention keeps the values. As a view they would keep the unrotated queries and keys too.
    first = fp8.project(x, rows, weights[:2], biases[:2], dtype)
    return *first, *fp8.project(x, rows, weights[2:], biases[2:], dtype)


def _wanted(ctx: Context, needs: Sequence[bool]) -> tuple[bool, bool]:
    """Whether the projections' gradients are needed as they are, and transposed."""
    return any(ctx.needs_input_grad[:2]), any(needs[::2])


def _projection_gradients(
    ctx: Context,
    cast: tuple[Scaled, Scaled],
    grads: Sequence[Any],
    grad_residual: Tensor | None,
    saved: Sequence[Any],
    needs: Sequence[bool],
) -> tuple[Sequence[Tensor | None], list[Tensor | None]]:
    """Those of x and the norm's weight, and of each weight and bias. `grads` serve the biases."""
    of_weights = _weight_gradients(ctx, cast[1], saved, saved[5:])
    of_input = _input_gradients(ctx, cast[0], saved[5:], saved[2:5], grad_residual)
    pairs = zip(of_weights, map(_bias_gradient, grads, needs[1::2]), strict=True)
    return of_input, [gradient for pair in pairs for gradient in pair]


def _cast_rotation_gradients(
    grads: Sequence[Tensor], kept: Sequence[Tensor], eps: float | None, wanted: tuple[bool, bool]
) -> tuple[tuple[Scaled, Scaled], Sequence[Tensor | None]]:
    """From the three heads' gradients: those of the projections in FP8, and of the heads' norms."""
    *of_norms, cos, sin = kept
    width = fp8.width_side_by_side(grads)
    cast = fp8.empty_for_gradient(grads[0], grads[0].shape[0], width, *wanted)
    members = [*grads, as_rows(cos), as_rows(sin), *cast[0], *cast[1]]
    if eps is None:
        _ROTARY_GRADIENTS(*members)
        return cast, (None, None)
    of_weights = empty_like(of_norms[2]), empty_like(of_norms[3])
    inputs = (as_rows(by_token(each)) for each in of_norms[:2])
    _ROTARY_GRADIENTS(*members, *inputs, *of_norms[2:], *of_weights, eps)
    return cast, of_weights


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
        outputs = _project_all(plain, leading.numel(), linears, options.dtype, addend)
        if ctx is not None:
            _remember(ctx, x, options)
            ctx.save_for_backward(*kept, *weights)
        results = tuple([fp8.shaped(out, leading) for out in outputs])
        return results if options.norm is None else (*results, x)

    @staticmethod
    def backward(ctx: Context, *given: Tensor) -> tuple[Tensor | None, ...]:
        _, _, for_addend, _, *needs = ctx.needs_input_grad
        with backward_of("linear_fp8", ctx.choice[1], given) as grads:
            saved = ctx.saved_tensors
            grad_residual = None if ctx.options.norm is None else grads.pop()
            cast = fp8.cast_gradients(grads, *_wanted(ctx, needs))
            of_input, of_linears = _projection_gradients(
                ctx, cast, grads, grad_residual, saved, needs
            )
        return *of_input, given[0] if for_addend else None, None, *of_linears


class _Heads(torch.autograd.Function):
    """After a norm, returns the rotated query and key, the value, and x as the residual.

    `rest` is the fields of a `Rotation`, and then a weight and a bias for each of the three.
    """

    @staticmethod
    def forward(
        ctx: Context, x: Tensor, norm_weight: Tensor | None, options: _Options, *rest: Any
    ) -> tuple[Tensor, ...]:
        rotation, linears, (batch, length, _) = Rotation(*rest[:6]), rest[6:], x.shape
        plain, kept = _cast_input(x, norm_weight, options, False)
        keeps_all = rotation.eps is not None
        outputs = _project_all(plain, batch * length, linears, options.dtype, None, keeps_all)
        query, key, value = (
            out.view(batch, length, -1, rotation.head_size).transpose(1, 2) for out in outputs
        )
        rotated, of_rotation = rotate(ctx, query, key, rotation)
        if ctx is not None:
            _remember(ctx, x, options)
            ctx.save_for_backward(*kept, *linears[::2], *of_rotation)
        # As no view, the value may be overwritten.
        return *rotated, value.data, x

    @staticmethod
    def backward(ctx: Context, *given: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[9:]
        wanted, kept = _wanted(ctx, needs), saved[8:]
        # A bias's gradient would need those of the projections, which would exist only in FP8.
        fuses = given[0].shape[-1] in _FUSED_HEAD_SIZES and any(wanted) and not any(needs[1::2])
        if fuses:
            projected = [by_token(grad) for grad in given[:3]]
        else:
            begin_backward()
            projected, of_heads = rotation_gradients(ctx, given, kept, ctx.needs_input_grad[3:5])
        with backward_of("linear_fp8", ctx.choice[1], (*projected, given[3])) as (*grads, residual):
            if fuses:
                cast, of_heads = _cast_rotation_gradients(grads, kept, ctx.head_eps, wanted)
            else:
                cast = fp8.cast_gradients(grads, *wanted)
            of_input, of_linears = _projection_gradients(
                ctx, cast, grads, residual, saved[:8], needs
            )
        return *of_input, None, *of_heads, None, None, None, None, *of_linears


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
        for_weights = ctx is not None and any(ctx.needs_input_grad[4:6])
        leading, dtype = x.shape[:-1], options.dtype
        plain, kept = _cast_input(x, norm_weight, options, for_weights)
        gate, up = fp8.project(plain, leading.numel(), (of_gate, of_up), (None, None), dtype)
        plain = fp8.empty(gate, *gate.shape)
        _GATED(gate, up, *plain, *ABSENT, **gelu_flags(activation))
        addend = None
        if options.norm is not None:
            addend, dtype = as_rows(x), promote(x.dtype, dtype)
        (out,) = fp8.project(plain, gate.shape[0], (of_down,), (bias,), dtype, addend)
        if ctx is not None:
            _remember(ctx, x, options)
            ctx.activation = activation
            ctx.save_for_backward(*kept, gate, up, of_gate, of_up, of_down)
        return fp8.shaped(out, leading)

    @staticmethod
    def backward(ctx: Context, given: Tensor) -> tuple[Tensor | None, ...]:
        for_x, for_norm, _, _, for_gate, for_up, for_down, for_bias = ctx.needs_input_grad
        wanted = for_x or for_norm, for_gate or for_up
        with backward_of("linear_fp8", ctx.choice[1], (given,)) as (grad_out,):
            *saved, gate, up, of_gate, of_up, of_down = ctx.saved_tensors
            plain, for_hidden = fp8.cast_gradients([grad_out], any(wanted), for_down)
            hidden = fp8.empty_transposed_input(gate) if for_down else ABSENT
            transposed, flags, grad_down = ABSENT, gelu_flags(ctx.activation), None
            if any(wanted):
                grad_hidden = fp8.input_gradient(plain, gate.shape[0], (of_down,), gate.dtype)
                shape = gate.shape[0], 2 * fp8.padded(gate.shape[1])
                plain, transposed = fp8.empty_for_gradient(gate, *shape, *wanted)
                of_hidden = {"hidden_transposed": hidden[0], "hidden_transposed_scale": hidden[1]}
                _GATED_GRADIENTS(grad_hidden, gate, up, *plain, *transposed, **flags, **of_hidden)
                del grad_hidden, of_hidden
            elif for_down:
                _GATED(gate, up, *ABSENT, *hidden, **flags)
            if for_down:
                (grad_down,) = fp8.weight_gradients(for_hidden, hidden, (of_down,))
            del hidden, for_hidden
            of_weights = _weight_gradients(ctx, transposed, saved, (of_gate, of_up))
            of_input = _input_gradients(ctx, plain, (of_gate, of_up), saved[2:5], grad_out)
        return *of_input, None, None, *of_weights, grad_down, _bias_gradient(grad_out, for_bias)


_project, _heads, _gated_mlp = map(caller_of, (_Projections, _Heads, _GatedMlp))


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
        if parameters is None:
            return None
        tensors += parameters
    if not suits_fp8(x, tensors[::2], width):
        return None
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


def heads_in_fp8(
    x: Tensor, linears: Sequence[Any], norm: Settings, rotation: Rotation
) -> tuple[Tensor, ...]:
    """The rotated query and key, the value, and x as the residual. All have the dtype of x."""
    return _heads(x, *_norm_and_options(x, norm), *rotation, *linears)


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
    last = fp8_parameters(linears[2:], x, of_up.shape[0])
    # A bias's gradient would need those of gate and up, which exist only in FP8.
    if last is None or gate_bias is not None or up_bias is not None or of_gate.shape != of_up.shape:
        return None
    if norm is not None and last[0].shape[0] != x.shape[-1]:
        return None
    norm_weight, options = _norm_and_options(x, norm)
    return _gated_mlp(x, norm_weight, activation, options, of_gate, of_up, *last)
