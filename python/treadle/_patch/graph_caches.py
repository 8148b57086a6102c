"""A model's caches of keys and values, each with the CUDA graphs that decode over it."""

from __future__ import annotations

import copy
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from treadle._patch import graphs
from treadle._patch.decoding import STEP, Heads, Step
from treadle._patch.graphs import Graph
from treadle._patch.states import size_of

_CAPACITY_MULTIPLE = 32  # Whole pages.
# The most caches that a model keeps, and the most graphs that a cache does.
_MOST_KEPT = 4
# The share of the device's memory that a model's caches may keep between calls.
_KEPT_SHARE = 1 / 8


class Decoder:
    """The keys and values of a batch, for each layer."""

    def __init__(self, batch: int) -> None:
        self.batch, self.capacity, self._allows_padding = batch, 0, False
        self.layers: dict[int, tuple[Heads, Heads]] = {}
        # A hybrid's layers of transformers' own class, whose states a step updates in place.
        self.states: dict[int, Any] = {}
        self._graphs: dict[Any, Graph] = {}

    @property
    def size(self) -> int:
        return self.size_of_heads + sum(map(size_of, self.states.values()))

    @property
    def size_of_heads(self) -> int:
        return sum(each.rows.nbytes for pair in self.layers.values() for each in pair)

    def reserve(self, tokens: int, kept: int) -> None:
        """Makes room for this many tokens a row, and keeps the first `kept`."""
        if tokens > self.capacity:
            self.capacity = -(-tokens // _CAPACITY_MULTIPLE) * _CAPACITY_MULTIPLE
            self._reallocate(kept)

    def allow_padding(self, kept: int) -> None:
        if not self._allows_padding:
            self._allows_padding = True
            self._reallocate(kept)

    def _reallocate(self, kept: int) -> None:
        self._graphs.clear()
        for index in list(self.layers):
            old = self.layers.pop(index)
            if kept:
                self.store(index, *(each.by_head[:, :, :kept] for each in old))

    def store(self, index: int, key: Tensor, value: Tensor) -> None:
        """A layer's first tokens, as [B, heads, S, D]."""
        if index not in self.layers:
            layout = self.capacity, self._allows_padding
            self.layers[index] = Heads(key, *layout), Heads(value, *layout)
        for heads, given in zip(self.layers[index], (key, value), strict=True):
            heads.by_head[:, :, : given.shape[2]] = given

    def graph_for(
        self, cache: Any, padding: Tensor, options: Any, input_ids: Tensor, position_ids: Tensor
    ) -> Graph:
        """`cache` is one of transformers', and `options` the forward's other arguments."""
        from treadle._patch.cache_layers import StepLayer

        key = (bool(padding.any()), options, input_ids.dtype, position_ids.shape)
        if key not in self._graphs:
            if len(self._graphs) == _MOST_KEPT:
                self._graphs.clear()
            step, own = Step(padding, self.capacity, input_ids.device), copy.copy(cache)
            own.layers = [StepLayer(step, self.layers.get(i)) for i in range(len(cache.layers))]
            for index, layer in self.states.items():
                own.layers[index] = layer
            setattr(own, STEP, step)
            self._graphs[key] = Graph(step, own, input_ids, position_ids)
        return self._graphs[key]


@dataclass
class Decoders:
    """One model's decoders that no generation is using, the most recent last."""

    signature: Any = None
    idle: list[Decoder] = field(default_factory=list)
    # Why the latest `generate` did without graphs.
    reason: str = ""
    lock: threading.Lock = field(default_factory=threading.Lock)

    def take(self, signature: Any, batch: int) -> Decoder:
        with self.lock:
            if signature != self.signature:
                self.signature, self.idle = signature, []
            for decoder in self.idle:
                if decoder.batch == batch:
                    self.idle.remove(decoder)
                    return decoder
        return Decoder(batch)

    def give_back(self, decoder: Decoder, signature: Any, device: torch.device) -> None:
        most_bytes = _KEPT_SHARE * graphs.memory_of(device)[1]
        with self.lock:
            if signature == self.signature:
                self.idle.append(decoder)
            while len(self.idle) > _MOST_KEPT or sum(each.size for each in self.idle) > most_bytes:
                del self.idle[0]

    def drop(self) -> None:
        with self.lock:
            self.signature, self.idle = None, []


# Outside the models, so that copies and pickles have none.
DECODERS: weakref.WeakKeyDictionary[Module, Decoders] = weakref.WeakKeyDictionary()


def drop_decoders(model: Module) -> None:
    if model in DECODERS:
        DECODERS[model].drop()
