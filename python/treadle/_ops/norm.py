"""RMS norms over the last axis, with r = 1 / sqrt(mean(x^2) + eps)."""

from treadle import _arrays
from treadle._arrays import Array, DType, check_out_dtype, empty, shape_of
from treadle._native import Operator, empty_like
from treadle._routing import compiling, route, torch_ops

_RMS_NORM = Operator("rms_norm")
_ADD_RMS_NORM = Operator("add_rms_norm")
_GEMMA_RMS_NORM = Operator("gemma_rms_norm")


def empty_rstd(x: Array) -> Array:
    return empty(x, (*shape_of(x)[:-1], 1), "float32")


def _given_or_like(output: Array | None, like: Array) -> Array:
    return _arrays.empty_like(like) if output is None else output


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
    run = _RMS_NORM
    if compiling() or route(x, weight, out, rstd_out):
        ops = torch_ops()
        if out is None or ops.records(x, weight, out, rstd_out):
            dtype = ops.dtype_of(out, out_dtype)
            options = (eps, weight_offset, round_before_weight)
            if out is not None or rstd_out is not None:
                y = _given_or_like(out, x)
                ops.writers["rms_norm"].check(x, weight, y, rstd_out, *options, provider)
            results = ops.rms_norm(x, weight, *options, dtype, provider)
            return ops.deliver("rms_norm", results, out=out, rstd_out=rstd_out)[0]
        run = ops.writers["rms_norm"]
    elif out is None:
        out = empty_like(x, out_dtype)
    run(x, weight, out, rstd_out, eps, weight_offset, round_before_weight, provider)
    return out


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
    run, allocate = _ADD_RMS_NORM, empty_like
    if compiling() or route(x, residual, weight, out, rstd_out, residual_out):
        ops = torch_ops()
        outputs = {"out": out, "residual_out": residual_out, "rstd_out": rstd_out}
        if (out is None and residual_out is None) or ops.records(
            x, residual, weight, out, residual_out, rstd_out
        ):
            dtype = ops.dtype_of(out, out_dtype)
            options = (eps, weight_offset, round_before_weight)
            if out is not None or residual_out is not None or rstd_out is not None:
                written = _given_or_like(out, x), _given_or_like(residual_out, residual), rstd_out
                ops.writers["add_rms_norm"].check(x, residual, weight, *written, *options, provider)
            results = ops.add_rms_norm(x, residual, weight, *options, dtype, provider)
            return ops.deliver("add_rms_norm", results, **outputs)[:2]
        run, allocate = ops.writers["add_rms_norm"], _arrays.empty_like
    if out is None:
        out = allocate(x, out_dtype)
    if residual_out is None:
        residual_out = allocate(residual, None)
    run(
        x,
        residual,
        weight,
        out,
        residual_out,
        rstd_out,
        eps,
        weight_offset,
        round_before_weight,
        provider,
    )
    return out, residual_out


def gemma_rms_norm(
    x: Array, weight: Array, eps: float = 1e-6, *, provider: str | None = None
) -> tuple[Array, Array]:
    """Returns `(x * r * (1 + weight), r)`. r is float32 of shape [..., 1], and has no gradient."""
    if compiling() or route(x, weight):
        return torch_ops().gemma_rms_norm(x, weight, eps, provider)
    out, rstd = empty_like(x, None), empty_rstd(x)
    _GEMMA_RMS_NORM(x, weight, out, rstd, eps, provider)
    return out, rstd
