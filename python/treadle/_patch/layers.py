"""Decoder layers, in which norms fuse with residual adds and whole halves run as one function.

Decoding is bound by this Python, so children are read from `_modules`: Module.__getattr__ costs
as much as a small kernel. No choice here depends on whether gradients are on.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from treadle._patch import forms, fp8_layers
from treadle._patch.attention import STEPS
from treadle._patch.bypass import bypassed, fusable_parameters, is_untraced
from treadle._patch.halves import after_attention, before_attention
from treadle._patch.kernels import are_alike, autocast_dtype, kernels_for
from treadle._patch.llama_heads import llama_norm, llama_rotation
from treadle._patch.lora import runs_in_fp8
from treadle._patch.mlps import gated_parts, known_activations
from treadle._patch.norms import add_norm, branch_norm
from treadle._patch.projections import is_emulated, project, takes_over
from treadle._patch.recognition import Known

_ATTENTION_LINEARS = ("q_proj", "k_proj", "v_proj", "o_proj")
_NO_LINEAR = (None, None)


def _suits_halves(layer: Module, x: Tensor) -> bool:
    return (
        x.ndim == 3
        and not torch.compiler.is_compiling()
        and autocast_dtype(x) in (None, x.dtype)
        and not is_emulated(x)
        and is_untraced(layer, x)
    )


def _linears(modules: Iterable[Any], x: Tensor) -> list[Tensor | None] | None:
    """Each one's weight and bias, if none need be called and all have the dtype of x."""
    tensors: list[Tensor | None] = []
    dtype = x.dtype
    for module in modules:
        parameters = fusable_parameters(module, x)
        if parameters is None:
            return None
        weight, bias = parameters
        if weight.dtype != dtype or not (bias is None or bias.dtype == dtype):
            return None
        tensors += parameters
    return tensors


def _attention_half(
    norm: Module,
    attention: Any,
    x: Tensor,
    is_taken_over: bool,
    cache_keyword: str,
    kwargs: dict[str, Any],
) -> tuple[Tensor, Tensor, list[Tensor | None]] | None:
    """The input of o_proj, the residual and o_proj's parameters, if no module need be called."""
    known = bypassed(attention)
    if known is None or type(known.form) is not forms.Attention:
        return None
    steps, children, dtype = getattr(attention, STEPS), attention._modules, x.dtype
    rotation = llama_rotation(attention, steps, known.form, x, kwargs.get("position_embeddings"))
    first = None if rotation is None else llama_norm(norm, dtype)
    if rotation is None or first is None:
        return None
    linears = _linears(map(children.get, _ATTENTION_LINEARS), x)
    if linears is None:
        return None

    mask, cache = kwargs.pop("attention_mask"), kwargs.pop(cache_keyword)
    del kwargs["position_embeddings"]
    options = (first[1], rotation.norm, rotation.head_size, is_taken_over)
    *heads, residual = before_attention(x, first[0], *rotation[:4], options, *linears[:6])
    attended, _ = steps.attend(attention, *heads, mask, cache, kwargs)
    return attended if attended.dtype == dtype else attended.to(dtype), residual, linears[6:]


def _mlp_half(
    norm: Module, mlp: Module, x: Tensor, activations: dict[type, Any]
) -> tuple[tuple[Tensor, float], str, list[Tensor | None]] | None:
    """The norm's settings, the activation and the parameters, if no module need be called."""
    parts = gated_parts(mlp, activations)
    if parts is None:
        return None
    settings, linears = llama_norm(norm, x.dtype), _linears(parts[0], x)
    return None if settings is None or linears is None else (settings, parts[1], linears)


def make_layer_forward(stock: Any, known: Known) -> Callable[..., Tensor]:
    form, cache_keyword, activations = known.form, known.cache_keyword, known_activations()
    has_halves = form == forms.Layer()
    # The stock layer hands these to its attention even if it was not given them.
    defaults = {
        name: each.default
        for name, each in inspect.signature(known.function).parameters.items()
        if each.default is not each.empty
    }

    def forward(self: Module, *args: Any, **kwargs: Any) -> Tensor:
        # The models pass the hidden state by position and name the rest.
        kernels = kernels_for(args[0]) if len(args) == 1 else None
        if (
            kernels is None
            or "attention_mask" not in kwargs
            or cache_keyword not in kwargs
            or not known.holds(self)
        ):
            return stock.forward(self, *args, **kwargs)
        x, kwargs, children = args[0], {**defaults, **kwargs}, self._modules
        first_norm, attention = children["input_layernorm"], children["self_attn"]
        second_norm, mlp = children[form.before_mlp], children["mlp"]

        is_fp8 = runs_in_fp8(attention._modules.get("q_proj"), x)
        if is_fp8 and kernels.is_complete and x.ndim == 3:
            block = fp8_layers.Block(first_norm, attention, children.get(form.after_attention))
            x = fp8_layers.attention_half(kernels, block, x, cache_keyword, kwargs)
            block = fp8_layers.Block(second_norm, mlp, children.get(form.after_mlp))
            return fp8_layers.mlp_half(kernels, block, x, activations)

        attended = of_mlp = None
        if has_halves and kernels.is_complete and _suits_halves(self, x):
            is_taken_over = takes_over(x)
            attended = _attention_half(
                first_norm, attention, x, is_taken_over, cache_keyword, kwargs
            )
            of_mlp = _mlp_half(second_norm, mlp, x, activations)
        if attended is not None:
            x, residual, of_output = attended
        else:
            x, residual = branch_norm(kernels, first_norm, x)
            x, _ = attention(hidden_states=x, **kwargs)
            of_output = list(_NO_LINEAR)
            if not (are_alike(x, residual) and x.shape == residual.shape):
                of_mlp = None

        if of_mlp is not None:
            (weight, eps), activation, linears = of_mlp
            options = (eps, activation, is_taken_over)
            return after_attention(x, residual, weight, options, *of_output, *linears)
        if attended is not None:
            x = project(kernels, x, (attention._modules["o_proj"],))[0]
        if form.after_attention is not None:
            x = children[form.after_attention](x)
        x, residual = add_norm(kernels, second_norm, x, residual)
        x = mlp(x)
        if form.after_mlp is not None:
            x = children[form.after_mlp](x)
        return residual + x

    return forward
