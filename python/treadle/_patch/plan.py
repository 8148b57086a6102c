"""Works out what `patch` does with each module of a model, without changing any."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Linear, Module

from treadle._patch import forms, head, linear_attention
from treadle._patch.attention_plan import attentions_under, is_causal_attention, why_stock
from treadle._patch.bypass import KNOWN_AS, ROTATIONS
from treadle._patch.classes import IS_TRUNK, REGISTRY, patched_class, stock_class
from treadle._patch.experts import IMPLEMENTATIONS, most_tokens_of
from treadle._patch.fingerprint import UnreadableError, tree_of
from treadle._patch.forms import Role
from treadle._patch.fp8_linear import Fp8Linear
from treadle._patch.fp8_plan import norms_after_products, projections_of, why_not_fp8
from treadle._patch.mlps import activation_of, known_activations
from treadle._patch.norms import FOLLOWS_FP8
from treadle._patch.parallel import wrapped_forwards
from treadle._patch.recognition import (
    EXPERT_GATE,
    Known,
    UnknownFormError,
    is_transformers_code,
    method_of,
    recognize,
    role_by_name,
)
from treadle._patch.rotary_tables import TABLE_LAYOUT, layout_for
from treadle._patch.trunk_call import ATTENTIONS, IS_HYBRID
from treadle._quantized.experts_layer import QuantizedExperts
from treadle._torch.plain import can_bypass

_EXAMPLES = {spelling.example.partition(".")[2] for spelling in forms.SPELLINGS}


@dataclass
class Plan:
    module: Module
    # The class to give it, and what to store in it.
    cls: Any
    role: Role | None
    attributes: dict[str, Any] = field(default_factory=dict)
    # Our operators that then run it. If there are none, it stays stock.
    operators: tuple[str, ...] = ()
    # Why all or part of it stays stock.
    reason: str = ""
    # Whether the user has cause to expect it to be patched, and is warned if it is not.
    is_surprise: bool = False


def plans_for(model: Module, fused_loss: bool | None, fp8: bool = False) -> list[Plan]:
    planner = _Planner(fused_loss)
    plans = [planner.plan(scopes) for scopes in _walk([model], set())]
    by_module = {plan.module: plan for plan in plans}
    for plan in plans:
        if plan.attributes.get(ATTENTIONS) and not plan.reason:
            _plan_masks(plan, [by_module[each] for each in plan.module.modules()])
        if fp8 and plan.role in (Role.ATTENTION, Role.MLP):
            for layer in projections_of(plan.module):
                _plan_fp8(by_module[layer], why_not_fp8(layer, plan.module))
        for norm in norms_after_products(plan.module, plan.cls):
            by_module[norm].attributes[FOLLOWS_FP8] = fp8
    return plans


def _walk(scopes: list[Module], seen: set[Module]) -> Iterator[list[Module]]:
    """Each module once, followed by its ancestors."""
    if scopes[0] not in seen:
        seen.add(scopes[0])
        yield scopes
        for each in scopes[0].children():
            yield from _walk([each, *scopes], seen)


def _is_known(cls: Any) -> bool:
    try:
        return bool(recognize(cls))
    except UnknownFormError:
        return False


def _was_changed(cls: Any) -> bool:
    """Whether a class of no known form derives from a known one, or has been edited."""
    bases = [base for base in cls.__mro__[1:] if issubclass(base, Module) and base is not Module]
    if any(map(_is_known, bases)):
        return True
    if not cls.__module__.startswith("transformers.") or role_by_name(cls) is None:
        return False
    method = getattr(cls, method_of(cls))
    try:
        tree_of(inspect.unwrap(method))
    except UnreadableError:
        return True
    is_inherited_from_torch = any(method is getattr(base, "forward", None) for base in bases)
    return cls.__name__ in _EXAMPLES or not (
        is_inherited_from_torch or is_transformers_code(method)
    )


def _only_holds_others(module: Module, role: Role | None) -> bool:
    """A block of experts is often called an MLP, and a wrapper of an attention an attention."""
    inner = {role_by_name(type(each)) for each in module.children()}
    return Role.EXPERTS in inner if role is Role.MLP else role is Role.ATTENTION and role in inner


class _Planner:
    def __init__(self, fused_loss: bool | None) -> None:
        self._fused_loss, self._activations = fused_loss, known_activations()
        self._classes: dict[type, tuple[Any, Role | None, str, bool]] = {}
        # The trunks that describe their masks.
        self._trunks: set[Module] = set()

    def _class_for(self, stock: Any) -> tuple[Any, Role | None, str, bool]:
        """The class to use, its role, why it is stock, and whether that is a surprise."""
        try:
            cls = patched_class(stock)
        except UnknownFormError as error:
            role = role_by_name(stock)
            return stock, role, str(error), role is Role.HEAD or _was_changed(stock)
        known = getattr(cls, KNOWN_AS)
        if known is not None:
            return cls, known.form.role, "", False
        if getattr(cls, IS_TRUNK):
            return cls, Role.TRUNK, "", False
        return (
            cls,
            Role.ATTENTION,
            "the rest of its forward is not a known form",
            _was_changed(stock),
        )

    def plan(self, scopes: list[Module]) -> Plan:
        module = scopes[0]
        if isinstance(module, QuantizedExperts):
            return Plan(module, type(module), Role.EXPERTS, operators=("experts_quantized",))
        stock = stock_class(module.__class__)
        if stock not in self._classes:
            self._classes[stock] = self._class_for(stock)
        cls, role, reason, is_surprise = self._classes[stock]
        plan = Plan(module, cls, role, reason=reason, is_surprise=is_surprise)
        if cls is stock:
            if role is not None and _only_holds_others(module, role):
                plan.role = None
            return plan
        known = getattr(cls, KNOWN_AS)
        if role is Role.TRUNK:
            return self._plan_trunk(plan, stock)
        if known is None and not getattr(cls, ROTATIONS) and not is_causal_attention(module):
            return Plan(module, stock, role, reason="it is not causal, and has no known rotation")
        try:
            _check_attributes(module, known)
            if role is Role.HEAD:
                path = head.output_path(module, lambda each: stock_class(each.__class__).forward)
                plan.attributes = {head.OUTPUT_PATH: path, head.FUSED_LOSS_OPTION: self._fused_loss}
        except UnknownFormError as error:
            return Plan(module, stock, role, reason=str(error), is_surprise=True)
        try:
            _check_instance(module, known)
            if role is Role.ATTENTION:
                trunk = next((each for each in scopes if each in self._trunks), None)
                _plan_attention(plan, known, scopes, trunk)
            else:
                plan.operators = self._operators(plan, known)
        except UnknownFormError as error:
            # These are decided again at each call, so the class is ours all the same.
            plan.reason = str(error)
        if role is Role.ATTENTION:
            plan.attributes.setdefault(TABLE_LAYOUT, layout_for(scopes))
        return plan

    def _plan_trunk(self, plan: Plan, stock: Any) -> Plan:
        attentions = attentions_under(plan.module)
        if not attentions:
            reason = "its attention needs dense masks"
            return Plan(plan.module, stock, plan.role, reason=reason)
        plan.attributes[ATTENTIONS] = attentions
        try:
            _check_instance(plan.module, None)
            self._trunks.add(plan.module)
        except UnknownFormError as error:
            plan.reason = str(error)
        return plan

    def _operators(self, plan: Plan, known: Known) -> tuple[str, ...]:
        module, form, names = plan.module, known.form, known.names
        if "unless" in names and getattr(module, names["unless"]):
            raise UnknownFormError(f"its {names['unless']} is set")
        match form:
            case forms.GatedNorm():
                if getattr(module, names["activation"]) not in forms.SILU_NAMES:
                    raise UnknownFormError("its activation is not SiLU")
                return ("gated_rms_norm",)
            case forms.Mlp() | forms.ExpertGate():
                return (self._gate_operator(plan, known),)
            case forms.Router():
                return ("route",)
            case forms.GatedSharedExpert():
                plan.reason = "its gate is ours only under batch_invariant"
                return ("linear",)
            case forms.GatedDelta():
                return _linear_attention_operators(plan)
            case forms.Layer():
                norm = module._modules[form.before_mlp]
                if not _is_known(stock_class(norm.__class__)) or isinstance(norm, torch.nn.RMSNorm):
                    raise UnknownFormError("its norms cannot be fused with the residual add")
                return ("add_rms_norm",)
            case forms.Head():
                return _head_operators(plan)
        return ("rms_norm",)

    def _gate_operator(self, plan: Plan, known: Known) -> str:
        module, form = plan.module, known.form
        activation = activation_of(module, known, self._activations)
        if activation is None or ("limit" in known.names and activation != "silu"):
            raise UnknownFormError("its activation has a hook, or is not one of ours")
        is_one_tensor = "gate_up" in known.names
        if isinstance(form, forms.ExpertGate):
            try:
                if (most := most_tokens_of(module, plan.cls)) < math.inf:
                    plan.reason = f"transformers' products run beyond {most} tokens to an expert"
                return "experts"
            except UnknownFormError as error:
                plan.reason = str(error)
            implementation = getattr(
                getattr(module, "config", None), "_experts_implementation", None
            )
            own_forward = inspect.unwrap(stock_class(module.__class__).forward)
            calls_gate = EXPERT_GATE in own_forward.__code__.co_names
            if implementation not in IMPLEMENTATIONS and not calls_gate:
                raise UnknownFormError(f"its implementation, {implementation}, has its own gate")
            is_one_tensor = not form.interleaved
        if activation == "silu":
            return "silu_and_mul" if is_one_tensor else "swiglu"
        return "gelu_and_mul" if is_one_tensor else "geglu"


def _check_attributes(module: Module, known: Known | None) -> None:
    """A class that the user has declared may lack what the form reads."""
    for slot, name in known.names.items() if known else ():
        is_optional = slot == "_" or (slot == "weight" and known and "has_weight" in known.names)
        if not is_optional and not hasattr(module, name):
            raise UnknownFormError(f"it has no attribute {name}")


def _check_instance(module: Module, known: Known | None) -> None:
    own = vars(module)
    # accelerate's forward calls the class's, which it keeps under one of these names.
    is_wrapped = {"_old_forward", "_original_forward"} & own.keys() or wrapped_forwards(module)
    if "forward" in own and not is_wrapped:
        raise UnknownFormError("the instance has a forward of its own")
    if known is not None and not known.holds(module):
        raise UnknownFormError("the instance has replaced one of its methods")
    first = next(module.parameters(), None)
    if first is not None and first.is_floating_point() and first.dtype.itemsize > 4:
        raise UnknownFormError(f"its dtype is {first.dtype}")


def _plan_attention(
    plan: Plan, known: Known | None, scopes: list[Module], trunk: Module | None
) -> None:
    plan.attributes[TABLE_LAYOUT] = layout = layout_for(scopes)
    rotations, reasons = getattr(plan.cls, ROTATIONS), [plan.reason]
    if not rotations:
        reasons = ["it has no rotation of a known form"]
    elif not any(each.form.layout in (None, layout) for each in rotations):
        reasons = ["its tables of cosines are not known to hold each value twice"]
    else:
        has_norms = known is not None and known.form.qk_norm_head_axis is not None
        is_fused = has_norms and rotations[0].form == forms.LLAMA_ROTATION
        plan.operators = ("qk_norm_rotary" if is_fused else "apply_rotary",)
    registry = getattr(plan.cls, REGISTRY)
    reasons.append(why_stock(plan.module, registry, trunk, is_plain=True))
    # Without a trunk of ours, only a plain batch can reach our attention.
    if not why_stock(plan.module, registry, trunk, is_plain=trunk is None):
        plan.operators += ("attention",)
        if trunk is None:
            reasons.append("a call that needs a mask gets the stock attention function")
    plan.reason = "; ".join(filter(None, reasons))


def _plan_masks(trunk: Plan, inner: list[Plan]) -> None:
    """A trunk's masks are described exactly where they go to our attention."""
    if any(plan.role is Role.LINEAR_ATTENTION and hasattr(plan.cls, KNOWN_AS) for plan in inner):
        trunk.attributes[IS_HYBRID] = True
    if any("attention" in plan.operators for plan in inner):
        trunk.operators = ("attention",)
    else:
        trunk.reason = "its attention function is stock, and takes the stock masks"


def _linear_attention_operators(plan: Plan) -> tuple[str, ...]:
    in_steps, in_others = (linear_attention.why_stock(plan.module, each) for each in (True, False))
    if in_steps and in_others:
        raise UnknownFormError(in_others)
    if in_steps or in_others:
        plan.reason = f"{'in' if in_steps else 'except in'} decoding, {in_steps or in_others}"
    return linear_attention.OPERATORS


def _plan_fp8(plan: Plan, obstacle: str) -> None:
    plan.role, plan.reason = Role.PROJECTION, obstacle
    if not obstacle:
        plan.cls, plan.operators = Fp8Linear, ("linear_fp8",)


def _head_operators(plan: Plan) -> tuple[str, ...]:
    name = ".".join(plan.attributes[head.OUTPUT_PATH])
    layer = plan.module.get_submodule(name)
    wants_loss = plan.attributes[head.FUSED_LOSS_OPTION] is not False
    if not isinstance(layer, Linear) or type(layer).forward is not Linear.forward:
        plan.is_surprise = wants_loss
        raise UnknownFormError(f"its {name} is not a plain torch.nn.Linear")
    if type(layer) is not Linear or not can_bypass(layer):
        raise UnknownFormError(f"its {name} has a hook or a parametrization, so it is called")
    if not wants_loss:
        plan.reason = "fused_loss is False"
        return ("linear",)
    if not head.has_stock_loss(plan.module):
        plan.is_surprise = True
        raise UnknownFormError("its loss_function is not transformers' causal loss")
    return ("linear_cross_entropy",)
