"""out = x * silu(gate)."""

from typing import no_type_check

import ninetoothed.language as ntl
from ninetoothed import Tensor

from generators.spec import Kernel, Operand
from generators.tiling import block_per_program


def arrangement(block: int, *tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(block_per_program(tensor, block) for tensor in tensors)


@no_type_check
def application(x, gate, out):
    wide = ntl.cast(gate, ntl.float32)
    out = ntl.div_rn(wide, 1 + ntl.exp(-wide)) * ntl.cast(x, ntl.float32)  # noqa: F841


KERNEL = Kernel(
    arrangement,
    application,
    tensors={"x": Operand(), "gate": Operand(), "out": Operand()},
    ranks=(2, 4),
    blocks=(1024,),
    is_elementwise=True,
)
