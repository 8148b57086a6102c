"""Runs a model's layers on Treadle's operators."""

from __future__ import annotations

import warnings
from typing import TypeVar

import torch

from treadle._patch.classes import patched_class, set_class, stock_class
from treadle._patch.families import Role, recognize, resembles_known_layer
from treadle._patch.head import FUSED_LOSS_OPTION

__all__ = ["patch", "unpatch"]

Model = TypeVar("Model", bound=torch.nn.Module)


def patch(model: Model, *, fused_loss: bool | None = None) -> Model:
    """Makes this model instance call Treadle's operators, and returns it.

    `fused_loss` says when a call with labels computes the loss without the logits, which are then
    None: True means always, False never, and None in training mode with gradients on.
    """
    _check_model("patch", model)
    if fused_loss is not None and not isinstance(fused_loss, bool):
        raise TypeError(f"patch: fused_loss is {fused_loss!r}, expected True, False or None")

    patched_any = False
    unrecognized = set()
    for module in model.modules():
        stock = stock_class(module.__class__)
        known = recognize(stock)
        if known is None:
            if resembles_known_layer(stock):
                unrecognized.add(stock.__name__)
            continue
        patched_any = True
        if module.__class__ is stock:
            set_class(module, patched_class(stock))
        if known.role is Role.HEAD:
            vars(module)[FUSED_LOSS_OPTION] = fused_loss

    # The caller is two frames up, behind the lazy wrapper in the package's root.
    if unrecognized:
        names = ", ".join(sorted(unrecognized))
        warnings.warn(f"treadle.patch left alone code that it does not know: {names}", stacklevel=3)
    elif not patched_any:
        name = type(model).__name__
        warnings.warn(f"treadle.patch found no layer to replace in {name}", stacklevel=3)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, and returns the model."""
    _check_model("unpatch", model)
    for module in model.modules():
        stock = stock_class(module.__class__)
        if type(module) is not stock:
            set_class(module, stock)
            vars(module).pop(FUSED_LOSS_OPTION, None)
    return model


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"{function}: model is a {type(model).__name__}, expected a torch.nn.Module"
        )
