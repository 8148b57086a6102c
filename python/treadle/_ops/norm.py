"""RMS norms over the last axis, with r = 1 / sqrt(mean(x^2) + eps)."""

from collections.abc import Callable, Sequence
from typing import Any

from treadle._arrays import Array, DType, check_out_dtype, empty_per_row
from treadle._record import (
    OUT_DTYPE,
    Extra,
    Record,
    Result,
    dtype_of,
    like,
    like_if,
    optional_gradient,
)
from treadle._routing import define

_RSTD = Result(empty_per_row, ("x",), only_for_backward=True)
_GRADIENTS = {"grad_x": like("x"), "grad_weight": optional_gradient("weight")}

_RMS_NORM = define(
    Record(
        "rms_norm",
        {"out": like("x", OUT_DTYPE), "rstd_out": _RSTD},
        Record("rms_norm_backward", _GRADIENTS, renamed={"rstd": "rstd_out"}),
    )
)
_GEMMA_RMS_NORM = define(
    Record(
        "gemma_rms_norm",
        {"out": like("x"), "rstd_out": Result(empty_per_row, ("x",))},
        Record("gemma_rms_norm_backward", _GRADIENTS, renamed={"rstd": "rstd_out"}),
        takes_outputs=False,
    )
)

# In one dtype, one tensor is the gradient of both addends.
_RESIDUAL_APART = Extra(
    "bool",
    "for_residual",
    ("residual", "x"),
    lambda needed, residual, x: needed and residual.dtype != x.dtype,
)


def _gradients_of_addends(
    run: Callable[..., Sequence[Any]], grad_out: Array | None, grad_sum: Array | None, _: None
) -> Sequence[Any]:
    if grad_out is None:
        return grad_sum, grad_sum, None
    grad_x, grad_residual, grad_weight = run(grad_out, grad_sum, None)
    return grad_x, grad_x if grad_residual is None else grad_residual, grad_weight


_ADD_RMS_NORM = define(
    Record(
        "add_rms_norm",
        {"out": like("x", OUT_DTYPE), "residual_out": like("residual"), "rstd_out": _RSTD},
        Record(
            "add_rms_norm_backward",
            {
                "grad_x": like("sum", dtype_of("x")),
                "grad_residual": like_if(_RESIDUAL_APART, "sum"),
                "grad_weight": optional_gradient("weight"),
            },
            renamed={"sum": "residual_out", "grad_sum": "grad_residual_out", "rstd": "rstd_out"},
            gradients=_gradients_of_addends,
            handles_missing=True,
        ),
    )
)


def rms_norm(
    x: Array,
    weight: Array | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out: Array | None = None,
    out_dtype: DType | None = None,
    rstd_out: Array | None = None,
    provider: str | None = None,
) -> Array:
    """Returns `x * r * (weight_offset + weight)`. A weight of None means ones.

    `round_before_weight` rounds `x * r` to the dtype of x first, as transformers' Llama does.
    `rstd_out` receives r, as float32 of shape [..., 1].
    """
    if out_dtype is not None:
        check_out_dtype("rms_norm", out_dtype, x, out)
    return _RMS_NORM()(
        x=x,
        weight=weight,
        out=out,
        rstd_out=rstd_out,
        eps=eps,
        weight_offset=weight_offset,
        round_before_weight=round_before_weight,
        out_dtype=out_dtype,
        provider=provider,
    )[0]


def add_rms_norm(
    x: Array,
    residual: Array,
    weight: Array | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out: Array | None = None,
    out_dtype: DType | None = None,
    rstd_out: Array | None = None,
    residual_out: Array | None = None,
    provider: str | None = None,
) -> tuple[Array, Array]:
    """Returns `(rms_norm(sum), sum)`, with `sum = x + residual` in the dtype of residual.

    `out=x, residual_out=residual` is the in-place form.
    """
    if out_dtype is not None:
        check_out_dtype("add_rms_norm", out_dtype, x, out)
    return _ADD_RMS_NORM()(
        x=x,
        residual=residual,
        weight=weight,
        out=out,
        residual_out=residual_out,
        rstd_out=rstd_out,
        eps=eps,
        weight_offset=weight_offset,
        round_before_weight=round_before_weight,
        out_dtype=out_dtype,
        provider=provider,
    )[:2]


def gemma_rms_norm(
    x: Array, weight: Array, eps: float = 1e-6, *, provider: str | None = None
) -> tuple[Array, Array]:
    """Returns `(x * r * (1 + weight), r)`. r is float32 of shape [..., 1], and has no gradient."""
    return _GEMMA_RMS_NORM()(x=x, weight=weight, eps=eps, provider=provider)
