"""Attention over whole sequences, and over a cache in pages."""

from treadle._arrays import Array, empty_for_attention, empty_per_head
from treadle._ops.gradient_layout import with_dense_rows
from treadle._ops.zero_options import refuse_zeros
from treadle._record import Record, Result, like, optional_gradient, shaped
from treadle._routing import define

# A bound changes from batch to batch, which must not compile a model again.
_BOUNDS = {"max_query": "SymInt", "max_key": "SymInt"}

_ATTENTION = define(
    Record(
        "attention",
        {
            "out": shaped(empty_for_attention, "query", "value"),
            "lse": Result(empty_per_head, ("query",), only_for_backward=True),
        },
        Record(
            "attention_backward",
            {
                "grad_query": like("query"),
                "grad_key": like("key"),
                "grad_value": like("value"),
                "grad_sinks": optional_gradient("sinks"),
            },
            gradients=with_dense_rows,
            schema_types=_BOUNDS,
        ),
        autocasts=True,
        never_cast=("sinks",),
        schema_types=_BOUNDS,
    )
)
_WRITE_CACHE = define(Record("write_cache"))
_PAGED_ATTENTION = define(
    Record(
        "paged_attention",
        {"out": shaped(empty_for_attention, "query", "value_cache")},
        schema_types=_BOUNDS,
    )
)


def attention(
    query: Array,
    key: Array,
    value: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    key_spans: Array | None = None,
    query_starts: Array | None = None,
    key_starts: Array | None = None,
    max_query: int | None = None,
    max_key: int | None = None,
    out: Array | None = None,
    lse_out: Array | None = None,
    provider: str | None = None,
    host_query_starts: Array | None = None,
    host_key_starts: Array | None = None,
) -> Array:
    """Returns `softmax(mask(cap(scale * query . key))) value`, as a dense [B, S, heads, Dv].

    A query that sees no key, or lies in no sequence, gives zeros.

    Args:
        query: [B, S, heads, D], or [T, heads, D] with `query_starts`.
        key, value: [B, L, kv_heads, D] and [B, L, kv_heads, Dv], or packed likewise.
        causal: The last query is at the last key's position, and none sees a later key.
        scale: By default 1 / sqrt(D).
        window: With `causal`, the most keys that a query sees, its own position included.
        softcap: A c that maps each score s to `c * tanh(s / c)`.
        sinks: [heads]. Adds `exp(sink)` to the denominator.
        key_spans: int32 [B, 2]: a padded row's first key, and the one past its last.
        query_starts, key_starts: int32 [B + 1]: where each packed sequence starts, and the last
            one ends. `key_starts` defaults to `query_starts`.
        max_query, max_key: Bounds on a packed sequence's length. A wrong one costs only time.
        lse_out: f32, shaped as `out` without its last axis. Takes the logarithm of the
            denominator, which has no gradient.
        host_query_starts, host_key_starts: The same offsets on the CPU. An NPU needs them.
    """
    if scale == 0 or window == 0 or softcap == 0:
        refuse_zeros("attention", scale=scale, window=window, softcap=softcap)
    return _ATTENTION()(
        query=query,
        key=key,
        value=value,
        sinks=sinks,
        key_spans=key_spans,
        query_starts=query_starts,
        key_starts=key_starts,
        out=out,
        lse=lse_out,
        causal=causal,
        window=0 if window is None else window,
        scale=0.0 if scale is None else scale,
        softcap=0.0 if softcap is None else softcap,
        max_query=0 if max_query is None else max_query,
        max_key=0 if max_key is None else max_key,
        provider=provider,
        host_query_starts=host_query_starts,
        host_key_starts=host_key_starts,
    )[0]


def write_cache(
    key: Array,
    value: Array,
    key_cache: Array,
    value_cache: Array,
    slots: Array,
    *,
    key_scale: Array | None = None,
    value_scale: Array | None = None,
    provider: str | None = None,
) -> None:
    """Stores each token's key and value in its slot of the caches.

    Args:
        key, value: [T, kv_heads, D] and [T, kv_heads, Dv].
        key_cache, value_cache: [pages, page_size, kv_heads, D or Dv], of a float dtype or FP8.
        slots: int32 or int64 [T], each `page * page_size + offset`. A negative one is skipped.
        key_scale, value_scale: f32, one element. What is stored, times this, is the value.
    """
    _WRITE_CACHE()(
        key=key,
        value=value,
        key_cache=key_cache,
        value_cache=value_cache,
        slots=slots,
        key_scale=key_scale,
        value_scale=value_scale,
        provider=provider,
    )


def paged_attention(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    block_table: Array,
    lengths: Array,
    *,
    query_starts: Array | None = None,
    max_query: int | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    key_scale: Array | None = None,
    value_scale: Array | None = None,
    out: Array | None = None,
    provider: str | None = None,
    host_lengths: Array | None = None,
    host_query_starts: Array | None = None,
) -> Array:
    """Causal `attention` of each sequence's new tokens, which `write_cache` has already stored.

    It serves prefill and decoding in one call, and has no gradient.

    Args:
        query: [T, heads, D]: one token a sequence, unless `query_starts` is given.
        block_table: int32 [B, the most pages of a sequence].
        lengths: int32 [B]: each sequence's keys, the new ones included.
        host_lengths, host_query_starts: The same values on the CPU. An NPU needs them.
    """
    if scale == 0 or window == 0 or softcap == 0:
        refuse_zeros("paged_attention", scale=scale, window=window, softcap=softcap)
    return _PAGED_ATTENTION()(
        query=query,
        key_cache=key_cache,
        value_cache=value_cache,
        block_table=block_table,
        lengths=lengths,
        query_starts=query_starts,
        sinks=sinks,
        key_scale=key_scale,
        value_scale=value_scale,
        out=out,
        window=0 if window is None else window,
        scale=0.0 if scale is None else scale,
        softcap=0.0 if softcap is None else softcap,
        max_query=0 if max_query is None else max_query,
        provider=provider,
        host_lengths=host_lengths,
        host_query_starts=host_query_starts,
    )[0]
