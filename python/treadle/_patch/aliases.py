"""Runs a stock forward with some of its globals replaced, and changes nothing for other callers."""

from __future__ import annotations

import dis
import itertools
import sys
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from treadle._patch.fingerprint import code_objects

_SERIAL_NUMBERS = itertools.count()


def module_of(function: Any) -> ModuleType | None:
    """The module whose namespace holds the function's globals."""
    if not isinstance(function, FunctionType):
        return None
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return module if module is not None and vars(module) is function.__globals__ else None


def can_alias(function: Any, name: str) -> bool:
    """Whether the function reads this global of its module, and uses the name for nothing else."""
    if module_of(function) is None or name not in function.__globals__:
        return False
    # An attribute of the same name would share its entry in the code.
    uses = {
        each.opname
        for code in code_objects(function.__code__)
        if name in code.co_names
        for each in dis.get_instructions(code)
        if each.argval == name
    }
    return uses == {"LOAD_GLOBAL"}


def _renamed(code: CodeType, aliases: dict[str, str]) -> CodeType:
    """The code with those globals renamed, in its lambdas and comprehensions too."""
    constants = (_renamed(c, aliases) if isinstance(c, CodeType) else c for c in code.co_consts)
    names = (aliases.get(name, name) for name in code.co_names)
    return code.replace(co_names=tuple(names), co_consts=tuple(constants))


def with_aliases(function: Any, replacements: dict[str, Any]) -> Any:
    """A copy of a decorated function that reads the replacements, or None if it cannot be made.

    The copy shares the original's globals, so it sees whatever else is replaced there. Ours are
    added to them under names that only the copy uses.
    """
    if not isinstance(function, FunctionType):
        return None
    code, closure = function.__code__, function.__closure__
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        aliases = {name: f"_treadle_{name}_{next(_SERIAL_NUMBERS)}" for name in replacements}
        for name, replacement in replacements.items():
            function.__globals__[aliases[name]] = replacement
        code = _renamed(code, aliases)
    else:
        copied = with_aliases(inner, replacements)
        holds_inner = [cell == CellType(inner) for cell in closure or ()]
        if copied is None or closure is None or not any(holds_inner):
            return None
        closure = tuple(
            CellType(copied) if is_inner else cell
            for cell, is_inner in zip(closure, holds_inner, strict=True)
        )
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
