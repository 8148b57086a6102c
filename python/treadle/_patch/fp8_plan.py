"""Chooses the linear layers that `patch(fp8=True)` runs in FP8."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Linear, Module

from treadle._patch import forms
from treadle._patch.bypass import KNOWN_AS
from treadle._patch.classes import IS_TRUNK
from treadle._patch.fp8_linear import Fp8Linear
from treadle._torch.fp8 import TILE, require_fp8

_WIDTH_MULTIPLE = 16
# Words in the names of classes whose results decide a choice, which a rounding would flip.
CHOOSERS = ("Router", "Indexer")


def projections_of(module: Module) -> Iterator[Linear]:
    """The linear layers of an attention or an MLP, also inside PEFT's wrappers, but no adapter."""
    for child in module.children():
        inner: Any = child._modules
        wrapped = [inner.get("base_layer"), inner.get("original_module")]
        for layer in (child, *wrapped, *inner.get("modules_to_save", {}).values()):
            if isinstance(layer, Linear):
                yield layer


def norms_after_products(module: Module, patched_class: Any) -> list[Module]:
    """The module's norms whose input is the result of an attention, an MLP or the last layer."""
    form = getattr(getattr(patched_class, KNOWN_AS, None), "form", None)
    names: tuple[Any, ...] = ()
    if isinstance(form, forms.Layer):
        names = form.after_attention, form.after_mlp
    elif getattr(patched_class, IS_TRUNK, False):
        names = ("norm",)
    return [norm for name in names if (norm := module._modules.get(name)) is not None]


def why_not_fp8(layer: Linear, owner: Module) -> str:
    """Why the layer should not run in FP8, or "" if it should."""
    if not isinstance(layer, Fp8Linear) and type(layer) is not Linear:
        return "it is not a plain torch.nn.Linear"
    if any(word in type(owner).__name__ for word in CHOOSERS):
        return "it is part of a router or an indexer"
    if layer.in_features % _WIDTH_MULTIPLE or layer.out_features % _WIDTH_MULTIPLE:
        return f"FP8 needs widths that are multiples of {_WIDTH_MULTIPLE}"
    if layer.out_features < TILE < layer.in_features:
        return "its result is narrow, as a gate's is, so FP8 would save nothing"
    return ""


def check_devices(model: Module) -> None:
    """A model on the CPU may yet be moved to a GPU, so with one at hand its forward decides."""
    for device in {parameter.device for parameter in model.parameters()}:
        # Unlike is_available, counting leaves a process that may fork without CUDA's state.
        if device.type != "meta" and not (device.type == "cpu" and torch.cuda.device_count()):
            require_fp8(device)
