"""Causal `attention` of transformers' [B, heads, S, D], which gives [B, S, heads, Dv].

A small step is bound by the host, so the usual call is one autograd function with the views inside
it. Tracers and autocast get the public operator, which gives the same bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _policy
from treadle._native import AUTOGRAD, Operator, empty_for_attention, empty_per_head, route
from treadle._ops.attention import attention
from treadle._patch.autograd import begin_backward, caller_of
from treadle._patch.npu import is_npu, where_served
from treadle._torch.functional import Context
from treadle._torch.operators import OPERATORS

_ATTENTION = Operator("attention")
attention_backward = OPERATORS["attention"].backward

# The window, the scale, the cap and the longest sequence, each of which may be None.
Options = tuple[Any, ...]


def _by_token(heads: tuple[Tensor, ...], is_packed: bool) -> list[Tensor]:
    """As [B, S, heads, D], or packed as [T, heads, D]. Only packing may need a copy."""
    views = [each.transpose(1, 2) for each in heads]
    return [each.flatten(0, 1) for each in views] if is_packed else views


def run_attention(
    ctx: Context, operator: Operator, arguments: Sequence[Any], *further: Any
) -> tuple[Tensor, tuple[Any, ...]]:
    """`arguments` are those of `attend_directly`. Returns the result, and the tensors to save."""
    query, key, value, sinks, spans, starts, (window, scale, softcap, longest) = arguments
    heads = _by_token((query, key, value), starts is not None)
    if starts is None:
        out = rows = empty_for_attention(heads[0], value)
    else:
        out = empty_for_attention(query.transpose(1, 2), value)
        rows = out.flatten(0, 1)
    lse = None if ctx is None else empty_per_head(heads[0])
    numbers = (True, window or 0, scale or 0.0, softcap or 0.0, longest or 0, longest or 0)
    operator(*heads, sinks, spans, starts, None, rows, lse, *numbers, *further)
    if ctx is not None:
        ctx.choice, ctx.numbers = (None, _policy.thread.policy), numbers
    return out, (*heads, sinks, spans, starts, out, lse)


def attention_gradients(
    ctx: Context, grad_out: Tensor, saved: Sequence[Any], backward: Callable[..., Any] | None = None
) -> tuple[Tensor | None, ...]:
    """A gradient or None for each argument of `attend_directly`."""
    *inputs, starts, out, lse = saved
    batch_shape = out.shape[:2]
    if starts is not None:
        grad_out, out = grad_out.flatten(0, 1), out.flatten(0, 1)
    *grads, grad_sinks = (backward or attention_backward.after)(
        ctx, grad_out, *inputs, starts, None, out, lse, *ctx.numbers, ctx.needs_input_grad[3]
    )
    if starts is not None:
        grads = [each.unflatten(0, batch_shape) for each in grads]
    return *[each.transpose(1, 2) for each in grads], grad_sinks, None, None, None


class _Attend(torch.autograd.Function):
    """Takes the query, key, value, sinks, the keys' spans, the packed starts and the `Options`."""

    @staticmethod
    def forward(ctx: Context, *arguments: Any) -> Tensor:
        out, saved = run_attention(ctx, _ATTENTION, arguments)
        if ctx is not None:
            ctx.save_for_backward(*saved)
        return out

    @staticmethod
    def backward(ctx: Context, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        begin_backward()
        return attention_gradients(ctx, grad_out.contiguous(), ctx.saved_tensors)


attend_directly = caller_of(_Attend)


def can_attend_directly(query: Tensor, key: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
    return (
        not torch.compiler.is_compiling()
        and query.dtype == key.dtype == value.dtype == dtype
        and route(query) <= AUTOGRAD
    )


def attend_through_torch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    spans: Tensor | None,
    starts: Tensor | None,
    options: Options,
    host_starts: Tensor | None = None,
) -> Tensor | None:
    """Calls the public operator. Returns None if an NPU's providers refuse the call."""
    window, scale, softcap, longest = options
    heads = _by_token((query, key, value), starts is not None)
    attend: Any = functools.partial(where_served, attention) if is_npu(query) else attention
    out = attend(
        heads[0],
        heads[1],
        heads[2],
        causal=True,
        scale=scale,
        window=window,
        softcap=softcap,
        sinks=sinks,
        key_spans=spans,
        query_starts=starts,
        max_query=longest,
        max_key=longest,
        host_query_starts=host_starts,
    )
    if starts is None or out is None:
        return out
    return out.unflatten(0, (query.shape[0], query.shape[2]))
