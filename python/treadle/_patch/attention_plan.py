"""Works out, for `patch` and its report, whether a model's attention and masks would be ours."""

from __future__ import annotations

import ast
import inspect
from typing import Any

from torch.nn import Module

from treadle._patch.aliases import module_of
from treadle._patch.classes import stock_class
from treadle._patch.fingerprint import UnreadableError, tree_of
from treadle._patch.kernels import autocast_dtype, kernels_for
from treadle._patch.registry import Registry, calls_registry
from treadle._patch.trunk_call import takes_place_of
from treadle._patch.tuning import why_slow
from treadle._quantized.layer import weights_of

_WIDTH_NAMES = ("qk_head_dim", "head_dim", "head_size", "attention_head_size")
_TYPE_TESTS = ("isinstance", "torch.is_tensor", "type")


def _forward_of(module: Module) -> Any:
    return inspect.unwrap(stock_class(module.__class__).forward)


def is_causal_attention(module: Module) -> bool:
    return bool(getattr(module, "is_causal", True)) and calls_registry(_forward_of(module))


def _widths(attention: Module) -> tuple[int, int] | None:
    """The widths of a key and a value, for the plan. A call goes by its own tensors."""
    for name in _WIDTH_NAMES:
        if isinstance(width := getattr(attention, name, None), int):
            return width, getattr(attention, "v_head_dim", None) or width
    return None


def _only_passes_mask_on(function: Any) -> bool:
    try:
        nodes = list(ast.walk(tree_of(function)))
    except UnreadableError:
        return False
    passed = {
        argument.value if isinstance(argument, ast.keyword) else argument
        for node in nodes
        if isinstance(node, ast.Call) and ast.unparse(node.func) not in _TYPE_TESTS
        for argument in (*node.args, *node.keywords)
    }
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == "attention_mask"]
    return bool(uses) and passed.issuperset(uses)


def attentions_under(trunk: Module) -> tuple[tuple[str, int, int], ...]:
    """What the trunk keeps in its attribute ATTENTIONS."""
    kinds = {
        (_forward_of(each), _widths(each)) for each in trunk.modules() if is_causal_attention(each)
    }
    found = set()
    for function, widths in kinds:
        modeling = module_of(function)
        if modeling is None or widths is None or not _only_passes_mask_on(function):
            return ()
        found.add((modeling.__name__, *widths))
    return tuple(sorted(found))


def why_stock(
    attention: Module, registry: Registry | None, trunk: Module | None, is_plain: bool
) -> str:
    """Why the stock attention would run now, or "". The batch is plain, or else packed.

    `trunk` is the nearest trunk above it that describes its masks.
    """
    if registry is None:
        return "it does not call transformers' attention functions"
    if not getattr(attention, "is_causal", True):
        return "it is not causal"
    config = getattr(attention, "config", None)
    name = getattr(config, "_attn_implementation", "")
    if name != "sdpa" and not takes_place_of(name, trunk or attention, config):
        return f"its attn_implementation is {name}"
    if name == "eager" and trunk is None:
        return "its attn_implementation is eager, and its masks are dense"
    if registry.form_named(name) is None:
        return f"its {name} attention function is not a known form"
    if attention.training and getattr(config, "attention_dropout", 0):
        return "it has dropout"
    widths = _widths(attention)
    weight = next((each for each in weights_of(attention) if kernels_for(each)), None)
    if widths is None or weight is None:
        return "its head size, dtype or device is not known to be one of ours"
    dtype = autocast_dtype(weight) or weight.dtype
    return why_slow(weight.device, dtype, *widths, suits_sdpa=is_plain and name == "sdpa")
