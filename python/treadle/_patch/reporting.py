"""What `treadle.report` returns."""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import Any

from torch.nn import Linear, Module, ModuleDict

from treadle import _policy
from treadle._patch.bypass import KNOWN_AS
from treadle._patch.forms import Attention, GatedDelta, GatedSharedExpert, Mlp, Role
from treadle._patch.fp8_linear import Fp8Linear, uses_fp8
from treadle._patch.generation import why_no_graphs
from treadle._patch.head import FUSED_LOSS_OPTION
from treadle._patch.kernels import kernels_for
from treadle._patch.lora import has_lora, is_in_fp8, multiplies_in, read_projection
from treadle._patch.mlps import first_layer_names
from treadle._patch.plan import Plan, plans_for
from treadle._patch.recognition import UnknownFormError
from treadle._quantized.experts_layer import QuantizedExperts
from treadle._quantized.layer import QuantizedLinear


@dataclass(frozen=True)
class Row:
    """The modules of one class that fare alike. A row for `generate` or a policy has count 0."""

    name: str
    count: int
    # "norm", "MLP", "attention", "linear attention", "experts", "router", "block of experts",
    # "decoder layer", "trunk", "head", "adapter", "projection", "generation", "policy", or "".
    role: str
    # Treadle's operators that run it. There are none if it is stock.
    operators: tuple[str, ...]
    # Why all or part of it is stock.
    reason: str


@dataclass(frozen=True)
class Report:
    rows: tuple[Row, ...]

    def __str__(self) -> str:
        lines = [("Class", "Count", "Role", "Runs on", "Why stock")]
        lines += [
            (row.name, str(row.count), row.role, ", ".join(row.operators) or "stock", row.reason)
            for row in self.rows
        ]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _state(plan: Plan) -> tuple[tuple[str, ...], str]:
    """What runs the module now, which is the plan only if `patch` has carried that out."""
    if not plan.operators:
        return (), plan.reason if plan.role else "no operator of Treadle's replaces it"
    if plan.cls is Fp8Linear:
        is_patched = isinstance(plan.module, Fp8Linear)
        return (plan.operators, "") if is_patched else ((), "it has not been patched for FP8")
    if not hasattr(type(plan.module), KNOWN_AS):
        return (), "it has not been patched"
    if not isinstance(plan.module, plan.cls):
        known = getattr(type(plan.module), KNOWN_AS)
        if known is None or not known.holds(plan.module):
            return (), "its code has changed since it was patched"
    return plan.operators, plan.reason


def _linear_groups(plan: Plan) -> list[list[Module]]:
    """The linear layers that our forward of this module computes itself, by their input."""
    known = getattr(type(plan.module), KNOWN_AS, None)
    if known is None or not _state(plan)[0]:
        return []
    groups: list[list[str]] = []
    if isinstance(known.form, Attention):
        groups = [["q_proj", "k_proj", "v_proj"], ["o_proj"]]
    elif isinstance(known.form, Mlp):
        groups = [first_layer_names(known), [known.names["down"]]]
    elif isinstance(known.form, GatedDelta):
        groups = [list(known.form.inputs), [known.form.output]]
    elif isinstance(known.form, GatedSharedExpert):
        groups = [[known.names["shared_gate"]]]
    return [[getattr(plan.module, name) for name in group] for group in groups]


def _why_called(layer: Module) -> str:
    try:
        projection, _ = read_projection(layer, is_in_fp8(layer))
    except UnknownFormError as error:
        return str(error)
    kernels = kernels_for(projection.weight)
    if kernels is None or not kernels.is_complete:
        return f"it is on {projection.weight.device.type}"
    if not multiplies_in(projection, projection.weight.dtype):
        return f"except under autocast, PEFT runs such an adapter on {projection.weight.dtype}"
    return ""


def _adapter_state(layer: Module, group: list[Module] | None) -> tuple[tuple[str, ...], str]:
    if group is None:
        return (), "it is not in a patched attention or MLP of a known form"
    if reason := _why_called(layer):
        return (), reason
    if any(map(_why_called, group)):
        return (), "a layer that shares its input must be called"
    if len(set(map(is_in_fp8, group))) > 1:
        return (), "only some of the layers that share its input run in FP8"
    return ("linear_fp8" if is_in_fp8(layer) else "linear_sum",), ""


def _wraps_generation(plan: Plan) -> bool:
    return (
        plan.role is Role.HEAD and "_sample" in vars(plan.cls) and isinstance(plan.module, plan.cls)
    )


def _why_not_invariant(plans: list[Plan], groups: dict[Module, list[Module]]) -> str:
    """Names the modules that call their linear layers themselves, as a stock one does."""
    names = {
        plan.cls.__name__
        for plan in plans
        if not (plan.role is Role.HEAD or has_lora(plan.module) or plan.cls is ModuleDict)
        for each in plan.module.children()
        if (isinstance(each, Linear) or has_lora(each)) and each not in groups
    }
    return f"PyTorch's products run in {', '.join(sorted(names))}" if names else ""


def report_on(model: Module) -> Report:
    options = (vars(each).get(FUSED_LOSS_OPTION) for each in model.modules())
    fused_loss = next((option for option in options if option is not None), None)
    plans = plans_for(model, fused_loss, uses_fp8(model))
    groups = {layer: group for plan in plans for group in _linear_groups(plan) for layer in group}

    def describe(plan: Plan) -> tuple[Any, ...]:
        if isinstance(plan.module, QuantizedLinear):
            name = f"QuantizedLinear ({plan.module.quantized_weight.format})"
            return name, Role.PROJECTION.value, ("linear_quantized",), ""
        if isinstance(plan.module, QuantizedExperts):
            name = f"QuantizedExperts ({plan.module.format})"
            return name, Role.EXPERTS.value, plan.operators, ""
        if has_lora(plan.module):
            state = _adapter_state(plan.module, groups.get(plan.module))
            return f"lora.{plan.cls.__name__}", Role.ADAPTER.value, *state
        return plan.cls.__name__, plan.role.value if plan.role else "", *_state(plan)

    counts = collections.Counter(map(describe, plans))
    rows = [Row(name, count, *rest) for (name, *rest), count in counts.items()]
    if head := next((plan.module for plan in plans if _wraps_generation(plan)), None):
        reason = why_no_graphs(head)
        rows.append(Row("generate", 0, "generation", () if reason else ("CUDA graphs",), reason))
    if _policy.is_batch_invariant() and (reason := _why_not_invariant(plans, groups)):
        rows.append(Row("batch_invariant", 0, "policy", (), reason))
    return Report(tuple(sorted(rows, key=lambda row: not row.role)))
