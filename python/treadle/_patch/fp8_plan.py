"""Chooses the linear layers that `patch(fp8=True)` runs in FP8."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.nn import Linear, Module

from treadle._patch.classes import stock_class
from treadle._torch.fp8 import require_fp8

# Other widths are those of small gates, where FP8 would cost accuracy and save nothing.
_WIDTH_MULTIPLE = 16


def projections_of(module: Module) -> Iterator[Linear]:
    """The linear layers of an attention or an MLP. Of one with an adapter, only the base layer."""
    for child in module.children():
        layer = child._modules.get("base_layer") or child
        if isinstance(layer, Linear):
            yield layer


def why_not_fp8(layer: Linear) -> str:
    """Empty if it should run in FP8."""
    if stock_class(layer.__class__) is not Linear:
        return "it is not a plain torch.nn.Linear"
    if layer.in_features % _WIDTH_MULTIPLE or layer.out_features % _WIDTH_MULTIPLE:
        return f"FP8 needs widths that are multiples of {_WIDTH_MULTIPLE}"
    return ""


def check_devices(model: Module) -> None:
    """A model on the CPU may yet be moved to a GPU, so with one at hand its forward decides."""
    for device in {parameter.device for parameter in model.parameters()}:
        if device.type != "meta" and not (device.type == "cpu" and _has_accelerator()):
            require_fp8(device)


def _has_accelerator() -> bool:
    # Unlike is_available, this leaves a process that may fork without CUDA's state.
    return torch.cuda.device_count() > 0
