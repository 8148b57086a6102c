"""InfiniOps' attention, which is flash-attn's with given outputs, and its cache."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

import treadle
from treadle._torch.plain import FLOAT_DTYPES
from treadle.compat import flash_attn
from treadle.compat._infini.forms import Forms, check_output, check_tensor


def _check_given_if(function: str, flag: str, is_set: bool, **outputs: Tensor | None) -> None:
    for name, output in outputs.items():
        if (output is not None) != bool(is_set):
            raise ValueError(f"{function}: expected {name} if {flag} is set, and otherwise None")


def _varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    alibi_slopes: Tensor | None,
    block_table: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    deterministic: bool,
    return_attn_probs: bool,
    out: Tensor,
    softmax_lse: Tensor | None,
    s_dmask: Tensor | None,
) -> None:
    name = "flash_attn_varlen_func"
    check_tensor(name, "q", q, [None] * 3, *FLOAT_DTYPES)
    check_output(name, "out", out, (*q.shape[:-1], *v.shape[-1:]), q.dtype, beside=q)
    auxiliary = {"softmax_lse": softmax_lse, "s_dmask": s_dmask}
    _check_given_if(name, "return_attn_probs", return_attn_probs, **auxiliary)
    if softmax_lse is not None and s_dmask is not None:
        check_output(name, "softmax_lse", softmax_lse, q.shape[1::-1], torch.float32, beside=q)
        check_output(name, "s_dmask", s_dmask, [0], q.dtype, beside=q)
    result = flash_attn.flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        return_attn_probs=return_attn_probs,
        block_table=block_table,
    )
    _deliver(result, out, softmax_lse)


def _deliver(result: Tensor | Sequence[Tensor], out: Tensor, lse: Tensor | None) -> None:
    out.copy_(result if isinstance(result, Tensor) else result[0])
    if lse is not None:
        lse.copy_(result[1])


def _varlen_by_default(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    out: Tensor,
) -> None:
    name = "flash_attn_varlen_func"
    check_output(name, "out", out, (*q.shape[:-1], *v.shape[-1:]), q.dtype, beside=q)
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    out.copy_(flash_attn.flash_attn_varlen_func(q, k, v, *sequences))


def _with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    rotary_interleaved: bool,
    num_splits: int,
    return_softmax_lse: bool,
    out: Tensor,
    softmax_lse: Tensor | None,
) -> None:
    name = "flash_attn_with_kvcache"
    check_tensor(name, "q", q, [None] * 4, *FLOAT_DTYPES)
    check_output(name, "out", out, (*q.shape[:-1], *v_cache.shape[-1:]), q.dtype, beside=q)
    _check_given_if(name, "return_softmax_lse", return_softmax_lse, softmax_lse=softmax_lse)
    if softmax_lse is not None:
        shape = q.transpose(1, 2).shape[:-1]
        check_output(name, "softmax_lse", softmax_lse, shape, torch.float32, beside=q)
    result = flash_attn.flash_attn_with_kvcache(
        q,
        k_cache,
        v_cache,
        k,
        v,
        rotary_cos,
        rotary_sin,
        cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        block_table=block_table,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        rotary_interleaved=rotary_interleaved,
        alibi_slopes=alibi_slopes,
        num_splits=num_splits,
        return_softmax_lse=return_softmax_lse,
    )
    _deliver(result, out, softmax_lse)


def _with_kvcache_by_default(q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor) -> None:
    shape = *q.shape[:-1], *v_cache.shape[-1:]
    check_output("flash_attn_with_kvcache", "out", out, shape, q.dtype, beside=q)
    out.copy_(flash_attn.flash_attn_with_kvcache(q, k_cache, v_cache))


def _reshape_and_cache(
    key: Tensor,
    value: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    kv_cache_dtype: str,
    key_cache: Tensor,
    value_cache: Tensor,
) -> None:
    """The scales belong to a quantised cache, which InfiniOps has no `kv_cache_dtype` for."""
    name = "reshape_and_cache_flash"
    if kv_cache_dtype != "auto":
        raise NotImplementedError(f"{name}: kv_cache_dtype is {kv_cache_dtype!r}; expected 'auto'")
    check_tensor(name, "slot_mapping", slot_mapping, [None], torch.int64, torch.int32)
    for what, tokens, cache in (("key", key, key_cache), ("value", value, value_cache)):
        check_tensor(name, what, tokens, [None] * 3, *FLOAT_DTYPES)
        check_tensor(name, f"{what}_cache", cache, [None] * 4, tokens.dtype)
    # Under a graph, the keys and values are padded beyond the slots.
    count = len(slot_mapping)
    treadle.write_cache(key[:count], value[:count], key_cache, value_cache, slot_mapping)


flash_attn_varlen_func = Forms("flash_attn_varlen_func", _varlen_by_default, _varlen)
flash_attn_with_kvcache = Forms("flash_attn_with_kvcache", _with_kvcache_by_default, _with_kvcache)
reshape_and_cache_flash = Forms("reshape_and_cache_flash", _reshape_and_cache)
