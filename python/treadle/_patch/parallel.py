"""Finds the experts' own forward under transformers' tensor and expert parallelism.

Its wrappers keep that as a bound method, which a change of class does not reach.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import MethodType
from typing import Any

from torch.nn import Module

from treadle._patch.recognition import EXPERT_GATE, is_from

_PACKAGE = "transformers.distributed"


def _places_in(wrapper: Any, module: Module) -> Iterator[tuple[Any, str]]:
    # These send tokens to the rank of their expert. Older releases have none.
    dispatcher = getattr(sys.modules.get(f"{_PACKAGE}.expert_parallel"), "EPImplementation", ())
    cls: Any = type(module)
    places: list[tuple[Any, str]] = []
    if is_from(wrapper, _PACKAGE):
        places = [(cell, "cell_contents") for cell in wrapper.__closure__ or ()]
    elif isinstance(wrapper, dispatcher):
        places = [(wrapper, name) for name in vars(wrapper)]
    for holder, name in places:
        value = getattr(holder, name)
        if not isinstance(value, MethodType):
            yield from _places_in(value, module)
        elif value.__self__ is module and value.__func__ is cls.forward:
            yield holder, name


def wrapped_forwards(module: Module) -> list[tuple[Any, str]]:
    """Each object and attribute in which such wrappers hold the forward of a class of experts."""
    if not hasattr(type(module), EXPERT_GATE):
        return []
    return [*_places_in(vars(module).get("forward"), module)]
