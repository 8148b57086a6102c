"""Kernels for those of vLLM's operators that normalise or activate, and then quantise to FP8.

They have no IR operator and no layer: vLLM's compiler and models call `torch.ops._C` directly. So
these take the place of vLLM's kernels there. Each has its operator's arguments, and returns why it
declines them, having written nothing, or else an empty string.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import treadle
from treadle.compat._vllm_support import serves

_BLOCK = 128


def _objection(op: str, result: Tensor, x: Tensor, scale_ub: Tensor | None = None) -> str:
    if result.dtype != torch.float8_e4m3fn:
        return f"the result is {result.dtype}, not float8_e4m3fn"
    if scale_ub is not None:
        return "Treadle has no scale_ub"
    return "" if serves(op, x) else f"no provider has {op} for {x.dtype} on {x.device.type}"


def _block_objection(result: Tensor, scales: Tensor, group_size: int, is_transposed: bool) -> str:
    if group_size != _BLOCK:
        return f"group_size is {group_size}, not {_BLOCK}"
    # vLLM places the scales by the flag, and Treadle by their strides.
    axis = -2 if is_transposed else -1
    if scales.ndim < 2 or (scales.shape[axis] > 1 and scales.stride(axis) != 1):
        return "the scales' strides do not match is_scale_transposed"
    if scales.shape[-1] * _BLOCK != result.shape[-1]:
        return f"the scales are not one for each {_BLOCK} columns"
    return ""


def _by_token(scales: Tensor, result: Tensor) -> Tensor:
    """vLLM may flatten the tokens' axes."""
    return scales.view(*result.shape[:-1], scales.shape[-1])


def fused_add_rms_norm_static_fp8_quant(
    result: Tensor, x: Tensor, residual: Tensor | None, weight: Tensor, scale: Tensor, eps: float
) -> str:
    if not (objection := _objection("rms_norm_fp8", result, x)):
        treadle.rms_norm_fp8(x, weight, eps, residual=residual, scale=scale, out=result)
    return objection


def rms_norm_static_fp8_quant(
    result: Tensor, x: Tensor, weight: Tensor, scale: Tensor, eps: float
) -> str:
    return fused_add_rms_norm_static_fp8_quant(result, x, None, weight, scale, eps)


def rms_norm_dynamic_per_token_quant(
    result: Tensor,
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    eps: float,
    scale_ub: Tensor | None,
    residual: Tensor | None,
) -> str:
    if not (objection := _objection("rms_norm_fp8", result, x, scale_ub)):
        scales = scales.view(*result.shape[:-1], 1)
        treadle.rms_norm_fp8(x, weight, eps, residual=residual, out=result, scale_out=scales)
    return objection


def rms_norm_per_block_quant(
    result: Tensor,
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    eps: float,
    scale_ub: Tensor | None,
    residual: Tensor | None,
    group_size: int,
    is_scale_transposed: bool,
) -> str:
    objection = _objection("rms_norm_fp8", result, x, scale_ub) or _block_objection(
        result, scales, group_size, is_scale_transposed
    )
    if not objection:
        scales = _by_token(scales, result)
        treadle.rms_norm_fp8(
            x, weight, eps, residual=residual, scale="block128", out=result, scale_out=scales
        )
    return objection


def silu_and_mul_quant(result: Tensor, x: Tensor, scale: Tensor) -> str:
    if not (objection := _objection("silu_and_mul_fp8", result, x)):
        treadle.silu_and_mul_fp8(x, scale=scale, out=result)
    return objection


def silu_and_mul_per_block_quant(
    result: Tensor,
    x: Tensor,
    scales: Tensor,
    group_size: int,
    scale_ub: Tensor | None = None,
    is_scale_transposed: bool = False,
) -> str:
    objection = _objection("silu_and_mul_fp8", result, x, scale_ub) or _block_objection(
        result, scales, group_size, is_scale_transposed
    )
    if not objection:
        scales = _by_token(scales, result)
        treadle.silu_and_mul_fp8(x, scale="block128", out=result, scale_out=scales)
    return objection


KERNELS: tuple[Callable[..., str], ...] = (
    rms_norm_static_fp8_quant,
    fused_add_rms_norm_static_fp8_quant,
    rms_norm_dynamic_per_token_quant,
    rms_norm_per_block_quant,
    silu_and_mul_quant,
    silu_and_mul_per_block_quant,
)


def _before(ours: Callable[..., str], theirs: Any) -> Callable[..., None]:
    def kernel(keys: Any, *arguments: Any) -> None:
        if objection := ours(*arguments):
            if theirs is None:
                raise treadle.UnsupportedError(f"{ours.__name__}: {objection}")
            theirs.call_boxed(keys, *arguments)

    return kernel


def replace_kernels(library: torch.library.Library, dispatch_key: str) -> None:
    """The kernels stay for as long as `library` lives."""
    operators = getattr(torch.ops, library.ns)
    if missing := [ours.__name__ for ours in KERNELS if not hasattr(operators, ours.__name__)]:
        raise RuntimeError(
            f"TREADLE_VLLM_OPS names fp8, but this build of vLLM lacks {', '.join(missing)}"
        )
    for ours in KERNELS:
        op, theirs = getattr(operators, ours.__name__).default, None
        if op.has_kernel_for_dispatch_key(dispatch_key):
            theirs = torch.library.get_kernel(op, dispatch_key)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            kernel = _before(ours, theirs)
            library.impl(op, kernel, dispatch_key, with_keyset=True, allow_override=True)


@functools.cache
def register() -> torch.library.Library:
    from vllm.platforms import current_platform

    current_platform.import_kernels()
    library = torch.library.Library("_C", "IMPL")
    replace_kernels(library, current_platform.dispatch_key)
    return library
