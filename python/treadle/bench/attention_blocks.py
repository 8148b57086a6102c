"""Attention's formula, a block of queries at a time, so that it can check long sequences."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from treadle.bench import formulas

_SCORES_IN_A_BLOCK = {"cpu": 1 << 22, "cuda": 1 << 27, "npu": 1 << 27}


def _blocks(
    query: Tensor, queries: range, keys: range, causal: bool, window: int | None
) -> Iterator[tuple[slice, slice]]:
    """Queries of one sequence, and the keys that they may see. The last of each stay aligned."""
    scores_in_a_row = query.shape[0] * query.shape[2] * max(1, len(keys))
    rows = max(1, _SCORES_IN_A_BLOCK[query.device.type] // scores_in_a_row)
    diagonal = keys.stop - queries.stop
    for first in queries[::rows]:
        end = min(first + rows, queries.stop)
        first_key = max(keys.start, first + diagonal - window + 1) if window else keys.start
        end_key = end + diagonal if causal else keys.stop
        if first_key < end_key:
            yield slice(first, end), slice(first_key, end_key)


def _ranges(starts: Tensor) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise(starts.tolist())))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    grad_out: Tensor | None = None,
    *,
    dtype: torch.dtype,
    causal: bool = False,
    window: int | None = None,
    sinks: Tensor | None = None,
    key_spans: Tensor | None = None,
    query_starts: Tensor | None = None,
    key_starts: Tensor | None = None,
    **scoring: Any,
) -> list[Tensor]:
    """The result and, with `grad_out`, the gradients of query, key, value and any sinks.

    Each block is computed in `dtype`. They are added up, and returned, in float32 at least.
    """
    wide = torch.promote_types(dtype, torch.float32)
    inputs = [each.detach().to(dtype) for each in (query, key, value, sinks) if each is not None]
    results = [query.new_zeros((*query.shape[:-1], value.shape[-1]), dtype=wide)]
    if grad_out is not None:
        results += [torch.zeros_like(each, dtype=wide) for each in inputs]

    def part(tensor: Tensor, tokens: slice) -> Tensor:
        if tensor.dim() == 1:  # The sinks.
            return tensor[:]
        return tensor[:, tokens] if query_starts is None else tensor[None, tokens]

    if query_starts is None:
        sequences = [(range(query.shape[1]), range(key.shape[1]))]
    else:
        key_ranges = _ranges(query_starts if key_starts is None else key_starts)
        sequences = list(zip(_ranges(query_starts), key_ranges, strict=True))
    for sequence in sequences:
        for rows, columns in _blocks(part(query, slice(None)), *sequence, causal, window):
            tokens = (rows, columns, columns, rows)
            leaves = [
                each.requires_grad_(grad_out is not None) for each in map(part, inputs, tokens)
            ]
            out = formulas.attention(
                *leaves[:3],
                sinks=None if sinks is None else leaves[3],
                key_spans=None if key_spans is None else key_spans - columns.start,
                causal=causal,
                window=window,
                **scoring,
            )
            part(results[0], rows).copy_(out.detach())
            if grad_out is not None:
                gradients = torch.autograd.grad(out, leaves, part(grad_out, rows).to(dtype))
                for total, gradient in zip(map(part, results[1:], tokens), gradients, strict=True):
                    total.add_(gradient)
    return results
