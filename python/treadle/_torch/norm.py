"""The norms. Each keeps the row that it normalised and that row's r."""

from typing import Any

import torch
from torch import Tensor

from treadle._arrays import empty_like
from treadle._ops.norm import empty_rstd
from treadle._torch.functional import Context, Run, functional
from treadle._torch.tensors import empty_if

_OPTIONS = "float eps, float weight_offset, bool round_before_weight, ScalarType? out_dtype"


@functional(f"Tensor x, Tensor? weight, {_OPTIONS}", "(Tensor, Tensor)")
def rms_norm(run: Run, x: Tensor, weight: Tensor | None, *options: Any) -> tuple[Tensor, Tensor]:
    out, rstd = empty_like(x, options[-1]), empty_rstd(x)
    run("rms_norm", x, weight, out, rstd, *options[:-1])
    return out, rstd


@functional(
    "Tensor grad_out, Tensor x, Tensor? weight, Tensor rstd, float weight_offset, bool for_weight",
    "(Tensor, Tensor?)",
)
def rms_norm_backward(
    run: Run,
    grad_out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    weight_offset: float,
    for_weight: bool,
) -> tuple[Tensor, Tensor | None]:
    grad_x, grad_weight = empty_like(x), empty_if(for_weight, weight)
    run("rms_norm_backward", grad_out, x, weight, rstd, grad_x, grad_weight, weight_offset)
    return grad_x, grad_weight


def _keep(ctx: Context, row: Tensor, weight: Tensor | None, rstd: Tensor) -> None:
    ctx.mark_non_differentiable(rstd)
    ctx.save_for_backward(row, weight, rstd)


def _save(ctx: Context, result: Any, x: Tensor, weight: Tensor | None, *options: Any) -> None:
    _keep(ctx, x, weight, result[1])
    ctx.weight_offset = options[1]


def _backward(ctx: Context, grad_out: Tensor, _: None) -> Any:
    return rms_norm_backward.after(
        ctx, grad_out, *ctx.saved_tensors, ctx.weight_offset, ctx.needs_input_grad[1]
    )


rms_norm.differentiate(_save, _backward)


@functional("Tensor x, Tensor weight, float eps", "(Tensor, Tensor)")
def gemma_rms_norm(run: Run, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    out, rstd = empty_like(x), empty_rstd(x)
    run("gemma_rms_norm", x, weight, out, rstd, eps)
    return out, rstd


@functional(
    "Tensor grad_out, Tensor x, Tensor weight, Tensor rstd, bool for_weight", "(Tensor, Tensor?)"
)
def gemma_rms_norm_backward(
    run: Run, grad_out: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, for_weight: bool
) -> tuple[Tensor, Tensor | None]:
    grad_x, grad_weight = empty_like(x), empty_if(for_weight, weight)
    run("gemma_rms_norm_backward", grad_out, x, weight, rstd, grad_x, grad_weight)
    return grad_x, grad_weight


def _save_gemma(ctx: Context, result: Any, x: Tensor, weight: Tensor, eps: float) -> None:
    _keep(ctx, x, weight, result[1])


def _backward_gemma(ctx: Context, grad_out: Tensor, _: None) -> Any:
    return gemma_rms_norm_backward.after(ctx, grad_out, *ctx.saved_tensors, ctx.needs_input_grad[1])


gemma_rms_norm.differentiate(_save_gemma, _backward_gemma)


@functional(f"Tensor x, Tensor residual, Tensor? weight, {_OPTIONS}", "(Tensor, Tensor, Tensor)")
def add_rms_norm(
    run: Run, x: Tensor, residual: Tensor, weight: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    out, total, rstd = empty_like(x, options[-1]), empty_like(residual), empty_rstd(x)
    run("add_rms_norm", x, residual, weight, out, total, rstd, *options[:-1])
    return out, total, rstd


@functional(
    "Tensor grad_out, Tensor? grad_sum, Tensor sum, Tensor? weight, Tensor rstd, "
    "float weight_offset, ScalarType x_dtype, bool for_residual, bool for_weight",
    "(Tensor, Tensor?, Tensor?)",
)
def add_rms_norm_backward(
    run: Run,
    grad_out: Tensor,
    grad_sum: Tensor | None,
    total: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    weight_offset: float,
    x_dtype: torch.dtype,
    for_residual: bool,
    for_weight: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    grads = empty_like(total, x_dtype), empty_if(for_residual, total), empty_if(for_weight, weight)
    run("add_rms_norm_backward", grad_out, grad_sum, total, weight, rstd, *grads, weight_offset)
    return grads


def _save_add(
    ctx: Context, result: Any, x: Tensor, residual: Tensor, weight: Tensor | None, *options: Any
) -> None:
    _keep(ctx, result[1], weight, result[2])
    ctx.weight_offset, ctx.x_dtype = options[1], x.dtype


def _backward_add(ctx: Context, grad_out: Tensor | None, grad_sum: Tensor | None, _: None) -> Any:
    if grad_out is None:
        return grad_sum, grad_sum
    total, weight, rstd = ctx.saved_tensors
    # In one dtype, one tensor is the gradient of both addends.
    apart = ctx.needs_input_grad[1] and total.dtype != ctx.x_dtype
    options = (ctx.weight_offset, ctx.x_dtype, apart, ctx.needs_input_grad[2])
    grad_x, grad_residual, grad_weight = add_rms_norm_backward.after(
        ctx, grad_out, grad_sum, total, weight, rstd, *options
    )
    return grad_x, grad_residual if apart else grad_x, grad_weight


add_rms_norm.differentiate(_save_add, _backward_add)
