"""A model's caches of keys and values, each with the CUDA graphs that decode over it."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from treadle._patch.decoding import STEP, Heads, NotServedError, Step
from treadle._patch.states import size_of

_CAPACITY_MULTIPLE = 32  # Whole pages.
# Of one model, and of one cache.
_MOST_KEPT = 4
# What a model's caches may keep between calls, of the device's memory.
_KEPT_SHARE = 1 / 8


class _Generations:
    """During a capture, another thread's random draw or wait for the device would fail."""

    lock, running = threading.Lock(), 0


@contextlib.contextmanager
def generating() -> Iterator[None]:
    with _Generations.lock:
        _Generations.running += 1
    try:
        yield
    finally:
        with _Generations.lock:
            _Generations.running -= 1


@functools.lru_cache(maxsize=32)
def _capture_stream(replaying: torch.cuda.Stream) -> torch.cuda.Stream:
    """torch keeps a cuBLAS workspace for each stream, which graphs on others may not share."""
    return torch.cuda.Stream(replaying.device)


class OuterProductsWithoutCublas(TorchFunctionMode):
    """Older rotary embeddings take an outer product with `@`. That would be a step's only use of
    torch's cuBLAS, whose workspace for the capturing stream takes 32 MiB for good."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (Tensor.matmul, Tensor.__matmul__) and not kwargs and _is_outer_product(*args):
            return (args[0] * args[1]).contiguous()
        return func(*args, **kwargs or {})


def _is_outer_product(left: Tensor, right: Any) -> bool:
    return (
        type(left) is type(right) is Tensor
        and left.dtype == right.dtype == torch.float32
        and min(left.ndim, right.ndim) >= 2
        and left.shape[-1] == right.shape[-2] == 1
        and not torch.is_autocast_enabled(left.device.type)
    )


def record(run: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """Returns what replays `run` and gives its result. Nothing runs now."""
    graph, was_caching = torch.cuda.CUDAGraph(), torch.is_autocast_cache_enabled()
    # `torch.cuda.graph` would also empty the allocator's cache.
    with torch.cuda.stream(_capture_stream(torch.cuda.current_stream(device))):
        # A cast that autocast has kept would not follow its weight.
        torch.set_autocast_cache_enabled(False)
        try:
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                with OuterProductsWithoutCublas():
                    result = run()
            finally:
                graph.capture_end()
        except RuntimeError as error:
            raise NotServedError(f"its capture failed: {str(error).splitlines()[0]}") from error
        finally:
            torch.set_autocast_cache_enabled(was_caching)

    def replay() -> Any:
        graph.replay()
        return result

    return replay


def memory_of(device: torch.device) -> tuple[int, int]:
    """The bytes that a new tensor could have, and all the device's."""
    free, total = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device), total


class Graph:
    """One decoding step. Its first call runs as it is, which also loads the kernels."""

    def __init__(self, step: Step, cache: Any, input_ids: Tensor, position_ids: Tensor) -> None:
        self.step, self._cache = step, cache
        self._inputs = torch.empty_like(input_ids), torch.empty_like(position_ids)
        self._has_run = False
        self._replay: Callable[[], Any] | None = None

    def __call__(self, forward: Callable[..., Any], input_ids: Tensor, position_ids: Tensor) -> Any:
        """`forward` takes a cache and those two."""
        self._inputs[0].copy_(input_ids)
        self._inputs[1].copy_(position_ids)
        if self._replay is not None:
            return self._replay()
        step, arguments = self.step, (self._cache, *self._inputs)

        def run() -> Any:
            output = forward(*arguments)
            step.advance()
            return type(output), output.logits

        with _Generations.lock:
            if self._has_run and _Generations.running == 1:
                self._replay = record(run, input_ids.device)
        result = (self._replay or run)()
        self._has_run = True
        return result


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
    """Those of one model that no generation is using, the most recent last."""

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
        most_bytes = _KEPT_SHARE * memory_of(device)[1]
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
