"""InfiniOps' three ways to choose each token's experts."""

from __future__ import annotations

import torch
from torch import Tensor

import treadle
from treadle._torch.plain import FLOAT_DTYPES
from treadle.compat._infini.forms import Forms, check_output, check_tensor

_ID_DTYPES = torch.int32, torch.int64, torch.uint32
_LEAST_SUM = 1e-20


def _check_choice(name: str, logits: Tensor, is_padding: Tensor | None, **outputs: Tensor) -> int:
    """Takes the weights, the ids and the places, in that order. Returns how many are chosen."""
    check_tensor(name, "gating_output", logits, (None, None), *FLOAT_DTYPES)
    tokens, experts = logits.shape
    first = next(iter(outputs.values()))
    top_k = first.shape[-1] if first.dim() else 0
    dtypes = (torch.float32,), _ID_DTYPES, (torch.int32,)
    for (what, output), allowed in zip(outputs.items(), dtypes, strict=True):
        check_output(name, what, output, (tokens, top_k), *allowed, beside=logits)
    if not 0 < top_k <= experts:
        raise ValueError(f"{name}: the outputs have {top_k} columns; expected 1 to {experts}")
    if is_padding is not None:
        flags = torch.bool, torch.uint8
        check_tensor(name, "is_padding", is_padding, (tokens,), *flags, beside=logits)
    return top_k


def _store_ids(ids: Tensor, is_padding: Tensor | None, ids_out: Tensor, places: Tensor) -> None:
    """A choice's place is its index among all choices, counted rank by rank."""
    if is_padding is not None:
        ids.masked_fill_(is_padding.bool()[:, None], -1)
    (ids_out.view(torch.int32) if ids_out.dtype == torch.uint32 else ids_out).copy_(ids)
    counted = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device)
    places.copy_(counted.view(ids.T.shape).T)


def _topk_softmax(
    gating_output: Tensor,
    bias: Tensor | None,
    is_padding: Tensor | None,
    renormalize: bool,
    topk_weights: Tensor,
    topk_indices: Tensor,
    token_expert_indices: Tensor,
) -> None:
    top_k = _check_choice(
        "topk_softmax",
        gating_output,
        is_padding,
        topk_weights=topk_weights,
        topk_indices=topk_indices,
        token_expert_indices=token_expert_indices,
    )
    # A row whose softmax is NaN scores 0 throughout, so only the bias ranks its experts.
    is_void = ~gating_output.amax(-1, keepdim=True).isfinite()
    logits = gating_output.masked_fill(is_void, 0)
    weights, ids = treadle.route(logits, top_k, renormalize=renormalize, bias=bias)
    # Renormalising leaves chosen scores that are all 0 as they are.
    torch.nan_to_num(weights.masked_fill_(is_void, 0), out=topk_weights)
    _store_ids(ids, is_padding, topk_indices, token_expert_indices)


def _topk_sigmoid(
    gating_output: Tensor,
    e_score_correction_bias: Tensor | None,
    is_padding: Tensor | None,
    renormalize: bool,
    routed_scaling_factor: float,
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
) -> None:
    top_k = _check_choice(
        "topk_sigmoid",
        gating_output,
        is_padding,
        topk_weights=topk_weights,
        topk_ids=topk_ids,
        token_expert_indices=token_expert_indices,
    )
    weights, ids = treadle.route(
        gating_output.nan_to_num(nan=-torch.inf, neginf=-torch.inf),  # NaN scores 0.
        top_k,
        score="sigmoid",
        renormalize=renormalize,
        bias=e_score_correction_bias,
        scale=routed_scaling_factor,
    )
    topk_weights.copy_(weights)
    _store_ids(ids, is_padding, topk_ids, token_expert_indices)


def _best(keys: Tensor, count: int) -> Tensor:
    """The ids of the largest keys. Unlike `torch.topk`, it puts the lower id first among equals."""
    return treadle.route(keys, count)[1].long()


def _check_groups(experts: int, groups: int, top_groups: int, top_k: int) -> None:
    if groups < 1 or experts % groups or experts < 2 * groups:
        raise ValueError(
            f"grouped_topk: num_expert_group is {groups}; "
            f"expected equal groups of two or more of the {experts} experts"
        )
    if not 0 < top_groups <= groups:
        raise ValueError(f"grouped_topk: topk_group is {top_groups}; expected 1 to {groups}")
    if not 0 < top_k <= (most := top_groups * experts // groups):
        raise ValueError(f"grouped_topk: topk is {top_k}; expected 1 to {most}")


def _grouped_topk(
    scores: Tensor,
    bias: Tensor,
    num_expert_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    scoring_func: int,
    topk_values: Tensor,
    topk_indices: Tensor,
) -> None:
    """InfiniOps rounds each score and sum to the dtype of `scores`, which decides among close
    experts, and may be given finished scores. `route` does neither, so here it only ranks.
    """
    name = "grouped_topk"
    check_tensor(name, "scores", scores, (None, None), *FLOAT_DTYPES)
    tokens, experts = scores.shape
    check_tensor(name, "bias", bias, (experts,), *FLOAT_DTYPES, beside=scores)
    _check_groups(experts, num_expert_group, topk_group, topk)
    check_output(name, "topk_values", topk_values, (tokens, topk), torch.float32, beside=scores)
    check_output(name, "topk_indices", topk_indices, (tokens, topk), torch.int32, beside=scores)
    if scoring_func not in (0, 1):
        raise ValueError(f"{name}: scoring_func is {scoring_func!r}; expected 0 or 1 (sigmoid)")

    weights = scores.sigmoid() if scoring_func else scores
    keys = weights + bias.to(scores.dtype)
    in_groups = keys.masked_fill(keys.isnan(), -torch.inf).unflatten(1, (num_expert_group, -1))
    group_keys = in_groups.topk(2).values.sum(-1)
    groups = _best(group_keys, topk_group)
    is_chosen = torch.zeros_like(group_keys, dtype=torch.bool).scatter_(1, groups, True)
    is_out = ~(is_chosen[..., None] & scores.isfinite().view(in_groups.shape)).flatten(1)
    ids = _best(in_groups.flatten(1).nan_to_num().masked_fill(is_out, -torch.inf), topk)
    # Where too few experts are left, InfiniOps repeats the first.
    ids.masked_fill_(is_out.gather(1, ids), 0)
    weights = weights.gather(1, ids).float()
    if renormalize:
        weights /= weights.sum(-1, keepdim=True) + _LEAST_SUM
    # Where too few groups have a score, it gives the first experts equal weights.
    is_void = group_keys.gather(1, groups[:, -1:]) == -torch.inf
    topk_values.copy_((weights * routed_scaling_factor).masked_fill_(is_void, 1 / topk))
    topk_indices.copy_(torch.where(is_void, torch.arange(topk, device=ids.device), ids))


topk_softmax = Forms("topk_softmax", _topk_softmax)
topk_sigmoid = Forms("topk_sigmoid", _topk_sigmoid)
grouped_topk = Forms("grouped_topk", _grouped_topk)
