"""The speeds that Treadle aims for, and how a run compares."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from treadle.bench import cases
from treadle.bench.cases import PEERS
from treadle.bench.results import EAGER_F32, LIMIT, Environment, Row

_LARGE = 128e6
_ROW_FAMILIES = (cases.ROW, cases.ROTARY, cases.SOFTMAX)


@dataclass(frozen=True)
class Target:
    work: str
    covers: Callable[[Row], bool]
    against: tuple[str, ...]
    least: float  # Treadle's speed over that of the fastest of `against`.
    on_average: bool = False  # The geometric mean must reach it, not every shape.


@dataclass(frozen=True)
class Outcome:
    target: Target
    ratios: list[tuple[float, Row]]  # The worst first.
    unmeasured: int  # Shapes on which Treadle failed.

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(ratio for ratio, _ in self.ratios)

    @property
    def below(self) -> list[tuple[float, Row]]:
        return [each for each in self.ratios if each[0] < self.target.least]

    @property
    def met(self) -> bool:
        reached = self.mean >= self.target.least if self.target.on_average else not self.below
        return reached and not self.unmeasured


def _is_row_operator(row: Row) -> bool:
    return row.case.family in _ROW_FAMILIES


def _is_forward(row: Row) -> bool:
    return _is_row_operator(row) and not row.case.op.endswith("_backward")


def _large_forward(kind: str) -> Callable[[Row], bool]:
    def kind_of(case: cases.Case) -> str:
        if case.layout == "unaligned" or case.shape[-1] % 2:
            return "odd"
        if case.family is cases.SOFTMAX:
            return "softmax"
        return "fp8" if case.op.endswith("_fp8") else "plain"

    return lambda row: _is_forward(row) and row.bytes >= _LARGE and kind_of(row.case) == kind


def _is_large_update(row: Row) -> bool:
    is_backward = _is_row_operator(row) and not _is_forward(row)
    return row.bytes >= _LARGE and (is_backward or row.case.family is cases.ADAM)


def _is_thin_linear(row: Row) -> bool:
    return row.case.op == "linear" and row.case.rows <= 8


def _weight_bytes(row: Row) -> int:
    return cases.LINEAR.largest_tensor(row.case.shape) * cases.ITEM_BYTES[row.case.dtype]


def _is_large_product(row: Row) -> bool:
    is_product = row.case.family in (cases.LINEAR, cases.LINEAR_BACKWARD, cases.GEMM)
    return is_product and row.case.shape[-3] >= 128


def _is_large_cpu_product(row: Row) -> bool:
    return _is_large_product(row) or row.case.family is cases.LOSS


_GPU = (
    Target("forward, from 128 MB", _large_forward("plain"), (LIMIT,), 0.95),
    Target("forward, from 128 MB, odd or unaligned", _large_forward("odd"), (LIMIT,), 0.80),
    Target("causal softmax, from 128 MB", _large_forward("softmax"), (LIMIT,), 0.85),
    Target("fp8, from 128 MB", _large_forward("fp8"), (LIMIT,), 0.90),
    Target(
        "forward, up to 128 rows",
        lambda row: _is_forward(row) and row.case.rows <= 128,
        PEERS,
        1.4,
        on_average=True,
    ),
    Target("backward and Adam, from 128 MB", _is_large_update, (LIMIT,), 0.85),
    Target(
        "linear, 1 to 8 rows, weights up to 16 MB",
        lambda row: _is_thin_linear(row) and _weight_bytes(row) <= 16 << 20,
        ("eager",),
        1.4,
        on_average=True,
    ),
    Target(
        "linear, 1 to 8 rows, weights above 100 MB",
        lambda row: _is_thin_linear(row) and _weight_bytes(row) > 100e6,
        (LIMIT,),
        0.90,
    ),
    Target("large products", _is_large_product, ("eager",), 0.98),
    Target("a call from Python", lambda row: row.case.op == "call", ("eager",), 1 / 0.6),
    Target("a call with out=", lambda row: row.case.op == "call_out", ("eager",), 1 / 0.4),
    Target("every shape", lambda row: True, PEERS, 1 / 1.03),
)


def _cpu_targets(instruction_set: str) -> tuple[Target, ...]:
    def kind_of(case: cases.Case) -> str:
        if any(word in case.op for word in ("glu", "_and_mul", "softmax")):
            return "exponential"
        return "narrow" if instruction_set == "avx2" and case.dtype != "f32" else "plain"

    def cold(kind: str) -> Callable[[Row], bool]:
        return lambda row: _is_row_operator(row) and row.cold and kind_of(row.case) == kind

    def large_by(provider: str, is_f32: bool | None = None) -> Callable[[Row], bool]:
        return lambda row: (
            _is_large_product(row)
            and ("onednn" in row.provider) == (provider == "onednn")
            and is_f32 in (None, row.case.dtype == "f32")
        )

    return (
        Target("row operators, out of cache", cold("plain"), (LIMIT,), 0.85),
        Target("row operators, out of cache, 16 bits on AVX2", cold("narrow"), (LIMIT,), 0.70),
        Target("row operators, out of cache, exponentials", cold("exponential"), (LIMIT,), 0.50),
        Target("row operators", _is_row_operator, PEERS, 2.0, on_average=True),
        Target("linear, 1 to 8 rows", _is_thin_linear, (LIMIT,), 0.85),
        Target("large products, native, f32", large_by("native", True), ("eager",), 0.80),
        Target("large products, native, 16 bits", large_by("native", False), (EAGER_F32,), 0.80),
        Target("large products, oneDNN", large_by("onednn"), ("eager",), 0.95),
        Target("every other shape", lambda row: not _is_large_cpu_product(row), PEERS, 1 / 1.03),
    )


def assess(environment: Environment, rows: Sequence[Row]) -> list[Outcome]:
    """The outcome of each target for which the rows hold a ratio."""
    targets = _GPU if environment.device == "cuda" else _cpu_targets(environment.instruction_set)
    outcomes = []
    for target in targets:
        covered = [row for row in rows if target.covers(row)]
        ratios = [(ratio, row) for row in covered if (ratio := row.speed_over(*target.against))]
        if ratios:
            ratios.sort(key=lambda each: each[0])
            outcomes.append(Outcome(target, ratios, sum(row.failed for row in covered)))
    return outcomes
