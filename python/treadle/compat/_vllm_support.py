"""Says whether Treadle has an operator for vLLM's tensors, which may be fake or traced."""

import functools

import torch

import treadle
from treadle._torch.plain import FLOAT_DTYPES


@functools.cache
def _ask_providers(op: str, device_type: str) -> bool:
    return device_type in ("cpu", "cuda", "npu") and bool(treadle.providers(op, device_type))


@torch.compiler.assume_constant_result
def _has_provider(op: str, device_type: str) -> bool:
    """Dynamo would trace through the cache, so it is told that the answer is constant."""
    return _ask_providers(op, device_type)


def serves(op: str, x: torch.Tensor, *others: torch.Tensor) -> bool:
    return (
        x.ndim > 0
        and all(tensor.dtype in FLOAT_DTYPES for tensor in (x, *others))
        and _has_provider(op, x.device.type)
    )
