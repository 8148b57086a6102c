"""An NPU's providers refuse some valid calls, which other code then computes."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treadle._native import UnsupportedError
from treadle._patch.recomputation import as_in_forward
from treadle._providers import providers

# Not Tensor's own is_cuda, which torch_npu's transfer_to_npu makes true of its tensors.
is_cuda: Callable[[Tensor], bool] = vars(torch._C.TensorBase)["is_cuda"].__get__


def is_npu(x: Tensor) -> bool:
    """False while compiling, since a refusal cannot be caught inside a graph."""
    # Naming a device costs as much as a small kernel.
    return not (x.is_cpu or torch.compiler.is_compiling() or is_cuda(x)) and x.device.type == "npu"


def has_providers(op: str, x: Tensor) -> bool:
    """Needs the backward even with gradients off, so that the bits do not depend on them."""
    device = x.device.type
    return bool(providers(op, device) and providers(f"{op}_backward", device))


def where_served(function: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The result of the operator that `function` is named for, or None if it is refused."""
    op, result = function.__name__, None
    # A recomputation may run under another policy. It gets the forward's list, as that was left.
    is_served = as_in_forward(op, [has_providers(op, x)])
    if is_served[0]:
        with contextlib.suppress(UnsupportedError):
            result = function(x, *args, **kwargs)
    is_served[0] = result is not None
    return result
