"""Fits a block of experts to a checkpoint's linear layers, and stacks those once they are loaded.

Until then the block has a child for each expert and projection, whose buffers transformers fills.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, ModuleDict, Parameter
from transformers.core_model_loading import WeightRenaming

from treadle._native import UnsupportedError
from treadle._patch.parallel import wrapped_forwards
from treadle._patch.recognition import UnknownFormError
from treadle._quantized import schemes
from treadle._quantized.conversion import give_stacks
from treadle._quantized.expert_names import Projection
from treadle._quantized.experts_layer import STACKS
from treadle._quantized.layouts import Config
from treadle._quantized.routed import options_of, weights_of_experts
from treadle._quantized.stacks import joined, joined_halves, stacked
from treadle._quantized.weight import QuantizedWeight

# Before each buffer's name. transformers would merge the experts' tensors that are called "weight".
_HIDDEN = "stored_"


class AwaitedExperts(NamedTuple):
    """A block whose quantised tensors are yet to come."""

    name: str
    stored_name: str
    # Those of gate, up and down.
    projections: tuple[str, ...]
    options: dict[str, Any]


def renaming_for(blocks: Sequence[AwaitedExperts]) -> WeightRenaming:
    """Leads the blocks' tensors to their buffers. It must come before the model's own."""
    stored_names = "|".join(re.escape(block.stored_name) for block in blocks)
    return WeightRenaming(rf"^((?:{stored_names})\.\d+\.\w+)\.", rf"\1.{_HIDDEN}")


def _check_complete(
    block: AwaitedExperts,
    count: int,
    layers: Mapping[Projection, object],
    stored: Mapping[str, Any],
) -> None:
    expected = [
        Projection(block.stored_name, expert, name)
        for expert in range(count)
        for name in block.projections
    ]
    if extra := layers.keys() - expected:
        raise ValueError(f"{min(extra)} is none of the model's {count} experts' projections")
    for each in expected:
        if each not in layers and f"{each}.weight" in stored:
            raise UnsupportedError(f"{each} is not quantised, but others of its block are")
        if each not in layers:
            raise ValueError(f"{each} is missing; the model has {count} experts")


def _set_aside(experts: Module, name: str) -> None:
    """transformers then initialises it, at no cost on the meta device, and does not miss it."""
    setattr(experts, name, experts._parameters.pop(name).detach())


def prepare(
    model: Module,
    name: str,
    layers: Mapping[Projection, dict[str, Tensor]],
    headers: Mapping[str, Tensor],
) -> AwaitedExperts:
    """`layers` has the quantised tensors of one block, and `headers` all of the checkpoint's."""
    experts, first = model.get_submodule(name), min(layers)
    try:
        block = AwaitedExperts(name, first.block, first.names_of_block, options_of(experts))
    except UnknownFormError as error:
        raise UnsupportedError(
            f"{first.block} is quantised, but Treadle cannot run it: {error}"
        ) from None
    count = len(experts.down_proj)
    _check_complete(block, count, layers, headers)
    # The biases may be stacked already, and then transformers loads them.
    awaits_biases = experts.has_bias and f"{first.block}.down_proj_bias" not in headers
    for stack in STACKS:
        _set_aside(experts, f"{stack}_proj")
        if awaits_biases:
            _set_aside(experts, f"{stack}_proj_bias")
    for expert in range(count):
        experts.add_module(str(expert), ModuleDict({each: Module() for each in block.projections}))
    for layer, tensors in layers.items():
        if awaits_biases and f"{layer}.bias" not in headers:
            raise ValueError(f"{layer}: bias is missing")
        bias = {"bias": headers[f"{layer}.bias"]} if awaits_biases else {}
        holder = experts.get_submodule(f"{layer.expert}.{layer.name}")
        for key, tensor in (tensors | bias).items():
            holder.register_buffer(_HIDDEN + key, tensor)
    return block


def _scheme_of(weight: QuantizedWeight) -> str:
    """What the matrices of a stack must share."""
    rows = f"groups of {weight.group}" if weight.scale.shape[-1] > 1 else "whole rows"
    return f"{weight.format} in {rows}"


def _read_projection(
    experts: Module, block: AwaitedExperts, projection: str, shape: list[int], config: Config
) -> tuple[list[QuantizedWeight], list[Tensor]]:
    """Each expert's matrix, and any bias."""
    matrices, biases = [], []
    for expert in range(len(experts.down_proj)):
        place = f"{expert}.{projection}"
        stored_name, buffers = f"{block.stored_name}.{place}", experts.get_submodule(place)._buffers
        tensors = {key.removeprefix(_HIDDEN): buffers.pop(key) for key in [*buffers]}
        if (bias := tensors.pop("bias", None)) is not None:
            if list(bias.shape) != shape[:1]:
                raise ValueError(
                    f"{stored_name}: bias has shape {list(bias.shape)}; expected {shape[:1]}"
                )
            biases.append(bias)
        weight = schemes.read_layer(config, (stored_name, f"{block.name}.{place}"), tensors, shape)
        if weight.order is not None:
            raise UnsupportedError(f"{stored_name} has act-order, which experts cannot have")
        matrices.append(weight)
    return matrices, biases


def _check_alike(block: AwaitedExperts, stack: Mapping[str, Sequence[QuantizedWeight]]) -> None:
    found: dict[str, str] = {}
    for projection, matrices in stack.items():
        for expert, matrix in enumerate(matrices):
            found.setdefault(_scheme_of(matrix), f"{block.stored_name}.{expert}.{projection}")
    if len(found) > 1:
        listed = ", but ".join(f"{layer} is {scheme}" for scheme, layer in found.items())
        raise UnsupportedError(f"{listed}; they share a stack, so they need one scheme")


def finish(model: Module, block: AwaitedExperts, config: Config) -> None:
    experts = model.get_submodule(block.name)
    if wrapped_forwards(experts):
        raise UnsupportedError(f"{block.stored_name} is quantised, so it cannot be run in parallel")
    count, width, inner = weights_of_experts(experts)["down"].shape
    interleaved, (gate, up, down) = block.options["interleaved"], block.projections
    matrices, biases = {}, {}
    for name, shape in ((gate, [inner, width]), (up, [inner, width]), (down, [width, inner])):
        matrices[name], biases[name] = _read_projection(experts, block, name, shape, config)
    for names in ((gate, up), (down,)):
        _check_alike(block, {name: matrices[name] for name in names})
    for expert in range(count):
        delattr(experts, str(expert))
    if biases[down]:
        dtype = experts.down_proj_bias.dtype
        *pair, of_down = (torch.stack(biases[name]).to(dtype) for name in block.projections)
        experts.gate_up_proj_bias = Parameter(joined_halves(pair, interleaved))
        experts.down_proj_bias = Parameter(of_down)
    gate_up = joined(stacked(matrices.pop(gate)), stacked(matrices.pop(up)), interleaved)
    give_stacks(experts, {"gate_up": gate_up, "down": stacked(matrices[down])}, block.options)
