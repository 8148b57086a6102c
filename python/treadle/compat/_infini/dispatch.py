"""Gives a function the keywords that all of InfiniOps' have: a stream and an implementation.

Torch is imported late, since NumPy's users need none.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import treadle
from treadle import _native
from treadle._policy import is_batch_invariant

# The name of a C operator, and the members of its arguments in order.
Call = tuple[str, tuple[Any, ...]]

_GENERATED_INDEX = 9
_GENERATED = "ninetoothed"
_DEVICES = {"cpu": "cpu", "cuda": "cuda", "nvidia": "cuda", "npu": "ascend", "ascend": "ascend"}

_operator = functools.cache(_native.Operator)


@functools.cache
def _late(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"treadle.{module}"), name)


def _providers(op: str, device: Any) -> list[str]:
    name = _DEVICES.get(str(device).partition(":")[0])
    return treadle.providers(op, name) if name else []


def _provider_at(index: int | None, op: str, device: Any) -> str | None:
    """None stands for the default choice."""
    if index is None or index == 0:
        return None
    providers = _providers(op, device)
    if index == _GENERATED_INDEX:
        if _GENERATED not in providers:
            raise treadle.UnsupportedError(f"{op}: {_GENERATED} is not available on {device}")
        return _GENERATED
    if not isinstance(index, int) or not 0 < index < len(providers):
        raise ValueError(
            f"{op}: implementation_index is {index!r}; expected an index into {providers}, "
            f"or {_GENERATED_INDEX} for {_GENERATED}"
        )
    return providers[index]


def _run(op: str, members: tuple[Any, ...], stream: int | None, index: int | None) -> None:
    if "torch.autograd.forward_ad" in sys.modules:
        _late("_torch.tensors", "refuse_tangents")(op, members)
    values = [each.detach() if getattr(each, "requires_grad", False) else each for each in members]
    run = functools.partial(_operator(op), *values, stream=stream)
    provider = _provider_at(index, op, getattr(members[0], "device", "cpu"))
    try:
        run(provider=provider)
    except treadle.UnsupportedError:  # A refusal writes nothing.
        if provider is None or index == _GENERATED_INDEX:
            raise
        run()


def translated(translate: Callable[..., Call]) -> Callable[..., None]:
    """A function that runs the one operator which `translate` describes."""

    @functools.wraps(translate, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
    def function(
        *args: Any, stream: int | None = None, implementation_index: int | None = None, **named: Any
    ) -> None:
        _run(*translate(*args, **named), stream, implementation_index)

    del function.__wrapped__  # Its signature lacks the keywords.
    return function


def _preferring(index: int | None, ops: Sequence[str], device: Any) -> Any:
    """A block in which the provider at this index of the first operator is tried first."""
    first = _provider_at(index, ops[0], device)
    if first is None:
        return contextlib.nullcontext()
    orders = {op: sorted(_providers(op, device), key=lambda name: name != first) for op in ops}
    if index == _GENERATED_INDEX:
        orders[ops[0]] = [first]
    orders = {op: order for op, order in orders.items() if order}
    return treadle.policy(per_op=orders, batch_invariant=is_batch_invariant())


def composed(module: str, name: str, *ops: str) -> Callable[..., None]:
    """The function `name` of a module beside this one, which runs `ops` among steps of torch."""

    def function(
        *args: Any, stream: int | None = None, implementation_index: int | None = None, **named: Any
    ) -> None:
        call = _late(f"compat._infini.{module}", name).bind(args, named)
        with _preferring(implementation_index, ops, call.device):
            call.run(stream)

    function.__module__ = "treadle.compat.infini_ops"
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"InfiniOps' `{name}`, on torch tensors."
    return function


class Descriptor:
    """InfiniOps builds one from a call's arguments, and then calls it with others like them.

    Treadle keeps nothing of a call, so each one is checked and planned on its own.
    """

    _op: ClassVar[str]
    _function: ClassVar[Any]

    def __init_subclass__(cls, op: str | None = None, function: Any = None) -> None:
        if op is not None:
            cls._op, cls._function = op, staticmethod(function)

    def __init__(self, *args: Any, **named: Any) -> None:
        pass

    def __call__(self, *args: Any, **named: Any) -> None:
        self._function(*args, **named)

    @staticmethod
    def clear_cache() -> None:
        """Does nothing."""

    @classmethod
    def active_implementation_indices(cls, device: Any) -> list[int]:
        """The values of `implementation_index` that this device serves."""
        providers = _providers(cls._op, device)
        positions = range(min(len(providers), _GENERATED_INDEX))
        return [*positions, *([_GENERATED_INDEX] if _GENERATED in providers else [])]
