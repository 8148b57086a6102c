"""One autograd function for a whole gated MLP in FP8, which may start with a norm.

It also runs with gradients off, and then gives the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from treadle._native import Operator
from treadle._patch.autograd import backward_of, caller_of
from treadle._patch.fp8_inputs import KEPT, Norm, cast_input, input_gradients, transposed_input
from treadle._patch.fp8_norm_gradients import ask_for_gradient, gradient_in_fp8
from treadle._patch.fp8_products import Gradients, Layers, read_layers
from treadle._patch.kernels import promote
from treadle._torch import fp8
from treadle._torch.activations import activate, gelu_flags
from treadle._torch.fp8 import ABSENT
from treadle._torch.functional import Context
from treadle._torch.tensors import as_rows

_GATED, _GATED_GRADIENTS = Operator("gated_fp8_tiles"), Operator("gated_gradients_fp8_tiles")


def _for_adapters(layers: Layers, like: Tensor) -> Any:
    return None if layers.adapters is None else like.new_empty(like.shape)


class _GatedMlp(torch.autograd.Function):
    """`both` holds the layers gate and up, and then the layer down.

    With a norm, x is added to the result. If another norm follows, x is returned beside it.
    """

    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        norm_weight: Tensor | None,
        norm: Norm | None,
        activation: str,
        both: tuple[Layers, Layers],
        *parameters: Any,
    ) -> Any:
        first, down = both
        middle, dtype = first.parameter_count, first.dtype
        needs: Any = (None, None)
        if ctx is not None:
            needs = ctx.needs_input_grad[5 : 5 + middle], ctx.needs_input_grad[5 + middle :]
        plain, rows, kept = cast_input(ctx, x, norm_weight, norm, first, needs[0])
        (gate, up), of_first = first.project(plain, rows, parameters[:middle], needs[0], dtype)
        plain, part = fp8.empty_with_room(up, up.shape, down.room)
        hidden = _for_adapters(down, up)
        _GATED(gate, up, *part, *ABSENT, **gelu_flags(activation), hidden=hidden)
        addend = None
        if norm is not None and not norm.is_sandwich:
            addend, dtype = as_rows(x), promote(x.dtype, dtype)
        rows = up if hidden is None else hidden
        (out,), of_down = down.project(plain, rows, parameters[middle:], needs[1], dtype, addend)
        if ctx is not None:
            ctx.activation, ctx.down, ctx.needs = activation, down, needs
            ctx.first_count = len(of_first)
            ask_for_gradient(ctx, down.wanted(any(ctx.needs_input_grad[: 5 + middle]), needs[1]))
            # The backward computes hidden again.
            of_down = [None if each is hidden else each for each in of_down]
            ctx.save_for_backward(*kept, gate, up, *of_first, *of_down)
        out = fp8.shaped(out, x.shape[:-1])
        return (out, x) if norm is not None and norm.is_sandwich else out

    @staticmethod
    def backward(ctx: Context, *given: Tensor) -> tuple[Tensor | None, ...]:
        first, down, needs = ctx.layers, ctx.down, ctx.needs
        for_gate_up, for_down, _ = ctx.wanted_in_fp8
        with backward_of("linear_fp8", ctx.choice[1], given) as of_results:
            kept, grad_out = ctx.saved_tensors, of_results[0]
            gate, up, *saved = kept[KEPT:]
            cast = gradient_in_fp8(ctx, given[0], grad_out)
            gradients = Gradients(down, saved[ctx.first_count :], needs[1], cast, [grad_out])
            transposed = fp8.empty_transposed_input(up, *up.shape) if for_down else ABSENT
            hidden, flags = _for_adapters(down, up), gelu_flags(ctx.activation)
            if not for_gate_up:
                if for_down:
                    _GATED(gate, up, *ABSENT, *transposed, **flags, hidden=hidden)
                elif hidden is not None:
                    activate(ctx.activation, gate, up, hidden)
                unwanted = [None] * (5 + first.parameter_count)
                return *unwanted, *gradients.of_parameters(transposed, hidden)

            # The operator must write some FP8, even if only adapters or biases are trained.
            for_input = any(ctx.needs_input_grad[:2]) or not first.trains_weights(needs[0])
            wanted, (count, width) = first.wanted(for_input, needs[0]), up.shape
            cast, outputs = fp8.empty_for_gradient(up, (count, 2 * fp8.padded(width)), wanted)
            keeps_floats = first.needs_float_gradients(needs[0])
            grads = [up.new_empty(up.shape) if keeps_floats else None for _ in range(2)]
            _GATED_GRADIENTS(
                gradients.of_input(count, up.dtype),
                gate,
                up,
                *outputs,
                **flags,
                hidden_transposed=transposed.values,
                hidden_transposed_scale=transposed.scales,
                grad_gate=grads[0],
                grad_up=grads[1],
                hidden=hidden,
            )
            of_down = gradients.of_parameters(transposed, hidden)
            del transposed, hidden
            gradients = Gradients(first, saved[: ctx.first_count], needs[0], cast, grads)
            of_first = gradients.of_parameters(transposed_input(ctx, kept, wanted))
            of_input = input_gradients(ctx, gradients, kept, of_results[-1])
        return *of_input, None, None, None, *of_first, *of_down


_gated_mlp = caller_of(_GatedMlp)


def mlp_in_fp8(
    x: Tensor,
    linears: Sequence[Module],
    activation: str,
    norm_weight: Tensor | None = None,
    norm: Norm | None = None,
) -> Any:
    """What `_GatedMlp` gives for `down(act(gate(x)) * up(x))`, or None if it cannot stand in."""
    first = read_layers(linears[:2], x)
    if first is None:
        return None
    of_gate, of_up = first.weights
    last = read_layers(linears[2:], x, of_up.shape[0])
    if last is None or of_gate.shape != of_up.shape:
        return None
    if norm is not None and last.weights[0].shape[0] != x.shape[-1]:
        return None
    options = (norm, activation, (first.layers, last.layers))
    return _gated_mlp(x, norm_weight, *options, *first.parameters, *last.parameters)
