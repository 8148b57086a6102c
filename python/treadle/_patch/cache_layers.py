"""Layers for a cache of transformers', which lead to a Decoder's keys and values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer

from treadle._patch.decoding import Heads, NotServedError, Step


class PromptLayer(DynamicLayer):
    """It takes one prompt, and hands that to `store`."""

    def __init__(self, store: Callable[[Tensor, Tensor], Any]) -> None:
        super().__init__()
        self._store, self.length = store, 0

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.length = key.shape[2]
        return self._store(key, value)

    def get_seq_length(self) -> int:
        return self.length


class StepLayer(DynamicLayer):
    """It leaves a token to the step's attention."""

    def __init__(self, step: Step, heads: tuple[Heads, Heads] | None) -> None:
        super().__init__()
        self._step, self._heads = step, heads

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._heads is None:
            raise NotServedError("one of its layers has not cached the prompt")
        self._step.add(key, value, *self._heads)
        return key, value

    def get_seq_length(self) -> int:
        raise NotServedError("its forward asks the cache for its length, as a dense mask does")
