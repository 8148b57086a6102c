"""Builds the work of `route` and `experts`. Tokens choose their experts evenly, at random."""

from __future__ import annotations

from dataclasses import replace

import torch

import treadle
from treadle.bench import formulas, peers
from treadle.bench.cases import OPERATORS, QUANTIZED_EXPERTS, Shape
from treadle.bench.memory import Memory
from treadle.bench.results import UNQUANTISED
from treadle.bench.work import Builder, Work, first_result, native_call, size_of

# Up to this many tokens to an expert, reading the weights takes longer than the arithmetic does.
_MEMORY_BOUND_TOKENS = 16
# Each product's result is rounded, and so is the activation's.
_ROUNDINGS = 2


def _route(op: str, memory: Memory, shape: Shape) -> Work:
    tokens, count, top_k = shape
    # A row's best logits are distinct in any dtype, or the sides could choose otherwise.
    ranks = torch.rand(tokens, count, device=memory.device).argsort(-1)
    logits = memory.empty(tokens, count).copy_(ranks / -16)
    work = Work(formulas.route, (logits,), treadle.route, options={"top_k": top_k})
    work.bytes_read, work.bytes_written = size_of(logits), 8 * tokens * top_k
    if op == "route":
        return work
    work.formula, work.ours = first_result(work.formula), first_result(work.ours)
    work.differentiated, work.upstream = (0,), (memory.random(tokens, top_k).float(),)
    work.bytes_read, work.bytes_written = work.bytes_moved, size_of(logits)
    return work


def _peer_waits_for_device(memory: Memory) -> bool:
    """Where `grouped_mm` has no kernel, it reads the offsets on the host and cannot be captured."""
    return memory.device.type == "cuda" and (
        memory.dtype != torch.bfloat16
        or torch.cuda.get_device_capability(memory.device)[0] not in (9, 10)
    )


def _experts(op: str, memory: Memory, shape: Shape) -> Work:
    tokens, count, top_k, width, inner = shape
    scores, ids = torch.rand(tokens, count, device=memory.device).topk(top_k)
    # The weights are normal values, so this keeps the sums near 1.
    x = memory.empty(tokens, width).copy_(memory.random(tokens, width) * width**-0.5)
    weights = (scores / scores.sum(-1, keepdim=True)).to(memory.dtype)
    matrices = memory.random(count, 2 * inner, width), memory.random(count, width, inner)
    read = size_of(matrices) // count * len(ids.unique())
    is_memory_bound = tokens * top_k <= _MEMORY_BOUND_TOKENS * count
    waits = _peer_waits_for_device(memory)
    work = Work(
        formulas.experts,
        (x, weights, ids, *matrices),
        treadle.experts,
        bytes_read=read + size_of(x),
        bytes_written=size_of(x),
        flops=6 * tokens * top_k * width * inner,
        precision=_ROUNDINGS * torch.finfo(memory.dtype).eps,
        has_limit=is_memory_bound,
        always_cold=True,
        takes_turns=not (is_memory_bound or waits),
        by_wall_clock=waits,
        peers={
            "eager": formulas.grouped_experts,
            "compile": lambda *inputs: peers.compiled(formulas.grouped_experts)(*inputs),
        },
    )
    if op == "experts_backward":
        work.differentiated, work.upstream = (0, 1, 3, 4), (memory.activations(tokens, width),)
        work.bytes_written += size_of(matrices)
        work.flops *= 2
    return work


def _quantized_experts(op: str, memory: Memory, shape: Shape) -> Work:
    """In groups of 128. The peers, and the other form, multiply the dequantised weights."""
    name, _, format = op.partition("-")
    work = _experts("experts", memory, shape)
    x, weights, ids, *matrices = work.inputs
    stacks = [treadle.quantize(each, format) for each in matrices]
    inputs = x, weights, ids, *(each.dequantize(memory.dtype) for each in stacks)
    stored = [part for each in stacks for part in (each.codes, each.scale, each.zero_point)]
    out, absent = memory.empty(*x.shape), (None, None)  # The biases.
    members = (x, weights, ids, *stored, *absent, out, None, *(each.group for each in stacks))
    return replace(
        work,
        inputs=inputs,
        ours=native_call(name, *members),
        outputs=[out],
        bytes_read=size_of(stored) // shape[1] * len(ids.unique()) + size_of(x),
        other_forms={UNQUANTISED: lambda: treadle.experts(*inputs)},
    )


BUILDERS: dict[str, Builder] = {
    **dict.fromkeys(("route", "route_backward"), _route),
    **dict.fromkeys(("experts", "experts_backward"), _experts),
    **{
        op: _quantized_experts for op, each in OPERATORS.items() if each.family is QUANTIZED_EXPERTS
    },
}
