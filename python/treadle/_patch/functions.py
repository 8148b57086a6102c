"""What the patch's autograd functions share, of those that call the library themselves."""

from collections.abc import Callable
from typing import Any

import torch

from treadle._torch.functional import bare_apply


def begin_backward() -> None:
    # What the forward has saved from within itself has no history.
    if torch.is_grad_enabled():
        raise RuntimeError(
            "create_graph=True is not supported: a model patched by Treadle has no double "
            "backward; call treadle.unpatch(model) before the forward pass"
        )


def caller_of(function: Any) -> Callable[..., Any]:
    """Goes around autograd where gradients are off: decoding is bound by the host."""
    apply, forward = bare_apply(function), function.forward
    return lambda *args: apply(*args) if torch.is_grad_enabled() else forward(None, *args)
