"""The operators of quantised weights, on plain arrays. Their C header has the layouts."""

from treadle._arrays import Array, DType, empty, empty_for_linear, shape_of
from treadle._record import GRAD_BIAS, Record, Result, dtype_if_needed, empty_if_typed, shaped
from treadle._routing import define

# This many rows may share their scales.
BLOCK = 128


def _inputs_of(weight: Array) -> tuple[int, ...]:
    """K, or nothing if the weight is no matrix, which the operator then reports."""
    codes = 8 if str(getattr(weight, "dtype", "")).endswith("int32") else 1
    return tuple(codes * extent for extent in shape_of(weight)[1:2])


def _empty_grad_x(grad_out: Array, weight: Array, dtype: DType | None) -> Array | None:
    return empty_if_typed(grad_out, (*grad_out.shape[:-1], *_inputs_of(weight)), dtype)


def _empty_dequantized(weight: Array, scale: Array, dtype: DType | None) -> Array:
    return empty(scale, (*shape_of(weight)[:1], *_inputs_of(weight)), dtype)


_LINEAR_QUANTIZED = define(
    Record(
        "linear_quantized",
        {"out": shaped(empty_for_linear, "x", "weight")},
        Record(
            "linear_quantized_backward",
            {
                "grad_x": Result(
                    _empty_grad_x, ("grad_out", "weight", dtype_if_needed("x")), is_optional=True
                ),
                "grad_bias": GRAD_BIAS,
            },
        ),
        autocasts=True,
        never_cast=("weight", "scale", "zero_point"),
    )
)
_DEQUANTIZE = define(Record("dequantize", {"out": shaped(_empty_dequantized, "weight", "scale")}))


def linear_quantized(
    x: Array,
    weight: Array,
    scale: Array,
    zero_point: Array | None = None,
    bias: Array | None = None,
    *,
    group: int = 0,
    out_dtype: DType | None = None,
    out: Array | None = None,
    provider: str | None = None,
) -> Array:
    """Returns `x @ W.T + bias`, with gradients for x and the bias."""
    return _LINEAR_QUANTIZED()(
        x=x,
        weight=weight,
        scale=scale,
        zero_point=zero_point,
        bias=bias,
        out=out,
        group=group,
        out_dtype=out_dtype,
        provider=provider,
    )[0]


def dequantize(
    weight: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    group: int = 0,
    out_dtype: DType | None = None,
    out: Array | None = None,
    provider: str | None = None,
) -> Array:
    """Returns W, by default in the dtype of the scale."""
    return _DEQUANTIZE()(
        weight=weight,
        scale=scale,
        zero_point=zero_point,
        out=out,
        group=group,
        out_dtype=out_dtype,
        provider=provider,
    )[0]
