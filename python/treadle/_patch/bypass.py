"""Decides whether a module need be called, alike in a forward and in its recomputation.

Fused and separate operators save different tensors, and activation checkpointing fails if a
recomputation saves others than its forward did. A hook may come or go in between.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import Linear, Module

from treadle._native import AUTOGRAD, route
from treadle._patch.fp8_linear import Fp8Linear, is_decoding_step
from treadle._patch.kernels import autocast_dtype
from treadle._patch.recognition import Known
from treadle._patch.recomputation import as_in_forward
from treadle._torch.plain import can_bypass, is_plain_tensor

# Attributes of a patched class: its Known, and the forward that we gave it.
KNOWN_AS = "_treadle_known_as"
OUR_FORWARD = "_treadle_forward"
# The attribute of a patched class that holds the known rotations which its forward calls.
ROTATIONS = "_treadle_rotations"


def need_not_call(module: Module) -> bool:
    return as_in_forward(module, can_bypass(module))


def is_untraced(module: Module, x: Tensor) -> bool:
    """Whether no dispatch mode or tensor subclass must see the operators that the module runs."""
    return as_in_forward((module, "route"), route(x) <= AUTOGRAD)


def bypassed(module: Any) -> Known | None:
    """What a patched module computes, if it need not be called."""
    cls = type(module)
    known = getattr(cls, KNOWN_AS, None)
    if known is None or cls.forward is not getattr(cls, OUR_FORWARD):
        return None
    return known if as_in_forward(module, can_bypass(module) and known.holds(module)) else None


def linear_parameters(linear: Any, cls: Any = Linear) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias of a linear layer of this class that need not be called."""
    if type(linear) is not cls or not need_not_call(linear):
        return None
    parameters = linear._parameters
    if "weight" not in parameters or "bias" not in parameters:
        return None
    weight, bias = parameters["weight"], parameters["bias"]
    if not is_plain_tensor(weight) or not (bias is None or is_plain_tensor(bias)):
        return None
    return weight, bias


def fusable_parameters(linear: Any, x: Tensor) -> tuple[Tensor, Tensor | None] | None:
    """As `linear_parameters`, if the layer can be applied to x and would not run in FP8."""
    skips_fp8 = type(linear) is Fp8Linear and is_decoding_step(x)
    parameters = linear_parameters(linear, Fp8Linear if skips_fp8 else Linear)
    if parameters is None or parameters[0].dtype == x.dtype or autocast_dtype(x) is not None:
        return parameters
    return None
