"""What `weight` gives in a quantised layer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

READ_ONLY = (
    "the weight of a quantised layer cannot be written, as merging an adapter would; call "
    "model.dequantize() first"
)


class _ReadOnly(Tensor):
    """Refuses to be written, and so do its views. A write would only reach a dequantised copy."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def read(self) -> Tensor:
        raise NotImplementedError

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        raise RuntimeError(READ_ONLY)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise RuntimeError(READ_ONLY)

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.read().numpy(force=force)
        array.flags.writeable = False
        return array

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.detach.default and isinstance(args[0], WeightStandIn):
            return WeightStandIn(args[0].layer)
        kwargs = kwargs or {}
        for index, parameter in enumerate(op._schema.arguments):
            value = args[index] if index < len(args) else kwargs.get(parameter.name)
            if parameter.is_write and any(
                isinstance(each, _ReadOnly) for each in tree_leaves(value)
            ):
                raise RuntimeError(READ_ONLY)
        args, kwargs = tree_map_only(_ReadOnly, lambda each: each.read(), (args, kwargs))
        result = op(*args, **kwargs)
        return tree_map_only(Tensor, _WeightView, result) if op.is_view else result


class _WeightView(_ReadOnly):
    view_of_copy: Tensor

    def __new__(cls, view: Tensor) -> _WeightView:
        self = Tensor._make_wrapper_subclass(
            cls,
            view.shape,
            view.stride(),
            view.storage_offset(),
            dtype=view.dtype,
            device=view.device,
        )
        self.view_of_copy = view
        return self

    def read(self) -> Tensor:
        return self.view_of_copy

    def __repr__(self) -> str:
        return repr(self.view_of_copy)


class WeightStandIn(_ReadOnly):
    """Has a weight's shape, dtype and device. Reading it dequantises.

    Other code reads `layer.weight` for all three. The codes would mislead it, and it would merge
    an adapter into a dequantised copy without a word.
    """

    layer: Any

    def __new__(cls, layer: Any) -> WeightStandIn:
        shape, device = (layer.out_features, layer.in_features), layer.weight_codes.device
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=layer.compute_dtype, device=device)
        self.layer = layer
        # transformers then does not initialise it.
        self._is_hf_initialized = True
        return self

    def read(self) -> Tensor:
        return self.layer.dequantized()

    def __repr__(self) -> str:
        return repr(self.layer.quantized_weight)
