"""The norms, alone and fused with their neighbours."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from treadle import _policy
from treadle._patch import forms
from treadle._patch.bypass import bypassed, is_untraced
from treadle._patch.fp8_norm_gradients import norm_after_products
from treadle._patch.kernels import Kernels, are_alike, kernels_for, promote
from treadle._patch.recognition import Known
from treadle._torch.functional import bare_apply
from treadle._torch.operators import OPERATORS
from treadle._torch.plain import is_plain_tensor

rms_norm = OPERATORS["rms_norm"].forward
add_rms_norm_backward = OPERATORS["add_rms_norm"].backward

# The attribute of a norm that says whether FP8 products make its input.
FOLLOWS_FP8 = "_treadle_follows_fp8"

# The weight, eps, the weight's offset, and whether the norm rounds before the weight.
Settings = tuple[Tensor | None, float, float, bool]
# The Settings of the heads' norms, without the weights.
HeadNorm = tuple[float, float, bool]


def _is_vector(weight: Any) -> bool:
    return is_plain_tensor(weight) and weight.ndim == 1


def _settings(norm: Module, known: Known) -> Settings | None:
    form, names = known.form, known.names
    if "unless" in names and getattr(norm, names["unless"]) is not None:
        return None
    weight = None
    if "weight" in names and ("has_weight" not in names or getattr(norm, names["has_weight"])):
        weight = norm._parameters.get(names["weight"])
        if not _is_vector(weight):
            return None
    return weight, getattr(norm, names["eps"]), form.weight_offset, form.rounds_first


def fusable_settings(norm: Module) -> Settings | None:
    """The settings of a norm that need not be called."""
    known = bypassed(norm)
    if known is None or type(known.form) is not forms.Norm or known.form.needs_one_dtype:
        return None
    return _settings(norm, known)


def _result_dtype(dtype: torch.dtype, weight: Tensor | None, rounds_first: bool) -> torch.dtype:
    return promote(dtype, weight.dtype) if rounds_first and weight is not None else dtype


def _normalize(kernels: Kernels, x: Tensor, settings: Settings) -> Tensor | None:
    weight, eps, offset, rounds_first = settings
    dtype = _result_dtype(x.dtype, weight, rounds_first)
    return kernels.rms_norm(
        x, weight, eps, weight_offset=offset, round_before_weight=rounds_first, out_dtype=dtype
    )


def _writes_fp8_gradient(kernels: Kernels, norm: Module, x: Tensor) -> bool:
    return (
        norm.__dict__.get(FOLLOWS_FP8, False)
        and torch.is_grad_enabled()
        and kernels.is_complete
        and not torch.compiler.is_compiling()
        and x.numel() > 0
        and is_untraced(norm, x)
    )


def make_norm_forward(stock: Any, known: Known) -> Callable[..., Tensor]:
    needs_one_dtype = known.form.needs_one_dtype

    def forward(self: Module, *args: Any, **kwargs: Any) -> Tensor:
        kernels = kernels_for(args[0]) if len(args) == 1 and not kwargs else None
        settings: Any = _settings(self, known) if known.holds(self) else None
        if (
            kernels is not None
            and settings is not None
            and not (needs_one_dtype and settings[0].dtype != args[0].dtype)
        ):
            if _writes_fp8_gradient(kernels, self, args[0]):
                dtype = _result_dtype(args[0].dtype, settings[0], settings[3])
                return norm_after_products(args[0], *settings, dtype)
            out = _normalize(kernels, args[0], settings)
            if out is not None:
                return out
        return stock.forward(self, *args, **kwargs)

    return forward


def make_gated_norm_forward(stock: Any, known: Known) -> Callable[..., Tensor]:
    names = known.names

    def forward(self: Module, *args: Any, **kwargs: Any) -> Tensor:
        kernels = kernels_for(args[0]) if len(args) == 2 and not kwargs else None
        weight = self._parameters.get(names["weight"])
        if (
            kernels is not None
            and known.holds(self)
            and getattr(self, names["activation"]) in forms.SILU_NAMES
            and _is_vector(weight)
            and are_alike(*args)
            and args[0].shape == args[1].shape
        ):
            out = kernels.gated_rms_norm(*args, weight, getattr(self, names["eps"]))
            if out is not None:
                return out
        return stock.forward(self, *args, **kwargs)

    return forward


def make_torch_norm_forward(stock: Any, known: Known) -> Callable[..., Tensor]:
    def forward(self: Module, x: Tensor) -> Tensor:
        kernels = kernels_for(x)
        weight, shape = self.weight, self.normalized_shape
        if (
            kernels is None
            or not known.holds()
            or x.shape[-len(shape) :] != shape
            or not (weight is None or (is_plain_tensor(weight) and weight.dtype == x.dtype))
            # Whether autocast widens a 16-bit norm depends on the device and the torch version.
            or (x.dtype != torch.float32 and torch.is_autocast_enabled(x.device.type))
        ):
            return stock.forward(self, x)
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
        rows = x.flatten(-len(shape))
        out = kernels.rms_norm(rows, None if weight is None else weight.flatten(), eps)
        if out is None:
            return stock.forward(self, x)
        return out if rows is x else out.reshape(x.shape)

    return forward


def branch_norm(kernels: Kernels, norm: Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns norm(x), and x to be used as the residual."""
    settings = fusable_settings(norm)
    if settings is None:
        return norm(x), x
    if x.requires_grad and kernels.is_complete and not torch.compiler.is_compiling():
        return _norm_beside_residual(x, *settings)
    out = _normalize(kernels, x, settings)
    return norm(x) if out is None else out, x


class _NormBesideResidual(torch.autograd.Function):
    """Passes x through, so that the norm's backward kernel also adds the residual's gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, eps: float, offset: float, rounds_first: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.weight_offset = offset
        ctx.choice = (None, _policy.thread.policy)
        dtype = _result_dtype(x.dtype, weight, rounds_first)
        out, rstd = rms_norm(x, weight, eps, offset, rounds_first, dtype, None)
        ctx.save_for_backward(x, weight, rstd)
        return out, x

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_residual: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rstd = ctx.saved_tensors
        options = (ctx.weight_offset, x.dtype, False, ctx.needs_input_grad[1])
        grad_x, _, grad_weight = add_rms_norm_backward.after(
            ctx, grad_out, grad_residual, x, weight, rstd, *options
        )
        return grad_x, grad_weight, None, None, None


_norm_beside_residual = bare_apply(_NormBesideResidual)


def add_norm(kernels: Kernels, norm: Module, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """Returns norm(residual + x), and that sum."""
    settings = fusable_settings(norm)
    if (
        settings is not None
        and is_plain_tensor(x)
        and promote(x.dtype, residual.dtype) == residual.dtype
        and x.shape == residual.shape
    ):
        weight, eps, offset, rounds_first = settings
        fused = kernels.add_rms_norm(
            x,
            residual,
            weight,
            eps,
            weight_offset=offset,
            round_before_weight=rounds_first,
            out_dtype=_result_dtype(residual.dtype, weight, rounds_first),
        )
        if fused is not None:
            return fused
    total = residual + x
    return norm(total), total


def head_norms(attention: Module) -> tuple[Tensor, Tensor, HeadNorm] | None:
    """The weights of q_norm and k_norm and what they share, if one operator can stand for both."""
    q_settings = fusable_settings(attention._modules["q_norm"])
    k_settings = fusable_settings(attention._modules["k_norm"])
    if q_settings is None or k_settings is None or q_settings[1:] != k_settings[1:]:
        return None
    q_weight, k_weight = q_settings[0], k_settings[0]
    if q_weight is None or k_weight is None or q_weight.dtype != k_weight.dtype:
        return None
    return q_weight, k_weight, q_settings[1:]


def norm_and_rotate(
    kernels: Kernels, attention: Module, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor] | None:
    """The attention's q_norm and k_norm and the rotation, if they can be one operator."""
    norms = head_norms(attention)
    if norms is None:
        return None
    q_weight, k_weight, (eps, offset, rounds_first) = norms
    dtype = _result_dtype(query.dtype, q_weight, rounds_first)
    return kernels.qk_norm_rotary(
        query,
        key,
        q_weight,
        k_weight,
        cos,
        sin,
        eps,
        weight_offset=offset,
        round_before_weight=rounds_first,
        out_dtype=promote(dtype, cos.dtype),
    )
