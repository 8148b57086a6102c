"""Gated activations."""

from numbers import Real

from treadle._arrays import Array, DType, empty, shape_of
from treadle._record import OUT_DTYPE, Arguments, Record, like, shaped
from treadle._routing import define


def halved_shape(x: Array, dim: int) -> list[int]:
    shape = list(shape_of(x))
    # The operator reports a bad dim.
    if hasattr(dim, "__index__") and -len(shape) <= dim < len(shape):
        shape[dim] //= 2
    return shape


def _empty_half(x: Array, dim: int, dtype: DType | None) -> Array:
    return empty(x, halved_shape(x, dim), dtype)


def _of_halves(name: str) -> Record:
    backward = Record(f"{name}_backward", {"grad_x": like("x")})
    return Record(name, {"out": shaped(_empty_half, "x", "dim")}, backward)


def _of_a_pair(name: str) -> Record:
    backward = Record(f"{name}_backward", {"grad_x": like("x"), "grad_gate": like("gate")})
    return Record(name, {"out": like("x", OUT_DTYPE)}, backward)


_SILU_AND_MUL = define(_of_halves("silu_and_mul"))
_GELU_AND_MUL = define(_of_halves("gelu_and_mul"))
_SWIGLU = define(_of_a_pair("swiglu"))
_GEGLU = define(_of_a_pair("geglu"))


def _is_exact(op: str, approximate: str) -> bool:
    if approximate not in ("tanh", "none"):
        raise ValueError(f"{op}: approximate is {approximate!r}; expected 'tanh' or 'none'")
    return approximate == "none"


def silu_options(op: str, limit: float | None, alpha: float, up_offset: float) -> Arguments:
    """As the struct takes them, where 0 means no limit and an alpha of 1."""
    for name, value in (("limit", 1.0 if limit is None else limit), ("alpha", alpha)):
        if not isinstance(value, (int, float, Real)):
            raise TypeError(f"{op}: {name} is of type {type(value).__name__}; expected a number")
    if limit is not None and not limit > 0:
        raise ValueError(f"{op}: limit is {limit}; expected more than 0, or None")
    return {
        "limit": 0.0 if limit is None else float(limit),
        "alpha_minus_one": float(alpha) - 1.0,
        "up_offset": up_offset,
    }


def silu_and_mul(
    x: Array,
    dim: int = -1,
    *,
    out: Array | None = None,
    provider: str | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> Array:
    """Returns `silu(first half of x) * second half`, split along `dim`.

    The options are those of `swiglu`.
    """
    if limit is None and alpha == 1.0 and up_offset == 0.0:
        return _SILU_AND_MUL()(x=x, out=out, dim=dim, provider=provider)[0]
    options = silu_options("silu_and_mul", limit, alpha, up_offset)
    return _SILU_AND_MUL()(x=x, out=out, dim=dim, provider=provider, **options)[0]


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
    return _GELU_AND_MUL()(x=x, out=out, dim=dim, exact=exact, provider=provider)[0]


def swiglu(
    x: Array,
    gate: Array,
    *,
    out: Array | None = None,
    provider: str | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> Array:
    """Returns `x * silu(gate)`.

    With the options it is `g * sigmoid(alpha * g) * (u + up_offset)`, where `g = min(gate, limit)`
    and `u = clamp(x, -limit, limit)`. A limit must be positive.
    """
    if limit is None and alpha == 1.0 and up_offset == 0.0:
        return _SWIGLU()(x=x, gate=gate, out=out, provider=provider)[0]
    options = silu_options("swiglu", limit, alpha, up_offset)
    return _SWIGLU()(x=x, gate=gate, out=out, provider=provider, **options)[0]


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
    return _GEGLU()(x=x, gate=gate, out=out, exact=exact, provider=provider)[0]
