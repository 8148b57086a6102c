"""Runs a model's layers on Treadle's operators."""

from __future__ import annotations

import warnings
from typing import TypeVar

import torch

from treadle._arrays import remember_torch
from treadle._native import UnsupportedError
from treadle._patch.bypass import KNOWN_AS
from treadle._patch.classes import can_change_class, set_class, stock_class
from treadle._patch.forms import Role
from treadle._patch.fp8_linear import Fp8Linear
from treadle._patch.fp8_plan import check_devices
from treadle._patch.graph_caches import drop_decoders
from treadle._patch.graph_plan import GRAPHS_OPTION
from treadle._patch.head import FUSED_LOSS_OPTION, OUTPUT_PATH
from treadle._patch.norms import FOLLOWS_FP8
from treadle._patch.plan import Plan, plans_for
from treadle._patch.recognition import declare as register_form
from treadle._patch.reporting import Report, report_on
from treadle._patch.rotary_tables import TABLE_LAYOUT
from treadle._patch.trunk_call import ATTENTIONS, IS_HYBRID

__all__ = ["patch", "register_form", "report", "unpatch"]

Model = TypeVar("Model", bound=torch.nn.Module)

_ATTRIBUTES = (
    FUSED_LOSS_OPTION,
    GRAPHS_OPTION,
    OUTPUT_PATH,
    TABLE_LAYOUT,
    ATTENTIONS,
    IS_HYBRID,
    FOLLOWS_FP8,
)
_STRICT_ROLES = (Role.NORM, Role.MLP, Role.ATTENTION, Role.EXPERTS, Role.HEAD)

remember_torch()


def patch(
    model: Model,
    *,
    fused_loss: bool | None = None,
    strict: bool = False,
    fp8: bool = False,
    graphs: bool = True,
) -> Model:
    """Makes this model instance call Treadle's operators, and returns it.

    `fused_loss` says when a call with labels computes the loss without the logits, which are then
    None: True means always, False never, and None in training mode with gradients on.
    """
    _check_model("patch", model)
    if fused_loss is not None and not isinstance(fused_loss, bool):
        raise TypeError(f"patch: fused_loss is {fused_loss!r}, expected True, False or None")
    for name, flag in (("strict", strict), ("fp8", fp8), ("graphs", graphs)):
        if not isinstance(flag, bool):
            raise TypeError(f"patch: {name} is {flag!r}, expected True or False")

    plans = plans_for(model, fused_loss, fp8)
    if fp8:
        check_devices(model)
        if not any(plan.cls is Fp8Linear for plan in plans):
            raise UnsupportedError(
                f"patch: fp8 is set, but no attention or MLP of {type(model).__name__} has a plain "
                "torch.nn.Linear of a suitable size"
            )
    if strict and (left := [p for p in plans if not p.operators and p.role in _STRICT_ROLES]):
        raise UnsupportedError(f"patch: strict is set, but these would stay stock: {_listed(left)}")
    for plan in plans:
        leaves_fp8 = isinstance(plan.module, Fp8Linear) and plan.cls is not Fp8Linear
        if leaves_fp8 or (can_change_class(plan.module) and type(plan.module) is not plan.cls):
            set_class(plan.module, plan.cls)
        vars(plan.module).update(plan.attributes)
        if plan.role is Role.HEAD:
            vars(plan.module)[GRAPHS_OPTION] = graphs
            drop_decoders(plan.module)

    # The caller is two frames up, behind the lazy wrapper in the package's root.
    if surprises := [plan for plan in plans if plan.is_surprise]:
        warnings.warn(f"treadle.patch left alone {_listed(surprises)}", stacklevel=3)
    if not fp8 and not any(hasattr(p.cls, KNOWN_AS) for p in plans if p.role is not Role.HEAD):
        name = type(model).__name__
        message = f"treadle.patch found no layer to replace in {name}; see treadle.report(model)"
        warnings.warn(message, stacklevel=3)
    return model


def _listed(plans: list[Plan]) -> str:
    return "; ".join(sorted({f"{plan.cls.__name__} ({plan.reason})" for plan in plans}))


def unpatch(model: Model) -> Model:
    """Undoes `patch`, and returns the model."""
    _check_model("unpatch", model)
    for module in model.modules():
        stock = stock_class(module.__class__)
        if type(module) is not stock:
            set_class(module, stock)
        for name in _ATTRIBUTES:
            vars(module).pop(name, None)
        drop_decoders(module)
    return model


def report(model: torch.nn.Module) -> Report:
    _check_model("report", model)
    return report_on(model)


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"{function}: model is a {type(model).__name__}, expected a torch.nn.Module"
        )
