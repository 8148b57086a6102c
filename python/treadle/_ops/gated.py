"""Gated activations."""

from treadle._arrays import Array, empty, shape_of
from treadle._native import Operator, empty_like
from treadle._routing import compiling, route, torch_ops

_SILU_AND_MUL = Operator("silu_and_mul")
_GELU_AND_MUL = Operator("gelu_and_mul")
_SWIGLU = Operator("swiglu")
_GEGLU = Operator("geglu")


def halved_shape(x: Array, dim: int) -> list[int]:
    shape = list(shape_of(x))
    # The operator reports a bad dim.
    if hasattr(dim, "__index__") and -len(shape) <= dim < len(shape):
        shape[dim] //= 2
    return shape


def _is_exact(op: str, approximate: str) -> bool:
    if approximate not in ("tanh", "none"):
        raise ValueError(f"{op}: approximate is {approximate!r}; expected 'tanh' or 'none'")
    return approximate == "none"


def silu_and_mul(
    x: Array, dim: int = -1, *, out: Array | None = None, provider: str | None = None
) -> Array:
    """Returns `silu(first half of x) * second half`, split along `dim`."""
    if compiling() or route(x, out):
        return torch_ops().silu_and_mul.into(out, (x,), (dim,), provider)
    if out is None:
        out = empty(x, halved_shape(x, dim))
    _SILU_AND_MUL(x, out, dim, provider)
    return out


def gelu_and_mul(
    x: Array,
    dim: int = -1,
    *,
    approximate: str = "tanh",
    out: Array | None = None,
    provider: str | None = None,
) -> Array:
    """Returns `gelu(first half of x) * second half`. `approximate` is "tanh" or "none"."""
    exact = _is_exact("gelu_and_mul", approximate)
    if compiling() or route(x, out):
        return torch_ops().gelu_and_mul.into(out, (x,), (dim, exact), provider)
    if out is None:
        out = empty(x, halved_shape(x, dim))
    _GELU_AND_MUL(x, out, dim, exact, provider)
    return out


def swiglu(
    x: Array, gate: Array, *, out: Array | None = None, provider: str | None = None
) -> Array:
    """Returns `x * silu(gate)`."""
    if compiling() or route(x, gate, out):
        return torch_ops().swiglu.into(out, (x, gate), (), provider)
    if out is None:
        out = empty_like(x, None)
    _SWIGLU(x, gate, out, provider)
    return out


def geglu(
    x: Array,
    gate: Array,
    *,
    approximate: str = "tanh",
    out: Array | None = None,
    provider: str | None = None,
) -> Array:
    """Returns `x * gelu(gate)`. `approximate` is "tanh" or "none"."""
    exact = _is_exact("geglu", approximate)
    if compiling() or route(x, gate, out):
        return torch_ops().geglu.into(out, (x, gate), (exact,), provider)
    if out is None:
        out = empty_like(x, None)
    _GEGLU(x, gate, out, exact, provider)
    return out
