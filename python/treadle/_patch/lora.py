"""Reads a layer with PEFT's plain LoRA, so that it need not be called."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Dropout, Identity, Linear, Module

from treadle._patch.bypass import is_untraced, linear_parameters, need_not_call
from treadle._patch.fp8_linear import Fp8Linear, is_decoding_step
from treadle._patch.kernels import autocast_dtype
from treadle._patch.recognition import Known, UnknownFormError, recognize_lora
from treadle._patch.recomputation import as_in_forward
from treadle._patch.shared_input import Projection
from treadle._torch.plain import can_bypass


def has_lora(module: Any) -> bool:
    """Whether it is one of PEFT's LoRA layers, of any kind."""
    return "lora_A" in getattr(module, "_modules", ())


def is_in_fp8(layer: Any) -> bool:
    """Whether it, or the layer that it adapts, runs in FP8."""
    return type(layer._modules.get("base_layer") if has_lora(layer) else layer) is Fp8Linear


@functools.lru_cache(maxsize=32)
def _known(cls: type, forward: object) -> Known | str:
    """`forward` is only a key. Another library may replace it for a while."""
    try:
        return recognize_lora(cls)
    except UnknownFormError as error:
        return str(error)


def _dropout_rate(dropout: Any) -> float:
    if type(dropout) not in (Dropout, Identity) or not need_not_call(dropout):
        raise UnknownFormError("its dropout has a hook, or is not torch's")
    rate = dropout.p if type(dropout) is Dropout and dropout.training else 0.0
    if rate and (dropout.inplace or not 0 < rate < 1):
        raise UnknownFormError("its dropout works in place, or drops everything")
    return rate


def _read_lora(layer: Any, base_class: type) -> tuple[Projection, bool]:
    known = _known(layer.__class__, layer.__class__.forward)
    if isinstance(known, str):
        raise UnknownFormError(known)
    if not as_in_forward(layer, can_bypass(layer) and known.holds(layer)):
        raise UnknownFormError("it has a hook, or its code has changed")
    children = layer._modules
    base = linear_parameters(children["base_layer"], base_class)
    if base is None:
        raise UnknownFormError("its base layer has a hook, or is not a plain torch.nn.Linear")
    if layer.merged and layer.disable_adapters:
        raise UnknownFormError("it is disabled, and has yet to be unmerged")
    names = [name for name in layer.active_adapters if name in children["lora_A"]]
    if layer.merged or not names:
        return Projection(*base), False
    if len(names) > 1:
        raise UnknownFormError("it has several active adapters")
    (name,) = names
    if name in layer.lora_variant:
        raise UnknownFormError(f"its adapter is a {type(layer.lora_variant[name]).__name__}")
    a, b = (linear_parameters(children[each][name]) for each in ("lora_A", "lora_B"))
    if a is None or b is None or a[1] is not None or b[1] is not None:
        raise UnknownFormError("its adapter has a hook, a bias or a weight that is not plain")
    scale = layer.scaling[name]
    if not isinstance(scale, (int, float)):
        raise UnknownFormError("its scaling is not a number")
    rate = _dropout_rate(children["lora_dropout"][name])
    return Projection(*base, a[0], b[0], scale, rate), layer.disable_adapters


def read_projection(layer: Module, in_fp8: bool) -> tuple[Projection, bool]:
    """What a linear layer computes with any adapter enabled, and whether that is disabled."""
    base_class = Fp8Linear if in_fp8 else Linear
    if has_lora(layer):
        return _read_lora(layer, base_class)
    parameters = linear_parameters(layer, base_class)
    if parameters is None:
        raise UnknownFormError("it has a hook, or is not a plain torch.nn.Linear")
    return Projection(*parameters), False


def multiplies_in(projection: Projection, dtype: torch.dtype) -> bool:
    """Whether all its products may be in this dtype, where autocast is off."""
    # bf16 has the range of f32. In f16 a young adapter's products would underflow.
    of_adapter = (dtype, torch.float32) if dtype == torch.bfloat16 else (dtype,)
    return all(each is None or each.dtype == dtype for each in projection[:2]) and all(
        each is None or each.dtype in of_adapter for each in projection[2:4]
    )


def _disabled(projection: Projection, is_fusing: bool) -> Projection:
    """The layer with its adapter off, and the bits of a new adapter: DPO and GRPO subtract them.

    A fused kernel divides its work by the depth of all terms, so there a term of zeros stays.
    """
    weight, bias, lora_a, lora_b, _, _ = projection
    if not is_fusing:
        return Projection(weight, bias)
    zeros = weight.new_zeros(lora_a.shape), weight.new_zeros(lora_b.shape)
    return Projection(weight, bias, *zeros, scale=0.0, dropout=0.0)


def read_all(linears: Sequence[Module], x: Tensor, is_fusing: bool) -> list[Projection] | None:
    """The layers' projections, or None if one must be called, disabled or not."""
    if not is_untraced(linears[0], x) or x.ndim == 0 or x.numel() == 0:
        return None
    in_fp8 = is_in_fp8(linears[0])
    try:
        found = [read_projection(linear, in_fp8) for linear in linears]
    except UnknownFormError:
        return None
    if autocast_dtype(x) is None and not all(multiplies_in(each, x.dtype) for each, _ in found):
        return None
    return [_disabled(each, is_fusing) if is_disabled else each for each, is_disabled in found]


def runs_in_fp8(layer: Any, x: Tensor) -> bool:
    return is_in_fp8(layer) and not is_decoding_step(x)
