"""Each operator as a user of PyTorch would write it, with its fused functions where it has any."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.bench.work import EPS

ADAM = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.01}
ADAM_STEP = 1000
_FLOAT8_MAX = 448.0


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, EPS)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight), total


def gemma_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(x, weight + 1)


def swiglu(x: Tensor, gate: Tensor) -> Tensor:
    return x * F.silu(gate)


def geglu(x: Tensor, gate: Tensor) -> Tensor:
    return x * F.gelu(gate, approximate="tanh")


def silu_and_mul(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return swiglu(up, gate)


def gelu_and_mul(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return geglu(up, gate)


def _quantize(y: Tensor) -> tuple[Tensor, Tensor]:
    scale = y.abs().amax(-1, keepdim=True).float().clamp(min=1e-10) / _FLOAT8_MAX
    return (y / scale).to(torch.float8_e4m3fn), scale


def rms_norm_fp8(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return _quantize(rms_norm(x, weight))


def silu_and_mul_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    return _quantize(silu_and_mul(x))


def rotary_embedding(
    query: Tensor, key: Tensor, positions: Tensor, cache: Tensor
) -> tuple[Tensor, Tensor]:
    cos, sin = cache[positions].unsqueeze(1).chunk(2, -1)

    def rotate(heads: Tensor) -> Tensor:
        x, y = heads.chunk(2, -1)
        return torch.cat((x * cos - y * sin, y * cos + x * sin), -1)

    return rotate(query), rotate(key)


def apply_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotate(heads: Tensor) -> Tensor:
        x, y = heads.chunk(2, -1)
        return heads * cos.unsqueeze(1) + torch.cat((-y, x), -1) * sin.unsqueeze(1)

    return rotate(query), rotate(key)


def qk_norm_rotary(
    query: Tensor, key: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    # Models normalise before they transpose, which spares F.rms_norm a copy.
    query = rms_norm(query.transpose(1, 2), q_weight).transpose(1, 2)
    key = rms_norm(key.transpose(1, 2), k_weight).transpose(1, 2)
    return apply_rotary(query, key, cos, sin)


def causal_softmax(x: Tensor) -> Tensor:
    queries, keys = x.shape[-2:]
    if queries == 1:
        return x.softmax(-1)
    columns = torch.arange(keys, device=x.device)
    return x.masked_fill(columns > columns[keys - queries :, None], -torch.inf).softmax(-1)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight)


def gemm(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a, b)


def linear_cross_entropy(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    # A mean's gradient would underflow in f16.
    return F.cross_entropy(F.linear(hidden, weight).float(), target, reduction="sum")


def adam(
    params: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    grads: list[Tensor],
    step: Tensor,
) -> Any:
    """The call that `torch.optim.AdamW(fused=True)` makes."""
    steps = [step] * len(params)
    torch._fused_adamw_(
        params, grads, exp_avgs, exp_avg_sqs, [], steps, amsgrad=False, maximize=False, **ADAM
    )
    return params, exp_avgs, exp_avg_sqs


def decode_attention(query: Tensor, key_cache: Tensor, value_cache: Tensor) -> Tensor:
    """The attention alone: PyTorch is not charged for writing the new key and value."""
    return F.scaled_dot_product_attention(
        query.unsqueeze(2), key_cache, value_cache, enable_gqa=True
    ).squeeze(2)


def embedding(ids: Tensor, table: Tensor) -> Tensor:
    return F.embedding(ids, table)


def argmax(x: Tensor) -> Tensor:
    return x.argmax(-1)
