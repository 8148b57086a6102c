"""Treadle's quantiser, in transformers' sense. Pickles name its classes, so they can never move."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import modeling_utils
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from treadle._native import UnsupportedError
from treadle._quantized import loading, loading_experts, saving, schemes
from treadle._quantized.conversion import dequantize_layers

# Under a layout's own name, transformers and PEFT would expect the layers of that layout's library.
_METHOD = "treadle"


class CheckpointConfig(QuantizationConfigMixin):
    """Holds the `quantization_config` of config.json as it is."""

    quant_method = _METHOD

    def __init__(self, **stored: Any) -> None:
        self.stored = stored

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.stored)


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):
    # It only loads what is quantised already.
    requires_calibration = True
    is_trainable = True
    is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        schemes.check(self.quantization_config.stored)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        files = kwargs.get("checkpoint_files")
        if not files:
            raise UnsupportedError("a quantised checkpoint must come from files, not a state_dict")
        self._pending = loading.prepare(model, files, self.quantization_config.stored)

    def update_weight_conversions(self, conversions: list[Any], *args: Any, **kwargs: Any) -> Any:
        blocks = self._pending.blocks
        ours = [loading_experts.renaming_for(blocks)] if blocks else []
        return [*ours, *super().update_weight_conversions(conversions, *args, **kwargs)]

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        loading.finish(model, self._pending, self.quantization_config.stored)
        adopt(model)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        # Layers may have come or gone, and save_pretrained writes the config after this.
        model.config.quantization_config = saving.config_of(model)
        return saving.state_dict_of(model), {}

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        # transformers would default to the config's dtype, which does not follow a cast.
        dequantize_layers(model, dtype)
        self.remove_quantization_config(model)
        return model


def adopt(model: Any) -> None:
    """Marks a transformers model with quantised layers as one that saves as compressed-tensors."""
    model.config.quantization_config = saving.config_of(model)
    model.hf_quantizer = Quantizer(CheckpointConfig(**model.config.quantization_config))
    model.is_quantized, model.quantization_method = True, _METHOD
    # Tensors are then saved under the names that the config gives, and none is joined or split.
    model._weight_conversions = []


class _Takeover:
    """transformers has one table for the process, so the last block to end restores it."""

    def __init__(self) -> None:
        self._lock, self._blocks = threading.Lock(), 0
        self._stock: dict[str, Any] = {}
        self._stock_lookup = modeling_utils.get_hf_quantizer
        self._stock_report = modeling_utils.log_state_dict_report

    def _look_up(self, config: Any, *args: Any, **kwargs: Any) -> Any:
        """transformers would skip settings in an older form, and load random weights."""
        schemes.update_older_forms(config)
        return self._stock_lookup(config, *args, **kwargs)

    def _report(self, model: Any, loading_info: Any, **kwargs: Any) -> None:
        """With no settings, transformers would drop the codes and scales and only log that."""
        if not getattr(model, "is_quantized", False):
            loading.refuse_quantized_tensors(loading_info.unexpected_keys)
        self._stock_report(model=model, loading_info=loading_info, **kwargs)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        table = AUTO_QUANTIZATION_CONFIG_MAPPING
        with self._lock:
            if self._blocks == 0:
                self._stock = {method: table[method] for method in schemes.TENSOR_NAMES}
                table.update(dict.fromkeys(self._stock, CheckpointConfig))
                self._stock_lookup = modeling_utils.get_hf_quantizer
                self._stock_report = modeling_utils.log_state_dict_report
                modeling_utils.get_hf_quantizer = self._look_up
                modeling_utils.log_state_dict_report = self._report
            self._blocks += 1
        try:
            yield
        finally:
            with self._lock:
                self._blocks -= 1
                if self._blocks == 0:
                    table.update(self._stock)
                    modeling_utils.get_hf_quantizer = self._stock_lookup
                    modeling_utils.log_state_dict_report = self._stock_report


quantized_checkpoints = _Takeover()
