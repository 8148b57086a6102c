"""Linear layers, which are ours only where that is faster than PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from treadle import _policy
from treadle._native import DIRECT, is_autocasting, route
from treadle._ops import product
from treadle._patch.bypass import fusable_parameters
from treadle._patch.fp8_products import read_layers
from treadle._patch.fp8_projections import project_in_fp8
from treadle._patch.kernels import Kernels, autocast_dtype
from treadle._patch.lora import has_lora
from treadle._patch.lora_projections import project_with_lora
from treadle._torch.functional import Context, bare_apply
from treadle._torch.fused_products import (
    FEW_ROWS,
    fuses,
    has_short_kernel,
    shared_input_gradient,
    shared_input_weight_gradients,
    sum_in_torch,
)
from treadle._torch.tensors import autocast

# Up to here a product is bound by reading the weight, which our streaming kernels do faster.
_FEW_CPU_ROWS = 16


def _emulated_cpu_dtypes() -> tuple[torch.dtype, ...]:
    """The 16-bit dtypes for whose products this processor has no instructions."""
    features = torch.cpu.get_capabilities()
    instructions = {
        torch.bfloat16: ("amx_bf16", "avx512_bf16", "bf16"),
        torch.float16: ("amx_fp16", "avx512_fp16"),
    }
    return tuple(
        dtype for dtype, names in instructions.items() if not any(map(features.get, names))
    )


_EMULATED_CPU_DTYPES = _emulated_cpu_dtypes()


def is_emulated_dtype(dtype: torch.dtype) -> bool:
    return dtype in _EMULATED_CPU_DTYPES


def is_emulated(x: Tensor) -> bool:
    """Whether PyTorch's products of x are slow at any size."""
    return x.is_cpu and (autocast_dtype(x) or x.dtype) in _EMULATED_CPU_DTYPES


def takes_over(x: Tensor) -> bool:
    """Whether our product of x, on the CPU or CUDA, with a weight should replace PyTorch's.

    The two round differently, so this must not depend on whether gradients are on.
    """
    if _policy.is_batch_invariant():
        return True
    cast_to = autocast_dtype(x)
    is_cpu = x.is_cpu
    has_few_rows = x.numel() <= (_FEW_CPU_ROWS if is_cpu else FEW_ROWS) * x.shape[-1]
    if is_cpu and (cast_to or x.dtype) in _EMULATED_CPU_DTYPES:
        # Autocast keeps its copy of a weight between calls. Making ours pays only for many rows.
        return cast_to is None or not has_few_rows
    return has_few_rows and cast_to is None


def _is_short(x: Tensor) -> bool:
    is_eager = x.is_cuda and not torch.compiler.is_compiling()
    return is_eager and autocast_dtype(x) is None and has_short_kernel(x)


def child(module: Module, name: str) -> Any:
    """As `getattr`, which costs as much as a small kernel when it finds a module."""
    found = module._modules.get(name)
    return getattr(module, name) if found is None else found


def project(kernels: Kernels | None, x: Tensor, linears: Sequence[Module]) -> Sequence[Tensor]:
    """Applies each layer to x."""
    if kernels is not None and kernels.is_complete:
        in_fp8 = read_layers(linears, x)
        if in_fp8 is not None:
            return project_in_fp8(x, in_fp8)
        is_ours = takes_over(x)
        if any(map(has_lora, linears)):
            outputs = project_with_lora(x, linears, is_ours)
            if outputs is not None:
                return outputs
        if is_ours or _is_short(x):
            # A batch of products has no kernel with the bits of a single one.
            x = x.contiguous()
            return [_project_with_ours(linear, x) for linear in linears]
        if len(linears) > 1 and x.requires_grad and not torch.compiler.is_compiling():
            outputs = _project_together(x, linears)
            if outputs is not None:
                return outputs
    return [linear(x) for linear in linears]


def split_heads(projected: Sequence[Tensor], head_size: int) -> list[Tensor]:
    """Views each [B, S, heads * D] as [B, heads, S, D]."""
    batch, length, _ = projected[0].shape
    if length == 1:  # Decoding is bound by the host, and needs no transpose.
        return [each.view(batch, -1, 1, head_size) for each in projected]
    return [each.view(batch, length, -1, head_size).transpose(1, 2) for each in projected]


def _project_with_ours(linear: Module, x: Tensor) -> Tensor:
    parameters = fusable_parameters(linear, x)
    return linear(x) if parameters is None else product.linear(x, *parameters)


def _project_together(x: Tensor, linears: Sequence[Module]) -> Sequence[Tensor] | None:
    tensors: list[Tensor | None] = [x]
    for linear in linears:
        parameters = fusable_parameters(linear, x)
        if parameters is None:
            return None
        tensors += parameters
    return _shared_input_projections(*autocast(*tensors))


class _SharedInputProjections(torch.autograd.Function):
    """Products of one input, whose gradients the GEMMs add up instead of separate kernels.

    The arguments are the input, then a weight and a bias for each product.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor | None) -> tuple[Tensor, ...]:
        weights, biases = parameters[::2], parameters[1::2]
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1::2]) else None, *weights)
        ctx.choice = (None, _policy.thread.policy)
        outputs = []
        for weight, bias in zip(weights, biases, strict=True):
            outputs.append(torch.nn.functional.linear(x, weight, bias))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        return shared_input_gradients(ctx, x, weights, grads, ctx.needs_input_grad[1:])


def _products_of_gradients(
    ctx: Context,
    x: Any,
    weights: Sequence[Tensor],
    grads: Sequence[Tensor],
    trained: Sequence[Tensor],
) -> tuple[Tensor, list[Tensor]]:
    """The sum of `grad @ weight`, and `grad.t() @ x` for each of `trained`. All are matrices."""
    if not torch.compiler.is_compiling() and route(*grads, *weights, x) == DIRECT:
        _, policy = ctx.choice
        with _policy.applied(policy), _policy.for_gradients():
            if fuses(grads[0]):
                total = shared_input_gradient([grad.contiguous() for grad in grads], weights)
                return total, shared_input_weight_gradients(trained, x)
    return sum_in_torch(grads, weights), [grad.t().mm(x) for grad in trained]


def shared_input_gradients(
    ctx: Context,
    x: Tensor | None,
    weights: Sequence[Tensor],
    grads: Sequence[Tensor],
    needs: Sequence[bool],
) -> tuple[Any, ...]:
    """The gradients of x, and of each weight and bias for which `needs` has its flag set."""
    if is_autocasting() and autocast_dtype(grads[0]) not in (None, grads[0].dtype):
        # Autocast is on for the backward alone, and would cast `mm` but not `addmm_`.
        with torch.autocast(grads[0].device.type, enabled=False):
            return shared_input_gradients(ctx, x, weights, grads, needs)
    # A vectorised Jacobian batches the gradients, and can reshape them but not flatten them.
    rows = None if x is None else x.reshape(-1, x.shape[-1])
    by_row = [grad.reshape(-1, grad.shape[-1]) for grad in grads]
    trained = [grad for grad, need in zip(by_row, needs[::2], strict=False) if need]
    grad_x, of_weights = _products_of_gradients(ctx, rows, weights, by_row, trained)
    grad_parameters = []
    for index, grad in enumerate(by_row):
        grad_parameters.append(of_weights.pop(0) if needs[2 * index] else None)
        grad_parameters.append(grad.sum(0) if needs[2 * index + 1] else None)
    return grad_x.view(*grads[0].shape[:-1], grad_x.shape[-1]), *grad_parameters


_shared_input_projections = bare_apply(_SharedInputProjections)
