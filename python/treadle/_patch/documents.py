"""The documents of a packed batch, which a linear attention keeps apart as an attention does."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treadle._native import UnsupportedError
from treadle._patch.masks import covering_starts, starts_of

# The keyword under which a trunk hands its Documents to its layers.
DOCUMENTS = "treadle_documents"
# The keywords by which a collator marks documents: for the stock delta rule, and its convolution.
OFFSETS, INDICES = "cu_seq_lens_q", "seq_idx"


class Documents:
    """A collator's offsets, or else those that a trunk finds in the positions."""

    def __init__(self, offsets: Any) -> None:
        self._offsets = offsets if type(offsets) is Tensor and offsets.ndim == 1 else None
        self._starts: Tensor | None = None

    # A graph would need room for a state at every token.
    @torch.compiler.disable
    def find(self, positions: Any, x: Tensor, on_host: Callable[[Tensor], Tensor]) -> None:
        """Looks for the documents of the trunk's input x in its positions."""
        batch, length = x.shape[:2]
        if type(positions) is not Tensor or positions.shape not in ((1, length), (batch, length)):
            return
        if positions.is_cuda and torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(
                "a CUDA graph cannot look for a linear attention's documents in position_ids; "
                f"leave them out, or also pass {OFFSETS}"
            )
        starts = starts_of(on_host(positions).expand(batch, length))
        if len(starts) > batch + 1:
            self._starts = starts.to(x.device, non_blocking=True)

    def starts_in(self, x: Tensor) -> Tensor | None:
        """Their offsets in the rows of x laid end to end. None if each row is one document."""
        if self._offsets is not None:
            return covering_starts(self._offsets, x.shape[0], x.shape[1], x.device)
        return None if self._starts is None else self._starts.to(x.device)


def stock_keeps_apart(x: Tensor, kwargs: dict[str, Any]) -> bool:
    """Whether the stock layer would keep documents apart: only with fla and causal_conv1d."""
    is_marked = len(x) == 1 and kwargs.get(OFFSETS) is not None and kwargs.get(INDICES) is not None
    return is_marked and "fla" in sys.modules and "causal_conv1d" in sys.modules


@torch.compiler.disable
def one_by_one(layer: Callable[[Tensor], Tensor], x: Tensor, starts: Tensor) -> Tensor:
    """Calls the layer on each document alone."""
    lengths = [end - start for start, end in itertools.pairwise(starts.tolist()) if end > start]
    outputs = [layer(document[None]) for document in x.flatten(0, 1).split(lengths)]
    return torch.cat(outputs, 1).view(*x.shape[:2], -1)
