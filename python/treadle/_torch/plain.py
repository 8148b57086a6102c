"""Tells the tensors and modules that hide no behaviour of their own."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import _has_any_global_hook

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PLAIN_TYPES = (torch.nn.Parameter, Tensor)


def is_plain_tensor(tensor: Any) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.dtype in FLOAT_DTYPES


def can_bypass(module: torch.nn.Module) -> bool:
    """Whether nothing but its class's forward would see a call of this module."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or _has_any_global_hook()
    )
