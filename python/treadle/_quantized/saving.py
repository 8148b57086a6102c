"""Describes and writes quantised layers as compressed-tensors."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module

from treadle._ops.quantized_weight import BLOCK
from treadle._quantized.expert_names import projection_names
from treadle._quantized.experts_layer import QuantizedExperts
from treadle._quantized.layer import QuantizedLinear
from treadle._quantized.packing import columns_of, pack_signed
from treadle._quantized.stacks import halves, halves_of
from treadle._quantized.weight import QuantizedWeight

_SMALLEST_TUNED_GROUP = 32


def _saved_group(weight: QuantizedWeight) -> int:
    """compressed-tensors reads no short last group, so groups are split where that is cheap."""
    if weight.has_blocks:
        return weight.group or weight.shape[1]
    if weight.scale.shape[1] == 1:
        return 0
    divisor = math.gcd(weight.group, weight.shape[1])
    return divisor if divisor >= _SMALLEST_TUNED_GROUP else weight.group


def _bits(weight: QuantizedWeight) -> int:
    return 4 if weight.format == "int4" else 8


def _scheme(weight: QuantizedWeight) -> dict[str, Any]:
    is_float, group = weight.format == "fp8", _saved_group(weight)
    weights: dict[str, Any] = {
        "num_bits": _bits(weight),
        "type": "float" if is_float else "int",
        "symmetric": weight.zero_point is None,
        "dynamic": False,
    }
    if weight.has_blocks:
        weights |= {"strategy": "block", "block_structure": [BLOCK, group]}
    else:
        weights |= {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    if weight.order is not None:
        weights["actorder"] = "group"
    return {"format": "float-quantized" if is_float else "pack-quantized", "weights": weights}


def _names_in(model: Module) -> Sequence[str]:
    """The names of the experts' projections. Finding them walks the whole model."""
    has_experts = any(isinstance(each, QuantizedExperts) for each in model.modules())
    return projection_names(model) if has_experts else ()


def _projections(experts: QuantizedExperts, names: Sequence[str]) -> dict[str, QuantizedWeight]:
    """The stacks of gate, up and down, by the names that they are saved under."""
    stacks = (
        *halves(experts.stack("gate_up"), experts.options["interleaved"]),
        experts.stack("down"),
    )
    return dict(zip(names, stacks, strict=True))


def _targets(model: Module) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each quantised layer's name, or a pattern for a projection of all experts, and its scheme."""
    names = _names_in(model)
    for name, layer in model.named_modules():
        if isinstance(layer, QuantizedLinear):
            yield name, _scheme(layer.quantized_weight)
        elif isinstance(layer, QuantizedExperts):
            for projection, stack in _projections(layer, names).items():
                yield rf"re:{re.escape(name)}\.\d+\.{projection}$", _scheme(stack[0])


def _ignored(model: Module) -> Iterator[str]:
    """The plain linear layers, and the routers, which are such layers to other libraries."""
    routers = {
        child
        for block in model.modules()
        if any(isinstance(child, QuantizedExperts) for child in block.children())
        for child in block.children()
        if "weight" in child._parameters and child.weight.ndim == 2
    }
    for name, layer in model.named_modules():
        if layer in routers or (
            isinstance(layer, Linear) and not isinstance(layer, QuantizedLinear)
        ):
            yield name


def config_of(model: Module) -> dict[str, Any]:
    """The `quantization_config` of config.json."""
    groups: list[tuple[dict[str, Any], list[str]]] = []
    for target, scheme in _targets(model):
        if scheme not in (known for known, _ in groups):
            groups.append((scheme, []))
        next(names for known, names in groups if known == scheme).append(target)
    formats = {scheme["format"] for scheme, _ in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{index}": {**scheme, "targets": names if len(groups) > 1 else ["Linear"]}
            for index, (scheme, names) in enumerate(groups)
        },
        "ignore": [*_ignored(model)],
    }


def _tensors(weight: QuantizedWeight) -> dict[str, Tensor]:
    bits, group, width = _bits(weight), _saved_group(weight), weight.shape[1]

    def split(table: Tensor) -> Tensor:
        if not 0 < group < weight.group:
            return table
        return table.repeat_interleave(weight.group // group, 1)[:, : width // group]

    codes, tensors = weight.codes, {"weight_scale": split(weight.scale)}
    if weight.order is not None:
        places = weight.order.argsort()
        tensors["weight_g_idx"] = (places // (group or width)).int()
        codes = columns_of(codes, places)
    if weight.format == "fp8":
        tensors["weight"] = codes
    else:
        tensors["weight_packed"] = codes if bits == 4 else pack_signed(codes, bits)
        tensors["weight_shape"] = torch.tensor(weight.shape)
    if weight.zero_point is not None:
        zeros = split(weight.zero_point)
        is_packed = not weight.has_blocks
        tensors["weight_zero_point"] = pack_signed(zeros.t(), bits).t() if is_packed else zeros
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def _expert_tensors(
    experts: QuantizedExperts, names: Sequence[str]
) -> Iterator[tuple[str, Tensor]]:
    """The tensors to save, as those of a linear layer for each expert and projection."""
    stacks, biases = _projections(experts, names), {}
    if experts.has_bias:
        pair = halves_of(experts.gate_up_proj_bias, experts.options["interleaved"])
        biases = dict(zip(stacks, (*pair, experts.down_proj_bias), strict=True))
    for projection, stack in stacks.items():
        for expert in range(stack.shape[0]):
            tensors = _tensors(stack[expert].to("cpu"))
            if biases:
                tensors["bias"] = biases[projection][expert].cpu()
            for key, tensor in tensors.items():
                # save_pretrained takes views of one storage for tied weights.
                yield f"{expert}.{projection}.{key}", tensor.detach().clone()


def state_dict_of(model: Module) -> dict[str, Tensor]:
    state, names = model.state_dict(), _names_in(model)
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, QuantizedLinear):
            for own, _ in layer.named_parameters(name):
                if own != f"{name}.bias":
                    del state[own]
            # What is packed anew must not fill the GPU.
            tensors = _tensors(layer.quantized_weight.to("cpu"))
            state.update({f"{name}.{key}": tensor.detach() for key, tensor in tensors.items()})
        elif isinstance(layer, QuantizedExperts):
            for own, _ in layer.named_parameters(name):
                del state[own]
            state.update({f"{name}.{key}": tensor for key, tensor in _expert_tensors(layer, names)})
    return state
