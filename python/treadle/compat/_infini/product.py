"""InfiniOps' product of two int8 matrices."""

from __future__ import annotations

import torch
from torch import Tensor

from treadle._ops.quantized_weight import linear_quantized
from treadle._torch.plain import FLOAT_DTYPES
from treadle.compat._infini.forms import Forms, check_output, check_tensor


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    out: Tensor,
) -> None:
    """`out = scale_a * scale_b * (a @ b) + bias`, rounded once."""
    name = "cutlass_scaled_mm"
    if out_dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name}: out_dtype is {out_dtype}; expected float16, bfloat16 or float32")
    check_tensor(name, "a", a, (None, None), torch.int8)
    check_tensor(name, "b", b, (a.shape[1], None), torch.int8, beside=a)
    rows, columns = len(a), b.shape[1]
    check_output(name, "out", out, (rows, columns), out_dtype, beside=a)
    for what, scale, shape in (("scale_a", scale_a, (rows, 1)), ("scale_b", scale_b, (1, columns))):
        expected = scale.shape if scale.numel() == 1 else shape
        check_tensor(name, what, scale, expected, torch.float32, beside=a)
    if bias is not None:
        check_tensor(name, "bias", bias, (columns,), out_dtype, beside=a)

    # bf16 holds every code. The scales come afterwards, since a provider may round a scaled weight.
    ones = a.new_ones((columns, 1), dtype=torch.bfloat16)
    sums = linear_quantized(a.bfloat16(), b.T, ones, out_dtype=torch.float32)
    sums *= scale_b.flatten()
    if bias is None:
        torch.mul(sums, scale_a.reshape(-1, 1), out=out)
    else:
        torch.addcmul(bias, sums, scale_a.reshape(-1, 1), out=out)


cutlass_scaled_mm = Forms("cutlass_scaled_mm", _scaled_mm)
