"""Linear layers of one input in FP8, whose adapters join their products.

The reduced input lies beside the input, and each B beside its weight, with scales of their own.
The thin products, which reduce an input and give the adapters' gradients, are not in FP8.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from treadle._patch.shared_input import Factors, Projection, SharedInput
from treadle._torch import fp8


class Fp8SharedInput(SharedInput):
    has_gated_products = False

    def outputs(
        self, factors: Factors, projections: Sequence[Projection], leading: Sequence[int]
    ) -> list[Tensor]:
        x, reduced = factors.x, factors.reduced
        joined = fp8.cast_side_by_side([x] if reduced is None else [x, reduced])
        results = []
        for place, (weight, bias, *_) in enumerate(projections):
            terms = [weight] if reduced is None else [weight, self.padded_lora_b(factors, place)]
            cast = fp8.cast_side_by_side(terms, square_blocks=True)
            (out,) = fp8.project(joined, len(x), [weight], [bias], x.dtype, cast_weight=cast)
            results.append(fp8.shaped(out, leading))
        return results

    def _sum_gradients(
        self, grads: Sequence[Tensor], weights: Sequence[Tensor], leading: Sequence[int]
    ) -> Tensor:
        joined = fp8.cast_side_by_side(grads)
        return fp8.shaped(
            fp8.input_gradient(joined, len(grads[0]), weights, grads[0].dtype), leading
        )

    def _weight_gradient(self, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return fp8.weight_gradient(fp8.cast_gradients([grad], False, True)[1], x, weight)
