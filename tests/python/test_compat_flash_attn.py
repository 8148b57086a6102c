"""`treadle.compat.flash_attn`, against masks and rotations written from flash-attn's manual."""

import importlib.util
import math
import sys

import pytest
import torch
from attention_checks import NAN, int32, random_heads, starts_of

import treadle
from treadle.bench import formulas
from treadle.compat.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    install,
)

F32 = torch.float32
MASKS = {
    "full": {},
    "causal": {"causal": True},
    "window": {"window_size": (2, 0)},
    "own_key": {"window_size": (0, 0)},
    "causal_overrides_the_right": {"causal": True, "window_size": (3, 4), "softcap": 2.0},
    "wider_than_the_sequence": {"window_size": (99, 99), "softmax_scale": 0.3},
}
with_each_mask = pytest.mark.parametrize("options", MASKS.values(), ids=MASKS)


def expected_of(q, k, v, causal=False, window_size=(-1, -1), softcap=None, softmax_scale=None):
    """One sequence's result, and its log-sum-exp as [heads, S]."""
    left, right = (math.inf if side < 0 else side for side in window_size)
    ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))
    seen = (ahead >= -left) & (ahead <= (0 if causal else right))
    scores = formulas.attention_scores(q, k, seen.to(q.device), softmax_scale, softcap)
    return formulas.weighted_values(scores, v), scores.logsumexp(-1)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@with_each_mask
def test_a_batch_and_its_gradients(options, device):
    *inputs, grad_out = random_heads(device, F32, [2, 5], [2, 8])
    inputs = [each.requires_grad_() for each in inputs]
    out, lse, probs = flash_attn_func(*inputs, return_attn_probs=True, **options)
    rows = [expected_of(*row, **options) for row in zip(*inputs, strict=True)]
    expected = [torch.stack(each) for each in zip(*rows, strict=True)]
    assert_close([out, lse], expected)
    assert probs.numel() == 0 and torch.equal(flash_attn_func(*inputs, **options), out)
    assert_close(*(torch.autograd.grad(each, inputs, grad_out) for each in (out, expected[0])))


def test_a_query_with_no_key_has_a_log_sum_exp_of_plus_infinity(device):
    *inputs, _ = random_heads(device, F32, [1, 2], [1, 1])
    out, lse, _ = flash_attn_func(*inputs, causal=True, return_attn_probs=True)
    assert not out[0, 0].any() and lse[0, :, 0].eq(math.inf).all() and lse[0, :, 1].isfinite().all()


@with_each_mask
@pytest.mark.parametrize("form", ["packed", "paged", "paged_with_gradients"])
def test_packed_sequences(options, form, device):
    queries, keys = [3, 1, 6], [7, 4, 6]
    q, k, v, grad_out = random_heads(device, F32, [sum(queries)], [sum(keys)])
    q.requires_grad_(form != "paged")
    pieces = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
    expected = torch.cat([expected_of(*each, **options)[0] for each in pieces])
    table = None
    if form != "packed":
        table = int32([[4, 1], [0, -1], [3, 2]], device)
        slots = [*range(16, 20), *range(4, 7), *range(4), *range(12, 16), 8, 9]
        caches = torch.full((2, 20, 2, 64), NAN, device=device)
        caches[:, slots] = torch.stack((k, v))
        k, v = caches.unflatten(1, (5, 4))
    offsets = starts_of(queries, device), starts_of(keys, device)
    out = flash_attn_varlen_func(q, k, v, *offsets, 6, 7, block_table=table, **options)
    assert_close(out, expected)
    if q.requires_grad:
        assert_close(*(torch.autograd.grad(each, q, grad_out) for each in (out, expected)))


def rotated(heads, positions, angles, interleaved):
    pairs, out = angles.shape[1], heads.clone()
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    turn = torch.polar(torch.ones_like(angles), angles)[positions, None]
    turned = torch.complex(heads[..., first], heads[..., second]) * turn
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


@pytest.mark.parametrize("mask", ["full", "causal", "window"])
@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("form", ["plain", "rows", "paged", "leftpad", "lse", "gptj", "neox"])
def test_a_cache_is_extended_and_attended_to(form, queries, mask, device):
    q, k, v, _ = random_heads(device, F32, [2, queries], [2, queries])
    old, lengths = torch.randn(2, 2, 12, 2, 64, device=device), [7, 3]
    rows = [2, 0] if form in ("rows", "paged") else [0, 1]
    firsts = [2, 1] if form == "leftpad" else [0, 0]
    caches = torch.full((2, 3, 12, 2, 64), NAN, device=device)
    for i, row in enumerate(rows):
        caches[:, row, firsts[i] : lengths[i]] = old[:, i, firsts[i] : lengths[i]]
    angles = torch.randn(12, 16, device=device)
    tables = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    options = {
        "rows": {"cache_batch_idx": int32(rows, device)},
        "paged": {"block_table": int32([[6, 7, 8], [0, 1, 2]], device)},
        "leftpad": {"cache_leftpad": int32(firsts, device)},
        "lse": {"return_softmax_lse": True},
        "gptj": tables,
        "neox": tables | {"rotary_interleaved": False},
    }.get(form, {})
    given = caches.view(2, 9, 4, 2, 64) if form == "paged" else caches
    options |= MASKS[mask] | {"cache_seqlens": int32(lengths, device)}
    result = flash_attn_with_kvcache(q, *given, k, v, **options)

    assert options["cache_seqlens"].tolist() == lengths
    for i, row in enumerate(rows):
        query, key = q[i], k[i]
        if form in ("gptj", "neox"):
            steps = torch.arange(queries)
            key = rotated(key, lengths[i] + steps, angles, form == "gptj")
            query = rotated(query, lengths[i] + steps * (mask != "full"), angles, form == "gptj")
        held = torch.cat((old[:, i, firsts[i] : lengths[i]], torch.stack((key, v[i]))), 1)
        assert_close(caches[:, row, firsts[i] : lengths[i] + queries], held)
        assert caches[:, row, lengths[i] + queries :].isnan().all()
        out, lse = expected_of(query, *held, **MASKS[mask])
        if form == "lse":
            assert_close([each[i] for each in result], [out, lse])
        else:
            assert_close(result[i], out)


@pytest.mark.parametrize("length", [None, 5])
def test_decoding_reads_the_cache_where_it_lies(length, device):
    q, k, v, _ = random_heads(device, F32, [2, 1], [2, 9])
    treadle.reset_call_counts()
    out = flash_attn_with_kvcache(q.requires_grad_(), k, v, cache_seqlens=length)
    assert [op for op, *_ in treadle.call_counts()] == ["paged_attention"]
    assert_close(out, formulas.attention(q, k[:, :length], v[:, :length]))


@pytest.mark.parametrize(
    "options",
    [
        {"dropout_p": 0.1},
        {"alibi_slopes": torch.ones(4)},
        {"window_size": (2, 2)},
        {"window_size": (2, -1)},
        {"window_size": (-1, 3)},
    ],
    ids=str,
)
def test_an_option_that_treadle_lacks_is_refused(options):
    q, k, v, _ = random_heads("cpu", F32, [1, 5], [1, 5])
    starts = starts_of([5], "cpu")
    with pytest.raises(NotImplementedError, match=next(iter(options))):
        flash_attn_func(q, k, v, **options)
    with pytest.raises(NotImplementedError, match=next(iter(options))):
        flash_attn_varlen_func(q[0], k[0], v[0], starts, starts, 5, 5, **options)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"num_splits": 2}, "no num_splits"),
        ({"alibi_slopes": torch.ones(4)}, "no alibi_slopes"),
        ({"window_size": (1, 1)}, "without causal"),
        ({"v": None}, "both k and v"),
        ({"cache_seqlens": None}, "cache_seqlens with k and v"),
        ({"cache_seqlens": 6}, "a new token at 8"),
        ({"cache_seqlens": torch.tensor([0, 0])}, "expected int32"),
        ({"cache_batch_idx": int32([0], "cpu")}, "a row for each"),
        ({"cache_leftpad": int32([0], "cpu")}, "a row for each"),
        ({"rotary_cos": torch.ones(8, 8)}, "both rotary tables"),
        ({"q": torch.ones(2, 3, 4, 32)}, "one head size"),
        ({"q": torch.ones(2, 4, 64)}, "expected 4 axes"),
        ({"q": torch.ones(2, 3, 4, 64).double()}, "q in float16"),
        ({"v": torch.ones(3, 2, 2, 64)}, "v of k's batch and length"),
        ({"softmax_scale": NAN}, "a finite softmax_scale"),
        ({"softmax_scale": 1e300}, "a finite softmax_scale"),
        ({"softcap": 1e-40}, "a softcap of 0"),
        ({"cache_leftpad": int32([0, 4], "cpu")}, "cache_leftpad holds 4"),
        ({"cache_leftpad": int32([0, -1], "cpu")}, "cache_leftpad holds -1"),
        ({"cache_batch_idx": int32([0, -1], "cpu")}, "page or row -1"),
        ({"cache_seqlens": 8, "block_table": int32([[0, 1], [5, 0]], "cpu")}, "page or row 5"),
        ({"k": None, "v": None, "cache_seqlens": 9}, "has 9 keys"),
        (
            {"k": None, "v": None, "cache_seqlens": 1, "cache_batch_idx": int32([0, 2], "cpu")},
            "row 2",
        ),
    ],
)
@pytest.mark.parametrize("causal", [False, True])
def test_a_bad_call_leaves_the_cache_alone(changed, message, causal):
    if "window_size" not in changed:
        changed = changed | {"causal": causal}
    q, k, v, _ = random_heads("cpu", F32, [2, 3], [2, 3])
    caches = torch.zeros(2, 2, 8, 2, 64)
    arguments = {"q": q, "k_cache": caches[0], "v_cache": caches[1], "k": k, "v": v}
    with pytest.raises((ValueError, NotImplementedError), match=message):
        flash_attn_with_kvcache(**arguments | {"cache_seqlens": 0} | changed)
    assert not caches.any()


def test_only_the_pages_that_a_query_sees_must_exist():
    q, k, v, _ = random_heads("cpu", F32, [2], [8])
    pages = [each.unflatten(0, (4, 2)) for each in (k, v)]
    arguments = (q.requires_grad_(), *pages, starts_of([2], "cpu"), starts_of([8], "cpu"), 2, 8)
    table = int32([[9, 9, 2, 3, 9]], "cpu")
    out = flash_attn_varlen_func(*arguments, window_size=(2, 0), block_table=table)
    assert_close(out, expected_of(q, k, v, window_size=(2, 0))[0])
    with pytest.raises(ValueError, match="page or row 9"):
        flash_attn_varlen_func(*arguments, window_size=(3, 0), block_table=table)


def test_install_serves_the_imports(monkeypatch):
    for name in ("flash_attn", "flash_attn.flash_attn_interface"):
        monkeypatch.setitem(sys.modules, name, None)  # So that it is removed afterwards.
    install()
    import flash_attn.flash_attn_interface
    from flash_attn.flash_attn_interface import flash_attn_varlen_func as imported

    assert flash_attn.flash_attn_func is flash_attn_func
    assert flash_attn.flash_attn_interface.flash_attn_varlen_func is imported
    assert imported is flash_attn_varlen_func
    # transformers asks this as it loads, and a module with no spec would raise.
    assert importlib.util.find_spec("flash_attn")


@pytest.mark.parametrize(("num_splits", "op"), [(0, "paged_attention"), (1, "attention")])
def test_one_split_takes_the_operator_that_never_splits_keys(num_splits, op, device):
    q, k, v, _ = random_heads(device, F32, [1, 1], [1, 9])
    treadle.reset_call_counts()
    out = flash_attn_with_kvcache(q, k, v, cache_seqlens=7, num_splits=num_splits)
    assert [name for name, _, _ in treadle.call_counts()] == [op]
    assert_close(out[0], expected_of(q[0], k[0, :7], v[0, :7])[0])
