"""Builds the work of the operators that go through a model's weights or caches."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

import treadle
from treadle.bench import formulas
from treadle.bench.cases import Shape
from treadle.bench.memory import Memory
from treadle.bench.row_work import Builder, backward_work
from treadle.bench.work import Work, native_work, size_of

_STREAMING_ROWS = 8


def _product(op: str, memory: Memory, shape: Shape) -> Work:
    *batch, rows, inner, columns = shape
    is_linear = op.startswith("linear")
    b = memory.random(columns, inner) if is_linear else memory.random(*batch, inner, columns)
    a = memory.activations(*batch, rows, inner)
    flops = 2 * math.prod(shape)
    settings = (False,) if is_linear else (1.0, 0.0, False, False, False)
    absent = (None,) if is_linear else (None, None)  # The bias, and gemm's c.
    if op.endswith("_backward"):
        dy = memory.activations(*batch, rows, columns)
        outputs = memory.empty(*a.shape), memory.empty(*b.shape)
        members = (dy, a, b, *outputs, *absent, *settings)
        return backward_work(op, members, outputs, (a, b), (dy,), flops=2 * flops, has_limit=False)
    out = memory.empty(*batch, rows, columns)
    return native_work(
        op,
        (a, b, *absent, out, *settings),
        [out],
        getattr(formulas, op),
        (a, b),
        flops=flops,
        has_limit=rows <= _STREAMING_ROWS,
        always_cold=is_linear,
    )


def _loss(op: str, memory: Memory, shape: Shape) -> Work:
    """The loss and both gradients, by the wall clock since Liger's cannot be captured."""
    tokens, width, vocabulary = shape
    hidden = memory.random(tokens, width) / math.sqrt(width)
    inputs = hidden, memory.random(vocabulary, width), memory.indices(vocabulary, tokens)

    def run(**provider: Any) -> Any:
        loss = functools.partial(treadle.linear_cross_entropy, reduction="sum", **provider)
        return work.call_of(loss)()

    work = Work(
        formulas.linear_cross_entropy,
        inputs,
        run,
        read=size_of(inputs),
        written=size_of(inputs[:2]),
        flops=6 * math.prod(shape),
        gradients=2,
        has_limit=False,
        by_wall_clock=True,
    )
    return work


def _qwen3_parameters(layers: int, width: int, vocabulary: int) -> list[Shape]:
    """Qwen3-0.6B's, at 28 layers, a width of 1024 and 151936 words."""
    attention = [(2 * width, width), (width, width), (width, width), (width, 2 * width)]
    mlp = [(3 * width, width), (3 * width, width), (width, 3 * width)]
    norms = [(width,), (width,), (128,), (128,)]
    return [(vocabulary, width), *[*attention, *mlp, *norms] * layers, (width,)]


def _adam(op: str, memory: Memory, shape: Shape) -> Work:
    shapes = _qwen3_parameters(*shape)
    sizes = [math.prod(each) for each in shapes]

    def split(flat: torch.Tensor) -> list[torch.Tensor]:
        return [part.view(each) for part, each in zip(flat.split(sizes), shapes, strict=True)]

    grads = memory.random(sum(sizes))
    params = memory.empty(len(grads)).copy_(grads.flip(0))
    exp_avgs = memory.empty(len(grads)).copy_(grads.roll(1))
    exp_avg_sqs = memory.empty(len(grads)).copy_(grads).square_().add_(1)
    state = split(params), split(exp_avgs), split(exp_avg_sqs)
    grad_list = split(grads)
    step = torch.full((), float(formulas.ADAM_STEP), device=memory.device)
    settings = (formulas.ADAM_STEP, *formulas.ADAM.values(), False, False)
    return native_work(
        op,
        (grad_list, *state, None, None, None, None, None, *settings),
        [tensor for tensors in state for tensor in tensors],
        formulas.adam,
        (*state, grad_list, step),
        read=4 * grads.nbytes,
        in_place=True,
    )


def _decode_attention(op: str, memory: Memory, shape: Shape) -> Work:
    batch, heads, kv_heads, head_size, length = shape
    caches = [memory.random(batch, kv_heads, length, head_size) for _ in range(2)]
    # The new entries equal what they replace, so the shared random data stays as it is.
    entries = [cache[:, :, -1].clone(memory_format=torch.contiguous_format) for cache in caches]
    query, out = memory.random(batch, heads, head_size), memory.empty(batch, heads, head_size)
    lengths = torch.full((batch,), length - 1, dtype=torch.int32, device=memory.device)
    members = (query, *entries, *caches, lengths, out, 0.0)
    return native_work(
        op, members, [out], formulas.decode_attention, (query, *caches), always_cold=True
    )


BUILDERS: dict[str, Builder] = {
    **dict.fromkeys(("linear", "linear_backward", "gemm", "gemm_backward"), _product),
    "linear_cross_entropy": _loss,
    "multi_tensor_adam": _adam,
    "decode_attention": _decode_attention,
}
