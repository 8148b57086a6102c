"""One autograd function for a whole gated MLP, by the fused products, with any LoRA adapters.

It also runs with gradients off, and then gives the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from treadle import _policy
from treadle._native import empty_like
from treadle._patch.autograd import backward_of, caller_of, saved_tensors
from treadle._patch.kernels import autocast_dtype
from treadle._patch.lora import read_all
from treadle._patch.projection_fields import (
    FIELD_COUNT,
    autocast_fields,
    field_gradients,
    from_fields,
    to_fields,
)
from treadle._patch.shared_input import Factors, Projection, SharedInput
from treadle._torch.activations import activate, activation_gradients
from treadle._torch.functional import Context
from treadle._torch.fused_products import fuses, gate_up_gradients, gated_linear
from treadle._torch.tensors import autocast


def _gated(
    shared: SharedInput,
    factors: Factors,
    gate_and_up: Sequence[Projection],
    activation: str,
    keeps_halves: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns `act(gate) * up`, and gate and up if they are to be kept."""
    lora = {}
    if factors.reduced is not None:
        of_gate, of_up = (shared.padded_lora_b(factors, place) for place in range(2))
        lora = {"lora_x": factors.reduced, "lora_gate_weight": of_gate, "lora_up_weight": of_up}
    gate_weight, up_weight = factors.weights
    return gated_linear(factors.x, gate_weight, up_weight, activation, keeps_halves, **lora)


class _GatedMlp(torch.autograd.Function):
    """`fields` are those of the gate, up and down projections. The first two have no bias."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, activation: str, *fields: Any) -> Tensor:
        *gate_and_up, down = from_fields(fields)
        takes_over = _policy.is_batch_invariant()
        first = SharedInput(gate_and_up, fuses=True, takes_over=takes_over)
        second = SharedInput([down], fuses=True, takes_over=takes_over)
        of_x = first.factors(x, gate_and_up)
        keeps = ctx is not None and any(ctx.needs_input_grad)
        hidden, gate, up = _gated(first, of_x, gate_and_up, activation, keeps)
        of_hidden = second.factors(hidden, [down])
        if keeps:
            ctx.shared, ctx.activation = (first, second), activation
            ctx.policy = _policy.thread.policy
            needs = from_fields(ctx.needs_input_grad[2:])
            kept = first.kept(of_x, needs[:2]).flat()
            ctx.first_count = len(kept)
            # The backward computes hidden again.
            rest = second.kept(of_hidden, needs[2:])._replace(x=None)
            ctx.save_for_backward(gate, up, *kept, *rest.flat())
        return second.outputs(of_hidden, [down], x.shape[:-1])[0]

    @staticmethod
    def backward(ctx: Context, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        for_x, _, *flags = ctx.needs_input_grad
        needs, for_gate_up = from_fields(flags), for_x or any(flags[: 2 * FIELD_COUNT])
        (first, second), count = ctx.shared, ctx.first_count
        gate, up, *saved = saved_tensors(ctx, ctx.policy)
        with backward_of("linear_sum", ctx.policy, (grad_out,)) as grads, _policy.for_gradients():
            of_x, of_hidden = Factors.from_flat(saved[:count]), Factors.from_flat(saved[count:])
            grad_reduced = second.reduced_gradient(of_hidden, grads)
            recomputes = second.needs_input(needs[2:])
            gate_up_grads: Sequence[Tensor] = ()
            if not for_gate_up:
                hidden = empty_like(up)
                activate(ctx.activation, gate, up, hidden)
            elif second.drops:
                # With dropout the adapter's term is masked, so it cannot join the product.
                hidden = second.input_gradient(of_hidden, grads, grad_reduced, up.shape[:1])
                gate_up_grads = activation_gradients(ctx.activation, hidden, gate, up, recomputes)
            else:
                lora = {"lora_grad": grad_reduced, "lora_weight": of_hidden.lora_a}
                *gate_up_grads, hidden = gate_up_gradients(
                    grads[0], of_hidden.weights[0], gate, up, ctx.activation, recomputes, **lora
                )
            of_hidden = of_hidden._replace(x=hidden)
            of_down = to_fields(
                second.parameter_gradients(of_hidden, grads, grad_reduced, needs[2:])
            )
            del hidden, of_hidden
            if not for_gate_up:
                return None, None, *[None] * (2 * FIELD_COUNT), *of_down
            leading = grad_out.shape[:-1] if for_x else None
            grad_x, of_gate_up = field_gradients(first, of_x, gate_up_grads, needs[:2], leading)
        return grad_x, None, *of_gate_up, *of_down


_gated_mlp = caller_of(_GatedMlp)


def fused_mlp(x: Tensor, linears: Sequence[Module], activation: str) -> Tensor | None:
    """`down(act(gate(x)) * up(x))` by the fused products, where they pay and can stand in."""
    if torch.compiler.is_compiling() or not fuses(x, autocast_dtype(x)):
        return None
    projections = read_all(linears, x, is_fusing=True)
    if projections is None:
        return None
    gate, up, _ = projections
    if gate.bias is not None or up.bias is not None or gate.weight.shape != up.weight.shape:
        return None
    return _gated_mlp(*autocast(x), activation, *autocast_fields(projections))
