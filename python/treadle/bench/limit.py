"""The limit: a kernel that moves as many bytes as the work does, and does no more."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from treadle.bench.memory import Memory
from treadle.bench.work import Function, native_call

_SOURCES = 4
_DESTINATIONS = 3


class Split(NamedTuple):
    sources: int
    destinations: int
    bytes_each: int


def splits(read: int, written: int) -> list[Split]:
    """The fewest tensors that match this traffic best, then the most, which some chips prefer."""
    total = read + written
    choices = itertools.product(range(1, _SOURCES + 1), range(_DESTINATIONS + 1))
    mismatch = {pair: abs(pair[1] / sum(pair) - written / total) for pair in choices}
    best = [pair for pair in mismatch if mismatch[pair] == min(mismatch.values())]
    return [
        Split(sources, destinations, max(1, round(total / (sources + destinations) / 16)) * 16)
        for sources, destinations in dict.fromkeys((best[0], best[-1]))
    ]


def probe(split: Split, memory: Memory, in_place: bool) -> Function:
    """After a rewind, the probe's tensors lie where the work's did."""
    source_count, destination_count, size = split
    count = size // memory.dtype.itemsize
    destinations = [memory.empty(count) for _ in range(destination_count)]
    sources = list(destinations) if in_place else []
    sources += [memory.random(count) for _ in range(source_count - len(sources))]
    return native_call(
        "stream_probe",
        *sources,
        *[None] * (_SOURCES - len(sources)),
        *destinations,
        *[None] * (_DESTINATIONS - len(destinations)),
    )
