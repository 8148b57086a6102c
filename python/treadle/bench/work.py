"""One call of an operator, as Treadle and as its peers make it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

import treadle
from treadle import _native
from treadle.bench import formulas
from treadle.bench.cases import OPERATORS, Shape, without_variant
from treadle.bench.memory import Memory

Function = Callable[..., Any]
Call = Callable[[], Any]


class NotServed(Exception):
    """A peer has no kernel for this case, which is no failure."""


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


def first_result(function: Function) -> Function:
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs)[0])


@dataclass
class Work:
    # What PyTorch runs, eagerly or compiled. On f32 inputs it gives the expected result.
    formula: Function
    inputs: tuple[Any, ...]
    # Treadle's side: a public function that takes `inputs`, or else a C operator that is bound to
    # its arguments and writes `outputs`. Both take `provider`.
    ours: Function
    outputs: Sequence[torch.Tensor] = ()
    # Keyword arguments of the formula, and of any function that stands in for it.
    options: Mapping[str, Any] = field(default_factory=dict)
    bytes_read: int = 0
    bytes_written: int = 0
    flops: int = 0
    # The indices of the inputs that get a gradient. With `upstream`, only the backward is timed.
    differentiated: Sequence[int] = ()
    upstream: tuple[torch.Tensor, ...] = ()
    # Turns a result into values that can be compared, to within `precision`.
    decode: Function = lambda result: result
    precision: float = 0.0
    # Whether memory bounds the work, so that the limit is worth timing.
    has_limit: bool = True
    in_place: bool = False
    # Timed out of cache at any size, since a model's weights and caches never stay there.
    always_cold: bool = False
    # Timed without a CUDA graph.
    by_wall_clock: bool = False
    # The columns are timed in turns, since this much arithmetic slows a chip as it heats.
    takes_turns: bool = False
    # Gives the expected result, where the formula in f32 would not fit in memory.
    expected: Call | None = None
    # If given, the only peers, by name. Each stands in for `formula`.
    peers: Mapping[str, Function] | None = None
    # More columns, by name: Treadle on the same values in another form. Each returns its result.
    other_forms: Mapping[str, Call] = field(default_factory=dict)

    @property
    def bytes_moved(self) -> int:
        return self.bytes_read + self.bytes_written

    def our_call(self, provider: str | None) -> Call:
        ours = functools.partial(self.ours, provider=provider) if provider else self.ours
        return ours if self.outputs else self.call_of(ours)

    def call_of(self, function: Function, prepare: Function | None = None) -> Call:
        """This work done by a stand-in for `formula`, on tensors that went through `prepare`."""
        inputs, upstream = list(self.inputs), self.upstream
        if prepare:
            inputs, upstream = map_tensors(prepare, (inputs, upstream))
        for index in self.differentiated:
            inputs[index] = inputs[index].detach().requires_grad_()
        leaves = [inputs[index] for index in self.differentiated]
        forward = functools.partial(function, *inputs, **self.options)
        if not leaves:
            return forward
        if upstream:
            return functools.partial(
                torch.autograd.grad, forward(), leaves, upstream, retain_graph=True
            )

        def forward_and_backward() -> Any:
            loss = forward()
            return loss.detach(), *torch.autograd.grad(loss, leaves)

        return forward_and_backward


Builder = Callable[[str, Memory, Shape], Work]


def random_inputs(op: str, memory: Memory, shape: Shape) -> tuple[torch.Tensor, ...]:
    """The inputs that `OPERATORS` describes. Vectors are weights, and so are always dense."""
    shapes_for = OPERATORS[op].inputs
    if shapes_for is None:
        raise ValueError(f"{op} has neither a builder nor the shapes of its inputs")
    return tuple(
        memory.random(*each) if len(each) == 1 else memory.activations(*each)
        for each in shapes_for(shape)
    )


def public_work(op: str, memory: Memory, shape: Shape) -> Work:
    """The work of an operator with no builder of its own: its public function, or its backward.

    As for the peers, a time by the wall clock then includes Python, autograd and allocation.
    """
    name, options = op.removesuffix("_backward"), OPERATORS[op].options
    inputs = random_inputs(op, memory, shape)
    work = Work(getattr(formulas, name), inputs, getattr(treadle, name), options=options)
    if op == name:
        work.bytes_read, work.bytes_written = size_of(inputs), size_of(work.our_call(None)())
        return work
    saved: list[torch.Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        results = work.ours(*(each.detach().requires_grad_() for each in inputs), **options)
    work.differentiated = range(len(inputs))
    work.upstream = tuple(memory.activations(*each.shape) for each in tensors_in(results))
    work.bytes_read, work.bytes_written = size_of(work.upstream, saved), size_of(inputs)
    return work


def native_call(op: str, *members: Any) -> Function:
    """The C operator, bound to the members of its arguments in order."""
    return functools.partial(_native.Operator(op), *members)


def native_work(
    op: str,
    members: tuple[Any, ...],
    outputs: Sequence[torch.Tensor],
    inputs: tuple[Any, ...],
    **details: Any,
) -> Work:
    """The C operator's work, beside its formula on `inputs`.

    Unless `details` say otherwise, it moves each of its tensors once, and a backward gives the
    gradients of as many leading inputs as it has outputs.
    """
    details.setdefault("bytes_written", size_of(outputs))
    details.setdefault("bytes_read", size_of(members) - size_of(outputs))
    if op.endswith("_backward"):
        details.setdefault("differentiated", range(len(outputs)))
    op = without_variant(op)
    formula = getattr(formulas, op.removesuffix("_backward"))
    return Work(formula, inputs, native_call(op, *members), outputs, **details)


@functools.cache
def _bound(formula: Function, **options: Any) -> Function:
    return functools.partial(formula, **options)


def with_options(work: Work, members: Mapping[str, Any], **options: Any) -> Work:
    """Sets more members of the C operator, and the formula's options that mean the same.

    The formula becomes another function, so no library's kernel without them stands in for it.
    """
    work.ours = functools.partial(work.ours, **members)
    work.formula = _bound(work.formula, **options)
    return work
