"""Tells whether our attentions and experts are tuned for a kind of call, or PyTorch is faster."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch
from torch.utils._python_dispatch import _disable_current_modes

from treadle import _policy
from treadle._native import Operator
from treadle._ops.experts import experts
from treadle._patch.delta_rule import Sizes
from treadle._patch.projections import is_emulated_dtype
from treadle._patch.states import last_inputs
from treadle._providers import Explanation, explain, fit_of
from treadle._torch.tensors import dtype_name

_SAMPLE_TOKENS = 256
# Up to this many tokens to an expert, reading its weights is all the work.
FEW_TOKENS = 4
# Providers change their answers beyond these numbers of tokens to an expert.
_EXPERT_SAMPLES = ((2 * _SAMPLE_TOKENS, math.inf), (_SAMPLE_TOKENS,) * 2, (FEW_TOKENS,) * 2)


def _lags_sdpa(provider: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `sdpa` at its best may beat this tuned provider.

    On a GPU it has FlashAttention-2 or cuDNN, which only our kernels for Hopper are known to match.
    On a CPU it uses any instructions for 16-bit products, and we multiply in f32.
    """
    if device.type == "cuda":
        return provider == "native"
    return provider == "native" and dtype != torch.float32 and not is_emulated_dtype(dtype)


def _objection(explanation: Explanation, lags: Callable[[str], bool] = lambda _: False) -> str:
    fit, provider = fit_of(explanation), explanation.provider
    if provider is None:
        return f"no provider serves {explanation.op}"
    if fit.is_named_by_policy or _policy.is_batch_invariant():
        return ""
    if not fit.is_tuned:
        return f"no provider is tuned for {explanation.op}"
    return "sdpa may be faster for a plain batch" if lags(provider) else ""


@torch.compiler.assume_constant_result
@_policy.cached_per_policy
def why_slow(
    device: torch.device,
    dtype: torch.dtype,
    key_width: int,
    value_width: int,
    has_cap: bool = False,
    sinks_dtype: torch.dtype | None = None,
    suits_sdpa: bool = False,
) -> str:
    """Why our attention should not run, or "". `suits_sdpa` says that `sdpa` is at its best."""
    # Selective checkpointing and other modes must not see tensors that only a first call makes.
    with _disable_current_modes():
        heads = (1, _SAMPLE_TOKENS, 1)
        key, value = (
            torch.empty((*heads, width), dtype=dtype, device=device)
            for width in (key_width, value_width)
        )
        arguments = {
            "query": key,
            "key": key,
            "value": value,
            "sinks": None if sinks_dtype is None else key.new_empty(1, dtype=sinks_dtype),
            "out": torch.empty_like(value),
            "lse": key.new_empty(heads, dtype=torch.float32),
            "causal": True,
            "softcap": float(has_cap),
        }
        likes = {"grad_out": value, "grad_query": key, "grad_key": key, "grad_value": value}
        gradients = {name: torch.empty_like(like) for name, like in likes.items()}
        forward = explain(Operator("attention"), **arguments)
        backward = explain(Operator("attention_backward"), **arguments, **gradients)

    def lags(provider: str) -> bool:
        return suits_sdpa and _lags_sdpa(provider, device, dtype)

    # The backward counts with gradients off too, where the bits must be the same.
    objection = _objection(forward, lags) or _objection(backward, lags)
    size = key_width if key_width == value_width else f"{key_width} and {value_width}"
    kind = f"{dtype_name(dtype)} heads of {size} on {device.type}"
    return objection and f"{objection} with {kind}"


@torch.compiler.assume_constant_result
@_policy.cached_per_policy
def most_tuned_tokens(
    device: torch.device,
    dtype: torch.dtype,
    width: int,
    inner: int,
    is_transposed: bool,
    activation: str,
) -> float:
    """The mean number of tokens to an expert up to which our `experts` should run."""

    def weight(outputs: int, inputs: int) -> torch.Tensor:
        x = torch.empty((1, outputs, inputs), dtype=dtype, device=device)
        return x.view(1, inputs, outputs).mT if is_transposed else x

    with _disable_current_modes(), torch.autocast(device.type, enabled=False):
        matrices = weight(2 * inner, width), weight(width, inner)
        for tokens, most in _EXPERT_SAMPLES:
            x = matrices[0].new_empty(tokens, width)
            choices = x.new_empty(tokens, 1), x.new_zeros((tokens, 1), dtype=torch.int32)
            explanation = explain(experts, x, *choices, *matrices, activation=activation)
            if not _objection(explanation):
                return most
    return 0


def _explain_delta_rule(
    qkv: torch.Tensor, weight: torch.Tensor, sizes: Sizes, is_step: bool
) -> Iterator[Explanation]:
    """Each call of a linear attention, with tensors that are laid out as the layer's are."""
    heads, beta = sizes.heads_of(qkv), qkv.new_empty(*qkv.shape[:2], sizes.heads)
    convolution = {"x": qkv, "weight": weight, "silu": True}
    rule = dict(zip(("query", "key", "value"), heads, strict=True))
    rule |= {"log_decay": beta.float(), "beta": beta}
    mixed, out = torch.empty_like(qkv), qkv.new_empty(heads[2].shape)
    if is_step:
        inputs = last_inputs(qkv.new_empty(1, *weight.shape), weight.shape[1])
        state = qkv.new_empty((1, *sizes[1:]), dtype=torch.float32)
        convolution |= {"state": inputs, "state_out": inputs}
        rule |= {"state": state, "state_out": state}
    yield explain(Operator("causal_conv1d"), **convolution, out=mixed)
    yield explain(Operator("gated_delta_rule"), **rule, out=out, normalize_qk=True)
    # The backward counts with gradients off too, where the bits must be the same.
    if not is_step:
        grads = {"grad_x": mixed, "grad_weight": torch.empty_like(weight)}
        yield explain(Operator("causal_conv1d_backward"), **convolution, grad_out=qkv, **grads)
        grads = {f"grad_{name}": each.new_empty(each.shape) for name, each in rule.items()}
        backward = Operator("gated_delta_rule_backward")
        yield explain(backward, **rule, grad_out=out, **grads, normalize_qk=True)


@torch.compiler.assume_constant_result
@_policy.cached_per_policy
def why_delta_rule_is_slow(
    device: torch.device,
    dtype: torch.dtype,
    weight_dtype: torch.dtype,
    key_width: int,
    value_width: int,
    taps: int,
    is_step: bool,
) -> str:
    """Why our convolution and delta rule should not run, or "". A step is one cached token."""
    sizes = Sizes(1, 1, key_width, value_width)
    with _disable_current_modes():
        channels, length = sum(sizes.channels), 1 if is_step else _SAMPLE_TOKENS
        qkv = torch.empty((1, length, channels), dtype=dtype, device=device)
        weight = qkv.new_empty((channels, taps), dtype=weight_dtype)
        explanations = _explain_delta_rule(qkv, weight, sizes, is_step)
        objection = next(filter(None, map(_objection, explanations)), "")
    kind = f"{dtype_name(dtype)} heads of {key_width} by {value_width}"
    return objection and f"{objection} with {kind} and {taps} taps on {device.type}"
