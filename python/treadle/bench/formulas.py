"""Each operator as a user of PyTorch would write it, with its fused functions where it has any.

The benchmark times these as its eager and compiled peers, and the tests run them in float64 as
their oracle. So a formula keeps the precision of its inputs, and an option that is left at its
default adds no operation. Names and parameters are those of Treadle's functions, unless noted.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

EPS = 1e-6


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


def rstd(x: Tensor, eps: float = EPS) -> Tensor:
    """What a norm multiplies each row by, and keeps for its backward."""
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=_at_least_float32(x.dtype))
    return torch.rsqrt(norm.square() / x.shape[-1] + eps)


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float = EPS, *, weight_offset: float = 0.0
) -> Tensor:
    if weight is None:
        weight = x.new_ones(x.shape[-1])
    return F.rms_norm(x, weight.shape, weight + weight_offset if weight_offset else weight, eps)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = EPS,
    *,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps, weight_offset=weight_offset), total


def gemma_rms_norm(x: Tensor, weight: Tensor, eps: float = EPS) -> Tensor:
    """The first result alone: PyTorch is not charged for returning `rstd`."""
    return rms_norm(x, weight, eps, weight_offset=1)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor | None, eps: float = EPS) -> Tensor:
    return rms_norm(x, weight, eps) * F.silu(gate)


def swiglu(
    x: Tensor,
    gate: Tensor,
    *,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> Tensor:
    if limit is not None:
        x, gate = x.clamp(-limit, limit), gate.clamp(max=limit)
    if up_offset:
        x = x + up_offset
    return x * (F.silu(gate) if alpha == 1 else gate * torch.sigmoid(alpha * gate))


def geglu(x: Tensor, gate: Tensor, *, approximate: str = "tanh") -> Tensor:
    return x * F.gelu(gate, approximate=approximate)


def silu_and_mul(x: Tensor, dim: int = -1, **options: Any) -> Tensor:
    gate, up = x.chunk(2, dim)
    return swiglu(up, gate, **options)


def gelu_and_mul(x: Tensor, dim: int = -1, *, approximate: str = "tanh") -> Tensor:
    gate, up = x.chunk(2, dim)
    return geglu(up, gate, approximate=approximate)


def float8_scale(x: Tensor) -> Tensor:
    """For each row, the divisor that maps its largest magnitude to the largest float8."""
    largest = x.abs().amax(-1, keepdim=True).to(_at_least_float32(x.dtype))
    return largest.clamp(min=1e-10) / torch.finfo(torch.float8_e4m3fn).max


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = float8_scale(x)
    return (x / scale).to(torch.float8_e4m3fn), scale


def rms_norm_fp8(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return _quantize(rms_norm(x, weight))


def silu_and_mul_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    return _quantize(silu_and_mul(x))


def _whole_tiles(x: Tensor) -> Tensor:
    return F.pad(x, (0, -x.shape[1] % 128, 0, -x.shape[0] % 128))


def _quantize_blocks(x: Tensor) -> tuple[Tensor, Tensor]:
    values, scales = _quantize(x.unflatten(1, (-1, 128)))
    return values.flatten(1), scales.squeeze(2)


def cast_fp8_tiles(x: Tensor) -> tuple[Tensor, ...]:
    x = _whole_tiles(x)
    return *_quantize_blocks(x), *_quantize_blocks(x.t().contiguous())


def rms_norm_fp8_tiles(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return cast_fp8_tiles(rms_norm(x, weight))


def gated_fp8_tiles(gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    return cast_fp8_tiles(swiglu(up, gate))


def gated_gradients_fp8_tiles(grad_out: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    grads = torch.ops.aten.silu_backward(grad_out * up, gate), grad_out * F.silu(gate)
    return cast_fp8_tiles(torch.cat([_whole_tiles(each) for each in grads], 1))


def _on_first_channels(rotate: Callable[[Tensor], Tensor], heads: Tensor, count: int) -> Tensor:
    if count == heads.shape[-1]:
        return rotate(heads)
    return torch.cat((rotate(heads[..., :count]), heads[..., count:]), -1)


def _by_axis(angles: Tensor, sections: Sequence[int], interleaved: bool) -> Tensor:
    """From [3, ..., pairs], each pair's entry of its own axis."""
    if not interleaved:
        parts = angles.split(list(sections), -1)
        return torch.cat([part[axis] for axis, part in enumerate(parts)], -1)
    chosen = angles[0].clone()
    for axis in (1, 2):
        pairs = slice(axis, 3 * sections[axis], 3)
        chosen[..., pairs] = angles[axis, ..., pairs]
    return chosen


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
    *,
    inverse: bool = False,
    sections: Sequence[int] | None = None,
    interleaved_sections: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Returns new tensors, where Treadle by default rotates in place."""
    cos, sin = cos_sin_cache[positions].unsqueeze(-2).chunk(2, -1)
    if sections is not None:
        cos, sin = (_by_axis(each, sections, interleaved_sections) for each in (cos, sin))
    if inverse:
        sin = -sin

    def rotate(heads: Tensor) -> Tensor:
        x, y = heads.chunk(2, -1) if is_neox else (heads[..., 0::2], heads[..., 1::2])
        pair = x * cos - y * sin, y * cos + x * sin
        return torch.cat(pair, -1) if is_neox else torch.stack(pair, -1).flatten(-2)

    def embed(heads: Tensor) -> Tensor:
        if heads.dim() < cos.dim():  # A token's heads share one axis.
            return embed(heads.unflatten(-1, (-1, head_size))).flatten(-2)
        return _on_first_channels(rotate, heads, cos_sin_cache.shape[-1])

    return embed(query), None if key is None else embed(key)


def apply_rotary(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    if interleaved:
        cos, sin = (each.chunk(2, -1)[0].repeat_interleave(2, -1) for each in (cos, sin))

    def rotate(heads: Tensor) -> Tensor:
        x, y = (heads[..., 0::2], heads[..., 1::2]) if interleaved else heads.chunk(2, -1)
        turned = torch.stack((-y, x), -1).flatten(-2) if interleaved else torch.cat((-y, x), -1)
        return heads * cos.unsqueeze(1) + turned * sin.unsqueeze(1)

    count = cos.shape[-1]
    return _on_first_channels(rotate, query, count), _on_first_channels(rotate, key, count)


def qk_norm_rotary(
    query: Tensor,
    key: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = EPS,
    *,
    weight_offset: float = 0.0,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    # Models normalise before they transpose, which spares F.rms_norm a copy.
    def norm(heads: Tensor, weight: Tensor | None) -> Tensor:
        by_token = heads.transpose(1, 2)
        return rms_norm(by_token, weight, eps, weight_offset=weight_offset).transpose(1, 2)

    return apply_rotary(
        norm(query, q_weight), norm(key, k_weight), cos, sin, interleaved=interleaved
    )


def causal_softmax(x: Tensor, *, scale: float = 1.0) -> Tensor:
    if scale != 1:
        x = x * scale
    queries, keys = x.shape[-2:]
    if queries == 1:  # It sees every key.
        return x.softmax(-1)
    columns = torch.arange(keys, device=x.device)
    return x.masked_fill(columns > columns[keys - queries :, None], -torch.inf).softmax(-1)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, bias)


def linear_fp8(q: Tensor, scale: Tensor, weight: Tensor) -> Tensor:
    return F.linear((q.float() * scale).to(weight.dtype), weight)


def gated_linear(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> tuple[Tensor, ...]:
    gate, up = F.linear(x, gate_weight), F.linear(x, up_weight)
    return swiglu(up, gate), gate, up


def gate_up_gradients(
    grad_out: Tensor, weight: Tensor, gate: Tensor, up: Tensor
) -> tuple[Tensor, ...]:
    grad_hidden, active = grad_out @ weight, F.silu(gate)
    return torch.ops.aten.silu_backward(grad_hidden * up, gate), grad_hidden * active, active * up


def linear_sum(inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    total = F.linear(inputs[0], weights[0])
    for x, weight in zip(inputs[1:], weights[1:], strict=True):
        total.addmm_(x, weight.t())
    return total


def linear_list(*lists: Sequence[Tensor]) -> list[Tensor]:
    """Of the inputs, the weights and perhaps the biases."""
    return [F.linear(*each) for each in zip(*lists, strict=True)]


def gemm(
    a: Tensor,
    b: Tensor,
    *,
    c: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    trans_a: bool = False,
    trans_b: bool = False,
) -> Tensor:
    a, b = a.mT if trans_a else a, b.mT if trans_b else b
    is_plain_batch = a.dim() == b.dim() == 3 and a.shape[0] == b.shape[0]
    result = torch.bmm(a, b) if is_plain_batch else a @ b
    if alpha != 1:
        result = alpha * result
    if c is not None and beta:
        result = result + beta * c
    return result if bias is None else result + bias


def gated_projection(
    gate: Tensor,
    up: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str = "silu",
) -> Tensor:
    if activation == "silu":
        return linear(swiglu(up, gate), weight, bias)
    approximate = {"gelu_tanh": "tanh", "gelu": "none"}[activation]
    return linear(geglu(up, gate, approximate=approximate), weight, bias)


def _capped_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None
) -> Tensor:
    logits = F.linear(hidden, weight, bias).to(_at_least_float32(hidden.dtype))
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> Tensor:
    logits = _capped_logits(hidden, weight, bias, softcap).flatten(0, -2)
    loss = F.cross_entropy(
        logits,
        target.flatten(),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    if z_loss:
        is_kept = target.flatten() != ignore_index
        penalties = z_loss * logits.logsumexp(-1).square() * is_kept
        divisor = is_kept.sum() if reduction == "mean" else 1
        loss = loss + (penalties if reduction == "none" else penalties.sum() / divisor)
    return loss.view(target.shape) if reduction == "none" else loss


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> tuple[Tensor, Tensor, Tensor]:
    logits = _capped_logits(hidden, weight, bias, softcap)
    log_probs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    is_ignored = target == ignore_index
    chosen = log_probs.gather(-1, target.masked_fill(is_ignored, 0).long()[..., None])[..., 0]
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    return (
        chosen.masked_fill(is_ignored, 0),
        entropy.masked_fill(is_ignored, 0),
        logits.argmax(-1).masked_fill(is_ignored, -1),
    )


def multi_tensor_adam(
    params: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    grads: list[Tensor],
    step: Tensor,
    **settings: float,
) -> Any:
    """The call that `torch.optim.AdamW(fused=True)` makes. It updates the first three in place."""
    steps = [step] * len(params)
    torch._fused_adamw_(
        params, grads, exp_avgs, exp_avg_sqs, [], steps, amsgrad=False, maximize=False, **settings
    )
    return params, exp_avgs, exp_avg_sqs


def _sequence_of(starts: Tensor, tokens: int) -> Tensor:
    """For each packed token, 1 more than its sequence's index: 0 before the first offset."""
    return (torch.arange(tokens, device=starts.device)[:, None] >= starts).sum(-1)


def attention_mask(
    queries: int,
    keys: int,
    device: torch.device,
    *,
    causal: bool = False,
    window: int | None = None,
    key_spans: Tensor | None = None,
    query_starts: Tensor | None = None,
    key_starts: Tensor | None = None,
) -> Tensor:
    """Whether each query sees each key: [S, L], or [B, 1, S, L] with `key_spans`."""
    columns = torch.arange(keys, device=device)
    positions = torch.arange(queries, device=device)[:, None]
    if query_starts is None:
        seen = torch.ones(queries, keys, dtype=torch.bool, device=device)
        positions = positions + (keys - queries)
    else:
        key_starts = query_starts if key_starts is None else key_starts
        own = _sequence_of(query_starts, queries)[:, None]
        seen = (own == _sequence_of(key_starts, keys)) & (own > 0) & (own < len(query_starts))
        positions = positions + F.pad(key_starts - query_starts, (0, 1))[own]
    if causal:
        seen = seen & (columns <= positions)
    if window is not None:
        seen = seen & (columns > positions - window)
    if key_spans is not None:
        first, end = key_spans[:, None, None, None].unbind(-1)
        seen = seen & (columns >= first) & (columns < end)
    return seen


def attention_scores(
    query: Tensor,
    key: Tensor,
    seen: Tensor,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """What the softmax takes: [..., heads, S, L], and the sink as one more column."""
    key = key.repeat_interleave(query.shape[-2] // key.shape[-2], -2)
    scores = torch.einsum("...shd,...lhd->...hsl", query, key)
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~seen, -torch.inf)
    if sinks is None:
        return scores
    column = sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat((scores, column), -1)


def weighted_values(scores: Tensor, value: Tensor) -> Tensor:
    """The rest of attention, after `attention_scores`."""
    weights = scores.softmax(-1)[..., : value.shape[-3]]
    value = value.repeat_interleave(scores.shape[-3] // value.shape[-2], -2)
    return torch.einsum("...hsl,...lhd->...shd", weights, value)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    **masking: Any,
) -> Tensor:
    """It holds every score, so the benchmark times PyTorch's fused kernels in its place."""
    seen = attention_mask(query.shape[-3], key.shape[-3], query.device, **masking)
    # The softmax of a row with no key would be NaN, so it sees all and is zeroed afterwards.
    is_blind = ~seen.any(-1, keepdim=True)
    scores = attention_scores(query, key, seen | is_blind, scale, softcap, sinks)
    out = weighted_values(scores, value)
    return out.transpose(-2, -3).masked_fill(is_blind, 0).transpose(-2, -3)


def _indexable(cache: Tensor) -> Tensor:
    """Not every indexing kernel of PyTorch takes float8."""
    return cache.view(torch.uint8) if cache.dtype == torch.float8_e4m3fn else cache


def write_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the caches, which must be dense. No slot is negative."""
    for new, cache, scale in ((key, key_cache, key_scale), (value, value_cache, value_scale)):
        stored = (new if scale is None else new / scale).to(cache.dtype)
        _indexable(cache).flatten(0, 1)[slots] = _indexable(stored)
    return key_cache, value_cache


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    length: int,
    *,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
) -> Tensor:
    """Decoding alone, with one length for every sequence, so PyTorch is not charged for a mask."""

    def gathered(cache: Tensor, scale: Tensor | None) -> Tensor:
        pages = _indexable(cache)[block_table].view(cache.dtype).to(query.dtype)
        heads = pages.flatten(1, 2)[:, :length].transpose(1, 2)
        return heads if scale is None else heads * scale.to(query.dtype)

    # A key's query heads stand for that many queries, so no key is repeated.
    groups = query.unflatten(1, (key_cache.shape[2], -1))
    keys, values = gathered(key_cache, key_scale), gathered(value_cache, value_scale)
    return F.scaled_dot_product_attention(groups, keys, values).flatten(1, 2)


def decode_attention(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, *, scale: float | None = None
) -> Tensor:
    """Attention over whole caches: PyTorch is not charged for writing the new key and value."""
    return F.scaled_dot_product_attention(
        query.unsqueeze(2), key_cache, value_cache, scale=scale, enable_gqa=True
    ).squeeze(2)


def embedding(ids: Tensor, table: Tensor) -> Tensor:
    return F.embedding(ids, table)


def argmax(x: Tensor) -> Tensor:
    return x.argmax(-1)


def sample(logits: Tensor, temperature: float, top_p: float, top_k: int | None = None) -> Tensor:
    """One sort serves both filters. It draws with torch's generator."""
    ordered, ids = logits.sort(-1, descending=True)
    probabilities = (ordered[..., :top_k].float() / temperature).softmax(-1)
    is_past = probabilities.cumsum(-1) - probabilities >= top_p
    return ids.gather(-1, probabilities.masked_fill(is_past, 0).multinomial(1)).squeeze(-1)


def sampled_probabilities(
    logits: Tensor,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> Tensor:
    """The distribution that `sample` draws from, in float64."""
    logits = logits.double() / temperature
    ordered = logits.sort(-1, descending=True).values
    larger = torch.searchsorted(-ordered, -logits.contiguous())
    kth = ordered[..., :top_k][..., -1:]
    masses = ordered.masked_fill(ordered < kth, -torch.inf).softmax(-1)
    above = (masses.cumsum(-1) - masses).gather(-1, larger)
    is_kept = (
        (logits >= kth)
        & ((above < top_p) | (larger == 0))
        & ((logits - ordered[..., :1]).exp() >= min_p)
    )
    return logits.masked_fill(~is_kept, -torch.inf).softmax(-1)


def route(
    logits: Tensor,
    top_k: int,
    score: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Among equals it takes any. Its ids are int64."""
    logits = logits.to(_at_least_float32(logits.dtype))
    scores = logits.softmax(-1) if score == "softmax" else logits.sigmoid()
    keys = scores if bias is None else scores + bias
    if top_groups < groups:
        grouped = keys.unflatten(-1, (groups, -1))
        ranks = grouped.topk(1 if bias is None else 2).values.sum(-1)
        is_left_out = ranks < ranks.topk(top_groups).values[:, -1:]
        keys = grouped.masked_fill(is_left_out[..., None], -torch.inf).flatten(1)
    ids = keys.topk(top_k).indices
    weights = scores.gather(-1, ids)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights if scale == 1.0 else scale * weights, ids


def experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    **options: Any,
) -> Tensor:
    """One expert after another, which waits for the device. `options` are those of `swiglu`."""
    out = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(gate_up.unbind(), down.unbind(), strict=True)):
        tokens, choices = torch.where(ids == expert)
        both = F.linear(x[tokens], first, None if gate_up_bias is None else gate_up_bias[expert])
        gate, up = (both[:, ::2], both[:, 1::2]) if interleaved else both.chunk(2, -1)
        if activation == "silu":
            hidden = swiglu(up, gate, **options)
        else:
            hidden = geglu(up, gate, approximate="none" if activation == "gelu" else "tanh")
        rows = F.linear(hidden, second, None if down_bias is None else down_bias[expert])
        out = out.index_add(0, tokens, (rows * weights[tokens, choices, None]).to(x.dtype))
    return out


def grouped_experts(
    x: Tensor, weights: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    """`experts` with no options, on PyTorch's grouped product."""
    sorted_ids, order = ids.flatten().sort()
    ends = torch.searchsorted(sorted_ids, torch.arange(len(down), device=x.device), right=True)
    both = F.grouped_mm(x[order // ids.shape[1]], gate_up.mT, offs=ends.int())
    rows = F.grouped_mm(silu_and_mul(both), down.mT, offs=ends.int())
    rows = torch.empty_like(rows).index_copy(0, order, rows).unflatten(0, ids.shape)
    return (rows * weights[..., None]).sum(1)


def _each_packed(
    function: Callable[..., tuple[Tensor, Tensor]],
    of_tokens: Sequence[Tensor],
    state: Tensor | None,
    starts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Calls `function(*of_tokens, state=state)` for each sequence alone."""
    outs, states, offsets = [], [], starts.tolist()
    for index, (begin, end) in enumerate(itertools.pairwise(offsets)):
        own = None if state is None else state[index : index + 1]
        out, last = function(*(each[:, begin:end] for each in of_tokens), state=own)
        outs.append(out)
        states.append(last)
    margins = offsets[0], of_tokens[0].shape[1] - offsets[-1]
    return F.pad(torch.cat(outs, 1).movedim(1, -1), margins).movedim(-1, 1), torch.cat(states)


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    scale: float | None = None,
    normalize_qk: bool = False,
    state: Tensor | None = None,
    starts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A token at a time."""
    of_tokens = query, key, value, log_decay, beta
    if starts is not None:
        alone = functools.partial(gated_delta_rule, scale=scale, normalize_qk=normalize_qk)
        return _each_packed(alone, of_tokens, state, starts)
    dtype, (batch, _, heads, value_width) = value.dtype, value.shape
    query, key, value, log_decay, beta = (each.to(_at_least_float32(dtype)) for each in of_tokens)
    if normalize_qk:
        query, key = (x * (x.square().sum(-1, keepdim=True) + EPS).rsqrt() for x in (query, key))
    query, key = (x.repeat_interleave(heads // x.shape[2], 2) for x in (query, key))
    if state is None:
        state = value.new_zeros(batch, heads, key.shape[3], value_width)
    # Each token's vectors are rows, and its gates are matrices of one entry.
    rows = [each.unsqueeze(3).unbind(1) for each in (query, key, value)]
    gates = [each[..., None, None].unbind(1) for each in (log_decay.exp(), beta)]
    outs = [value[:, :0]]
    for q, k, v, decay, rate in zip(*rows, *gates, strict=True):
        state = decay * state
        state = state + k.mT @ (rate * (v - k @ state))
        outs.append((q @ state).transpose(1, 2))
    return (torch.cat(outs, 1) * (scale or key.shape[3] ** -0.5)).to(dtype), state


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    state: Tensor | None = None,
    starts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if starts is not None:
        alone = functools.partial(causal_conv1d, weight=weight, bias=bias, activation=activation)
        return _each_packed(alone, [x], state, starts)
    length, taps = x.shape[1], weight.shape[1]
    inputs = F.pad(x, (0, 0, taps - 1, 0)) if state is None else torch.cat([state, x], 1)
    out = torch.stack([inputs[:, i : i + length] * weight[:, i] for i in range(taps)]).sum(0)
    if bias is not None:
        out = out + bias
    return out if activation is None else F.silu(out), inputs[:, length:]
