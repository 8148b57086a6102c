"""Small steps on torch tensors, all of which torch.compile can trace."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle._native import is_autocasting


def records(*tensors: Any) -> bool:
    """Whether autograd must record a call on these."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                return True
    return False


def detached(tensor: Any) -> Any:
    return tensor.detach() if isinstance(tensor, Tensor) and tensor.requires_grad else tensor


def dtype_of(tensor: Any, default: torch.dtype | None = None) -> torch.dtype | None:
    return tensor.dtype if isinstance(tensor, Tensor) else default


def empty_if(wanted: bool, like: Tensor | None) -> Tensor | None:
    return torch.empty_like(like) if wanted and like is not None else None


def is_autocast(tensor: Any) -> bool:
    """Whether `F.linear` would cast this."""
    return (
        isinstance(tensor, Tensor)
        and tensor.is_floating_point()
        and tensor.dtype != torch.float64
        and not tensor.is_meta
        and torch.is_autocast_enabled(tensor.device.type)
    )


def autocast(*tensors: Any) -> Sequence[Any]:
    if not torch.compiler.is_dynamo_compiling() and not is_autocasting():
        return tensors
    return [t.to(torch.get_autocast_dtype(t.device.type)) if is_autocast(t) else t for t in tensors]


def _check_output(op: str, name: str, output: Any, result: Tensor) -> None:
    if not isinstance(output, Tensor):
        raise TypeError(f"{op}: {name} is of type {type(output).__name__}; expected a torch tensor")
    if output.dtype != result.dtype:
        raise TypeError(f"{op}: {name} has dtype {output.dtype}; expected {result.dtype}")
    if output.shape != result.shape or output.device != result.device:
        raise ValueError(
            f"{op}: {name} has shape {list(output.shape)} on {output.device}; "
            f"expected {list(result.shape)} on {result.device}"
        )
    if records(output) and output.is_leaf:
        raise ValueError(f"{op}: {name} is a leaf that requires grad, which cannot be overwritten")


def deliver(op: str, results: Sequence[Any], **outputs: Any) -> tuple[Any, ...]:
    """Copies results into the outputs that are given, in a way that autograd follows."""
    delivered = list(results)
    given = [(i, name) for i, name in enumerate(outputs) if outputs[name] is not None]
    for i, name in given:
        _check_output(op, name, outputs[name], results[i])
    for i, name in given:
        delivered[i] = outputs[name].copy_(results[i])
    return tuple(delivered)
