"""Rounds a weight to the nearest code. No value is clipped, and no calibration data is needed."""

import torch
from torch import Tensor

from treadle._ops.quantized_weight import BLOCK
from treadle._quantized.packing import pack_signed
from treadle._quantized.stacks import stacked
from treadle._quantized.weight import QuantizedWeight
from treadle._torch.plain import FLOAT_DTYPES, PLAIN_TYPES

FORMATS = ("fp8", "int8", "int4")
_FLOAT8 = torch.float8_e4m3fn
# Bounds the copies in f32.
_ROWS_AT_ONCE = 16 * BLOCK


def check_options(format: str, group: int) -> None:
    if format not in FORMATS:
        raise ValueError(f"quantize: format is {format!r}; expected one of {[*FORMATS]}")
    if type(group) is not int:
        raise TypeError(f"quantize: group is {group!r}; expected an integer")
    if group < 0:
        raise ValueError(f"quantize: group is {group}; expected a size, or 0 for whole rows")


def suits(weight: Tensor, format: str) -> bool:
    return format != "int4" or weight.shape[-1] % 8 == 0


def check_weight(name: str, weight: Tensor, format: str) -> None:
    if type(weight) not in PLAIN_TYPES:
        raise TypeError(f"quantize: {name} is a {type(weight).__name__}; expected a plain tensor")
    if weight.dtype not in FLOAT_DTYPES:
        raise TypeError(f"quantize: {name} has dtype {weight.dtype}; expected f32, f16 or bf16")
    if weight.ndim not in (2, 3) or weight.numel() == 0 or not suits(weight, format):
        raise ValueError(
            f"quantize: {name} has shape {list(weight.shape)}; expected a matrix that is not "
            "empty, or a stack of them, and for int4 a multiple of 8 columns"
        )
    if weight.is_meta:
        raise ValueError(f"quantize: {name} is on the meta device, as offloaded weights are")
    if not torch.stack(weight.detach().aminmax()).isfinite().all():
        raise ValueError(f"quantize: {name} holds a NaN or an infinity")


def _rounded_up(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds up, so the largest value keeps a code. It is at least f32's least normal number."""
    scale = scale.clamp(min=torch.finfo(torch.float32).tiny)
    stored = scale.to(dtype)
    return torch.where(stored < scale, stored.nextafter(stored.new_tensor(torch.inf)), stored)


def _round_rows(rows: Tensor, format: str, group: int) -> tuple[Tensor, Tensor, Tensor | None]:
    count, width = rows.shape
    height, size = BLOCK if format == "fp8" and group == BLOCK else 1, min(group or width, width)
    padded = torch.nn.functional.pad(
        rows.contiguous().float(), (0, -width % size, 0, -count % height)
    )
    cells = padded.view(padded.shape[0] // height, height, -1, size)
    low = cells.amin((1, 3), keepdim=True).clamp(max=0)
    high = cells.amax((1, 3), keepdim=True).clamp(min=0)
    zeros = None
    if format == "fp8":
        largest = torch.finfo(_FLOAT8).max
        scale = _rounded_up(torch.maximum(-low, high) / largest, torch.float32)
        codes = (cells / scale).clamp_(-largest, largest)
    elif format == "int8":
        scale = _rounded_up(torch.maximum(-low, high) / 127, rows.dtype)
        codes = (cells / scale).round_()
    else:
        scale = _rounded_up(high / 15 - low / 15, rows.dtype)
        zeros = (-low / scale).round_() - 8
        codes = (cells / scale).round_().add_(zeros).clamp_(-8, 7)
        zeros = zeros[:, 0, :, 0].to(torch.int8)
    codes = codes.view(padded.shape)[:count, :width].to(_FLOAT8 if format == "fp8" else torch.int8)
    return pack_signed(codes, 4) if format == "int4" else codes, scale[:, 0, :, 0], zeros


def round_weight(weight: Tensor, format: str, group: int) -> QuantizedWeight:
    if weight.ndim == 3:
        return stacked([round_weight(each, format, group) for each in weight.detach()])
    parts = [_round_rows(rows, format, group) for rows in weight.detach().split(_ROWS_AT_ONCE)]
    codes, scale, zeros = (
        None if pieces[0] is None else torch.cat(pieces) for pieces in zip(*parts, strict=True)
    )
    return QuantizedWeight(codes, scale, zeros, group)
