"""The three main functions of flash-attn 2, on any device that Treadle's attention serves."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import treadle
from treadle._torch.host_copies import host_copies
from treadle._torch.plain import FLOAT_DTYPES
from treadle._torch.tensors import records

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache", "install"]

# The release whose signatures these are. Callers compare it to learn what they may pass.
__version__ = "2.8.4"

_LARGEST_FLOAT32 = torch.finfo(torch.float32).max
_LEAST_SOFTCAP = 1e-30


def install() -> None:
    """Makes `import flash_attn` and `flash_attn.flash_attn_interface` give this module."""
    module = sys.modules[__name__]
    vars(module)["flash_attn_interface"] = module
    sys.modules["flash_attn"] = sys.modules["flash_attn.flash_attn_interface"] = module


def _refuse(function: str, **is_given: bool) -> None:
    for name, given in is_given.items():
        if given:
            raise NotImplementedError(f"{function}: Treadle has no {name}; leave it at its default")


def _with_host_copies(**lengths: Tensor | None) -> dict[str, Any]:
    return lengths | host_copies(**lengths)


def _refuse_varying_gradients(function: str, deterministic: bool, *inputs: Tensor) -> None:
    if deterministic and inputs[0].device.type == "npu" and records(*inputs):
        raise NotImplementedError(f"{function}: Treadle has no deterministic backward on an NPU")


def _masking(
    function: str, causal: bool, window_size: Sequence[int], queries: int, keys: int
) -> dict[str, Any]:
    """The pair counts the keys before and after a query's own, and a negative one means all."""
    left, right = map(int, window_size)
    window = left + 1 if 0 <= left < keys - 1 else None
    # One query is at the last key's position, so it has no later key to see.
    if causal or right == 0 or queries == 1:
        return {"causal": True, "window": window}
    if window is not None or 0 < right < queries - 1:
        raise NotImplementedError(
            f"{function}: window_size is {(left, right)} without causal; "
            "Treadle's windows end at the query's own key, as in (left, 0)"
        )
    return {"causal": False}


def _scoring(softmax_scale: float | None, softcap: float) -> dict[str, Any]:
    return {"scale": softmax_scale, "softcap": softcap if softcap > 0 else None}


def _check_rank(function: str, rank: int, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dim() != rank:
            raise ValueError(
                f"{function}: {name} has shape {list(tensor.shape)}; expected {rank} axes"
            )


def _empty_lse(q: Tensor, is_wanted: bool) -> Tensor | None:
    return q.new_empty(q.shape[:-1], dtype=torch.float32) if is_wanted else None


def _heads_first(lse: Tensor) -> Tensor:
    """The log-sum-exp in flash-attn's layout, where a query that sees no key has +inf."""
    return lse.masked_fill(lse == -torch.inf, torch.inf).mT.contiguous()


def _with_probs(out: Tensor, lse: Tensor | None) -> Any:
    """Without dropout, flash-attn too leaves the last of these empty."""
    return out if lse is None else (out, _heads_first(lse), out.new_empty(0))


def _check_pages(
    function: str,
    cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    queries: Tensor | int,
    window: int | None,
    first_keys: Tensor | None = None,
) -> None:
    """A copy of the pages would hide a bad one. On a device, this check would wait."""
    if not (table.is_cpu and lengths.is_cpu) or torch.compiler.is_compiling():
        return
    if table.dim() != 2 or lengths.shape != table.shape[:1]:
        raise ValueError(
            f"{function}: block_table has shape {list(table.shape)}; "
            f"expected a row for each of {lengths.numel()} sequences"
        )
    pages, page_size = cache.shape[:2]
    capacity = table.shape[1] * page_size
    if (is_bad := (lengths < 0) | (lengths > capacity)).any():
        raise ValueError(
            f"{function}: a sequence has {lengths[is_bad][0]} keys; expected from 0 to {capacity}"
        )
    first = torch.zeros_like(lengths) if first_keys is None else first_keys
    if (is_bad := (first < 0) | (first > lengths)).any():
        raise ValueError(
            f"{function}: cache_leftpad holds {first[is_bad][0]}; "
            f"expected from 0 to that sequence's {lengths[is_bad][0]} keys"
        )
    if window is not None:
        first = first.maximum(lengths - queries - window + 1)
    begins = torch.arange(table.shape[1]) * page_size
    is_seen = (begins < (lengths * (queries > 0))[:, None]) & (begins + page_size > first[:, None])
    if (is_bad := is_seen & ((table < 0) | (table >= pages))).any():
        raise ValueError(
            f"{function}: a sequence's keys are in page or row {table[is_bad][0]} of the cache; "
            f"expected one in [0, {pages})"
        )


def _over_pages(
    q: Tensor,
    caches: tuple[Tensor, Tensor],
    table: Tensor,
    lengths: Tensor,
    query_starts: Tensor | None,
    *,
    causal: bool,
    first_keys: Tensor | None = None,
    lse_out: Tensor | None = None,
    may_split_keys: bool = True,
    **options: Any,
) -> Tensor:
    """Packed queries over a cache. What `paged_attention` lacks takes a copy of their pages."""
    is_plain = causal and first_keys is None and lse_out is None
    if is_plain and may_split_keys and not records(q, *caches):
        options |= _with_host_copies(lengths=lengths, query_starts=query_starts)
        return treadle.paged_attention(q, caches[0], caches[1], table, **options)
    pages, page_size = caches[0].shape[:2]
    # The table's unused entries may hold anything.
    keys, values = (cache[table.clamp(0, pages - 1)].flatten(0, 2) for cache in caches)
    counted = torch.arange(len(table) + 1, dtype=torch.int32, device=q.device)
    rows = counted[:-1] * (table.shape[1] * page_size)
    spans = torch.stack((rows if first_keys is None else rows + first_keys, rows + lengths), 1)
    # What lies between two sequences' keys becomes a sequence with no query.
    starts = (counted if query_starts is None else query_starts).repeat_interleave(2)[1:-1]
    options |= _with_host_copies(query_starts=starts, key_starts=spans.flatten())
    return treadle.attention(q, keys, values, causal=causal, lse_out=lse_out, **options)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over a batch, [B, S, heads, D]."""
    name = "flash_attn_func"
    _refuse(name, dropout_p=dropout_p != 0, alibi_slopes=alibi_slopes is not None)
    _refuse_varying_gradients(name, deterministic, q, k, v)
    _check_rank(name, 4, q=q, k=k)
    options = _masking(name, causal, window_size, q.shape[1], k.shape[1])
    lse = _empty_lse(q, return_attn_probs)
    out = treadle.attention(q, k, v, lse_out=lse, **options, **_scoring(softmax_scale, softcap))
    return _with_probs(out, lse)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention over packed sequences, [T, heads, D]. With `block_table`, k and v are pages."""
    name = "flash_attn_varlen_func"
    _refuse(name, dropout_p=dropout_p != 0, alibi_slopes=alibi_slopes is not None)
    _refuse_varying_gradients(name, deterministic, q, k, v)
    max_query, max_key = int(max_seqlen_q), int(max_seqlen_k)
    lse = _empty_lse(q, return_attn_probs)
    options = _masking(name, causal, window_size, max_query, max_key)
    options |= _scoring(softmax_scale, softcap) | {"max_query": max_query, "lse_out": lse}
    if block_table is None:
        offsets = _with_host_copies(query_starts=cu_seqlens_q, key_starts=cu_seqlens_k)
        out = treadle.attention(q, k, v, max_key=max_key, **offsets | options)
    else:
        _check_rank(name, 4, k=k, v=v)
        lengths = cu_seqlens_k.diff()
        _check_pages(name, k, block_table, lengths, cu_seqlens_q.diff(), options.get("window"))
        out = _over_pages(q, (k, v), block_table, lengths, cu_seqlens_q, **options)
    return _with_probs(out, lse)


def _rotated(heads: Tensor, positions: Tensor, table: Tensor, interleaved: bool) -> Tensor:
    out = heads.new_empty(heads.shape)
    treadle.rotary_embedding(
        positions, heads, None, heads.shape[-1], table, not interleaved, query_out=out
    )
    return out


def _slots(table: Tensor, positions: Tensor, page_size: int) -> Tensor:
    """On a device, where a check would wait, a token past its last page is not stored."""
    capacity = table.shape[1] * page_size
    is_outside = (positions < 0) | (positions >= capacity)
    if positions.is_cpu and is_outside.any():
        raise ValueError(
            f"flash_attn_with_kvcache: cache_seqlens puts a new token at {positions[is_outside][0]}"
            f"; expected a place in [0, {capacity})"
        )
    pages = table.gather(1, positions.masked_fill(is_outside, 0) // page_size).long()
    return (pages * page_size + positions % page_size).masked_fill(is_outside, -1).flatten()


def _check_cache_call(q: Tensor, k_cache: Tensor, **per_sequence: Tensor | None) -> None:
    """The attention's own check would come after the caches have been written."""
    name, (batch, _, heads, width) = "flash_attn_with_kvcache", q.shape
    if width != k_cache.shape[3] or heads % max(1, k_cache.shape[2]):
        raise ValueError(
            f"{name}: q has shape {list(q.shape)} and k_cache has shape {list(k_cache.shape)}; "
            "expected one head size, and a multiple of the cache's heads"
        )
    for what, tensor in per_sequence.items():
        if tensor is None:
            continue
        rank = 2 if what == "block_table" else 1
        if tensor.dtype != torch.int32 or tensor.dim() != rank or len(tensor) != batch:
            raise ValueError(
                f"{name}: {what} is {tensor.dtype} of shape {list(tensor.shape)}; "
                f"expected int32, with a row for each of q's {batch} sequences"
            )


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends any k and v to the caches, in place, and attends to those. It has no gradient."""
    name = "flash_attn_with_kvcache"
    _refuse(name, alibi_slopes=alibi_slopes is not None, num_splits=num_splits not in (0, 1))
    _check_rank(name, 4, q=q, k_cache=k_cache, v_cache=v_cache)
    for is_wrong, expected in (
        ((k is None) != (v is None), "both k and v, or neither"),
        ((rotary_cos is None) != (rotary_sin is None), "both rotary tables, or neither"),
        (k is not None and cache_seqlens is None, "cache_seqlens with k and v"),
        (k is not None and (k.dim() != 4 or len(k) != len(q)), "k of q's rank and batch"),
        (
            k is not None and v is not None and k.shape[:2] != v.shape[:2],
            "v of k's batch and length",
        ),
        (q.dtype not in FLOAT_DTYPES, "q in float16, bfloat16 or float32"),
        (q.device != k_cache.device, "q and the caches on one device"),
        (rotary_cos is not None and k is None, "k and v with the rotary tables"),
        (
            block_table is not None and cache_batch_idx is not None,
            "only block_table or cache_batch_idx",
        ),
        (softmax_scale == 0, "a softmax_scale other than 0"),
        (
            not all(abs(each) <= _LARGEST_FLOAT32 for each in (softmax_scale or 0, softcap)),
            "a finite softmax_scale and softcap, in float32",
        ),
        (0 < softcap < _LEAST_SOFTCAP, f"a softcap of 0, or of at least {_LEAST_SOFTCAP}"),
    ):
        if is_wrong:
            raise ValueError(f"{name}: expected {expected}")
    _check_cache_call(
        q,
        k_cache,
        cache_seqlens=cache_seqlens if isinstance(cache_seqlens, Tensor) else None,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        block_table=block_table,
    )

    (batch, queries), page_size = q.shape[:2], k_cache.shape[1]
    int32 = {"dtype": torch.int32, "device": q.device}
    if block_table is None:  # Each row of the cache is then one page.
        rows = torch.arange(batch, **int32) if cache_batch_idx is None else cache_batch_idx
        block_table = rows[:, None]
    capacity = block_table.shape[-1] * page_size
    lengths: Any = capacity if cache_seqlens is None else cache_seqlens
    if not isinstance(lengths, Tensor):
        lengths = torch.full((batch,), lengths, **int32)
    options = _masking(name, causal, window_size, queries, capacity)

    ends = lengths if k is None else lengths + k.shape[1]
    if k is not None:
        positions = lengths[:, None] + torch.arange(k.shape[1], device=q.device)
        slots = _slots(block_table, positions, page_size)
    _check_pages(name, k_cache, block_table, ends, queries, options.get("window"), cache_leftpad)
    if k is not None and v is not None:
        if rotary_cos is not None:
            table = torch.cat((rotary_cos, rotary_sin), -1)
            k = _rotated(k, positions, table, rotary_interleaved)
            # Queries that see every key all stand at the first new position.
            is_ordered = causal or any(side >= 0 for side in window_size)
            steps = torch.arange(queries, device=q.device) * int(is_ordered)
            q = _rotated(q, lengths[:, None] + steps, table, rotary_interleaved)
        treadle.write_cache(k.flatten(0, 1), v.flatten(0, 1), k_cache, v_cache, slots)

    packed = q.flatten(0, 1)
    starts = None if queries == 1 else torch.arange(batch + 1, **int32) * queries
    lse = _empty_lse(packed, return_softmax_lse)
    options |= _scoring(softmax_scale, softcap)
    options |= {"max_query": queries, "first_keys": cache_leftpad, "lse_out": lse}
    options["may_split_keys"] = num_splits == 0  # Only `paged_attention` ever does.
    out = _over_pages(packed, (k_cache, v_cache), block_table, ends, starts, **options)
    out = out.unflatten(0, (batch, queries))
    return out if lse is None else (out, _heads_first(lse.unflatten(0, (batch, queries))))
