"""Builds the work of the operators that write FP8 tiles. Each writes a matrix and its transpose."""

from __future__ import annotations

from typing import Any

import torch

from treadle._torch.fp8 import TILE, padded
from treadle.bench.cases import TILE_WRITERS, Shape
from treadle.bench.memory import Memory
from treadle.bench.work import Builder, Work, native_work, random_inputs


def _outputs(memory: Memory, rows: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    scales = memory.empty(width // TILE, rows, dtype=torch.float32)
    return memory.empty(rows, width, dtype=torch.float8_e4m3fn), scales.t()


def _dequantize(result: Any) -> list[torch.Tensor]:
    pairs = zip(result[0:4:2], result[1:4:2], strict=True)
    return [values.float() * scales.repeat_interleave(TILE, 1) for values, scales in pairs]


def _tiles(op: str, memory: Memory, shape: Shape) -> Work:
    inputs = random_inputs(op, memory, shape)
    rows, width = padded(shape[0]), padded(shape[1]) * (2 if "gradients" in op else 1)
    outputs = [*_outputs(memory, rows, width), *_outputs(memory, width, rows)]
    if op == "rms_norm_fp8_tiles":
        outputs.append(memory.empty(shape[0], 1, dtype=torch.float32))
    members = (*inputs, *outputs)
    return native_work(op, members, outputs, inputs, decode=_dequantize, precision=2**-5)


BUILDERS: dict[str, Builder] = dict.fromkeys(TILE_WRITERS, _tiles)
