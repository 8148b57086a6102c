"""Attention for one new token, over a cache. It has no gradient."""

from treadle._arrays import Array
from treadle._ops.zero_options import refuse_zeros
from treadle._record import Record, like
from treadle._routing import define

_DECODE_ATTENTION = define(Record("decode_attention", {"out": like("query")}))


def decode_attention(
    query: Array,
    key: Array,
    value: Array,
    key_cache: Array,
    value_cache: Array,
    lengths: Array,
    *,
    scale: float | None = None,
    out: Array | None = None,
    provider: str | None = None,
    host_lengths: Array | None = None,
) -> Array:
    """Writes one token's key and value into the caches, and attends to them and those before.

    Args:
        query: [B, heads, D].
        key, value: [B, kv_heads, D].
        key_cache, value_cache: [B, kv_heads, capacity, D].
        lengths: int32 [B], the tokens already cached. It is not changed.
        scale: By default 1 / sqrt(D).
        host_lengths: The same lengths on the CPU. An NPU needs them.
    """
    if scale == 0:
        refuse_zeros("decode_attention", scale=scale)
    return _DECODE_ATTENTION()(
        query=query,
        key=key,
        value=value,
        key_cache=key_cache,
        value_cache=value_cache,
        lengths=lengths,
        out=out,
        scale=scale or 0.0,
        provider=provider,
        host_lengths=host_lengths,
    )[0]
