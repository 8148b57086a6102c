"""A block of experts beside a gated shared one.

It is ours only under `batch_invariant`, since PyTorch's gate depends on the batch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module

from treadle import _policy
from treadle._patch.gates import sigmoid
from treadle._patch.kernels import kernels_for
from treadle._patch.projections import project
from treadle._patch.recognition import Known


def make_block_forward(stock: Any, known: Known) -> Callable[..., Tensor]:
    def forward(self: Module, *args: Any, **kwargs: Any) -> Tensor:
        is_usual = _policy.is_batch_invariant() and len(args) == 1 and not kwargs
        kernels = kernels_for(args[0]) if is_usual and known.holds(self) else None
        if kernels is None:
            return stock.forward(self, *args, **kwargs)
        parts = {slot: getattr(self, name) for slot, name in known.names.items()}
        x = args[0].flatten(0, 1)
        shared = parts["shared"](x)
        _, weights, ids = parts["router"](x)
        routed = parts["experts"](x, ids, weights)
        (gate,) = project(kernels, x, (parts["shared_gate"],))
        return (routed + sigmoid(gate) * shared).reshape(args[0].shape)

    return forward
