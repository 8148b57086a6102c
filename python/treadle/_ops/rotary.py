"""Rotary position embedding: x' = x * cos - y * sin, y' = y * cos + x * sin."""

from collections.abc import Sequence
from functools import partial

from treadle._arrays import Array, DType, check_out_dtype, loaded_torch
from treadle._record import (
    OUT_DTYPE,
    Arguments,
    Extra,
    Record,
    Result,
    dtype_of,
    like,
    optional_gradient,
)
from treadle._routing import define

_ROTARY_EMBEDDING = define(
    Record(
        "rotary_embedding",
        {
            "query_out": like("query", Extra("ScalarType?", "query_dtype")),
            "key_out": like("key", Extra("ScalarType?", "key_dtype"), is_optional=True),
        },
        Record(
            "rotary_embedding_backward",
            {
                "grad_query": like("grad_query_out", dtype_of("query", is_optional=True)),
                "grad_key": like(
                    "grad_key_out", dtype_of("key", is_optional=True), is_optional=True
                ),
            },
        ),
        constants=("cos_sin_cache",),
    )
)


def _axis_order(_: bool, tensor: Array) -> list[int]:
    """From the outermost in memory to the innermost."""
    # Sorting takes longer than a small kernel, so the usual two come first.
    batch, head, token, channel = strides = tensor.stride()
    if batch >= head >= token >= channel:
        return [0, 1, 2, 3]
    if batch >= token > head >= channel:
        return [0, 2, 1, 3]
    return sorted(range(4), key=strides.__getitem__, reverse=True)


def _empty_in_order(like: Array, order: Sequence[int], dtype: DType) -> Array:
    return loaded_torch().empty_permuted(like.shape, order, dtype=dtype, device=like.device)


def _gradient_in_order(member: str) -> Result:
    """The input is not kept, but its gradient should lie in memory as it did."""
    order = Extra("int[]", f"{member}_order", (f"{member}_out",), _axis_order)
    return Result(_empty_in_order, (f"grad_{member}_out", order, dtype_of(member)))


def _of_cos_and_sin(name: str, gradients: dict[str, Result]) -> Record:
    results = {"query_out": like("query", OUT_DTYPE), "key_out": like("key", OUT_DTYPE)}
    backward = Record(f"{name}_backward", gradients)
    return Record(name, results, backward, constants=("cos", "sin"), takes_outputs=False)


_APPLY_ROTARY = define(
    _of_cos_and_sin(
        "apply_rotary",
        {"grad_query": _gradient_in_order("query"), "grad_key": _gradient_in_order("key")},
    )
)
_QK_NORM_ROTARY = define(
    _of_cos_and_sin(
        "qk_norm_rotary",
        {
            "grad_query": like("query"),
            "grad_key": like("key"),
            "grad_q_weight": optional_gradient("q_weight"),
            "grad_k_weight": optional_gradient("k_weight"),
        },
    )
)


def _batched(cos: Array, sin: Array) -> tuple[Array, Array]:
    """Adds the batch axis to `[S, R]` tables. A sin that does not match is left for the check."""
    return cos[None], sin[None] if getattr(sin, "ndim", None) == 2 else sin


def _section_members(sections: Sequence[int]) -> Arguments:
    # To the struct, three zeros mean no sections.
    if not isinstance(sections, (list, tuple)) or len(sections) != 3 or not any(sections):
        raise ValueError(
            f"rotary_embedding: sections is {sections!r}; expected a list or tuple of three "
            "counts that add up to half the width of cos_sin_cache"
        )
    time, height, width = sections
    return {"time_section": time, "height_section": height, "width_section": width}


def rotary_embedding(
    positions: Array,
    query: Array,
    key: Array | None,
    head_size: int,
    cos_sin_cache: Array,
    is_neox: bool = True,
    *,
    rotary_dim: int | None = None,
    query_out: Array | None = None,
    key_out: Array | None = None,
    pre_gathered: bool = False,
    inverse: bool = False,
    provider: str | None = None,
    sections: Sequence[int] | None = None,
    interleaved_sections: bool = False,
) -> tuple[Array, Array | None]:
    """Rotates query and key by rows of a table: in place, unless outputs are given.

    Args:
        positions: int32 or int64, [T] or [B, S].
        query, key: [..., heads * head_size] or [..., heads, head_size]. The key may be None.
        cos_sin_cache: [max_position, R]: R/2 cosines, then R/2 sines. Channels from R on pass
            through.
        is_neox: Pairs channels (i, i + R/2), not (2i, 2i + 1).
        rotary_dim: If given, must be R.
        pre_gathered: The cache is [2T, head_size]: each token's cosines, then each one's sines.
        inverse: Rotates the other way.
        sections: How many pairs follow each of three axes of positions, which is then [3, T] or
            [3, B, S]: time, height and width, in that order. They add up to R/2.
        interleaved_sections: The axes take turns, pair by pair, as in Qwen3-VL.
    """
    if query_out is None and key_out is None:
        query_out, key_out = query, key
    elif query_out is None or (key_out is None) != (key is None):
        raise ValueError(
            "rotary_embedding: query_out and key_out do not match query and key; "
            "expected an output for each input, or for neither"
        )
    if rotary_dim == 0:
        raise ValueError("rotary_embedding: rotary_dim is 0; expected the width of cos_sin_cache")
    rotate = _ROTARY_EMBEDDING()
    if sections is not None:
        rotate = partial(rotate, **_section_members(sections))
    return rotate(
        positions=positions,
        query=query,
        key=key,
        cos_sin_cache=cos_sin_cache,
        query_out=query_out,
        key_out=key_out,
        head_size=head_size,
        rotary_dim=rotary_dim or 0,
        interleaved=not is_neox,
        pre_gathered=pre_gathered,
        inverse=inverse,
        interleaved_sections=interleaved_sections,
        provider=provider,
    )


def apply_rotary(
    query: Array,
    key: Array,
    cos: Array,
    sin: Array,
    *,
    out_dtype: DType | None = None,
    provider: str | None = None,
    interleaved: bool = False,
) -> tuple[Array, Array]:
    """Returns query and key, [B, heads, S, D], rotated as transformers does.

    `cos` and `sin` are [B or 1, S, R] or [S, R], with the half vector repeated, and get no
    gradient. Pair i takes their element i. It is channels (i, i + R/2), or (2i, 2i + 1) if
    `interleaved`. The results keep the inputs' order of axes in memory.
    """
    if out_dtype is not None:
        check_out_dtype("apply_rotary", out_dtype, query)
    if getattr(cos, "ndim", None) == 2:
        cos, sin = _batched(cos, sin)
    return _APPLY_ROTARY()(
        query=query,
        key=key,
        cos=cos,
        sin=sin,
        interleaved=interleaved,
        out_dtype=out_dtype,
        provider=provider,
    )


def qk_norm_rotary(
    query: Array,
    key: Array,
    q_weight: Array | None,
    k_weight: Array | None,
    cos: Array,
    sin: Array,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: DType | None = None,
    provider: str | None = None,
    interleaved: bool = False,
) -> tuple[Array, Array]:
    """Equals `rms_norm` over each head and then `apply_rotary`, the rounding between included."""
    if out_dtype is not None:
        check_out_dtype("qk_norm_rotary", out_dtype, query)
    if getattr(cos, "ndim", None) == 2:
        cos, sin = _batched(cos, sin)
    return _QK_NORM_ROTARY()(
        query=query,
        key=key,
        q_weight=q_weight,
        k_weight=k_weight,
        cos=cos,
        sin=sin,
        eps=eps,
        weight_offset=weight_offset,
        round_before_weight=round_before_weight,
        interleaved=interleaved,
        out_dtype=out_dtype,
        provider=provider,
    )
