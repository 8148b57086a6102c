"""Tells which layers the patch knows."""

from __future__ import annotations

import enum
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch


class Role(enum.Enum):
    """A kind of layer. For those of transformers, the value ends the class's name."""

    NORM = "RMSNorm"
    MLP = "MLP"
    ATTENTION = "Attention"
    DECODER_LAYER = "DecoderLayer"
    HEAD = "ForCausalLM"
    TORCH_NORM = "torch.nn.RMSNorm"


@dataclass(frozen=True)
class Family:
    """How a family of models differs from Llama."""

    prefix: str
    # Norms scale by 1 + weight and stand on both sides of each block; logits may be capped.
    is_gemma: bool = False
    # The axis that holds the heads when queries and keys go through their norms, if they do.
    qk_norm_head_axis: int | None = None
    # Keywords of the attention function, each with the attribute that holds its value.
    attention_options: tuple[tuple[str, str], ...] = ()
    window_in_config: bool = False

    @property
    def module_name(self) -> str:
        name = self.prefix.lower()
        return f"transformers.models.{name}.modeling_{name}"


@dataclass(frozen=True)
class KnownLayer:
    role: Role
    family: Family
    # The stock forward, without its decorators.
    function: Callable[..., Any]
    # The family's apply_rotary_pos_emb, unless another library had already replaced it.
    rotation: Any = None

    @property
    def modeling(self) -> ModuleType:
        return sys.modules[self.function.__module__]

    def has_stock_rotation(self) -> bool:
        return self.modeling.apply_rotary_pos_emb is self.rotation

    @property
    def cache_keyword(self) -> str:
        parameters = inspect.signature(self.function).parameters
        return "cache" if "cache" in parameters else "past_key_values"


_WINDOW = ("sliding_window", "sliding_window")
_SOFTCAP = ("softcap", "attn_logit_softcapping")
_LLAMA = Family("Llama")
_FAMILIES = (
    _LLAMA,
    Family("Mistral", window_in_config=True),
    Family("Qwen2", attention_options=(_WINDOW,)),
    Family("Qwen3", qk_norm_head_axis=2, attention_options=(_WINDOW,)),
    Family("Gemma2", is_gemma=True, attention_options=(_WINDOW, _SOFTCAP)),
    Family("Gemma3", is_gemma=True, qk_norm_head_axis=1, attention_options=(_WINDOW,)),
)
_LAYERS = {
    (family.module_name, family.prefix + role.value): (role, family)
    for family in _FAMILIES
    for role in Role
    if role is not Role.TORCH_NORM
}

# The attributes and globals that a stock forward may use. One that uses any other does something
# that our replacement would leave out.
_LLAMA_NAMES = {
    Role.NORM: "dtype float32 mean pow rsqrt to torch variance_epsilon weight",
    Role.MLP: "act_fn down_proj gate_proj up_proj",
    Role.ATTENTION: """ALL_ATTENTION_FUNCTIONS _attn_implementation apply_rotary_pos_emb
        attention_dropout config contiguous eager_attention_forward get_interface head_dim k_proj
        layer_idx o_proj q_proj reshape scaling shape training transpose update v_proj view""",
    Role.DECODER_LAYER: "input_layernorm mlp post_attention_layernorm self_attn",
    Role.HEAD: """CausalLMOutputWithPast attentions cache config hidden_states int isinstance
        last_hidden_state lm_head loss_function model past_key_values slice slice_logits_to_keep
        vocab_size""",
}
_GEMMA_NAMES = {
    Role.NORM: "_norm float type_as",
    Role.DECODER_LAYER: "post_feedforward_layernorm pre_feedforward_layernorm",
    Role.HEAD: "final_logit_softcapping tanh torch",
}


def _expected_names(role: Role, family: Family) -> set[str]:
    names = set(_LLAMA_NAMES[role].split())
    if family.is_gemma:
        names.update(_GEMMA_NAMES.get(role, "").split())
    if role is Role.ATTENTION:
        names.update(attribute for _, attribute in family.attention_options)
        if family.qk_norm_head_axis is not None:
            names.update(("q_norm", "k_norm"))
        if family.window_in_config:
            names.add("getattr")
    return names


def _is_from_transformers(function: Any) -> bool:
    # functools.wraps copies __module__, but not the globals.
    module = getattr(function, "__globals__", {}).get("__name__", "")
    # Where the package `kernels` is installed, transformers takes a decorator from it.
    return module.startswith(("transformers.", "kernels."))


def _stock_rotation(function: Any) -> Any:
    rotation = function.__globals__.get("apply_rotary_pos_emb")
    # The decorator from `kernels` turns the function into a module.
    return rotation if _is_from_transformers(getattr(rotation, "forward", rotation)) else None


@functools.cache
def recognize(cls: Any) -> KnownLayer | None:
    """Describes a class whose forward, its own or inherited, is one that we can replace."""
    if cls.forward is torch.nn.RMSNorm.forward:
        return KnownLayer(Role.TORCH_NORM, _LLAMA, cls.forward)
    function = inspect.unwrap(cls.forward, stop=lambda wrapper: not _is_from_transformers(wrapper))
    if not _is_from_transformers(function):
        return None
    found = _LAYERS.get((function.__module__, function.__qualname__.removesuffix(".forward")))
    if found is None:
        return None
    role, family = found
    if not _expected_names(role, family).issuperset(function.__code__.co_names):
        return None
    if role is Role.NORM and family.is_gemma and not _is_from_transformers(cls._norm):
        return None
    return KnownLayer(role, family, function, _stock_rotation(function))


def resembles_known_layer(cls: type) -> bool:
    return any((base.__module__, base.__name__) in _LAYERS for base in cls.__mro__)
