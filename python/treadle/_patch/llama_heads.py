"""Llama's rotation of the heads, with their norms or without, inside an autograd function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from treadle._native import Operator, empty_like
from treadle._patch.norms import HeadNorm, fusable_settings, head_norms
from treadle._torch.functional import Context
from treadle._torch.operators import OPERATORS

_APPLY_ROTARY, _QK_NORM_ROTARY = Operator("apply_rotary"), Operator("qk_norm_rotary")
apply_rotary_backward = OPERATORS["apply_rotary"].backward
qk_norm_rotary_backward = OPERATORS["qk_norm_rotary"].backward

# The order in memory of [B, heads, S, D], where a token's heads lie together.
_TOKEN_MAJOR = (0, 2, 1, 3)


class Rotation(NamedTuple):
    """The weights and `norm` are None without norms."""

    q_weight: Any
    k_weight: Any
    cos: Tensor
    sin: Tensor
    norm: HeadNorm | None
    head_size: int


def llama_norm(norm: Module, dtype: torch.dtype) -> tuple[Tensor, float] | None:
    """Its weight and eps, if it need not be called and rounds as Llama's does."""
    settings = fusable_settings(norm)
    if settings is None:
        return None
    weight, eps, offset, rounds_first = settings
    is_llamas = rounds_first and not offset and weight is not None and weight.dtype == dtype
    return (weight, eps) if is_llamas and weight is not None else None


def llama_rotation(
    attention: Any, steps: Any, form: Any, x: Tensor, tables: Any
) -> Rotation | None:
    """What the attention does to its projections of x, if no module need be called for it."""
    tables = tables or (None, None)
    cos, sin = tables
    batch, length, _ = x.shape
    if not steps.rotates_as_llama(attention, cos, sin, batch, length) or cos.dtype != x.dtype:
        return None
    if form.qk_norm_head_axis is None:
        return Rotation(None, None, cos, sin, None, attention.head_dim)
    norms = head_norms(attention)
    if norms is None or norms[0].dtype != x.dtype:
        return None
    return Rotation(*norms[:2], cos, sin, norms[2], attention.head_dim)


def rotate(
    ctx: Context, query: Tensor, key: Tensor, rotation: Sequence[Any]
) -> tuple[tuple[Tensor, Tensor], tuple[Any, ...]]:
    """Takes a `Rotation`'s fields. Returns the results, and the tensors for the backward."""
    q_weight, k_weight, cos, sin, norm, _ = rotation
    if ctx is not None:
        ctx.head_norm = norm
    rotated = empty_like(query), empty_like(key)
    if norm is None:
        _APPLY_ROTARY(query, key, cos, sin, *rotated)
        return rotated, (cos, sin)
    kept = (query, key, q_weight, k_weight, cos, sin)
    _QK_NORM_ROTARY(*kept, *rotated, *norm)
    return rotated, kept


def by_token(heads: Tensor) -> Tensor:
    """[B, heads, S, D] as [B, S, heads * D]."""
    return heads.transpose(1, 2).flatten(2)


def rotation_gradients(
    ctx: Context, given: Sequence[Tensor], kept: Sequence[Tensor], for_weights: Sequence[bool]
) -> tuple[list[Tensor], Sequence[Tensor | None]]:
    """Turns the gradients of query, key and value into the projections' and the norms'."""
    grads: tuple[Any, ...]
    if ctx.head_norm is None:
        layouts = (_TOKEN_MAJOR, given[0].dtype) * 2
        grads = (*apply_rotary_backward.after(ctx, *given[:2], *kept, *layouts), None, None)
    else:
        options = (*ctx.head_norm[:2], *for_weights)
        grads = qk_norm_rotary_backward.after(ctx, *given[:2], *kept, *options)
    return [by_token(grad) for grad in (*grads[:2], given[2])], grads[2:]
