"""Registers operators as torch.ops.treadle.*."""

from collections.abc import Callable
from typing import Any

import torch

from treadle._native import Operator, operator_names

OPERATORS = {name: Operator(name) for name in operator_names()}

_LIBRARY = torch.library.Library("treadle", "DEF")


def register(
    name: str, schema: str, kernel: Callable[..., Any], fake_kernel: Callable[..., Any]
) -> Any:
    # A result's order of axes follows its input's, so the compiler must not change that.
    strides = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, strides))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"treadle::{name}", fake_kernel, lib=_LIBRARY)
    return getattr(torch.ops.treadle, name).default
