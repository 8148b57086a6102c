"""Turns a linear layer into a quantised one and back. The module stays the same object."""

import torch
from torch.nn import Linear, Module

from treadle._patch.classes import set_class, stock_class
from treadle._quantized.layer import QuantizedLinear
from treadle._quantized.weight import QuantizedWeight


def is_plain_linear(module: Module) -> bool:
    """A subclass may compute anything, and a weight that is no parameter may be made anew."""
    return stock_class(module.__class__) is Linear and "weight" in module._parameters


def give_weight(layer: Module, weight: QuantizedWeight, compute_dtype: torch.dtype) -> None:
    set_class(layer, QuantizedLinear)
    layer.hold(weight, compute_dtype)


def dequantize_layers(model: Module, dtype: torch.dtype | None) -> None:
    """The weights become like the model's first other one, which PEFT may have cast or frozen."""
    plain = (each for each in model.modules() if not isinstance(each, QuantizedLinear))
    like = next((weight for each in plain for weight in each.parameters(recurse=False)), None)
    for layer in model.modules():
        if isinstance(layer, QuantizedLinear):
            own = layer.compute_dtype if like is None else like.dtype
            layer.release(dtype or own, like is None or like.requires_grad)
            set_class(layer, Linear)
