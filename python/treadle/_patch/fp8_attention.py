"""A Llama attention in FP8, as two autograd functions that meet at the rotated heads."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle._native import Operator, empty_like
from treadle._patch.attend import attend_directly, attention_gradients, run_attention
from treadle._patch.autograd import backward_of, begin_backward, caller_of
from treadle._patch.fp8_inputs import KEPT, Norm, cast_input, input_gradients, transposed_input
from treadle._patch.fp8_norm_gradients import ask_for_gradient, gradient_in_fp8
from treadle._patch.fp8_products import Gradients, Layers, Readout
from treadle._patch.kernels import promote
from treadle._patch.llama_heads import Rotation, by_token, rotate, rotation_gradients
from treadle._torch import fp8
from treadle._torch.fp8 import ABSENT, Cast, Scaled
from treadle._torch.functional import Context
from treadle._torch.tensors import as_rows, records

_ROTARY_GRADIENTS = Operator("rotary_gradients_fp8_tiles")
_ATTENTION = Operator("attention_fp8_tiles")
_ATTENTION_BACKWARD = Operator("attention_fp8_tiles_backward")
_ROTATED_HEAD_SIZES = (16, 32, 64, 128, 256)


def _cast_rotation_gradients(
    ctx: Context, grads: Sequence[Tensor], kept: Sequence[Tensor], keeps_floats: bool
) -> tuple[Cast, Sequence[Any], Sequence[Tensor | None]]:
    """Returns the projections' gradients in FP8 and as floats, and those of the heads' norms."""
    *of_norms, cos, sin = kept
    width = fp8.width_side_by_side(grads)
    cast, outputs = fp8.empty_for_gradient(grads[0], (grads[0].shape[0], width), ctx.wanted)
    floats = [empty_like(each) if keeps_floats else None for each in grads[:2]]
    members: list[Any] = [*grads, as_rows(cos), as_rows(sin), *outputs]
    of_weights: Sequence[Tensor | None] = (None, None)
    offset = 0.0
    if ctx.head_norm is not None:
        eps, offset, _ = ctx.head_norm
        of_weights = empty_like(of_norms[2]), empty_like(of_norms[3])
        inputs = (as_rows(by_token(each)) for each in of_norms[:2])
        members += *inputs, *of_norms[2:], *of_weights, eps
    _ROTARY_GRADIENTS(
        *members, grad_query_out=floats[0], grad_key_out=floats[1], weight_offset=offset
    )
    return cast, (*floats, grads[2]), of_weights


class _Heads(torch.autograd.Function):
    """After a norm, returns the rotated query and key, the value, and x as the residual.

    `rest` is the fields of a `Rotation`, and then the parameters of the three layers.
    """

    @staticmethod
    def forward(
        ctx: Context, x: Tensor, norm_weight: Tensor | None, norm: Norm, layers: Layers, *rest: Any
    ) -> tuple[Tensor, ...]:
        rotation, (batch, length, _) = Rotation(*rest[:6]), x.shape
        needs = None if ctx is None else ctx.needs_input_grad[10:]
        plain, rows, kept = cast_input(ctx, x, norm_weight, norm, layers, needs)
        keeps_all = rotation.norm is not None
        outputs, saved = layers.project(plain, rows, rest[6:], needs, layers.dtype, None, keeps_all)
        query, key, value = (
            out.view(batch, length, -1, rotation.head_size).transpose(1, 2) for out in outputs
        )
        rotated, of_rotation = rotate(ctx, query, key, rotation)
        if needs is not None:
            ctx.wanted = layers.wanted(any(ctx.needs_input_grad[:2]), needs)
            ctx.rotation_start = KEPT + len(saved)
            ctx.save_for_backward(*kept, *saved, *of_rotation)
        # Autograd does not take `data` for a view, so the caller may overwrite the value.
        return *rotated, value.data, x

    @staticmethod
    def backward(ctx: Context, *given: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs, layers = ctx.saved_tensors, ctx.needs_input_grad[10:], ctx.layers
        of_layers, of_rotation = saved[KEPT : ctx.rotation_start], saved[ctx.rotation_start :]
        fuses = given[0].shape[-1] in _ROTATED_HEAD_SIZES and any(ctx.wanted[:2])
        if fuses:
            projected = [by_token(grad) for grad in given[:3]]
        else:
            begin_backward()
            for_norms = ctx.needs_input_grad[4:6]
            projected, of_heads = rotation_gradients(ctx, given, of_rotation, for_norms)
        with backward_of("linear_fp8", ctx.choice[1], (*projected, given[3])) as (*rows, residual):
            grads: Sequence[Any] = rows
            if fuses:
                keeps_floats = layers.needs_float_gradients(needs)
                cast, grads, of_heads = _cast_rotation_gradients(
                    ctx, rows, of_rotation, keeps_floats
                )
            else:
                cast = fp8.cast_gradients(grads, ctx.wanted)
            gradients = Gradients(layers, of_layers, needs, cast, grads)
            of_parameters = gradients.of_parameters(transposed_input(ctx, saved, ctx.wanted))
            of_input = input_gradients(ctx, gradients, saved, residual)
        return *of_input, None, None, *of_heads, None, None, None, None, *of_parameters


def _backward_with_transpose(transposed: Scaled, ctx: Context, *members: Any) -> list[Any]:
    """As `attention_backward.after`. It also writes the transpose of the forward's result."""
    tensors, numbers, for_sinks = members[:10], members[10:-1], members[-1]
    grads = [*map(empty_like, tensors[1:4]), empty_like(tensors[4]) if for_sinks else None]
    _ATTENTION_BACKWARD(*tensors, *grads, *numbers, *transposed)
    return grads


class _AttendAndProject(torch.autograd.Function):
    """Takes what `attend_directly` does, any residual, and a layer with its parameters."""

    @staticmethod
    def forward(ctx: Context, *arguments: Any) -> Tensor:
        residual, layers, *parameters = arguments[7:]
        needs = None if ctx is None else ctx.needs_input_grad[9:]
        batch, _, length, _ = arguments[0].shape
        shape, addend, dtype = (batch * length, parameters[0].shape[1]), None, layers.dtype
        if residual is not None:
            addend, dtype = as_rows(residual), promote(residual.dtype, dtype)
        plain, part = fp8.empty_with_room(arguments[0], shape, layers.room)
        attended, of_attention = run_attention(ctx, _ATTENTION, arguments[:7], *part)
        (out,), saved = layers.project(
            plain, attended.view(shape), parameters, needs, dtype, addend
        )
        if needs is not None:
            ctx.layers, ctx.shape = layers, shape
            ask_for_gradient(ctx, layers.wanted(True, needs))
            ctx.save_for_backward(*of_attention, *saved)
        return fp8.shaped(out, (batch, length))

    @staticmethod
    def backward(ctx: Context, given: Tensor) -> tuple[Tensor | None, ...]:
        for_residual, _, *needs = ctx.needs_input_grad[7:]
        with backward_of("linear_fp8", ctx.choice[1], (given,)) as grads:
            saved, cast = ctx.saved_tensors, gradient_in_fp8(ctx, given, grads[0])
            gradients, attended = Gradients(ctx.layers, saved[8:], needs, cast, grads), saved[6]
            grad = gradients.of_input(ctx.shape[0], attended.dtype).view(attended.shape)
            transposed, backward = ABSENT, None
            if ctx.wanted_in_fp8.transposed:
                transposed = fp8.empty_transposed_input(grad, *ctx.shape)
                backward = functools.partial(_backward_with_transpose, transposed)
            of_attention = attention_gradients(ctx, grad, saved[:8], backward)
            of_parameters = gradients.of_parameters(transposed)
        return *of_attention, given if for_residual else None, None, *of_parameters


_heads, _attend_and_project = caller_of(_Heads), caller_of(_AttendAndProject)


def heads_in_fp8(
    x: Tensor, readout: Readout, norm_weight: Tensor | None, norm: Norm, rotation: Rotation
) -> tuple[Tensor, ...]:
    """The rotated query and key, the value, and x as the residual. All have the dtype of x."""
    return _heads(x, norm_weight, norm, readout.layers, *rotation, *readout.parameters)


class AttendAndProject:
    """Stands in for `attend_directly`. It returns the projected result, plus any residual."""

    def __init__(self, residual: Tensor | None, readout: Readout) -> None:
        self._residual, self._readout, self.has_projected = residual, readout, False

    def __call__(self, *arguments: Any) -> Tensor:
        layers, parameters = self._readout
        # No input needs a gradient, so attention's backward must not run. The bits are the same.
        if torch.is_grad_enabled() and not records(*arguments[:4]):
            return attend_directly(*arguments)
        self.has_projected = True
        return _attend_and_project(*arguments, self._residual, layers, *parameters)
