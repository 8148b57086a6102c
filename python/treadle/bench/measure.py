"""Checks and times every column of a case."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

import treadle
from treadle import _native
from treadle.bench import (
    attention_work,
    check,
    expert_work,
    hardware,
    limit,
    linear_attention_work,
    peers,
    row_work,
    tile_work,
    timing,
    weight_work,
)
from treadle.bench.cases import DTYPES, Case, without_variant
from treadle.bench.memory import Memory, duplicate
from treadle.bench.results import EAGER_F32, LIMIT, OURS, REFUSED, Environment, Row
from treadle.bench.work import NotServed, Work, public_work

_BUILDERS = {
    **row_work.BUILDERS,
    **weight_work.BUILDERS,
    **attention_work.BUILDERS,
    **tile_work.BUILDERS,
    **expert_work.BUILDERS,
    **linear_attention_work.BUILDERS,
}
# A case that moves more than this is timed out of cache: it cycles through enough copies of its
# tensors to fill the last cache several times.
_LARGEST_CACHED_BYTES = 17 << 20
_CACHE_FILLS = 4
_MOST_COPIES = 128
# About how many operations a GPU does while it moves a byte. It only sizes the CUDA graph.
_FLOPS_PER_BYTE = 200
# The peers round intermediate values, so their results may be this many times further off.
_PEER_ALLOWANCE = 4


def build(case: Case, memory: Memory) -> Work:
    return _BUILDERS.get(case.op, public_work)(case.op, memory, case.shape)


class Session:
    """Measures cases on one device, inside a `with` block."""

    def __init__(
        self, device: str | None, peer_names: Sequence[str], providers: Sequence[str] = ()
    ) -> None:
        self._device = hardware.find_device(device, takes_npu=True)
        self._peers = [name for name in peer_names if peers.is_available(name, self._device)]
        self._providers = providers
        self._cache_bytes = hardware.cache_bytes(self._device)
        self._memory: Memory | None = None
        self._graphs: timing.GraphTimer | None = None
        self._stack = contextlib.ExitStack()
        # Set when a column's failure has left the device unusable in this process.
        self.fatal_column: str | None = None

    def __enter__(self) -> Session:
        if self._device.type == "cuda":
            # A backward runs on its forward's stream, so everything runs on the capturing one.
            self._stack.enter_context(torch.cuda.device(self._device))
            self._stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
            self._stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        elif self._device.type == "npu":
            torch.npu.set_device(self._device)
        if {"compile", "flex"}.intersection(self._peers):
            self._stack.enter_context(peers.compiler_settings())
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def environment(self) -> Environment:
        return hardware.environment(self._device, peers.versions(self._peers))

    def warm(self, case: Case) -> None:
        """Runs the peers once, so that they compile. A failure shows when the case is measured."""
        with contextlib.suppress(Exception):
            work = build(case, self._memory_for(case))
            is_small = work.bytes_moved <= _LARGEST_CACHED_BYTES
            for name in self._peers:
                with contextlib.suppress(Exception):
                    # Small cases are enough to load PyTorch's own kernels.
                    if (is_small or name != "eager") and (calls := self._peer_calls(name, [work])):
                        result = calls[0]()
                        if is_small:
                            self._check(work, result, self._expected(work), _PEER_ALLOWANCE)
        # Drops the last references to the tensors, so that their memory can be freed.
        work = calls = result = None  # type: ignore[assignment]
        self._free_memory_above(1 << 30)

    def measure(self, case: Case, skipped: Collection[str] = ()) -> Row:
        row = Row(case)
        self._attempt(row, OURS, functools.partial(self._fill_row, row, skipped))
        if self._device.type == "cuda" and not self.fatal_column:
            self._free_memory_above(
                torch.cuda.get_device_properties(self._device).total_memory // 2
            )
        return row

    def _free_memory_above(self, size: int) -> None:
        if self._device.type == "cuda" and torch.cuda.memory_reserved() > size:
            self._memory = self._graphs = None
            torch.cuda.empty_cache()

    def _memory_for(self, case: Case) -> Memory:
        dtype = getattr(torch, DTYPES[case.dtype])
        if self._memory is None or self._memory.dtype != dtype:
            self._memory = Memory(self._device, dtype)
        self._memory.rewind(case.layout)
        return self._memory

    def _fill_row(self, row: Row, skipped: Collection[str]) -> None:
        case = row.case
        if self._lacks(without_variant(case.op)):
            # PyTorch may be unable even to make its inputs there.
            raise treadle.UnsupportedError("no provider has this operator")
        memory = self._memory_for(case)
        work = build(case, memory)
        row.bytes, row.flops = work.bytes_moved, work.flops
        if work.takes_turns:  # Arithmetic bounds it, so copies would only lengthen the run.
            row.cold, copies = row.bytes > self._cache_bytes, 1
        else:
            row.cold = work.always_cold or row.bytes > _LARGEST_CACHED_BYTES
            copies = math.ceil(_CACHE_FILLS * self._cache_bytes / row.bytes) if row.cold else 1
        works = [work, *(build(case, memory) for _ in range(min(copies, _MOST_COPIES) - 1))]
        expected = self._expected(work)
        initial = [tensor.clone() for tensor in work.outputs if work.in_place]
        samplers: dict[str, timing.Sampler] = {}

        def time(column: str, calls: timing.Calls) -> None:
            if work.takes_turns:
                samplers[column] = self._sampler(calls)
            else:
                row.microseconds[column] = self._time(work, calls)

        def peer(name: str) -> None:
            with contextlib.suppress(NotServed):
                if calls := self._peer_calls(name, works):
                    self._check(work, calls[0](), expected, _PEER_ALLOWANCE)
                    time(name, calls)

        def other_form(column: str) -> None:
            calls = [each.other_forms[column] for each in works]
            self._check(work, calls[0](), expected, 1)
            time(column, calls)

        def ours(column: str) -> None:
            if work.in_place:
                torch._foreach_copy_(list(work.outputs), initial)
            else:
                check.poison(work.outputs)
            try:
                calls = [each.our_call(None if column == OURS else column) for each in works]
                treadle.reset_call_counts()
                result = calls[0]()
            except treadle.UnsupportedError:
                if column == OURS:
                    raise
                return
            if column == OURS:
                row.provider = "+".join(sorted({key[2] for key in treadle.call_counts()}))
            self._check(work, work.outputs or result, expected, 1)
            time(column, calls)

        def probe(column: str) -> None:
            times = []
            for split in limit.splits(work.bytes_read, work.bytes_written)[: 2 if row.cold else 1]:
                memory.rewind()
                calls = [limit.probe(split, memory, work.in_place) for _ in works]
                calls[0]()
                times.append(self._time(work, calls))
            row.microseconds[column] = min(times)

        # A public function is named as its formula is.
        op = without_variant(case.op) if work.outputs else work.formula.__name__
        served = treadle.providers(op, self._device)
        # The order matters: an in-place operator changes the peers' inputs, and the probe reuses
        # the memory of every tensor.
        columns: dict[str, Callable[[str], None]] = dict.fromkeys(self._peers, peer)
        if self._device.type == "cpu" and not work.has_limit and case.dtype != "f32":
            columns |= {EAGER_F32: peer} if "eager" in columns else {}
        columns |= {name: ours for name in (OURS, *self._providers) if name in (OURS, *served)}
        columns |= dict.fromkeys(work.other_forms, other_form)
        columns |= {LIMIT: probe} if work.has_limit and not self._lacks("stream_probe") else {}
        for column, measure in columns.items():
            if column in skipped:
                row.errors[column] = "skipped after a crash on another shape"
            elif not self.fatal_column:
                self._attempt(row, column, functools.partial(measure, column))
        if not self.fatal_column:
            row.microseconds |= timing.in_turns(samplers)

    def _lacks(self, op: str) -> bool:
        return (
            self._device.type == "npu"
            and op in _native.operator_names()
            and not treadle.providers(op, self._device)
        )

    def _is_refusal(self, error: Exception) -> bool:
        """Only an NPU may refuse a valid call. A reason with "error: " is a failure of CANN."""
        is_unsupported = isinstance(error, treadle.UnsupportedError)
        return self._device.type == "npu" and is_unsupported and "error: " not in str(error)

    def _attempt(self, row: Row, column: str, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            # Providers that lack the operator would crowd out the reason.
            text = re.sub(r"\w+ not implemented: [^.]*\.?", "", str(error))
            text = " ".join(text.split())[:300]
            kind = "" if isinstance(error, check.WrongResult) else f"{type(error).__name__}: "
            row.errors[column] = (REFUSED if self._is_refusal(error) else kind) + text
            if isinstance(error, timing.CaptureError) or not self._device_works():
                self.fatal_column = column

    def _device_works(self) -> bool:
        try:
            hardware.synchronize(self._device)
        except RuntimeError:
            return False
        return True

    def _peer_calls(self, name: str, works: Sequence[Work]) -> timing.Calls:
        if name == EAGER_F32:
            return [work.call_of(work.formula, check.to_float32) for work in works]
        if works[0].peers is not None:
            return [w.call_of(w.peers[name]) for w in works if w.peers and name in w.peers]
        peer = peers.find(name, works[0].formula, bool(works[0].differentiated))
        if peer is None:
            return []
        prepare = duplicate if peer.overwrites_inputs else None
        return [work.call_of(peer.function, prepare) for work in works]

    def _expected(self, work: Work) -> Any:
        return work.decode((work.expected or work.call_of(work.formula, check.to_float32))())

    def _check(self, work: Work, result: Any, expected: Any, allowance: int) -> None:
        rounding = torch.finfo(self._memory.dtype).eps if self._memory else 0.0
        check.check(work.decode(result), expected, max(work.precision, rounding * allowance))

    def _sampler(self, calls: timing.Calls) -> timing.Sampler:
        if self._device.type != "cuda":
            return timing.wall_clock_sampler(calls, self._device)
        self._graphs = self._graphs or timing.GraphTimer()
        return self._graphs.sampler(calls)

    def _time(self, work: Work, calls: timing.Calls) -> float:
        if self._device.type != "cuda" or work.by_wall_clock:
            return timing.by_wall_clock(calls, self._device)
        self._graphs = self._graphs or timing.GraphTimer()
        return self._graphs.time(calls, max(work.bytes_moved, work.flops / _FLOPS_PER_BYTE))
