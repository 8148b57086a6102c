"""A module is patched by giving it a subclass of its own class, under the same name.

Unlike a `forward` set on the instance, a subclass keeps the gradient checkpointing that
transformers wraps around a class's forward, and stays right when the module is copied.
"""

from __future__ import annotations

import functools
import inspect
from types import MethodType
from typing import Any, TypeAlias

import torch

from treadle._patch import attention, experts, forms, head, layers, mlps, norms, routers, trunks
from treadle._patch.aliases import module_of, with_aliases
from treadle._patch.bypass import KNOWN_AS, OUR_FORWARD, ROTATIONS
from treadle._patch.generation import generation_members
from treadle._patch.linear_attention import make_linear_attention_forward
from treadle._patch.parallel import wrapped_forwards
from treadle._patch.recognition import (
    EXPERT_GATE,
    Known,
    UnknownFormError,
    is_head,
    recognize,
    rotations_called_by,
)
from treadle._patch.registry import Registry, calls_registry, registry_for
from treadle._patch.shared_expert import make_block_forward

# A subclass of torch.nn.Module.
ModuleClass: TypeAlias = Any

# Attributes of a patched class: its Registry or None, and whether it makes masks.
REGISTRY = "_treadle_registry"
IS_TRUNK = "_treadle_is_trunk"

_FORWARD_MAKERS = {
    forms.Norm: norms.make_norm_forward,
    forms.GatedNorm: norms.make_gated_norm_forward,
    forms.TorchNorm: norms.make_torch_norm_forward,
    forms.Mlp: mlps.make_mlp_forward,
    forms.Router: routers.make_router_forward,
    forms.GatedSharedExpert: make_block_forward,
    forms.GatedDelta: make_linear_attention_forward,
    forms.Layer: layers.make_layer_forward,
    forms.Head: head.make_head_forward,
}
_STOCK_CLASS = "_treadle_stock_class"
# Where accelerate keeps a module's bound forward.
_BOUND_FORWARDS = ("forward", "_old_forward", "_original_forward")
# For each stock class, what was recognised in it and the class that was made of that.
_PATCHED: dict[ModuleClass, tuple[Any, ModuleClass]] = {}


def patched_class(stock: ModuleClass) -> ModuleClass:
    """Raises UnknownFormError. The code is read anew, since it may have changed."""
    function = inspect.unwrap(stock.forward)
    rotations = rotations_called_by(function)
    modeling = module_of(function)
    registry = registry_for(modeling) if modeling and calls_registry(function) else None
    makers = () if is_head(stock) else trunks.mask_makers_called_by(function)
    try:
        known = recognize(stock)
    except UnknownFormError:
        if not (rotations or registry or makers) or with_aliases(stock.forward, {}) is None:
            raise
        known = None
    parts = (known, rotations, registry, makers)
    recognised = (*parts, stock.forward, getattr(function, "__code__", None))
    if stock not in _PATCHED or _PATCHED[stock][0] != recognised:
        _PATCHED[stock] = recognised, _derive(stock, _replacements(stock, *parts))
    return _PATCHED[stock][1]


def _replacements(
    stock: ModuleClass,
    known: Known | None,
    rotations: dict[str, Known],
    registry: Registry | None,
    makers: tuple[str, ...],
) -> dict[str, Any]:
    members: dict[str, Any] = {KNOWN_AS: known, ROTATIONS: (), OUR_FORWARD: None}
    members |= {REGISTRY: None, IS_TRUNK: False}
    forward: Any
    if known is None and makers:
        forward = trunks.make_trunk_forward(stock, makers)
        members[IS_TRUNK] = True
    elif known is None:
        forward = attention.make_aliased_forward(stock, rotations, registry)
        members |= {ROTATIONS: tuple(rotations.values()), REGISTRY: registry}
    elif isinstance(known.form, forms.ExpertGate):
        members[EXPERT_GATE] = experts.make_expert_gate(stock, known)
        forward = experts.make_experts_forward(stock, known)
        if forward is None:
            return members
    elif isinstance(known.form, forms.Attention):
        # A class that the user has declared may have no registry in its own forward.
        members[REGISTRY] = registry_for(known.modeling)
        members[attention.STEPS] = steps = attention.Steps(known, members[REGISTRY])
        members[ROTATIONS] = () if steps.rotation is None else (steps.rotation,)
        forward = attention.make_attention_forward(stock, known, steps, registry)
    else:
        forward = _FORWARD_MAKERS[type(known.form)](stock, known)
        if isinstance(known.form, forms.Head) and not hasattr(stock, trunks.FOR_GENERATE):
            members[trunks.FOR_GENERATE] = trunks.masks_for_generate
        if isinstance(known.form, forms.Head):
            members |= generation_members(stock)
    # Not functools.wraps: accelerate follows __wrapped__ to the end when it unwraps a model.
    forward.__signature__ = inspect.signature(stock.forward)
    forward.__doc__ = stock.forward.__doc__
    return {**members, "forward": forward, OUR_FORWARD: forward}


def _derive(stock: ModuleClass, replacements: dict[str, Any]) -> ModuleClass:
    def reduce(self: torch.nn.Module, protocol: int) -> tuple[Any, ...]:
        reduced = stock.__reduce_ex__(self, 2)
        if type(self) is not patched:
            return reduced
        return (new_patched_module, (stock,), *reduced[2:])

    members = {
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__doc__": stock.__doc__,
        "__reduce_ex__": reduce,
        _STOCK_CLASS: stock,
        **replacements,
    }
    patched = type(stock.__name__, (stock,), members)
    return patched


def new_patched_module(stock: ModuleClass) -> torch.nn.Module:
    """Pickles name this function, so it can never move or change its arguments."""
    try:
        cls = patched_class(stock)
    except UnknownFormError:
        cls = stock
    return cls.__new__(cls)


@functools.cache
def stock_class(cls: ModuleClass) -> ModuleClass:
    """The class that a module would have if it had never been patched."""
    if not hasattr(cls, _STOCK_CLASS):
        return cls
    if _STOCK_CLASS in vars(cls):
        return vars(cls)[_STOCK_CLASS]
    # FSDP and parametrizations derive a class from ours in turn: derive it again.
    left_out = ("forward", "__dict__", "__weakref__")
    members = {name: value for name, value in vars(cls).items() if name not in left_out}
    return type(cls.__name__, tuple(map(stock_class, cls.__bases__)), members)


def can_change_class(module: torch.nn.Module) -> bool:
    """False if another library has derived the module's class from ours."""
    cls = type(module)
    return _STOCK_CLASS in vars(cls) or not hasattr(cls, _STOCK_CLASS)


def set_class(module: torch.nn.Module, cls: ModuleClass) -> None:
    attributes = vars(module)
    for name in _BOUND_FORWARDS:
        if getattr(attributes.get(name), "__func__", None) is type(module).forward:
            attributes[name] = MethodType(cls.forward, module)
    for holder, name in wrapped_forwards(module):
        setattr(holder, name, MethodType(cls.forward, module))
    module.__class__ = cls
