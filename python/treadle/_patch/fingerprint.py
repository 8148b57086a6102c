"""Describes what a function computes, in a way that survives renaming and Python's releases.

Bytecode differs between Python's releases, so the description is of the syntax tree. The source
counts only if it compiles to the very code that runs. This module needs the standard library alone.
"""

from __future__ import annotations

import ast
import builtins
import functools
import hashlib
import inspect
import linecache
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

# A class or a module, one of its names, and what that name held.
Binding = tuple[Any, str, Any]

# transformers has renamed this argument.
_ALIASES = {"past_key_values": "cache"}
_IGNORED_FIELDS = frozenset({"ctx", "kind", "type_comment", "annotation", "simple"})


class UnreadableError(Exception):
    """The function cannot be described. The message says why."""


@dataclass(frozen=True)
class Fingerprint:
    # Of the code, with its variables and the attributes of `self` numbered as they first appear.
    digest: str
    attributes: tuple[str, ...]
    parameters: tuple[str, ...]
    # The helpers that were read. The digest describes the function while these stay bound.
    bindings: tuple[Binding, ...]

    @property
    def digest_with_names(self) -> str:
        parameters = [_ALIASES.get(name, name) for name in self.parameters]
        return _hash(repr((self.digest, self.attributes, parameters)))


def fingerprint(
    function: Any,
    owner: type | None = None,
    by_name: Collection[str] = (),
    undecorated: Callable[[Any], Any] = lambda helper: helper,
) -> Fingerprint:
    """Describes a function, or a method of `owner`, with every helper that it uses.

    The globals and methods in `by_name` are not read: the caller will look them up at each call,
    or will not stand in for a call that reaches them. Of any other global, what `undecorated`
    returns is read.
    """
    reader = _Reader(owner, by_name, undecorated)
    digest = _hash(reader.describe(function, is_method=owner is not None))
    parameters = tuple(inspect.signature(function, follow_wrapped=False).parameters)
    return Fingerprint(digest, tuple(reader.attributes), parameters, tuple(reader.bindings))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def _functions(body: list[Any]) -> Iterator[ast.FunctionDef]:
    for node in body:
        if isinstance(node, ast.FunctionDef):
            yield node
        for block in ("body", "orelse", "handlers", "finalbody"):
            yield from _functions(getattr(node, block, []))


@functools.lru_cache(maxsize=8)
def _definitions(source: str, filename: str) -> dict[CodeType, ast.FunctionDef]:
    """Each function's tree, under the code that it compiles to."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The import has given them.
            tree = ast.parse(source, filename)
            compiled = compile(source, filename, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    nodes = {
        (node.name, min([node.lineno, *(each.lineno for each in node.decorator_list)])): node
        for node in _functions(tree.body)
    }
    return {
        code: nodes[code.co_name, code.co_firstlineno]
        for code in code_objects(compiled)
        if (code.co_name, code.co_firstlineno) in nodes
    }


# Once a tree has been matched to its code, it no longer matters what happens to the file.
_MATCHED: dict[CodeType, ast.FunctionDef] = {}


def tree_of(function: Any) -> ast.FunctionDef:
    if not isinstance(function, FunctionType):
        raise UnreadableError(f"it runs a {type(function).__name__}, not a Python function")
    code = function.__code__
    if code not in _MATCHED:
        linecache.checkcache(code.co_filename)
        source = "".join(linecache.getlines(code.co_filename, function.__globals__))
        if not source:
            raise UnreadableError(f"the source of {code.co_name} is not available")
        tree = _definitions(source, code.co_filename).get(code)
        if tree is None:
            raise UnreadableError(f"the source of {code.co_name} is not the code that runs")
        _MATCHED[code] = tree
    return _MATCHED[code]


def _simplified(body: list[ast.stmt]) -> list[ast.stmt]:
    """Without docstrings, and with `y = f(x); return y` as `return f(x)`."""
    body = [
        each
        for each in body
        if not (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
    ]
    match body[-2:]:
        case [ast.Assign([ast.Name(assigned)], value), ast.Return(ast.Name(returned))] if (
            assigned == returned
        ):
            return [*body[:-2], ast.Return(value)]
    return body


def _number(names: list[str], name: str) -> int:
    if name not in names:
        names.append(name)
    return names.index(name)


class _Reader:
    """What a function shares with its helpers."""

    def __init__(
        self, owner: type | None, by_name: Collection[str], undecorated: Callable[[Any], Any]
    ) -> None:
        self.owner, self.by_name, self.undecorated = owner, by_name, undecorated
        self.attributes: list[str] = []
        self.bindings: list[Binding] = []
        self._helpers: list[Any] = []

    def describe(self, function: Any, *, is_method: bool) -> str:
        if function in self._helpers:
            return f"helper{self._helpers.index(function)}"
        self._helpers.append(function)
        return _Scope(self, function, is_method).describe()

    def bind(self, holder: Any, name: str) -> None:
        if not any(each[0] is holder and each[1] == name for each in self.bindings):
            self.bindings.append((holder, name, getattr(holder, name)))

    def attribute(self, name: str) -> str:
        member = inspect.getattr_static(self.owner, name, None)
        if name in self.by_name or not isinstance(member, (FunctionType, staticmethod)):
            return f"self.{_number(self.attributes, name)}"
        self.bind(self.owner, name)
        return self.describe(getattr(self.owner, name), is_method=isinstance(member, FunctionType))


class _Scope:
    """Writes out one function."""

    def __init__(self, reader: _Reader, function: Any, is_method: bool) -> None:
        self._tree = tree_of(function)
        self._reader, self._function = reader, function
        code = function.__code__
        if code.co_freevars:
            raise UnreadableError(f"{code.co_name} uses super() or another function's variables")
        self._locals = {
            name for each in code_objects(code) for name in each.co_varnames + each.co_cellvars
        }
        self._self = code.co_varnames[0] if is_method and code.co_argcount else None
        self._variables: list[str] = []

    def describe(self) -> str:
        # The defaults are those of the function, which may have been set since its definition.
        parameters = [
            (_number(self._variables, each.name), each.kind.name, repr(each.default))
            for each in inspect.signature(self._function, follow_wrapped=False).parameters.values()
        ]
        return f"def{parameters}{self._write(_simplified(self._tree.body))}"

    def _write(self, node: Any) -> str:
        match node:
            case list():
                return f"[{','.join(map(self._write, node))}]"
            case ast.AnnAssign(target, _, value) if value is not None:
                return self._write(ast.Assign([target], value))
            case ast.Attribute(ast.Name(name), attribute) if name == self._self:
                return self._reader.attribute(attribute)
            case ast.Name(name) if name in self._locals:
                return f"${_number(self._variables, name)}"
            case ast.Name() | ast.Attribute() if (found := self._module_member(node)) is not None:
                return self._write_global(*found)
            case ast.keyword(name, value):
                return f"{_ALIASES.get(name or '**', name)}={self._write(value)}"
            case ast.Constant(value):
                return ascii(value)
            case ast.AST():
                # Later releases of Python add fields, which are empty in code that lacks them.
                fields = (
                    f"{name}={self._write(value)}"
                    for name, value in sorted(ast.iter_fields(node))
                    if name not in _IGNORED_FIELDS and value is not None and value != []
                )
                return f"{type(node).__name__}({','.join(fields)})"
        return repr(node)

    def _module_member(self, node: ast.expr) -> tuple[ModuleType, str] | None:
        """The module and the name that `name` or `package.module.name` refers to."""
        if isinstance(node, ast.Attribute):
            found = self._module_member(node.value)
            holder = found and getattr(*found, None)
            return (holder, node.attr) if isinstance(holder, ModuleType) else None
        if not isinstance(node, ast.Name) or node.id in self._locals:
            return None
        namespace = self._function.__globals__
        if node.id not in namespace:
            return builtins, node.id
        module = sys.modules.get(namespace.get("__name__", ""))
        if module is None or vars(module) is not namespace:
            raise UnreadableError(f"the globals of {self._tree.name} are not a module's")
        return module, node.id

    def _write_global(self, module: ModuleType, name: str) -> str:
        if name in self._reader.by_name:
            return name
        if module.__name__.partition(".")[0] in ("torch", "builtins", "math"):
            return f"{module.__name__}.{name}"
        if not hasattr(module, name):
            raise UnreadableError(f"{module.__name__}.{name} is not defined")
        self._reader.bind(module, name)
        value = self._reader.undecorated(getattr(module, name))
        if isinstance(value, FunctionType):
            return self._reader.describe(value, is_method=False)
        if value is None or isinstance(value, (int, float, str)):
            return repr(value)
        raise UnreadableError(f"it uses {name}, which is a {type(value).__name__}")
