"""Matches a call to one of a function's forms, checks its tensors, and runs it on a stream."""

from __future__ import annotations

import contextlib
import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle._torch.tensors import detached, may_autocast, refuse_tangents

# By a parameter's annotation: the types that it takes, and their name in a message.
_KINDS: dict[str, tuple[tuple[type, ...], str]] = {
    "Tensor": ((Tensor,), "a torch tensor"),
    "int": ((int, numbers.Integral, Tensor), "an integer"),
    "float": ((float, numbers.Real, Tensor), "a number"),
}


def check_tensor(
    function: str,
    name: str,
    tensor: Tensor,
    shape: Sequence[int | None],
    *dtypes: torch.dtype,
    beside: Tensor | None = None,
) -> None:
    """An extent of None may be any. The device must be that of `beside`."""
    if tensor.dtype not in dtypes:
        expected = " or ".join(map(str, dtypes))
        raise TypeError(f"{function}: {name} has dtype {tensor.dtype}; expected {expected}")
    pairs = zip(shape, tensor.shape, strict=False)
    if tensor.dim() != len(shape) or any(wanted not in (None, got) for wanted, got in pairs):
        expected = ", ".join("any" if extent is None else str(extent) for extent in shape)
        raise ValueError(
            f"{function}: {name} has shape {list(tensor.shape)}; expected [{expected}]"
        )
    if beside is not None and tensor.device != beside.device:
        raise ValueError(f"{function}: {name} is on {tensor.device}; expected {beside.device}")


def check_output(
    function: str,
    name: str,
    tensor: Tensor,
    shape: Sequence[int | None],
    *dtypes: torch.dtype,
    beside: Tensor,
) -> None:
    """A copy into it would convert and broadcast, or fail after other outputs were written."""
    check_tensor(function, name, tensor, shape, *dtypes, beside=beside)
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    if tensor.numel() and any(stride == 0 and extent > 1 for stride, extent in pairs):
        raise ValueError(f"{function}: {name} has strides {tensor.stride()}, and overlaps itself")


def _on_stream(function: str, handle: int | None, device: torch.device) -> Any:
    if handle is not None and not isinstance(handle, int):
        raise TypeError(f"{function}: stream is {handle!r}; expected a handle or None")
    if handle is None or device.type == "cpu":
        return contextlib.nullcontext()
    runtime = getattr(torch, device.type)
    if handle == getattr(runtime.current_stream(device), f"{device.type}_stream"):
        return contextlib.nullcontext()
    if handle == 0:
        return runtime.stream(runtime.default_stream(device))
    if not hasattr(runtime, "ExternalStream"):
        raise NotImplementedError(
            f"{function}: torch.{device.type} cannot adopt a stream; make it the current one"
        )
    return runtime.stream(runtime.ExternalStream(handle, device))


class BoundCall(NamedTuple):
    name: str
    form: Callable[..., None]
    arguments: dict[str, Any]
    device: torch.device

    def run(self, stream: int | None) -> None:
        refuse_tangents(self.name, self.arguments.values())
        with contextlib.ExitStack() as stack:
            stack.enter_context(_on_stream(self.name, stream, self.device))
            if may_autocast():
                stack.enter_context(torch.autocast(self.device.type, enabled=False))
            self.form(**{name: detached(value) for name, value in self.arguments.items()})


class Forms:
    """A function's overloads. As in InfiniOps, a parameter that takes None defaults to it."""

    def __init__(self, name: str, *forms: Callable[..., None]) -> None:
        self._name = name
        self._forms = {
            form: {
                each.name: each.annotation for each in inspect.signature(form).parameters.values()
            }
            for form in forms
        }

    def bind(self, args: tuple[Any, ...], named: dict[str, Any]) -> BoundCall:
        for form, types in self._forms.items():
            given = dict(zip(types, args, strict=False)) | named
            arguments = {name: None for name in types if types[name].endswith("| None")} | given
            if len(given) == len(args) + len(named) and arguments.keys() == types.keys():
                self._check_types(types, arguments)
                return BoundCall(self._name, form, arguments, given[next(iter(types))].device)
        expected = " or ".join(f"({', '.join(types)})" for types in self._forms.values())
        raise TypeError(
            f"{self._name}: got {len(args)} positional arguments and the keywords {list(named)}; "
            f"expected {expected}"
        )

    def _check_types(self, types: dict[str, str], arguments: dict[str, Any]) -> None:
        for name, value in arguments.items():
            kind, *others = types[name].split(" | ")
            if kind not in _KINDS or (value is None and "None" in others):
                continue
            accepted, expected = _KINDS[kind]
            if not isinstance(value, accepted):
                raise TypeError(
                    f"{self._name}: {name} is of type {type(value).__name__}; expected {expected}"
                )
