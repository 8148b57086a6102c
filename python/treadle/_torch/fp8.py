"""FP8 matrices and their products, for plain tensors outside autograd.

Every matrix is padded with zeros to whole tiles, so a product never has a ragged edge. Tensor
cores want the summed axis dense, so the backward's products take transposed copies.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from treadle import _policy
from treadle._native import Operator, UnsupportedError
from treadle._providers import explain, fit_of

TILE = 128
_CAST, _LINEAR = Operator("cast_fp8_tiles"), Operator("linear_fp8")


def padded(extent: int) -> int:
    return -(-extent // TILE) * TILE


class Scaled(NamedTuple):
    """Both are None for a matrix that is not wanted."""

    values: Any = None
    scales: Any = None

    def narrow(self, axis: int, start: int, length: int) -> Scaled:
        """Of whole tiles."""
        if self.values is None or length == self.values.shape[axis]:
            return self
        block = self.values.shape[axis] // self.scales.shape[axis]
        return Scaled(
            self.values.narrow(axis, start, length),
            self.scales.narrow(axis, start // block, length // block),
        )


def _empty(rows: int, width: int, device: torch.device, square_blocks: bool) -> Scaled:
    """The scales have the strides that cuBLAS assumes."""
    values = torch.empty(rows, width, dtype=torch.float8_e4m3fn, device=device)
    blocks = width // TILE
    if square_blocks:
        scales = values.new_empty(rows // TILE, -(-blocks // 4) * 4, dtype=torch.float32)
        return Scaled(values, scales[:, :blocks])
    return Scaled(values, values.new_empty_strided((rows, blocks), (1, rows), dtype=torch.float32))


def empty_pair(
    shape: Sequence[int],
    device: torch.device,
    plain: bool,
    transposed: bool,
    square_blocks: bool = False,
) -> tuple[Scaled, Scaled]:
    """The outputs of an operator that writes tiles: a matrix and its transpose, if wanted."""
    rows, width = map(padded, shape)
    return (
        _empty(rows, width, device, square_blocks) if plain else Scaled(),
        _empty(width, rows, device, square_blocks) if transposed else Scaled(),
    )


def _cast_joined(
    parts: Sequence[Tensor], axis: int, plain: bool, transposed: bool, square_blocks: bool
) -> tuple[Scaled, Scaled]:
    lengths, shape = [padded(part.shape[axis]) for part in parts], list(parts[0].shape)
    shape[axis] = sum(lengths)
    pair, start = empty_pair(shape, parts[0].device, plain, transposed, square_blocks), 0
    for part, length in zip(parts, lengths, strict=True):
        own = *pair[0].narrow(axis, start, length), *pair[1].narrow(1 - axis, start, length)
        _CAST(part, *own, square_blocks)
        start += length
    return pair


def cast(parts: Sequence[Tensor], plain: bool, transposed: bool) -> tuple[Scaled, Scaled]:
    """Activations or gradients, side by side. Each starts at a whole tile."""
    if not (plain or transposed):
        return Scaled(), Scaled()
    return _cast_joined(parts, 1, plain, transposed, square_blocks=False)


def cast_weights(weights: Sequence[Tensor], transposed: bool = False) -> Scaled:
    """Weights of one input, one below the other, or the transpose of that.

    A backward casts them again. A copy kept from the forward would undo FSDP's sharding.
    """
    return _cast_joined(weights, 0, not transposed, transposed, square_blocks=True)[transposed]


def multiply(
    x: Scaled, weight: Scaled, dtype: torch.dtype, bias: Any = None, addend: Any = None
) -> Tensor:
    out = x.values.new_empty(len(x.values), len(weight.values), dtype=dtype)
    _LINEAR(*x, *weight, bias, addend, out)
    return out


def split(joined: Tensor, axis: int, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Views of the matrices of these shapes, which lie along an axis of a padded one."""
    parts, start = [], 0
    for rows, width in shapes:
        top, left = (0, start) if axis else (start, 0)
        parts.append(joined[top : top + rows, left : left + width])
        start += padded(width if axis else rows)
    return parts


def shaped(matrix: Tensor, shape: Sequence[int]) -> Tensor:
    """With leading axes. It is no view to autograd, which would forbid overwriting it."""
    return matrix.view(shape).data


def _joined_bias(weights: Sequence[Tensor], biases: Sequence[Any], dtype: torch.dtype) -> Any:
    if all(bias is None for bias in biases):
        return None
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
) -> list[Tensor]:
    """`linear(x, weight, bias)` for each weight, from one product. A single one may be added to."""
    weight, bias = cast_weights(weights), _joined_bias(weights, biases, dtype)
    # What cuBLAS would refuse is added afterwards.
    takes_bias = dtype != torch.float32
    takes_addend = (
        addend is not None
        and addend.shape == (len(x.values), len(weight.values))
        and addend.dtype == dtype
        and addend.is_contiguous()
        and addend.data_ptr() % 16 == 0
    )
    out = multiply(x, weight, dtype, bias if takes_bias else None, addend if takes_addend else None)
    if bias is not None and not takes_bias:
        out += bias
    outputs = split(out, 1, [(rows, len(each)) for each in weights])
    if addend is not None and not takes_addend:
        outputs[0] += addend
    return outputs if len(outputs) > 1 else [outputs[0].contiguous()]


def input_gradient(
    grad: Scaled, rows: int, weights: Sequence[Tensor], dtype: torch.dtype
) -> Tensor:
    """`grad` is that of all the outputs of `project`."""
    joined = multiply(grad, cast_weights(weights, transposed=True), dtype)
    return joined[:rows, : weights[0].shape[1]].contiguous()


def weight_gradients(grad: Scaled, x: Scaled, weights: Sequence[Tensor]) -> list[Tensor]:
    """`grad` and `x` are transposed."""
    # Offloading gives saved tensors back row-major.
    x = Scaled(x.values, x.scales.t().contiguous().t())
    dtype = functools.reduce(torch.promote_types, (each.dtype for each in weights))
    joined = multiply(grad, x, dtype)
    return [each.contiguous() for each in split(joined, 0, [w.shape for w in weights])]


@functools.lru_cache(maxsize=64)
def _why_no_fp8(device: torch.device, policies: object) -> str:
    """`policies` is only a key."""
    if device.type not in ("cpu", "cuda"):
        return f"Treadle has no FP8 products on {device.type}"
    # The weight's gradient has scales of rows on both sides.
    for square_blocks in (True, False):
        with _disable_current_modes():
            x, weight = (_empty(TILE, TILE, device, each) for each in (False, square_blocks))
            explanation = explain(multiply, x, weight, torch.bfloat16)
        fit = fit_of(explanation)
        if not (fit.is_tuned or (fit.is_named_by_policy and device.type == "cpu")):
            name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
            return f"on {name} the policy finds no tuned FP8 product\n{explanation}"
    return ""


def require_fp8(device: torch.device) -> None:
    """On the CPU, a policy may name the slow provider. On a GPU that would be a silent trap."""
    reason = _why_no_fp8(device, (_policy.thread.policy, _policy.process_policy))
    if reason:
        raise UnsupportedError(
            f"patch: fp8=True needs a Hopper GPU and cuBLAS 12.9 or later, but {reason}"
        )
