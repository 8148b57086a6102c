"""The forwards of the MLP, the attention and the decoder layer.

Decoding is bound by this Python, so children are read from `_modules`: Module.__getattr__ costs
as much as a small kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from treadle._patch.families import KnownLayer
from treadle._patch.kernels import Kernels, kernels_for, promote
from treadle._patch.norms import add_norm, branch_norm, norm_and_rotate
from treadle._patch.projections import fusable_parameters, project, takes_over
from treadle._torch.gated import gated_projection
from treadle._torch.plain import can_bypass, is_plain_tensor
from treadle._torch.tensors import autocast

# An attribute of every patched MLP class, whose forward also takes a residual to add.
ADDS_RESIDUAL = "_treadle_adds_residual"


def _activations() -> dict[type, str]:
    from transformers import activations

    return {
        torch.nn.SiLU: "silu",
        activations.SiLUActivation: "silu",
        activations.GELUTanh: "gelu_tanh",
        activations.NewGELUActivation: "gelu_tanh",
        activations.GELUActivation: "gelu",
    }


def _gate(kernels: Kernels, activation: str, gate: Tensor, up: Tensor) -> Tensor | None:
    if activation == "silu":
        return kernels.swiglu(up, gate)
    return kernels.geglu(up, gate, approximate="tanh" if activation == "gelu_tanh" else "none")


def _product_can_add(x: Tensor) -> bool:
    """Whether our large product, which can add a residual, runs PyTorch's own kernel."""
    return x.is_cuda and x.dtype != torch.float32


def _plus(residual: Tensor | None, x: Tensor) -> Tensor:
    return x if residual is None else residual + x


def make_mlp_forward(stock: type[Module], known: KnownLayer) -> Callable[..., Tensor]:
    activations = _activations()

    def forward(self: Module, x: Tensor, residual: Tensor | None = None) -> Tensor:
        kernels = kernels_for(x)
        if kernels is None:
            return _plus(residual, stock.forward(self, x))
        children = self._modules
        act_fn, down_proj = children.get("act_fn"), children["down_proj"]
        gate, up = project(kernels, x, (children["gate_proj"], children["up_proj"]))

        product = None
        activation = activations.get(type(act_fn))
        if activation is not None and can_bypass(act_fn) and _are_alike(gate, up):
            # This saves memory, but its products are PyTorch's.
            if kernels.is_complete and torch.is_grad_enabled() and not takes_over(up):
                parameters = fusable_parameters(down_proj, up)
                if parameters is not None and gate.shape == up.shape:
                    weight, bias = autocast(*parameters)
                    return _project_down(gate, up, weight, bias, residual, activation)
            product = _gate(kernels, activation, gate, up)
        if product is None:
            product = self.act_fn(gate) * up
            kernels = kernels_for(product)
        return _plus(residual, project(kernels, product, (down_proj,))[0])

    return forward


def _project_down(
    gate: Tensor,
    up: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str,
) -> Tensor:
    if (
        residual is not None
        and _are_alike(weight, residual)
        and _product_can_add(residual)
        and residual.shape == (*up.shape[:-1], weight.shape[0])
    ):
        return gated_projection(gate, up, weight, bias, residual, activation, None)
    return _plus(residual, gated_projection(gate, up, weight, bias, None, activation, None))


def _are_alike(first: Tensor, second: Tensor) -> bool:
    return is_plain_tensor(first) and type(second) is Tensor and first.dtype == second.dtype


def _rotate(
    known: KnownLayer, attention: Module, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """Normalises query and key if the family does, then rotates them."""
    takes_tables = is_plain_tensor(cos) and _are_alike(cos, sin) and cos.ndim == 3
    if takes_tables and (cos.requires_grad or sin.requires_grad or cos.shape[1] != query.shape[2]):
        takes_tables = False
    kernels = kernels_for(query) if takes_tables else None

    head_axis = known.family.qk_norm_head_axis
    if head_axis is not None:
        if kernels is not None and _are_alike(query, key):
            rotated = norm_and_rotate(kernels, attention, query, key, cos, sin)
            if rotated is not None:
                return rotated
        query = attention.q_norm(query.transpose(1, head_axis)).transpose(1, head_axis)
        key = attention.k_norm(key.transpose(1, head_axis)).transpose(1, head_axis)

    if kernels is not None and _are_alike(query, key):
        dtype = promote(query.dtype, cos.dtype)
        rotated = kernels.apply_rotary(query, key, cos, sin, out_dtype=dtype)
        if rotated is not None:
            return rotated
    return known.modeling.apply_rotary_pos_emb(query, key, cos, sin)


def make_attention_forward(stock: type[Module], known: KnownLayer) -> Callable[..., Any]:
    family, modeling, cache_keyword = known.family, known.modeling, known.cache_keyword
    # Later releases of transformers hand the layer's other arguments to the cache.
    cache_takes_kwargs = ("kwargs",) in known.function.__code__.co_consts

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        kernels = kernels_for(kwargs.get("hidden_states"))
        if (
            kernels is None
            or args
            or "attention_mask" not in kwargs
            or kwargs.get("position_embeddings") is None
            or cache_keyword not in kwargs
        ):
            return stock.forward(self, *args, **kwargs)
        x, mask = kwargs.pop("hidden_states"), kwargs.pop("attention_mask")
        cos, sin = kwargs.pop("position_embeddings")
        cache = kwargs.pop(cache_keyword)

        children = self._modules
        linears = (children["q_proj"], children["k_proj"], children["v_proj"])
        query, key, value = project(kernels, x, linears)
        batch, length, _ = x.shape
        head_dim = self.head_dim
        query = query.view(batch, length, -1, head_dim).transpose(1, 2)
        key = key.view(batch, length, -1, head_dim).transpose(1, 2)
        value = value.view(batch, length, -1, head_dim).transpose(1, 2)
        query, key = _rotate(known, self, query, key, cos, sin)

        if cache is not None and cache_takes_kwargs:
            key, value = cache.update(key, value, self.layer_idx, kwargs=kwargs)
        elif cache is not None:
            key, value = cache.update(key, value, self.layer_idx)

        config = self.config
        options = {name: getattr(self, attribute) for name, attribute in family.attention_options}
        if family.window_in_config:
            options["sliding_window"] = getattr(config, "sliding_window", None)
        attend = modeling.ALL_ATTENTION_FUNCTIONS.get_interface(
            config._attn_implementation, modeling.eager_attention_forward
        )
        dropout = self.attention_dropout if self.training else 0.0
        out, weights = attend(
            self,
            query,
            key,
            value,
            mask,
            dropout=dropout,
            scaling=self.scaling,
            **options,
            **kwargs,
        )
        out = out.reshape(batch, length, -1).contiguous()
        return project(kernels_for(out), out, (children["o_proj"],))[0], weights

    return forward


def make_decoder_layer_forward(stock: type[Module], known: KnownLayer) -> Callable[..., Tensor]:
    is_gemma, cache_keyword = known.family.is_gemma, known.cache_keyword
    mlp_norm = "pre_feedforward_layernorm" if is_gemma else "post_attention_layernorm"

    def forward(self: Module, *args: Any, **kwargs: Any) -> Tensor:
        # The models pass the hidden state by position and name the rest.
        kernels = kernels_for(args[0]) if len(args) == 1 else None
        if kernels is None or "attention_mask" not in kwargs or cache_keyword not in kwargs:
            return stock.forward(self, *args, **kwargs)
        children = self._modules
        x, residual = branch_norm(kernels, children["input_layernorm"], args[0])
        x, _ = children["self_attn"](hidden_states=x, **kwargs)
        if is_gemma:
            x = children["post_attention_layernorm"](x)
        x, residual = add_norm(kernels, children[mlp_norm], x, residual)
        mlp = children["mlp"]
        if (
            not (is_gemma or torch.compiler.is_compiling())
            and ADDS_RESIDUAL in vars(type(mlp))
            and can_bypass(mlp)
        ):
            return mlp.forward(x, residual)
        x = mlp(x)
        if is_gemma:
            x = children["post_feedforward_layernorm"](x)
        return residual + x

    return forward
