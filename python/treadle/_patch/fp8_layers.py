"""A decoder layer of Llama's form in FP8. Its norms write FP8, and its products add the residual.

Each half runs as the stock layer's does if one of its modules must be called.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import Module

from treadle._patch import forms
from treadle._patch.attention import STEPS
from treadle._patch.bypass import bypassed
from treadle._patch.fp8_attention import AttendAndProject, heads_in_fp8
from treadle._patch.fp8_joined import add_projection_in_fp8, mlp_in_fp8, project_in_fp8
from treadle._patch.fp8_linear import suits_fp8
from treadle._patch.fp8_products import read_layers
from treadle._patch.kernels import Kernels, autocast_dtype, kernels_for
from treadle._patch.llama_heads import llama_rotation
from treadle._patch.mlps import gated_parts
from treadle._patch.norms import branch_norm, fusable_settings
from treadle._patch.projections import split_heads
from treadle._torch.fp8 import TILE


def attention_half(
    kernels: Kernels,
    norm: Module,
    attention: Any,
    x: Tensor,
    cache_keyword: str,
    kwargs: dict[str, Any],
) -> Tensor:
    """`x + attention(norm(x))`."""
    known, settings, linears = bypassed(attention), fusable_settings(norm), None
    tables: Any = kwargs.get("position_embeddings")
    children = attention._modules
    if known and type(known.form) is forms.Attention and settings and tables is not None:
        linears = read_layers([children[name] for name in ("q_proj", "k_proj", "v_proj")], x)
    if linears is None or known is None or settings is None:
        normed, residual = branch_norm(kernels, norm, x)
        return residual + attention(hidden_states=normed, **kwargs)[0]

    steps = getattr(attention, STEPS)
    mask, cache = kwargs.pop("attention_mask"), kwargs.pop(cache_keyword)
    del kwargs["position_embeddings"]
    rotation = llama_rotation(attention, steps, known.form, x, tables)
    if rotation is not None and autocast_dtype(x) in (None, x.dtype):
        query, key, value, residual = heads_in_fp8(x, linears, settings, rotation)
    else:
        *projected, residual = project_in_fp8(x, linears, settings)
        query, key, value = split_heads(projected, attention.head_dim)
        query, key = steps.rotate(attention, query, key, *tables)
    heads, output = (attention, query, key, value, mask, cache, kwargs), children["o_proj"]
    linears = read_layers((output,), x, query.shape[1] * value.shape[3])
    if linears is None or linears.weights[0].shape[0] != x.shape[-1]:
        return residual + output(steps.attend(*heads)[0])
    fused = AttendAndProject(residual, linears)
    # Attention works head by head, so it can scale only heads as wide as a tile.
    out, _ = steps.attend(*heads, fused) if value.shape[3] == TILE else steps.attend(*heads)
    if fused.has_projected:
        return out
    if kernels_for(out) is None or not suits_fp8(out, linears[1][:1]):
        return residual + output(out)
    return add_projection_in_fp8(residual, out, linears)


def mlp_half(
    kernels: Kernels, norm: Module, mlp: Module, x: Tensor, activations: dict[type, Any]
) -> Tensor:
    """`x + mlp(norm(x))`."""
    parts, settings = gated_parts(mlp, activations), fusable_settings(norm)
    out = mlp_in_fp8(x, *parts, settings) if parts and settings and kernels_for(x) else None
    if out is not None:
        return out
    normed, residual = branch_norm(kernels, norm, x)
    return residual + mlp(normed)
