"""One call of an operator, as Treadle and as its peers make it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from treadle import _native

EPS = 1e-6

Function = Callable[..., Any]


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)


def map_tensors(function: Function, value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def size_of(*values: Any) -> int:
    """The bytes in these tensors, each counted once."""
    return sum({id(tensor): tensor.nbytes for tensor in tensors_in(values)}.values())


@dataclass
class Work:
    # What PyTorch runs, eagerly or compiled. On f32 inputs it gives the expected result.
    formula: Function
    inputs: tuple[Any, ...]
    # Treadle's call, which takes `provider` and writes `outputs` or else returns its result.
    run: Function
    outputs: Sequence[torch.Tensor] = ()
    read: int = 0
    written: int = 0
    flops: int = 0
    # How many of the leading inputs get a gradient. With `upstream`, only the backward is timed.
    gradients: int = 0
    upstream: tuple[torch.Tensor, ...] = ()
    # Turns a result into values that can be compared, to within `precision`.
    decode: Function = lambda result: result
    precision: float = 0.0
    has_limit: bool = True
    in_place: bool = False
    # A model reads weights and caches from memory, however small they are.
    always_cold: bool = False
    by_wall_clock: bool = False

    def call_of(self, function: Function, prepare: Function | None = None) -> Callable[[], Any]:
        """This work done by a stand-in for `formula`, on tensors that went through `prepare`."""
        inputs, upstream = self.inputs, self.upstream
        if prepare:
            inputs, upstream = map_tensors(prepare, (inputs, upstream))
        if not self.gradients:
            return functools.partial(function, *inputs)
        leaves = [tensor.detach().requires_grad_() for tensor in inputs[: self.gradients]]
        forward = functools.partial(function, *leaves, *inputs[self.gradients :])
        if upstream:
            return functools.partial(
                torch.autograd.grad, forward(), leaves, upstream, retain_graph=True
            )

        def forward_and_backward() -> Any:
            loss = forward()
            return loss.detach(), *torch.autograd.grad(loss, leaves)

        return forward_and_backward


def native_call(op: str, *members: Any) -> Function:
    """The C operator, bound to the members of its arguments in order."""
    return functools.partial(_native.Operator(op), *members)


def native_work(
    op: str,
    members: tuple[Any, ...],
    outputs: Sequence[torch.Tensor],
    formula: Function,
    inputs: tuple[Any, ...],
    **details: Any,
) -> Work:
    """Work that, unless `details` say otherwise, moves each of its tensors once."""
    details.setdefault("written", size_of(outputs))
    details.setdefault("read", size_of(members) - size_of(outputs))
    return Work(formula, inputs, native_call(op, *members), outputs, **details)
