"""Fast operators for language models, on torch tensors and NumPy and CuPy arrays."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any, TypeVar

from treadle import _native
from treadle._native import UnsupportedError
from treadle._ops import adam as _adam  # noqa: F401, for its record
from treadle._ops.argmax import argmax
from treadle._ops.attention import attention, paged_attention, write_cache
from treadle._ops.decode_attention import decode_attention
from treadle._ops.embedding import embedding
from treadle._ops.experts import experts, route
from treadle._ops.gated import geglu, gelu_and_mul, silu_and_mul, swiglu
from treadle._ops.gated_norm import gated_rms_norm
from treadle._ops.linear_attention import causal_conv1d, gated_delta_rule
from treadle._ops.loss import linear_cross_entropy, linear_log_probs
from treadle._ops.norm import add_rms_norm, gemma_rms_norm, rms_norm
from treadle._ops.product import gemm, linear
from treadle._ops.quantized import rms_norm_fp8, silu_and_mul_fp8
from treadle._ops.rotary import apply_rotary, qk_norm_rotary, rotary_embedding
from treadle._ops.sample import sample
from treadle._ops.softmax import causal_softmax
from treadle._policy import policy, set_policy
from treadle._providers import (
    Explanation,
    ProviderReport,
    call_counts,
    explain,
    load_plugin,
    providers,
    reset_call_counts,
)
from treadle._quantized.fp8_product import linear_fp8
from treadle._quantized.weight import QuantizedWeight

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from treadle import nn as nn
    from treadle import optim as optim
    from treadle._patch.reporting import Report

__version__: str = _native.version

__all__ = [
    "Explanation",
    "ProviderReport",
    "QuantizedWeight",
    "UnsupportedError",
    "add_rms_norm",
    "apply_rotary",
    "argmax",
    "attention",
    "call_counts",
    "causal_conv1d",
    "causal_softmax",
    "decode_attention",
    "embedding",
    "experts",
    "explain",
    "gated_delta_rule",
    "gated_rms_norm",
    "geglu",
    "gelu_and_mul",
    "gemm",
    "gemma_rms_norm",
    "linear",
    "linear_cross_entropy",
    "linear_fp8",
    "linear_log_probs",
    "load_plugin",
    "paged_attention",
    "patch",
    "policy",
    "providers",
    "qk_norm_rotary",
    "quantize",
    "quantized_checkpoints",
    "register_form",
    "register_torch_ops",
    "report",
    "reset_call_counts",
    "rms_norm",
    "rms_norm_fp8",
    "rotary_embedding",
    "route",
    "sample",
    "set_policy",
    "silu_and_mul",
    "silu_and_mul_fp8",
    "swiglu",
    "unpatch",
    "write_cache",
]

_Model = TypeVar("_Model")


def patch(
    model: _Model,
    *,
    fused_loss: bool | None = None,
    strict: bool = False,
    fp8: bool = False,
    graphs: bool = True,
) -> _Model:
    """Makes this one torch model run on Treadle's operators, in place, and returns it.

    By default the loss is fused, and `logits` is None, only with labels, in training mode and
    with gradients on. `fused_loss=False` keeps the logits. With `strict` it raises
    `UnsupportedError`, and changes nothing, if a norm, MLP, attention, experts or head module
    would stay stock. `fp8` runs the products of attentions and MLPs in FP8, on a Hopper GPU.
    `graphs` lets `generate` replay a CUDA graph for each step.
    """
    options = {"fused_loss": fused_loss, "strict": strict, "fp8": fp8, "graphs": graphs}
    return _import_module("treadle._patch").patch(model, **options)


def unpatch(model: _Model) -> _Model:
    """Undoes `patch`, and returns the model."""
    return _import_module("treadle._patch").unpatch(model)


def report(model: Any) -> "Report":
    """Says for each class of module in the model what runs it, or why it is stock.

    `str()` of the result is a table, and its `rows` hold the same.
    """
    return _import_module("treadle._patch").report(model)


def quantize(target: Any, format: str, *, group: int = 128) -> Any:
    """Rounds a matrix, or a stack of them, to "fp8", "int8" or "int4" in a `QuantizedWeight`.

    Given a torch model, it converts its linear layers and experts in place and returns it. Heads
    and routers stay as they are. `group` inputs share a scale, and 0 means a whole row.
    """
    return _import_module("treadle._quantized.models").quantize(target, format, group)


def quantized_checkpoints() -> "AbstractContextManager[None]":
    """In this block, transformers' `from_pretrained` loads quantised checkpoints for Treadle.

    That holds for compressed-tensors, FP8, GPTQ and AWQ, in every thread, and needs none of their
    libraries.
    """
    return _import_module("treadle._quantized.quantizer").quantized_checkpoints()


def register_form(cls: type, *, like: type) -> None:
    """Declares to later calls of `patch` that a class of yours computes what `like` does.

    `like` is a class whose form is known, such as transformers' `LlamaRMSNorm`, and yours has its
    attributes under the same names. The claim is not checked.
    """
    _import_module("treadle._patch").register_form(cls, like)


def register_torch_ops() -> None:
    """Defines `torch.ops.treadle.*` now, as loading an exported program needs.

    Otherwise the first call that needs them defines them.
    """
    _import_module("treadle._torch.operators")
    _import_module("treadle._torch.gated_projection")
    _import_module("treadle._torch.fp8_projection")


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # These import torch.
        if name in ("nn", "optim"):
            return _import_module(f"treadle.{name}")
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
