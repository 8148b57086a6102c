"""RMSNorm, and LayerNorm as the RMSNorm of centred rows."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from treadle import _native
from treadle.compat._te_fl.arguments import DTYPES, dtype_of, matrix_shape, refuse_unserved

_rms_norm = _native.Operator("rms_norm")
_rms_norm_backward = _native.Operator("rms_norm_backward")


def _check_floats(op: str, **tensors: Tensor | None) -> None:
    """For what only torch's steps touch, which would convert any dtype."""
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype not in DTYPES.values():
            raise TypeError(f"{op}: {name} has dtype {tensor.dtype}; expected f32, f16 or bf16")


def _per_row(op: str, name: str, values: Tensor, x: Tensor) -> Tensor:
    if values.numel() != math.prod(x.shape[:-1]):
        raise ValueError(
            f"{op}: {name} has shape {tuple(values.shape)}; "
            f"expected one value for each row of {tuple(x.shape)}"
        )
    return values.float().reshape(*x.shape[:-1], 1)


@torch.no_grad()
def rmsnorm_fwd(
    input: Tensor,
    weight: Tensor,
    eps: float,
    ln_out: Tensor | None,
    quantizer: Any,
    otype: Any,
    sm_margin: int,
    zero_centered_gamma: bool,
) -> tuple[Tensor, None, Tensor]:
    """Returns the norm, None, and each row's reciprocal RMS in f32."""
    refuse_unserved("rmsnorm_fwd", quantizer, input, weight, ln_out)
    if ln_out is None:
        ln_out = input.new_empty(input.shape, dtype=dtype_of("rmsnorm_fwd", otype, input.dtype))
    rsigma = input.new_empty(input.shape[:-1], dtype=torch.float32)
    _rms_norm(input, weight, ln_out, rsigma.unsqueeze(-1), eps, float(zero_centered_gamma), False)
    return ln_out, None, rsigma


@torch.no_grad()
def rmsnorm_bwd(
    dy: Tensor,
    x: Tensor,
    rsigma: Tensor,
    gamma: Tensor,
    sm_margin: int,
    zero_centered_gamma: bool,
    eps: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of `x` and `gamma`. `rsigma` already holds `eps`."""
    refuse_unserved("rmsnorm_bwd", None, dy, x, gamma)
    rstd = _per_row("rmsnorm_bwd", "rsigma", rsigma, x)
    # The host's layers flatten the leading axes of one of the two and not of the other.
    dy = dy.reshape(x.shape) if matrix_shape(dy) == matrix_shape(x) else dy
    dx, dgamma = x.new_empty(x.shape), gamma.new_empty(gamma.shape)
    _rms_norm_backward(dy, x, gamma, rstd, dx, dgamma, float(zero_centered_gamma))
    return dx, dgamma


@torch.no_grad()
def layernorm_fwd(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    ln_out: Tensor | None,
    quantizer: Any,
    otype: Any,
    sm_margin: int,
    zero_centered_gamma: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the norm, and each row's mean and reciprocal standard deviation in f32."""
    refuse_unserved("layernorm_fwd", quantizer, input, weight, bias, ln_out)
    _check_floats("layernorm_fwd", input=input, bias=bias, ln_out=ln_out)
    for name, tensor, shape in (("bias", bias, input.shape[-1:]), ("ln_out", ln_out, input.shape)):
        if tensor is not None and tensor.shape != shape:
            raise ValueError(
                f"layernorm_fwd: {name} has shape {tuple(tensor.shape)}; expected {tuple(shape)}"
            )
    if ln_out is None:
        ln_out = input.new_empty(input.shape, dtype=dtype_of("layernorm_fwd", otype, input.dtype))
    mu = input.mean(-1, keepdim=True, dtype=torch.float32)
    rows, rsigma = input - mu, torch.empty_like(mu)
    _rms_norm(rows, weight, rows, rsigma, eps, float(zero_centered_gamma), False)
    ln_out.copy_(rows if bias is None else rows.add_(bias))
    return ln_out, mu.squeeze(-1), rsigma.squeeze(-1)


@torch.no_grad()
def layernorm_bwd(
    dy: Tensor,
    x: Tensor,
    mu: Tensor,
    rsigma: Tensor,
    gamma: Tensor,
    sm_margin: int,
    zero_centered_gamma: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `x`, `gamma` and the bias."""
    refuse_unserved("layernorm_bwd", None, dy, x, gamma)
    _check_floats("layernorm_bwd", dy=dy, x=x)
    centred, dy = x - _per_row("layernorm_bwd", "mu", mu, x), dy.float()
    dx, dgamma = rmsnorm_bwd(dy, centred, rsigma, gamma, sm_margin, zero_centered_gamma)
    dx -= dx.mean(-1, keepdim=True)
    return dx.to(x.dtype), dgamma, dy.reshape(matrix_shape(dy)).sum(0).to(gamma.dtype)
