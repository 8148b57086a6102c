"""The class that a linear layer has once it is quantised. Pickles name it, so it can never move."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter

from treadle._ops.quantized_weight import linear_quantized
from treadle._quantized.stand_in import READ_ONLY, WeightStandIn
from treadle._quantized.weight import QuantizedWeight, as_integers, from_integers, in_order

_INTEGERS = {2: torch.int16, 4: torch.int32}


def keeping_bits(convert: Callable[[Tensor], Tensor], *scales: Any) -> Callable[[Tensor], Tensor]:
    """`to(dtype)` casts every float, but the scales must keep their bits."""

    def apply(tensor: Tensor) -> Tensor:
        if not any(tensor is scale for scale in scales):
            return convert(tensor)
        return convert(tensor.view(_INTEGERS[tensor.itemsize])).view(tensor.dtype)

    return apply


def register_frozen(module: Module, name: str, tensor: Tensor | None) -> None:
    # Not a buffer, which DDP would broadcast at every step.
    parameter = None if tensor is None else Parameter(tensor, requires_grad=False)
    module.register_parameter(name, parameter)


class QuantizedLinear(Linear):
    """It is a `Linear` to PEFT, but not to the fused products, which want that very class."""

    # The dtype that its weight would have, which follows `to`.
    compute_dtype: torch.dtype
    group: int

    def hold(self, weight: QuantizedWeight, compute_dtype: torch.dtype) -> None:
        """Takes the place of `__init__`, in a layer that has just been given this class."""
        self._parameters.pop("weight", None)
        self.compute_dtype, self.group = compute_dtype, weight.group
        for name, tensor in (
            ("weight_codes", as_integers(weight.codes)),
            ("weight_scale", weight.scale),
            ("weight_zero_point", weight.zero_point),
            ("weight_order", weight.order),
        ):
            register_frozen(self, name, tensor)

    def release(self, dtype: torch.dtype, requires_grad: bool) -> None:
        """Undoes `hold`, before the layer gets the class `Linear`."""
        self._parameters["weight"] = Parameter(
            self.quantized_weight.dequantize(dtype), requires_grad
        )
        del self.weight_codes, self.weight_scale, self.weight_zero_point, self.weight_order
        del self.compute_dtype, self.group

    @property
    def quantized_weight(self) -> QuantizedWeight:
        tensors = from_integers(self.weight_codes), self.weight_scale, self.weight_zero_point
        return QuantizedWeight(*tensors, self.group, self.weight_order)

    def dequantized(self) -> Tensor:
        return self.quantized_weight.dequantize(self.compute_dtype)

    @property
    def weight(self) -> Tensor:
        # A compiler drops the work itself if only the dtype is read.
        return self.dequantized() if torch.compiler.is_compiling() else WeightStandIn(self)

    @weight.setter
    def weight(self, value: Tensor) -> None:
        # PEFT gives a layer its own weight as it removes an adapter.
        if not isinstance(value, WeightStandIn) or value.layer is not self:
            raise RuntimeError(READ_ONLY)

    def forward(self, input: Tensor) -> Tensor:
        # Module.__getattr__ costs as much as a small kernel.
        own = self._parameters
        order = own["weight_order"]
        return linear_quantized(
            input if order is None else in_order(input, order),
            from_integers(own["weight_codes"]),
            own["weight_scale"],
            own["weight_zero_point"],
            own["bias"] if "bias" in own else self.bias,  # noqa: SIM401, which would read it
            group=self.group,
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> QuantizedLinear:
        scale = self.weight_scale
        self.compute_dtype = fn(scale.new_empty(0, dtype=self.compute_dtype)).dtype
        return super()._apply(keeping_bits(fn, scale), recurse)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.quantized_weight.format}, group={self.group}"


def weights_of(module: Module) -> Iterator[Tensor]:
    """Its parameters, but for a quantised layer an empty tensor of its `compute_dtype`."""
    for each in module.modules():
        if isinstance(each, QuantizedLinear):
            yield each.weight_codes.new_empty(0, dtype=each.compute_dtype)
        else:
            yield from each.parameters(recurse=False)
