"""Builds the work of the operators that go through their tensors row by row."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

import treadle
from treadle.bench import formulas
from treadle.bench.cases import Shape
from treadle.bench.memory import Memory
from treadle.bench.work import EPS, Work, native_work, size_of

Builder = Callable[[str, Memory, Shape], Work]

_ROTARY_POSITIONS = 4096


def _per_row(memory: Memory, shape: Shape) -> torch.Tensor:
    return memory.empty(*shape[:-1], 1, dtype=torch.float32)


def _rstd(x: torch.Tensor) -> torch.Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return torch.rsqrt(norm.square() / x.shape[-1] + EPS)


def _forward(op: str, members: Any, outputs: Any, inputs: Any, **details: Any) -> Work:
    return native_work(op, members, outputs, getattr(formulas, op), inputs, **details)


def backward_work(
    op: str, members: Any, outputs: Any, inputs: Any, upstream: Any, **details: Any
) -> Work:
    formula = getattr(formulas, op.removesuffix("_backward"))
    return native_work(
        op, members, outputs, formula, inputs, gradients=len(outputs), upstream=upstream, **details
    )


def _norm(op: str, memory: Memory, shape: Shape) -> Work:
    x, weight, out = memory.activations(*shape), memory.random(shape[-1]), memory.empty(*shape)
    rest = (None, EPS, 0.0, False) if op == "rms_norm" else (_per_row(memory, shape), EPS)
    return _forward(op, (x, weight, out, *rest), [out], (x, weight))


def _norm_backward(op: str, memory: Memory, shape: Shape) -> Work:
    dy, x, weight = memory.activations(*shape), memory.activations(*shape), memory.random(shape[-1])
    outputs = memory.empty(*shape), memory.empty(shape[-1])
    offset = (0.0,) if op == "rms_norm_backward" else ()
    members = (dy, x, weight, _rstd(x), *outputs, *offset)
    return backward_work(op, members, outputs, (x, weight), (dy,))


def _add_norm(op: str, memory: Memory, shape: Shape) -> Work:
    inputs = memory.activations(*shape), memory.activations(*shape), memory.random(shape[-1])
    outputs = memory.empty(*shape), memory.empty(*shape)
    return _forward(op, (*inputs, *outputs, None, EPS, 0.0, False), outputs, inputs)


def _add_norm_backward(op: str, memory: Memory, shape: Shape) -> Work:
    dy, dsum, x, residual = (memory.activations(*shape) for _ in range(4))
    weight, total = memory.random(shape[-1]), x + residual
    dx, dweight = memory.empty(*shape), memory.empty(shape[-1])
    members = (dy, dsum, total, weight, _rstd(total), dx, None, dweight, 0.0)
    return backward_work(op, members, (dx, dx, dweight), (x, residual, weight), (dy, dsum))


def _gated_inputs(op: str, memory: Memory, shape: Shape) -> tuple[torch.Tensor, ...]:
    """The inputs for a result of this shape."""
    if "_and_mul" in op:
        return (memory.activations(*shape[:-1], 2 * shape[-1]),)
    return memory.activations(*shape), memory.activations(*shape)


def _gated(op: str, memory: Memory, shape: Shape) -> Work:
    inputs = _gated_inputs(op, memory, shape)
    dim = (-1,) if "_and_mul" in op else ()
    exact = (False,) if op.startswith("ge") else ()
    if not op.endswith("_backward"):
        out = memory.empty(*shape)
        return _forward(op, (*inputs, out, *dim, *exact), [out], inputs)
    dy = memory.activations(*shape)
    outputs = [memory.empty(*tensor.shape) for tensor in inputs]
    return backward_work(op, (dy, *inputs, *outputs, None, *dim, *exact), outputs, inputs, (dy,))


def _dequantize(result: Any) -> torch.Tensor:
    quantized, scale = result
    return quantized.float() * scale


def _quantized(op: str, memory: Memory, shape: Shape) -> Work:
    outputs = memory.empty(*shape, dtype=torch.float8_e4m3fn), _per_row(memory, shape)
    members: tuple[Any, ...]
    if op == "rms_norm_fp8":
        inputs: Any = memory.activations(*shape), memory.random(shape[-1])
        members = (inputs[0], None, inputs[1], None, *outputs, 0, EPS, 0.0)
    else:
        inputs = _gated_inputs(op, memory, shape)
        members = (*inputs, None, *outputs, 0)
    return _forward(op, members, outputs, inputs, decode=_dequantize, precision=2**-5)


def _query_and_key(make: Callable[..., torch.Tensor], shape: Shape) -> tuple[torch.Tensor, ...]:
    """[tokens, heads, head_size] twice, each token's heads side by side."""
    tokens, heads, kv_heads, size = shape
    return tuple(make(tokens, n * size).unflatten(1, (n, size)) for n in (heads, kv_heads))


def _rotary_embedding(op: str, memory: Memory, shape: Shape) -> Work:
    tokens, head_size = shape[0], shape[-1]
    positions = torch.arange(tokens, device=memory.device) % _ROTARY_POSITIONS
    pair = _query_and_key(memory.activations, shape)
    cache = memory.random(min(tokens, _ROTARY_POSITIONS), head_size)
    outputs = _query_and_key(memory.empty, shape)
    members = (positions, *pair, cache, *outputs, head_size, 0, False, False, False)
    if op == "rotary_embedding":
        return _forward(op, members, outputs, (*pair, positions, cache))
    inputs = (*_query_and_key(memory.activations, shape), positions, cache)
    return backward_work(op, members, outputs, inputs, pair)


def _apply_rotary(op: str, memory: Memory, shape: Shape) -> Work:
    """With the norm or without, on the transposed views that transformers passes."""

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
        work = backward_work(op, (*upstream, *rest), outputs, inputs, upstream)
    else:
        settings = (EPS, 0.0, False) if normed else ()
        work = _forward(op, (*inputs, *outputs, *settings), outputs, inputs)
    work.read -= size_of(tables) // 2  # The second halves repeat the first and are not read.
    return work


def _causal_softmax(op: str, memory: Memory, shape: Shape) -> Work:
    batch, queries, keys = shape
    x, out = memory.activations(*shape), memory.empty(*shape)
    visible = batch * (queries * keys - queries * (queries - 1) // 2) * x.itemsize
    if op == "causal_softmax":
        return _forward(op, (x, out, 1.0), [out], (x,), read=visible)
    dy = memory.activations(*shape)
    members = (dy, formulas.causal_softmax(x), out, 1.0)
    return backward_work(op, members, [out], (x,), (dy,), read=2 * visible)


def _argmax(op: str, memory: Memory, shape: Shape) -> Work:
    x, out = memory.activations(*shape), memory.empty(*shape[:-1], dtype=torch.int64)
    return _forward(op, (x, out), [out], (x,))


def _embedding(op: str, memory: Memory, shape: Shape) -> Work:
    tokens, vocabulary, width = shape
    ids, table = memory.indices(vocabulary, tokens), memory.random(vocabulary, width)
    out = memory.empty(tokens, width)
    return _forward(op, (ids, table, out), [out], (ids, table), read=size_of(ids, out))


def _call(op: str, memory: Memory, shape: Shape) -> Work:
    """The public rms_norm, with all that Python adds to it."""
    x, weight, out = memory.activations(*shape), memory.random(shape[-1]), memory.empty(*shape)
    keywords = {"out": out} if op == "call_out" else {}
    return Work(
        formulas.rms_norm,
        (x, weight),
        functools.partial(treadle.rms_norm, x, weight, EPS, **keywords),
        read=size_of(x, weight),
        written=size_of(out),
        by_wall_clock=True,
    )


def _both_ways(builder: Builder, *ops: str) -> dict[str, Builder]:
    return {op + suffix: builder for op in ops for suffix in ("", "_backward")}


BUILDERS: dict[str, Builder] = {
    "rms_norm": _norm,
    "gemma_rms_norm": _norm,
    "rms_norm_backward": _norm_backward,
    "gemma_rms_norm_backward": _norm_backward,
    "add_rms_norm": _add_norm,
    "add_rms_norm_backward": _add_norm_backward,
    **_both_ways(_gated, "silu_and_mul", "swiglu", "gelu_and_mul", "geglu"),
    **_both_ways(_rotary_embedding, "rotary_embedding"),
    **_both_ways(_apply_rotary, "apply_rotary", "qk_norm_rotary"),
    **_both_ways(_causal_softmax, "causal_softmax"),
    "rms_norm_fp8": _quantized,
    "silu_and_mul_fp8": _quantized,
    "argmax": _argmax,
    "embedding": _embedding,
    "call": _call,
    "call_out": _call,
}
