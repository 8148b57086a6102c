"""Checks and times every column of a case."""

from __future__ import annotations

import contextlib
import datetime
import functools
import math
import platform
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

import treadle
from treadle.bench import check, hardware, limit, peers, row_work, timing, weight_work
from treadle.bench.cases import CALL, DTYPES, Case
from treadle.bench.memory import Memory, duplicate
from treadle.bench.results import EAGER_F32, LIMIT, OURS, Environment, Row
from treadle.bench.work import Work

_BUILDERS = row_work.BUILDERS | weight_work.BUILDERS
# Cases that move more than this go round enough buffers to fill the cache four times.
_HOT_BYTES = 17 << 20
_CACHE_FILLS = 4
_MOST_COPIES = 128
_FLOPS_PER_BYTE = 200
# The peers round intermediate values, and must not drop out for that.
_PEER_ALLOWANCE = 4


class Session:
    """Measures cases on one device, inside a `with` block."""

    def __init__(
        self, device: str | None, peer_names: Sequence[str], providers: Sequence[str] = ()
    ) -> None:
        self._device = hardware.find_device(device)
        self._peers = [name for name in peer_names if peers.is_available(name, self._device)]
        self._providers = providers
        self._cache_bytes = hardware.cache_bytes(self._device)
        self._memory: Memory | None = None
        self._graphs: timing.GraphTimer | None = None
        self._stack = contextlib.ExitStack()
        # The column after whose failure this process can use the device no more.
        self.fatal_column: str | None = None

    def __enter__(self) -> Session:
        if self._device.type == "cuda":
            # A backward runs on its forward's stream, so everything runs on the capturing one.
            self._stack.enter_context(torch.cuda.device(self._device))
            self._stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
            self._stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if "compile" in self._peers:
            self._stack.enter_context(peers.compiler_settings())
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def environment(self) -> Environment:
        on_cpu = self._device.type == "cpu"
        return Environment(
            device=self._device.type,
            hardware=hardware.describe(self._device),
            instruction_set=hardware.instruction_set() if on_cpu else "",
            date=datetime.date.today().isoformat(),
            versions={
                "treadle": treadle.__version__,
                "torch": str(torch.__version__),
                **peers.versions(self._peers),
                "python": platform.python_version(),
            },
        )

    def warm(self, case: Case) -> None:
        """Runs the peers once, so that they compile. A failure shows when the case is measured."""
        with contextlib.suppress(Exception):
            work = self._build(case, self._rewound(case))
            is_small = work.read + work.written <= _HOT_BYTES
            for name in self._peers:
                with contextlib.suppress(Exception):
                    # Small cases are enough to load PyTorch's own kernels.
                    if (is_small or name != "eager") and (calls := self._peer_calls(name, [work])):
                        result = calls[0]()
                        if is_small:
                            self._check(work, result, self._expected(work), _PEER_ALLOWANCE)
        work = calls = result = None  # type: ignore[assignment]
        self._release_beyond(1 << 30)

    def measure(self, case: Case, skipped: Collection[str] = ()) -> Row:
        row = Row(case)
        self._attempt(row, OURS, functools.partial(self._fill, row, skipped))
        if self._device.type == "cuda" and not self.fatal_column:
            self._release_beyond(torch.cuda.get_device_properties(self._device).total_memory // 2)
        return row

    def _release_beyond(self, size: int) -> None:
        if self._device.type == "cuda" and torch.cuda.memory_reserved() > size:
            self._memory = self._graphs = None
            torch.cuda.empty_cache()

    def _rewound(self, case: Case) -> Memory:
        dtype = getattr(torch, DTYPES[case.dtype])
        if self._memory is None or self._memory.dtype != dtype:
            self._memory = Memory(self._device, dtype)
        self._memory.rewind(case.layout)
        return self._memory

    def _build(self, case: Case, memory: Memory) -> Work:
        return _BUILDERS[case.op](case.op, memory, case.shape)

    def _fill(self, row: Row, skipped: Collection[str]) -> None:
        case = row.case
        memory = self._rewound(case)
        work = self._build(case, memory)
        row.bytes, row.flops = work.read + work.written, work.flops
        row.cold = work.always_cold or row.bytes > _HOT_BYTES
        copies = math.ceil(_CACHE_FILLS * self._cache_bytes / row.bytes) if row.cold else 1
        works = [work, *(self._build(case, memory) for _ in range(min(copies, _MOST_COPIES) - 1))]
        expected = self._expected(work)
        initial = [tensor.clone() for tensor in work.outputs if work.in_place]

        def peer(name: str) -> None:
            if calls := self._peer_calls(name, works):
                self._check(work, calls[0](), expected, _PEER_ALLOWANCE)
                row.microseconds[name] = self._time(work, calls)

        def ours(column: str) -> None:
            keywords = {} if column == OURS else {"provider": column}
            calls = [functools.partial(each.run, **keywords) for each in works]
            if work.in_place:
                torch._foreach_copy_(list(work.outputs), initial)
            else:
                check.spoil(work.outputs)
            treadle.reset_call_counts()
            try:
                result = calls[0]()
            except treadle.UnsupportedError:
                if column == OURS:
                    raise
                return
            if column == OURS:
                row.provider = "+".join(sorted({key[2] for key in treadle.call_counts()}))
            self._check(work, work.outputs or result, expected, 1)
            row.microseconds[column] = self._time(work, calls)

        def probe(column: str) -> None:
            times = []
            for split in limit.splits(work.read, work.written)[: 2 if row.cold else 1]:
                memory.rewind()
                calls = [limit.probe(split, memory, work.in_place) for _ in works]
                calls[0]()
                times.append(self._time(work, calls))
            row.microseconds[column] = min(times)

        served = treadle.providers("rms_norm" if case.family is CALL else case.op, self._device)
        # The peers come first and the probe last, since those that follow may overwrite.
        columns: dict[str, Callable[[str], None]] = dict.fromkeys(self._peers, peer)
        if self._device.type == "cpu" and not work.has_limit and case.dtype != "f32":
            columns |= {EAGER_F32: peer} if "eager" in columns else {}
        columns |= {name: ours for name in (OURS, *self._providers) if name in (OURS, *served)}
        columns |= {LIMIT: probe} if work.has_limit else {}
        for column, measure in columns.items():
            if column in skipped:
                row.errors[column] = "skipped after a crash on another shape"
            elif not self.fatal_column:
                self._attempt(row, column, functools.partial(measure, column))

    def _attempt(self, row: Row, column: str, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            text = " ".join(str(error).split())[:300]
            is_wrong = isinstance(error, check.WrongResult)
            row.errors[column] = text if is_wrong else f"{type(error).__name__}: {text}"
            if isinstance(error, timing.CaptureError) or not self._device_works():
                self.fatal_column = column

    def _device_works(self) -> bool:
        try:
            if self._device.type == "cuda":
                torch.cuda.synchronize()
        except RuntimeError:
            return False
        return True

    def _peer_calls(self, name: str, works: Sequence[Work]) -> timing.Calls:
        if name == EAGER_F32:
            return [work.call_of(work.formula, check.widen) for work in works]
        peer = peers.find(name, works[0].formula, bool(works[0].gradients))
        if peer is None:
            return []
        prepare = duplicate if peer.overwrites_inputs else None
        return [work.call_of(peer.function, prepare) for work in works]

    def _expected(self, work: Work) -> Any:
        return work.decode(work.call_of(work.formula, check.widen)())

    def _check(self, work: Work, result: Any, expected: Any, allowance: int) -> None:
        rounding = torch.finfo(self._memory.dtype).eps if self._memory else 0.0
        check.check(work.decode(result), expected, max(work.precision, rounding * allowance))

    def _time(self, work: Work, calls: timing.Calls) -> float:
        if self._device.type == "cpu" or work.by_wall_clock:
            return timing.by_wall_clock(calls, self._device)
        self._graphs = self._graphs or timing.GraphTimer()
        return self._graphs.time(calls, max(work.read + work.written, work.flops / _FLOPS_PER_BYTE))
