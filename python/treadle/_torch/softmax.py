"""Causal softmax, which keeps its result."""

from typing import Any

import torch
from torch import Tensor

from treadle._arrays import empty_like
from treadle._torch.functional import Context, Run, functional


@functional("Tensor x, float scale, ScalarType? out_dtype", "Tensor")
def causal_softmax(run: Run, x: Tensor, scale: float, out_dtype: torch.dtype | None) -> Tensor:
    out = empty_like(x, out_dtype)
    run("causal_softmax", x, out, scale)
    return out


@functional("Tensor grad_out, Tensor out, float scale, ScalarType x_dtype", "Tensor")
def causal_softmax_backward(
    run: Run, grad_out: Tensor, out: Tensor, scale: float, x_dtype: torch.dtype
) -> Tensor:
    grad_x = empty_like(out, x_dtype)
    run("causal_softmax_backward", grad_out, out, grad_x, scale)
    return grad_x


def _save(ctx: Context, result: Tensor, x: Tensor, scale: float, _: object) -> None:
    ctx.save_for_backward(result)
    ctx.options = (scale, x.dtype)


def _backward(ctx: Context, grad_out: Tensor) -> Any:
    return (causal_softmax_backward.after(ctx, grad_out, *ctx.saved_tensors, *ctx.options),)


causal_softmax.differentiate(_save, _backward)
