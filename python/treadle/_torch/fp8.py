"""FP8 matrices and their products, for plain tensors outside autograd.

Every matrix is padded with zeros to whole tiles, so a product never has a ragged edge. Tensor
cores want the summed axis dense, so the backward's products take transposed copies.

A small model's forward is bound by this Python. So it avoids `len(tensor)`, slices and torch's
allocators, each of which costs as much as a launch.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from treadle import _policy
from treadle._native import Operator, UnsupportedError, empty_for_linear, empty_if_untraced
from treadle._providers import explain, fit_of

TILE = 128
_FLOAT8, _FLOAT32 = torch.float8_e4m3fn, torch.float32
_CAST, _LINEAR = Operator("cast_fp8_tiles"), Operator("linear_fp8")


def padded(extent: int) -> int:
    return -(-extent // TILE) * TILE


def width_side_by_side(matrices: Sequence[Tensor]) -> int:
    """The width of the matrices side by side, where each starts at a whole tile."""
    return sum([padded(each.shape[1]) for each in matrices])


class Scaled(NamedTuple):
    """Both are None for a matrix that is not wanted."""

    values: Any = None
    scales: Any = None


ABSENT = Scaled()


def _new(like: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    fresh = empty_if_untraced(like, shape, dtype)
    return like.new_empty(shape, dtype=dtype) if fresh is None else fresh


def empty(like: Tensor, rows: int, width: int, square_blocks: bool = False) -> Scaled:
    """For an operator that writes tiles. The scales have the strides that cuBLAS assumes."""
    down, across = -(-rows // TILE), -(-width // TILE)
    rows = down * TILE
    values = _new(like, (rows, across * TILE), _FLOAT8)
    if square_blocks and across % 4 == 0:
        return Scaled(values, _new(like, (down, across), _FLOAT32))
    if square_blocks:
        return Scaled(values, _new(like, (down, across + -across % 4), _FLOAT32)[:, :across])
    return Scaled(values, like.new_empty_strided((rows, across), (1, rows), dtype=_FLOAT32))


def columns(matrix: Scaled, first: int, end: int) -> Scaled:
    """A view of whole tiles."""
    return Scaled(matrix.values[:, first:end], matrix.scales[:, first // TILE : end // TILE])


def empty_with_room(like: Tensor, shape: Sequence[int], room: int) -> tuple[Scaled, Scaled]:
    """A matrix with `room` more columns on its right, and the part without them."""
    rows, width = shape
    if not room:
        whole = empty(like, rows, width)
        return whole, whole
    whole = empty(like, rows, padded(width) + room)
    return whole, columns(whole, 0, padded(width))


def cast_into_room(x: Tensor, whole: Scaled) -> None:
    end = whole.values.shape[1]
    _CAST(x, *columns(whole, end - padded(x.shape[1]), end))


class Wanted(NamedTuple):
    """The forms of a matrix that some products need."""

    plain: bool
    transposed: bool
    # Further columns of the plain one.
    room: int = 0


class Cast(NamedTuple):
    # It includes the further columns of `Wanted.room`.
    plain: Scaled
    transposed: Scaled


def empty_for_gradient(
    like: Tensor, shape: Sequence[int], wanted: Wanted
) -> tuple[Cast, tuple[Any, ...]]:
    """The matrix and its transpose, and those as the four outputs of an operator."""
    whole = part = ABSENT
    if wanted.plain:
        whole, part = empty_with_room(like, shape, wanted.room)
    transposed = empty(like, shape[1], shape[0]) if wanted.transposed else ABSENT
    return Cast(whole, transposed), (*part, *transposed)


def empty_transposed_input(like: Tensor, rows: int, width: int) -> Scaled:
    """For a weight's gradient. With scales of rows on both sides, that product is much slower."""
    return empty(like, width, rows, True)


def cast_input(x: Tensor, plain: bool = True, transposed: bool = False, room: int = 0) -> Cast:
    whole, part = empty_with_room(x, x.shape, room) if plain else (ABSENT, ABSENT)
    other = empty_transposed_input(x, *x.shape) if transposed else ABSENT
    _CAST(x, *part, *other)
    return Cast(whole, other)


def cast_gradients(grads: Sequence[Tensor], wanted: Wanted) -> Cast:
    """Casts the gradients into one matrix, side by side."""
    width = width_side_by_side(grads)
    cast, outputs = empty_for_gradient(grads[0], (grads[0].shape[0], width), wanted)
    if wanted.plain or wanted.transposed:
        _CAST(grads[0], *outputs, others=grads[1:])
    return cast


def cast_weights(
    weights: Sequence[Tensor], transposed: bool = False, beside: Sequence[Tensor] = ()
) -> Scaled:
    """Weights of one input, one below the other, or the transpose of that.

    Without a transpose, each may have another matrix beside it. A backward casts the weights again:
    a copy kept from the forward would undo FSDP's sharding.
    """
    first, *others = weights
    rows, width = first.shape
    for each in others:
        rows = padded(rows) + each.shape[0]
    if transposed:
        joined = empty(first, width, rows, True)
        _CAST(first, None, None, *joined, True, others=others, below=True)
    elif not beside:
        joined = empty(first, rows, width, True)
        _CAST(first, *joined, None, None, True, others=others, below=True)
    else:
        middle, end = padded(width), width_side_by_side((first, beside[0]))
        joined = empty(first, rows, end, True)
        for (top, *rest), span in ((weights, (0, middle)), (beside, (middle, end))):
            _CAST(top, *columns(joined, *span), None, None, True, others=rest, below=True)
    return joined


def multiply(
    x: Scaled, weight: Scaled, dtype: torch.dtype, bias: Any = None, addend: Any = None
) -> Tensor:
    out = empty_for_linear(x.values, weight.values, dtype)
    _LINEAR(*x, *weight, bias, addend, out)
    return out


def split(joined: Tensor, axis: int, shapes: Sequence[Sequence[int]]) -> Sequence[Tensor]:
    """Views of the matrices of these shapes, which lie along an axis of a padded one."""
    if not any((rows | width) % TILE for rows, width in shapes):
        lengths = [shape[axis] for shape in shapes]
        return joined.split_with_sizes(lengths, axis) if len(shapes) > 1 else (joined,)
    parts, start = [], 0
    for rows, width in shapes:
        top, left = (0, start) if axis else (start, 0)
        parts.append(joined[top : top + rows, left : left + width])
        start += padded(width if axis else rows)
    return parts


def shaped(matrix: Tensor, leading: Sequence[int]) -> Tensor:
    """The matrix with these leading axes. Unlike a view, autograd lets it be overwritten."""
    return matrix.view(*leading, matrix.shape[1]).data


def _joined_bias(weights: Sequence[Tensor], biases: Sequence[Any], dtype: torch.dtype) -> Any:
    joined = weights[0].new_zeros(1, sum(padded(len(each)) for each in weights), dtype=dtype)
    for part, bias in zip(split(joined, 1, [(1, len(w)) for w in weights]), biases, strict=True):
        if bias is not None:
            part.copy_(bias)
    return joined[0]


def project(
    x: Scaled,
    rows: int,
    weights: Sequence[Tensor],
    biases: Sequence[Any],
    dtype: torch.dtype,
    addend: Tensor | None = None,
    beside: Sequence[Tensor] = (),
) -> Sequence[Tensor]:
    """`linear(x, weight, bias)` for each weight, from one product. A single one may be added to."""
    weight, bias = cast_weights(weights, beside=beside), None
    if any(each is not None for each in biases):
        bias = _joined_bias(weights, biases, dtype)
    # What cuBLAS would refuse is added afterwards.
    takes_bias = dtype != _FLOAT32
    takes_addend = (
        addend is not None
        and addend.shape == (x.values.shape[0], weight.values.shape[0])
        and addend.dtype == dtype
        and addend.is_contiguous()
        and addend.data_ptr() % 16 == 0
    )
    out = multiply(x, weight, dtype, bias if takes_bias else None, addend if takes_addend else None)
    if bias is not None and not takes_bias:
        out += bias
    outputs = split(out, 1, [(rows, each.shape[0]) for each in weights])
    if addend is not None and not takes_addend:
        outputs[0].add_(addend)
    return outputs if len(outputs) > 1 else [outputs[0].contiguous()]


def input_gradient(
    grad: Scaled, rows: int, weights: Sequence[Tensor], dtype: torch.dtype
) -> Tensor:
    """`grad` is that of all the outputs of `project`."""
    joined = multiply(grad, cast_weights(weights, transposed=True), dtype)
    return split(joined, 0, [(rows, weights[0].shape[1])])[0].contiguous()


def weight_gradients(grad: Scaled, x: Scaled, weights: Sequence[Tensor]) -> list[Tensor]:
    """`grad` and `x` are transposed."""
    # Offloading gives saved tensors back dense.
    if x.scales.stride(0) % 4:
        blocks = x.scales.shape[1]
        x = Scaled(x.values, torch.nn.functional.pad(x.scales, (0, -blocks % 4))[:, :blocks])
    dtype = functools.reduce(torch.promote_types, (each.dtype for each in weights))
    joined = multiply(grad, x, dtype)
    return [each.contiguous() for each in split(joined, 0, [w.shape for w in weights])]


def weight_gradient(grad: Scaled, x: Tensor, weight: Tensor) -> Tensor:
    """`grad` is transposed, and x has yet to be cast."""
    return weight_gradients(grad, cast_input(x, plain=False, transposed=True)[1], [weight])[0]


@_policy.cached_per_policy
def _why_no_fp8(device: torch.device) -> str:
    if device.type not in ("cpu", "cuda"):
        return f"Treadle has no FP8 products on {device.type}"
    with _disable_current_modes():
        like = torch.empty(0, device=device)
        x, weight = (empty(like, TILE, TILE, each) for each in (False, True))
        # Every model needs cuBLAS for some products, and only it has results in f32.
        explanation = explain(multiply, x, weight, torch.float32)
    fit = fit_of(explanation)
    if device.type == "cpu":
        return "" if fit.is_named_by_policy else "the CPU has no FP8 instructions"
    if not fit.is_tuned:
        name = torch.cuda.get_device_name(device)
        return f"on {name} the policy finds no tuned FP8 product\n{explanation}"
    return ""


def require_fp8(device: torch.device) -> None:
    """A policy may name a CPU provider, to study the numbers. A slow GPU one would be a trap."""
    reason = _why_no_fp8(device)
    if reason:
        raise UnsupportedError(
            f"patch: fp8=True needs a Hopper GPU and cuBLAS 12.9 or later, but {reason}"
        )
