"""Decides whether a call can go straight to its operator.

Every function asks `compiling() or route(...)`, in that order, since torch.compile cannot trace
the extension. A call that passes neither needs nothing of torch, and does not import it.
"""

import sys
from typing import Any

from treadle._native import route

__all__ = ["compiling", "route", "torch_ops"]

_modules: Any = sys.modules


def compiling() -> bool:
    return "torch._dynamo" in _modules and _modules["torch"].compiler.is_dynamo_compiling()


def torch_ops() -> Any:
    # torch.compile runs an import that it meets, so a traced call can be the first.
    from treadle import _torch

    return _torch
