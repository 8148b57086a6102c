"""The class that `patch(fp8=True)` gives a linear layer. Pickles name it, so it can never move."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.nn import Linear, Module

from treadle._patch.kernels import autocast_dtype, kernels_for
from treadle._torch.fp8 import TILE, require_fp8
from treadle._torch.fp8_projection import fp8_projection
from treadle._torch.plain import is_plain_tensor


def is_decoding_step(x: Tensor) -> bool:
    """Such a step is bound by reading the weights, so casting them to FP8 would slow it down."""
    # A block of experts flattens its tokens, so only their number tells.
    return x.shape[1] == 1 if x.ndim == 3 else x.ndim == 2 and len(x) < TILE


def suits_fp8(x: Tensor, weights: Sequence[Tensor], width: int = 0) -> bool:
    """Whether FP8 takes x, or a tensor like x of this width. `Linear` reports a mismatch."""
    inputs, dtype = (width,) if width else x.shape[-1:], x.dtype
    for weight in weights:
        if weight.shape[1:] != inputs or (weight.dtype != dtype and autocast_dtype(x) is None):
            return False
    return x.numel() > 0 and not is_decoding_step(x)


class Fp8Linear(Linear):
    """The fused 16-bit products want exactly the class `Linear`, so they leave this one alone."""

    # What `unpatch` restores.
    _treadle_stock_class = Linear

    def forward(self, input: Tensor) -> Tensor:
        kernels, weight, bias = kernels_for(input), self.weight, self.bias
        # Naming a device costs as much as a small kernel, and most calls have shown theirs.
        is_elsewhere = (kernels is None or not kernels.is_complete) and is_plain_tensor(input)
        if is_elsewhere and input.device.type not in ("cpu", "cuda", "meta"):
            require_fp8(input.device)
        are_plain = is_plain_tensor(weight) and (bias is None or is_plain_tensor(bias))
        if kernels is None or not are_plain or not suits_fp8(input, (weight,)):
            return super().forward(input)
        return fp8_projection(input, weight, bias, autocast_dtype(input) or input.dtype, None)


def uses_fp8(model: Module) -> bool:
    return any(isinstance(module, Fp8Linear) for module in model.modules())
