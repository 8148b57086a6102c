"""Finds a model's routed experts, and reads their weights as `treadle.experts` takes them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module

from treadle._patch.classes import stock_class
from treadle._patch.experts import fixed_options_of
from treadle._patch.forms import Role
from treadle._patch.recognition import UnknownFormError, role_by_name
from treadle._quantized.experts_layer import STACKS, QuantizedExperts


def routed_experts(module: Module, path: str = "") -> Iterator[tuple[str, Module]]:
    """Each block of experts with its name, but not those that are quantised already."""
    has_stacks = any(each.ndim == 3 for each in module.parameters(recurse=False))
    is_named_so = path.rpartition(".")[2] == "experts"
    if isinstance(module, QuantizedExperts):
        return
    if is_named_so or (has_stacks and role_by_name(type(module)) is Role.EXPERTS):
        yield path, module
        return
    for name, child in module.named_children():
        yield from routed_experts(child, f"{path}.{name}" if path else name)


def options_of(experts: Module) -> dict[str, Any]:
    """The options of `treadle.experts`. Raises UnknownFormError if it cannot stand in."""
    if "base_layer" in experts._modules:
        raise UnknownFormError("it has an adapter")
    return fixed_options_of(experts, stock_class(experts.__class__))


def weights_of_experts(experts: Module) -> dict[str, Tensor]:
    """Each is [E, outputs, inputs]."""
    weights = {name: getattr(experts, f"{name}_proj").detach() for name in STACKS}
    return {name: each.mT if experts.is_transposed else each for name, each in weights.items()}
