"""A stand-in for InfiniOps' module `infini.ops`.

The caller allocates the outputs, and the functions return None and record no gradient. Where
InfiniOps' revisions differ, the number and types of the arguments choose the form.
"""

from __future__ import annotations

import numbers
import sys
import types
from typing import Any

from treadle.compat._infini.dispatch import Call, Descriptor, composed, translated

__all__ = [
    "AddRmsNorm",
    "CausalSoftmax",
    "CutlassScaledMm",
    "Embedding",
    "FlashAttnVarlenFunc",
    "FlashAttnWithKvcache",
    "FusedAddRmsNorm",
    "Gemm",
    "GroupedTopk",
    "Linear",
    "ReshapeAndCacheFlash",
    "RmsNorm",
    "RotaryEmbedding",
    "SiluAndMul",
    "Swiglu",
    "TopKTopPSamplingFromLogits",
    "TopkSigmoid",
    "TopkSoftmax",
    "add_rms_norm",
    "causal_softmax",
    "cutlass_scaled_mm",
    "embedding",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "fused_add_rms_norm",
    "gemm",
    "grouped_topk",
    "install",
    "linear",
    "reshape_and_cache_flash",
    "rms_norm",
    "rotary_embedding",
    "silu_and_mul",
    "swiglu",
    "top_k_top_p_sampling_from_logits",
    "topk_sigmoid",
    "topk_softmax",
]


def install() -> None:
    """Makes `import infini.ops` give this module."""
    package = sys.modules.setdefault("infini", types.ModuleType("infini"))
    vars(package).setdefault("__path__", [])
    vars(package)["ops"] = sys.modules["infini.ops"] = sys.modules[__name__]


def _no_form(name: str, args: tuple[Any, ...], *counts: int) -> TypeError:
    expected = " or ".join(map(str, counts))
    return TypeError(f"{name}: got {len(args)} positional arguments; expected {expected}")


@translated
def rms_norm(*args: Any) -> Call:
    """`(input, weight, [eps,] out)`."""
    if len(args) not in (3, 4):
        raise _no_form("rms_norm", args, 3, 4)
    input, weight, *eps, out = args
    return "rms_norm", (input, weight, out, None, eps[0] if eps else 1e-6, 0.0, False)


@translated
def add_rms_norm(*args: Any) -> Call:
    """`(input, residual, weight, eps, out, residual_out)`, or in place without the last two."""
    if len(args) not in (4, 6):
        raise _no_form("add_rms_norm", args, 4, 6)
    input, residual, weight, eps, *outputs = args
    return "add_rms_norm", (input, residual, weight, *(outputs or args[:2]), None, eps, 0.0, False)


@translated
def fused_add_rms_norm(input: Any, residual: Any, weight: Any, eps: float) -> Call:
    """`(input, residual, weight or None, eps)`, in place."""
    return "add_rms_norm", (input, residual, weight, input, residual, None, eps, 0.0, False)


@translated
def swiglu(input: Any, gate: Any, out: Any) -> Call:
    """`(input, gate, out)`."""
    return "swiglu", (input, gate, out)


@translated
def silu_and_mul(*args: Any) -> Call:
    """`(input, [dim,] out)`."""
    if len(args) not in (2, 3):
        raise _no_form("silu_and_mul", args, 2, 3)
    input, *dim, out = args
    return "silu_and_mul", (input, out, dim[0] if dim else -1)


@translated
def causal_softmax(input: Any, out: Any) -> Call:
    """`(input, out)`."""
    return "causal_softmax", (input, out, 1.0)


def _rotary_with_outputs(
    positions: Any,
    query: Any,
    key: Any,
    head_size: int,
    cos_sin_cache: Any,
    is_neox_style: bool,
    rotary_dim: int,
    query_out: Any = None,
    key_out: Any = None,
    pre_gathered: bool = False,
) -> Call:
    outputs = query if query_out is None else query_out, key if key_out is None else key_out
    settings = head_size, rotary_dim, not is_neox_style, pre_gathered, False
    return "rotary_embedding", (positions, query, key, cos_sin_cache, *outputs, *settings)


def _rotary_with_offset(
    positions: Any,
    query: Any,
    key: Any,
    cos_sin_cache: Any,
    head_size: int,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> Call:
    def window(name: str, heads: Any) -> Any:
        is_flat = heads.ndim == positions.ndim + 1
        if heads.shape[-1] % head_size if is_flat else heads.shape[-1] != head_size:
            raise ValueError(
                f"rotary_embedding: {name} has shape {tuple(heads.shape)}; "
                f"expected heads of size {head_size}"
            )
        heads = heads.detach()
        return (heads.unflatten(-1, (-1, head_size)) if is_flat else heads)[..., rope_dim_offset:]

    if rope_dim_offset:
        room = head_size - cos_sin_cache.shape[-1]
        if not 0 < rope_dim_offset <= room:
            raise ValueError(
                f"rotary_embedding: rope_dim_offset is {rope_dim_offset}; expected 0 to {room}"
            )
        query, key = window("query", query), None if key is None else window("key", key)
        head_size -= rope_dim_offset
    settings = head_size, 0, not is_neox, False, inverse
    return "rotary_embedding", (positions, query, key, cos_sin_cache, query, key, *settings)


@translated
def rotary_embedding(*args: Any, **named: Any) -> Call:
    """Takes `(positions, query, key, ...)` and then one of

    `cos_sin_cache, head_size, is_neox, rope_dim_offset=0, inverse=False`, which is in place;
    `head_size, cos_sin_cache, is_neox_style, rotary_dim, query_out=None, key_out=None,
    pre_gathered=False`.
    """
    if "is_neox_style" in named or (len(args) > 3 and isinstance(args[3], numbers.Integral)):
        return _rotary_with_outputs(*args, **named)
    return _rotary_with_offset(*args, **named)


@translated
def linear(*args: Any) -> Call:
    """`(input, weight, bias, out)` or `(a, b, bias, trans_a, trans_b, out)`."""
    match args:
        case (input, weight, bias, out) if getattr(weight, "ndim", 0) > 2:
            return "gemm", (input, weight, None, bias, out, 1.0, 0.0, False, True, False)
        case (input, weight, bias, out):
            return "linear", (input, weight, bias, out, False)
        case (a, b, bias, trans_a, trans_b, out):
            return "gemm", (a, b, None, bias, out, 1.0, 0.0, trans_a, trans_b, False)
    raise _no_form("linear", args, 4, 6)


@translated
def gemm(*args: Any) -> Call:
    """`(a, b, [alpha, beta, [trans_a, trans_b,]] c)`, which adds `beta * c` to the product, or
    `(a, b, c or None, alpha, beta, trans_a, trans_b, y)`. A missing or None scalar is 1.
    """
    if len(args) not in (3, 5, 7, 8):
        raise _no_form("gemm", args, 3, 5, 7, 8)
    a, b, *settings, out = args
    c = settings.pop(0) if len(args) == 8 else out
    alpha, beta, trans_a, trans_b = settings + [None] * (4 - len(settings))
    alpha = 1.0 if alpha is None else alpha
    beta = 0.0 if c is None else 1.0 if beta is None else beta
    return "gemm", (a, b, c, None, out, alpha, beta, bool(trans_a), bool(trans_b), False)


flash_attn_varlen_func = composed(
    "attention", "flash_attn_varlen_func", "attention", "paged_attention"
)
flash_attn_with_kvcache = composed(
    "attention", "flash_attn_with_kvcache", "paged_attention", "attention"
)
reshape_and_cache_flash = composed("attention", "reshape_and_cache_flash", "write_cache")
topk_softmax = composed("routing", "topk_softmax", "route")
topk_sigmoid = composed("routing", "topk_sigmoid", "route")
grouped_topk = composed("routing", "grouped_topk", "route")
top_k_top_p_sampling_from_logits = composed("tokens", "top_k_top_p_sampling_from_logits", "sample")
embedding = composed("tokens", "embedding", "embedding")
cutlass_scaled_mm = composed("product", "cutlass_scaled_mm", "linear_quantized")


class RmsNorm(Descriptor, op="rms_norm", function=rms_norm):
    pass


class AddRmsNorm(Descriptor, op="add_rms_norm", function=add_rms_norm):
    pass


class FusedAddRmsNorm(Descriptor, op="add_rms_norm", function=fused_add_rms_norm):
    pass


class Swiglu(Descriptor, op="swiglu", function=swiglu):
    pass


class SiluAndMul(Descriptor, op="silu_and_mul", function=silu_and_mul):
    pass


class CausalSoftmax(Descriptor, op="causal_softmax", function=causal_softmax):
    pass


class RotaryEmbedding(Descriptor, op="rotary_embedding", function=rotary_embedding):
    pass


class Linear(Descriptor, op="linear", function=linear):
    pass


class Gemm(Descriptor, op="gemm", function=gemm):
    pass


class FlashAttnVarlenFunc(Descriptor, op="attention", function=flash_attn_varlen_func):
    pass


class FlashAttnWithKvcache(Descriptor, op="paged_attention", function=flash_attn_with_kvcache):
    pass


class ReshapeAndCacheFlash(Descriptor, op="write_cache", function=reshape_and_cache_flash):
    pass


class TopkSoftmax(Descriptor, op="route", function=topk_softmax):
    pass


class TopkSigmoid(Descriptor, op="route", function=topk_sigmoid):
    pass


class GroupedTopk(Descriptor, op="route", function=grouped_topk):
    pass


class TopKTopPSamplingFromLogits(
    Descriptor, op="sample", function=top_k_top_p_sampling_from_logits
):
    pass


class Embedding(Descriptor, op="embedding", function=embedding):
    pass


class CutlassScaledMm(Descriptor, op="linear_quantized", function=cutlass_scaled_mm):
    pass
