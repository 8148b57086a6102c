"""The fused loss. Where the forward has taken the raw gradients, the backward only scales them."""

from typing import Any

import torch
from torch import Tensor

from treadle._arrays import empty
from treadle._ops.product import REDUCTIONS, empty_loss
from treadle._torch.functional import Context, Run, functional

_INPUTS = "Tensor hidden, Tensor weight, Tensor target"
_OPTIONS = "int ignore_index, str reduction, float softcap, bool for_hidden, bool for_weight"


def _dense_if(wanted: bool, like: Tensor, dtype: torch.dtype | None = None) -> Tensor | None:
    return empty(like, like.shape, dtype) if wanted else None


@functional(f"{_INPUTS}, {_OPTIONS}", "(Tensor, Tensor?, Tensor?)")
def linear_cross_entropy(
    run: Run, hidden: Tensor, weight: Tensor, target: Tensor, *options: Any
) -> tuple[Tensor | None, ...]:
    ignore_index, reduction, softcap, for_hidden, for_weight = options
    results = (
        empty_loss(hidden, reduction),
        _dense_if(for_hidden, hidden, torch.float32),
        _dense_if(for_weight, weight, torch.float32),
    )
    scalars = (ignore_index, REDUCTIONS[reduction], softcap)
    run("linear_cross_entropy", hidden, weight, target, *results, *scalars)
    return results


@functional(
    f"Tensor grad_loss, {_INPUTS}, Tensor? raw_grad_hidden, Tensor? raw_grad_weight, {_OPTIONS}",
    "(Tensor?, Tensor?)",
)
def linear_cross_entropy_backward(run: Run, *arguments: Any) -> tuple[Tensor | None, ...]:
    *tensors, ignore_index, reduction, softcap, for_hidden, for_weight = arguments
    grads = _dense_if(for_hidden, tensors[1]), _dense_if(for_weight, tensors[2])
    scalars = (ignore_index, REDUCTIONS[reduction], softcap)
    run("linear_cross_entropy_backward", *tensors, *grads, *scalars)
    return grads


def _save(ctx: Context, result: Any, *arguments: Any) -> None:
    raw_grads = result[1:]
    ctx.mark_non_differentiable(*(raw for raw in raw_grads if raw is not None))
    ctx.save_for_backward(*arguments[:3], *raw_grads)
    ctx.options = arguments[3:6]


def _backward(ctx: Context, grad_loss: Tensor, *_: None) -> Any:
    return linear_cross_entropy_backward.after(
        ctx, grad_loss, *ctx.saved_tensors, *ctx.options, *ctx.needs_input_grad[:2]
    )


linear_cross_entropy.differentiate(_save, _backward)
