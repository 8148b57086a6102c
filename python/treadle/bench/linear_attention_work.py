"""Builds the work of `gated_delta_rule` and `causal_conv1d`, with the options of Qwen3.5.

A forward of one token is a step of decoding, which reads a state and writes a new one.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import treadle
from treadle.bench import check, formulas
from treadle.bench.cases import Shape
from treadle.bench.linear_attention_peers import convolution_peers, delta_rule_peers
from treadle.bench.memory import Memory
from treadle.bench.work import Builder, Work, first_result, size_of

_STRETCH = 64
# A chunked kernel rounds the factors of several products in a row.
_ROUNDINGS = 2


def _in_stretches(*inputs: torch.Tensor, normalize_qk: bool, state: Any) -> torch.Tensor:
    """The formula's output, without keeping each token's state for the backward."""
    outs = []
    for stretch in zip(*(each.split(_STRETCH, 1) for each in inputs), strict=True):
        options = {"normalize_qk": normalize_qk, "state": state}
        out, state = checkpoint(formulas.gated_delta_rule, *stretch, use_reentrant=False, **options)
        outs.append(out)
    return torch.cat(outs, 1)


def _as_backward(work: Work, upstream: torch.Tensor) -> None:
    work.differentiated, work.upstream = range(len(work.inputs)), (upstream,)
    work.bytes_read, work.bytes_written = size_of(work.inputs, upstream), size_of(work.inputs)
    work.flops *= 2


def _delta_rule(op: str, memory: Memory, shape: Shape) -> Work:
    batch, length, key_heads, heads, size = shape
    query, key, value = (
        memory.activations(batch, length, count, size) for count in (key_heads, key_heads, heads)
    )
    # The heads remember from about one token to about a thousand.
    rates = torch.logspace(-3, 0, heads, device=memory.device)
    log_decay = -rates * F.softplus(memory.random(batch, length, heads).float())
    inputs = query, key, value, log_decay, memory.random(batch, length, heads).sigmoid()
    is_decoding = length == 1 and op == "gated_delta_rule"
    state = torch.randn(batch, heads, size, size, device=memory.device) if is_decoding else None
    work = Work(
        formulas.gated_delta_rule,
        inputs,
        treadle.gated_delta_rule,
        options={"normalize_qk": True, "state": state},
        bytes_read=size_of(inputs, state),
        bytes_written=size_of(value, state),
        flops=6 * value.numel() * size,
        precision=_ROUNDINGS * torch.finfo(memory.dtype).eps,
        always_cold=is_decoding,
        takes_turns=not is_decoding,
        peers=delta_rule_peers(state),
    )
    if is_decoding:
        return work
    work.formula, work.ours = first_result(work.formula), first_result(work.ours)
    if op == "gated_delta_rule_backward":
        _as_backward(work, memory.activations(*value.shape))
        work.expected = lambda: work.call_of(_in_stretches, check.to_float32)()
    return work


def _convolution(op: str, memory: Memory, shape: Shape) -> Work:
    batch, length, channels, taps = shape
    x, weight = memory.activations(batch, length, channels), memory.random(channels, taps)
    is_decoding = length == 1 and op == "causal_conv1d"
    state = memory.random(batch, taps - 1, channels) if is_decoding else None
    work = Work(
        first_result(formulas.causal_conv1d),
        (x, weight),
        first_result(treadle.causal_conv1d),
        options={"activation": "silu", "state": state},
        bytes_read=size_of(x, weight, state),
        bytes_written=size_of(x, state),
        always_cold=is_decoding,
        peers=convolution_peers(state),
    )
    if op == "causal_conv1d_backward":
        _as_backward(work, memory.activations(*x.shape))
    return work


BUILDERS: dict[str, Builder] = {
    **dict.fromkeys(("gated_delta_rule", "gated_delta_rule_backward"), _delta_rule),
    **dict.fromkeys(("causal_conv1d", "causal_conv1d_backward"), _convolution),
}
