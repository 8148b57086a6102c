"""One linear layer in FP8, as an operator that torch.compile and dispatch modes can see."""

from typing import Any

import torch
from torch import Tensor

from treadle._arrays import refuse_batched
from treadle._torch import fp8
from treadle._torch.functional import Context, functional_of
from treadle._torch.tensors import as_rows


def _empty_result(x: Tensor, weight: Tensor, dtype: torch.dtype, **_: Any) -> tuple[Tensor]:
    return (x.new_empty((*x.shape[:-1], len(weight)), dtype=dtype),)


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, provider: str | None) -> None:
    """Padding would hide a small difference in width."""
    fits = weight.ndim == 2 and x.shape[-1:] == weight.shape[1:]
    if not fits or (bias is not None and bias.shape != weight.shape[:1]):
        shapes = ", ".join(str(list(each.shape)) for each in (x, weight, bias) if each is not None)
        raise ValueError(f"fp8_projection: the shapes are {shapes}; expected [..., K], [N, K], [N]")
    if provider is not None:
        raise ValueError("fp8_projection: it runs several operators; choose providers by a policy")


def _project(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, provider: str | None = None
) -> tuple[Tensor]:
    _check(x, weight, bias, provider)
    fp8.require_fp8(x.device)
    rows = as_rows(x)
    (out,) = fp8.project(fp8.cast_input(rows)[0], len(rows), [weight], [bias], dtype)
    return (fp8.shaped(out, x.shape[:-1]),)


def _empty_gradients(
    grad_out: Tensor, x: Tensor | None, weight: Tensor, x_dtype: torch.dtype | None, **_: Any
) -> tuple[Tensor | None, Tensor | None]:
    shape = (*grad_out.shape[:-1], weight.shape[1])
    return (
        None if x_dtype is None else grad_out.new_empty(shape, dtype=x_dtype),
        None if x is None else weight.new_empty(weight.shape),
    )


def _differentiate(
    grad_out: Tensor,
    x: Tensor | None,
    weight: Tensor,
    x_dtype: torch.dtype | None,
    provider: str | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    """The weight gets a gradient if x is given, and x gets one if its dtype is."""
    refuse_batched("fp8_projection_backward", "grad_out", grad_out)
    _check(grad_out, weight.t(), None, provider)
    shape = (*grad_out.shape[:-1], weight.shape[1])
    if x is not None and x.shape != shape:
        raise ValueError(f"fp8_projection_backward: x has shape {list(x.shape)}; expected {shape}")
    rows, grad_x, grad_weight = as_rows(grad_out).contiguous(), None, None
    plain, transposed = fp8.cast_gradients([rows], fp8.Wanted(x_dtype is not None, x is not None))
    if x_dtype is not None:
        grad_x = fp8.shaped(fp8.input_gradient(plain, len(rows), [weight], x_dtype), shape[:-1])
    if x is not None:
        grad_weight = fp8.weight_gradient(transposed, as_rows(x), weight)
    return grad_x, grad_weight


fp8_projection = functional_of(
    "fp8_projection",
    "Tensor x, Tensor weight, Tensor? bias, ScalarType dtype",
    ["Tensor"],
    _project,
    _empty_result,
)
fp8_projection_backward = functional_of(
    "fp8_projection_backward",
    "Tensor grad_out, Tensor? x, Tensor weight, ScalarType? x_dtype",
    ["Tensor?", "Tensor?"],
    _differentiate,
    _empty_gradients,
)


def _save(ctx: Context, arguments: tuple[Any, ...], _: object) -> None:
    x, weight, bias, _, *ctx.choice = arguments
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.x_dtype = x.dtype if ctx.needs_input_grad[0] else None
    ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)


def _backward(ctx: Context, grad_out: Tensor) -> Any:
    grads = fp8_projection_backward.after(ctx, grad_out, *ctx.saved_tensors, ctx.x_dtype)
    for_bias = ctx.needs_input_grad[2]
    return (*grads, as_rows(grad_out).sum(0, dtype=ctx.bias_dtype) if for_bias else None)


fp8_projection.differentiate(_save, _backward)
