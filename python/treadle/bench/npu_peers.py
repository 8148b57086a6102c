"""torch_npu's fused operators, each with the parameters of the formula that it stands in for."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from treadle.bench import formulas
from treadle.bench.formulas import EPS
from treadle.bench.work import Function

# This sparse mode takes one causal mask of a fixed size, for any length.
_RIGHT_DOWN_CAUSAL = 3
_MASK_SIDE = 2048


@functools.cache
def _torch_npu() -> Any:
    return importlib.import_module("torch_npu")


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    y, _, total = _torch_npu().npu_add_rms_norm(x, residual, weight, EPS)
    return y, total


def _apply_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """With the tokens before the heads, as they lie in memory, so that nothing is copied."""
    tables = cos.unsqueeze(2), sin.unsqueeze(2)
    rotate = _torch_npu().npu_rotary_mul
    return tuple(rotate(x.transpose(1, 2), *tables).transpose(1, 2) for x in (query, key))


@functools.cache
def _hidden_keys(device: torch.device) -> Tensor:
    return torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.bool).triu(1).to(device)


def attention(query: Tensor, key: Tensor, value: Tensor, *, causal: bool) -> Tensor:
    heads, head_size = query.shape[2:]
    options: dict[str, Any] = {"scale": head_size**-0.5}
    if causal:
        options |= {"atten_mask": _hidden_keys(query.device), "sparse_mode": _RIGHT_DOWN_CAUSAL}
    return _torch_npu().npu_fusion_attention(query, key, value, heads, "BSND", **options)[0]


_WITH_GRADIENTS: dict[Function, Function] = {
    formulas.rms_norm: lambda x, weight: _torch_npu().npu_rms_norm(x, weight, EPS)[0],
    formulas.silu_and_mul: lambda x: _torch_npu().npu_swiglu(x, -1),
    formulas.apply_rotary: _apply_rotary,
}
_FORWARD_ONLY: dict[Function, Function] = {
    formulas.add_rms_norm: _add_rms_norm,
    formulas.gemma_rms_norm: lambda x, weight: _torch_npu().npu_gemma_rms_norm(x, weight, EPS)[0],
}


def find(formula: Function, needs_gradients: bool) -> Function | None:
    return _WITH_GRADIENTS.get(formula) or (None if needs_gradients else _FORWARD_ONLY.get(formula))
