"""Registers operators as torch.ops.treadle.*."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from treadle._native import Operator, operator_names

OPERATORS = {name: Operator(name) for name in operator_names()}

_LIBRARY = torch.library.Library("treadle", "DEF")


def _check_devices(name: str, arguments: Sequence[Any]) -> None:
    """One meta tensor sends a call to the fake kernel, which would leave real outputs unwritten."""
    devices = {each.device for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)}
    if len(devices) > 1:
        raise ValueError(
            f"{name.removesuffix('_out')}: the tensors are on "
            f"{' and '.join(sorted(map(str, devices)))}; expected one device"
        )


def register(
    name: str, schema: str, kernel: Callable[..., Any], fake_kernel: Callable[..., Any]
) -> Any:
    def checked_fake_kernel(*arguments: Any) -> Any:
        _check_devices(name, arguments)
        return fake_kernel(*arguments)

    # A result's order of axes follows its input's, so the compiler must not change that.
    strides = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, strides))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"treadle::{name}", checked_fake_kernel, lib=_LIBRARY)
    return getattr(torch.ops.treadle, name).default
