"""The public form of a quantised weight. It imports no framework, since `linear` names it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from numbers import Integral
from typing import Any

from treadle._arrays import Array, DType, is_torch, loaded_torch
from treadle._ops.quantized_weight import BLOCK, dequantize, linear_quantized

_FORMATS = {"torch.float8_e4m3fn": "fp8", "torch.int8": "int8", "torch.int32": "int4"}


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A matrix `(codes - zero_point) * scale` of N outputs by K inputs, in torch tensors.

    `treadle.quantize` and `from_checkpoint` make one, and `treadle.linear` takes it. A stack for
    `treadle.experts` has a first axis of experts in its codes, scales and zero points.

    Attributes:
        codes: float8_e4m3fn or int8 [N, K]; or int32 [N, K / 8], whose nibbles, lowest first, each
            hold a signed code plus 8.
        scale: [N, G], or [ceil(N / 128), G] where 128 rows share theirs. G is ceil(K / group).
        zero_point: int8, with the shape of `scale`.
        group: The columns that share a scale. 0 means a whole row.
        order: For each column of `codes`, the input that it multiplies, as GPTQ's act-order needs.
    """

    codes: Array
    scale: Array
    zero_point: Array | None = None
    group: int = 0
    order: Array | None = None

    @classmethod
    def from_checkpoint(
        cls, layout: str, tensors: Mapping[str, Array], **config: Any
    ) -> QuantizedWeight:
        """Reads one layer's tensors, under names such as "qweight" and "scales".

        `layout` is "compressed-tensors", "fp8", "gptq", "gptq_v2" or "awq". `config` is the
        checkpoint's `quantization_config`, or for compressed-tensors the `weights` of a scheme.
        """
        return cls(*import_module("treadle._quantized.layouts").read(layout, tensors, config))

    @property
    def format(self) -> str:
        """One of "fp8", "int8" and "int4"."""
        found = str(getattr(self.codes, "dtype", type(self.codes).__name__))
        if found not in _FORMATS:
            raise TypeError(
                f"QuantizedWeight: codes is {found}; expected one of {', '.join(_FORMATS)}"
            )
        return _FORMATS[found]

    @property
    def shape(self) -> tuple[int, ...]:
        *others, width = self.codes.shape
        return *others, 8 * width if self.format == "int4" else width

    @property
    def device(self) -> Any:
        return self.codes.device

    @property
    def has_blocks(self) -> bool:
        """Whether 128 rows share their scales."""
        return self.scale.shape[-2] != self.codes.shape[-2]

    def to(self, device: Any) -> QuantizedWeight:
        """On that device, with the dtypes that it has."""
        codes, scale, zero_point, order = (
            None if each is None else each.to(device=device)
            for each in (self.codes, self.scale, self.zero_point, self.order)
        )
        return QuantizedWeight(codes, scale, zero_point, self.group, order)

    def dequantize(self, dtype: DType | None = None) -> Array:
        """The matrix or stack, by default in float32."""
        dtype = loaded_torch().float32 if dtype is None else dtype
        if getattr(self.codes, "ndim", None) == 3:
            stack = self.scale.new_empty(self.shape, dtype=dtype)
            for expert in range(len(stack)):
                stack[expert] = self[expert].dequantize(dtype)
            return stack
        matrix = dequantize(
            self.codes, self.scale, self.zero_point, group=self.group, out_dtype=dtype
        )
        if self.order is None:
            return matrix
        _check_order("dequantize", self.order)
        return matrix.index_select(1, self.order.argsort())

    def __getitem__(self, index: int | slice | tuple[int | slice, slice]) -> QuantizedWeight:
        """Of a matrix some outputs. Of a stack one expert or some, and then some of the outputs."""
        if self.codes.ndim != 3:
            return self._outputs(index)
        if isinstance(index, tuple) and len(index) == 2:
            return self._experts(index[0])._outputs(index[1])
        return self._experts(index)

    def _experts(self, experts: Any) -> QuantizedWeight:
        if not isinstance(experts, (Integral, slice)) or isinstance(experts, bool):
            raise TypeError(
                f"QuantizedWeight: the index is {experts!r}; expected an expert or a slice of them"
            )
        zero_point = None if self.zero_point is None else self.zero_point[experts]
        return replace(
            self, codes=self.codes[experts], scale=self.scale[experts], zero_point=zero_point
        )

    def _outputs(self, rows: Any) -> QuantizedWeight:
        if not isinstance(rows, slice):
            raise TypeError(f"QuantizedWeight: the index is {rows!r}; expected a slice of rows")

        def of_rows(table: Array) -> Array:
            if self.has_blocks:
                table = table.repeat_interleave(BLOCK, -2)[..., : self.shape[-2], :]
            return table[..., rows, :]

        zero_point = None if self.zero_point is None else of_rows(self.zero_point)
        return replace(
            self, codes=self.codes[..., rows, :], scale=of_rows(self.scale), zero_point=zero_point
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "codes": as_integers(self.codes)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, codes=from_integers(state["codes"]))

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.format}, {self.shape}, group={self.group}, {self.device})"


def as_integers(codes: Array) -> Array:
    """FP8 as uint8. torch cannot unpickle FP8, and a model's `to(dtype)` would cast it."""
    return codes.view(loaded_torch().uint8) if codes.is_floating_point() else codes


def from_integers(codes: Array) -> Array:
    torch = loaded_torch()
    return codes.view(torch.float8_e4m3fn) if codes.dtype is torch.uint8 else codes


def _check_order(op: str, order: Array) -> None:
    if not is_torch(order):
        raise TypeError(f"{op}: the weight's order is a {type(order).__name__}; expected a tensor")


def in_order(x: Array, order: Array) -> Array:
    """The columns of x, as the codes of a weight with an `order` need them."""
    _check_order("linear", order)
    if x.shape[-1:] != order.shape:
        raise ValueError(
            f"linear: x has shape {list(x.shape)}; expected a last axis of {order.shape[0]}"
        )
    return x.index_select(-1, order)


def multiply(
    x: Array, weight: QuantizedWeight, bias: Array | None, out: Array | None, provider: str | None
) -> Array:
    return linear_quantized(
        x if weight.order is None else in_order(x, weight.order),
        weight.codes,
        weight.scale,
        weight.zero_point,
        bias,
        group=weight.group,
        out=out,
        provider=provider,
    )
