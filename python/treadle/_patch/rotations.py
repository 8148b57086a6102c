"""The rotations, in an attention of any form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treadle._patch.forms import Layout, Rotation
from treadle._patch.kernels import are_alike, kernels_for, promote
from treadle._patch.recognition import Known
from treadle._torch.plain import is_plain_tensor

Pair = tuple[Tensor, Tensor]


def takes_tables(cos: Any, sin: Any, batch: int, length: int) -> bool:
    if not are_alike(cos, sin) or cos.requires_grad or sin.requires_grad:
        return False
    shape = cos.shape
    return len(shape) == 3 and shape[0] in (1, batch) and shape[1] == length and sin.shape == shape


def _doubled(half: Tensor) -> Tensor:
    return torch.cat((half, half), -1)


def _rotate(form: Rotation, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Pair | None:
    """Rotates [B, heads, S, D]. None leaves other shapes, which may broadcast, to stock code."""
    kernels = kernels_for(query)
    if kernels is None or not are_alike(query, key):
        return None
    batch, _, length, head_size = query.shape
    if (key.shape[0], *key.shape[2:]) != (batch, length, head_size):
        return None
    if not takes_tables(cos, sin, batch, length):
        return None
    width = cos.shape[2]
    if width % 2 or not (0 < width <= head_size if form.is_partial else width == head_size):
        return None
    if form.layout is Layout.PAIRS:
        cos, sin = _doubled(cos[..., ::2]), _doubled(sin[..., ::2])
    dtype = query.dtype if form.keeps_dtype else promote(query.dtype, cos.dtype)
    return kernels.apply_rotary(query, key, cos, sin, interleaved=form.interleaved, out_dtype=dtype)


# These take the arguments of the stock functions, under the same names.


def _pair(
    form: Rotation, q: Any, k: Any, cos: Any, sin: Any, unsqueeze_dim: int = 1
) -> Pair | None:
    if not (are_alike(q, k) and are_alike(cos, sin) and q.ndim == k.ndim == 4):
        return None
    if unsqueeze_dim == 0 and cos.ndim == 2:
        return _rotate(form, q, k, cos[None], sin[None])
    if unsqueeze_dim == 1:
        return _rotate(form, q, k, cos, sin)
    if unsqueeze_dim != 2:
        return None
    rotated = _rotate(form, q.transpose(1, 2), k.transpose(1, 2), cos, sin)
    return None if rotated is None else (rotated[0].transpose(1, 2), rotated[1].transpose(1, 2))


def _single(form: Rotation, x: Any, cos: Any, sin: Any, unsqueeze_dim: int = 1) -> Tensor | None:
    if not is_plain_tensor(x) or x.ndim != 4 or unsqueeze_dim not in (1, 2):
        return None
    no_heads = x.detach().narrow(unsqueeze_dim, 0, 0)
    rotated = _pair(form, x, no_heads, cos, sin, unsqueeze_dim)
    return None if rotated is None else rotated[0]


def _unbatched(form: Rotation, q: Any, k: Any, cos: Any, sin: Any) -> Pair | None:
    rotated = _pair(form, q[None], k[None], cos[None], sin[None], 2)
    return None if rotated is None else (rotated[0].squeeze(0), rotated[1].squeeze(0))


def _half_tables(
    form: Rotation, q: Any, k: Any, cos: Any, sin: Any, unsqueeze_dim: int = 1
) -> Pair | None:
    return _pair(form, q, k, _doubled(cos), _doubled(sin), unsqueeze_dim)


def _regrouped(
    form: Rotation,
    q: Any,
    k: Any,
    cos: Any,
    sin: Any,
    position_ids: Any = None,
    unsqueeze_dim: int = 1,
) -> Pair | None:
    """Neighbouring channels pair up, but the results hold the even ones first."""
    q, k = (each.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) for each in (q, k))
    return _pair(form, q, k, cos, sin, unsqueeze_dim)


def _complex(form: Rotation, xq: Any, xk: Any, freqs_cis: Any) -> Pair | None:
    if freqs_cis.dtype != torch.complex64:
        return None
    return _pair(form, xq, xk, _doubled(freqs_cis.real), _doubled(freqs_cis.imag), 2)


CALLS: dict[str, Callable[..., Any]] = {
    "pair": _pair,
    "single": _single,
    "unbatched": _unbatched,
    "half tables": _half_tables,
    "regrouped": _regrouped,
    "complex": _complex,
}


def make_rotation(known: Known) -> Callable[..., Any]:
    """Stands for the stock function, and calls that one wherever ours does not serve."""
    form, call = known.form, CALLS[known.form.call]
    modeling, name, _ = known.bindings[0]

    def rotate(*args: Any, **kwargs: Any) -> Any:
        rotated = call(form, *args, **kwargs) if known.holds() else None
        return getattr(modeling, name)(*args, **kwargs) if rotated is None else rotated

    return rotate
