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

from treadle._patch import blocks, head, norms
from treadle._patch.families import Role, recognize

# A subclass of torch.nn.Module.
ModuleClass: TypeAlias = Any

_FORWARD_MAKERS = {
    Role.NORM: norms.make_norm_forward,
    Role.TORCH_NORM: norms.make_torch_norm_forward,
    Role.MLP: blocks.make_mlp_forward,
    Role.ATTENTION: blocks.make_attention_forward,
    Role.DECODER_LAYER: blocks.make_decoder_layer_forward,
    Role.HEAD: head.make_head_forward,
}
_STOCK_CLASS = "_treadle_stock_class"
# Where accelerate keeps a module's bound forward.
_BOUND_FORWARDS = ("forward", "_old_forward", "_original_forward")


@functools.cache
def patched_class(stock: ModuleClass) -> ModuleClass:
    known = recognize(stock)
    if known is None:
        return stock
    forward: Any = _FORWARD_MAKERS[known.role](stock, known)
    # Not functools.wraps: accelerate follows __wrapped__ to the end when it unwraps a model.
    forward.__signature__ = inspect.signature(stock.forward)
    forward.__doc__ = stock.forward.__doc__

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
        "forward": forward,
        _STOCK_CLASS: stock,
        blocks.KNOWN_AS: known,
    }
    if known.role is Role.NORM:
        members[norms.IS_GEMMA_NORM] = known.family.is_gemma
    if known.role is Role.ATTENTION:
        members[blocks.ATTEND] = blocks.make_attend(known)
    patched = type(stock.__name__, (stock,), members)
    return patched


def new_patched_module(stock: ModuleClass) -> torch.nn.Module:
    """Pickles name this function, so it can never move or change its arguments."""
    cls = patched_class(stock)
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


def set_class(module: torch.nn.Module, cls: ModuleClass) -> None:
    attributes = vars(module)
    for name in _BOUND_FORWARDS:
        if getattr(attributes.get(name), "__func__", None) is type(module).forward:
            attributes[name] = MethodType(cls.forward, module)
    module.__class__ = cls
