"""The operators and shapes that each suite measures."""

from __future__ import annotations

import fnmatch
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

Shape = tuple[int, ...]

DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
ITEM_BYTES = {"bf16": 2, "f16": 2, "f32": 4}
LAYOUTS = ("dense", "strided", "unaligned")
SUITES = ("quick", "sweep", "between", "spot", "brief")
# PyTorch's kernels for attention: three back ends of scaled_dot_product_attention, varlen_attn and
# compiled FlexAttention.
ATTENTION_PEERS = ("cudnn", "flash", "efficient", "varlen", "flex")
PEERS = ("eager", "compile", "liger", "flashinfer", "trl", "fla", *ATTENTION_PEERS, "torch_npu")

# On the CPU a suite leaves out larger cases, which would take too long.
_CPU_TENSOR_BYTES = 128 << 20
_CPU_MULTIPLY_ADDS = 1 << 31


@dataclass(frozen=True, eq=False)
class Family:
    """Operators that are measured on the same shapes."""

    axes: tuple[str, ...]  # A leading "..." stands for any further axes.
    example: Shape  # A small shape, for messages and tests.
    quick: Sequence[Shape]
    sweep: Sequence[Shape]
    between: Sequence[Shape] = ()
    spot: Sequence[Shape] = ()
    largest_tensor: Callable[[Shape], int] = math.prod  # In elements.
    multiply_adds: Callable[[Shape], int] | None = None  # Where they decide the time.

    def fits(self, shape: Shape) -> bool:
        if self.axes[0] == "...":
            return len(shape) >= len(self.axes) - 1
        return len(shape) == len(self.axes)


@dataclass(frozen=True)
class Operator:
    """With `inputs` and a formula, an operator needs no more to be benchmarked and tested."""

    family: Family
    # For a case's shape, the shapes of the function's leading arguments. Each gets a gradient.
    inputs: Callable[[Shape], Sequence[Shape]] | None = None
    # Keyword arguments of both the function and its formula.
    options: Mapping[str, object] = field(default_factory=dict)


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
# The inputs and outputs of these models' linear layers.
_QWEN3 = ((1024, 1024), (1024, 2048), (2048, 1024), (1024, 3072), (3072, 1024), (1024, 151936))
_LLAMA3 = ((4096, 1024), (4096, 4096), (4096, 14336), (14336, 4096), (4096, 128256))

ROW = Family(
    ("...", "rows", "width"),
    example=(2, 3, 40),
    quick=[(1, 4096), (128, 2048), (8192, 4096)],
    sweep=[*_grid(_ROWS, _WIDTHS), (262144, 128)],
    between=[*_grid((3, 48, 700, 12000), (320, 1536, 2560, 5120, 8192, 11008)), (200000, 192)],
    spot=[(8, 64), (8, 32768), (1048576, 64), (2048, 32768)],
)
ROTARY = Family(
    ("tokens", "heads", "kv_heads", "head_size"),
    example=(3, 4, 2, 16),
    quick=[(1, 16, 8, 128), (8192, 16, 8, 128)],
    sweep=_grid(_ROWS, [(14, 2, 64), (16, 8, 128), (32, 8, 128), (8, 4, 256)]),
    between=_grid((3, 48, 700, 12000), [(9, 3, 64), (32, 32, 96), (28, 4, 128)]),
    largest_tensor=lambda shape: shape[0] * shape[1] * shape[3],
)
SOFTMAX = Family(
    ("batch", "queries", "keys"),
    example=(2, 5, 8),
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
    example=(2, 32, 24),
    quick=[(1, 1024, 3072), (1, 4096, 14336), (8, 1024, 3072), (512, 1024, 1024)],
    sweep=[
        *_grid((1, 2, 4, 8, 128, 2048), _QWEN3 + _LLAMA3),
        *_grid((16, 32, 64), _QWEN3[:5] + _LLAMA3[:1]),
        *_grid((16384,), [(1024, 4096), (1024, 6144), (3072, 1024)]),
        (8192, 4096, 28672),
    ],
    between=_grid(
        (3, 6, 16, 48, 700),
        [(576, 1536), (1536, 576), (2560, 9728), (9728, 2560), (3584, 4608), (1536, 49152)],
    ),
    largest_tensor=lambda shape: shape[1] * shape[2],
    multiply_adds=math.prod,
)
QUANTIZED = replace(
    LINEAR,
    quick=[(1, 4096, 14336), (64, 1024, 3072)],
    sweep=[
        *_grid((1, 8, 16, 64, 128, 512, 4096), _LLAMA3[2:3]),
        *_grid((1, 16, 64, 512), [_QWEN3[0], *_QWEN3[3:5], _LLAMA3[1], _LLAMA3[3]]),
    ],
)
LINEAR_FP8 = replace(
    LINEAR,
    quick=[(512, 1024, 1024)],
    sweep=_grid((512, 4096), [_QWEN3[3], *_LLAMA3[1:4]]),
    between=[],
)
LINEAR_BACKWARD = Family(
    LINEAR.axes,
    example=(9, 32, 24),
    quick=[(512, 1024, 1024)],
    sweep=_grid((512, 4096), [(1024, 1024), (1024, 3072), (3072, 1024), (4096, 14336)]),
    largest_tensor=LINEAR.largest_tensor,
    multiply_adds=math.prod,
)
# The inputs are a model's width, and the outputs those of its gate or up projection.
MLP = Family(
    LINEAR.axes,
    example=(9, 32, 24),
    quick=[(64, 256, 768), (16384, 1024, 3072)],
    sweep=_grid((2048, 8192, 16384), [(1024, 3072), (4096, 14336)]),
    between=_grid((700, 5000, 12000), [(896, 4864), (2560, 9728)]),
    largest_tensor=lambda shape: max(shape[:2]) * shape[2],
    multiply_adds=math.prod,
)
TILES = Family(
    ("rows", "width"),
    example=(9, 40),
    quick=[(256, 1024), (16384, 3072)],
    sweep=_grid((2048, 8192, 16384), (1024, 3072, 4096, 14336)),
    between=_grid((700, 12000), (576, 2880, 9728)),
)
GEMM = Family(
    ("batch", "rows", "inputs", "outputs"),
    example=(2, 9, 32, 24),
    quick=[(16, 256, 128, 256)],
    sweep=[
        (16, 256, 128, 256),
        (16, 2048, 128, 2048),
        (1, 1024, 1024, 1024),
        (1, 4096, 4096, 4096),
    ],
    largest_tensor=lambda shape: shape[0] * shape[1] * shape[3],
    multiply_adds=math.prod,
)
LOSS = Family(
    ("tokens", "width", "vocabulary"),
    example=(6, 16, 40),
    quick=[(256, 256, 8192), (4096, 1024, 151936)],
    sweep=[(256, 256, 8192), (4096, 1024, 151936), (2048, 4096, 128256)],
    largest_tensor=lambda shape: shape[0] * shape[2],
    multiply_adds=math.prod,
)
ADAM = Family(
    ("layers", "width", "vocabulary"),
    example=(1, 8, 10),
    quick=[(2, 1024, 1024), (28, 1024, 151936)],
    sweep=[(2, 1024, 1024), (28, 1024, 151936)],
    between=[(200, 64, 1000)],
    # All the parameters lie in one buffer, and a layer has 15 squares of the width.
    largest_tensor=lambda shape: (15 * shape[0] * shape[1] + shape[2]) * shape[1],
)
DECODING = Family(
    ("batch", "heads", "kv_heads", "head_size", "length"),
    example=(2, 4, 2, 64, 7),
    quick=[(1, 16, 8, 128, 1024), (8, 32, 8, 128, 4096)],
    sweep=_grid((1, 8), [(heads, 8, 128, n) for heads in (16, 32) for n in (128, 1024, 8192)]),
    between=_grid((1, 3, 32), [(9, 3, 64, 300), (8, 4, 256, 2500)]),
    largest_tensor=lambda shape: shape[0] * math.prod(shape[2:]),
)
ATTENTION = Family(
    ("batch", "length", "heads", "kv_heads", "head_size"),
    example=(2, 24, 4, 2, 16),
    quick=[(1, 256, 8, 4, 128), (8, 2048, 16, 8, 128)],
    sweep=[
        *[(*tokens, 16, 8, 128) for tokens in ((32, 512), (8, 2048), (4, 8192), (1, 16384))],
        (2, 8192, 32, 8, 128),
        *[(*tokens, 32, 8, 64) for tokens in ((32, 512), (8, 2048), (4, 4096), (1, 16384))],
        (4, 4096, 8, 4, 256),
        (4, 4096, 16, 16, 192),
        (1, 1024, 16, 8, 128),
        (1, 2048, 8, 8, 64),
    ],
    between=[
        (4, 300, 9, 3, 64),
        (2, 700, 12, 2, 128),
        (1, 1000, 8, 4, 256),
        (20, 700, 28, 4, 128),
        (5, 3000, 14, 2, 64),
        (1, 12000, 40, 8, 128),
    ],
    largest_tensor=lambda shape: math.prod(shape[:3]) * shape[4],
    multiply_adds=lambda shape: math.prod(shape[:3]) * shape[1] * shape[4],
)
MASKED_ATTENTION = replace(
    ATTENTION,
    sweep=[
        (1, 1024, 8, 4, 128),
        (8, 2048, 16, 8, 128),
        (1, 16384, 16, 8, 128),
        (2, 8192, 32, 8, 64),
    ],
    between=[(2, 700, 12, 2, 128), (3, 3000, 28, 4, 128)],
)
# Eager PyTorch holds every score of these, so they are shorter.
RESCORED_ATTENTION = replace(
    ATTENTION,
    sweep=[(1, 1024, 8, 4, 128), (8, 2048, 16, 8, 128), (1, 4096, 64, 8, 64)],
    between=[(2, 700, 12, 2, 128), (3, 3000, 8, 4, 256)],
)
PAGED = Family(
    (*DECODING.axes, "page_size"),
    example=(2, 4, 2, 64, 7, 4),
    quick=[(4, 16, 8, 128, 1024, 16), (32, 32, 8, 128, 4096, 16)],
    sweep=[
        *[(*sizes, 16) for sizes in ((4, 16, 8, 128, 1024), (1, 32, 8, 128, 131072))],
        *[(batch, 32, 8, 128, 131072 // batch, 16) for batch in (8, 32, 256)],
        (64, 16, 8, 128, 2048, 256),
        (64, 64, 8, 64, 4096, 16),
        (32, 8, 4, 256, 4096, 64),
    ],
    between=[(3, 9, 3, 64, 300, 16), (48, 28, 4, 128, 6000, 32), (100, 40, 8, 128, 1500, 16)],
    largest_tensor=lambda shape: shape[0] * math.prod(shape[2:5]),
)
WRITE_CACHE = Family(
    ("tokens", "kv_heads", "head_size", "page_size"),
    example=(3, 2, 16, 4),
    quick=[(64, 8, 128, 16), (16384, 8, 128, 16)],
    sweep=_grid(_ROWS, [(8, 128, 16)]),
    largest_tensor=lambda shape: math.prod(shape[:3]),
)
EMBEDDING = Family(
    ("tokens", "vocabulary", "width"),
    example=(3, 10, 16),
    quick=[(1, 49152, 1024), (8192, 49152, 1024)],
    sweep=_grid(_ROWS, [(49152, 576), (151936, 1024), (128256, 4096)]),
    largest_tensor=lambda shape: max(shape[:2]) * shape[2],
)
ARGMAX = Family(
    ROW.axes,
    example=(3, 40),
    quick=[(1, 151936), (128, 151936)],
    sweep=[*_grid((1, 8, 128, 1024), (49152, 151936)), (16384, 4096)],
    between=_grid((3, 48), (32000, 262144)),
)
SAMPLE = Family(
    ("rows", "vocabulary"),
    example=(3, 80),
    quick=[(1, 151936), (64, 151936)],
    sweep=_grid((1, 8, 64, 256), (49152, 151936)),
    between=_grid((3, 48), (50257, 262144)),
)
ROUTE = Family(
    ("tokens", "experts", "top_k"),
    example=(5, 8, 2),
    quick=[(1, 128, 8), (8192, 128, 8)],
    sweep=_grid((1, 64, 16384), [(8, 2), (128, 8), (512, 10)]),
)
# The blocks of Qwen3-30B-A3B, Mixtral-8x7B and GPT-OSS-20B.
_BLOCKS = ((128, 8, 2048, 768), (8, 2, 4096, 14336), (32, 4, 2880, 2880))
EXPERTS = Family(
    ("tokens", "experts", "top_k", "width", "inner"),
    example=(9, 4, 2, 32, 16),
    quick=[(128, 16, 2, 512, 256), (8, *_BLOCKS[0]), (16384, *_BLOCKS[0])],
    sweep=[
        *_grid((1, 16, 128, 1024), [(32, 4, 1024, 384)]),
        *_grid((1, 8, 64, 512, 4096, 16384), _BLOCKS),
    ],
    between=_grid((3, 48, 700, 12000), [(512, 10, 2048, 512), (60, 4, 2048, 1408)]),
    largest_tensor=lambda shape: 2 * shape[1] * shape[3] * shape[4],
    multiply_adds=lambda shape: shape[0] * math.prod(shape[2:]),
)
QUANTIZED_EXPERTS = replace(
    EXPERTS,
    quick=[(1, 32, 4, 1024, 384), (8, *_BLOCKS[0])],
    sweep=_grid((1, 4, 16, 64, 2048), [(32, 4, 1024, 384), *_BLOCKS]),
    between=_grid((3, 48), [(60, 4, 2048, 1408)]),
)
_FORMATS = ("int4", "int8", "fp8")
# The layers of Qwen3.5: the heads of the delta rule, and the convolution before it.
_DELTA_HEADS = ((16, 16, 128), (16, 32, 128))
_CONVOLVED = ((6144, 4), (8192, 4))
_PROMPTS = ((1, 128), (1, 512), (1, 2048), (4, 2048), (1, 16384))
_DECODED = ((1, 1), (8, 1), (64, 1))


def _of_sequences(tokens: Iterable[Shape], layers: Iterable[Shape]) -> list[Shape]:
    return [(*some, *layer) for some, layer in itertools.product(tokens, layers)]


def _with_decoding(family: Family, layers: Sequence[Shape]) -> Family:
    return replace(
        family,
        quick=[*_of_sequences(_DECODED[:1], layers[1:]), *family.quick],
        sweep=[*_of_sequences(_DECODED, layers), *family.sweep],
    )


DELTA_RULE = Family(
    ("batch", "length", "key_heads", "heads", "head_size"),
    example=(2, 5, 2, 4, 16),
    quick=_of_sequences([(1, 128), (4, 2048)], _DELTA_HEADS[1:]),
    sweep=_of_sequences(_PROMPTS, _DELTA_HEADS),
    between=_of_sequences([(3, 100), (5, 3000)], [(16, 48, 128), (4, 4, 64)]),
    largest_tensor=lambda shape: shape[0] * max(shape[1], shape[4]) * shape[3] * shape[4],
    multiply_adds=lambda shape: 3 * shape[0] * shape[1] * shape[3] * shape[4] ** 2,
)
CONVOLUTION = Family(
    ("batch", "length", "channels", "taps"),
    example=(2, 5, 24, 4),
    quick=_of_sequences([(1, 128), (4, 2048)], _CONVOLVED[1:]),
    sweep=_of_sequences(_PROMPTS, _CONVOLVED),
    between=_of_sequences([(3, 100), (5, 3000)], [(10240, 4), (2048, 3)]),
    largest_tensor=lambda shape: math.prod(shape[:3]),
)
CALL = Family(ROW.axes, example=(1, 64), quick=[(1, 4096)], sweep=[(1, 4096)])


def _doubled(shape: Shape) -> list[Shape]:
    """A case's shape is the result's, and the one input holds both halves."""
    return [(*shape[:-1], 2 * shape[-1])]


# Each of these is measured forward, and also as NAME_backward on the same shapes.
DIFFERENTIABLE = {
    "rms_norm": Operator(ROW, lambda shape: [shape, shape[-1:]]),
    "add_rms_norm": Operator(ROW, lambda shape: [shape, shape, shape[-1:]]),
    "gemma_rms_norm": Operator(ROW, lambda shape: [shape, shape[-1:]]),
    "gated_rms_norm": Operator(ROW, lambda shape: [shape, shape, shape[-1:]]),
    "silu_and_mul": Operator(ROW, _doubled),
    "swiglu": Operator(ROW, lambda shape: [shape, shape]),
    "gelu_and_mul": Operator(ROW, _doubled),
    "geglu": Operator(ROW, lambda shape: [shape, shape]),
    "rotary_embedding": Operator(ROTARY),
    "apply_rotary": Operator(ROTARY),
    "qk_norm_rotary": Operator(ROTARY),
    "causal_softmax": Operator(SOFTMAX, lambda shape: [shape]),
    "attention": Operator(ATTENTION),
}
# OPERATOR-VARIANT is an operator with options, or on a layout, that have kernels of their own.
_VARIANTS = {
    "silu_and_mul-clamped": Operator(ROW, _doubled),
    "silu_and_mul-alternating": Operator(ROW, lambda shape: [(*shape, 2)]),
    "swiglu-alternating": Operator(ROW, _doubled),
    "rotary_embedding-sections": Operator(ROTARY),
    "rotary_embedding-interleaved_sections": Operator(ROTARY),
    "apply_rotary-interleaved": Operator(ROTARY),
    "qk_norm_rotary-interleaved": Operator(ROTARY),
    "attention-full": Operator(MASKED_ATTENTION),
    "attention-packed": Operator(MASKED_ATTENTION),
    "attention-window": Operator(MASKED_ATTENTION),
    "attention-softcap": Operator(RESCORED_ATTENTION),
    "attention-sinks": Operator(RESCORED_ATTENTION),
}
TILE_WRITERS = {
    "cast_fp8_tiles": Operator(TILES, lambda shape: [shape]),
    "rms_norm_fp8_tiles": Operator(TILES, lambda shape: [shape, shape[1:]]),
    "gated_fp8_tiles": Operator(TILES, lambda shape: [shape] * 2),
    "gated_gradients_fp8_tiles": Operator(TILES, lambda shape: [shape] * 3),
}
OPERATORS = {
    **DIFFERENTIABLE,
    **{f"{op}_backward": entry for op, entry in DIFFERENTIABLE.items()},
    **{op + suffix: entry for suffix in ("", "_backward") for op, entry in _VARIANTS.items()},
    "rms_norm_fp8": DIFFERENTIABLE["rms_norm"],
    "silu_and_mul_fp8": DIFFERENTIABLE["silu_and_mul"],
    "multi_tensor_adam": Operator(ADAM),
    "linear": Operator(LINEAR),
    "linear_backward": Operator(LINEAR_BACKWARD),
    **{f"linear_quantized-{name}": Operator(QUANTIZED) for name in _FORMATS},
    "linear_fp8": Operator(LINEAR_FP8),
    "gemm": Operator(GEMM),
    "gemm_backward": Operator(GEMM),
    **dict.fromkeys(
        ("gated_linear", "gate_up_gradients", "linear_sum", "linear_list"), Operator(MLP)
    ),
    **TILE_WRITERS,
    "linear_cross_entropy": Operator(LOSS),
    "linear_log_probs": Operator(LOSS),
    **dict.fromkeys(("route", "route_backward"), Operator(ROUTE)),
    **dict.fromkeys(("experts", "experts_backward"), Operator(EXPERTS)),
    **{f"experts_quantized-{name}": Operator(QUANTIZED_EXPERTS) for name in _FORMATS},
    "gated_delta_rule": Operator(_with_decoding(DELTA_RULE, _DELTA_HEADS)),
    "gated_delta_rule_backward": Operator(DELTA_RULE),
    "causal_conv1d": Operator(_with_decoding(CONVOLUTION, _CONVOLVED)),
    "causal_conv1d_backward": Operator(CONVOLUTION),
    "decode_attention": Operator(DECODING),
    "paged_attention": Operator(PAGED),
    "paged_attention-fp8": Operator(PAGED),
    "write_cache": Operator(WRITE_CACHE),
    "embedding": Operator(EMBEDDING),
    "argmax": Operator(ARGMAX),
    "sample": Operator(SAMPLE, options={"temperature": 0.7, "top_k": 50, "top_p": 0.9}),
    "sample-top_p": Operator(SAMPLE, options={"temperature": 0.7, "top_p": 0.9}),
    "call": Operator(CALL),
    "call_out": Operator(CALL),
}

# The suite of `treadle report`: a small and a large call of the common operators.
_BRIEF: dict[str, Sequence[Shape]] = {
    **dict.fromkeys(("rms_norm", "add_rms_norm", "silu_and_mul"), ((8, 4096), (4096, 4096))),
    **dict.fromkeys(("rms_norm_backward", "silu_and_mul_backward"), ((4096, 4096),)),
    "apply_rotary": ((8, 32, 8, 128), (4096, 32, 8, 128)),
    **dict.fromkeys(
        ("attention", "attention_backward"), ((1, 256, 8, 4, 128), (2, 2048, 16, 8, 128))
    ),
    "linear": ((8, 4096, 4096), (4096, 4096, 4096)),
}


def document_lengths(tokens: int, context: int) -> list[int]:
    """Log-normal lengths that add up to `tokens`. For a context of 16384 the median is 667."""
    draw, lengths = random.Random(0), []
    while tokens > 0:
        lengths.append(min(tokens, int(draw.lognormvariate(6.5, 0.9) * context / 16384) + 2))
        tokens -= lengths[-1]
    return lengths


def without_variant(op: str) -> str:
    """The name of the C operator."""
    name, dash, variant = op.partition("-")
    return f"{name}_backward" if dash and variant.endswith("_backward") else name


@dataclass(frozen=True)
class Case:
    op: str
    shape: Shape
    dtype: str = "bf16"
    layout: str = "dense"

    @property
    def family(self) -> Family:
        return OPERATORS[self.op].family

    @property
    def is_attention(self) -> bool:
        return self.family.axes == ATTENTION.axes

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
    family = OPERATORS[op].family
    shapes = _BRIEF.get(op, ()) if suite == "brief" else getattr(family, suite)
    yield from (Case(op, shape) for shape in shapes)
    if suite == "sweep" and op == "rms_norm":
        yield from (Case(op, shape, "f32") for shape in _F32_NORMS)
    if suite == "spot" and family is not CALL:
        for shape in family.quick:
            yield Case(op, shape, "f16")
            if family in (ROW, ROTARY, SOFTMAX):
                yield from (Case(op, shape, layout=layout) for layout in LAYOUTS[1:])


def _suits_cpu(case: Case) -> bool:
    if case.family.multiply_adds and case.family.multiply_adds(case.shape) > _CPU_MULTIPLY_ADDS:
        return False
    return case.family.largest_tensor(case.shape) * ITEM_BYTES[case.dtype] <= _CPU_TENSOR_BYTES


def _given_shapes(op: str, shapes: Sequence[Shape]) -> list[Case]:
    family = OPERATORS[op].family
    for shape in shapes:
        if not family.fits(shape):
            raise ValueError(
                f"{op} takes shapes of the form {' x '.join(family.axes)}, "
                f"such as {Case(op, family.example).label}, not {Case(op, shape).label}"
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
    by_default = [op for op, entry in OPERATORS.items() if not sized or entry.family is ROW]
    cases: list[Case] = []
    for op in match_operators(ops) or by_default:
        axes = OPERATORS[op].family.axes
        if widths and axes != ROW.axes:
            raise ValueError(f"{op} takes --shapes {'x'.join(axes)}, not --widths")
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
