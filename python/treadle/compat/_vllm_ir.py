"""Implements vLLM's IR operators. vLLM tries its next provider for a call that is declined.

vLLM demands its own operator's names, annotations and defaults of each function here.
"""

import torch
from torch import Tensor

import treadle
from treadle.compat._vllm_support import serves

_PROVIDER = "treadle"


def _serves_norm(op: str, x: Tensor, weight: Tensor | None, variance_size: int | None) -> bool:
    return (
        serves(op, x)
        and variance_size is None
        and (
            weight is None
            # vLLM rounds to the weight's dtype before it multiplies.
            or (weight.shape == x.shape[-1:] and weight.dtype in (x.dtype, torch.float32))
        )
    )


def _rounds_first(x: Tensor, weight: Tensor | None) -> bool:
    return weight is not None and weight.dtype == x.dtype


def supports_rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    return _serves_norm("rms_norm", x, weight, variance_size)


def rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    return treadle.rms_norm(x, weight, epsilon, round_before_weight=_rounds_first(x, weight))


def supports_add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> bool:
    return (
        _serves_norm("add_rms_norm", x, weight, variance_size)
        and x_residual.dtype == x.dtype
        and x_residual.shape == x.shape
    )


def add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    rounds = _rounds_first(x, weight)
    return treadle.add_rms_norm(x, x_residual, weight, epsilon, round_before_weight=rounds)


def add_rms_norm_in_place(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    rounds = _rounds_first(x, weight)
    treadle.add_rms_norm(
        x, x_residual, weight, epsilon, round_before_weight=rounds, out=x, residual_out=x_residual
    )
    return x, x_residual


def _holds_heads(x: Tensor, positions: Tensor, head_size: int) -> bool:
    """Whether it is [..., heads * head_size] or [..., heads, head_size], by the positions' axes."""
    if positions.ndim == 2 and x.shape[:2] != positions.shape:
        return False
    axes = x.ndim - positions.ndim
    return axes == 1 or (axes == 2 and x.shape[-1] == head_size)


def _positions_of(positions: Tensor, query: Tensor) -> Tensor:
    """vLLM lets one axis of positions be longer than the query."""
    return positions[: query.shape[0]] if positions.ndim == 1 else positions


def _empty(like: Tensor) -> Tensor:
    return like.new_empty(like.shape)


def supports_query_rotation(
    positions: Tensor, query: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> bool:
    return (
        serves("rotary_embedding", query, cos_sin_cache)
        and positions.ndim in (1, 2)
        and cos_sin_cache.ndim == 2
        and _holds_heads(query, positions, head_size)
    )


def rotate_query(
    positions: Tensor, query: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> Tensor:
    positions, out = _positions_of(positions, query), _empty(query)
    treadle.rotary_embedding(
        positions, query, None, head_size, cos_sin_cache, is_neox, query_out=out
    )
    return out


def rotate_query_in_place(
    positions: Tensor, query: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> Tensor:
    positions = _positions_of(positions, query)
    treadle.rotary_embedding(positions, query, None, head_size, cos_sin_cache, is_neox)
    return query


def supports_rotation(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> bool:
    return all(
        supports_query_rotation(positions, x, head_size, cos_sin_cache, is_neox)
        for x in (query, key)
    )


def rotate(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> tuple[Tensor, Tensor]:
    positions = _positions_of(positions, query)
    query_out, key_out = _empty(query), _empty(key)
    treadle.rotary_embedding(
        positions,
        query,
        key,
        head_size,
        cos_sin_cache,
        is_neox,
        query_out=query_out,
        key_out=key_out,
    )
    return query_out, key_out


def rotate_in_place(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> tuple[Tensor, Tensor]:
    positions = _positions_of(positions, query)
    treadle.rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox)
    return query, key


# For each of vLLM's operators: its test, its function, and any form that works in place.
IMPLEMENTATIONS = {
    "rms_norm": (supports_rms_norm, rms_norm, None),
    "fused_add_rms_norm": (supports_add_rms_norm, add_rms_norm, add_rms_norm_in_place),
    "rotary_embedding": (supports_rotation, rotate, rotate_in_place),
    "rotary_embedding_query_only": (supports_query_rotation, rotate_query, rotate_query_in_place),
}


def register() -> None:
    from vllm.ir import ops

    for name, (supports, function, in_place) in IMPLEMENTATIONS.items():
        op = getattr(ops, name)
        if _PROVIDER not in op.impls:
            options = {"inplace": True, "functional_impl": function} if in_place else {}
            op.register_impl(_PROVIDER, supports_args=supports, **options)(in_place or function)
    # A graph from vLLM's cache names these without having traced a call.
    treadle.register_torch_ops()
