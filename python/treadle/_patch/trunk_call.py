"""Describes the masks of one forward of a trunk, from its padding, its packing and its cache."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from treadle import _policy
from treadle._native import UnsupportedError
from treadle._patch.decoding import STEP, StepMask
from treadle._patch.documents import Documents
from treadle._patch.kernels import autocast_dtype, kernels_for
from treadle._patch.masks import CausalMask, covering_starts, padded_starts_of, spans_of, starts_of
from treadle._patch.npu import is_npu
from treadle._patch.registry import REGISTRIES
from treadle._patch.tuning import why_slow

# The attribute of a trunk that holds, for each kind of its causal attentions, the name of the
# modeling file and the widths of a key and of a value. It is empty if they need dense masks.
ATTENTIONS = "_treadle_attentions"
# The attribute that says whether it has linear attentions of ours, which take its Documents.
IS_HYBRID = "_treadle_is_hybrid"


def takes_place_of(name: str, trunk: Module, config: Any) -> bool:
    """Ours replaces `sdpa`, and `eager` only where `sdpa` cannot compute the model."""
    if name != "eager":
        return name == "sdpa"
    has_cap = getattr(config, "attn_logit_softcapping", None) is not None
    return has_cap or not getattr(trunk, "_supports_sdpa", False)


def _cache_in(arguments: dict[str, Any]) -> Any:
    return arguments.get("cache", arguments.get("past_key_values"))


class TrunkCall:
    """One forward of a trunk. Its masks share what has been fetched from the device."""

    def __init__(
        self, trunk: Module, kwargs: dict[str, Any], positions: Any, counts_positions: bool
    ) -> None:
        """`positions` are the caller's. `counts_positions` tells what the trunk does without."""
        self._trunk, self._may_be_packed = trunk, positions is not None or not counts_positions
        offsets: Any = kwargs.get("cu_seq_lens_q")
        # Prompt tuning adds embeddings and drops the positions, but leaves the old offsets.
        is_current = positions is not None or kwargs.get("inputs_embeds") is None
        are_offsets = type(offsets) is Tensor and offsets.ndim == 1 and is_current
        self._offsets: Any = offsets if are_offsets else None
        self._longest = kwargs.get("max_length_q")
        self._wants_weights = kwargs.get("output_attentions")
        self._fetched: tuple[Any, Any] = (None, None)
        self.documents = Documents(self._offsets) if trunk.__dict__.get(IS_HYBRID) else None

    def _on_host(self, tensor: Tensor) -> Tensor:
        """Fetches each tensor once. This is a forward's only wait for the device."""
        if self._fetched[0] is not tensor:
            self._fetched = (tensor, tensor.cpu())
        return self._fetched[1]

    def _packs_by_position(self, arguments: dict[str, Any]) -> bool:
        """As in transformers, positions pack nothing beside a cache or a padding mask."""
        cache = _cache_in(arguments)
        is_alone = cache is None and arguments.get("attention_mask") is None
        return self._may_be_packed and is_alone and arguments.get("position_ids") is not None

    def find_documents(self, arguments: dict[str, Any]) -> None:
        """Takes a stock mask function's arguments. It runs whichever attention does."""
        if self.documents and self._offsets is None and self._packs_by_position(arguments):
            x = arguments["inputs_embeds"]
            if kernels_for(x) is not None:
                self.documents.find(arguments["position_ids"], x, self._on_host)

    def _runs_ours(self, config: Any, x: Tensor) -> bool:
        if self._wants_weights or getattr(config, "output_attentions", False):
            return False
        if self._trunk.training and getattr(config, "attention_dropout", 0):
            return False
        dtype = autocast_dtype(x) or x.dtype
        for _, key_width, value_width in self._trunk.__dict__[ATTENTIONS]:
            if not why_slow(x.device, dtype, key_width, value_width):
                return True
        return False

    def _may_describe(self, config: Any, x: Any) -> bool:
        name = config._attn_implementation
        if kernels_for(x) is None or 0 in x.shape[:2]:
            return False
        if not (getattr(config, "is_causal", True) and takes_place_of(name, self._trunk, config)):
            return False
        for modeling, _, _ in self._trunk.__dict__[ATTENTIONS]:
            if modeling not in REGISTRIES or REGISTRIES[modeling].form_named(name) is None:
                return False
        return True

    def describe(self, is_sliding: bool, arguments: dict[str, Any]) -> Any:
        """The mask for these arguments of a stock function, or NotImplemented."""
        config, x = arguments["config"], arguments["inputs_embeds"]
        if type(arguments.get("attention_mask")) is CausalMask:
            return arguments["attention_mask"]
        cache = _cache_in(arguments)
        step = getattr(cache, STEP, None)
        is_stock_step = x.shape[1] == 1 and step is None and not _policy.is_batch_invariant()
        if is_stock_step or not self._may_describe(config, x):
            return NotImplemented
        padding, positions = arguments.get("attention_mask"), arguments.get("position_ids")
        window = getattr(config, "sliding_window", None) if is_sliding else None
        if is_sliding and not (isinstance(window, int) and window > 0):
            return NotImplemented
        if step is not None:
            return StepMask(step, window)
        batch, length = x.shape[:2]
        keys = _keys_in(cache, is_sliding, length)
        if keys is None:
            return NotImplemented
        first_key, used_keys, key_length = keys
        is_sdpa = config._attn_implementation == "sdpa"
        mask = CausalMask(
            (batch, 1, length, key_length),
            torch.bool if is_sdpa else x.dtype,
            x.device,
            used_keys,
            window if window is not None and window < used_keys else None,
        )

        packs_by_position = self._packs_by_position(arguments)
        has_offsets = self._offsets is not None and padding is None and key_length == length
        if has_offsets:
            self._add_offsets(mask, x)
        if not self._runs_ours(config, x):
            # The stock mask ignores offsets, and sequences must stay apart whichever code runs.
            return mask.dense() if has_offsets else NotImplemented
        if padding is not None and not self._add_padding(
            mask, padding, first_key, cache is not None
        ):
            return NotImplemented
        if packs_by_position and not has_offsets and not self._add_sequences(mask, positions):
            return NotImplemented
        is_plain = mask.window is None and mask.key_spans is None and mask.starts is None
        return None if is_sdpa and is_plain and used_keys == length else mask

    def _add_offsets(self, mask: CausalMask, x: Tensor) -> None:
        batch, length = x.shape[:2]
        if is_npu(x) and _can_wait_for(self._offsets):
            offsets = self._on_host(self._offsets)
            mask.host_starts = covering_starts(offsets, batch, length, offsets.device).unique()
            mask.starts = mask.host_starts.to(x.device, non_blocking=True)
        else:
            mask.starts = covering_starts(self._offsets, batch, length, x.device)
        mask.longest = self._longest if isinstance(self._longest, int) else None

    def _add_padding(self, mask: CausalMask, padding: Any, first_key: int, has_cache: bool) -> bool:
        # Only its values tell whether it has holes.
        if type(padding) is not Tensor or padding.ndim != 2 or not _can_wait_for(padding):
            return False
        rows, columns = padding.shape
        end = first_key + mask.used_keys
        if rows != mask.shape[0] or columns < end or (columns > end and not has_cache):
            return False
        is_token = self._on_host(padding)[:, first_key:end].bool()
        if is_token.all():
            return True
        spans = spans_of(is_token)
        if spans is None and _policy.is_batch_invariant():
            raise UnsupportedError(
                "batch_invariant is set, but padding with holes needs a dense mask; pad on the left"
            )
        if spans is not None:
            mask.key_spans = spans.to(mask.device, non_blocking=True)
        return spans is not None

    def _add_sequences(self, mask: CausalMask, positions: Any) -> bool:
        batch, _, length, _ = mask.shape
        if type(positions) is not Tensor or positions.shape not in ((1, length), (batch, length)):
            return False
        if not _can_wait_for(positions):
            mask.starts = padded_starts_of(positions.to(mask.device).expand(batch, length))
            mask.longest = length
            return True
        starts = starts_of(self._on_host(positions).expand(batch, length))
        if len(starts) > batch + 1:
            mask.starts, mask.host_starts = starts.to(mask.device, non_blocking=True), starts
            mask.longest = int(starts.diff().max())
        return True


def _can_wait_for(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False
    if is_npu(tensor):
        return not torch.get_device_module("npu").is_current_stream_capturing()
    return tensor.is_cpu or not torch.cuda.is_current_stream_capturing()


def _keys_in(cache: Any, is_sliding: bool, length: int) -> tuple[int, int, int] | None:
    """The position of a layer's first key, its keys up to the last query, and all its keys."""
    if cache is None:
        return 0, length, length
    # Continuous batching has a cache of another kind, and masks of its own.
    if not hasattr(cache, "get_query_offset") or not hasattr(cache, "is_sliding"):
        return None
    kinds = cache.is_sliding
    others = getattr(cache, "is_linear", ()), getattr(cache, "is_dummy", ())
    layers = [
        index
        for index, kind in enumerate(kinds)
        if kind == is_sliding and not any(flags[index] for flags in others if flags)
    ]
    layer = layers[0] if layers else 0
    first_query = cache.get_query_offset(layer)
    key_length, first_key = cache.get_mask_sizes(length, layer)
    # A static cache that has been used counts its tokens on the device.
    if isinstance(first_query, Tensor) or isinstance(first_key, Tensor):
        return None
    used_keys = first_query + length - first_key
    return (first_key, used_keys, key_length) if length <= used_keys <= key_length else None
