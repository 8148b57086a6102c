"""Arrangements that kernels share. A block is a one-dimensional piece of a row."""

from ninetoothed import Tensor


def _tile_last_axis(tensor: Tensor, size: int) -> Tensor:
    leading = tensor.ndim - 1
    tiled = tensor.tile((1,) * leading + (size,))
    if leading:
        tiled.dtype = tiled.dtype.squeeze(tuple(range(leading)))
    return tiled


def block_per_program(tensor: Tensor, block: int) -> Tensor:
    return _tile_last_axis(tensor, block)


def row_per_program(tensor: Tensor, block: int) -> Tensor:
    """Each program sees a list of blocks."""
    return _tile_last_axis(_tile_last_axis(tensor, block), -1)


def vector_beside(rows: Tensor, vector: Tensor, block: int) -> Tensor:
    """Shows every program of `rows` the whole vector, in blocks like its own."""
    tiled = vector.tile((block,)).tile(rows.dtype.shape)
    for _ in range(rows.ndim - 1):
        tiled = tiled.unsqueeze(0)
    return tiled.expand(rows.shape)
