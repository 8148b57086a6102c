"""The matrix products. A backward computes only the gradients that are needed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle._arrays import empty, empty_for_linear
from treadle._ops.product import gemm_shape
from treadle._torch.functional import Context, Run, functional
from treadle._torch.tensors import dtype_of, empty_if


def _empty_of(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None) -> Tensor | None:
    """No dtype means that the gradient is not needed."""
    return None if dtype is None else like.new_empty(shape, dtype=dtype)


def _dtype_if(needed: bool, tensor: Tensor | None) -> torch.dtype | None:
    return dtype_of(tensor) if needed else None


@functional(
    "Tensor x, Tensor weight, Tensor? bias, bool allow_tf32, ScalarType? out_dtype", "Tensor"
)
def linear(
    run: Run,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    allow_tf32: bool,
    out_dtype: torch.dtype | None,
) -> Tensor:
    out = empty_for_linear(x, weight, out_dtype)
    run("linear", x, weight, bias, out, allow_tf32)
    return out


@functional(
    "Tensor grad_out, Tensor? x, Tensor weight, bool allow_tf32, ScalarType? x_dtype, "
    "ScalarType? bias_dtype",
    "(Tensor?, Tensor?, Tensor?)",
)
def linear_backward(
    run: Run,
    grad_out: Tensor,
    x: Tensor | None,
    weight: Tensor,
    allow_tf32: bool,
    x_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor | None, ...]:
    shape = (*grad_out.shape[:-1], weight.shape[1])
    grads = (
        _empty_of(grad_out, shape, x_dtype),
        empty_if(x is not None, weight),
        _empty_of(grad_out, weight.shape[:1], bias_dtype),
    )
    if x is None:  # Only the weight's gradient reads it.
        x = weight.new_empty(()).expand(shape)
    run("linear_backward", grad_out, x, weight, *grads, allow_tf32)
    return grads


def _save_linear(
    ctx: Context, result: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> None:
    for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
    ctx.save_for_backward(x if for_weight else None, weight)
    ctx.options = (options[0], _dtype_if(for_x, x), _dtype_if(for_bias, bias))


def _backward_linear(ctx: Context, grad_out: Tensor) -> Any:
    return linear_backward.after(ctx, grad_out, *ctx.saved_tensors, *ctx.options)


linear.differentiate(_save_linear, _backward_linear)

_GEMM_OPTIONS = "float alpha, float beta, bool trans_a, bool trans_b, bool allow_tf32"


@functional(
    f"Tensor a, Tensor b, Tensor? c, Tensor? bias, {_GEMM_OPTIONS}, ScalarType? out_dtype", "Tensor"
)
def gemm(
    run: Run, a: Tensor, b: Tensor, c: Tensor | None, bias: Tensor | None, *rest: Any
) -> Tensor:
    *options, out_dtype = rest
    out = empty(a, gemm_shape(a, b, *options[2:4]), out_dtype)
    run("gemm", a, b, c, bias, out, *options)
    return out


@functional(
    f"Tensor grad_out, Tensor a, Tensor b, {_GEMM_OPTIONS}, bool for_a, bool for_b, "
    "SymInt[] c_shape, ScalarType? c_dtype, ScalarType? bias_dtype",
    "(Tensor?, Tensor?, Tensor?, Tensor?)",
)
def gemm_backward(
    run: Run, grad_out: Tensor, a: Tensor, b: Tensor, *rest: Any
) -> tuple[Tensor | None, ...]:
    *options, for_a, for_b, c_shape, c_dtype, bias_dtype = rest
    grads = (
        empty_if(for_a, a),
        empty_if(for_b, b),
        _empty_of(grad_out, c_shape, c_dtype),
        _empty_of(grad_out, grad_out.shape[-1:], bias_dtype),
    )
    run("gemm_backward", grad_out, a, b, *grads, *options)
    return grads


def _save_gemm(
    ctx: Context, result: Tensor, a: Tensor, b: Tensor, c: Tensor | None, *rest: Any
) -> None:
    bias, *options, _ = rest
    for_a, for_b, for_c, for_bias = ctx.needs_input_grad[:4]
    ctx.save_for_backward(a, b)
    c_shape = () if c is None else c.shape
    ctx.options = (*options, for_a, for_b, c_shape, _dtype_if(for_c, c), _dtype_if(for_bias, bias))


def _backward_gemm(ctx: Context, grad_out: Tensor) -> Any:
    return gemm_backward.after(ctx, grad_out, *ctx.saved_tensors, *ctx.options)


gemm.differentiate(_save_gemm, _backward_gemm)
