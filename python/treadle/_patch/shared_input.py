"""Linear layers of one input, with their adapters, inside an autograd function.

The adapters' A are joined, so one product reads the input for all of them. Its result, the reduced
input, then meets each B as one more term of that layer's own product. The backward mirrors this.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle._native import Operator
from treadle._torch.tensors import as_rows

_GEMM, _LINEAR, _LINEAR_SUM = Operator("gemm"), Operator("linear"), Operator("linear_sum")


class Projection(NamedTuple):
    """`linear(x, weight, bias) + scale * linear(linear(dropout(x), lora_a), lora_b)`.

    The last four are None without an adapter. A backward's flags and gradients have this form too.
    """

    weight: Any
    bias: Any
    lora_a: Any = None
    lora_b: Any = None
    scale: Any = None
    dropout: Any = None


class Factors(NamedTuple):
    """What the products multiply: matrices in the input's dtype, or None."""

    x: Any
    # Of all the adapters, joined along the rank.
    lora_a: Any
    reduced: Any
    # The rest have an entry for each projection. B has been scaled.
    weights: Sequence[Any]
    lora_b: Sequence[Any]
    dropped: Sequence[Any]
    masks: Sequence[Any]

    def flat(self) -> tuple[Any, ...]:
        return (*self[:3], *self.weights, *self.lora_b, *self.dropped, *self.masks)

    @classmethod
    def from_flat(cls, tensors: Sequence[Any]) -> Factors:
        count = (len(tensors) - 3) // 4
        return cls(*tensors[:3], *(tensors[i : i + count] for i in range(3, len(tensors), count)))


class _Adapter(NamedTuple):
    # The index of its projection.
    place: int
    # Its share of the joined rank.
    ranks: slice
    scale: float
    dropout: float


class _Reader(NamedTuple):
    """One product that reduces an input."""

    ranks: slice
    dropout: float = 0.0
    # With dropout, the index of the projection whose input it is.
    place: int = 0


class SharedInput:
    """The products of such layers. It holds no tensor, so a context can keep it.

    A `needs` has a flag for each tensor. Torch's products here all have an `out`, which keeps
    autocast away from them.
    """

    def __init__(self, projections: Sequence[Projection], *, fuses: bool, takes_over: bool) -> None:
        self._sums_are_ours, self._products_are_ours = fuses or takes_over, takes_over
        self._adapters: list[_Adapter] = []
        self.rank, self._has_f32_adapter = 0, False
        for place, each in enumerate(projections):
            if each.lora_a is not None:
                ranks = slice(self.rank, self.rank + len(each.lora_a))
                self._adapters.append(_Adapter(place, ranks, each.scale, each.dropout))
                self.rank = ranks.stop
                self._has_f32_adapter |= torch.float32 in (each.lora_a.dtype, each.lora_b.dtype)
        self.drops = any(each.dropout for each in self._adapters)
        # Dropout gives every adapter an input of its own.
        self._readers = [_Reader(each.ranks, each.dropout, each.place) for each in self._adapters]
        if self._adapters and not self.drops:
            self._readers = [_Reader(slice(0, self.rank))]

    def factors(self, x: Tensor, projections: Sequence[Projection]) -> Factors:
        x, weights = as_rows(x), [each.weight for each in projections]
        lora_b, dropped, masks = [[None] * len(weights) for _ in range(3)]
        if not self._adapters:
            return Factors(x, None, None, weights, lora_b, dropped, masks)
        lora_a, reduced = x.new_empty(self.rank, x.shape[1]), x.new_empty(len(x), self.rank)
        torch.cat([projections[each.place].lora_a for each in self._adapters], out=lora_a)
        for place, _, scale, dropout in self._adapters:
            given = projections[place].lora_b
            lora_b[place] = torch.mul(given, scale, out=x.new_empty(given.shape))
            if dropout:
                dropped[place], masks[place] = torch.native_dropout(x, dropout, True)
        for ranks, dropout, place in self._readers:
            self._multiply(dropped[place] if dropout else x, lora_a[ranks].t(), reduced[:, ranks])
        return Factors(x, lora_a, reduced, weights, lora_b, dropped, masks)

    def outputs(
        self, factors: Factors, projections: Sequence[Projection], leading: Sequence[int]
    ) -> list[Tensor]:
        terms = [[(factors.x, weight)] for weight in factors.weights]
        for place, ranks, _, _ in self._adapters:
            terms[place].append((factors.reduced[:, ranks], factors.lora_b[place]))
        return [
            self._sum(own, leading, each.bias) for own, each in zip(terms, projections, strict=True)
        ]

    def padded_lora_b(self, factors: Factors, place: int) -> Tensor:
        """A layer's B over the joined rank, with zeros for the other adapters."""
        lora_b = factors.lora_b[place]
        if lora_b is None:
            return factors.x.new_zeros(len(factors.weights[place]), self.rank)
        (ranks,) = (each.ranks for each in self._adapters if each.place == place)
        margins = ranks.start, self.rank - ranks.stop
        return torch.nn.functional.pad(lora_b, margins) if any(margins) else lora_b

    def needs_input(self, needs: Sequence[Projection]) -> bool:
        """Whether the parameters' gradients are made from the input itself."""
        return any(each.weight for each in needs) or any(
            needs[each.place].lora_a and not each.dropout for each in self._adapters
        )

    def kept(self, factors: Factors, needs: Sequence[Projection]) -> Factors:
        """The factors that the backward will read."""
        pairs = zip(factors.dropped, needs, strict=True)
        return factors._replace(
            x=factors.x if self.needs_input(needs) else None,
            reduced=factors.reduced if any(need.lora_b for need in needs) else None,
            dropped=[dropped if need.lora_a else None for dropped, need in pairs],
        )

    def reduced_gradient(self, factors: Factors, grads: Sequence[Tensor]) -> Tensor | None:
        if not self._adapters:
            return None
        grad_reduced = grads[0].new_empty(len(grads[0]), self.rank)
        for place, ranks, _, _ in self._adapters:
            self._multiply(grads[place], factors.lora_b[place], grad_reduced[:, ranks])
        return grad_reduced

    def input_gradient(
        self, factors: Factors, grads: Sequence[Tensor], grad_reduced: Any, leading: Sequence[int]
    ) -> Tensor:
        terms = [(grad, weight.t()) for grad, weight in zip(grads, factors.weights, strict=True)]
        for ranks, dropout, _ in self._readers:
            if not dropout:
                terms.append((grad_reduced[:, ranks], factors.lora_a[ranks].t()))
        grad_x = self._sum(terms, leading, None)
        self.add_terms(factors, grad_reduced, grad_x, only_masked=True)
        return grad_x

    def add_terms(
        self, factors: Factors, grad_reduced: Any, grad_x: Tensor, *, only_masked: bool
    ) -> None:
        """Adds the adapters' terms one by one. A term with dropout cannot join a product."""
        for ranks, dropout, place in self._readers:
            if dropout or not only_masked:
                term = torch.empty_like(as_rows(grad_x))
                self._multiply(grad_reduced[:, ranks], factors.lora_a[ranks], term)
                if dropout:
                    as_rows(grad_x).addcmul_(term, factors.masks[place], value=1 / (1 - dropout))
                else:
                    as_rows(grad_x).add_(term)

    def parameter_gradients(
        self,
        factors: Factors,
        grads: Sequence[Tensor],
        grad_reduced: Any,
        needs: Sequence[Projection],
    ) -> list[Projection]:
        results = []
        for grad, weight, need in zip(grads, factors.weights, needs, strict=True):
            grad_weight = None
            if need.weight:
                grad_weight = self._multiply(grad.t(), factors.x, weight.new_empty(weight.shape))
            results.append(Projection(grad_weight, grad.sum(0) if need.bias else None))

        dtype = torch.float32 if self._has_f32_adapter else grads[0].dtype
        grad_a: Any = None
        if any(need.lora_a for need in needs):
            grad_a = torch.empty_like(factors.lora_a, dtype=dtype)
            for ranks, dropout, place in self._readers:
                if needs[place].lora_a or not self.drops:
                    source = factors.dropped[place] if dropout else factors.x
                    self._multiply(grad_reduced[:, ranks].t(), source, grad_a[ranks])
        for place, ranks, scale, _ in self._adapters:
            if needs[place].lora_a:
                results[place] = results[place]._replace(lora_a=grad_a[ranks])
            if needs[place].lora_b:
                grad_b = torch.empty_like(factors.lora_b[place], dtype=dtype)
                self._multiply(grads[place].t(), factors.reduced[:, ranks], grad_b, scale)
                results[place] = results[place]._replace(lora_b=grad_b)
        return results

    def _multiply(self, a: Tensor, b: Tensor, out: Tensor, alpha: float = 1.0) -> Tensor:
        # torch cannot give f32 sums of 16-bit factors on every device.
        if self._products_are_ours or out.dtype != a.dtype:
            _GEMM(a, b, out=out, alpha=alpha)
            return out
        return torch.addmm(out, a, b, beta=0, alpha=alpha, out=out)

    def _sum(
        self, terms: Sequence[tuple[Tensor, Tensor]], leading: Sequence[int], bias: Tensor | None
    ) -> Tensor:
        """The sum of `linear(x, weight)` over the terms, and the bias."""
        (x, weight), *others = terms
        # Not a view of a flattened result, which autograd would not let the caller overwrite.
        result = x.new_empty(*leading, len(weight))
        out = as_rows(result)
        if self._sums_are_ours and others:
            _LINEAR_SUM(*zip(*terms, strict=True), out, bias=bias)
        elif self._sums_are_ours:
            _LINEAR(x, weight, bias, out)
        else:
            if bias is None:
                torch.mm(x, weight.t(), out=out)
            else:
                torch.addmm(bias, x, weight.t(), out=out)
            for x, weight in others:
                torch.addmm(out, x, weight.t(), out=out)
        return result
