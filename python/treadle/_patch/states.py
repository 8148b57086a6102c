"""What a linear attention keeps in transformers' cache: its last inputs, and its rule's state."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor


def layer_of(cache: Any, index: int) -> Any:
    """That layer of the cache, or None unless both are of classes that we know."""
    # torch 2.11 cannot trace an import from transformers itself, which is a lazy module.
    from transformers.cache_utils import DynamicCache, LinearAttentionLayer, StaticCache

    if type(cache) not in (DynamicCache, StaticCache):
        return None
    layer: Any = cache.layers[index] if index < len(cache.layers) else None
    if type(layer) is not LinearAttentionLayer:
        return None
    state = layer.recurrent_states[0]
    is_whole = state is not None and state.dtype == torch.float32
    return layer if is_whole or not layer.has_previous_state[0] else None


def last_inputs(cached: Tensor, taps: int) -> Tensor:
    """The convolution's state, of [B, C, tokens]. A view, unless there are too few tokens.

    transformers keeps one token more, which nothing reads, or all of them while it records.
    """
    missing = taps - 1 - cached.shape[2]
    if missing > 0:
        return torch.nn.functional.pad(cached, (missing, 0)).mT
    return cached[:, :, -missing:].mT


def count_token(layer: Any) -> None:
    """Counts a step in the layer, unless this release of transformers keeps no count."""
    if hasattr(layer, "increase_count"):
        layer.increase_count(0)


def states_to_keep(layer: Any) -> int:
    """For how many of a call's last tokens the layer wants the state, so that it can roll back."""
    return getattr(layer, "recurrent_states_to_keep", 0) if layer.record_past else 0


def _tensors_of(layer: Any) -> list[Tensor]:
    count = getattr(layer, "cumulative_length_linear", None)
    return [layer.conv_states[0], layer.recurrent_states[0], *([] if count is None else [count])]


def size_of(layer: Any) -> int:
    return sum(each.nbytes for each in _tensors_of(layer))


def copy_layer(source: Any, target: Any) -> Any:
    """Returns `target` with the states of `source`, or if it is None a new layer."""
    if target is None:
        return copy.deepcopy(source)
    for written, read in zip(_tensors_of(target), _tensors_of(source), strict=True):
        written.copy_(read)
    return target
