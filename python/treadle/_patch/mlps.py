"""Gated MLPs."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from treadle._patch import forms
from treadle._patch.bypass import bypassed, fusable_parameters, need_not_call
from treadle._patch.fp8_mlp import mlp_in_fp8
from treadle._patch.fused_mlp import fused_mlp
from treadle._patch.kernels import Kernels, are_alike, kernels_for
from treadle._patch.lora import runs_in_fp8
from treadle._patch.projections import child, project, takes_over
from treadle._patch.recognition import Known, is_from
from treadle.nn import gated_projection

_ACTIVATION_NAMES = {
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "GELUActivation": "gelu",
}


def known_activations() -> dict[type, tuple[str, Any]]:
    """For each class of activation, our name for it and its stock forward."""
    names: dict[Any, str] = {torch.nn.SiLU: "silu"}
    if (module := sys.modules.get("transformers.activations")) is not None:
        names.update({getattr(module, cls): name for cls, name in _ACTIVATION_NAMES.items()})
    return {
        cls: (name, cls.forward)
        for cls, name in names.items()
        if is_from(cls.forward, cls.__module__)
    }


def activation_of(module: Module, known: Known, activations: dict[type, Any]) -> str | None:
    """Our name for the module's activation, if that need not be called."""
    if "act" not in known.names:
        return "silu"
    act: Any = module._modules.get(known.names["act"])
    name, forward = activations.get(type(act), (None, None))
    return (
        name if name is not None and type(act).forward is forward and need_not_call(act) else None
    )


def gated_parts(mlp: Module, activations: dict[type, Any]) -> tuple[list[Any], str] | None:
    """The gate, up and down layers and the activation of a plain MLP that need not be called."""
    known = bypassed(mlp)
    if known is None or type(known.form) is not forms.Mlp:
        return None
    names, children = known.names, mlp._modules
    if "gate" not in names or "limit" in names or "unless" in names:
        return None
    activation = activation_of(mlp, known, activations)
    linears = [children.get(names["gate"]), children.get(names["up"]), children.get(names["down"])]
    return None if activation is None else (linears, activation)


def clamp_options(module: Module, known: Known, activation: str | None) -> dict[str, Any] | None:
    """The options of `swiglu`, or None if it cannot clamp as the module does."""
    names = known.names
    limit = getattr(module, names["limit"])
    alpha = getattr(module, names["alpha"]) if "alpha" in names else 1.0
    are_numbers = isinstance(limit, (int, float)) and isinstance(alpha, (int, float))
    if activation != "silu" or not are_numbers or not limit > 0:
        return None
    return {"limit": limit, "alpha": alpha, "up_offset": known.form.up_offset}


def _approximation(activation: str) -> str:
    return "tanh" if activation == "gelu_tanh" else "none"


def gate_pair(
    kernels: Kernels, activation: str, gate: Tensor, up: Tensor, options: dict[str, Any]
) -> Tensor | None:
    if activation == "silu":
        return kernels.swiglu(up, gate, **options)
    return kernels.geglu(up, gate, approximate=_approximation(activation))


def gate_halves(
    kernels: Kernels | None, activation: str, gate_up: Tensor, options: dict[str, Any]
) -> Tensor | None:
    if kernels is None:
        return None
    if activation == "silu":
        return kernels.silu_and_mul(gate_up, **options)
    return kernels.gelu_and_mul(gate_up, approximate=_approximation(activation))


def _gate_in_torch(
    module: Module, known: Known, gate: Tensor, up: Tensor, options: dict[str, Any]
) -> Tensor:
    """For projections that have already run, and whose results our operators do not take."""
    if options:
        limit = options["limit"]
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + options["up_offset"]
        return gate * torch.sigmoid(gate * options["alpha"]) * up
    if "act" in known.names:
        return getattr(module, known.names["act"])(gate) * up
    return torch.nn.functional.silu(gate) * up


def first_layer_names(known: Known) -> list[str]:
    """The names of the linear layers that take an MLP's input."""
    return [known.names[slot] for slot in ("gate_up", "gate", "up") if slot in known.names]


def make_mlp_forward(stock: Any, known: Known) -> Callable[..., Tensor]:
    activations, names = known_activations(), known.names
    unless, is_clamped = names.get("unless"), "limit" in names
    first_names = first_layer_names(known)

    def forward(self: Module, *args: Any, **kwargs: Any) -> Tensor:
        kernels = kernels_for(args[0]) if len(args) == 1 and not kwargs else None
        if kernels is None or not known.holds(self) or (unless and getattr(self, unless)):
            return stock.forward(self, *args, **kwargs)
        activation = activation_of(self, known, activations)
        options = clamp_options(self, known, activation) if is_clamped else {}
        if options is None:
            return stock.forward(self, *args)
        down, first = child(self, names["down"]), [child(self, name) for name in first_names]
        if kernels.is_complete and len(first) == 2 and activation is not None and not options:
            linears = (*first, down)
            whole = mlp_in_fp8 if runs_in_fp8(first[0], args[0]) else fused_mlp
            out = whole(args[0], linears, activation)
            if out is not None:
                return out
        projected = project(kernels, args[0], first)

        product = None
        if len(projected) == 1:
            if activation is not None:
                product = gate_halves(kernels_for(projected[0]), activation, projected[0], options)
            if product is None:
                projected = projected[0].chunk(2, dim=-1)
        elif activation is not None and are_alike(*projected):
            gate, up = projected
            # This saves memory, but its forward's product is PyTorch's.
            if kernels.is_complete and torch.is_grad_enabled() and not (options or takes_over(up)):
                parameters = fusable_parameters(down, up)
                if parameters is not None:
                    return gated_projection(gate, up, *parameters, activation=activation)
            product = gate_pair(kernels, activation, gate, up, options)
        if product is None:
            product = _gate_in_torch(self, known, projected[0], projected[1], options)
            kernels = kernels_for(product)
        return project(kernels, product, (down,))[0]

    return forward
