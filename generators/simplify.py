"""Simplifies the index arithmetic that NineToothed spells out for every access.

Left as it is, it costs 64-bit divisions in every program and most of the time to compile,
and Triton 3.2 rejects its constant mask terms.
"""

import ast
import operator
import re
from collections.abc import Iterable
from typing import Any

import sympy

_ARANGE = re.compile(r"(triton\.language\.arange\(0, (\d+)\))\[:,\]")
_INDEX = re.compile(r"ninetoothed_pid|\w+_index_\d+")


class _Quotient(sympy.Function):
    """Integer division. A divisor counts tiles of a tensor that is not empty."""

    is_integer = True

    @classmethod
    def eval(cls, dividend: sympy.Expr, divisor: sympy.Expr) -> sympy.Expr | None:
        if divisor == 1:
            return dividend
        return sympy.Integer(0) if dividend in (0, divisor - 1) else None

    def _sympystr(self, printer: Any) -> str:
        return "(({}) // ({}))".format(*map(printer.doprint, self.args))


class _Remainder(sympy.Function):
    is_integer = True

    @classmethod
    def eval(cls, dividend: sympy.Expr, divisor: sympy.Expr) -> sympy.Expr | None:
        return sympy.Integer(0) if divisor == 1 else None

    def _sympystr(self, printer: Any) -> str:
        return "(({}) % ({}))".format(*map(printer.doprint, self.args))


_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: _Quotient,
    ast.Mod: _Remainder,
}


def _parse(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _conjuncts(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd):
        return _conjuncts(node.left) + _conjuncts(node.right)
    return [node]


class Simplifier(ast.NodeTransformer):
    def __init__(self, integers: Iterable[str]) -> None:
        self._values = {name: sympy.Symbol(name, integer=True) for name in integers}
        self._upper_bounds: dict[sympy.Expr, int] = {}

    def _value(self, node: ast.expr) -> sympy.Expr | None:
        """Returns None for anything but arithmetic on known integers."""
        if isinstance(node, ast.Constant):
            return sympy.Integer(node.value) if type(node.value) is int else None
        if isinstance(node, ast.Name):
            return self._values.get(node.id)
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            left, right = self._value(node.left), self._value(node.right)
            return None if left is None or right is None else _OPERATORS[type(node.op)](left, right)
        if isinstance(node, ast.Subscript) and (match := _ARANGE.fullmatch(ast.unparse(node))):
            lane = sympy.Symbol(match[1], integer=True, nonnegative=True)
            self._upper_bounds[lane] = int(match[2])
            return lane
        return None

    def _always_holds(self, node: ast.expr) -> bool:
        if not isinstance(node, ast.Compare):
            return isinstance(node, ast.Constant) and node.value is True
        left, right = self._value(node.left), self._value(node.comparators[0])
        if left is None or right is None:
            return False
        if isinstance(node.ops[0], ast.GtE):
            return bool((left - right).is_nonnegative)
        largest = self._upper_bounds[left] - 1 if left in self._upper_bounds else left
        return isinstance(node.ops[0], ast.Lt) and bool((right - largest).is_positive)

    def _declare_index(self, name: str) -> None:
        self._values[name] = sympy.Symbol(name, integer=True, nonnegative=True)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        value = self._value(node)
        # Powers, which Triton lacks, would come of a product of equal factors.
        if value is None or value.has(sympy.Pow):
            return self.generic_visit(node)
        return _parse(str(value))

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        target = node.targets[0]
        if isinstance(target, ast.Name) and _INDEX.fullmatch(target.id):
            self._declare_index(target.id)
            if isinstance(node.value, ast.Constant):
                self._values[target.id] = sympy.Integer(node.value.value)
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        counts_up = isinstance(node.iter, ast.Call) and len(node.iter.args) == 1
        if counts_up and isinstance(node.target, ast.Name):
            self._declare_index(node.target.id)
        return self.generic_visit(node)

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        if node.arg != "mask":
            return self.generic_visit(node)
        needed = [term for term in _conjuncts(node.value) if not self._always_holds(term)]
        terms = dict.fromkeys(f"({ast.unparse(self.visit(term))})" for term in needed)
        return ast.keyword("mask", _parse(" & ".join(terms) or "None"))
