"""Decides, at each call, whether a tensor can be given to our operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import treadle
from treadle._torch.plain import FLOAT_DTYPES, PLAIN_TYPES

Operator = Callable[..., Any]


class Kernels:
    """The operators for one kind of device. Each returns None where the device does not serve."""

    def __init__(self, *, is_complete: bool) -> None:
        # The CPU and CUDA answer every valid call, and also get the products and the loss.
        self.is_complete = is_complete
        find = functools.partial(getattr, treadle) if is_complete else _where_served
        self.rms_norm: Operator = find("rms_norm")
        self.add_rms_norm: Operator = find("add_rms_norm")
        self.swiglu: Operator = find("swiglu")
        self.geglu: Operator = find("geglu")
        self.apply_rotary: Operator = find("apply_rotary")
        self.qk_norm_rotary: Operator = find("qk_norm_rotary")


def _where_served(name: str) -> Operator:
    def call(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        device = x.device.type
        if not treadle.providers(name, device):
            return None
        if torch.is_grad_enabled() and not treadle.providers(f"{name}_backward", device):
            return None
        try:
            return getattr(treadle, name)(x, *args, **kwargs)
        except treadle.UnsupportedError:
            return None

    return call


_COMPLETE = Kernels(is_complete=True)
_PARTIAL = Kernels(is_complete=False)


@functools.cache
def _find_back_end(device: str) -> bool:
    return bool(treadle.providers("rms_norm", device))


@torch.compiler.assume_constant_result
def _has_back_end(device: str) -> bool:
    return _find_back_end(device)


def kernels_for(x: Any) -> Kernels | None:
    """None sends the call to the stock code: float64, meta, tensor subclasses, tracers."""
    if type(x) not in PLAIN_TYPES or x.dtype not in FLOAT_DTYPES or x.is_nested:
        return None
    is_compiling = torch.compiler.is_compiling()
    if not is_compiling and (torch._C._is_tracing() or torch._C._are_functorch_transforms_active()):
        return None
    if x.is_cuda:
        return _COMPLETE if _has_back_end("cuda") else None
    if x.is_cpu:
        return _COMPLETE if _has_back_end("cpu") else None
    # A refusal cannot be caught inside a compiled graph.
    return _PARTIAL if x.device.type == "npu" and not is_compiling else None


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """For a tensor on the CPU or CUDA."""
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def promote(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """torch.promote_types for FLOAT_DTYPES, at a fraction of the cost."""
    return first if first == second else torch.float32
