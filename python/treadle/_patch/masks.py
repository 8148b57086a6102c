"""A causal mask that is described by a window, spans of keys and offsets, and seldom built."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only


class CausalMask:
    """Stands for transformers' mask of `shape`, which is [B, 1, queries, keys].

    The last query is at key `used_keys - 1`: a static cache has room after it. `key_spans`,
    `starts` and `longest` are as `attention` takes them, with the rows laid end to end for
    `starts`. Code that uses this as a tensor gets the tensor that the stock code would have had.
    """

    def __init__(
        self,
        shape: tuple[int, int, int, int],
        dtype: torch.dtype,
        device: torch.device,
        used_keys: int,
        window: int | None,
    ) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self.used_keys, self.window = used_keys, window
        self.key_spans: Tensor | None = None
        self.starts: Tensor | None = None
        # An NPU's attention also reads the starts on the host.
        self.host_starts: Tensor | None = None
        self.longest: int | None = None
        # Once other code has had the tensor, that may no longer be what is described here.
        self.is_exposed = False
        self._dense: Tensor | None = None

    def dense(self) -> Tensor:
        """Of bools for `sdpa`, and for `eager` of numbers to add to the scores."""
        if self._dense is not None:
            return self._dense
        batch, _, length, key_length = self.shape
        keys = torch.arange(key_length, device=self.device)
        queries = keys[self.used_keys - length : self.used_keys, None]
        seen = keys <= queries
        if self.window is not None:
            seen = seen & (keys > queries - self.window)
        if self.key_spans is not None:
            first, end = self.key_spans[:, :, None, None].unbind(1)
            seen = seen & (keys >= first) & (keys < end)
        if self.starts is not None:
            tokens = torch.arange(batch * length, device=self.device).view(batch, length)
            sequences = torch.searchsorted(self.starts, tokens, right=True)
            seen = seen & (sequences[:, :, None] == sequences[:, None, :])
        if self.dtype != torch.bool:
            zero = torch.zeros((), dtype=self.dtype, device=self.device)
            seen = torch.where(seen, zero, torch.finfo(self.dtype).min)
        dense = seen.expand(batch, length, key_length)[:, None]
        # A compiled region that is checkpointed may not change what lies outside it.
        if not torch.compiler.is_compiling():
            self._dense = dense
        return dense

    def _exposed(self) -> Tensor:
        self.is_exposed, self._dense = True, self.dense()
        return self._dense

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """accelerate moves a layer's arguments to its device, which needs no dense mask."""
        is_move = len(args) == 1 and isinstance(args[0], (str, int, torch.device))
        if self.is_exposed or not is_move or kwargs.keys() - {"non_blocking"}:
            return self._exposed().to(*args, **kwargs)
        moved = copy.copy(self)
        moved.device, moved._dense = torch.device(args[0]), None
        moved.key_spans, moved.starts = (
            None if each is None else each.to(*args, **kwargs)
            for each in (self.key_spans, self.starts)
        )
        return moved

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self._exposed(), name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls._exposed, (args, kwargs or {}))
        return function(*args, **kwargs)


def _as_tensor_does(name: str) -> Callable[..., Any]:
    return lambda mask, *args: getattr(mask._exposed(), name)(*args)


# Python looks operators up on the class, and never through __getattr__.
for _name in (
    *("getitem", "setitem", "len", "invert", "neg", "eq", "ne", "lt", "le", "gt", "ge"),
    *("add", "sub", "mul", "truediv", "and", "or", "radd", "rsub", "rmul", "rand", "ror"),
    *("iadd", "isub", "imul", "itruediv", "iand", "ior", "xor", "rxor", "ixor"),
):
    setattr(CausalMask, f"__{_name}__", _as_tensor_does(f"__{_name}__"))


def spans_of(is_token: Tensor) -> Tensor | None:
    """Each row's first token and the one past its last, or None if a row has holes."""
    first = is_token.to(torch.uint8).argmax(1)
    runs = (is_token[:, 1:] > is_token[:, :-1]).sum(1) + is_token[:, 0]
    return None if runs.max() > 1 else torch.stack((first, first + is_token.sum(1)), 1).int()


def covering_starts(offsets: Tensor, batch: int, length: int, device: torch.device) -> Tensor:
    """A collator's offsets, with each row's ends added, and no wait for the device.

    A single row may have been cut or extended since the collator counted its tokens.
    """
    can_read = batch > 1 and offsets.is_cpu and not torch.compiler.is_compiling()
    if can_read and offsets[-1:].tolist() != [batch * length]:
        raise ValueError(
            f"cu_seq_lens_q does not end at {batch * length}, for {batch} rows of {length} tokens; "
            "expected offsets over the rows laid end to end"
        )
    rows = torch.arange(0, (batch + 1) * length, length, dtype=torch.int32, device=device)
    offsets = offsets.to(device, torch.int32, non_blocking=device.type != "cpu")
    return torch.cat((offsets.clamp(max=batch * length), rows)).sort().values


def _begins_sequence(positions: Tensor) -> Tensor:
    """As in transformers, a sequence goes on while its positions rise by one."""
    return pad(positions.diff() != 1, (1, 0), value=True).flatten()


def starts_of(positions: Tensor) -> Tensor:
    """The offsets of the sequences in [B, S] positions, which should be on the host."""
    return pad(_begins_sequence(positions).nonzero()[:, 0], (0, 1), value=positions.numel()).int()


def padded_starts_of(positions: Tensor) -> Tensor:
    """As `starts_of`, with no wait for the count: empty sequences make up one for each token."""
    numbers = torch.arange(positions.numel() + 1, device=positions.device)
    sequences = _begins_sequence(positions).cumsum(0)
    return torch.searchsorted(sequences, numbers, right=True, out_int32=True)
