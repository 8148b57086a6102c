"""Builds the work of the operators on weights or caches: products, the loss, Adam and attention."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import torch

import treadle
from treadle._torch.host_copies import host_copies
from treadle.bench import formulas
from treadle.bench.cases import OPERATORS, QUANTIZED, Shape
from treadle.bench.memory import Memory
from treadle.bench.results import UNQUANTISED
from treadle.bench.work import Builder, Function, Work, native_call, native_work, size_of

# Up to this many rows, reading the weight takes a product longer than the arithmetic does.
_MEMORY_BOUND_ROWS = 8
_HEATING_FLOPS = 3e10  # From here on a GPU slows down while it is timed.
_ADAM_SETTINGS = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.01}
_ADAM_STEP = 1000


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
        return native_work(
            op,
            members,
            outputs,
            (a, b),
            upstream=(dy,),
            flops=2 * flops,
            has_limit=False,
            takes_turns=flops >= _HEATING_FLOPS,
        )
    out = memory.empty(*batch, rows, columns)
    return native_work(
        op,
        (a, b, *absent, out, *settings),
        [out],
        (a, b),
        flops=flops,
        has_limit=rows <= _MEMORY_BOUND_ROWS,
        always_cold=is_linear,
        takes_turns=flops >= _HEATING_FLOPS,
    )


def _quantized_product(op: str, memory: Memory, shape: Shape) -> Work:
    """In groups of 128. The peers, and the other form, multiply the dequantised weight."""
    rows, inner, columns = shape
    name, _, format = op.partition("-")
    weight = treadle.quantize(memory.random(columns, inner), format)
    plain = weight.dequantize(memory.dtype)
    x, out = memory.activations(rows, inner), memory.empty(rows, columns)
    members = (x, weight.codes, weight.scale, weight.zero_point, None)
    flops = 2 * math.prod(shape)
    return Work(
        formulas.linear,
        (x, plain),
        native_call(name, *members, out, weight.group),
        [out],
        bytes_read=size_of(members),
        bytes_written=size_of(out),
        flops=flops,
        has_limit=rows <= _MEMORY_BOUND_ROWS,
        always_cold=True,
        takes_turns=flops >= _HEATING_FLOPS,
        other_forms={UNQUANTISED: lambda: treadle.linear(x, plain)},
    )


def _fp8_product(op: str, memory: Memory, shape: Shape) -> Work:
    """Of a norm's result. The peers widen it, and multiply the dequantised weight."""
    rows, inner, columns = shape
    weight = treadle.quantize(memory.random(columns, inner), "fp8")
    q, scale = formulas.rms_norm_fp8(memory.activations(rows, inner), memory.random(inner))
    flops = 2 * math.prod(shape)
    return Work(
        formulas.linear_fp8,
        (q, scale, weight.dequantize(memory.dtype)),
        lambda q, scale, plain, provider=None: treadle.linear_fp8(
            q, scale, weight, out_dtype=plain.dtype, provider=provider
        ),
        bytes_read=size_of(q, scale, weight.codes, weight.scale),
        bytes_written=rows * columns * memory.dtype.itemsize,
        flops=flops,
        precision=2**-9,  # The tensor cores add FP8 products with fewer bits than f32 has.
        has_limit=False,
        always_cold=True,
        takes_turns=flops >= _HEATING_FLOPS,
    )


def _fused_product(op: str, memory: Memory, shape: Shape) -> Work:
    """One of a gated MLP's three. `linear_sum` is the gradient of the input of gate and up."""
    rows, width, hidden = shape

    def weight(*sizes: int) -> torch.Tensor:
        return memory.random(*sizes) / math.sqrt(width)

    inputs: tuple[Any, ...]
    outputs = [memory.empty(rows, hidden) for _ in range(3)]
    if op == "gated_linear":
        inputs = memory.activations(rows, width), weight(hidden, width), weight(hidden, width)
    elif op == "gate_up_gradients":
        halves = [memory.activations(rows, hidden) for _ in range(2)]
        inputs = memory.activations(rows, width), weight(width, hidden), *halves
    else:
        grads = [memory.activations(rows, hidden) for _ in range(2)]
        inputs = grads, [weight(hidden, width).t() for _ in range(2)]
        outputs = [memory.empty(rows, width)]
    flops = (2 if op == "gate_up_gradients" else 4) * math.prod(shape)
    members = (*inputs, *outputs)
    return native_work(op, members, outputs, inputs, flops=flops, has_limit=False, takes_turns=True)


def _linear_list(op: str, memory: Memory, shape: Shape) -> Work:
    """Queries of the shape's width, and keys and values of a quarter of that."""
    rows, width, of_queries = shape
    widths = of_queries, *[-(-of_queries // 4)] * 2
    weights = [memory.random(each, width) / math.sqrt(width) for each in widths]
    inputs = [memory.activations(rows, width)] * len(widths), weights
    outputs = [memory.empty(rows, each) for each in widths]
    flops = 2 * rows * width * sum(widths)
    members = (*inputs, outputs)
    return native_work(op, members, outputs, inputs, flops=flops, has_limit=False, takes_turns=True)


def _loss(op: str, memory: Memory, shape: Shape) -> Work:
    """The loss and both gradients, by the wall clock since Liger's cannot be captured."""
    tokens, width, vocabulary = shape
    hidden = memory.random(tokens, width) / math.sqrt(width)
    inputs = hidden, memory.random(vocabulary, width), memory.indices(vocabulary, tokens)
    return Work(
        formulas.linear_cross_entropy,
        inputs,
        treadle.linear_cross_entropy,
        options={"reduction": "sum"},  # A mean's gradient would underflow in f16.
        bytes_read=size_of(inputs),
        bytes_written=size_of(inputs[:2]),
        flops=6 * math.prod(shape),
        differentiated=(0, 1),
        has_limit=False,
        by_wall_clock=True,
    )


def _sum_of_log_probs_and_entropies(function: Function) -> Function:
    @functools.wraps(function)  # Its name says which operator is timed.
    def total(*inputs: torch.Tensor, **options: str | None) -> torch.Tensor:
        log_prob, entropy, _ = function(*inputs, **options)
        return (log_prob + entropy).sum()

    return total


_LOG_PROBS_FORMULA = _sum_of_log_probs_and_entropies(formulas.linear_log_probs)


def _log_probs(op: str, memory: Memory, shape: Shape) -> Work:
    """The forward, and both gradients through both results. It is timed as the loss is."""
    return replace(
        _loss(op, memory, shape),
        formula=_LOG_PROBS_FORMULA,
        ours=_sum_of_log_probs_and_entropies(treadle.linear_log_probs),
        options={},
    )


def _qwen3_parameters(layers: int, width: int, vocabulary: int) -> list[Shape]:
    """The shapes of a Qwen3's parameters. (28, 1024, 151936) gives Qwen3-0.6B."""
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
    step = torch.full((), float(_ADAM_STEP), device=memory.device)
    settings = (_ADAM_STEP, *_ADAM_SETTINGS.values(), False, False)
    return native_work(
        op,
        (grad_list, *state, None, None, None, None, None, *settings),
        [tensor for tensors in state for tensor in tensors],
        (*state, grad_list, step),
        options=_ADAM_SETTINGS,
        bytes_read=4 * grads.nbytes,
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
    work = native_work(op, members, [out], (query, *caches), always_cold=True)
    work.ours = functools.partial(work.ours, **host_copies(lengths=lengths))
    return work


BUILDERS: dict[str, Builder] = {
    **dict.fromkeys(("linear", "linear_backward", "gemm", "gemm_backward"), _product),
    **dict.fromkeys(("gated_linear", "gate_up_gradients", "linear_sum"), _fused_product),
    **{op: _quantized_product for op, entry in OPERATORS.items() if entry.family is QUANTIZED},
    "linear_fp8": _fp8_product,
    "linear_list": _linear_list,
    "linear_cross_entropy": _loss,
    "linear_log_probs": _log_probs,
    "multi_tensor_adam": _adam,
    "decode_attention": _decode_attention,
}
