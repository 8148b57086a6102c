"""A call of `generate`. transformers' loop runs, and the head answers its steps from a graph."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from treadle import _policy
from treadle._native import UnsupportedError
from treadle._patch import graphs, states
from treadle._patch.decoding import NotServedError
from treadle._patch.graph_caches import DECODERS, Decoders, drop_decoders
from treadle._patch.graph_plan import PRIMITIVES, linear_attention_indices, signature_of
from treadle._patch.graphs import Graph
from treadle._patch.masks import spans_of

_CACHE_KEYWORDS = ("cache", "past_key_values")
# A cache has room for this many more tokens, or for a quarter more, and then grows.
_LEAST_ROOM = 256


class _Thread(threading.local):
    def __init__(self) -> None:
        self.generation: _Generation | None = None


_thread = _Thread()


def _check_call(model: Module, config: Any, cache: Any) -> list[int]:
    """Returns the layers of the cache that hold a linear attention's states."""
    from transformers import cache_utils

    if getattr(cache, "_is_user_defined", False):
        raise NotServedError("it was given a cache")
    if type(cache) is not cache_utils.DynamicCache or cache.offloading:
        raise NotServedError("it was asked for another kind of cache, or for none")
    kinds = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
    others = [index for index, layer in enumerate(cache.layers) if type(layer) not in kinds]
    if len(others) == len(cache.layers) or (others and not _hold_our_states(model, cache, others)):
        raise NotServedError("its cache holds more than keys and values")
    if config.output_attentions or config.output_hidden_states:
        raise NotServedError("it was asked for attention weights or hidden states")
    if config.prefill_chunk_size is not None or config.is_assistant:
        raise NotServedError("it prefills in chunks, or assists another model")
    return others


def _hold_our_states(model: Module, cache: Any, indices: list[int]) -> bool:
    layers = [states.layer_of(cache, index) for index in indices]
    are_plain = all(each and each.number_of_states == 1 and not each.record_past for each in layers)
    return are_plain and linear_attention_indices(model).issuperset(indices)


def _padding_of(mask: Any, batch: int, length: int) -> Tensor:
    if mask is None:
        return torch.zeros(batch, dtype=torch.int64)
    is_usual = type(mask) is Tensor and mask.shape == (batch, length)
    spans = spans_of(mask.cpu().bool()) if is_usual else None
    if spans is None or (spans[:, 1] != length).any():
        raise NotServedError("its padding is not all on the left")
    return spans[:, 0].long()


class _Generation:
    """Until `leave`, the layers of generate's cache are ours."""

    def __init__(
        self, model: Any, decoders: Decoders, input_ids: Tensor, config: Any, kwargs: Any
    ) -> None:
        from treadle._patch.cache_layers import PromptLayer

        self._signature = signature_of(model)
        self._keyword = next((name for name in _CACHE_KEYWORDS if name in kwargs), "")
        self._cache = kwargs.get(self._keyword)
        self._with_states = _check_call(model, config, self._cache)
        self._steps_left = config.max_length - input_ids.shape[1] - 1
        self.model, self._decoders, self._device = model, decoders, model.device
        self._decoder: Any = decoders.take(self._signature, input_ids.shape[0])
        # Learning of the padding only after the prompt would take a copy of the cache.
        if type(mask := kwargs.get("attention_mask")) is Tensor and not mask.all():
            self._decoder.allow_padding(kept=0)
        # The tokens in the cache.
        self._length = 0
        # Until a step has ended, a hybrid's states are those that the prompt left in the cache.
        self._prompt_length = 0
        self._graph: Graph | None = None
        self._forward: Any = None
        self._stock_layers = self._cache.layers
        stores = (functools.partial(self._store, i) for i in range(len(self._stock_layers)))
        self._cache.layers = [PromptLayer(store) for store in stores]
        for index in self._with_states:
            self._cache.layers[index] = self._stock_layers[index]

    def _wanted_capacity(self) -> int:
        return self._length + min(max(self._steps_left, 1), max(_LEAST_ROOM, self._length // 4))

    def _check_room(self, growth: float) -> None:
        # transformers' cache takes less, above all with a sliding window.
        if growth > 0 and 2 * growth > graphs.memory_of(self._device)[0]:
            raise NotServedError("its cache would take over half of the free memory")

    def _reserve(self, bytes_per_token: float, kept: int) -> None:
        wanted = self._wanted_capacity()
        self._check_room((wanted - self._decoder.capacity) * bytes_per_token)
        self._graph = None
        self._decoder.reserve(wanted, kept)

    def _store(self, index: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if not self._length:
            self._length = self._prompt_length = key.shape[2]
            try:
                layer_bytes = key.nbytes + value.nbytes
                count = len(self._stock_layers) - len(self._with_states)
                self._reserve(count * layer_bytes / self._length, kept=0)
            except NotServedError as error:
                self._decoders.reason = str(error)
                self.leave(fills_cache=False)
                return self._stock_layers[index].update(key, value)
        self._decoder.store(index, key, value)
        return key, value

    def _load_states(self) -> None:
        own = self._decoder.states
        layers = {index: self._stock_layers[index] for index in self._with_states}
        growth = 0 if own else sum(map(states.size_of, layers.values()))
        self._check_room(growth)
        own.update({i: states.copy_layer(layer, own.get(i)) for i, layer in layers.items()})

    def decode(self, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        """The output of `forward(**kwargs)`, or None if that is to run."""
        if (
            self._decoder is None
            or not self._length
            or kwargs.get(self._keyword) is not self._cache
        ):
            return None
        try:
            if self._graph is None or self._length == self._decoder.capacity:
                self._graph = self._find_graph(forward, kwargs)
            cls, logits = self._graph(self._forward, kwargs["input_ids"], kwargs["position_ids"])
        except NotServedError as error:
            self._decoders.reason = str(error)
            self.leave(fills_cache=True)
            return None
        self._length, self._steps_left = self._length + 1, self._steps_left - 1
        return cls(logits=logits, **{self._keyword: self._cache})

    def _find_graph(self, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Graph:
        decoder, keyword, options = self._decoder, self._keyword, dict(kwargs)
        ids, positions, mask, _ = (
            options.pop(name, None)
            for name in ("input_ids", "position_ids", "attention_mask", keyword)
        )
        if ids is None or positions is None or ids.shape != (decoder.batch, 1):
            raise NotServedError("its steps do not take one token and its position")
        for name, value in options.items():
            if not isinstance(value, PRIMITIVES):
                raise NotServedError(f"its steps take {name}")
        padding = _padding_of(mask, decoder.batch, self._length + 1)
        if self._length == decoder.capacity:
            self._reserve(decoder.size_of_heads / decoder.capacity, kept=self._length)
        if padding.any():
            decoder.allow_padding(kept=self._length)
        if self._with_states and self._length == self._prompt_length:
            self._load_states()

        def run(cache: Any, input_ids: Tensor, position_ids: Tensor) -> Any:
            named = {keyword: cache, **options}
            return forward(input_ids=input_ids, position_ids=position_ids, **named)

        graph = decoder.graph_for(self._cache, padding, (*options.items(),), ids, positions)
        graph.step.start(self._length, padding)
        self._forward = run
        return graph

    def leave(self, fills_cache: bool, keeps_decoder: bool = False) -> None:
        decoder, self._decoder, self._graph = self._decoder, None, None
        if decoder is None:
            return
        self._cache.layers = self._stock_layers
        for index in list(decoder.layers) if fills_cache else ():
            pair = decoder.layers[index] if keeps_decoder else decoder.layers.pop(index)
            self._stock_layers[index].update(*(x.by_head[:, :, : self._length] for x in pair))
        for index in (
            self._with_states if fills_cache and self._length > self._prompt_length else ()
        ):
            states.copy_layer(decoder.states[index], self._stock_layers[index])
        if keeps_decoder:
            self._decoders.give_back(decoder, self._signature, self._device)


def replayed_output(model: Module, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    """A decoding step's output from its graph, or None if `forward(model, **kwargs)` is to run."""
    generation = None if torch.compiler.is_compiling() else _thread.generation
    if generation is None or generation.model is not model:
        return None
    return generation.decode(functools.partial(forward, model), kwargs)


def _suit_batch_invariance(cache: Any) -> None:
    """The order of attention's sums counts from the first key, which a sliding cache drops."""
    from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

    if getattr(cache, "is_compileable", False):
        raise UnsupportedError(
            "generate: batch_invariant is set, but a static cache has PyTorch's attention"
        )
    for index, layer in enumerate(getattr(cache, "layers", ())):
        if type(layer) is DynamicSlidingWindowLayer and not layer.get_seq_length():
            cache.layers[index] = DynamicLayer()


def generation_members(stock: Any) -> dict[str, Any]:
    """The methods that the patched class of a head overrides, so that it generates from graphs."""
    if not getattr(getattr(stock, "_sample", None), "__module__", "").startswith("transformers.g"):
        return {}

    def sample(self: Module, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        decoders, generation = DECODERS.setdefault(self, Decoders()), None
        config: Any = kwargs.get("generation_config")
        decoders.reason = ""
        try:
            generation = config and _Generation(self, decoders, input_ids, config, kwargs)
        except NotServedError as error:
            decoders.reason = str(error)
            decoders.drop()
        outer, _thread.generation, result = _thread.generation, generation, None
        try:
            with graphs.generating():
                result = stock._sample(self, input_ids, *args, **kwargs)
            return result
        finally:
            _thread.generation = outer
            if generation is not None:
                # A model in training needs the memory next.
                keeps_decoder = result is not None and not self.training
                generation.leave(isinstance(result, dict), keeps_decoder)

    def prepare_cache(
        self: Module, config: Any, model_kwargs: Any, *args: Any, **named: Any
    ) -> Any:
        result = stock._prepare_cache_for_generation(self, config, model_kwargs, *args, **named)
        for name in _CACHE_KEYWORDS if _policy.is_batch_invariant() else ():
            _suit_batch_invariance(model_kwargs.get(name))
        return result

    def apply(self: Module, *args: Any, **kwargs: Any) -> Any:
        drop_decoders(self)
        return stock._apply(self, *args, **kwargs)

    def train(self: Module, mode: bool = True) -> Any:
        if mode:
            drop_decoders(self)
        return stock.train(self, mode)

    sample.__signature__ = inspect.signature(stock._sample)  # type: ignore[attr-defined]
    return {
        "_sample": sample,
        "_prepare_cache_for_generation": prepare_cache,
        "_apply": apply,
        "train": train,
    }


def why_no_graphs(model: Module) -> str:
    """Why a graph cannot serve the model now, or did not in its latest `generate`, or ""."""
    try:
        signature_of(model)
    except NotServedError as error:
        return str(error)
    reason = DECODERS[model].reason if model in DECODERS else ""
    return reason and f"in its latest call, {reason}"
