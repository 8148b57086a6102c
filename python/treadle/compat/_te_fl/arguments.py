"""Reads the host's tensors and dtypes."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from treadle._torch.plain import PLAIN_TYPES
from treadle._torch.tensors import refuse_tangents

DTYPES = {4: torch.float32, 5: torch.float16, 6: torch.bfloat16}


def refuse_unserved(op: str, quantizer: Any, *tensors: Any) -> None:
    if quantizer is not None:
        raise NotImplementedError(f"{op}: Treadle takes no quantizer")
    for tensor in tensors:
        # The host's quantized tensors are subclasses that claim an ordinary dtype.
        if tensor is not None and type(tensor) not in PLAIN_TYPES:
            raise NotImplementedError(f"{op}: Treadle takes no {type(tensor).__name__}")
    refuse_tangents(op, tensors)


def dtype_of(op: str, code: Any, default: torch.dtype) -> torch.dtype:
    if code is None:
        return default
    dtype = code if isinstance(code, torch.dtype) else DTYPES.get(getattr(code, "value", code))
    if dtype not in DTYPES.values():
        raise NotImplementedError(f"{op}: Treadle writes f32, f16 and bf16, not the dtype {code}")
    return dtype


def ones_like(tensor: Tensor) -> Tensor:
    """One row of ones, repeated: what makes a gated activation a plain one."""
    return tensor.new_ones(tensor.shape[-1:]).expand(tensor.shape)


def matrix_shape(tensor: Tensor) -> tuple[int, ...]:
    return math.prod(tensor.shape[:-1]), *tensor.shape[-1:]
