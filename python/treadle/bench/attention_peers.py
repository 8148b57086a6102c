"""PyTorch's ways to compute one call of attention. Each takes Treadle's query, key and value."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from treadle.bench import formulas, npu_peers
from treadle.bench.work import Function, NotServed

_BACK_ENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [(each if each.dim() == 4 else each[None]).transpose(1, 2) for each in tensors]


def _tokens_first(out: Tensor, query: Tensor) -> Tensor:
    # Indexing would cost the backward a copy.
    return out.transpose(1, 2) if query.dim() == 4 else out.transpose(1, 2).squeeze(0)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, *, repeats: bool, **options: Any) -> Tensor:
    """With `repeats`, each query head gets a copy of its keys, which some kernels need."""
    groups = query.shape[-2] // key.shape[-2]
    if repeats and groups > 1:
        key, value = key.repeat_interleave(groups, -2), value.repeat_interleave(groups, -2)
    heads = _heads_first(query, key, value)
    out = F.scaled_dot_product_attention(*heads, enable_gqa=groups > 1 and not repeats, **options)
    return _tokens_first(out, query)


def _by_back_end(name: str, causal: bool, *tensors: Tensor) -> Tensor:
    with sdpa_kernel(_BACK_ENDS[name]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns of each back end that is turned off.
        try:
            return _sdpa(*tensors, repeats=name == "efficient", is_causal=causal)
        except RuntimeError as error:
            if "No available kernel" in str(error) or "No viable backend" in str(error):
                raise NotServed from error
            raise


def _holding_scores(
    query: Tensor, key: Tensor, value: Tensor, *sinks: Tensor, **scoring: Any
) -> Tensor:
    """As transformers' eager attention, which is all that takes a cap or sinks uncompiled."""
    scores = formulas.attention_scores(query, key, sinks=sinks[0] if sinks else None, **scoring)
    return formulas.weighted_values(scores, value)


def _varlen(starts: Tensor, longest: int, window: int | None) -> Function:
    def call(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        varlen_attn, options = _varlen_attn()
        packed = [each.flatten(0, -3) for each in (query, key, value)]
        sides = (window - 1 if window else -1, 0)
        out = varlen_attn(*packed, starts, starts, longest, longest, window_size=sides, **options)
        return out.view_as(query)

    return call


@functools.cache
def _varlen_attn() -> tuple[Function, dict[str, bool]]:
    """The function, and what it must be told to take fewer key heads: in torch 2.11, nothing."""
    from torch.nn.attention.varlen import varlen_attn

    asks = "enable_gqa" in inspect.signature(varlen_attn).parameters
    return varlen_attn, {"enable_gqa": True} if asks else {}


def _flex_attention(
    query: Tensor, key: Tensor, value: Tensor, *sinks: Tensor, mask: Any, softcap: float | None
) -> Tensor:
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    def cap(score: Tensor, *_: Tensor) -> Tensor:
        return softcap * torch.tanh(score / softcap)

    heads = _heads_first(query, key, value)
    options = {"score_mod": cap if softcap else None, "block_mask": mask, "enable_gqa": True}
    if not sinks:
        return _tokens_first(flex_attention(*heads, **options), query)
    out, extra = flex_attention(*heads, **options, return_aux=AuxRequest(lse=True))
    share = torch.sigmoid(extra.lse - sinks[0][:, None])
    return _tokens_first((out * share[..., None]).to(out.dtype), query)


@functools.cache
def _compiled_flex_attention() -> Function:
    return torch.compile(_flex_attention, dynamic=False)


def _flex(query: Tensor, options: Mapping[str, Any]) -> Function:
    @functools.cache
    def mask() -> Any:
        from torch.nn.attention.flex_attention import create_block_mask

        tokens, window, starts = query.shape[-3], options.get("window"), options.get("query_starts")
        positions = torch.arange(tokens, device=query.device)
        documents = None if starts is None else torch.bucketize(positions, starts, right=True)

        def sees(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
            seen = column <= row
            if window:
                seen = seen & (column > row - window)
            return seen if documents is None else seen & (documents[row] == documents[column])

        if not options["causal"]:
            return None
        return create_block_mask(sees, None, None, tokens, tokens, query.device)

    softcap = options.get("softcap")
    return lambda *tensors: _compiled_flex_attention()(*tensors, mask=mask(), softcap=softcap)


def peers_for(
    query: Tensor, options: Mapping[str, Any], lengths: list[int], has_sinks: bool
) -> dict[str, Function]:
    """The peers that take these options, for sequences of these lengths.

    A model makes its masks once for all its layers, so no peer is charged for making one.
    """
    tokens, device = query.shape[-3], query.device
    causal, window, softcap = options["causal"], options.get("window"), options.get("softcap")
    masking = {"causal": causal, "window": window, "query_starts": options.get("query_starts")}

    @functools.cache  # Made only if it is used, since it grows with the square of the length.
    def seen() -> Tensor:
        return formulas.attention_mask(tokens, tokens, device, **masking)

    peers = {"flex": _flex(query, options)}
    if softcap or has_sinks:
        peers["eager"] = lambda *tensors: _holding_scores(*tensors, seen=seen(), softcap=softcap)
    elif window or "query_starts" in options:
        peers["eager"] = lambda *tensors: _sdpa(*tensors, repeats=True, attn_mask=seen())
        starts = torch.tensor([0, *lengths], device=device).cumsum(0, dtype=torch.int32)
        peers["varlen"] = _varlen(starts, max(lengths), window)
    else:
        peers["eager"] = functools.partial(_sdpa, repeats=False, is_causal=causal)
        peers |= {name: functools.partial(_by_back_end, name, causal) for name in _BACK_ENDS}
        peers["torch_npu"] = functools.partial(npu_peers.attention, causal=causal)
    return peers
