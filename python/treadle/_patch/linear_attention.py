"""A linear attention: projections, a short convolution, the gated delta rule and a gated norm."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from treadle._ops.linear_attention import MOST_TAPS, MOST_WIDTH, causal_conv1d, gated_delta_rule
from treadle._patch import states
from treadle._patch.bypass import is_untraced
from treadle._patch.decoding import STEP, NotServedError
from treadle._patch.delta_rule import (
    Sizes,
    Ungroup,
    delta_rule_directly,
    delta_rule_through_torch,
)
from treadle._patch.documents import (
    DOCUMENTS,
    INDICES,
    OFFSETS,
    Documents,
    one_by_one,
    stock_keeps_apart,
)
from treadle._patch.forms import SILU_NAMES, GatedDelta
from treadle._patch.gates import sigmoid, softplus
from treadle._patch.kernels import autocast_dtype, kernels_for
from treadle._patch.projections import child, project
from treadle._patch.recognition import Known
from treadle._patch.recomputation import as_in_forward
from treadle._patch.tuning import why_delta_rule_is_slow
from treadle._torch.plain import is_plain_tensor

OPERATORS = ("causal_conv1d", "gated_delta_rule")


def _sizes_of(module: Any) -> Sizes:
    return Sizes(module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim)


def _has_one_token(x: Tensor) -> bool:
    # torch.compile may have made a symbol of the length, which only a branch settles.
    if x.shape[1] == 1:  # noqa: SIM103
        return True
    return False


def _filter_of(module: Module) -> tuple[Any, Any]:
    """The convolution's weight and bias. The stock code does not call it either."""
    parameters = child(module, "conv1d")._parameters
    return parameters.get("weight"), parameters.get("bias", NotImplemented)


def why_stock(module: Any, is_step: bool, x: Tensor | None = None) -> str:
    """Why our operators should not run, or "". A step is one token a row, with a cache."""
    weight, bias = _filter_of(module)
    is_whole = is_plain_tensor(weight) and weight.dim() == 3
    if not is_whole or not (bias is None or is_plain_tensor(bias)):
        return "its convolution's weights are not whole and plain tensors"
    kernels = kernels_for(weight)
    if kernels is None or not kernels.is_complete:
        return f"it is on {weight.device.type}"
    if module.activation not in SILU_NAMES:
        return "its activation is not SiLU"
    *widths, taps = map(operator.index, (module.head_k_dim, module.head_v_dim, weight.shape[2]))
    if max(widths) > MOST_WIDTH or taps > MOST_TAPS:
        return f"its heads are wider than {MOST_WIDTH}, or it has more than {MOST_TAPS} taps"
    x = weight if x is None else x
    dtypes = autocast_dtype(x) or x.dtype, weight.dtype
    return why_delta_rule_is_slow(weight.device, *dtypes, widths[0], widths[1], taps, is_step)


class _Tokens(NamedTuple):
    """What the two operators read of each token, as [B, S, ...]."""

    qkv: Tensor
    log_decay: Tensor
    beta: Tensor


def _arranged(module: Any, projected: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Turns the projections into `qkv`, the norm's gate, and the logits of beta and the decay."""
    if len(projected) == 2:
        sizes = _sizes_of(module)
        logits = projected[1].unflatten(-1, (sizes.key_heads, 2, -1)).unbind(3)
        return *Ungroup.apply(projected[0], sizes), *[each.flatten(2) for each in logits]
    *heads, gate, of_beta, of_decay = projected
    return heads[0] if len(heads) == 1 else torch.cat(heads, -1), gate, of_beta, of_decay


def _mix(
    module: Module,
    tokens: Sequence[Tensor],
    before: tuple[Any, Any] = (None, None),
    starts: Tensor | None = None,
    keeps_state: bool = False,
) -> tuple[Tensor, tuple[Any, Any]]:
    """Returns the heads' outputs and both operators' states. `before` holds their first ones."""
    (weight, bias), (qkv, *gates) = _filter_of(module), tokens
    qkv, last_inputs = causal_conv1d(
        qkv, weight.squeeze(1), bias, activation="silu", state=before[0], starts=starts
    )
    is_direct = not torch.compiler.is_compiling() and is_untraced(module, qkv)
    rule = delta_rule_directly if is_direct else delta_rule_through_torch
    out, state = rule(_sizes_of(module), keeps_state, qkv, *gates, before[1], starts)
    return out, (last_inputs, state)


def _step_in_place(module: Module, tokens: _Tokens, layer: Any) -> Tensor:
    weight, bias = _filter_of(module)
    inputs = states.last_inputs(layer.conv_states[0], weight.shape[2])
    qkv, _ = causal_conv1d(
        tokens.qkv, weight.squeeze(1), bias, activation="silu", state=inputs, state_out=inputs
    )
    states.count_token(layer)
    heads, state = _sizes_of(module).heads_of(qkv), layer.recurrent_states[0]
    return gated_delta_rule(*heads, *tokens[1:], normalize_qk=True, state=state, state_out=state)[0]


def _mix_with_cache(module: Module, tokens: _Tokens, layer: Any) -> Tensor:
    length, taps = tokens.qkv.shape[1], _filter_of(module)[0].shape[2]
    carried: tuple[Any, Any] = (None, None)
    if layer.has_previous_state[0]:
        is_watched = torch.is_grad_enabled() or torch.compiler.is_compiling() or layer.record_past
        if length == 1 and not is_watched:
            return _step_in_place(module, tokens, layer)
        # The cache overwrites its own, and a backward reads these.
        inputs = states.last_inputs(layer.conv_states[0], taps)
        carried = (
            inputs.clone(memory_format=torch.contiguous_format),
            layer.recurrent_states[0].clone(),
        )
    layer.update_conv_state(tokens.qkv.mT, conv_kernel_size=taps)
    kept = min(states.states_to_keep(layer), length)
    if not kept:
        out, (_, state) = _mix(module, tokens, carried, keeps_state=True)
        layer.update_recurrent_state(state)
        return out
    lengths = [each for each in (length - kept, *[1] * kept) if each]
    outputs, history = [], []
    for piece in zip(*[each.split(lengths, 1) for each in tokens], strict=True):
        out, carried = _mix(module, piece, carried, keeps_state=True)
        outputs.append(out)
        history.append(carried[1])
    layer.update_recurrent_state(history)
    return torch.cat(outputs, 1)


def _run(
    module: Any, form: GatedDelta, x: Tensor, layer: Any, starts: Tensor | None
) -> Tensor | None:
    """None if a projection gives what our operators do not take. `layer` is of the cache."""
    projected = project(kernels_for(x), x, [child(module, name) for name in form.inputs])
    if not all(map(is_plain_tensor, projected)):
        return None
    qkv, gate, of_beta, of_decay = _arranged(module, projected)
    beta = sigmoid(of_beta)
    if form.doubles_beta is not None and getattr(module, form.doubles_beta):
        beta = 2 * beta
    log_decay = -module.A_log.float().exp() * softplus(of_decay.float() + module.dt_bias)
    tokens = _Tokens(qkv, log_decay, beta)
    if layer is not None:
        out = _mix_with_cache(module, tokens, layer)
    elif starts is not None:
        out, _ = _mix(module, [each.flatten(0, 1)[None] for each in tokens], starts=starts)
    else:
        out, _ = _mix(module, tokens)
    width = module.head_v_dim
    out = child(module, form.norm)(out.view(-1, width), gate.reshape(-1, width))
    out = out.reshape(*x.shape[:2], -1)
    return project(kernels_for(out), out, (child(module, form.output),))[0]


def make_linear_attention_forward(stock: Any, known: Known) -> Callable[..., Tensor]:
    from transformers.integrations.accelerate import force_accelerate_hooks

    cache_keyword = known.cache_keyword
    other_keyword = "cache_params" if cache_keyword == "cache" else "cache"

    @force_accelerate_hooks("conv1d")
    def run_if_faster(self: Module, x: Tensor, layer: Any, starts: Tensor | None) -> Tensor | None:
        is_step = layer is not None and _has_one_token(x)
        is_ours = as_in_forward((self, "delta rule"), not why_stock(self, is_step, x))
        return _run(self, known.form, x, layer, starts) if is_ours else None

    def run_rows(self: Module, x: Tensor, layer: Any, named: dict[str, Any]) -> Tensor:
        out = run_if_faster(self, x, layer, None)
        if out is None and hasattr(named.get(cache_keyword), STEP):
            raise NotServedError("one of its linear attentions is not Treadle's")
        return stock.forward(self, x, **named) if out is None else out

    def run_packed(self: Module, x: Tensor, starts: Tensor, named: dict[str, Any]) -> Tensor:
        out = run_if_faster(self, x, None, starts)
        if out is None and stock_keeps_apart(x, named):
            return stock.forward(self, x, **{**named, cache_keyword: None})
        return one_by_one(lambda each: stock.forward(self, each), x, starts) if out is None else out

    def forward(self: Module, *args: Any, **kwargs: Any) -> Tensor:
        documents = kwargs.pop(DOCUMENTS, None) or Documents(kwargs.get(OFFSETS))
        named = dict(kwargs)
        x = args[0] if args else named.pop("hidden_states", None)
        mask, cache = named.pop("attention_mask", None), named.get(cache_keyword)
        kernels = kernels_for(x)
        layer = None if cache is None else states.layer_of(cache, self.layer_idx)
        if (
            kernels is None
            or len(args) > 1
            or other_keyword in named
            or x.dim() != 3
            or x.numel() == 0
            or (layer is None and cache is not None)
            or not known.holds(self)
        ):
            return stock.forward(self, *args, **kwargs)
        is_continued = layer is not None and layer.has_previous_state[0]
        starts = None if is_continued else documents.starts_in(x)
        # The call marks documents in a way that we have not followed, so the stock code runs.
        if starts is None and any(named.get(name) is not None for name in (INDICES, OFFSETS)):
            return stock.forward(self, *args, **kwargs)
        if mask is not None:
            x = (x * mask[:, :, None]).to(x.dtype)
        if starts is None:
            return run_rows(self, x, layer, named)
        if layer is not None:
            # As in an attention's cache, later tokens see all the documents.
            with torch.no_grad():
                run_rows(self, x, layer, {cache_keyword: cache})
        return run_packed(self, x, starts, named)

    return forward
