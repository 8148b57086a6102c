"""InfiniOps' two ends of a model: looking tokens up, and drawing the next ones."""

from __future__ import annotations

import torch
from torch import Tensor

import treadle
from treadle._torch.plain import FLOAT_DTYPES
from treadle.compat._infini.forms import Forms, check_output, check_tensor

_INTEGERS = torch.int32, torch.int64
_FLOATS = *FLOAT_DTYPES, torch.float64
# What torch's renormalisation adds to a row's norm.
_NORM_EPS = 1e-7


def _renormalize(ids: Tensor, weight: Tensor, max_norm: float, norm_type: float) -> None:
    """Shrinks the rows that `ids` names. On a device, an id out of range changes no row."""
    rows = ids.clamp(0, len(weight) - 1).long()
    is_named = torch.zeros(len(weight) + 1, dtype=torch.bool, device=ids.device)
    is_named.index_fill_(0, rows.masked_fill(rows != ids, len(weight)), True)
    values = weight[rows].float()
    norms = torch.linalg.vector_norm(values, norm_type, -1, keepdim=True)
    shrinks = is_named[rows, None] & (norms > max_norm)
    factors = torch.where(shrinks, max_norm / (norms + _NORM_EPS), 1)
    weight[rows] = (values * factors).to(weight.dtype)


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None,
    max_norm: float | None,
    norm_type: float,
    scale_grad_by_freq: bool,
    sparse: bool,
    out: Tensor,
) -> None:
    """As in torch, `padding_idx` and the two flags change only a gradient, and there is none."""
    check_tensor("embedding", "weight", weight, (None, None), *FLOAT_DTYPES)
    check_tensor("embedding", "out", out, (*input.shape, weight.shape[1]), weight.dtype)
    if padding_idx is not None and not -len(weight) <= padding_idx < len(weight):
        raise ValueError(
            f"embedding: padding_idx is {padding_idx}; expected one of the {len(weight)} rows"
        )
    # This also checks the ids, before a row of the weight changes.
    treadle.embedding(input, weight, out=out)
    if max_norm is not None and weight.numel():
        _renormalize(input.flatten(), weight, max_norm, norm_type)
        treadle.embedding(input, weight, out=out)


def _embedding_without_norm(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None,
    scale_grad_by_freq: bool,
    sparse: bool,
    out: Tensor,
) -> None:
    _embedding(input, weight, padding_idx, None, 2.0, scale_grad_by_freq, sparse, out)


def _embedding_by_default(input: Tensor, weight: Tensor, out: Tensor) -> None:
    _embedding_without_norm(input, weight, None, False, False, out)


def _sample(
    logits: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    indices: Tensor | None,
    filter_apply_order: str,
    deterministic: bool,
    check_nan: bool,
    seed: int | None,
    offset: int | None,
    out: Tensor,
) -> None:
    """Draws are always deterministic. `top_k` and `top_p` may be on the CPU beside any logits."""
    name = "top_k_top_p_sampling_from_logits"
    if filter_apply_order != "top_k_first":
        error = NotImplementedError if filter_apply_order == "joint" else ValueError
        raise error(f"{name}: filter_apply_order is {filter_apply_order!r}; expected 'top_k_first'")
    if offset is not None and offset < 0:
        raise ValueError(f"{name}: offset is {offset}; expected 0 or more")
    check_tensor(name, "logits", logits, (None, None), *_FLOATS)
    if indices is not None:
        check_tensor(name, "indices", indices, (None,), *_INTEGERS, beside=logits)
    batch = len(logits if indices is None else indices)
    check_tensor(name, "top_k", top_k, (batch,), *_INTEGERS)
    check_tensor(name, "top_p", top_p, (batch,), *_FLOATS)
    check_output(name, "out", out, (batch,), *_INTEGERS, beside=logits)
    if check_nan and logits.isnan().any():
        raise ValueError(f"{name}: logits holds NaN")

    logits = logits.float() if logits.dtype == torch.float64 else logits
    if indices is not None:
        logits = treadle.embedding(indices, logits)
    counts = torch.arange(batch, device=logits.device)
    seeds = torch.empty_like(counts).random_() if seed is None else torch.full_like(counts, seed)
    # InfiniOps turns a filter off where its value is out of range.
    top_p = top_p.float().masked_fill(~((top_p > 0) & (top_p < 1)), 1)
    top_k = top_k.clamp(0, logits.shape[1]).to(logits.device)
    treadle.sample(
        logits,
        seeds,
        counts + (offset or 0),
        temperature=(top_k != 1).float(),  # A top_k of 1 is greedy, also among equal logits.
        top_k=top_k,
        top_p=top_p.to(logits.device),
        out=out,
    )


embedding = Forms("embedding", _embedding_by_default, _embedding_without_norm, _embedding)
top_k_top_p_sampling_from_logits = Forms("top_k_top_p_sampling_from_logits", _sample)
