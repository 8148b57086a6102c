"""Captures a decoding step as a CUDA graph, and replays it."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treadle._patch.decoding import NotServedError, Step


class _Generations:
    """Counts the calls of `generate`. A capture would make another's draw or wait fail."""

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
        """`forward` takes a cache, the ids and the positions."""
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
