"""The steps of the host's `FusedAdam`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _native
from treadle._adam_state import rounds_stochastically
from treadle.compat._te_fl.arguments import refuse_unserved

_Lists = Sequence[Sequence[Tensor]]

_adam = _native.Operator("multi_tensor_adam")


def _needs_stochastic_rounding(means: Sequence[Tensor], squares: Sequence[Tensor]) -> bool:
    if any(moment.dtype == torch.float16 for moment in squares):
        warnings.warn(
            "multi_tensor_adam: v is float16, which loses the square of a gradient below 0.005 "
            "and then takes huge steps; hold it in float32 or bfloat16",
            stacklevel=2,
        )
    narrow = [moment for moment in (*means, *squares) if moment.dtype != torch.float32]
    stochastic = any(map(rounds_stochastically, narrow))
    if narrow and not stochastic:
        warnings.warn(
            "multi_tensor_adam: this device rounds 16-bit moments to nearest, so they stop "
            "decaying; hold them in float32",
            stacklevel=2,
        )
    return stochastic


def _members(
    noop_flag: Tensor | None,
    tensor_lists: _Lists,
    beta1: float,
    beta2: float,
    eps: float,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> dict[str, Any]:
    """All that the forms share: they differ in the learning rate and the step's number."""
    if len(tensor_lists) not in (4, 5):
        raise ValueError(
            f"multi_tensor_adam: tensor_lists has {len(tensor_lists)} lists; "
            "expected [g, p, m, v] or [g, p, m, v, master]"
        )
    if mode not in (0, 1):
        raise ValueError(f"multi_tensor_adam: mode is {mode!r}; expected 0 (L2) or 1 (AdamW)")
    refuse_unserved("multi_tensor_adam", None, *tensor_lists[1])
    if noop_flag is not None and noop_flag.dtype != torch.int32:
        noop_flag = (noop_flag != 0).int()
    names = "grads", "params", "exp_avgs", "exp_avg_sqs", "masters"
    return dict(
        zip(names, tensor_lists, strict=False),
        skip=noop_flag,
        beta1=beta1,
        beta2=beta2,
        eps=eps,
        weight_decay=weight_decay,
        l2_decay=mode == 0,
        no_bias_correction=not bias_correction,
        stochastic_state=_needs_stochastic_rounding(tensor_lists[2], tensor_lists[3]),
    )


@torch.no_grad()
def _step(
    chunk_size: int,
    noop_flag: Tensor | None,
    tensor_lists: _Lists,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    settings = beta1, beta2, eps, mode, bias_correction, weight_decay
    _adam(**_members(noop_flag, tensor_lists, *settings), lr=lr, step=step)


def multi_tensor_adam(*args: Any, **named: Any) -> Any:
    """Takes `(chunk_size, noop_flag, tensor_lists, lr, beta1, beta2, eps, step, mode,
    bias_correction, weight_decay)` and updates the tensors. With no arguments it returns itself.
    """
    return _step(*args, **named) if args or named else multi_tensor_adam


@torch.no_grad()
def multi_tensor_adam_capturable(
    chunk_size: int,
    noop_flag: Tensor | None,
    tensor_lists: _Lists,
    lr: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    step: Tensor,
    mode: int,
    bias_correction: int,
    weight_decay: float,
    inv_scale: Tensor,
) -> None:
    """A step that a graph can hold. The gradients are left multiplied by `inv_scale`."""
    settings = beta1, beta2, eps, mode, bias_correction, weight_decay
    members = _members(noop_flag, tensor_lists, *settings)
    grads = list(tensor_lists[0])
    if not grads:
        return
    # The operator takes each tensor's own count of the steps before this one, and advances it.
    steps = (step.reshape(1) - 1.0).repeat(len(grads)).unbind()
    _adam(**members, steps=list(steps), lr_tensor=lr, grad_scale=inv_scale.reciprocal())
    factor = inv_scale.reshape(())
    if noop_flag is not None:
        factor = factor.masked_fill(noop_flag.reshape(()) != 0, 1)
    torch._foreach_mul_(grads, factor)


@torch.no_grad()
def multi_tensor_adam_param_remainder(
    chunk_size: int,
    noop_flag: Tensor | None,
    tensor_lists: _Lists,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """A step on `[g, p, m, v, remainder]`. The bits of an f32 master are those of the bf16 `p`,
    shifted left by 16, plus the int16 remainder.
    """
    if len(tensor_lists) != 5 or len({len(tensors) for tensors in tensor_lists}) != 1:
        raise ValueError(
            "multi_tensor_adam_param_remainder: expected five lists of one length, "
            "[g, p, m, v, remainder]"
        )
    settings = beta1, beta2, eps, mode, bias_correction, weight_decay
    members = _members(noop_flag, tensor_lists[:4], *settings) | {"lr": lr, "step": step}
    _adam.check(members)
    for param, remainder in zip(tensor_lists[1], tensor_lists[4], strict=True):
        found = [(each.dtype, each.shape, each.device) for each in (param, remainder)]
        if found != [(dtype, param.shape, param.device) for dtype in (torch.bfloat16, torch.int16)]:
            raise ValueError(
                f"multi_tensor_adam_param_remainder: p and its remainder are {found}; "
                "expected bfloat16 and int16, of one shape and device"
            )
    # One master at a time, since holding them all is what this form avoids.
    for grad, param, mean, square, remainder in zip(*tensor_lists, strict=True):
        high = param.view(torch.int16)
        bits = (high.int() << 16) + remainder
        own = {"grads": [grad], "exp_avgs": [mean], "exp_avg_sqs": [square]}
        _adam(**members | own | {"params": [bits.view(torch.float32)]})
        remainder.copy_(bits)
        high.copy_((bits - remainder) >> 16)
