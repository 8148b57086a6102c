"""Times a call, by the wall clock or by replays of a CUDA graph. Results are in microseconds."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from treadle.bench.hardware import synchronize

# The same call on different buffers.
Calls = Sequence[Callable[[], Any]]
# Takes one more time of a call.
Sampler = Callable[[], float]

_TURNS = 5
_MOST_MICROSECONDS = 2e6  # A side whose calls have taken this long sits out its other turns.
_SAMPLE_SECONDS = 2e-3
_WALL_SECONDS = 40e-3
_GRAPH_BYTES = 5e9
_GRAPH_MILLISECONDS = 3.0
_HIDES_A_LAUNCH_MILLISECONDS = 15.0  # A launch is about a thousandth of this.


class CaptureError(RuntimeError):
    """A capture broke off, which leaves PyTorch's allocator and generator unusable."""


def _clamp(value: float, least: int, most: int) -> int:
    return max(least, min(most, math.ceil(value)))


def _run_rounds(calls: Calls, rounds: int) -> None:
    # Each result is kept until its call comes again. Otherwise a peer that allocates would write
    # every result to the same, cached, memory.
    results: list[Any] = [None] * len(calls)
    numbered = list(enumerate(calls))
    for _ in range(rounds):
        for index, call in numbered:
            results[index] = None
            results[index] = call()


def _seconds(calls: Calls, rounds: int, device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    _run_rounds(calls, rounds)
    synchronize(device)
    return time.perf_counter() - start


def _rounds_of_a_sample(calls: Calls, device: torch.device) -> tuple[int, float]:
    """Enough rounds to time, and their seconds."""
    rounds = 1
    while (seconds := _seconds(calls, rounds, device)) < _SAMPLE_SECONDS:
        rounds *= 4
    return rounds, seconds


def by_wall_clock(calls: Calls, device: torch.device) -> float:
    rounds, first = _rounds_of_a_sample(calls, device)
    count = _clamp(_WALL_SECONDS / first, 3, 15)
    samples = [_seconds(calls, rounds, device) for _ in range(count)]
    return statistics.median(samples) / (rounds * len(calls)) * 1e6


def wall_clock_sampler(calls: Calls, device: torch.device) -> Sampler:
    rounds, _ = _rounds_of_a_sample(calls, device)
    return lambda: _seconds(calls, rounds, device) / (rounds * len(calls)) * 1e6


def in_turns(samplers: Mapping[str, Sampler]) -> dict[str, float]:
    """Each one's median. Every other turn goes backwards, so none always follows the same one."""
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    for turn in range(_TURNS):
        for name in reversed(samples) if turn % 2 else samples:
            if sum(samples[name]) < _MOST_MICROSECONDS:
                samples[name].append(samplers[name]())
    return {name: statistics.median(times) for name, times in samples.items()}


class GraphTimer:
    """For use on a side stream, on which every call has already run once."""

    def __init__(self) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
        self._pool = torch.cuda.graph_pool_handle()
        # Sharing a pool spares each capture its cudaMalloc. This graph keeps the pool alive.
        self._keeper = self._capture([lambda: torch.zeros(1, device="cuda")], 1)

    def _capture(self, calls: Calls, rounds: int) -> torch.cuda.CUDAGraph:
        # torch.cuda.graph would empty the allocator's cache each time.
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        graph.capture_begin(pool=self._pool)
        try:
            _run_rounds(calls, rounds)
        finally:
            try:
                graph.capture_end()
            except RuntimeError as error:
                raise CaptureError(f"cannot be captured: {error.__context__ or error}") from error
        return graph

    def _replay(self, graph: torch.cuda.CUDAGraph, count: int) -> float:
        """The median milliseconds of replays that follow each other without a gap."""
        events = self._events[: count + 1]
        events[0].record()
        for event in events[1:]:
            graph.replay()
            event.record()
        events[-1].synchronize()
        return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events))

    def sampler(self, calls: Calls) -> Sampler:
        """For calls that may take long: the graph holds as many as fill a few milliseconds."""
        _run_rounds(calls, 1)  # The allocator's first requests are slow.
        milliseconds = 1e3 * _seconds(calls, 1, torch.device("cuda"))
        rounds = _clamp(_GRAPH_MILLISECONDS / milliseconds, 1, 20)
        graph = self._capture(calls, rounds)

        def sample() -> float:
            if milliseconds < _HIDES_A_LAUNCH_MILLISECONDS:
                graph.replay()  # The timed replay is launched while this one runs.
            return self._replay(graph, 1) / (rounds * len(calls)) * 1e3

        return sample

    def time(self, calls: Calls, cost_in_bytes: float) -> float:
        """The graph holds 20 to 40 calls. The cost decides, so every column gets as many."""
        rounds = math.ceil(_clamp(_GRAPH_BYTES / cost_in_bytes, 20, 40) / len(calls))
        graph = self._capture(calls, rounds)
        try:
            first = self._replay(graph, 1)  # This one also uploads the graph.
            count = _clamp(_GRAPH_MILLISECONDS / first, 3, len(self._events) - 1)
            milliseconds = self._replay(graph, count)
        finally:
            graph.reset()
        return milliseconds / (rounds * len(calls)) * 1e3
