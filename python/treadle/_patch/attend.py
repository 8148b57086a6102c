"""Causal `attention` of transformers' [B, heads, S, D], which gives [B, S, heads, Dv].

A small step is bound by the host, so the usual call is one autograd function with the views inside
it. Tracers and autocast get the public operator, which gives the same bits.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from treadle import _policy
from treadle._native import AUTOGRAD, Operator, empty_for_attention, empty_per_head, route
from treadle._ops.attention import attention
from treadle._patch.functions import begin_backward, caller_of
from treadle._torch.functional import Context
from treadle._torch.operators import OPERATORS

_ATTENTION = Operator("attention")
attention_backward = OPERATORS["attention"].backward

# The window, the scale, the cap and the longest sequence, each of which may be None.
Options = tuple[Any, ...]


def _by_token(heads: tuple[Tensor, ...], is_packed: bool) -> list[Tensor]:
    """Views, unless packed rows lie head by head."""
    views = [each.transpose(1, 2) for each in heads]
    return [each.flatten(0, 1) for each in views] if is_packed else views


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        spans: Tensor | None,
        starts: Tensor | None,
        options: Options,
    ) -> Tensor:
        window, scale, softcap, longest = options
        heads = _by_token((query, key, value), starts is not None)
        if starts is None:
            out = rows = empty_for_attention(heads[0], value)
        else:
            out = empty_for_attention(query.transpose(1, 2), value)
            rows = out.flatten(0, 1)
        lse = None if ctx is None else empty_per_head(heads[0])
        numbers = (True, window or 0, scale or 0.0, softcap or 0.0, longest or 0, longest or 0)
        _ATTENTION(*heads, sinks, spans, starts, None, rows, lse, *numbers)
        if ctx is not None:
            ctx.choice, ctx.numbers = (None, _policy.thread.policy), numbers
            ctx.save_for_backward(*heads, sinks, spans, starts, out, lse)
        return out

    @staticmethod
    def backward(ctx: Context, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        begin_backward()
        *inputs, starts, out, lse = ctx.saved_tensors
        grad_out, batch_shape = grad_out.contiguous(), out.shape[:2]
        if starts is not None:
            grad_out, out = grad_out.flatten(0, 1), out.flatten(0, 1)
        *grads, grad_sinks = attention_backward.after(
            ctx, grad_out, *inputs, starts, None, out, lse, *ctx.numbers, ctx.needs_input_grad[3]
        )
        if starts is not None:
            grads = [each.unflatten(0, batch_shape) for each in grads]
        return *[each.transpose(1, 2) for each in grads], grad_sinks, None, None, None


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
) -> Tensor:
    window, scale, softcap, longest = options
    heads = _by_token((query, key, value), starts is not None)
    out = attention(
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
    )
    return out if starts is None else out.unflatten(0, (query.shape[0], query.shape[2]))
