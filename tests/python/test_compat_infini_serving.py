"""The functions of `treadle.compat.infini_ops` for attention, routing, tokens and int8 products."""

import math

import pytest
import torch
import torch.nn.functional as F
from attention_checks import int32, starts_of

import treadle
from treadle.bench import formulas
from treadle.compat import infini_ops as ops

INF, NAN = math.inf, math.nan
UNSET = 77


def close(got, expected):
    torch.testing.assert_close(got.double(), expected.double(), rtol=1e-4, atol=1e-4)


def unset(device, *shape, dtype=torch.float32):
    return torch.full(shape, UNSET, dtype=dtype, device=device)


def attended(q, k, v, causal=False, left=math.inf, scale=None):
    """One sequence's result, and its log-sum-exp as [heads, S]."""
    ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))
    seen = (ahead >= -left) & (ahead <= (0 if causal else math.inf))
    scores = formulas.attention_scores(q, k, seen.to(q.device), scale, None)
    return formulas.weighted_values(scores, v), scores.logsumexp(-1)


VARLEN = {"dropout_p": 0.0, "causal": True, "window_size": (-1, -1), "softcap": 0.0}
VARLEN |= {"deterministic": False, "return_attn_probs": False}
KVCACHE = {"causal": True, "window_size": (-1, -1), "softcap": 0.0, "rotary_interleaved": True}
KVCACHE |= {"num_splits": 0, "return_softmax_lse": False}


def test_varlen_attention_in_both_forms(random, device):
    queries, keys = [3, 5], [4, 7]
    q, k, v, out, lse = random(8, 4, 16), *random(2, 11, 2, 16), random(8, 4, 16), random(4, 8)
    tensors = q, k, v, starts_of(queries, device), starts_of(keys, device)
    pieces = list(zip(q.split(queries), k.split(keys), v.split(keys), strict=True))
    assert ops.flash_attn_varlen_func(*tensors, 5, 7, out) is None
    close(out, torch.cat([attended(*each)[0] for each in pieces]))

    options = 0.0, 0.3, True, (2, 0), 0.0, False, True
    ops.flash_attn_varlen_func(*tensors, None, None, 5, 7, *options, out, lse, random(0))
    outs, lses = zip(*(attended(*each, True, 2, 0.3) for each in pieces), strict=True)
    close(out, torch.cat(outs))
    close(lse, torch.cat(lses, 1))


def test_cached_attention_in_both_forms(random, device):
    q, out, lse = random(2, 3, 4, 16), random(2, 3, 4, 16), random(2, 4, 3)
    caches, new = random(2, 2, 9, 2, 16), random(2, 2, 3, 2, 16)
    ops.flash_attn_with_kvcache(q, *caches, out)
    close(out, torch.stack([attended(q[row], *caches[:, row])[0] for row in (0, 1)]))

    options = 0.3, True, (4, 0), 0.0, True, 1, True
    lengths = int32([2, 6], device)
    ops.flash_attn_with_kvcache(
        q, *caches, *new, None, None, lengths, None, None, None, None, *options, out, lse
    )
    for row, end in enumerate((5, 9)):
        assert torch.equal(caches[:, row, end - 3 : end], new[:, row])
        expected = attended(q[row], *caches[:, row, :end], True, 4, 0.3)
        close(out[row], expected[0])
        close(lse[row], expected[1])


def test_optional_arguments_may_be_left_out_among_keywords(random, device):
    q, out, pages = random(1, 1, 4, 16), random(1, 1, 4, 16), random(2, 3, 4, 2, 16)
    table = int32([[2, 0]], device)
    ops.flash_attn_with_kvcache(q, *pages, cache_seqlens=6, block_table=table, out=out, **KVCACHE)
    close(out[0], attended(q[0], *pages[:, [2, 0]].flatten(1, 2)[:, :6])[0])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"alibi_slopes": torch.ones(2)}, NotImplementedError, "alibi_slopes"),
        ({"dropout_p": 0.1}, NotImplementedError, "dropout_p"),
        ({"causal": False, "window_size": (1, 1)}, NotImplementedError, "window_size"),
        ({"return_attn_probs": True}, ValueError, "expected softmax_lse if"),
        ({"softmax_lse": torch.ones(2, 4)}, ValueError, "expected softmax_lse if"),
        ({"v": torch.ones(4, 2, 16)}, ValueError, r"out has shape \[4, 2, 8\]"),
        ({"k": None}, TypeError, "k is of type NoneType"),
        ({"sinks": None}, TypeError, r"expected \(q, k, v, .*\) or \(q, k, v"),
    ],
)
def test_varlen_attention_refuses(changes, error, message):
    out = unset("cpu", 4, 2, 8)
    given = dict.fromkeys("qkv", torch.ones(4, 2, 8)) | {"max_seqlen_q": 4, "max_seqlen_k": 4}
    given |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), int32([0, 4], "cpu"))
    with pytest.raises(error, match=message):
        ops.flash_attn_varlen_func(**given | VARLEN | changes, out=out)
    assert out.eq(UNSET).all()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cache_seqlens": 1.5}, TypeError, "cache_seqlens is of type float"),
        ({"softcap": None}, TypeError, "softcap is of type NoneType; expected a number"),
        ({"num_splits": 2}, NotImplementedError, "num_splits"),
        ({"out": torch.ones(1, 1, 2, 8).half()}, TypeError, "out has dtype"),
        ({"out": torch.ones(8).expand(1, 1, 2, 8)}, ValueError, "overlaps itself"),
        ({"return_softmax_lse": True, "softmax_lse": torch.ones(1, 1, 2)}, ValueError, "has shape"),
    ],
)
def test_cached_attention_refuses_before_it_writes_the_cache(changes, error, message):
    caches, token = unset("cpu", 2, 1, 4, 2, 8), torch.ones(1, 1, 2, 8)
    given = {"cache_seqlens": 0, "out": token.clone()} | KVCACHE | changes
    with pytest.raises(error, match=message):
        ops.flash_attn_with_kvcache(token, *caches, token, token, **given)
    assert caches.eq(UNSET).all()


def test_reshape_and_cache_skips_negative_slots_and_spare_tokens(random, device):
    tokens, caches, scale = random(2, 4, 2, 8), random(2, 3, 2, 4, 8).transpose(2, 3), random(2)
    expected = caches.clone()
    expected[:, 1, 1], expected[:, 2, 3] = tokens[:, 0], tokens[:, 2]
    slots = torch.tensor([5, -1, 11], device=device)
    ops.reshape_and_cache_flash(*tokens, slots, scale, scale, "auto", *caches)
    assert torch.equal(caches, expected)
    with pytest.raises(NotImplementedError, match="kv_cache_dtype is 'fp8'"):
        ops.reshape_and_cache_flash(*tokens, slots, scale, scale, "fp8", *caches)
    with pytest.raises(TypeError, match="key_cache has dtype"):
        ops.reshape_and_cache_flash(*tokens, slots, scale, scale, "auto", *caches.half())


def choices(device, tokens, top_k, id_dtype=torch.int32):
    dtypes = torch.float32, id_dtype, torch.int32
    return [unset(device, tokens, top_k, dtype=dtype) for dtype in dtypes]


def first_best(keys, count):
    return keys.argsort(dim=-1, descending=True, stable=True)[:, :count]


@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64, torch.uint32], ids=str)
@pytest.mark.parametrize(("has_bias", "renormalize"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize("is_sigmoid", [False, True])
def test_topk(random, device, is_sigmoid, has_bias, renormalize, id_dtype):
    """A score that would be NaN is 0."""
    logits, bias = random(5, 8).bfloat16(), random(8) if has_bias else None
    logits[2, 6], logits[3] = NAN, -INF
    is_padding = torch.tensor([False, True, False, False, False], device=device)
    weights, ids, places = outputs = choices(device, 5, 3, id_dtype)
    if is_sigmoid:
        ops.topk_sigmoid(logits, bias, is_padding, renormalize, 2.5, *outputs)
    else:
        ops.topk_softmax(logits, bias, is_padding, renormalize, *outputs)

    scores = (logits.double().sigmoid() if is_sigmoid else logits.double().softmax(-1)).nan_to_num()
    best = first_best(scores + bias if has_bias else scores, 3)
    chosen = scores.gather(1, best)
    chosen = (chosen / chosen.sum(1, keepdim=True)).nan_to_num() if renormalize else chosen
    close(weights, chosen * (2.5 if is_sigmoid else 1))
    best[1] = 2**32 - 1 if id_dtype == torch.uint32 else -1
    assert ids.tolist() == best.tolist()
    assert places.tolist() == [[token, 5 + token, 10 + token] for token in range(5)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("scoring_func", "renormalize"), [(0, False), (1, True)])
def test_grouped_topk_ranks_rounded_scores(random, device, scoring_func, renormalize, dtype):
    logits, bias = random(40, 32).to(dtype), random(32) / 4
    weights, ids, _ = choices(device, 40, 5)
    ops.grouped_topk(logits, bias, 4, 2, 5, renormalize, 2.5, scoring_func, weights, ids)

    scores = logits.sigmoid() if scoring_func else logits
    keys = (scores + bias.to(dtype)).view(40, 4, 8)
    groups = first_best(keys.sort().values[..., -2:].sum(-1), 2)
    is_kept = F.one_hot(groups, 4).any(1)
    best = first_best(keys.where(is_kept[..., None], -INF).flatten(1), 5)
    chosen = scores.double().gather(1, best)
    assert ids.tolist() == best.tolist()
    close(weights, 2.5 * chosen / (chosen.sum(1, keepdim=True) if renormalize else 1))


def test_grouped_topk_passes_over_what_is_not_finite(device):
    rows = [[1, 2, 3, INF, 0.5, 0.25], [NAN] * 6, [0.5, 0, 0, INF, NAN, 7]]
    scores = torch.tensor(rows, device=device)
    weights, ids, _ = choices(device, 3, 2)
    ops.grouped_topk(scores, torch.zeros(6, device=device), 2, 1, 2, False, 2.0, 0, weights, ids)
    assert ids.tolist() == [[4, 5], [0, 1], [5, 0]]
    assert weights.tolist() == [[1, 0.5], [0.5, 0.5], [14, 1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((3, 1, 2, True, 1.0, 0), "num_expert_group is 3"),
        ((8, 2, 2, True, 1.0, 0), "num_expert_group is 8"),
        ((2, 3, 2, True, 1.0, 0), "topk_group is 3"),
        ((4, 1, 3, True, 1.0, 0), "topk is 3"),
        ((2, 1, 3, True, 1.0, 0), "topk_values has shape"),
        ((2, 1, 2, True, 1.0, 2), "scoring_func is 2"),
    ],
)
def test_grouped_topk_refuses(options, message):
    outputs = choices("cpu", 1, 2)[:2]
    with pytest.raises(ValueError, match=message):
        ops.grouped_topk(torch.ones(1, 8), torch.ones(8), *options, *outputs)
    assert all(each.eq(UNSET).all() for each in outputs)


def test_routing_takes_no_tokens_but_needs_enough_experts(device):
    logits, outputs = torch.ones(0, 4, device=device), choices(device, 0, 2)
    ops.topk_softmax(logits, None, None, True, *outputs)
    ops.topk_sigmoid(logits, None, None, True, 1.0, *outputs)
    ops.grouped_topk(logits, logits.new_ones(4), 2, 1, 2, True, 1.0, 1, *outputs[:2])
    with pytest.raises(ValueError, match="have 5 columns; expected 1 to 4"):
        ops.topk_softmax(logits, None, None, True, *choices(device, 0, 5))


def drawn(logits, top_k=0, top_p=1.0, rows=2000, **changes):
    """The filters stay on the CPU, as in InfiniOps' tests."""
    out = unset(logits.device, rows, dtype=torch.int32)
    given = {"filter_apply_order": "top_k_first", "deterministic": True, "check_nan": False}
    filters = torch.full((rows,), top_k), torch.full((rows,), top_p, dtype=torch.float64)
    ops.top_k_top_p_sampling_from_logits(
        logits.expand(rows, -1) if logits.dim() == 1 else logits,
        *filters,
        out=out,
        **given | changes,
    )
    return out


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"), [(3, 1.0, 3), (99, 0.6, 2), (2, 0.55, 1), (-1, 0.0, 4), (0, 7.0, 4)]
)
def test_sampling_follows_the_filtered_distribution(device, top_k, top_p, kept):
    shares = torch.tensor([0.4, 0.3, 0.2, 0.1], device=device)
    found = drawn(shares.log(), top_k, top_p, seed=1).bincount() / 2000
    torch.testing.assert_close(found, shares[:kept] / shares[:kept].sum(), rtol=0, atol=0.04)


def test_a_top_k_of_one_draws_nothing_even_among_equal_logits(device):
    assert drawn(torch.tensor([0.0, 2, 1, 2], device=device), 1, rows=64).eq(1).all()


def test_sampling_follows_its_seed_and_offset(device):
    logits = torch.zeros(50, device=device)
    first = drawn(logits, seed=1, offset=5)
    assert torch.equal(first[2:], drawn(logits, seed=1, offset=7)[:-2])
    assert not torch.equal(first, drawn(logits, seed=2, offset=5))
    assert not torch.equal(drawn(logits), drawn(logits))


def test_sampling_takes_the_rows_that_indices_name(device):
    logits, indices = 99 * torch.eye(3, device=device), int32([2, 2, 0, 1], device)
    assert torch.equal(drawn(logits, rows=4, indices=indices), indices)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"filter_apply_order": "joint"}, NotImplementedError, "'joint'"),
        ({"seed": 1.5}, TypeError, "seed is of type float; expected an integer"),
        ({"offset": -1}, ValueError, "offset is -1"),
        ({"check_nan": True}, ValueError, "holds NaN"),
        ({"indices": int32([0], "cpu")}, ValueError, "top_k has shape"),
    ],
)
def test_sampling_refuses(changes, error, message):
    with pytest.raises(error, match=message):
        drawn(torch.tensor([0, NAN]), **changes)


@pytest.mark.parametrize("options", [(), (-1, True, True), (0, None, 2.0, False, False)])
def test_embedding(random, device, options):
    ids, out = int32([[0, 4], [4, 1]], device), random(2, 2, 8)
    weight = torch.nn.Parameter(random(5, 8))
    ops.embedding(ids, weight, *options, out)
    assert torch.equal(out, weight[ids]) and not out.requires_grad


@pytest.mark.parametrize("norm_type", [1.0, 2.0, INF])
def test_embedding_shrinks_the_rows_that_it_reads(random, device, norm_type):
    ids, weight, out = int32([3, 1, 3, 2], device), 3 * random(5, 8), random(4, 8)
    weight[2] /= 100
    expected = weight.to("cpu", copy=True)  # On CUDA, torch is wrong for the infinite norm.
    ops.embedding(ids, weight, None, 1.5, norm_type, False, False, out)
    close(out.cpu(), F.embedding(ids.cpu(), expected, max_norm=1.5, norm_type=norm_type))
    close(weight.cpu(), expected)


def test_embedding_refuses_a_bad_norm_before_it_writes():
    out = unset("cpu", 1, 8)
    with pytest.raises(TypeError, match="norm_type is of type NoneType"):
        ops.embedding(int32([0], "cpu"), torch.ones(3, 8), None, 1.0, None, False, False, out)
    assert out.eq(UNSET).all()


def test_a_bad_id_shrinks_no_row(device):
    weight, out = unset(device, 3, 8), unset(device, 2, 8)
    arguments = int32([-1, 3], device), weight, None, 1.0, 2.0, False, False, out
    if device == "cpu":
        with pytest.raises(ValueError, match="ids"):
            ops.embedding(*arguments)
    else:
        ops.embedding(*arguments)
        assert out.isnan().all()
    assert weight.eq(UNSET).all()
    with pytest.raises(ValueError, match="padding_idx is 3"):
        ops.embedding(*arguments[:2], 3, False, False, out)


@pytest.mark.parametrize("rows", [3, 200])
@pytest.mark.parametrize("is_per_row", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_scaled_mm_rounds_once(random, device, dtype, is_per_row, rows):
    a = torch.randint(-128, 128, (rows, 512), dtype=torch.int8, device=device)
    b = torch.randint(-128, 128, (48, 512), dtype=torch.int8, device=device).T
    scales = (random(rows, 1), random(1, 48)) if is_per_row else (random(1), random())
    scales = [each / 100 for each in scales]
    bias, out = random(48).to(dtype) if is_per_row else None, random(rows, 64).to(dtype)[:, :48]
    ops.cutlass_scaled_mm(a, b, *scales, bias, dtype, out)
    expected = a.double() @ b.double() * scales[0] * scales[1] + (bias if is_per_row else 0)
    torch.testing.assert_close(out.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": torch.ones(2, 16)}, TypeError, "a has dtype"),
        ({"out_dtype": torch.bfloat16}, TypeError, "out has dtype"),
        ({"scale_a": torch.ones(2)}, ValueError, r"scale_a has shape \[2\]; expected \[2, 1\]"),
        ({"bias": torch.ones(1).half()}, ValueError, "bias has shape"),
    ],
)
def test_scaled_mm_refuses(changes, error, message):
    codes, out = torch.ones(2, 16, dtype=torch.int8), unset("cpu", 2, 2, dtype=torch.float16)
    given = {"a": codes, "b": codes.T, "scale_a": torch.ones(1), "scale_b": torch.ones(1)}
    with pytest.raises(error, match=message):
        ops.cutlass_scaled_mm(**given | {"out_dtype": out.dtype} | changes, out=out)
    assert out.eq(UNSET).all()


def test_autocast_changes_nothing(random, device):
    q, caches, outs = random(1, 2, 2, 8), random(2, 1, 5, 2, 8), random(2, 1, 2, 2, 8)
    ops.flash_attn_with_kvcache(q, *caches, outs[0])
    with torch.autocast(device, torch.bfloat16):
        ops.flash_attn_with_kvcache(q, *caches, outs[1])
    assert torch.equal(*outs)


def test_a_descriptor_runs_each_active_index_on_its_provider(random, device):
    arguments = random(2, 8), None, None, True, *choices(device, 2, 3)
    descriptor, providers = ops.TopkSoftmax(*arguments), treadle.providers("route", device)
    assert descriptor.active_implementation_indices(device) == list(range(len(providers)))
    for index, provider in enumerate(providers):
        treadle.reset_call_counts()
        descriptor(*arguments, implementation_index=index)
        assert treadle.call_counts() == {("route", device, provider): 1}
    with pytest.raises(ValueError, match="implementation_index is 16"):
        descriptor(*arguments, implementation_index=16)


@pytest.mark.gpu
def test_every_step_runs_on_the_given_stream():
    logits, outputs = torch.arange(8.0, device="cuda")[None], choices("cuda", 1, 2)
    ops.topk_softmax(logits, None, None, True, *choices("cuda", 1, 2))
    graph, capturing, other = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=capturing), torch.cuda.stream(other):
        ops.topk_softmax(logits, None, None, True, *outputs, stream=capturing.cuda_stream)
    assert all(each.eq(UNSET).all() for each in outputs)
    graph.replay()
    assert outputs[1].tolist() == [[7, 6]] and outputs[2].tolist() == [[0, 1]]
