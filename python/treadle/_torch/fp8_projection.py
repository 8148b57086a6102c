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
    (out,) = fp8.project(fp8.cast([rows], True, False)[0], len(rows), [weight], [bias], dtype)
    return (fp8.shaped(out, (*x.shape[:-1], len(weight))),)


def _empty_gradients(
    x: Tensor, weight: Tensor, for_x: bool, for_weight: bool, **_: Any
) -> tuple[Tensor | None, Tensor | None]:
    return (
        x.new_empty(x.shape) if for_x else None,
        weight.new_empty(weight.shape) if for_weight else None,
    )


def _differentiate(
    grad_out: Tensor,
    x: Tensor,
    weight: Tensor,
    for_x: bool,
    for_weight: bool,
    provider: str | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    refuse_batched("fp8_projection_backward", "grad_out", grad_out)
    _check(x, weight, None, provider)
    if grad_out.shape != (*x.shape[:-1], len(weight)):
        raise ValueError("fp8_projection_backward: grad_out does not have the result's shape")
    rows, grad_x, grad_weight = as_rows(x), None, None
    if for_x or for_weight:
        plain, transposed = fp8.cast([as_rows(grad_out).contiguous()], for_x, for_weight)
    if for_x:
        grad_x = fp8.shaped(fp8.input_gradient(plain, len(rows), [weight], x.dtype), x.shape)
    if for_weight:
        (grad_weight,) = fp8.weight_gradients(
            transposed, fp8.cast([rows], False, True)[1], [weight]
        )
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
    "Tensor grad_out, Tensor x, Tensor weight, bool for_x, bool for_weight",
    ["Tensor?", "Tensor?"],
    _differentiate,
    _empty_gradients,
)


def _save(ctx: Context, arguments: tuple[Any, ...], _: object) -> None:
    x, weight, bias, _, *ctx.choice = arguments
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(x, weight)


def _backward(ctx: Context, grad_out: Tensor) -> Any:
    *needs, for_bias = ctx.needs_input_grad[:3]
    grads = fp8_projection_backward.after(ctx, grad_out, *ctx.saved_tensors, *needs)
    return (*grads, as_rows(grad_out).sum(0, dtype=ctx.bias_dtype) if for_bias else None)


fp8_projection.differentiate(_save, _backward)
