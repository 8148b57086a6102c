"""The activations of a gated MLP by name, and the operators that compute them."""

import torch
from torch import Tensor

from treadle._native import Operator

# The operator and its flags.
ACTIVATIONS: dict[str, tuple[str, dict[str, bool]]] = {
    "silu": ("swiglu", {}),
    "gelu_tanh": ("geglu", {"exact": False}),
    "gelu": ("geglu", {"exact": True}),
}
GATED_OPERATORS = {
    name: Operator(name) for op in ("swiglu", "geglu") for name in (op, f"{op}_backward")
}


def gelu_flags(activation: str) -> dict[str, bool]:
    """The flags that choose this activation, in an operator that computes any of them."""
    name, flags = ACTIVATIONS[activation]
    return {"gelu": name == "geglu", **flags}


def activate(
    activation: str, gate: Tensor, up: Tensor, out: Tensor, provider: str | None = None
) -> None:
    name, flags = ACTIVATIONS[activation]
    GATED_OPERATORS[name](x=up, gate=gate, out=out, provider=provider, **flags)


def activation_gradients(
    activation: str,
    buffer: Tensor,
    gate: Tensor,
    up: Tensor,
    recomputes: bool,
    provider: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Those of gate and up. `buffer` holds the product's gradient, then the product if asked."""
    name, flags = ACTIVATIONS[activation]
    grad_gate, grad_up = torch.empty_like(gate), torch.empty_like(up)
    GATED_OPERATORS[f"{name}_backward"](
        grad_out=buffer,
        x=up,
        gate=gate,
        grad_x=grad_up,
        grad_gate=grad_gate,
        out=buffer if recomputes else None,
        provider=provider,
        **flags,
    )
    return grad_gate, grad_up
