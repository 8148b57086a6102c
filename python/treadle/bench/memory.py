"""Inputs and outputs, cut from two buffers that are made once."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

_ALIGNMENT = 512
_ROW_PADDING = 64
# A prime, so that the repeats of the random block line up with no row.
_RANDOM_BLOCK = 1_000_003


def _dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class _Buffer:
    def __init__(self, device: torch.device, random_dtype: torch.dtype | None) -> None:
        self.used = 0
        self._device = device
        self._random_dtype = random_dtype
        self._storage = torch.empty(0, device=device).untyped_storage()

    def take(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, offset: int = 0
    ) -> torch.Tensor:
        count = offset + (shape[0] * strides[0] if shape else 1)
        if self._device.type == "npu":
            # torch_npu keeps a shape and a dtype for each storage, so tensors do not share one.
            make = torch.empty if self._random_dtype is None else torch.randn
            data = make(count, dtype=dtype, device=self._device)
            return data.as_strided(shape, strides, offset).detach()
        start, size = self.used, count * dtype.itemsize
        self.used += -(-size // _ALIGNMENT) * _ALIGNMENT
        if self.used > self._storage.nbytes():
            self._grow(max(self.used, self._storage.nbytes() * 3 // 2))
        # Unlike a view, this has a version counter of its own and no base for dynamo to trace.
        tensor = torch.empty(0, dtype=dtype, device=self._device)
        return tensor.set_(self._storage, start // dtype.itemsize + offset, shape, strides)

    def _grow(self, size: int) -> None:
        if self._random_dtype is None:
            data = torch.empty(size, dtype=torch.uint8, device=self._device)
        else:
            count = -(-size // self._random_dtype.itemsize)
            block = torch.randn(min(count, _RANDOM_BLOCK), device=self._device)
            data = block.to(self._random_dtype).repeat(-(-count // len(block)))
        self._storage = data.untyped_storage()


class Memory:
    """Hands out consecutive tensors, and after `rewind` the same addresses again."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self._layout = "dense"
        self._random = _Buffer(device, dtype)
        self._scratch = _Buffer(device, None)

    def rewind(self, layout: str = "dense") -> None:
        self._layout = layout
        self._random.used = self._scratch.used = 0

    def random(self, *shape: int) -> torch.Tensor:
        """Dense normal values. Later cases get the same memory, so they must not be changed."""
        return self._random.take(shape, _dense_strides(shape), self.dtype)

    def activations(self, *shape: int) -> torch.Tensor:
        """Normal values in the layout under test."""
        padding = _ROW_PADDING if self._layout == "strided" else 0
        strides = _dense_strides((*shape[:-1], shape[-1] + padding))
        return self._random.take(shape, strides, self.dtype, int(self._layout == "unaligned"))

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self._scratch.take(shape, _dense_strides(shape), dtype or self.dtype)

    def indices(self, bound: int, count: int) -> torch.Tensor:
        return torch.randint(bound, (count,), device=self.device)


def duplicate(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides and misalignment, for a peer that overwrites its inputs."""
    offset = tensor.data_ptr() % 16 // tensor.itemsize
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    data = tensor.new_empty(offset + last + 1)
    return data.as_strided(tensor.shape, tensor.stride(), offset).copy_(tensor).detach()
