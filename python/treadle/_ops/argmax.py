"""Finds each row's largest value."""

from treadle._arrays import Array, empty_indices
from treadle._record import Record, Result
from treadle._routing import define

_ARGMAX = define(Record("argmax", {"out": Result(empty_indices, ("x",))}, constants=("x",)))


def argmax(x: Array, *, out: Array | None = None, provider: str | None = None) -> Array:
    """Returns the index of the first largest value on the last axis. NaN is the largest."""
    return _ARGMAX()(x=x, out=out, provider=provider)[0]
