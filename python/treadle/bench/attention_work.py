"""Builds the work of attention over whole sequences, and over a cache in pages."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import treadle
from treadle._torch.host_copies import host_copies
from treadle.bench import attention_blocks, attention_peers, formulas
from treadle.bench.cases import OPERATORS, Case, Shape, document_lengths, without_variant
from treadle.bench.memory import Memory
from treadle.bench.results import UNQUANTISED
from treadle.bench.work import Builder, Work, native_call, native_work, size_of

_WINDOW = 1024  # Gemma 3's.
_SOFTCAP = 50.0  # Gemma 2's.
# DeepSeek's values are narrower than its keys.
_VALUE_SIZES = {192: 128}
# The backward has five products to the forward's two.
_BACKWARD_COST = 2.5
# A power of two, so that every dtype holds the cache's values exactly.
_FP8_SCALE = 2.0**-4


def _scores_seen(lengths: Sequence[int], causal: bool, window: int | None) -> int:
    if not causal:
        return sum(length * length for length in lengths)
    spans = [(length, min(length, window or length)) for length in lengths]
    return sum(length * span - span * (span - 1) // 2 for length, span in spans)


def _attention(op: str, memory: Memory, shape: Shape) -> Work:
    """As in training: the forward of every side keeps what its backward needs."""
    batch, length, heads, kv_heads, head_size = shape
    variant = op.removesuffix("_backward").partition("-")[2]
    value_size = _VALUE_SIZES.get(head_size, head_size)
    lengths, tokens = [length] * batch, [batch, length]
    options: dict[str, Any] = {"causal": variant != "full"}
    if variant == "packed":
        lengths, tokens = document_lengths(batch * length, length), [batch * length]
        starts = [0, *itertools.accumulate(lengths)]
        options["query_starts"] = torch.tensor(starts, dtype=torch.int32, device=memory.device)
    elif variant == "window":
        options["window"] = max(1, min(_WINDOW, length // 4))
    elif variant == "softcap":
        options["softcap"] = _SOFTCAP
    inputs = {
        "query": memory.random(*tokens, heads, head_size),
        "key": memory.random(*tokens, kv_heads, head_size),
        "value": memory.random(*tokens, kv_heads, value_size),
        **({"sinks": memory.random(heads)} if variant == "sinks" else {}),
    }
    out = memory.empty(*tokens, heads, value_size)
    lse = memory.empty(*tokens, heads, dtype=torch.float32)
    hints = dict.fromkeys(("max_query", "max_key"), max(lengths) if variant == "packed" else 0)
    members = inputs | options | hints | {"out": out, "lse": lse}
    members |= host_copies(query_starts=options.get("query_starts"))
    forward = functools.partial(native_call("attention"), **members)
    peers = attention_peers.peers_for(inputs["query"], options, lengths, "sinks" in inputs)
    blocks = functools.partial(attention_blocks.attend, **inputs, **options, dtype=torch.float32)
    scores = heads * _scores_seen(lengths, options["causal"], options.get("window"))
    work = Work(
        peers["eager"],
        tuple(each.detach().requires_grad_() for each in inputs.values()),
        forward,
        [out],
        bytes_read=size_of(*inputs.values()),
        bytes_written=size_of(out, lse),
        flops=2 * scores * (head_size + value_size),
        has_limit=False,
        takes_turns=True,
        expected=blocks,
        peers=peers,
    )
    if op.endswith("_backward"):
        forward()
        grad_out = memory.random(*out.shape)
        gradients = {f"grad_{name}": memory.empty(*each.shape) for name, each in inputs.items()}
        backward = native_call(without_variant(op))
        work.ours = functools.partial(backward, grad_out=grad_out, **members, **gradients)
        work.outputs, work.upstream = list(gradients.values()), (grad_out,)
        work.differentiated = range(len(inputs))
        work.bytes_read, work.bytes_written = work.bytes_moved + out.nbytes, work.bytes_read
        work.flops = round(_BACKWARD_COST * work.flops)
        work.expected = lambda: blocks(grad_out=grad_out)[1:]
    return work


def _paged_attention(op: str, memory: Memory, shape: Shape) -> Work:
    """One new token for each sequence, whose pages lie in random order."""
    batch, heads, kv_heads, head_size, length, page_size = shape
    device, pages = memory.device, -(-length // page_size)
    query, out = memory.random(batch, heads, head_size), memory.empty(batch, heads, head_size)
    caches = [memory.random(batch * pages, page_size, kv_heads, head_size) for _ in range(2)]
    table = torch.randperm(batch * pages, dtype=torch.int32, device=device).view(batch, pages)
    lengths = torch.full((batch,), length, dtype=torch.int32, device=device)
    scales, other_forms = {}, {}
    if op.endswith("-fp8"):
        scale = torch.full((1,), _FP8_SCALE, device=device)
        scales = {"key_scale": scale, "value_scale": scale}
        caches = [(cache / _FP8_SCALE).to(torch.float8_e4m3fn) for cache in caches]
        keys, values = (cache.to(memory.dtype).mul_(_FP8_SCALE) for cache in caches)
        other_forms[UNQUANTISED] = lambda: treadle.paged_attention(
            query, keys, values, table, lengths
        )
    call = native_call("paged_attention", query, *caches, table, lengths)
    cached = 2 * batch * length * kv_heads * head_size * caches[0].itemsize
    return Work(
        formulas.paged_attention,
        (query, *caches, table, length),
        functools.partial(call, out=out, **scales, **host_copies(lengths=lengths)),
        [out],
        options=scales,
        bytes_read=cached + size_of(query, table, lengths),
        bytes_written=out.nbytes,
        always_cold=True,
        other_forms=other_forms,
    )


def _write_cache(op: str, memory: Memory, shape: Shape) -> Work:
    tokens, kv_heads, head_size, page_size = shape
    pages = -(-tokens // page_size)
    new = [memory.activations(tokens, kv_heads, head_size) for _ in range(2)]
    caches = [memory.empty(pages, page_size, kv_heads, head_size) for _ in range(2)]
    slots = torch.randperm(pages * page_size, device=memory.device)[:tokens]

    def written(results: Sequence[Tensor]) -> list[Tensor]:
        return [cache.flatten(0, 1)[slots] for cache in results]

    members = (*new, *caches, slots)
    return native_work(op, members, caches, members, bytes_written=size_of(new), decode=written)


BUILDERS: dict[str, Builder] = {
    **{op: _attention for op in OPERATORS if Case(op, ()).is_attention},
    "paged_attention": _paged_attention,
    "paged_attention-fp8": _paged_attention,
    "write_cache": _write_cache,
}
