"""Logits that are not computed unless something other than a cross entropy needs them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from treadle._ops.loss import linear_cross_entropy
from treadle._patch.kernels import autocast_dtype
from treadle._patch.npu import is_npu, where_served

_CROSS_ENTROPY = functional.cross_entropy


class Tape:
    """Every step taken from one product, so that all can be repeated in order on real logits."""

    def __init__(self, product: Callable[[], Tensor], weight: Tensor, bias: Tensor | None) -> None:
        self._product, self.weight, self.bias = product, weight, bias
        self._steps: list[tuple[int, Callable[[Tensor], Tensor]]] = []
        self._values: list[Tensor] = []
        self.has_fused_loss = False
        # What needed the real logits, once something has.
        self.needed_by: str | None = None

    def record(self, index: int, step: Callable[[Tensor], Tensor]) -> int:
        self._steps.append((index, step))
        return len(self._steps)

    def value(self, index: int, user: str) -> Tensor:
        if self.needed_by is None:
            self.needed_by = user
            self._values.append(self._product())
            for source, step in self._steps:
                self._values.append(step(self._values[source]))
        return self._values[index]


def _is_factor(value: Any) -> bool:
    return isinstance(value, (int, float)) and 0 < value < float("inf")


class DeferredLogits:
    """Stands for `outer * z` or `outer * tanh(inner * z)`, with `z = linear(hidden, weight, bias)`.

    It follows scaling, capping, widening and the choice of rows. For anything else, it and all its
    relatives become the tensors that the stock code would have had.
    """

    def __init__(
        self,
        tape: Tape,
        hidden: Tensor,
        dtype: torch.dtype,
        index: int = 0,
        inner: float | None = None,
        outer: float = 1.0,
    ) -> None:
        self.tape, self._hidden, self._dtype = tape, hidden, dtype
        self._index, self._inner, self._outer = index, inner, outer

    def real(self, user: str) -> Tensor:
        return self.tape.value(self._index, user)

    def _then(self, name: str, step: Callable[[Tensor], Any], **changes: Any) -> Any:
        """Takes the step. Without changes, it is one that cannot be deferred."""
        if not changes or self.tape.needed_by is not None:
            return step(self.real(name))
        state = {
            "hidden": self._hidden,
            "dtype": self._dtype,
            "inner": self._inner,
            "outer": self._outer,
            **changes,
        }
        return DeferredLogits(self.tape, index=self.tape.record(self._index, step), **state)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self._hidden.shape[:-1], self.tape.weight.shape[0]])

    @property
    def ndim(self) -> int:
        return self._hidden.ndim

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def device(self) -> torch.device:
        return self._hidden.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __mul__(self, factor: Any) -> Any:
        changes = {"outer": self._outer * factor} if _is_factor(factor) else {}
        return self._then("a product", lambda x: x * factor, **changes)

    def __rmul__(self, factor: Any) -> Any:
        return self.__mul__(factor)

    def __truediv__(self, divisor: Any) -> Any:
        changes = {"outer": self._outer / divisor} if _is_factor(divisor) else {}
        return self._then("a division", lambda x: x / divisor, **changes)

    def tanh(self) -> Any:
        changes = {"inner": self._outer, "outer": 1.0} if self._inner is None else {}
        return self._then("tanh", lambda x: x.tanh(), **changes)

    def contiguous(self) -> Any:
        return self._then("contiguous", lambda x: x.contiguous(), dtype=self._dtype)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        changes: dict[str, Any] = {"dtype": self._dtype}
        for target in (*args, *kwargs.values()):
            if isinstance(target, torch.dtype) and target in (self._dtype, torch.float32):
                changes["dtype"] = target
            elif not (isinstance(target, torch.device) and target == self.device):
                changes = {}
                break
        return self._then("a cast or a move", lambda x: x.to(*args, **kwargs), **changes)

    def _reshaped(self, step: Callable[[Tensor], Tensor], sizes: tuple[Any, ...]) -> Any:
        if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)):
            sizes = tuple(sizes[0])
        if len(sizes) < 2 or sizes[-1] != self.tape.weight.shape[0]:
            return self._then("a new shape", step)
        hidden = self._hidden.reshape(*sizes[:-1], self._hidden.shape[-1])
        return self._then("a new shape", step, hidden=hidden)

    def view(self, *sizes: Any) -> Any:
        return self._reshaped(lambda x: x.view(*sizes), sizes)

    def reshape(self, *sizes: Any) -> Any:
        return self._reshaped(lambda x: x.reshape(*sizes), sizes)

    def _picks_rows(self, key: Any) -> bool:
        parts = key if isinstance(key, tuple) else (key,)
        if parts and isinstance(parts[-1], slice) and parts[-1] == slice(None):
            return True
        axes = 0
        for part in parts:
            if isinstance(part, Tensor):
                axes += part.ndim if part.dtype in (torch.bool, torch.uint8) else 1
            elif isinstance(part, (int, slice)):
                axes += 1
            else:
                return False
        return axes < self.ndim

    def __getitem__(self, key: Any) -> Any:
        changes = {"hidden": self._hidden[key]} if self._picks_rows(key) else {}
        return self._then("an index", lambda x: x[key], **changes)

    def _cross_entropy(
        self,
        target: Any,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor | None:
        hidden, bias = self._hidden, self.tape.bias
        if (
            self.tape.needed_by is not None
            or any(each is not None for each in (weight, size_average, reduce))
            or type(target) is not Tensor
            or target.dtype != torch.int64
            or hidden.ndim != 2
            or target.shape != hidden.shape[:1]
        ):
            return None
        # c * tanh(s * z) is the cap c of c * s * z.
        scale = self._outer if self._inner is None else self._outer * self._inner
        if abs(scale - 1.0) > 1e-12:
            hidden, bias = hidden * scale, None if bias is None else bias * scale
        fused: Any = linear_cross_entropy
        if is_npu(hidden):
            fused = functools.partial(where_served, fused)
        loss = fused(
            hidden,
            self.tape.weight,
            target,
            bias=bias,
            ignore_index=ignore_index,
            reduction=reduction,
            softcap=None if self._inner is None else self._outer,
            label_smoothing=label_smoothing,
        )
        if loss is None:
            return None
        self.tape.has_fused_loss = True
        return loss if autocast_dtype(hidden) is not None else loss.to(self._dtype)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], DeferredLogits):
            if function is torch.tanh and not kwargs:
                return args[0].tanh()
            if function is _CROSS_ENTROPY:
                loss = args[0]._cross_entropy(*args[1:], **kwargs)
                if loss is not None:
                    return loss
        name = getattr(function, "__name__", "a function")
        args, kwargs = tree_map_only(DeferredLogits, lambda x: x.real(name), (args, kwargs))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.real(name), name)

    # Last, as it hides the type of that name from the annotations above.
    def float(self) -> Any:
        return self._then("float", lambda x: x.float(), dtype=torch.float32)


def _on_real_logits(name: str) -> Callable[..., Any]:
    def method(self: DeferredLogits, *args: Any) -> Any:
        return getattr(self.real(name), name)(*args)

    return method


# Python looks operators up in the class, and never through __getattr__.
for _name in (
    *("add", "radd", "iadd", "sub", "rsub", "isub", "imul", "rtruediv", "itruediv", "pow", "rpow"),
    *("matmul", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne", "bool", "len", "iter", "setitem"),
):
    setattr(DeferredLogits, f"__{_name}__", _on_real_logits(f"__{_name}__"))
