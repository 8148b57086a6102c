"""The host's activations of the GELU and SiLU families, and their gradients.

A gated one applies its function to the first half of the last axis, and multiplies by the second.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treadle import _native
from treadle.compat._te_fl.arguments import ones_like, refuse_unserved

_Forward = Callable[[Tensor, Any], Tensor]
_Backward = Callable[[Tensor, Tensor, Any], Tensor]

# The quick GELU is x * sigmoid(1.702 x).
_QUICK = {"alpha_minus_one": 0.702}


def _pair(name: str, op: str, **options: float) -> tuple[_Forward, _Backward]:
    """The activation `name` and its gradient, from Treadle's gated operator `op`."""
    run, run_backward = _native.Operator(op), _native.Operator(f"{op}_backward")
    is_gated = op.endswith("_and_mul")

    @torch.no_grad()
    def forward(input: Tensor, quantizer: Any) -> Tensor:
        """Returns the activation of `input`. GELU has the tanh form."""
        refuse_unserved(name, quantizer, input)
        if is_gated:
            halved = (extent // 2 for extent in input.shape[-1:])
            out = input.new_empty((*input.shape[:-1], *halved))
            run(x=input, out=out, **options)
        else:
            out = input.new_empty(input.shape)
            run(x=ones_like(input), gate=input, out=out, **options)
        return out

    @torch.no_grad()
    def backward(grad: Tensor, fwd_input: Tensor, quantizer: Any) -> Tensor:
        """Returns the gradient of the activation's input."""
        refuse_unserved(f"d{name}", quantizer, grad, fwd_input)
        # The host's layers flatten the leading axes of one of the two and not of the other.
        if grad.shape[:-1].numel() == fwd_input.shape[:-1].numel():
            grad = grad.reshape((*fwd_input.shape[:-1], *grad.shape[-1:]))
        result = fwd_input.new_empty(fwd_input.shape)
        if is_gated:
            run_backward(grad_out=grad, x=fwd_input, grad_x=result, **options)
        else:
            ones = {"x": ones_like(fwd_input), "grad_x": torch.empty_like(result)}
            run_backward(grad_out=grad, gate=fwd_input, grad_gate=result, **ones, **options)
        return result

    forward.__name__ = forward.__qualname__ = name
    backward.__name__ = backward.__qualname__ = f"d{name}"
    return forward, backward


gelu, dgelu = _pair("gelu", "geglu")
geglu, dgeglu = _pair("geglu", "gelu_and_mul")
qgelu, dqgelu = _pair("qgelu", "swiglu", **_QUICK)
qgeglu, dqgeglu = _pair("qgeglu", "silu_and_mul", **_QUICK)
silu, dsilu = _pair("silu", "swiglu")
swiglu, dswiglu = _pair("swiglu", "silu_and_mul")
