"""Matrix products, with partial sums in float32. A backward gives only what is needed."""

from treadle._arrays import Array, DType, empty, empty_for_linear, shape_of
from treadle._quantized.weight import QuantizedWeight, multiply
from treadle._record import (
    GRAD_BIAS,
    Arguments,
    Extra,
    Record,
    Result,
    dtype_if_needed,
    empty_if_typed,
    like_if,
    optional_gradient,
    shaped,
)
from treadle._routing import define


def _empty_grad_x(grad_out: Array, weight: Array, dtype: DType | None) -> Array | None:
    return empty_if_typed(grad_out, (*grad_out.shape[:-1], weight.shape[1]), dtype)


def _with_a_stand_in_for_x(arguments: Arguments) -> Arguments:
    """x is kept only for the weight's gradient, but the struct always takes one of its shape."""
    if arguments["x"] is not None:
        return {**arguments, "for_weight": True}
    grad_out, weight = arguments["grad_out"], arguments["weight"]
    x = weight.new_empty(()).expand(*grad_out.shape[:-1], weight.shape[1])
    return {**arguments, "x": x, "for_weight": False}


_LINEAR = define(
    Record(
        "linear",
        {"out": shaped(empty_for_linear, "x", "weight")},
        Record(
            "linear_backward",
            {
                "grad_x": Result(
                    _empty_grad_x, ("grad_out", "weight", dtype_if_needed("x")), is_optional=True
                ),
                "grad_weight": like_if("for_weight", "weight"),
                "grad_bias": GRAD_BIAS,
            },
            kept_only_for={"x": "weight"},
            schema_types={"x": "Tensor?"},
            to_members=_with_a_stand_in_for_x,
        ),
        autocasts=True,
    )
)


def _empty_product(a: Array, b: Array, trans_a: bool, trans_b: bool, dtype: DType | None) -> Array:
    """The operator reports shapes that do not fit."""
    of_a, of_b = list(shape_of(a)), list(shape_of(b))
    rank = max(len(of_a), len(of_b), 2)
    of_a, of_b = [1] * (rank - len(of_a)) + of_a, [1] * (rank - len(of_b)) + of_b
    batch = [of_b[axis] if of_a[axis] == 1 else of_a[axis] for axis in range(rank - 2)]
    return empty(a, [*batch, of_a[-1 if trans_a else -2], of_b[-2 if trans_b else -1]], dtype)


_C_SHAPE = Extra("SymInt[]", "c_shape", ("c",), lambda _, c: shape_of(c))
_GEMM = define(
    Record(
        "gemm",
        {"out": shaped(_empty_product, "a", "b", "trans_a", "trans_b")},
        Record(
            "gemm_backward",
            {
                "grad_a": optional_gradient("a"),
                "grad_b": optional_gradient("b"),
                "grad_c": Result(
                    empty_if_typed, ("grad_out", _C_SHAPE, dtype_if_needed("c")), is_optional=True
                ),
                "grad_bias": GRAD_BIAS,
            },
        ),
        autocasts=True,
    )
)


def linear(
    x: Array,
    weight: Array | QuantizedWeight,
    bias: Array | None = None,
    *,
    allow_tf32: bool = False,
    out: Array | None = None,
    provider: str | None = None,
) -> Array:
    """Returns `x @ weight.T + bias`, as `torch.nn.functional.linear` does."""
    if type(weight) is QuantizedWeight:
        return multiply(x, weight, bias, out, provider)
    return _LINEAR()(
        x=x, weight=weight, bias=bias, out=out, allow_tf32=allow_tf32, provider=provider
    )[0]


def gemm(
    a: Array,
    b: Array,
    *,
    c: Array | None = None,
    bias: Array | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    trans_a: bool = False,
    trans_b: bool = False,
    allow_tf32: bool = False,
    out: Array | None = None,
    provider: str | None = None,
) -> Array:
    """Returns `alpha * op(a) @ op(b) + beta * c + bias`. Leading axes broadcast.

    `c` is not read when beta is 0, and may be `out`. `out` may be float32 with 16-bit inputs.
    """
    return _GEMM()(
        a=a,
        b=b,
        c=c,
        bias=bias,
        out=out,
        alpha=alpha,
        beta=beta,
        trans_a=trans_a,
        trans_b=trans_b,
        allow_tf32=allow_tf32,
        provider=provider,
    )[0]
