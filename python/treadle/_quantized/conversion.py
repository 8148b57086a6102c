"""Turns a linear layer or experts into quantised ones and back. A module stays the same object."""

from contextlib import suppress
from typing import Any

import torch
from torch.nn import Linear, Module

from treadle._patch.bypass import KNOWN_AS
from treadle._patch.classes import patched_class, set_class, stock_class
from treadle._patch.recognition import UnknownFormError
from treadle._quantized.experts_layer import QuantizedExperts
from treadle._quantized.layer import QuantizedLinear
from treadle._quantized.weight import QuantizedWeight

_QUANTIZED = (QuantizedLinear, QuantizedExperts)


def is_plain_linear(module: Module) -> bool:
    """A subclass may compute anything, and a weight that is no parameter may be made anew."""
    return stock_class(module.__class__) is Linear and "weight" in module._parameters


def kept_in_f32(pretrained: Any) -> list[str]:
    """Parts of the names of what transformers keeps in f32."""
    return [
        *(pretrained._keep_in_fp32_modules or ()),
        *(pretrained._keep_in_fp32_modules_strict or ()),
    ]


def give_weight(layer: Module, weight: QuantizedWeight, compute_dtype: torch.dtype) -> None:
    set_class(layer, QuantizedLinear)
    layer.hold(weight, compute_dtype)


def give_stacks(experts: Any, stacks: dict[str, QuantizedWeight], options: dict[str, Any]) -> None:
    stock, compute_dtype = stock_class(experts.__class__), experts.down_proj.dtype
    set_class(experts, QuantizedExperts)
    experts.hold(stacks, compute_dtype, stock, options)


def _plain_class(layer: Module, is_model_patched: bool) -> Any:
    if isinstance(layer, QuantizedLinear):
        return Linear
    with suppress(UnknownFormError):
        if is_model_patched:
            return patched_class(layer.stock_class)
    return layer.stock_class


def dequantize_layers(model: Module, dtype: torch.dtype | None) -> None:
    """The weights become like the model's first other one, which PEFT may have cast or frozen."""
    plain = [each for each in model.modules() if not isinstance(each, _QUANTIZED)]
    like = next((weight for each in plain for weight in each.parameters(recurse=False)), None)
    is_patched = any(hasattr(type(each), KNOWN_AS) for each in plain)
    for layer in model.modules():
        if isinstance(layer, _QUANTIZED):
            own = layer.compute_dtype if like is None else like.dtype
            cls = _plain_class(layer, is_patched)
            layer.release(dtype or own, like is None or like.requires_grad)
            set_class(layer, cls)
