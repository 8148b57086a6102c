"""The product of FP8 activations with a quantised weight, laid out as its tuned providers need."""

from __future__ import annotations

from numbers import Integral

from treadle._arrays import Array, DType, check_out_dtype, empty_for_linear, is_torch, loaded_torch
from treadle._ops.quantized_weight import BLOCK
from treadle._quantized.weight import QuantizedWeight
from treadle._record import Record, shaped
from treadle._routing import define

_LINEAR_FP8 = define(Record("linear_fp8", {"out": shaped(empty_for_linear, "x", "weight")}))
# cuBLAS takes rows in multiples of the first, and scales of squares in rows of the second.
_ROW_MULTIPLE, _SCALE_MULTIPLE = 8, 4


def _check_tensor(name: str, tensor: Array, *dtypes: str) -> None:
    if not is_torch(tensor) or str(tensor.dtype).removeprefix("torch.") not in dtypes:
        found = f"has dtype {tensor.dtype}" if is_torch(tensor) else f"is a {type(tensor).__name__}"
        expected = " or ".join(dtypes)
        raise TypeError(f"linear_fp8: {name} {found}; expected a torch tensor of {expected}")


def _check_weight(weight: QuantizedWeight) -> None:
    """The operator gets scales that are laid out anew, so it cannot check the weight's own."""
    if not isinstance(weight, QuantizedWeight) or weight.format != "fp8":
        found = weight.format if isinstance(weight, QuantizedWeight) else type(weight).__name__
        raise TypeError(f"linear_fp8: weight is {found}; expected a QuantizedWeight of fp8")
    _check_tensor("weight.scale", weight.scale, "float16", "bfloat16", "float32")
    if len(weight.shape) != 2:
        raise ValueError(f"linear_fp8: weight has shape {list(weight.shape)}; expected a matrix")
    if weight.zero_point is not None:
        raise ValueError("linear_fp8: the weight has a zero point; expected none")
    (outputs, width), group = weight.shape, weight.group
    if not isinstance(group, Integral):
        raise TypeError(f"linear_fp8: the weight's group is {group!r}; expected an integer")
    if weight.order is not None or group < 0 or (group % BLOCK and group < width):
        raise ValueError(
            f"linear_fp8: the weight's group is {weight.group}; expected whole rows, or "
            f"neighbours in a multiple of {BLOCK}"
        )
    shapes = [
        [rows, -(-width // group) if group else 1] for rows in (outputs, -(-outputs // BLOCK))
    ]
    if list(weight.scale.shape) not in shapes:
        raise ValueError(
            f"linear_fp8: weight.scale has shape {list(weight.scale.shape)}; expected {shapes[0]} "
            f"or {shapes[1]}"
        )


def _check(q: Array, scale: Array, weight: QuantizedWeight) -> None:
    _check_weight(weight)
    _check_tensor("q", q, "float8_e4m3fn")
    _check_tensor("scale", scale, "float32")
    width = weight.shape[1]
    if q.ndim == 0 or q.shape[-1] != width:
        raise ValueError(
            f"linear_fp8: q has shape {list(q.shape)}; expected a last axis of {width}"
        )
    shapes = [[*q.shape[:-1], columns] for columns in (1, -(-width // BLOCK))]
    if scale.numel() != 1 and list(scale.shape) not in shapes:
        raise ValueError(
            f"linear_fp8: scale has shape {list(scale.shape)}; expected {shapes[0]}, {shapes[1]} "
            "or one element"
        )


def _column_major(scale: Array, rows: int, blocks: int) -> Array:
    return scale.expand(rows, blocks).t().contiguous().t()


def _with_rows(matrix: Array, rows: int) -> Array:
    """Adds rows of zeros."""
    if matrix.shape[0] == rows:
        return matrix
    padded = matrix.new_zeros(rows, matrix.shape[1])
    padded[: matrix.shape[0]] = matrix
    return padded


def _weight_scales(weight: QuantizedWeight, blocks: int) -> Array:
    scale = weight.scale.float()
    if scale.shape[1] == 1:
        scale = scale.expand(-1, blocks)
    elif weight.group > BLOCK:
        scale = scale.repeat_interleave(weight.group // BLOCK, 1)[:, :blocks]
    if not weight.has_blocks:
        return _column_major(scale, scale.shape[0], blocks)
    if scale.shape[1] == blocks and blocks % _SCALE_MULTIPLE == 0:
        return scale.contiguous()
    padded = scale.new_empty(scale.shape[0], blocks + -blocks % _SCALE_MULTIPLE)
    padded[:, :blocks] = scale
    return padded[:, :blocks]


def _is_added_later(bias: Array, q: Array, outputs: int, dtype: DType) -> bool:
    """cuBLAS adds only a bias of the result's 16-bit dtype. The operator refuses a bad one."""
    return (
        is_torch(bias)
        and bias.is_floating_point()
        and (bias.shape, bias.device) == ((outputs,), q.device)
        and not (bias.requires_grad and loaded_torch().is_grad_enabled())
        and (bias.dtype != dtype or dtype.itemsize != 2)
    )


def linear_fp8(
    q: Array,
    scale: Array,
    weight: QuantizedWeight,
    bias: Array | None = None,
    *,
    out_dtype: DType,
    provider: str | None = None,
) -> Array:
    """Returns `(q * scale) @ weight.T + bias` from a product in FP8. It has no gradient.

    `q` and `scale` are what `rms_norm_fp8` or `silu_and_mul_fp8` gives.
    """
    _check(q, scale, weight)
    check_out_dtype("linear_fp8", out_dtype, q)
    outputs, width = weight.shape
    rows, blocks = q.shape[:-1].numel(), -(-width // BLOCK)
    padded_rows = rows + -rows % _ROW_MULTIPLE if q.is_cuda else rows
    if scale.numel() == 1:
        scale = scale.reshape(1, 1)
    else:
        scale = _with_rows(scale.reshape(rows, scale.shape[-1]), padded_rows)
    adds_later = _is_added_later(bias, q, outputs, out_dtype)
    (out,) = _LINEAR_FP8()(
        x=_with_rows(q.reshape(rows, width), padded_rows).contiguous(),
        x_scale=_column_major(scale, padded_rows, blocks),
        weight=weight.codes,
        weight_scale=_weight_scales(weight, blocks),
        bias=None if adds_later else bias,
        out_dtype=out_dtype,
        provider=provider,
    )
    if adds_later:
        out += bias
    return out[:rows].view(*q.shape[:-1], outputs)
