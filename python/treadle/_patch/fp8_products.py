"""The three FP8 products of linear layers that share an input, inside an autograd function.

LoRA's adapters join them. The reduced input lies beside the input, and each B beside its weight,
with scales of their own. The thin products, which reduce an input and give the adapters' gradients,
are not in FP8. So with adapters, each input and gradient is also needed in a float dtype.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from treadle._patch.bypass import is_untraced, linear_parameters
from treadle._patch.fp8_linear import Fp8Linear, suits_fp8
from treadle._patch.kernels import autocast_dtype
from treadle._patch.lora import has_lora, is_in_fp8, read_all
from treadle._patch.shared_input import Factors, Projection, SharedInput
from treadle._torch import fp8
from treadle._torch.fp8 import Cast, Scaled, Wanted


class Layers:
    """Describes linear layers of one input. It holds no tensor, so a context can keep it.

    Its parameters are a weight and a bias for each layer, and with adapters then an A and a B for
    each. A `needs` has a flag for each parameter.
    """

    def __init__(self, count: int, dtype: torch.dtype, adapters: SharedInput | None = None) -> None:
        self.count, self.dtype, self.adapters = count, dtype, adapters
        # The columns that the reduced input takes.
        self.room = 0 if adapters is None else adapters.rank
        self.parameter_count = (2 if adapters is None else 4) * count

    def trains_weights(self, needs: Sequence[bool]) -> bool:
        return any(needs[: 2 * self.count : 2])

    def needs_float_gradients(self, needs: Sequence[bool]) -> bool:
        """Adapters and biases need the results' gradients as floats, not only in FP8."""
        return self.adapters is not None or any(needs[1 : 2 * self.count : 2])

    def wanted(self, for_input: bool, needs: Sequence[bool]) -> Wanted:
        """The forms in which the backward needs the results' gradients."""
        room = 0 if self.adapters is None or self.adapters.drops else self.room
        return Wanted(for_input, self.trains_weights(needs), room)

    def of_adapters(self, flat: Sequence[Any]) -> list[Projection]:
        """The adapters' part of the parameters, or of the needs."""
        pairs = flat[2 * self.count :]
        return [
            Projection(False, False, *pair) for pair in zip(pairs[::2], pairs[1::2], strict=True)
        ]

    def project(
        self,
        x: Scaled,
        rows: Tensor,
        parameters: Sequence[Any],
        needs: Sequence[bool] | None,
        dtype: torch.dtype,
        addend: Tensor | None = None,
        keeps_all: bool = False,
    ) -> tuple[Sequence[Tensor], Sequence[Any]]:
        """Returns the results, and what `Gradients` needs saved.

        `rows` is x in a float dtype. Without adapters only its length counts. `keeps_all` says that
        the backward will read every result, as a norm of the heads does.
        """
        end, count = 2 * self.count, rows.shape[0]
        weights, biases = parameters[:end:2], parameters[1:end:2]
        saved: Sequence[Any] = weights
        beside: Sequence[Tensor] = ()
        if self.adapters is not None:
            pairs = zip(weights, self.of_adapters(parameters), strict=True)
            projections = [each._replace(weight=weight) for weight, each in pairs]
            factors = self.adapters.factors(rows.to(self.dtype), projections)
            fp8.cast_into_room(factors.reduced, x)
            beside = [self.adapters.padded_lora_b(factors, place) for place in range(self.count)]
            if needs is not None:
                saved = self.adapters.kept(factors, self.of_adapters(needs)).flat()
        if keeps_all or self.count != 3:
            return fp8.project(x, count, weights, biases, dtype, addend, beside), saved
        # Attention keeps the values. As a view they would keep the unrotated queries and keys too.
        first = fp8.project(x, count, weights[:2], biases[:2], dtype, None, beside[:2])
        last = fp8.project(x, count, weights[2:], biases[2:], dtype, None, beside[2:])
        return (*first, *last), saved


class Gradients:
    """One backward of some layers. `grads` are their results', and `cast` has them side by side.

    Without adapters, `grads` serve only the biases.
    """

    def __init__(
        self,
        layers: Layers,
        saved: Sequence[Any],
        needs: Sequence[bool],
        cast: Cast,
        grads: Sequence[Any],
    ) -> None:
        self._layers, self._needs, self._cast, self._grads = layers, needs, cast, grads
        self._adapters: Any = layers.adapters
        self._weights = saved
        if self._adapters is not None:
            self._factors = Factors.from_flat(saved)
            self._weights = self._factors.weights
            self._grads = [each.to(layers.dtype) for each in grads]

    @functools.cached_property
    def _of_reduced(self) -> Tensor:
        return self._adapters.reduced_gradient(self._factors, self._grads)

    def of_input(self, rows: int, dtype: torch.dtype) -> Tensor:
        weights, plain = self._weights, self._cast.plain
        if self._adapters is not None and not self._adapters.drops:
            fp8.cast_into_room(self._of_reduced, plain)
            weights = (*weights, self._factors.lora_a)
        grad_x = fp8.input_gradient(plain, rows, weights, dtype)
        if self._adapters is not None and self._adapters.drops:
            self._adapters.add_terms(self._factors, self._of_reduced, grad_x, only_masked=False)
        return grad_x

    def of_parameters(self, transposed: Scaled, rows: Tensor | None = None) -> list[Tensor | None]:
        """The weights need the input `transposed`, and adapters its `rows` if none were kept."""
        result: list[Any] = [None] * self._layers.parameter_count
        end = 2 * self._layers.count
        if self._cast.transposed.values is not None:
            result[:end:2] = fp8.weight_gradients(self._cast.transposed, transposed, self._weights)
        for place in range(1, end, 2):
            if self._needs[place]:
                result[place] = self._grads[place // 2].sum(0, dtype=torch.float32)
        if any(self._needs[end:]):
            needs = self._layers.of_adapters(self._needs)
            factors = self._factors if rows is None else self._factors._replace(x=rows)
            of_reduced = self._of_reduced if any(each.lora_a for each in needs) else None
            each = self._adapters.parameter_gradients(factors, self._grads, of_reduced, needs)
            result[end:] = [
                grad for gradients in each for grad in (gradients.lora_a, gradients.lora_b)
            ]
        return result


class Readout(NamedTuple):
    """Linear layers that need not be called, with their tensors."""

    layers: Layers
    parameters: list[Any]

    @property
    def weights(self) -> list[Tensor]:
        return self.parameters[: 2 * self.layers.count : 2]


def _read_plain(linears: Sequence[Module], x: Tensor, dtype: torch.dtype) -> Readout | None:
    if not is_untraced(linears[0], x):
        return None
    parameters: list[Any] = []
    for linear in linears:
        own = linear_parameters(linear, Fp8Linear)
        if own is None:
            return None
        parameters += own
    return Readout(Layers(len(linears), dtype), parameters)


def _read_adapted(linears: Sequence[Module], x: Tensor, dtype: torch.dtype) -> Readout | None:
    projections = read_all(linears, x, is_fusing=True)
    if projections is None:
        return None
    parameters = [tensor for each in projections for tensor in each[:2]]
    adapters = SharedInput(projections, fuses=True, takes_over=False)
    if not adapters.rank:
        return Readout(Layers(len(linears), dtype), parameters)
    parameters += [tensor for each in projections for tensor in each[2:4]]
    return Readout(Layers(len(linears), dtype, adapters), parameters)


def read_layers(linears: Sequence[Module], x: Tensor, width: int = 0) -> Readout | None:
    """None unless all run in FP8 and need not be called.

    With a width, their input has that many columns, and the dtype and rows of x.
    """
    if not is_in_fp8(linears[0]) or torch.compiler.is_compiling():
        return None
    read = _read_adapted if any(map(has_lora, linears)) else _read_plain
    found = read(linears, x, autocast_dtype(x) or x.dtype)
    if found is None or not suits_fp8(x, found.weights, width):
        return None
    fp8.require_fp8(x.device)
    return found
