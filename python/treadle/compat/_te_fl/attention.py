"""The host's fused attention, which its `DotProductAttention` asks for and then calls.

The host's enumerations are read by their members' names.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _native
from treadle._torch.host_copies import host_copies
from treadle.compat._te_fl.arguments import DTYPES, refuse_unserved

_attention = _native.Operator("attention")
_attention_backward = _native.Operator("attention_backward")

_WIDEST_TUNED_HEAD = 256


def _axes_of(qkv_layout: Any) -> str | None:
    """SBHD, BSHD or THD. None for pages, and where the query's order is not the key's."""
    orders = set(re.sub(r"[23]", "", qkv_layout.name).split("_")[1:])
    return orders.pop() if len(orders) == 1 else None


def _is_aligned_top_left(attn_mask_type: Any) -> bool:
    return bool(attn_mask_type.name.endswith("CAUSAL_MASK"))


def _unserved(
    qkv_layout: Any,
    bias_type: Any,
    attn_mask_type: Any,
    window_size: Sequence[int],
    p_dropout: float,
    has_equal_lengths: bool,
    return_max_logit: bool,
) -> str | None:
    """Names what Treadle's attention lacks for this call."""
    left, right = window_size
    is_causal = "CAUSAL" in attn_mask_type.name
    lacks = {
        f"the layout {qkv_layout.name}": _axes_of(qkv_layout) is None,
        "a bias": bias_type.name != "NVTE_NO_BIAS",
        "an arbitrary mask": "ARBITRARY" in attn_mask_type.name,
        "a window that is not causal": right > 0 if is_causal else max(left, right) >= 0,
        "dropout": p_dropout != 0,
        "a causal mask from the top left over unequal lengths": (
            _is_aligned_top_left(attn_mask_type) and not has_equal_lengths
        ),
        "return_max_logit": return_max_logit,
    }
    return next((what for what, is_lacking in lacks.items() if is_lacking), None)


def _refuse(op: str, unserved: str | None) -> None:
    if unserved is not None:
        raise NotImplementedError(f"{op}: Treadle does not serve {unserved}")


def get_fused_attn_backend(
    is_training: bool,
    q_dtype: Any,
    kv_dtype: Any,
    qkv_layout: Any,
    bias_type: Any,
    attn_mask_type: Any,
    softmax_type: Any,
    p_dropout: float,
    num_attn_heads: int,
    num_gqa_groups: int,
    max_seqlen_q: int,
    max_seqlen_kv: int,
    head_dim_qk: int,
    head_dim_v: int,
    window_size_left: int,
    window_size_right: int,
    return_max_logit: bool,
) -> Any:
    """Claims a call that Treadle's tuned kernels serve, and leaves any other to the host."""
    from transformer_engine.plugin.core.ops import NVTE_Fused_Attn_Backend as Backend

    unserved = _unserved(
        qkv_layout,
        bias_type,
        attn_mask_type,
        (window_size_left, window_size_right),
        p_dropout if is_training else 0.0,
        max_seqlen_q == max_seqlen_kv,
        return_max_logit,
    )
    if q_dtype != kv_dtype or DTYPES.get(q_dtype) not in (torch.float16, torch.bfloat16):
        unserved = "any dtype but f16 and bf16"
    if any(size % 8 or size > _WIDEST_TUNED_HEAD for size in (head_dim_qk, head_dim_v)):
        unserved = f"head sizes of {head_dim_qk} and {head_dim_v}"
    # With its fallback off the host would pass the error on, and not try its unfused attention.
    if unserved is not None and os.getenv("TE_FL_STRICT") == "0":
        return Backend.NVTE_No_Backend
    _refuse("get_fused_attn_backend", unserved)
    return Backend.NVTE_F16_arbitrary_seqlen


def _is_same_tensor(first: Tensor, second: Tensor) -> bool:
    return first.data_ptr() == second.data_ptr() and first.shape == second.shape


def _has_equal_lengths(
    attn_mask_type: Any, q: Tensor, k: Tensor, cu_seqlens_q: Tensor, cu_seqlens_kv: Tensor
) -> bool:
    """Comparing two tensors of offsets waits for the device, so only a mask that needs it does."""
    if "PADDING" not in attn_mask_type.name:
        return q.shape[:-2] == k.shape[:-2]
    return _is_same_tensor(cu_seqlens_q, cu_seqlens_kv) or (
        _is_aligned_top_left(attn_mask_type) and torch.equal(cu_seqlens_q, cu_seqlens_kv)
    )


def _starts_around_gaps(places: Tensor, cu_seqlens: Tensor, *, gap_is_last: bool) -> Tensor:
    """Makes three sequences of each: its tokens, the queries' gap, and the keys' gap.

    In a gap's sequence the other side is empty, so the gap's results and gradients are zeros.
    """
    ends = places[:-1] + cu_seqlens.diff()
    thirds = torch.stack((places[:-1], ends, ends if gap_is_last else places[1:]), 1)
    return torch.cat((thirds.flatten(), places[-1:]))


class _Layout:
    """Moves tensors between the host's order of axes and Treadle's, which packs a padded batch."""

    def __init__(self, qkv_layout: Any, attn_mask_type: Any) -> None:
        self.axes = _axes_of(qkv_layout)
        self.is_packed = self.axes == "THD" or "PADDING" in attn_mask_type.name

    def batch_first(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(0, 1) if self.axes == "SBHD" else tensor

    def ours(self, tensor: Tensor) -> Tensor:
        tensor = self.batch_first(tensor)
        return tensor.flatten(0, -3) if self.is_packed else tensor

    def empty(self, like: Tensor, width: int) -> Tensor:
        """In Treadle's order. Where a view can do it, it is dense in the host's."""
        if self.is_packed:
            return like.new_empty((like.shape[:-2].numel(), like.shape[-2], width))
        return self.batch_first(like.new_empty((*like.shape[:-1], width)))

    def theirs(self, tensor: Tensor, like: Tensor) -> Tensor:
        batch = tensor.view((*self.batch_first(like).shape[:-1], tensor.shape[-1]))
        return self.batch_first(batch).contiguous()

    def offsets(
        self, tensors: Sequence[Tensor], counts: Sequence[Tensor], padded: Sequence[Tensor | None]
    ) -> dict[str, Tensor]:
        """Each argument has the query's and then the key's: `cu_seqlens` and its padded form."""
        if not self.is_packed:
            return {}
        places = []
        for tensor, count, place in zip(tensors, counts, padded, strict=True):
            if self.axes != "THD":
                batch, length = self.batch_first(tensor).shape[:2]
                place = torch.arange(batch + 1, dtype=torch.int32, device=tensor.device) * length
            places.append(count if place is None else place)
        if all(map(_is_same_tensor, places, counts)):
            starts = {"query_starts": counts[0], "key_starts": counts[1]}
        else:
            starts = {
                "query_starts": _starts_around_gaps(places[0], counts[0], gap_is_last=False),
                "key_starts": _starts_around_gaps(places[1], counts[1], gap_is_last=True),
            }
        return starts | host_copies(**starts)

    def their_lse(self, lse: Tensor, q: Tensor) -> Tensor:
        """[B, heads, S, 1], or packed [T, heads, 1]."""
        if self.axes != "THD":
            lse = lse.view(self.batch_first(q).shape[:-1]).mT.contiguous()
        return lse.unsqueeze(-1)

    def our_lse(self, lse: Tensor) -> Tensor:
        lse = lse.squeeze(-1) if self.axes == "THD" else lse.squeeze(-1).mT.contiguous()
        return lse.flatten(0, -2) if self.is_packed else lse


def _options(
    op: str, attn_mask_type: Any, window_size: Sequence[int], attn_scale: float
) -> dict[str, Any]:
    if attn_scale == 0:
        _refuse(op, "a scale of 0")
    # The host's window leaves out the query's own key, and -1 means none, as 0 does here.
    window = max(window_size[0], -1) + 1
    return {"causal": "CAUSAL" in attn_mask_type.name, "window": window, "scale": attn_scale}


@torch.no_grad()
def fused_attn_fwd(
    max_seqlen_q: int,
    max_seqlen_kv: int,
    is_training: bool,
    attn_scale: float,
    p_dropout: float,
    set_zero: bool,
    qkv_layout: Any,
    bias_type: Any,
    attn_mask_type: Any,
    softmax_type: Any,
    window_size: Sequence[int],
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    fake_dtype: Any,
    cu_seqlens_q_padded: Tensor | None,
    cu_seqlens_kv_padded: Tensor | None,
    page_table_k: Tensor | None,
    page_table_v: Tensor | None,
    s_quantizer: Any,
    o_quantizer: Any,
    bias: Tensor | None,
    softmax_offset: Tensor | None,
    rng_gen: Any,
    rng_elts_per_thread: int,
    return_max_logit: bool,
) -> list[Tensor]:
    """Returns the result, its log-sum-exp, an unused random state, and any `softmax_offset`."""
    op, counts = "fused_attn_fwd", (cu_seqlens_q, cu_seqlens_kv)
    refuse_unserved(op, o_quantizer if s_quantizer is None else s_quantizer, q, k, v)
    kinds = qkv_layout, bias_type, attn_mask_type
    is_equal = _has_equal_lengths(attn_mask_type, q, k, *counts)
    _refuse(op, _unserved(*kinds, window_size, p_dropout, is_equal, return_max_logit))
    sinks = []
    if softmax_type.name != "NVTE_VANILLA_SOFTMAX":
        if softmax_offset is None:
            raise ValueError(f"{op}: softmax_offset is None; expected one for {softmax_type.name}")
        sinks.append(softmax_offset)

    layout = _Layout(qkv_layout, attn_mask_type)
    out = layout.empty(q, v.shape[-1])
    lse = out.new_empty(out.shape[:-1], dtype=torch.float32)
    _attention(
        query=layout.ours(q),
        key=layout.ours(k),
        value=layout.ours(v),
        sinks=sinks[0].flatten() if sinks else None,
        out=out,
        lse=lse,
        max_query=max_seqlen_q,
        max_key=max_seqlen_kv,
        **layout.offsets((q, k), counts, (cu_seqlens_q_padded, cu_seqlens_kv_padded)),
        **_options(op, attn_mask_type, window_size, attn_scale),
    )
    rng_state = q.new_empty(2, dtype=torch.int64)
    return [layout.theirs(out, q), layout.their_lse(lse, q), rng_state, *sinks]


@torch.no_grad()
def fused_attn_bwd(
    max_seqlen_q: int,
    max_seqlen_kv: int,
    attn_scale: float,
    p_dropout: float,
    set_zero: bool,
    qkv_layout: Any,
    bias_type: Any,
    attn_mask_type: Any,
    softmax_type: Any,
    window_size: Sequence[int],
    deterministic: bool,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    d_o: Tensor,
    fake_dtype: Any,
    dqkv_type: Any,
    aux_ctx_tensors: Sequence[Tensor],
    cu_seqlens_q_padded: Tensor | None,
    cu_seqlens_kv_padded: Tensor | None,
    s_quantizer: Any,
    dp_quantizer: Any,
    dqkv_quantizer: Any,
) -> list[Tensor | None]:
    """Returns the gradients of `q`, `k` and `v`, None for a bias, and that of any offset."""
    op, counts = "fused_attn_bwd", (cu_seqlens_q, cu_seqlens_kv)
    refuse_unserved(op, dqkv_quantizer if s_quantizer is None else s_quantizer, q, k, v, o, d_o)
    kinds = qkv_layout, bias_type, attn_mask_type
    is_equal = _has_equal_lengths(attn_mask_type, q, k, *counts)
    _refuse(op, _unserved(*kinds, window_size, p_dropout, is_equal, False))
    if deterministic and q.device.type == "npu":
        _refuse(op, "a deterministic backward on an NPU")
    sinks = None if softmax_type.name == "NVTE_VANILLA_SOFTMAX" else aux_ctx_tensors[-1].flatten()

    layout = _Layout(qkv_layout, attn_mask_type)
    inputs = {"query": q, "key": k, "value": v}
    grads = {f"grad_{name}": layout.empty(each, each.shape[-1]) for name, each in inputs.items()}
    grad_sinks = None if sinks is None else torch.empty_like(sinks)
    _attention_backward(
        grad_out=layout.ours(d_o),
        sinks=sinks,
        out=layout.ours(o),
        lse=layout.our_lse(aux_ctx_tensors[0]),
        grad_sinks=grad_sinks,
        max_query=max_seqlen_q,
        max_key=max_seqlen_kv,
        **{name: layout.ours(each) for name, each in inputs.items()},
        **grads,
        **layout.offsets((q, k), counts, (cu_seqlens_q_padded, cu_seqlens_kv_padded)),
        **_options(op, attn_mask_type, window_size, attn_scale),
    )
    grad_offset = None if grad_sinks is None else grad_sinks.view(1, -1, 1, 1)
    return [*map(layout.theirs, grads.values(), inputs.values()), None, grad_offset]
