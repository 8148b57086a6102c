"""Draws each row's next token."""

import numbers
from typing import Any

from treadle._arrays import Array, empty_indices
from treadle._record import Record, Result
from treadle._routing import define

_SAMPLE = define(
    Record(
        "sample",
        {"out": Result(empty_indices, ("logits",))},
        constants=("logits", "temperatures", "top_ps", "min_ps"),
    )
)


def _option(name: str, value: Any, default: float) -> dict[str, Any]:
    """The member that has one number, and the one that has a value for each row."""
    if value is None or isinstance(value, numbers.Number):
        return {name: default if value is None else value, f"{name}s": None}
    return {name: default, f"{name}s": value}


def sample(
    logits: Array,
    seeds: Array,
    offsets: Array,
    *,
    temperature: float | Array = 1.0,
    top_k: int | Array | None = None,
    top_p: float | Array | None = None,
    min_p: float | Array | None = None,
    out: Array | None = None,
    provider: str | None = None,
) -> Array:
    """Draws an index from `softmax(logits / temperature)`, after `top_k`, `top_p` and `min_p`.

    `logits` is [B, V], and `seeds` and `offsets` are int64 [B]. A row's draw depends on those
    and its options alone, so raise the offset for each token. An option is a number, or has a value
    for each row. A temperature of 0 gives `argmax`.
    """
    return _SAMPLE()(
        logits=logits,
        seeds=seeds,
        offsets=offsets,
        **_option("temperature", temperature, 1.0),
        **_option("top_k", top_k, 0),
        **_option("top_p", top_p, 1.0),
        **_option("min_p", min_p, 0.0),
        out=out,
        provider=provider,
    )[0]
