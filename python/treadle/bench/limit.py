"""The limit: a kernel that moves as many bytes as the work does, and does no more."""

from __future__ import annotations

import itertools

from treadle.bench.memory import Memory
from treadle.bench.work import Function, Work, native_call

_SOURCES = 4
_DESTINATIONS = 3


def split(read: int, written: int) -> tuple[int, int, int]:
    """How many sources and destinations, of how many bytes each, best match this traffic."""
    total = read + written

    def mismatch(counts: tuple[int, int]) -> tuple[float, int]:
        return abs(counts[1] / sum(counts) - written / total), sum(counts)

    choices = itertools.product(range(1, _SOURCES + 1), range(_DESTINATIONS + 1))
    sources, destinations = min(choices, key=mismatch)
    return sources, destinations, max(1, round(total / (sources + destinations) / 16)) * 16


def probe(work: Work, memory: Memory) -> Function:
    """After a rewind, the probe's tensors lie where the work's did."""
    source_count, destination_count, size = split(work.read, work.written)
    count = size // memory.dtype.itemsize
    destinations = [memory.empty(count) for _ in range(destination_count)]
    sources = list(destinations) if work.in_place else []
    sources += [memory.random(count) for _ in range(source_count - len(sources))]
    return native_call(
        "stream_probe",
        *sources,
        *[None] * (_SOURCES - len(sources)),
        *destinations,
        *[None] * (_DESTINATIONS - len(destinations)),
    )
