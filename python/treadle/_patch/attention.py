"""Attention: whole if its form is known, and otherwise its rotation and its attention function."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module

from treadle import _policy
from treadle._patch.aliases import with_aliases
from treadle._patch.decoding import StepMask
from treadle._patch.forms import LLAMA_ROTATION, GatedAttention, Layout, Role
from treadle._patch.gates import sigmoid
from treadle._patch.kernels import are_alike, kernels_for
from treadle._patch.norms import norm_and_rotate
from treadle._patch.projections import project, split_heads
from treadle._patch.recognition import (
    REGISTRY_NAME,
    ROTATION_NAME,
    Known,
    recognize_function,
    rotations_called_by,
)
from treadle._patch.registry import Registry
from treadle._patch.rotary_tables import TABLE_LAYOUT
from treadle._patch.rotations import make_rotation, takes_tables

# The attribute of a patched class that holds its Steps.
STEPS = "_treadle_steps"


def fits_tables(rotation: Known, attention: Module) -> bool:
    # Modules that the first release pickled have no layout. All its models have halves.
    layout = attention.__dict__.get(TABLE_LAYOUT, Layout.HALVES)
    return rotation.form.layout is None or rotation.form.layout is layout


class Steps:
    """The parts of a known attention between its projections."""

    def __init__(self, known: Known, registry: Registry) -> None:
        self._form, self._modeling, self._registry = known.form, known.modeling, registry
        self.rotation = recognize_function(known.modeling, ROTATION_NAME, Role.ROTATION)
        self._rotate = None if self.rotation is None else make_rotation(self.rotation)
        self._is_llamas = self.rotation is not None and self.rotation.form == LLAMA_ROTATION

    def rotates_as_llama(
        self, attention: Module, cos: Any, sin: Any, batch: int, length: int
    ) -> bool:
        """Whether the rotation can be fused with its neighbours."""
        return (
            self.rotation is not None
            and self._is_llamas
            and self.rotation.holds()
            and fits_tables(self.rotation, attention)
            and takes_tables(cos, sin, batch, length)
            and cos.shape[2] == attention.head_dim
        )

    def rotate(
        self, attention: Module, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Normalises query and key if the form does, then rotates them."""
        head_axis = self._form.qk_norm_head_axis
        if head_axis is not None:
            kernels = kernels_for(query)
            if (
                kernels is not None
                and are_alike(query, key)
                and self.rotates_as_llama(attention, cos, sin, query.shape[0], query.shape[2])
            ):
                rotated = norm_and_rotate(kernels, attention, query, key, cos, sin)
                if rotated is not None:
                    return rotated
            query = attention.q_norm(query.transpose(1, head_axis)).transpose(1, head_axis)
            key = attention.k_norm(key.transpose(1, head_axis)).transpose(1, head_axis)
        if self.rotation and self._rotate and fits_tables(self.rotation, attention):
            return self._rotate(query, key, cos, sin)
        return self._modeling.apply_rotary_pos_emb(query, key, cos, sin)

    def attend(
        self,
        attention: Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Any,
        cache: Any,
        kwargs: dict[str, Any],
        *direct: Any,
    ) -> tuple[Tensor, Any]:
        """Updates the cache, and calls the attention function that the config names, or ours.

        With more than one token, ours calls any `direct` in place of `attend_directly`. A result
        that is already [B, S, width] is returned as it is.
        """
        form, modeling = self._form, self._modeling
        if cache is not None and form.cache_takes_kwargs:
            key, value = cache.update(key, value, attention.layer_idx, kwargs=kwargs)
        elif cache is not None:
            key, value = cache.update(key, value, attention.layer_idx)

        config = attention.config
        options = {name: getattr(attention, attribute) for name, attribute in form.options}
        if form.window_in_config:
            options["sliding_window"] = getattr(config, "sliding_window", None)
        batch, _, length, _ = query.shape
        # Decoding is bound by the host, and seldom ours.
        is_stock = length == 1 and type(mask) is not StepMask and not _policy.is_batch_invariant()
        registry = modeling.ALL_ATTENTION_FUNCTIONS if is_stock else self._registry
        function = registry.get_interface(
            config._attn_implementation, modeling.eager_attention_forward, *direct
        )
        out, weights = function(
            attention,
            query,
            key,
            value,
            mask,
            dropout=attention.attention_dropout if attention.training else 0.0,
            scaling=attention.scaling,
            **options,
            **kwargs,
        )
        if out.shape[:-1] != (batch, length):
            out = out.reshape(batch, length, -1)
        return out.contiguous(), weights


def make_attention_forward(
    stock: Any, known: Known, steps: Steps, registry: Registry | None
) -> Callable[..., Any]:
    cache_keyword, is_gated = known.cache_keyword, isinstance(known.form, GatedAttention)

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        kernels = kernels_for(kwargs.get("hidden_states"))
        if (
            kernels is None
            or args
            or "attention_mask" not in kwargs
            or kwargs.get("position_embeddings") is None
            or cache_keyword not in kwargs
            or kwargs["hidden_states"].ndim != 3
            or not known.holds(self)
        ):
            return fallback(self, *args, **kwargs)
        x, mask = kwargs.pop("hidden_states"), kwargs.pop("attention_mask")
        cos, sin = kwargs.pop("position_embeddings")
        cache = kwargs.pop(cache_keyword)

        children = self._modules
        linears = (children["q_proj"], children["k_proj"], children["v_proj"])
        projected = project(kernels, x, linears)
        if is_gated:
            query, gate = projected[0].unflatten(-1, (-1, 2 * self.head_dim)).chunk(2, -1)
            query = query.transpose(1, 2)
            key, value = split_heads(projected[1:], self.head_dim)
        else:
            query, key, value = split_heads(projected, self.head_dim)
        query, key = steps.rotate(self, query, key, cos, sin)
        out, weights = steps.attend(self, query, key, value, mask, cache, kwargs)
        if is_gated:
            out = out * sigmoid(gate).flatten(2)
        return project(kernels_for(out), out, (children["o_proj"],))[0], weights

    rotations = rotations_called_by(inspect.unwrap(stock.forward))
    fallback = make_aliased_forward(stock, rotations, registry)
    return forward


def make_aliased_forward(
    stock: Any, rotations: dict[str, Known], registry: Registry | None
) -> Callable[..., Any]:
    """The stock forward, with our registry, and our rotations where they suit its tables."""
    original, copies = stock.forward, {}
    for layout in (None, *Layout):
        ours: dict[str, Any] = {} if registry is None else {REGISTRY_NAME: registry}
        for name, known in rotations.items():
            if known.form.layout in (None, layout):
                ours[name] = make_rotation(known)
        copies[layout] = with_aliases(original, ours) if ours else None

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        copy = copies[self.__dict__.get(TABLE_LAYOUT)]
        if copy is None or stock.forward is not original:
            return stock.forward(self, *args, **kwargs)
        return copy(self, *args, **kwargs)

    return forward
