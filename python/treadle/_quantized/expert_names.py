"""The names of experts in a quantised checkpoint, which has a linear layer for each projection."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping

# The names of gate, up and down.
USUAL = ("gate_proj", "up_proj", "down_proj")
_OF_MIXTRAL = ("w1", "w3", "w2")
_LAYER = re.compile(rf"(.+)\.(\d+)\.({'|'.join((*USUAL, *_OF_MIXTRAL))})")


class Projection(NamedTuple):
    """One linear layer of one expert."""

    block: str
    expert: int
    name: str

    @classmethod
    def parse(cls, layer_name: str) -> Projection | None:
        match = _LAYER.fullmatch(layer_name)
        return cls(match[1], int(match[2]), match[3]) if match else None

    @property
    def names_of_block(self) -> tuple[str, ...]:
        return _OF_MIXTRAL if self.name in _OF_MIXTRAL else USUAL

    def __str__(self) -> str:
        return f"{self.block}.{self.expert}.{self.name}"


def projection_names(model: Any) -> tuple[str, ...]:
    """The names of gate, up and down that transformers reads for this model."""
    transforms = get_model_conversion_mapping(model)
    sources = [source for each in transforms for source in each.source_patterns]
    return _OF_MIXTRAL if any("experts.*.w1." in source for source in sources) else USUAL
