"""Reads a checkpoint's `quantization_config`: whether it can run, and what it says of a layer."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from treadle._native import UnsupportedError
from treadle._quantized.layouts import Config
from treadle._quantized.weight import QuantizedWeight

# For each quant_method, the tensors that only a quantised layer has. Activations keep 16 bits, so
# their scales are read and dropped.
TENSOR_NAMES = {
    "compressed-tensors": (
        *("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape"),
        *("input_scale", "input_zero_point"),
    ),
    "fp8": ("weight_scale_inv", "weight_scale", "input_scale", "activation_scale"),
    "gptq": ("qweight", "qzeros", "scales", "g_idx"),
    "awq": ("qweight", "qzeros", "scales"),
}
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
# AutoGPTQ and AutoAWQ kept their settings in these, and at first not in config.json too.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def _in_own_file(folder: str) -> Config | None:
    for name, method in _OWN_FILES.items():
        if folder and (file := Path(folder, name)).is_file():
            try:
                return {"quant_method": method, **json.loads(file.read_bytes())}
            except (ValueError, TypeError) as error:
                raise ValueError(f"{file} holds no JSON object: {error}") from None
    return None


def update_older_forms(model_config: Any) -> None:
    """Gives a transformers config the `quantization_config` that today's tools would write."""
    found = (
        getattr(model_config, "quantization_config", None)
        or vars(model_config).pop("compression_config", None)
        or _in_own_file(model_config.name_or_path)
    )
    if not isinstance(found, dict):
        return
    method = str(found.get("quant_method")).lower()
    if method == "gptq_v2":
        found, method = {"checkpoint_format": method, **found}, "gptq"
    model_config.quantization_config = (
        {**found, "quant_method": method} if method in TENSOR_NAMES else found
    )


def check(config: Config) -> None:
    """Refuses what no single layer would show."""
    method = config["quant_method"]
    if config.get("transform_config") or config.get("rotation"):
        raise UnsupportedError(f"{method}: the checkpoint needs its activations to be rotated")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise UnsupportedError(f"{method}: the checkpoint's weights are stored as sparse")
    if config.get("backend") == "llm-awq":
        raise UnsupportedError(f"{method}: backend is 'llm-awq', whose layout is another")
    if method == "compressed-tensors":
        for scheme in _schemes(config):
            stored_as = scheme.get("format") or config.get("format")
            if stored_as not in _COMPRESSED_FORMATS:
                raise UnsupportedError(
                    f"{method}: format is {stored_as!r}; expected one of {[*_COMPRESSED_FORMATS]}"
                )


def _schemes(config: Config) -> list[Config]:
    """Of compressed-tensors, those that quantise weights."""
    groups = config.get("config_groups") or {}
    for name, scheme in groups.items():
        if not isinstance(scheme, dict):
            raise UnsupportedError(f"compressed-tensors: the scheme {name} is not spelt out")
    return [scheme for scheme in groups.values() if scheme.get("weights")]


def _closeness(target: str, names: Sequence[str]) -> int:
    """A name comes before a pattern, and that before a class. 0 is no match."""
    if target.startswith("re:"):
        return 2 if any(re.match(target.removeprefix("re:"), name) for name in names) else 0
    return 3 if target in names else int(target == "Linear")


def _of_layer(config: Config, names: Sequence[str]) -> dict[str, Any]:
    """What `from_checkpoint` takes. `names` are the layer's, in the checkpoint and in the model."""
    if config["quant_method"] == "compressed-tensors":
        matches = [
            (_closeness(target, names), scheme["weights"])
            for scheme in _schemes(config)
            for target in scheme.get("targets", ())
        ]
        closeness, weights = max(matches, key=lambda match: match[0], default=(0, {}))
        if not closeness:
            raise ValueError("compressed-tensors: no scheme of config_groups targets it")
        return dict(weights)
    # GPTQModel's settings for single layers. A pattern after "-:" names layers that it left alone.
    for pattern, settings in (config.get("dynamic") or {}).items():
        if any(re.match(pattern.removeprefix("+:"), name) for name in names):
            return {**config, **settings}
    return dict(config)


def read_layer(
    config: Config, names: Sequence[str], tensors: Mapping[str, Any], shape: list[int]
) -> QuantizedWeight:
    """An error starts with the first of the layer's names."""
    try:
        settings = _of_layer(config, names)
        weight = QuantizedWeight.from_checkpoint(config["quant_method"], tensors, **settings)
        if list(weight.shape) != shape:
            raise ValueError(f"the weight has shape {list(weight.shape)}; expected {shape}")
    except (ValueError, TypeError, UnsupportedError) as error:
        raise type(error)(f"{names[0]}: {error}") from None
    return weight
