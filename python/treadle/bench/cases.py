"""The operators and shapes that each suite measures."""

from __future__ import annotations

import fnmatch
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

Shape = tuple[int, ...]

DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
ITEM_BYTES = {"bf16": 2, "f16": 2, "f32": 4}
LAYOUTS = ("dense", "strided", "unaligned")
SUITES = ("quick", "sweep", "between", "spot")
PEERS = ("eager", "compile", "liger", "flashinfer")

_CPU_TENSOR_BYTES = 128 << 20
_CPU_MULTIPLY_ADDS = 1 << 31


@dataclass(frozen=True, eq=False)
class Family:
    """Operators that are measured on the same shapes."""

    axes: tuple[str, ...]  # A leading "..." stands for any further axes.
    quick: Sequence[Shape]
    sweep: Sequence[Shape]
    between: Sequence[Shape] = ()
    spot: Sequence[Shape] = ()
    largest_tensor: Callable[[Shape], int] = math.prod
    is_product: bool = False

    def fits(self, shape: Shape) -> bool:
        if self.axes[0] == "...":
            return len(shape) >= len(self.axes) - 1
        return len(shape) == len(self.axes)


def _grid(rows: Iterable[int], rest: Iterable[int | Shape]) -> list[Shape]:
    tails = [tail if isinstance(tail, tuple) else (tail,) for tail in rest]
    return [(count, *tail) for count, tail in itertools.product(rows, tails)]


_ROWS = (1, 8, 128, 2048, 16384)
_WIDTHS = (128, 896, 1024, 2048, 3584, 4096, 4097, 7168, 16384)
_F32_NORMS = (
    (1, 8, 128),
    (4, 32, 256),
    (1, 16, 4096),
    (4, 32, 2048),
    (8, 256, 2048),
    (8, 256, 4096),
)
_QWEN3 = ((1024, 1024), (1024, 2048), (2048, 1024), (1024, 3072), (3072, 1024), (1024, 151936))
_LLAMA3 = ((4096, 1024), (4096, 4096), (4096, 14336), (14336, 4096), (4096, 128256))

ROW = Family(
    ("...", "rows", "width"),
    quick=[(1, 4096), (128, 2048), (8192, 4096)],
    sweep=[*_grid(_ROWS, _WIDTHS), (262144, 128)],
    between=[*_grid((3, 48, 700, 12000), (320, 1536, 2560, 5120, 8192, 11008)), (200000, 192)],
    spot=[(8, 64), (8, 32768), (1048576, 64), (2048, 32768)],
)
ROTARY = Family(
    ("tokens", "heads", "kv_heads", "head_size"),
    quick=[(1, 16, 8, 128), (8192, 16, 8, 128)],
    sweep=_grid(_ROWS, [(14, 2, 64), (16, 8, 128), (32, 8, 128), (8, 4, 256)]),
    between=_grid((3, 48, 700, 12000), [(9, 3, 64), (32, 32, 96), (28, 4, 128)]),
    largest_tensor=lambda shape: shape[0] * shape[1] * shape[3],
)
SOFTMAX = Family(
    ("batch", "queries", "keys"),
    quick=[(32, 1, 4096), (8, 2048, 2048)],
    sweep=[
        *[(32, 1, keys) for keys in (128, 1024, 4096, 16384)],
        *[(32, side, side) for side in (128, 512, 2048)],
        (4096, 128, 128),
        (32, 128, 4096),
        (4, 4096, 4096),
        (4, 4097, 4097),
        (1, 4096, 16384),
    ],
    between=[(9, 3, 700), (12, 300, 300), (16, 1536, 1536), (8, 1000, 6000)],
    spot=[(16384, 64, 64), (1, 2048, 32768)],
)
LINEAR = Family(
    ("rows", "inputs", "outputs"),
    quick=[(1, 1024, 3072), (1, 4096, 14336), (8, 1024, 3072), (512, 1024, 1024)],
    sweep=_grid((1, 2, 4, 8, 128, 2048), _QWEN3 + _LLAMA3),
    between=_grid((3, 6, 16, 48, 700), [(576, 1536), (1536, 576), (2560, 9728), (1536, 49152)]),
    largest_tensor=lambda shape: shape[1] * shape[2],
    is_product=True,
)
LINEAR_BACKWARD = Family(
    LINEAR.axes,
    quick=[(512, 1024, 1024)],
    sweep=_grid((512, 4096), [(1024, 1024), (1024, 3072), (3072, 1024), (4096, 14336)]),
    largest_tensor=LINEAR.largest_tensor,
    is_product=True,
)
GEMM = Family(
    ("batch", "rows", "inputs", "outputs"),
    quick=[(16, 256, 128, 256)],
    sweep=[
        (16, 256, 128, 256),
        (16, 2048, 128, 2048),
        (1, 1024, 1024, 1024),
        (1, 4096, 4096, 4096),
    ],
    largest_tensor=lambda shape: shape[0] * shape[1] * shape[3],
    is_product=True,
)
LOSS = Family(
    ("tokens", "width", "vocabulary"),
    quick=[(256, 256, 8192), (4096, 1024, 151936)],
    sweep=[(256, 256, 8192), (4096, 1024, 151936), (2048, 4096, 128256)],
    largest_tensor=lambda shape: shape[0] * shape[2],
    is_product=True,
)
ADAM = Family(
    ("layers", "width", "vocabulary"),
    quick=[(2, 1024, 1024), (28, 1024, 151936)],
    sweep=[(2, 1024, 1024), (28, 1024, 151936)],
    between=[(200, 64, 1000)],
    largest_tensor=lambda shape: (15 * shape[0] * shape[1] + shape[2]) * shape[1],
)
ATTENTION = Family(
    ("batch", "heads", "kv_heads", "head_size", "length"),
    quick=[(1, 16, 8, 128, 1024), (8, 32, 8, 128, 4096)],
    sweep=_grid((1, 8), [(heads, 8, 128, n) for heads in (16, 32) for n in (128, 1024, 8192)]),
    between=_grid((1, 3, 32), [(9, 3, 64, 300), (8, 4, 256, 2500)]),
    largest_tensor=lambda shape: shape[0] * math.prod(shape[2:]),
)
EMBEDDING = Family(
    ("tokens", "vocabulary", "width"),
    quick=[(1, 49152, 1024), (8192, 49152, 1024)],
    sweep=_grid(_ROWS, [(49152, 576), (151936, 1024), (128256, 4096)]),
    largest_tensor=lambda shape: max(shape[:2]) * shape[2],
)
ARGMAX = Family(
    ROW.axes,
    quick=[(1, 151936), (128, 151936)],
    sweep=[*_grid((1, 8, 128, 1024), (49152, 151936)), (16384, 4096)],
    between=_grid((3, 48), (32000, 262144)),
)
CALL = Family(ROW.axes, quick=[(1, 4096)], sweep=[(1, 4096)])

_DIFFERENTIABLE = {
    **dict.fromkeys(("rms_norm", "add_rms_norm", "gemma_rms_norm"), ROW),
    **dict.fromkeys(("silu_and_mul", "swiglu", "gelu_and_mul", "geglu"), ROW),
    **dict.fromkeys(("rotary_embedding", "apply_rotary", "qk_norm_rotary"), ROTARY),
    "causal_softmax": SOFTMAX,
}
OPERATORS = {
    **_DIFFERENTIABLE,
    **{f"{op}_backward": family for op, family in _DIFFERENTIABLE.items()},
    "rms_norm_fp8": ROW,
    "silu_and_mul_fp8": ROW,
    "multi_tensor_adam": ADAM,
    "linear": LINEAR,
    "linear_backward": LINEAR_BACKWARD,
    "gemm": GEMM,
    "gemm_backward": GEMM,
    "linear_cross_entropy": LOSS,
    "decode_attention": ATTENTION,
    "embedding": EMBEDDING,
    "argmax": ARGMAX,
    "call": CALL,
    "call_out": CALL,
}


@dataclass(frozen=True)
class Case:
    op: str
    shape: Shape
    dtype: str = "bf16"
    layout: str = "dense"

    @property
    def family(self) -> Family:
        return OPERATORS[self.op]

    @property
    def rows(self) -> int:
        if self.family in (ROW, SOFTMAX, ARGMAX):
            return math.prod(self.shape[:-1])
        return self.shape[0]

    @property
    def label(self) -> str:
        """The shape, with the dtype and layout where they are not the usual ones."""
        unusual = [word for word in (self.dtype, self.layout) if word not in ("bf16", "dense")]
        return " ".join(["x".join(map(str, self.shape)), *unusual])

    def sort_key(self) -> tuple[int, str, str, Shape]:
        return list(OPERATORS).index(self.op), self.dtype, self.layout, self.shape


def match_operators(patterns: Sequence[str]) -> list[str]:
    """The operators that these names or wildcard patterns stand for."""
    for pattern in patterns:
        if not fnmatch.filter(OPERATORS, pattern):
            raise ValueError(f"no operator matches {pattern!r}; known: {', '.join(OPERATORS)}")
    return [op for op in OPERATORS if any(fnmatch.fnmatch(op, each) for each in patterns)]


def _suite_cases(op: str, suite: str) -> Iterator[Case]:
    family = OPERATORS[op]
    yield from (Case(op, shape) for shape in getattr(family, suite))
    if suite == "sweep" and op == "rms_norm":
        yield from (Case(op, shape, "f32") for shape in _F32_NORMS)
    if suite == "spot" and family is not CALL:
        for shape in family.quick:
            yield Case(op, shape, "f16")
            if family in (ROW, ROTARY, SOFTMAX):
                yield from (Case(op, shape, layout=layout) for layout in LAYOUTS[1:])


def _suits_cpu(case: Case) -> bool:
    if case.family.is_product and math.prod(case.shape) > _CPU_MULTIPLY_ADDS:
        return False
    return case.family.largest_tensor(case.shape) * ITEM_BYTES[case.dtype] <= _CPU_TENSOR_BYTES


def _given_shapes(op: str, shapes: Sequence[Shape]) -> list[Case]:
    family = OPERATORS[op]
    for shape in shapes:
        if not family.fits(shape):
            raise ValueError(
                f"{op} takes shapes of the form {' x '.join(family.axes)}, "
                f"not {Case(op, shape).label}"
            )
    return [Case(op, shape) for shape in shapes]


def _resized(case: Case, rows: Sequence[int], widths: Sequence[int]) -> list[Case]:
    tails: Sequence[int | Shape] = widths or [case.shape[1:]]
    shapes = _grid(rows or [case.rows if widths else case.shape[0]], tails)
    return [Case(case.op, shape, case.dtype, case.layout) for shape in shapes]


def select(
    *,
    on_cpu: bool,
    ops: Sequence[str] = (),
    suites: Sequence[str] = ("quick",),
    shapes: Sequence[Shape] = (),
    rows: Sequence[int] = (),
    widths: Sequence[int] = (),
    dtypes: Sequence[str] = (),
    layouts: Sequence[str] = (),
) -> list[Case]:
    """The suites' cases, with any axis that is given in place of the suites' own."""
    sized = bool(shapes or rows or widths)
    if shapes and (rows or widths):
        raise ValueError("give --shapes, or --rows and --widths, but not both")
    names = match_operators(ops) or [op for op in OPERATORS if not sized or OPERATORS[op] is ROW]
    cases: list[Case] = []
    for op in names:
        if widths and OPERATORS[op].axes != ROW.axes:
            raise ValueError(f"{op} takes --shapes {'x'.join(OPERATORS[op].axes)}, not --widths")
        found = _given_shapes(op, shapes) or [c for s in suites for c in _suite_cases(op, s)]
        if rows or widths:
            found = [each for case in found for each in _resized(case, rows, widths)]
        cases += [
            Case(op, case.shape, dtype, layout)
            for case in found
            for dtype in dtypes or [case.dtype]
            for layout in layouts or [case.layout]
        ]
    if on_cpu and not (shapes or (rows and widths)):
        cases = [case for case in cases if _suits_cpu(case)]
    if not cases:
        raise ValueError("these options leave nothing to measure on this device")
    return list(dict.fromkeys(cases))
