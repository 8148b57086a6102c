"""An autograd function takes tensors one by one, so projections reach it as a list of fields."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from treadle._patch.shared_input import Factors, Projection, SharedInput
from treadle._torch.tensors import autocast

FIELD_COUNT = len(Projection._fields)


def from_fields(fields: Sequence[Any]) -> list[Projection]:
    return [Projection(*fields[i : i + FIELD_COUNT]) for i in range(0, len(fields), FIELD_COUNT)]


def to_fields(projections: Sequence[Projection]) -> list[Any]:
    return [field for each in projections for field in each]


def field_gradients(
    shared: SharedInput,
    factors: Factors,
    grads: Sequence[Tensor],
    needs: Sequence[Projection],
    leading: Sequence[int] | None,
) -> tuple[Tensor | None, list[Tensor | None]]:
    """The gradient of the input, if its leading axes are given, and those of all the fields."""
    grad_reduced = grad_x = None
    if leading is not None or any(need.lora_a for need in needs):
        grad_reduced = shared.reduced_gradient(factors, grads)
    if leading is not None:
        grad_x = shared.input_gradient(factors, grads, grad_reduced, leading)
    return grad_x, to_fields(shared.parameter_gradients(factors, grads, grad_reduced, needs))


def autocast_fields(projections: Sequence[Projection]) -> list[Any]:
    """The adapters are cast as they are joined, so their gradients are not rounded."""
    return [field for each in projections for field in (*autocast(*each[:2]), *each[2:])]
