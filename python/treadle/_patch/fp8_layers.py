"""A decoder layer in FP8. Its norms write FP8, and its products add the residual where they can.

Each half runs as the stock layer's does if one of its modules must be called.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from treadle._patch import forms
from treadle._patch.attention import STEPS
from treadle._patch.bypass import bypassed
from treadle._patch.fp8_attention import AttendAndProject, heads_in_fp8
from treadle._patch.fp8_inputs import Norm
from treadle._patch.fp8_linear import suits_fp8
from treadle._patch.fp8_mlp import mlp_in_fp8
from treadle._patch.fp8_products import read_layers
from treadle._patch.fp8_projections import add_projection_in_fp8, project_in_fp8
from treadle._patch.kernels import Kernels, autocast_dtype, kernels_for
from treadle._patch.llama_heads import llama_rotation
from treadle._patch.mlps import gated_parts
from treadle._patch.norms import branch_norm, fusable_settings
from treadle._patch.projections import split_heads
from treadle._torch.fp8 import TILE

# Attention's kernels can scale blocks of a tile's width for these.
_HEAD_SIZES_IN_FP8 = (64, 128, 256)


class Block(NamedTuple):
    """Half a layer: `x + after(inner(before(x)))`."""

    before: Any
    inner: Any
    after: Module | None

    def fused_norm(self) -> tuple[Tensor | None, Norm] | None:
        """`before` with its weight, if it need not be called."""
        settings = fusable_settings(self.before)
        return settings and (settings[0], Norm(*settings[1:3], self.after is not None))

    def finish(self, out: Tensor, residual: Tensor) -> Tensor:
        return residual + (out if self.after is None else self.after(out))


def attention_half(
    kernels: Kernels, block: Block, x: Tensor, cache_keyword: str, kwargs: dict[str, Any]
) -> Tensor:
    attention = block.inner
    known, norm, linears = bypassed(attention), block.fused_norm(), None
    tables: Any = kwargs.get("position_embeddings")
    children = attention._modules
    if known and type(known.form) is forms.Attention and norm and tables is not None:
        linears = read_layers([children[name] for name in ("q_proj", "k_proj", "v_proj")], x)
    if linears is None or known is None or norm is None:
        normed, residual = branch_norm(kernels, block.before, x)
        return block.finish(attention(hidden_states=normed, **kwargs)[0], residual)

    steps = getattr(attention, STEPS)
    mask, cache = kwargs.pop("attention_mask"), kwargs.pop(cache_keyword)
    del kwargs["position_embeddings"]
    rotation = llama_rotation(attention, steps, known.form, x, tables)
    if rotation is not None and autocast_dtype(x) in (None, x.dtype):
        query, key, value, residual = heads_in_fp8(x, linears, *norm, rotation)
    else:
        *projected, residual = project_in_fp8(x, linears, *norm)
        query, key, value = split_heads(projected, attention.head_dim)
        query, key = steps.rotate(attention, query, key, *tables)
    heads, output = (attention, query, key, value, mask, cache, kwargs), children["o_proj"]
    head_size = value.shape[3]
    width = query.shape[1] * head_size
    linears = read_layers((output,), x, width)
    if linears is None or linears.weights[0].shape[0] != x.shape[-1]:
        return block.finish(output(steps.attend(*heads)[0]), residual)
    addend = residual if block.after is None else None
    fused = AttendAndProject(addend, linears)
    writes_fp8 = head_size in _HEAD_SIZES_IN_FP8 and width % TILE == 0
    out, _ = steps.attend(*heads, fused) if writes_fp8 else steps.attend(*heads)
    if not fused.has_projected:
        if kernels_for(out) is None or not suits_fp8(out, linears.weights):
            return block.finish(output(out), residual)
        out = add_projection_in_fp8(addend, out, linears)
    return out if block.after is None else block.finish(out, residual)


def mlp_half(kernels: Kernels, block: Block, x: Tensor, activations: dict[type, Any]) -> Tensor:
    parts, norm = gated_parts(block.inner, activations), block.fused_norm()
    fused = mlp_in_fp8(x, *parts, *norm) if parts and norm and kernels_for(x) else None
    if fused is not None:
        return fused if block.after is None else block.finish(*fused)
    normed, residual = branch_norm(kernels, block.before, x)
    return block.finish(block.inner(normed), residual)
