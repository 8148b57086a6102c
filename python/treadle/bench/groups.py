"""Kinds of work that the report sums up across operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from treadle.bench import cases
from treadle.bench.cases import PEERS
from treadle.bench.results import LIMIT, OURS, UNQUANTISED, Row

_LARGE_BYTES = 128e6
_LARGE_CACHE_BYTES = 256e6


class Group(NamedTuple):
    name: str
    covers: Callable[[Row], bool]
    against: tuple[str, ...]  # Treadle is compared with the fastest of these columns.
    side: str = OURS  # The column that stands for Treadle.


def _is_row_operator(row: Row) -> bool:
    return row.case.family in (cases.ROW, cases.ROTARY, cases.SOFTMAX)


def _is_forward(row: Row) -> bool:
    return _is_row_operator(row) and not row.case.op.endswith("_backward")


def _large_forward(kind: str) -> Callable[[Row], bool]:
    def kind_of(case: cases.Case) -> str:
        if case.layout == "unaligned" or case.shape[-1] % 2:
            return "odd"
        if case.family is cases.SOFTMAX:
            return "softmax"
        return "fp8" if case.op.endswith("_fp8") else "plain"

    return lambda row: _is_forward(row) and row.bytes >= _LARGE_BYTES and kind_of(row.case) == kind


def _is_large_backward_or_adam(row: Row) -> bool:
    is_backward = _is_row_operator(row) and not _is_forward(row)
    return row.bytes >= _LARGE_BYTES and (is_backward or row.case.family is cases.ADAM)


def _is_thin_linear(row: Row) -> bool:
    return row.case.op == "linear" and row.case.rows <= 8


def _is_batched_decoding(row: Row) -> bool:
    return row.case.op == "linear" and 8 < row.case.rows <= 128


def _weight_bytes(row: Row) -> int:
    return cases.LINEAR.largest_tensor(row.case.shape) * cases.ITEM_BYTES[row.case.dtype]


def _is_large_product(row: Row) -> bool:
    is_product = row.case.family in (cases.LINEAR, cases.LINEAR_BACKWARD, cases.GEMM)
    return is_product and row.case.shape[-3] >= 128


def _plain_attention(op: str) -> Callable[[Row], bool]:
    return lambda row: row.case.op == op and row.case.shape[-1] in (64, 128)


def _is_other_attention(row: Row) -> bool:
    name = row.case.op.removesuffix("_backward")
    if name == "attention":
        return row.case.shape[-1] == 256
    return row.case.is_attention and name != "attention-full"


def _large_paged(op: str) -> Callable[[Row], bool]:
    return lambda row: row.case.op == op and row.bytes >= _LARGE_CACHE_BYTES


_ATTENTION_GROUPS = (
    *[
        Group(f"{op}{by}, head sizes 64 and 128", _plain_attention(op), (peer,), side)
        for by, peer, side in (("", "cudnn", OURS), (" by native", "flash", "native"))
        for op in ("attention", "attention_backward")
    ],
    Group("attention: packed, window, cap, sinks or head size 256", _is_other_attention, PEERS),
    Group("paged decoding, from 256 MB", _large_paged("paged_attention"), (LIMIT,)),
    Group("paged decoding in fp8, from 256 MB", _large_paged("paged_attention-fp8"), (LIMIT,)),
    Group("fp8's gain in that", _large_paged("paged_attention-fp8"), (UNQUANTISED,)),
)
GROUPS = (
    Group("row operators", _is_row_operator, PEERS),
    Group("row operators, out of cache", lambda row: _is_row_operator(row) and row.cold, (LIMIT,)),
    Group("forward, up to 128 rows", lambda row: _is_forward(row) and row.case.rows <= 128, PEERS),
    Group("norms, activations and rotations, from 128 MB", _large_forward("plain"), (LIMIT,)),
    Group("causal softmax, from 128 MB", _large_forward("softmax"), (LIMIT,)),
    Group("fp8, from 128 MB", _large_forward("fp8"), (LIMIT,)),
    Group(
        "fp8 tiles, from 128 MB",
        lambda row: row.case.family is cases.TILES and row.bytes >= _LARGE_BYTES,
        (LIMIT,),
    ),
    Group("forward, odd or unaligned, from 128 MB", _large_forward("odd"), (LIMIT,)),
    Group("backward and Adam, from 128 MB", _is_large_backward_or_adam, (LIMIT,)),
    Group(
        "linear, 1 to 8 rows, weights up to 16 MB",
        lambda row: _is_thin_linear(row) and _weight_bytes(row) <= 16 << 20,
        ("eager",),
    ),
    Group(
        "linear, 1 to 8 rows, weights above 100 MB",
        lambda row: _is_thin_linear(row) and _weight_bytes(row) > 100e6,
        (LIMIT,),
    ),
    Group(
        "linear, 9 to 128 rows, weights up to 16 MB",
        lambda row: _is_batched_decoding(row) and _weight_bytes(row) <= 16 << 20,
        ("eager",),
    ),
    Group("products, from 128 rows", _is_large_product, ("eager",)),
    *_ATTENTION_GROUPS,
    Group("every shape", lambda row: True, PEERS),
)
