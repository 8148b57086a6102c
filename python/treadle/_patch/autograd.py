"""Helpers for those of the patch's autograd functions that call the library themselves."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _policy
from treadle._arrays import refuse_batched
from treadle._torch.functional import bare_apply
from treadle._torch.tensors import as_rows


def begin_backward() -> None:
    # What the forward has saved from within itself has no history.
    if torch.is_grad_enabled():
        raise RuntimeError(
            "create_graph=True is not supported: a model patched by Treadle has no double "
            "backward; call treadle.unpatch(model) before the forward pass"
        )


@contextlib.contextmanager
def backward_of(op: str, policy: str | None, grads: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Applies the forward's policy, and gives the gradients as dense matrices."""
    begin_backward()
    for grad in grads:
        refuse_batched(op, "a gradient", grad)
    with _policy.applied(policy):
        yield [as_rows(grad).contiguous() for grad in grads]


def saved_tensors(ctx: Any, policy: str | None) -> tuple[Any, ...]:
    """Checkpointing recomputes them here, which needs the forward's policy."""
    with _policy.applied(policy):
        return ctx.saved_tensors


def caller_of(function: Any) -> Callable[..., Any]:
    """Goes around autograd where gradients are off: decoding is bound by the host."""
    apply, forward = bare_apply(function), function.forward
    return lambda *args: apply(*args) if torch.is_grad_enabled() else forward(None, *args)
