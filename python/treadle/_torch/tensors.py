"""Small steps on torch tensors, all of which torch.compile can trace."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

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


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_rows(tensor: Tensor) -> Tensor:
    """As a matrix, whose rows lie along the last axis."""
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor.unsqueeze(0)


def refuse_tangents(op: str, arguments: Iterable[Any]) -> None:
    """A kernel would drop an input's tangent, or leave a stale one on an output."""
    if forward_ad._current_level < 0:
        return
    for argument in arguments:
        for tensor in argument if isinstance(argument, list) else (argument,):
            if isinstance(tensor, Tensor) and forward_ad.unpack_dual(tensor).tangent is not None:
                raise NotImplementedError(
                    f"{op}: a tensor has a tangent, but forward mode AD (jvp) is not supported"
                )


def is_autocast(tensor: Any) -> bool:
    """Whether `F.linear` would cast this."""
    return (
        isinstance(tensor, Tensor)
        and tensor.is_floating_point()
        and tensor.dtype != torch.float64
        and not tensor.is_meta
        and torch.is_autocast_enabled(tensor.device.type)
    )


def may_autocast() -> bool:
    return torch.compiler.is_dynamo_compiling() or is_autocasting()


def autocast(*tensors: Any) -> Sequence[Any]:
    if not may_autocast():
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


def deliver(op: str, results: Mapping[str, Any], outputs: Mapping[str, Any]) -> tuple[Any, ...]:
    """Copies results into the outputs that are given, in a way that autograd follows."""
    for name, output in outputs.items():
        _check_output(op, name, output, results[name])
    return tuple(
        outputs[name].copy_(result) if name in outputs else result
        for name, result in results.items()
    )
