"""Joins the quantised matrices of experts into stacks, and takes those apart. No value changes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from treadle._ops.quantized_weight import BLOCK
from treadle._quantized.weight import QuantizedWeight, as_integers, from_integers


def _with_scales_of_rows(weight: QuantizedWeight) -> QuantizedWeight:
    return weight[:, :] if weight.codes.ndim == 3 else weight[:]


def _combined(
    weights: Sequence[QuantizedWeight],
    combine: Callable[[list[Tensor]], Tensor],
    may_keep_blocks: bool,
) -> QuantizedWeight:
    """They have one shape, format and group."""
    if not (may_keep_blocks and all(each.has_blocks for each in weights)):
        weights = [*map(_with_scales_of_rows, weights)]
    zeros = None
    if any(each.zero_point is not None for each in weights):
        absent = torch.zeros_like(weights[0].scale, dtype=torch.int8)
        zeros = combine([absent if w.zero_point is None else w.zero_point for w in weights])
    codes = from_integers(combine([as_integers(each.codes) for each in weights]))
    # Scales of different dtypes are promoted, which is exact.
    scale = combine([each.scale for each in weights])
    return QuantizedWeight(codes, scale, zeros, weights[0].group)


def stacked(matrices: Sequence[QuantizedWeight]) -> QuantizedWeight:
    return _combined(matrices, torch.stack, may_keep_blocks=True)


def joined(gate: QuantizedWeight, up: QuantizedWeight, interleaved: bool) -> QuantizedWeight:
    """The `gate_up` of two stacks."""
    may_keep_blocks = not interleaved and gate.shape[1] % BLOCK == 0
    return _combined((gate, up), lambda pair: joined_halves(pair, interleaved), may_keep_blocks)


def halves(gate_up: QuantizedWeight, interleaved: bool) -> list[QuantizedWeight]:
    """The stacks of gate and up."""
    if interleaved or gate_up.shape[1] % (2 * BLOCK):
        gate_up = _with_scales_of_rows(gate_up)
    codes, scales = (halves_of(each, interleaved) for each in (gate_up.codes, gate_up.scale))
    zeros = [None] * 2 if gate_up.zero_point is None else halves_of(gate_up.zero_point, interleaved)
    return [
        replace(gate_up, codes=codes[half], scale=scales[half], zero_point=zeros[half])
        for half in range(2)
    ]


def halves_of(gate_up: Tensor, interleaved: bool) -> Sequence[Tensor]:
    """The gate and up parts of a tensor whose second axis is that of the outputs."""
    return (gate_up[:, ::2], gate_up[:, 1::2]) if interleaved else gate_up.chunk(2, 1)


def joined_halves(pair: Sequence[Tensor], interleaved: bool) -> Tensor:
    """Undoes `halves_of`."""
    return torch.stack([*pair], 2 if interleaved else 1).flatten(1, 2)
