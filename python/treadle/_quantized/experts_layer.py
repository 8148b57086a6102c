"""The class that experts have once they are quantised. Pickles name it, so it can never move."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from treadle._ops.experts import experts
from treadle._quantized.layer import keeping_bits, register_frozen
from treadle._quantized.weight import QuantizedWeight, as_integers, from_integers

# transformers' name for each is this and "_proj".
STACKS = ("gate_up", "down")
_PARTS = ("codes", "scale", "zero_point")


class QuantizedExperts(Module):
    """Keeps the attributes and biases of transformers' module, and has stacks for its weights."""

    # The class that it had, and the options of `experts` that compute the same.
    stock_class: type[Module]
    options: dict[str, Any]
    # The dtype that its weights would have, which follows `to`.
    compute_dtype: torch.dtype
    groups: dict[str, int]

    def hold(
        self,
        stacks: dict[str, QuantizedWeight],
        compute_dtype: torch.dtype,
        stock_class: type[Module],
        options: dict[str, Any],
    ) -> None:
        """Takes the place of `__init__`, in a module that has just been given this class."""
        self.compute_dtype, self.stock_class, self.options = compute_dtype, stock_class, options
        self.groups = {name: stack.group for name, stack in stacks.items()}
        for name, stack in stacks.items():
            delattr(self, f"{name}_proj")
            tensors = as_integers(stack.codes), stack.scale, stack.zero_point
            for part, tensor in zip(_PARTS, tensors, strict=True):
                register_frozen(self, f"{name}_{part}", tensor)

    def release(self, dtype: torch.dtype, requires_grad: bool) -> None:
        """Undoes `hold`, before the module gets its own class again."""
        for name in STACKS:
            weight = self.stack(name).dequantize(dtype)
            weight = weight.mT.contiguous() if self.is_transposed else weight
            self._parameters[f"{name}_proj"] = Parameter(weight, requires_grad)
            for part in _PARTS:
                del self._parameters[f"{name}_{part}"]
        del self.compute_dtype, self.stock_class, self.options, self.groups

    def stack(self, name: str) -> QuantizedWeight:
        """The weight "gate_up" or "down", as `treadle.experts` takes it."""
        codes, scale, zero_point = (self._parameters[f"{name}_{part}"] for part in _PARTS)
        return QuantizedWeight(from_integers(codes), scale, zero_point, self.groups[name])

    @property
    def biases(self) -> dict[str, Any]:
        names = STACKS if self.has_bias else ()
        return {f"{name}_bias": getattr(self, f"{name}_proj_bias") for name in names}

    @property
    def format(self) -> str:
        return " and ".join(dict.fromkeys(self.stack(name).format for name in STACKS))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, gate_up, down = hidden_states.contiguous(), self.stack("gate_up"), self.stack("down")
        return experts(x, top_k_weights, top_k_index, gate_up, down, **self.biases, **self.options)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> QuantizedExperts:
        scales = [self.stack(name).scale for name in STACKS]
        self.compute_dtype = fn(scales[0].new_empty(0, dtype=self.compute_dtype)).dtype
        return super()._apply(keeping_bits(fn, *scales), recurse)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={self.stack(name)}" for name in STACKS)
