"""Rotary position embedding: x' = x * cos - y * sin, y' = y * cos + x * sin."""

from typing import Any

from treadle._arrays import Array, DType, check_out_dtype
from treadle._native import Operator, empty_like
from treadle._routing import compiling, route, torch_ops

_ROTARY_EMBEDDING = Operator("rotary_embedding")
_APPLY_ROTARY = Operator("apply_rotary")
_QK_NORM_ROTARY = Operator("qk_norm_rotary")


def rotary_embedding(
    positions: Array,
    query: Array,
    key: Array | None,
    head_size: int,
    cos_sin_cache: Array,
    is_neox: bool = True,
    *,
    rotary_dim: int | None = None,
    query_out: Array | None = None,
    key_out: Array | None = None,
    pre_gathered: bool = False,
    inverse: bool = False,
    provider: str | None = None,
) -> tuple[Array, Array | None]:
    """Rotates query and key by rows of a table: in place, unless outputs are given.

    Args:
        positions: int32 or int64, [T] or [B, S].
        query, key: [..., heads * head_size] or [..., heads, head_size]. The key may be None.
        cos_sin_cache: [max_position, R]: R/2 cosines, then R/2 sines. Channels from R on pass
            through.
        is_neox: Pairs channels (i, i + R/2), not (2i, 2i + 1).
        rotary_dim: If given, must be R.
        pre_gathered: The cache is [2T, head_size]: each token's cosines, then each one's sines.
        inverse: Rotates the other way.
    """
    if query_out is None and key_out is None:
        query_out, key_out = query, key
    elif query_out is None or (key_out is None) != (key is None):
        raise ValueError(
            "rotary_embedding: query_out and key_out do not match query and key; "
            "expected an output for each input, or for neither"
        )
    if rotary_dim == 0:
        raise ValueError("rotary_embedding: rotary_dim is 0; expected the width of cos_sin_cache")
    options = (head_size, rotary_dim or 0, not is_neox, pre_gathered, inverse)
    run: Any = _ROTARY_EMBEDDING
    if compiling() or route(query, key, cos_sin_cache, query_out, key_out, positions):
        ops = torch_ops()
        run = ops.writers["rotary_embedding"]
        if ops.records(query, key, query_out, key_out):
            run.check(positions, query, key, cos_sin_cache, query_out, key_out, *options, provider)
            dtypes = ops.dtype_of(query_out), ops.dtype_of(key_out)
            results = ops.rotary_embedding(
                positions, query, key, ops.detached(cos_sin_cache), *options, *dtypes, provider
            )
            return ops.deliver("rotary_embedding", results, query_out=query_out, key_out=key_out)
    run(positions, query, key, cos_sin_cache, query_out, key_out, *options, provider)
    return query_out, key_out


def apply_rotary(
    query: Array,
    key: Array,
    cos: Array,
    sin: Array,
    *,
    out_dtype: DType | None = None,
    provider: str | None = None,
) -> tuple[Array, Array]:
    """Returns query and key, [B, heads, S, D], rotated as transformers does.

    `cos` and `sin` are [B or 1, S, R], with the half vector repeated, and get no gradient. The
    results keep the inputs' order of axes in memory.
    """
    if out_dtype is not None:
        check_out_dtype("apply_rotary", out_dtype, query)
    if compiling() or route(query, key, cos, sin):
        ops = torch_ops()
        tables = ops.detached(cos), ops.detached(sin)
        return ops.apply_rotary(query, key, *tables, out_dtype, provider)
    query_out, key_out = empty_like(query, out_dtype), empty_like(key, out_dtype)
    _APPLY_ROTARY(query, key, cos, sin, query_out, key_out, provider)
    return query_out, key_out


def qk_norm_rotary(
    query: Array,
    key: Array,
    q_weight: Array | None,
    k_weight: Array | None,
    cos: Array,
    sin: Array,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: DType | None = None,
    provider: str | None = None,
) -> tuple[Array, Array]:
    """Equals `rms_norm` over each head and then `apply_rotary`, the rounding between included."""
    if out_dtype is not None:
        check_out_dtype("qk_norm_rotary", out_dtype, query)
    options = (eps, weight_offset, round_before_weight)
    if compiling() or route(query, key, q_weight, k_weight, cos, sin):
        ops = torch_ops()
        tables = ops.detached(cos), ops.detached(sin)
        return ops.qk_norm_rotary(
            query, key, q_weight, k_weight, *tables, *options, out_dtype, provider
        )
    query_out, key_out = empty_like(query, out_dtype), empty_like(key, out_dtype)
    _QK_NORM_ROTARY(
        query, key, q_weight, k_weight, cos, sin, query_out, key_out, *options, provider
    )
    return query_out, key_out
