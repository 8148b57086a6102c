"""The Gemma norms of sgl-kernel-npu, on any device."""

from __future__ import annotations

from typing import Any

import treadle

__all__ = ["add_gemma_rms_norm", "npu_gemma_rms_norm"]


def npu_gemma_rms_norm(input: Any, weight: Any, eps: float = 1e-6) -> tuple[Any, Any]:
    """Returns the norm scaled by `1 + weight`, and each row's reciprocal RMS in f32."""
    return treadle.gemma_rms_norm(input, weight, eps)


def add_gemma_rms_norm(hidden: Any, weight: Any, residual: Any, eps: float) -> tuple[Any, Any]:
    """Returns the Gemma norm of `hidden + residual`, and that sum."""
    return treadle.add_rms_norm(hidden, residual, weight, eps, weight_offset=1.0)
