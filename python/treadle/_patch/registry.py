"""The attention functions that a patched module finds in transformers' registry.

The config keeps the name `sdpa` or `eager`. Other instances may share that config, and continuous
batching, trainers and some models go by the name.
"""

from __future__ import annotations

import functools
import inspect
import operator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import _global_forward_hooks

from treadle import _policy
from treadle._patch.aliases import can_alias
from treadle._patch.attend import attend_directly, attend_through_torch, can_attend_directly
from treadle._patch.decoding import NotServedError, StepMask
from treadle._patch.forms import AttentionFunction, Role
from treadle._patch.kernels import autocast_dtype, kernels_for
from treadle._patch.masks import CausalMask
from treadle._patch.npu import is_npu
from treadle._patch.recognition import (
    EAGER_NAME,
    REGISTRY_NAME,
    Known,
    has_own_forward,
    is_from,
    is_transformers_hook,
    recognize_function,
)
from treadle._patch.recomputation import as_in_forward
from treadle._patch.tuning import why_slow
from treadle._torch.plain import is_plain_tensor

_TORCHS_SDPA = torch._C._nn.scaled_dot_product_attention
_SDPA_FORM = AttentionFunction()
# The arguments of an attention function that ours understands.
_UNDERSTOOD = ("module", "query", "key", "value", "attention_mask", "kwargs")
_UNDERSTOOD_OPTIONS = ("dropout", "scaling", "is_causal")


def calls_registry(function: Any) -> bool:
    return can_alias(function, REGISTRY_NAME) and "get_interface" in function.__code__.co_names


class Registry:
    """Stands for `ALL_ATTENTION_FUNCTIONS` in the patched classes of one modeling file."""

    def __init__(self, modeling: ModuleType) -> None:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward as sdpa

        self._modeling = modeling
        self._sdpa = sdpa if is_from(sdpa, "transformers") else None
        self._eager: Known | None = None
        # What `sdpa` heeds and we do not, as a bias. Earlier releases ignore a cap, and later ones
        # refuse it.
        options = inspect.signature(sdpa).parameters.keys() - {*_UNDERSTOOD, *_UNDERSTOOD_OPTIONS}
        refuses_cap = self._sdpa is not None and "softcap" in sdpa.__code__.co_consts
        self._only_for_sdpa = (*sorted(options), *(["softcap"] if refuses_cap else []))

    def read_eager(self) -> None:
        self._eager = recognize_function(self._modeling, EAGER_NAME, Role.ATTENTION)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._modeling.ALL_ATTENTION_FUNCTIONS, name)

    def __getitem__(self, name: str) -> Any:
        return self._modeling.ALL_ATTENTION_FUNCTIONS[name]

    def get_interface(self, name: str, default: Any, direct: Any = attend_directly) -> Any:
        """Ours calls `direct` where it would call `attend_directly`."""
        stock = self._modeling.ALL_ATTENTION_FUNCTIONS.get_interface(name, default)
        return (
            functools.partial(self._attend, stock, direct) if name in ("sdpa", "eager") else stock
        )

    def form_named(self, name: str) -> AttentionFunction | None:
        """What the stock function of this name computes, if ours can take its place."""
        if name not in ("sdpa", "eager"):
            return None
        eager = getattr(self._modeling, EAGER_NAME, None)
        return self._form_of(self._modeling.ALL_ATTENTION_FUNCTIONS.get_interface(name, eager))

    def _form_of(self, stock: Any) -> AttentionFunction | None:
        if stock is self._sdpa:
            # Context parallelism replaces torch's function.
            is_intact = torch.nn.functional.scaled_dot_product_attention is _TORCHS_SDPA
            return _SDPA_FORM if is_intact else None
        eager = self._eager
        return eager.form if eager and stock is eager.bindings[0][2] and eager.holds() else None

    def _attend(
        self,
        stock: Any,
        direct: Any,
        module: Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        *args: Any,
        **options: Any,
    ) -> tuple[Tensor, Any]:
        """Takes [B, heads, S, D], and returns [B, S, heads, Dv] and the weights."""
        mask = attention_mask
        if type(mask) is StepMask:
            form = self._form_of(stock)
            is_plain = not args and self._is_plain_call(stock, module, mask, options)
            scoring = _scoring(form, module, query, key, value, options) if form else None
            if scoring is None or not is_plain or not query.dtype == key.dtype == value.dtype:
                raise NotServedError("its attention has dropout, mixed dtypes or other options")
            return mask.step.attend(query, key, value, window=mask.window, **scoring), None
        is_described = type(mask) is CausalMask
        # `attention` is not tuned for decoding.
        suits_ours = query.shape[-2] > 1 or _policy.is_batch_invariant()
        if (is_described or mask is None) and suits_ours and not args:
            form = self._form_of(stock)
            if form is not None and self._is_plain_call(stock, module, mask, options):
                out = _attend_if_faster(form, direct, module, query, key, value, mask, options)
                if out is not None:
                    return out, None
        mask = mask.dense() if is_described else mask
        return stock(module, query, key, value, mask, *args, **options)

    def _is_plain_call(self, stock: Any, module: Module, mask: Any, options: Any) -> bool:
        if options.get("dropout") or options.get("output_attentions"):
            return False
        if stock is not self._sdpa:
            return mask is not None and as_in_forward((module, "weights"), not _is_watched(module))
        for name in self._only_for_sdpa:
            if options.get(name) is not None:
                return False
        # Without a mask, `sdpa` takes the module's word.
        is_causal = options.get("is_causal")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        return mask is not None or bool(is_causal)


# The registry of each modeling file that has a patched attention, by the file's name.
REGISTRIES: dict[str, Registry] = {}


def registry_for(modeling: ModuleType) -> Registry:
    """Reads the file's `eager` function anew, since it may have changed."""
    registry = REGISTRIES.get(modeling.__name__)
    if registry is None or registry._modeling is not modeling:
        registry = REGISTRIES[modeling.__name__] = Registry(modeling)
    registry.read_eager()
    return registry


def _is_watched(module: Module) -> bool:
    """Whether a user's hook or wrapper may read the weights. Libraries leave their own in place."""
    if _global_forward_hooks or has_own_forward(module):
        return True
    for hook in module._forward_hooks.values():  # noqa: SIM110, as a generator costs more
        if not is_transformers_hook(hook):
            return True
    return False


def _are_heads(query: Any, key: Any, value: Any) -> bool:
    """Whether `attention` takes them, with no broadcasting, and reads them at full speed."""
    for each in (query, key, value):
        if not is_plain_tensor(each) or each.ndim != 4 or each.stride(3) != 1:
            return False
    batch, heads, _, width = query.shape
    key_batch, key_heads, key_length, key_width = key.shape
    return (
        (key_batch, key_width) == (batch, width)
        and value.shape[:3] == (batch, key_heads, key_length)
        and heads % key_heads == 0
        and (query.dtype == key.dtype == value.dtype or autocast_dtype(query) is not None)
    )


def _is_absent_or_positive(option: Any) -> bool:
    return option is None or (isinstance(option, (int, float)) and option > 0)


def _scoring(
    form: AttentionFunction,
    module: Module,
    query: Any,
    key: Any,
    value: Any,
    options: dict[str, Any],
) -> dict[str, Any] | None:
    """The scale, the cap and the sinks, or None if our operators do not take the call."""
    if kernels_for(query) is None or not _are_heads(query, key, value):
        return None
    scale, softcap = options.get("scaling"), options.get("softcap") if form.has_cap else None
    sinks: Any = module.sinks if form.has_sinks else None
    if not (_is_absent_or_positive(scale) and _is_absent_or_positive(softcap)):
        return None
    if not (sinks is None or is_plain_tensor(sinks)):
        return None
    return {"scale": scale, "softcap": softcap, "sinks": sinks}


def _attend_if_faster(
    form: AttentionFunction,
    direct: Any,
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: CausalMask | None,
    options: dict[str, Any],
) -> Tensor | None:
    scoring = _scoring(form, module, query, key, value, options)
    if scoring is None:
        return None
    scale, softcap, sinks = scoring.values()
    (batch, _, length, width), key_length = query.shape, key.shape[2]
    if key_length < length or not (mask is None or mask.shape == (batch, 1, length, key_length)):
        return None
    dtype = autocast_dtype(query) or query.dtype
    is_slow = why_slow(
        query.device,
        dtype,
        # torch.compile may have made symbols of them.
        operator.index(width),
        operator.index(value.shape[3]),
        softcap is not None,
        None if sinks is None else sinks.dtype,
        # On the CPU, `sdpa` keeps its best kernel under a mask, but wastes it on a packed batch.
        mask is None or (query.is_cpu and form is _SDPA_FORM and mask.starts is None),
    )
    is_ours = not is_slow and (mask is None or not mask.is_exposed)
    if not as_in_forward((module, "attention"), is_ours):
        return None

    # Without a mask, `sdpa` puts the first query at the first key, but a lone one sees all.
    used_keys = mask.used_keys if mask is not None else length if length > 1 else key_length
    if used_keys != key_length:
        key, value = key[:, :, :used_keys], value[:, :, :used_keys]
    is_direct = as_in_forward((module, "route"), can_attend_directly(query, key, value, dtype))
    attend = direct if is_direct else attend_through_torch
    if is_npu(query):
        host_starts = None if mask is None else mask.host_starts
        attend = functools.partial(attend_through_torch, host_starts=host_starts)
    if mask is None:
        return attend(query, key, value, sinks, None, None, (None, scale, softcap, None))
    numbers = (mask.window, scale, softcap, mask.longest)
    return attend(query, key, value, sinks, mask.key_spans, mask.starts, numbers)
