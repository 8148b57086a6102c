"""Registers operators as torch.ops.treadle.*."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from treadle._torch.schema import Parameter
from treadle._torch.tensors import refuse_tangents

_LIBRARY = torch.library.Library("treadle", "DEF")


def _check_devices(name: str, parameters: Sequence[Parameter], arguments: Sequence[Any]) -> None:
    """One meta tensor sends a call to the fake kernel, which would leave real outputs unwritten."""
    placed = [
        argument
        for parameter, argument in zip(parameters, arguments, strict=False)
        if not (parameter.is_host_copy and argument is not None and argument.is_cpu)
    ]
    devices = {each.device for each in tree_leaves(placed) if isinstance(each, torch.Tensor)}
    if len(devices) > 1:
        raise ValueError(
            f"{name.removesuffix('_out')}: the tensors are on "
            f"{' and '.join(sorted(map(str, devices)))}; expected one device"
        )


def register(
    name: str,
    parameters: Sequence[Parameter],
    results: Sequence[str],
    kernel: Callable[..., Any],
    fake_kernel: Callable[..., Any],
) -> Any:
    """The dispatcher leaves out the kernels' trailing arguments that have their default."""

    def checked_kernel(*arguments: Any) -> Any:
        refuse_tangents(name.removesuffix("_out"), arguments)
        return kernel(*arguments)

    def checked_fake_kernel(*arguments: Any) -> Any:
        _check_devices(name, parameters, arguments)
        return fake_kernel(*arguments)

    returns = results[0] if len(results) == 1 else f"({', '.join(results)})"
    schema = f"({', '.join(map(str, parameters))}) -> {returns}"
    # A result's order of axes follows its input's, so the compiler must not change that.
    strides = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, strides))
    _LIBRARY.impl(name, checked_kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"treadle::{name}", checked_fake_kernel, lib=_LIBRARY)
    return getattr(torch.ops.treadle, name).default
