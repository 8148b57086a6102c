"""The gated delta rule on queries, keys and values that lie side by side in one tensor, `qkv`.

Autograd would join their three gradients in one more pass, so the usual call is a function whose
backward writes them in place. Tracers get the public operator, which gives the same bits.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle import _policy
from treadle._arrays import refuse_batched
from treadle._native import Operator
from treadle._ops.linear_attention import gated_delta_rule
from treadle._patch.autograd import begin_backward, caller_of, saved_tensors
from treadle._torch.functional import Context

_RULE, _RULE_BACKWARD = Operator("gated_delta_rule"), Operator("gated_delta_rule_backward")


class Sizes(NamedTuple):
    key_heads: int
    heads: int
    key_width: int
    value_width: int

    @property
    def channels(self) -> tuple[int, int, int]:
        """The widths in `qkv` of the queries, the keys and the values."""
        of_keys = self.key_heads * self.key_width
        return of_keys, of_keys, self.heads * self.value_width

    def heads_of(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Views, as [B, S, heads, D]."""
        query, key, value = qkv.split_with_sizes(self.channels, -1)
        tokens = qkv.shape[:2]
        return (
            query.view(*tokens, self.key_heads, self.key_width),
            key.view(*tokens, self.key_heads, self.key_width),
            value.view(*tokens, self.heads, self.value_width),
        )


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, sizes: Sizes, keeps_state: bool, qkv: Tensor, *others: Any
    ) -> tuple[Tensor, Tensor | None]:
        """`others` are the operator's log_decay, beta, state and starts."""
        heads = sizes.heads_of(qkv)
        out, state_out = qkv.new_empty(heads[2].shape), None
        if keeps_state:
            state_out = qkv.new_empty((len(qkv), *sizes[1:]), dtype=torch.float32)
        _RULE(*heads, *others, out, state_out, normalize_qk=True)
        if ctx is not None:
            ctx.sizes, ctx.policy = sizes, _policy.thread.policy
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(qkv, *others)
        return out, state_out

    @staticmethod
    def backward(ctx: Context, grad_out: Any, grad_state_out: Any) -> tuple[Tensor | None, ...]:
        begin_backward()
        qkv, log_decay, beta, state, starts = saved_tensors(ctx, ctx.policy)
        heads = ctx.sizes.heads_of(qkv)
        if grad_out is None:
            grad_out = torch.zeros_like(heads[2])
        refuse_batched("gated_delta_rule_backward", "grad_out", grad_out)
        given = grad_out.contiguous(), grad_state_out
        grad_qkv, *grads = (each.new_empty(each.shape) for each in (qkv, log_decay, beta))
        grads.append(state.new_empty(state.shape) if ctx.needs_input_grad[5] else None)
        inputs, of_heads = (*heads, log_decay, beta, state, starts), ctx.sizes.heads_of(grad_qkv)
        with _policy.applied(ctx.policy):
            _RULE_BACKWARD(*given, *inputs, *of_heads, *grads, normalize_qk=True)
        return None, None, grad_qkv, *grads, None


delta_rule_directly = caller_of(_DeltaRule)


def delta_rule_through_torch(
    sizes: Sizes, keeps_state: bool, qkv: Tensor, *others: Any
) -> tuple[Tensor, Tensor | None]:
    log_decay, beta, state, starts = others
    out, state_out = gated_delta_rule(
        *sizes.heads_of(qkv), log_decay, beta, normalize_qk=True, state=state, starts=starts
    )
    return out, state_out if keeps_state else None


def _by_key_head(qkv: Tensor, sizes: Sizes) -> list[Tensor]:
    return [each.unflatten(-1, (sizes.key_heads, -1)) for each in qkv.split(sizes.channels, -1)]


class Ungroup(torch.autograd.Function):
    """Takes a projection that has each key head's query, key, values and gates together.

    Returns `qkv`, and the gates. Each direction copies once.
    """

    @staticmethod
    def forward(ctx: Context, grouped: Tensor, sizes: Sizes) -> tuple[Tensor, Tensor]:
        ctx.sizes, tokens = sizes, grouped.shape[:2]
        widths = [each // sizes.key_heads for each in sizes.channels]
        *parts, gates = grouped.view(*tokens, sizes.key_heads, -1).split([*widths, widths[2]], -1)
        qkv = grouped.new_empty(*tokens, sum(sizes.channels))
        for target, part in zip(_by_key_head(qkv, sizes), parts, strict=True):
            target.copy_(part)
        return qkv, gates.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Context, grad_qkv: Tensor, grad_gates: Tensor) -> tuple[Tensor, None]:
        return torch.cat((*_by_key_head(grad_qkv, ctx.sizes), grad_gates), -1).flatten(2), None
