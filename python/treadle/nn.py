"""Modules for people who write their own torch models."""

import torch
from torch import Tensor

from treadle._ops.gated import geglu, swiglu
from treadle._ops.loss import linear_cross_entropy
from treadle._ops.norm import add_rms_norm, rms_norm
from treadle._torch.activations import ACTIVATIONS
from treadle._torch.gated_projection import gated_projection as _gated_projection
from treadle._torch.plain import can_bypass, is_plain_tensor
from treadle._torch.tensors import autocast, is_autocast, refuse_tangents

__all__ = ["GatedMLP", "LinearCrossEntropyLoss", "RMSNorm", "gated_projection"]


def _check_activation(owner: str, activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(
            f"{owner}: activation is {activation!r}; expected 'silu', 'gelu_tanh' or 'gelu'"
        )


def _check_projection(gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    tensors = {"gate": gate, "up": up, "weight": weight} | ({} if bias is None else {"bias": bias})
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"gated_projection: {name} is of type {type(tensor).__name__}; expected a tensor"
            )
        if tensor.device != gate.device:
            raise ValueError(
                f"gated_projection: {name} is on {tensor.device}; expected {gate.device}"
            )
        if tensor.dtype != gate.dtype and not is_autocast(tensor):
            raise TypeError(
                f"gated_projection: {name} has dtype {tensor.dtype}; expected {gate.dtype}"
            )
    if (
        up.shape != gate.shape
        or weight.dim() != 2
        or weight.shape[1:] != gate.shape[-1:]
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(
            f"gated_projection: the shapes are {shapes}; "
            "expected gate and up [..., K], weight [N, K] and bias [N]"
        )


def gated_projection(
    gate: Tensor,
    up: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str = "silu",
    provider: str | None = None,
) -> Tensor:
    """Returns `F.linear(activation(gate) * up, weight, bias)`.

    The product is not kept for the backward, which computes it again in the pass that takes the
    activation's gradient. `activation` is "silu", "gelu_tanh" or "gelu". `provider` applies to the
    activation. The matrix products are torch's own, except that with no `provider` a Hopper GPU
    fuses that pass with the product before it.
    """
    _check_activation("gated_projection", activation)
    _check_projection(gate, up, weight, bias)
    refuse_tangents("gated_projection", (gate, up, weight, bias))
    return _gated_projection(gate, up, *autocast(weight, bias), activation, provider)


class RMSNorm(torch.nn.Module):
    """An RMS norm over the last axis, which can also add a residual first.

    The scale is `weight_offset + weight`, and starts as ones. `weight_offset=1` is Gemma's form,
    and `round_before_weight=True` gives the bits of transformers' Llama. `eps=None` means float32's
    machine epsilon, as in `torch.nn.RMSNorm`.
    """

    def __init__(
        self,
        width: int,
        eps: float | None = 1e-6,
        *,
        elementwise_affine: bool = True,
        weight_offset: float = 0.0,
        round_before_weight: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.width = width
        self.eps = eps
        self.weight_offset = weight_offset if elementwise_affine else 0.0
        self.round_before_weight = round_before_weight
        weight = torch.nn.Parameter(torch.empty(width, device=device, dtype=dtype))
        self.register_parameter("weight", weight if elementwise_affine else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - self.weight_offset)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """Returns the norm of x, or with a residual, the norm of their sum and that sum."""
        if self.weight is None and x.shape[-1:] != (self.width,):
            raise ValueError(f"RMSNorm: x has shape {list(x.shape)}; expected [..., {self.width}]")
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
        offset, rounds = self.weight_offset, self.round_before_weight
        if residual is None:
            return rms_norm(x, self.weight, eps, weight_offset=offset, round_before_weight=rounds)
        return add_rms_norm(
            x, residual, self.weight, eps, weight_offset=offset, round_before_weight=rounds
        )

    def extra_repr(self) -> str:
        return f"{self.width}, eps={self.eps}, weight_offset={self.weight_offset}"


class GatedMLP(torch.nn.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, with transformers' parameter names."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: str = "silu",
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _check_activation("GatedMLP", activation)
        self.activation = activation
        self.gate_proj = torch.nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = torch.nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = torch.nn.Linear(intermediate_size, hidden_size, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = self.gate_proj(x), self.up_proj(x), self.down_proj
        if type(down) is torch.nn.Linear and can_bypass(down) and is_plain_tensor(down.weight):
            return gated_projection(gate, up, down.weight, down.bias, activation=self.activation)
        if self.activation == "silu":
            return down(swiglu(up, gate))
        return down(geglu(up, gate, approximate="none" if self.activation == "gelu" else "tanh"))

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


class LinearCrossEntropyLoss(torch.nn.Module):
    """`linear_cross_entropy` with its options fixed. The weight is given, since it may be tied."""

    # For a pickled module that lacks them.
    label_smoothing = 0.0
    z_loss = 0.0

    def __init__(
        self,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        softcap: float | None = None,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
    ) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.softcap = softcap
        self.label_smoothing = label_smoothing
        self.z_loss = z_loss

    def forward(
        self, hidden: Tensor, weight: Tensor, target: Tensor, *, bias: Tensor | None = None
    ) -> Tensor:
        return linear_cross_entropy(
            hidden,
            weight,
            target,
            bias=bias,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            softcap=self.softcap,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
        )

    def extra_repr(self) -> str:
        names = ("ignore_index", "reduction", "softcap", "label_smoothing", "z_loss")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
