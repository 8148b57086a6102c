"""A gated activation and the product after it, which keeps only the activation's inputs.

It is no operator of the C library: the products are torch's own, unless one can be fused.
"""

from typing import Any

import torch
from torch import Tensor

from treadle._arrays import refuse_batched
from treadle._torch.activations import ACTIVATIONS, activate, activation_gradients
from treadle._torch.functional import Context, functional_of, provider_for_backward
from treadle._torch.fused_products import fuses, gate_up_gradients
from treadle._torch.tensors import as_rows


def _empty_result(up: Tensor, weight: Tensor, **_: Any) -> tuple[Tensor]:
    # Not a view of a flattened result, which autograd would not let the caller overwrite.
    return (up.new_empty((*up.shape[:-1], weight.shape[0]), dtype=weight.dtype),)


def _project(
    gate: Tensor,
    up: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    provider: str | None = None,
) -> tuple[Tensor]:
    product = up.new_empty(up.shape, dtype=weight.dtype)
    activate(activation, gate, up, product, provider)
    (out,) = _empty_result(up, weight)
    if bias is None:
        torch.mm(as_rows(product), weight.t(), out=as_rows(out))
    else:
        torch.addmm(bias, as_rows(product), weight.t(), out=as_rows(out))
    return (out,)


def _empty_gradients(
    gate: Tensor, up: Tensor, weight: Tensor, for_weight: bool, **_: Any
) -> tuple[Tensor, Tensor, Tensor | None]:
    grad_weight = weight.new_empty(weight.shape) if for_weight else None
    return torch.empty_like(gate), torch.empty_like(up), grad_weight


def _differentiate(
    grad_out: Tensor,
    gate: Tensor,
    up: Tensor,
    weight: Tensor,
    activation: str,
    for_weight: bool,
    provider: str | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    name = f"{ACTIVATIONS[activation][0]}_backward"
    if provider is not None:
        provider = provider_for_backward(name, gate.device, provider)
    refuse_batched(name, "grad_out", grad_out)
    if provider is None and fuses(up) and grad_out.dtype == weight.dtype == gate.dtype == up.dtype:
        # Autograd chooses this layout, and the gradient of a sum is a number expanded.
        grad_out = grad_out.contiguous()
        grad_gate, grad_up, hidden = gate_up_gradients(
            grad_out, weight, gate, up, activation, for_weight
        )
    else:
        hidden = up.new_empty(up.shape, dtype=weight.dtype)
        torch.mm(as_rows(grad_out), weight, out=as_rows(hidden))
        grad_gate, grad_up = activation_gradients(
            activation, hidden, gate, up, for_weight, provider
        )
    if not for_weight:
        return grad_gate, grad_up, None
    grad_weight = weight.new_empty(weight.shape)
    return grad_gate, grad_up, torch.mm(as_rows(grad_out).t(), as_rows(hidden), out=grad_weight)


gated_projection = functional_of(
    "gated_projection",
    "Tensor gate, Tensor up, Tensor weight, Tensor? bias, str activation",
    ["Tensor"],
    _project,
    _empty_result,
)
gated_projection_backward = functional_of(
    "gated_projection_backward",
    "Tensor grad_out, Tensor gate, Tensor up, Tensor weight, str activation, bool for_weight",
    ["Tensor", "Tensor", "Tensor?"],
    _differentiate,
    _empty_gradients,
)


def _save(ctx: Context, arguments: tuple[Any, ...], _: object) -> None:
    gate, up, weight, _, ctx.activation, *ctx.choice = arguments
    ctx.save_for_backward(gate, up, weight)


def _backward(ctx: Context, grad_out: Tensor) -> Any:
    grads = gated_projection_backward.after(
        ctx, grad_out, *ctx.saved_tensors, ctx.activation, ctx.needs_input_grad[2]
    )
    return (*grads, as_rows(grad_out).sum(0) if ctx.needs_input_grad[3] else None)


gated_projection.differentiate(_save, _backward)
