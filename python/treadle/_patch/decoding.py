"""The attention of one decoding step over our own cache. What changes between steps is on the
device, so one CUDA graph serves them all."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle import _policy
from treadle._ops.attention import attention, paged_attention, write_cache
from treadle._ops.decode_attention import decode_attention

# The attribute of a cache of transformers' that holds the Step which it stands for.
STEP = "_treadle_step"
_PAGE = 16


class NotServedError(Exception):
    """Says why a graph cannot stand in for the model's forward."""


class Heads:
    """A layer's keys or values, as [B, capacity, heads, D]."""

    def __init__(self, like: Tensor, capacity: int, allows_padding: bool) -> None:
        """`like` is [B, heads, any, D]. With padding the last page may overhang, so it has room."""
        batch, heads, _, width = like.shape
        tokens = like.new_empty(batch * capacity + (_PAGE if allows_padding else 0), heads, width)
        self.rows = tokens[: batch * capacity].view(batch, capacity, heads, width)
        self.by_head = self.rows.transpose(1, 2)
        # A page begins at every token, so a row's pages can begin where its padding ends.
        strides = (tokens.stride(0), *tokens.stride())
        self.pages = tokens.as_strided((len(tokens) - _PAGE + 1, _PAGE, heads, width), strides)


class _Places(NamedTuple):
    """Where each row's tokens lie, as the operators take it."""

    lengths: Tensor
    unpadded_lengths: Tensor
    slots: Tensor
    block_table: Tensor
    key_spans: Tensor
    # For packed attention: what lies between two rows' keys is a sequence with no query.
    key_starts: Tensor
    query_starts: Tensor

    @classmethod
    def after(cls, length: int, padding: Tensor, capacity: int) -> _Places:
        batch = len(padding)
        row_starts, lengths = torch.arange(batch) * capacity, torch.full((batch,), length)
        spans = torch.stack((padding, lengths + 1), 1)
        pages = (padding[:, None] + torch.arange(0, capacity, _PAGE)).clamp(max=capacity - 1)
        return cls(
            lengths,
            lengths + 1 - padding,
            row_starts + length,
            row_starts[:, None] + pages,
            spans,
            (row_starts[:, None] + spans).flatten(),
            torch.arange(1, 2 * batch + 1) // 2,
        )

    def flat(self) -> Tensor:
        return torch.cat([each.flatten() for each in self]).int()


class Step:
    """For rows that all have one length, of which the first `padding[row]` tokens are padding."""

    def __init__(self, padding: Tensor, capacity: int, device: torch.device) -> None:
        self._capacity, self._is_padded = capacity, bool(padding.any())
        first, second = (_Places.after(length, padding, capacity) for length in range(2))
        self._increments = (second.flat() - first.flat()).to(device)
        self._flat = torch.empty_like(self._increments)
        parts = self._flat.split([each.numel() for each in first])
        self._places = _Places(*(p.view(each.shape) for p, each in zip(parts, first, strict=True)))
        self._new: tuple[Any, ...] | None = None

    def start(self, length: int, padding: Tensor) -> None:
        self._flat.copy_(_Places.after(length, padding, self._capacity).flat(), non_blocking=True)

    def advance(self) -> None:
        self._expect_no_new_token()
        self._flat += self._increments

    def add(self, key: Tensor, value: Tensor, keys: Heads, values: Heads) -> None:
        """Holds a new key and value, which the next `attend` stores in `keys` and `values`."""
        self._expect_no_new_token()
        self._new = key, value, keys, values

    def _expect_no_new_token(self) -> None:
        if self._new is not None:
            raise NotServedError("one of its attentions is not Treadle's")

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Takes [B, heads, 1, D] and the options of `attention`, and returns [B, 1, heads, Dv]."""
        new, self._new = self._new, None
        if new is None or key is not new[0] or value is not new[1]:
            raise NotServedError("its attention does not read keys and values as they are cached")
        keys, values = new[2:]
        query, key, value = query[:, :, 0], key[:, :, 0], value[:, :, 0]
        if (options["window"] or 0) >= self._capacity:
            options["window"] = None
        places, is_invariant = self._places, _policy.is_batch_invariant()
        has_options = any(options[name] is not None for name in ("window", "softcap", "sinks"))
        if not (has_options or self._is_padded or is_invariant) and key.shape == value.shape:
            caches = keys.by_head, values.by_head, places.lengths
            return decode_attention(query, key, value, *caches, scale=options["scale"])[:, None]
        write_cache(key, value, keys.rows, values.rows, places.slots)
        if is_invariant:
            return self._attend_as_in_training(query, keys.rows, values.rows, options)[:, None]
        pages = keys.pages, values.pages, places.block_table, places.unpadded_lengths
        return paged_attention(query, *pages, **options)[:, None]

    def _attend_as_in_training(
        self, query: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]
    ) -> Tensor:
        places = self._places
        if options["window"] is None and options["sinks"] is None:
            # The heads that share a key stand in for tokens, and so share a tile.
            out = query.new_empty(*query.shape[:2], values.shape[3])
            grouped = [x.unflatten(1, (keys.shape[2], -1)).transpose(1, 2) for x in (query, out)]
            attention(
                grouped[0], keys, values, key_spans=places.key_spans, out=grouped[1], **options
            )
            return out
        return attention(
            query,
            keys.flatten(0, 1),
            values.flatten(0, 1),
            causal=True,
            query_starts=places.query_starts,
            key_starts=places.key_starts,
            **options,
        )


class StepMask(NamedTuple):
    """Stands for the causal mask of a Step. Only stock code would use it as a tensor."""

    step: Step
    window: int | None

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise NotServedError("one of its attentions is not Treadle's")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return self.__torch_function__()
