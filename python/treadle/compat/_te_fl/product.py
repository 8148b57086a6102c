"""The host's one matrix product, with its epilogues."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from treadle import _native
from treadle.compat._te_fl.arguments import dtype_of, matrix_shape, ones_like, refuse_unserved

_geglu = _native.Operator("geglu")
_geglu_backward = _native.Operator("geglu_backward")
_gemm = _native.Operator("gemm")


def _as_result(name: str, tensor: Tensor, shape: tuple[int, int]) -> Tensor:
    """A view, through which a write reaches the caller."""
    if matrix_shape(tensor) != shape or not (tensor.ndim == 2 or tensor.is_contiguous()):
        raise ValueError(
            f"generic_gemm: {name} has shape {tuple(tensor.shape)} and strides {tensor.stride()}; "
            f"expected {shape}, or a contiguous tensor whose leading axes flatten to it"
        )
    return tensor.view(shape)


@torch.no_grad()
def generic_gemm(
    A: Tensor,
    transA: bool,
    B: Tensor,
    transB: bool,
    D: Tensor | None,
    quantizer: Any,
    output_dtype: Any,
    bias: Tensor | None,
    bias_type: Any,
    gelu: bool,
    gelu_in: Tensor | None,
    grad: bool,
    workspace: Any,
    workspace_size: int,
    accumulate: bool,
    use_split_accumulator: bool,
    comm_overlap: Any = None,
    comm_type: Any = None,
    extra_output: Tensor | None = None,
    bulk_overlap: bool = False,
    alpha: float = 1.0,
    beta: float | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """`D = alpha * op(B) @ op(A) + beta * D + bias`, then GELU, or with `grad` its derivative.

    Returns D, the gradient of the bias, GELU's input and `extra_output`.
    """
    refuse_unserved("generic_gemm", quantizer, A, B, D)
    if comm_overlap is not None:
        raise NotImplementedError("generic_gemm: Treadle does not overlap communication")
    beta = float(accumulate) if beta is None else beta
    if beta and (D is None or not accumulate):
        raise ValueError(f"generic_gemm: beta is {beta}; expected 0 without accumulate and a D")
    if gelu and grad and gelu_in is None:
        raise ValueError("generic_gemm: gelu_in is None; expected GELU's input, with gelu and grad")
    if not (A.ndim and B.ndim):
        raise ValueError("generic_gemm: A or B has no axes; expected at least one")

    left, right = B.reshape(matrix_shape(B)), A.reshape(matrix_shape(A))
    shape = left.shape[1 if transB else 0], right.shape[0 if transA else 1]
    if D is None:
        rows = shape[:1] if transB else B.shape[:-1]
        D = B.new_empty((*rows, shape[1]), dtype=dtype_of("generic_gemm", output_dtype, A.dtype))
    out = product = _as_result("D", D, shape)
    if gelu:
        gelu_in = D.new_empty(D.shape) if gelu_in is None else gelu_in
        gate = _as_result("gelu_in", gelu_in, shape)
        product = out.new_empty(shape) if grad else gate

    added = None if grad else bias
    _gemm(left, right, out if beta else None, added, product, alpha, beta, transB, transA, False)
    if gelu and grad:
        _geglu_backward(product, ones_like(gate), gate, product, out, None, False)
    elif gelu:
        _geglu(ones_like(gate), gate, out, False)

    bias_grad = None
    if grad and bias is not None:
        bias_grad = D.new_empty(left.shape[1])
        ones = left.new_ones(1, len(left))
        _gemm(ones, left, None, None, bias_grad.unsqueeze(0), 1.0, 0.0, False, False, False)
    return D, bias_grad, gelu_in if gelu else None, extra_output
