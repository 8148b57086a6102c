"""Quantises a weight, or the linear layers and experts of a model."""

from __future__ import annotations

import collections
import sys
import warnings
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from torch import Tensor
from torch.nn import Module

from treadle._native import UnsupportedError
from treadle._patch.fp8_plan import CHOOSERS
from treadle._patch.recognition import UnknownFormError
from treadle._quantized.conversion import give_stacks, give_weight, is_plain_linear, kept_in_f32
from treadle._quantized.rounding import check_options, check_weight, round_weight, suits
from treadle._quantized.routed import options_of, routed_experts, weights_of_experts

_NEEDS_WHOLE_WORDS = "int4 needs a multiple of 8 inputs"


def quantize(target: Any, format: str, group: int) -> Any:
    check_options(format, group)
    if isinstance(target, Module):
        return _quantize_model(target, format, group)
    if not isinstance(target, Tensor):
        raise TypeError(
            f"quantize: the first argument is a {type(target).__name__}; expected a torch tensor "
            "or a torch.nn.Module"
        )
    check_weight("weight", target, format)
    return round_weight(target, format, group)


def _pretrained_models(module: Module) -> Iterator[Any]:
    """The outermost models of transformers, which PEFT or the user may have wrapped."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is not None and isinstance(module, modeling.PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _pretrained_models(child)


def _kept_exact(pretrained: Any) -> Iterator[Module]:
    """Its heads, and what transformers keeps in f32."""
    head, body = pretrained.get_output_embeddings(), set(pretrained.base_model.modules())
    if isinstance(head, Module):
        yield from head.modules()
    in_f32 = kept_in_f32(pretrained)
    for name, module in pretrained.named_modules():
        if module not in body or any(f".{each}." in f".{name}." for each in in_f32):
            yield module


def _candidates(module: Module, path: str) -> Iterator[tuple[str, Module]]:
    """The plain linear layers, but for adapters, routers and routed experts."""
    if is_plain_linear(module):
        yield path, module
    children = module._modules
    for name, child in module.named_children():
        is_adapter = (
            "base_layer" in children and name != "base_layer"
        ) or name == "modules_to_save"
        # A linear layer beside the experts is their router.
        is_routed = "experts" in children and (name == "experts" or hasattr(child, "in_features"))
        chooses = any(word in type(child).__name__ for word in CHOOSERS)
        if not (is_adapter or is_routed or chooses):
            yield from _candidates(child, f"{path}.{name}" if path else name)


def _shared_parameters(model: Module) -> set[int]:
    """Rounding one use of a tied weight would only add a copy."""
    uses = collections.Counter(id(p) for each in model.modules() for p in each.parameters(False))
    return {parameter for parameter, count in uses.items() if count > 1}


def _layers_of(model: Module, kept: set[Module], shared: set[int]) -> dict[str, Module]:
    # A layer may have several names.
    names = {layer: name for name, layer in _candidates(model, "") if layer not in kept}
    return {name: layer for layer, name in names.items() if id(layer.weight) not in shared}


def _options_if_suited(experts: Module, format: str, shared: set[int]) -> dict[str, Any]:
    options = options_of(experts)
    if not shared.isdisjoint(map(id, experts.parameters())):
        raise UnknownFormError("its weights are tied")
    if not all(suits(weight, format) for weight in weights_of_experts(experts).values()):
        raise UnknownFormError(_NEEDS_WHOLE_WORDS)
    return options


def _experts_of(
    model: Module, format: str, kept: set[Module], shared: set[int]
) -> tuple[dict[str, tuple[Module, dict[str, Any]]], dict[str, list[str]]]:
    """The blocks to convert, with their options, and for each reason the names of the others."""
    blocks, left = {}, collections.defaultdict(list)
    names = {experts: name for name, experts in routed_experts(model) if experts not in kept}
    for experts, name in names.items():
        try:
            blocks[name] = experts, _options_if_suited(experts, format, shared)
        except UnknownFormError as error:
            left[str(error)].append(name or type(model).__name__)
    return blocks, left


def _quantize_model(model: Module, format: str, group: int) -> Module:
    kind, pretrained = type(model).__name__, [*_pretrained_models(model)]
    if any(getattr(each, "is_quantized", False) for each in pretrained):
        raise ValueError(f"quantize: this {kind} is quantised already")
    kept = {module for each in pretrained for module in _kept_exact(each)}
    shared = _shared_parameters(model)
    found = _layers_of(model, kept, shared)
    layers = {name: layer for name, layer in found.items() if suits(layer.weight, format)}
    blocks, left = _experts_of(model, format, kept, shared)
    if not layers and not blocks:
        reasons = "".join(f"; {names[0]} must stay: {reason}" for reason, names in left.items())
        raise UnsupportedError(
            f"quantize: {kind} has no plain torch.nn.Linear to make {format}{reasons}"
        )
    for name, layer in layers.items():
        check_weight(f"{name}.weight".lstrip("."), layer.weight, format)
    for name, (experts, _) in blocks.items():
        for stack, weight in weights_of_experts(experts).items():
            check_weight(f"{name}.{stack}_proj".lstrip("."), weight, format)

    for layer in layers.values():
        give_weight(layer, round_weight(layer.weight, format, group), layer.weight.dtype)
    for experts, options in blocks.values():
        weights = weights_of_experts(experts)
        stacks = {name: round_weight(weight, format, group) for name, weight in weights.items()}
        give_stacks(experts, stacks, options)
    converted = {*layers.values(), *(experts for experts, _ in blocks.values())}
    for each in pretrained:
        if not converted.isdisjoint(each.modules()):
            import_module("treadle._quantized.quantizer").adopt(each)

    if not pretrained and any(
        type(each).__module__.startswith("transformers.") for each in model.modules()
    ):
        message = f"treadle.quantize got a {kind}: the model around it cannot use save_pretrained"
        warnings.warn(message, stacklevel=4)
    if narrow := [name for name in found if name not in layers]:
        left.setdefault(_NEEDS_WHOLE_WORDS, []).extend(narrow)
    for reason, names in left.items():
        # The caller is three frames up, behind the lazy wrapper in the package's root.
        warnings.warn(f"treadle.quantize left {', '.join(names)}: {reason}", stacklevel=4)
    return model
