"""out = x / sqrt(mean(x^2) + eps) * weight, with one program for each row."""

from typing import no_type_check

import ninetoothed.language as ntl
from ninetoothed import Tensor

from generators.spec import Kernel, Operand
from generators.tiling import row_per_program, vector_beside


def arrangement(block: int, x: Tensor, weight: Tensor, out: Tensor) -> tuple[Tensor, ...]:
    rows = row_per_program(x, block)
    return rows, vector_beside(rows, weight, block), row_per_program(out, block)


@no_type_check
def application(x, weight, out, eps):
    squares = ntl.zeros(x.dtype.shape, dtype=ntl.float32)
    for i in range(x.shape[0]):
        values = x[i].to(ntl.float32)
        squares += values * values
    rstd = 1.0 / ntl.sqrt_rn(ntl.sum(squares) / x.source.shape[-1] + eps)
    for i in range(x.shape[0]):
        out[i] = x[i].to(ntl.float32) * rstd * weight[i].to(ntl.float32)


KERNEL = Kernel(
    arrangement,
    application,
    tensors={"x": Operand(), "weight": Operand(is_vector=True, padding=1), "out": Operand()},
    reals=("eps",),
    ranks=(2, 3, 4),
    blocks=(256, 512),
)
