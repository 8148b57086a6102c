"""Sends a call straight to its operator, or through torch where torch must see it."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from treadle._arrays import loaded_torch
from treadle._native import is_autocasting, route
from treadle._operators import operator_of
from treadle._record import RECORDS, Arguments, Record

# Takes members, extras and `provider` by name, and returns the record's results. A member that is
# left out has the struct's default.
Caller: TypeAlias = Callable[..., tuple[Any, ...]]


def _call_in_torch(name: str) -> Callable[[Arguments], tuple[Any, ...]]:
    # torch.compile runs an import that it meets, so a traced call can be the first.
    from treadle._torch.operators import OPERATORS

    return OPERATORS[name].call


# An import statement takes a microsecond, even when it has nothing to load.
_cached_call_in_torch = functools.cache(_call_in_torch)


def define(record: Record) -> Callable[[], Caller]:
    """Adds the operator, and returns a function that gives its caller: `_OP()(x=x, ...)`.

    It takes two steps since torch.compile cannot trace the extension, and passing the arguments
    through one more Python function would cost as much as a small kernel. A call that needs
    nothing of torch does not import it.
    """
    RECORDS[record.torch_name] = record
    name, autocasts, to_members = record.torch_name, record.autocasts, record.to_members

    def traced(**arguments: Any) -> tuple[Any, ...]:
        return _call_in_torch(name)(arguments)

    def through_torch(**arguments: Any) -> tuple[Any, ...]:
        return _cached_call_in_torch(name)(arguments)

    operator = operator_of(record, for_backward=False, through_torch=through_torch)
    direct: Caller = operator
    if to_members is not None:

        def direct(**arguments: Any) -> tuple[Any, ...]:
            if route(*arguments.values()):
                return through_torch(**arguments)
            return operator.run(to_members(arguments))

    def choose_caller() -> Caller:
        torch = loaded_torch()
        if torch is not None and torch.compiler.is_dynamo_compiling():
            return traced
        return through_torch if autocasts and is_autocasting() else direct

    return choose_caller
