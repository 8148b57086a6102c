"""Tells from its code how a rotary embedding lays out its tables of cosines and sines.

A stock rotation reads two entries for a pair of channels, and our operators one. The two are equal
in most models, but not in all (HunYuan-VL), and comparing them would make the host wait.
"""

from __future__ import annotations

import ast
import inspect
from typing import Any

from torch.nn import Module

from treadle._patch.fingerprint import UnreadableError, tree_of
from treadle._patch.forms import Layout
from treadle._patch.recognition import is_from, wrappers_of

# The attribute of an attention module that holds the Layout of its tables, or None.
TABLE_LAYOUT = "_treadle_table_layout"

_ELEMENTWISE = ("cos", "sin", "to", "float", "type_as", "contiguous")
_NUMBER = "number"

# What is known of a value: its Layout, that it is a number, or nothing.
Fact = Layout | str | None


def layout_for(scopes: list[Module]) -> Layout | None:
    """The layout of the rotary embeddings that are children of the first scope to have any."""
    for scope in scopes:
        layouts = {_layout_of(each) for each in scope.children() if "Rotary" in type(each).__name__}
        if layouts:
            return layouts.pop() if len(layouts) == 1 else None
    return None


def _layout_of(embedding: Module) -> Layout | None:
    # accelerate's own forward on the instance calls `_old_forward`.
    forward = getattr(vars(embedding).get("_old_forward", embedding.forward), "__func__", None)
    fact = _result_of(embedding, forward, [])
    return fact if isinstance(fact, Layout) else None


def _result_of(module: Module, method: Any, arguments: list[Fact]) -> Fact:
    if method is None:
        return None
    *wrappers, function = wrappers_of(method)
    if not all(is_from(each, "transformers", "torch") for each in wrappers):
        return None
    try:
        body = tree_of(function).body
    except UnreadableError:
        return None
    parameters = list(inspect.signature(function).parameters)[1:]
    return _Flow(module, dict(zip(parameters, arguments, strict=False))).run(body)


def _is_last_axis(arguments: list[ast.expr], keywords: list[ast.keyword]) -> bool:
    given = [*arguments, *(each.value for each in keywords)]
    return [ast.unparse(each) for each in given] == ["-1"]


def _flattened(body: list[ast.stmt]) -> list[ast.stmt]:
    return [
        inner
        for each in body
        for inner in (_flattened(each.body) if isinstance(each, ast.With) else [each])
    ]


class _Flow:
    """Follows straight code. Any other statement may change any tensor, and so loses its facts."""

    def __init__(self, module: Module, facts: dict[str, Fact]) -> None:
        self._module, self._facts = module, facts

    def run(self, body: list[ast.stmt]) -> Fact:
        for statement in _flattened(body):
            match statement:
                case ast.Return(value):
                    return self._fact(value)
                case ast.Assign([ast.Name(name)], value):
                    self._facts[name] = self._fact(value)
                case ast.Expr(ast.Constant()):
                    pass
                case _:
                    nodes = list(ast.walk(statement))
                    if any(isinstance(each, ast.Return) for each in nodes):
                        return None
                    named = {each.id for each in nodes if isinstance(each, ast.Name)}
                    self._facts = {
                        name: fact
                        for name, fact in self._facts.items()
                        if fact == _NUMBER and name not in named
                    }
        return None

    def _fact(self, node: ast.expr | None) -> Fact:
        match node:
            case ast.Name(name):
                return self._facts.get(name)
            case ast.Tuple([cos, sin]):
                return fact if (fact := self._fact(cos)) == self._fact(sin) else None
            case ast.BinOp(table, ast.Mult(), factor) if self._fact(factor) == _NUMBER:
                return self._fact(table)
            case ast.Attribute(ast.Name("self"), name):
                return self._number_in([name])
            case ast.Call(ast.Name("getattr"), [ast.Name("self"), ast.JoinedStr([*_, last])]):
                # One attribute for each type of layer.
                suffix = str(last.value) if isinstance(last, ast.Constant) else ""
                return self._number_in([n for n in vars(self._module) if n.endswith(suffix)])
            case ast.Call(ast.Attribute(target, name), arguments, keywords):
                return self._fact_of_call(target, name, arguments, keywords)
        return None

    def _number_in(self, names: list[str]) -> Fact:
        values = [getattr(self._module, name, None) for name in names]
        return _NUMBER if values and all(isinstance(v, (int, float)) for v in values) else None

    def _fact_of_call(
        self, target: ast.expr, name: str, arguments: list[ast.expr], keywords: list[ast.keyword]
    ) -> Fact:
        match ast.unparse(target), name, arguments:
            case "self", _, _:
                method = getattr(getattr(self._module, name, None), "__func__", None)
                return _result_of(self._module, method, [self._fact(each) for each in arguments])
            case "torch", "cat", [ast.Tuple(parts) | ast.List(parts), *axis]:
                names = [each.id if isinstance(each, ast.Name) else None for each in parts]
                is_doubled = len(names) == 2 and names[0] is not None and names[0] == names[1]
                return Layout.HALVES if is_doubled and _is_last_axis(axis, keywords) else None
            case ("torch", "repeat_interleave", [_, ast.Constant(2), *axis]) | (
                _,
                "repeat_interleave",
                [ast.Constant(2), *axis],
            ):
                return Layout.PAIRS if _is_last_axis(axis, keywords) else None
        return self._fact(target) if name in _ELEMENTWISE else None
