"""Builds the work of the row operators, such as norms and rotations, on outputs made beforehand."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

import treadle
from treadle.bench import formulas
from treadle.bench.cases import OPERATORS, Shape
from treadle.bench.formulas import EPS
from treadle.bench.memory import Memory
from treadle.bench.work import (
    Builder,
    Work,
    native_work,
    random_inputs,
    size_of,
    tensors_in,
    with_options,
)

_ROTARY_POSITIONS = 4096


def _per_row(memory: Memory, shape: Shape) -> torch.Tensor:
    return memory.empty(*shape[:-1], 1, dtype=torch.float32)


def _norm(op: str, memory: Memory, shape: Shape) -> Work:
    inputs, out = random_inputs(op, memory, shape), memory.empty(*shape)
    rest = (None, EPS, 0.0, False) if op == "rms_norm" else (_per_row(memory, shape), EPS)
    return native_work(op, (*inputs, out, *rest), [out], inputs)


def _norm_backward(op: str, memory: Memory, shape: Shape) -> Work:
    dy, (x, weight) = memory.activations(*shape), random_inputs(op, memory, shape)
    outputs = memory.empty(*shape), memory.empty(shape[-1])
    offset = (0.0,) if op == "rms_norm_backward" else ()
    members = (dy, x, weight, formulas.rstd(x), *outputs, *offset)
    return native_work(op, members, outputs, (x, weight), upstream=(dy,))


def _add_norm(op: str, memory: Memory, shape: Shape) -> Work:
    inputs = random_inputs(op, memory, shape)
    outputs = memory.empty(*shape), memory.empty(*shape)
    return native_work(op, (*inputs, *outputs, None, EPS, 0.0, False), outputs, inputs)


def _add_norm_backward(op: str, memory: Memory, shape: Shape) -> Work:
    upstream = memory.activations(*shape), memory.activations(*shape)
    x, residual, weight = inputs = random_inputs(op, memory, shape)
    total = x + residual
    dx, dweight = memory.empty(*shape), memory.empty(shape[-1])
    members = (*upstream, total, weight, formulas.rstd(total), dx, None, dweight, 0.0)
    # The two addends have the same gradient, which is written once.
    return native_work(op, members, (dx, dx, dweight), inputs, upstream=upstream)


def _gated_norm(op: str, memory: Memory, shape: Shape) -> Work:
    inputs = random_inputs(op, memory, shape)
    if not op.endswith("_backward"):
        out = memory.empty(*shape)
        return native_work(op, (*inputs, out, EPS), [out], inputs)
    dy = memory.activations(*shape)
    outputs = [memory.empty(*tensor.shape) for tensor in inputs]
    return native_work(op, (dy, *inputs, *outputs, EPS), outputs, inputs, upstream=(dy,))


def _gated(op: str, memory: Memory, shape: Shape) -> Work:
    inputs = random_inputs(op, memory, shape)
    if op.startswith("swiglu-alternating"):
        inputs = inputs[0][..., 1::2], inputs[0][..., ::2]
    elif op.startswith("silu_and_mul-alternating"):
        shape = (*shape, 1)
    dim = (-1,) if "_and_mul" in op else ()
    exact = (False,) if op.startswith(("gelu", "geglu")) else ()
    if not op.endswith("_backward"):
        out = memory.empty(*shape)
        return native_work(op, (*inputs, out, *dim, *exact), [out], inputs)
    dy = memory.activations(*shape)
    outputs = [memory.empty(*tensor.shape) for tensor in inputs]
    members = (dy, *inputs, *outputs, None, *dim, *exact)
    return native_work(op, members, outputs, inputs, upstream=(dy,))


def _clamped(op: str, memory: Memory, shape: Shape) -> Work:
    """With GPT-OSS's options."""
    members = {"limit": 7.0, "alpha_minus_one": 0.702, "up_offset": 1.0}
    return with_options(_gated(op, memory, shape), members, limit=7.0, alpha=1.702, up_offset=1.0)


def _dequantize(result: Any) -> torch.Tensor:
    quantized, scale = result
    return quantized.float() * scale


def _quantized(op: str, memory: Memory, shape: Shape) -> Work:
    outputs = memory.empty(*shape, dtype=torch.float8_e4m3fn), _per_row(memory, shape)
    inputs = random_inputs(op, memory, shape)
    members: tuple[Any, ...]
    if op == "rms_norm_fp8":
        members = (inputs[0], None, inputs[1], None, *outputs, 0, EPS, 0.0)
    else:
        members = (*inputs, None, *outputs, 0)
    return native_work(op, members, outputs, inputs, decode=_dequantize, precision=2**-5)


def _query_and_key(make: Callable[..., torch.Tensor], shape: Shape) -> tuple[torch.Tensor, ...]:
    """[tokens, heads, head_size] twice, each token's heads side by side."""
    tokens, heads, kv_heads, size = shape
    return tuple(make(tokens, n * size).unflatten(1, (n, size)) for n in (heads, kv_heads))


def _rotary_embedding(op: str, memory: Memory, shape: Shape) -> Work:
    tokens, head_size = shape[0], shape[-1]
    positions = torch.arange(tokens, device=memory.device) % _ROTARY_POSITIONS
    if "sections" in op:  # The tokens are an image's patches, 64 to a line.
        positions = torch.stack((positions, positions // 64, positions % 64))
    pair = _query_and_key(memory.activations, shape)
    cache = memory.random(min(tokens, _ROTARY_POSITIONS), head_size)
    outputs = _query_and_key(memory.empty, shape)
    members = (positions, *pair, cache, *outputs, head_size, 0, False, False, False)
    if not op.endswith("_backward"):
        return native_work(op, members, outputs, (positions, *pair, head_size, cache))
    inputs = (positions, *_query_and_key(memory.activations, shape), head_size, cache)
    return native_work(op, members, outputs, inputs, upstream=pair, differentiated=(1, 2))


def _sections(op: str, memory: Memory, shape: Shape) -> Work:
    """For heads of 128, with the sections of Qwen2.5-VL or, interleaved, of Qwen3-VL."""
    pairs, interleaved = shape[-1] // 2, "interleaved" in op
    side = pairs * (5 if interleaved else 6) // 16
    time = pairs - 2 * side
    members = {"time_section": time, "height_section": side, "width_section": side}
    return with_options(
        _rotary_embedding(op, memory, shape),
        {**members, "interleaved_sections": interleaved},
        sections=(time, side, side),
        interleaved_sections=interleaved,
    )


def _apply_rotary(op: str, memory: Memory, shape: Shape) -> Work:
    """`apply_rotary` or `qk_norm_rotary`, on the transposed views that transformers passes."""

    def transposed(make: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(each.unsqueeze(0).transpose(1, 2) for each in _query_and_key(make, shape))

    tokens, head_size = shape[0], shape[-1]
    normed = op.startswith("qk_norm")
    pair, outputs = transposed(memory.activations), transposed(memory.empty)
    weights = [memory.random(head_size) for _ in range(2 if normed else 0)]
    tables = [memory.random(1, tokens, head_size // 2).repeat(1, 1, 2) for _ in range(2)]
    inputs = (*pair, *weights, *tables)
    if op.endswith("_backward"):
        upstream = transposed(memory.activations)
        outputs += tuple(memory.empty(head_size) for _ in weights)
        rest = (*inputs, *outputs, EPS, 0.0) if normed else (*tables, *outputs)
        work = native_work(op, (*upstream, *rest), outputs, inputs, upstream=upstream)
    else:
        settings = (EPS, 0.0, False) if normed else ()
        work = native_work(op, (*inputs, *outputs, *settings), outputs, inputs)
    work.bytes_read -= size_of(tables) // 2  # The second halves repeat the first and are not read.
    return work


def _interleaved(op: str, memory: Memory, shape: Shape) -> Work:
    return with_options(_apply_rotary(op, memory, shape), {"interleaved": True}, interleaved=True)


def _causal_softmax(op: str, memory: Memory, shape: Shape) -> Work:
    batch, queries, keys = shape
    (x,), out = random_inputs(op, memory, shape), memory.empty(*shape)
    # Masked elements are written but never read.
    visible = batch * (queries * keys - queries * (queries - 1) // 2) * x.itemsize
    if op == "causal_softmax":
        return native_work(op, (x, out, 1.0), [out], (x,), bytes_read=visible)
    dy = memory.activations(*shape)
    members = (dy, formulas.causal_softmax(x), out, 1.0)
    return native_work(op, members, [out], (x,), upstream=(dy,), bytes_read=2 * visible)


def _argmax(op: str, memory: Memory, shape: Shape) -> Work:
    x, out = memory.activations(*shape), memory.empty(*shape[:-1], dtype=torch.int64)
    return native_work(op, (x, out), [out], (x,))


def _sample(op: str, memory: Memory, shape: Shape) -> Work:
    logits, out = memory.activations(*shape), memory.empty(*shape[:-1], dtype=torch.int64)
    seeds = torch.arange(len(out), device=out.device)
    options: Any = OPERATORS[op].options

    # The sides draw other numbers, so each is checked for ids that the filters keep.
    def is_kept(ids: Any) -> torch.Tensor:
        (ids,) = tensors_in(ids)
        # An f32 sum may end the nucleus a little later.
        wider = {**options, "top_p": options["top_p"] + 1e-4}
        return (
            formulas.sampled_probabilities(logits, **wider).gather(-1, ids[..., None]) > 0
        ).float()

    work = native_work(op, (logits, seeds, seeds), [out], (logits,), decode=is_kept)
    work.bytes_read = size_of(logits)
    return with_options(work, {**options, "out": out}, **options)


def _embedding(op: str, memory: Memory, shape: Shape) -> Work:
    tokens, vocabulary, width = shape
    ids, table = memory.indices(vocabulary, tokens), memory.random(vocabulary, width)
    out = memory.empty(tokens, width)
    return native_work(op, (ids, table, out), [out], (ids, table), bytes_read=size_of(ids, out))


def _call(op: str, memory: Memory, shape: Shape) -> Work:
    """The public rms_norm, with all that Python adds to it."""
    x, weight, out = memory.activations(*shape), memory.random(shape[-1]), memory.empty(*shape)
    ours = functools.partial(treadle.rms_norm, out=out) if op == "call_out" else treadle.rms_norm
    return Work(
        formulas.rms_norm,
        (x, weight),
        ours,
        bytes_read=size_of(x, weight),
        bytes_written=size_of(out),
        by_wall_clock=True,
    )


def _with_backward(builder: Builder, *ops: str) -> dict[str, Builder]:
    return {op + suffix: builder for op in ops for suffix in ("", "_backward")}


BUILDERS: dict[str, Builder] = {
    "rms_norm": _norm,
    "gemma_rms_norm": _norm,
    "rms_norm_backward": _norm_backward,
    "gemma_rms_norm_backward": _norm_backward,
    "add_rms_norm": _add_norm,
    "add_rms_norm_backward": _add_norm_backward,
    **_with_backward(_gated, "silu_and_mul", "swiglu", "gelu_and_mul", "geglu"),
    **_with_backward(_rotary_embedding, "rotary_embedding"),
    **_with_backward(_apply_rotary, "apply_rotary", "qk_norm_rotary"),
    **_with_backward(_gated_norm, "gated_rms_norm"),
    **_with_backward(
        _clamped, "silu_and_mul-clamped", "silu_and_mul-alternating", "swiglu-alternating"
    ),
    **_with_backward(
        _sections, "rotary_embedding-sections", "rotary_embedding-interleaved_sections"
    ),
    **_with_backward(_interleaved, "apply_rotary-interleaved", "qk_norm_rotary-interleaved"),
    **_with_backward(_causal_softmax, "causal_softmax"),
    "rms_norm_fp8": _quantized,
    "silu_and_mul_fp8": _quantized,
    "argmax": _argmax,
    **dict.fromkeys(("sample", "sample-top_p"), _sample),
    "embedding": _embedding,
    "call": _call,
    "call_out": _call,
}
