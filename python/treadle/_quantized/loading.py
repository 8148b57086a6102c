"""Fits a model to a checkpoint's quantised tensors, and converts them once they are loaded.

The files' own headers say which layers are quantised. Each such layer gets an empty buffer for each
of its tensors, which transformers fills, so no weight is ever held in 16 bits.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict

from treadle._native import UnsupportedError
from treadle._quantized import loading_experts, schemes
from treadle._quantized.conversion import give_weight, is_plain_linear, kept_in_f32
from treadle._quantized.expert_names import Projection
from treadle._quantized.layouts import Config
from treadle._quantized.loading_experts import AwaitedExperts

_CODE_NAMES = {"weight", "weight_packed", "qweight"}
# A quantised layer of any layout has one of these.
_TELLING_NAMES = {"weight_packed", "weight_scale", "weight_scale_inv", "qweight"}
_CODE_DTYPES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)


class Awaited(NamedTuple):
    """A layer whose quantised tensors are yet to come."""

    name: str
    stored_name: str
    tensor_names: tuple[str, ...]
    compute_dtype: torch.dtype


class Pending(NamedTuple):
    layers: list[Awaited]
    blocks: list[AwaitedExperts]
    # Of plain parameters, by name.
    dtypes: dict[str, torch.dtype]


def refuse_quantized_tensors(unused_keys: Iterable[str]) -> None:
    """For a checkpoint that was loaded as a plain one."""
    for key in sorted(unused_keys):
        if key.rpartition(".")[2] in _TELLING_NAMES:
            raise ValueError(
                f"{key} is a quantised layer's, but the config has no quantization_config that "
                "Treadle reads; put the checkpoint's settings under that key in config.json"
            )


def _read_headers(files: Sequence[str]) -> dict[str, Tensor]:
    """Every tensor, on the meta device."""
    headers: dict[str, Tensor] = {}
    for file in files:
        try:
            headers |= load_state_dict(file, map_location="meta")
        except (SafetensorError, OSError, EOFError, RuntimeError) as error:
            raise ValueError(f"{file} is truncated or damaged: {error}") from error
    return headers


def _quantized_layers(headers: dict[str, Tensor], method: str) -> dict[str, dict[str, Tensor]]:
    layers: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    for key, tensor in headers.items():
        layer, _, name = key.rpartition(".")
        if name in ("weight_codes", "gate_up_codes"):
            raise ValueError(
                f"{layer} was saved from another model than the one given to treadle.quantize, "
                "so it is in no checkpoint's layout; save that very model"
            )
        are_codes = tensor.dtype in _CODE_DTYPES or name.endswith("_packed")
        if are_codes or name in schemes.TENSOR_NAMES[method]:
            layers[layer][name] = tensor
    return layers


class _Names:
    """Finds where transformers will put a tensor of the checkpoint."""

    def __init__(self, model: Any) -> None:
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._prefix, self.state = model.base_model_prefix, model.state_dict()

    def find(self, key: str) -> tuple[str | None, bool]:
        """Its name in the model, if it has one, and whether it is joined or split on the way."""
        for renamings, converters in ((self._renamings, self._converters), ([], [])):
            name, pattern = rename_source_key(key, renamings, converters, self._prefix, self.state)
            if name in self.state:
                return name, pattern is not None
        return None, False

    def of_experts(self, stored_name: str) -> str | None:
        """The name of the module that has these experts in stacks, if the model has one."""
        key, _ = self.find(f"{stored_name}.down_proj")
        return key and key.rpartition(".")[0]


def _layer_for(model: Any, names: _Names, stored_name: str, has_codes: bool) -> str | None:
    """None for a linear layer that the model has no use for, such as a head that it lacks."""
    key, is_converted = names.find(f"{stored_name}.weight")
    owner, is_of_experts, _ = stored_name.partition(".experts.")
    if key is None and has_codes and not (is_of_experts and names.of_experts(f"{owner}.experts")):
        return None
    if key is not None and not is_converted:
        name, _, attribute = key.rpartition(".")
        if attribute == "weight" and is_plain_linear(model.get_submodule(name)):
            return name
    raise UnsupportedError(
        f"{stored_name} is quantised, but it is neither a plain torch.nn.Linear of "
        f"{type(model).__name__} nor one projection of one of its experts"
    )


def _take_experts(
    model: Any, names: _Names, layers: dict[str, dict[str, Tensor]], headers: dict[str, Tensor]
) -> list[AwaitedExperts]:
    """Prepares the blocks whose experts the model stacks, and removes theirs from `layers`."""
    blocks: dict[str, dict[Projection, dict[str, Tensor]]] = collections.defaultdict(dict)
    for projection in filter(None, map(Projection.parse, layers)):
        blocks[projection.block][projection] = layers[str(projection)]
    awaited = []
    for stored_name, projections in blocks.items():
        if name := names.of_experts(stored_name):
            awaited.append(loading_experts.prepare(model, name, projections, headers))
            for projection in projections:
                del layers[str(projection)]
    return awaited


def _wanted_dtypes(model: Any) -> dict[str, torch.dtype]:
    """transformers 5.17 leaves a tensor that it renames, such as Mixtral's router, as stored."""
    in_f32 = kept_in_f32(model)
    return {
        name: parameter.dtype
        for name, parameter in model.named_parameters()
        if not any(each in name for each in in_f32)
    }


def prepare(model: Any, files: Sequence[str], config: Config) -> Pending:
    method, names, headers = config["quant_method"], _Names(model), _read_headers(files)
    layers = _quantized_layers(headers, method)
    blocks, awaited = _take_experts(model, names, layers, headers), []
    for stored_name, tensors in layers.items():
        name = _layer_for(model, names, stored_name, not _CODE_NAMES.isdisjoint(tensors))
        if name is None:
            continue
        layer = model.get_submodule(name)
        weight = layer._parameters.pop("weight")
        if "weight" not in tensors:
            # transformers initialises it, at no cost on the meta device. `finish` drops it.
            layer.weight = weight.detach()
        for key, tensor in tensors.items():
            layer.register_buffer(key, tensor)
            names.state[f"{name}.{key}"] = tensor
            # transformers would leave the buffer as empty memory.
            if names.find(f"{stored_name}.{key}") != (f"{name}.{key}", False):
                raise UnsupportedError(f"transformers would not load {stored_name}.{key} to {name}")
        awaited.append(Awaited(name, stored_name, tuple(tensors), weight.dtype))
    if not awaited and not blocks:
        raise ValueError(f"the config says {method}, but no linear layer has that layout's tensors")
    return Pending(awaited, blocks, _wanted_dtypes(model) if blocks else {})


def finish(model: Any, pending: Pending, config: Config) -> None:
    places = set(map(str, getattr(model, "hf_device_map", {}).values()))
    if "disk" in places or ("cpu" in places and len(places) > 1):
        raise UnsupportedError("device_map offloads a part of the model, which Treadle cannot load")
    for name, stored_name, tensor_names, compute_dtype in pending.layers:
        layer = model.get_submodule(name)
        tensors = {key: layer._buffers.pop(key) for key in tensor_names}
        vars(layer).pop("weight", None)
        shape = [layer.out_features, layer.in_features]
        weight = schemes.read_layer(config, (stored_name, name), tensors, shape)
        give_weight(layer, weight, compute_dtype)
    for name, parameter in model.named_parameters():
        if pending.dtypes.get(name, parameter.dtype) != parameter.dtype:
            parameter.data = parameter.data.to(pending.dtypes[name])
    for block in pending.blocks:
        loading_experts.finish(model, block, config)
