"""Decides, at each call, whether a tensor can be given to our operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from treadle._ops.experts import experts, route
from treadle._ops.gated import geglu, gelu_and_mul, silu_and_mul, swiglu
from treadle._ops.gated_norm import gated_rms_norm
from treadle._ops.norm import add_rms_norm, rms_norm
from treadle._ops.rotary import apply_rotary, qk_norm_rotary
from treadle._patch.npu import is_cuda, is_npu, where_served
from treadle._providers import providers
from treadle._torch.plain import FLOAT_DTYPES, PLAIN_TYPES, is_plain_tensor

Operator = Callable[..., Any]


class Kernels:
    """The operators for one kind of device. Each returns None where the device does not serve."""

    def __init__(self, *, is_complete: bool) -> None:
        # The CPU and CUDA answer every valid call, and also get the products.
        self.is_complete = is_complete
        self.rms_norm = self._offer(rms_norm)
        self.add_rms_norm = self._offer(add_rms_norm)
        self.swiglu = self._offer(swiglu)
        self.geglu = self._offer(geglu)
        self.silu_and_mul = self._offer(silu_and_mul)
        self.gelu_and_mul = self._offer(gelu_and_mul)
        self.gated_rms_norm = self._offer(gated_rms_norm)
        self.apply_rotary = self._offer(apply_rotary)
        self.qk_norm_rotary = self._offer(qk_norm_rotary)
        self.route = self._offer(route)
        self.experts = self._offer(experts)

    def _offer(self, function: Operator) -> Operator:
        return function if self.is_complete else functools.partial(where_served, function)


_COMPLETE = Kernels(is_complete=True)
_PARTIAL = Kernels(is_complete=False)


@functools.cache
def _find_back_end(device: str) -> bool:
    return bool(providers("rms_norm", device))


@torch.compiler.assume_constant_result
def _has_back_end(device: str) -> bool:
    return _find_back_end(device)


def kernels_for(x: Any) -> Kernels | None:
    """None sends the call to the stock code: float64, meta, subclasses, tracers, forward mode."""
    if type(x) not in PLAIN_TYPES or x.dtype not in FLOAT_DTYPES or x.is_nested:
        return None
    is_compiling = torch.compiler.is_compiling()
    if not is_compiling and (
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    ):
        return None
    # Naming a device costs as much as a small kernel.
    device = "cuda" if not is_compiling and is_cuda(x) else "cpu" if x.is_cpu else x.device.type
    if device in ("cuda", "cpu"):
        return _COMPLETE if _has_back_end(device) else None
    # A refusal cannot be caught inside a compiled graph.
    return _PARTIAL if device == "npu" and not is_compiling else None


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """For a tensor on the CPU, CUDA or an NPU."""
    device = "cpu" if x.is_cpu else "npu" if is_npu(x) else "cuda"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def are_alike(first: Any, second: Any) -> bool:
    return is_plain_tensor(first) and type(second) is Tensor and first.dtype == second.dtype


def promote(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """torch.promote_types for FLOAT_DTYPES, at a fraction of the cost."""
    return first if first == second else torch.float32
