"""The fused attention of `treadle.compat.te_fl`, called as the host calls it."""

import inspect
import math
import sys
from types import SimpleNamespace

import pytest
import torch
from attention_checks import int32, starts_of

from treadle.bench import formulas
from treadle.compat import te_fl

HEADS, KV_HEADS, WIDTH, SCALE = 4, 2, 16, 0.3
BF16_CODE, F32_CODE = 6, 4


def member(name):
    return SimpleNamespace(name=f"NVTE_{name}")


def call(function, **given):
    """The host passes every argument, by position."""
    return function(*(given.get(name) for name in inspect.signature(function).parameters))


def settings(layout="BSHD_BSHD_BSHD", mask="CAUSAL", left=-1, softmax="VANILLA", **others):
    return {
        "qkv_layout": member(layout),
        "bias_type": member("NO_BIAS"),
        "attn_mask_type": member(f"{mask}_MASK"),
        "softmax_type": member(f"{softmax}_SOFTMAX"),
        "window_size": (left, 0 if "CAUSAL" in mask else -1),
        "attn_scale": SCALE,
        "p_dropout": 0.0,
        "max_seqlen_q": 8,
        "max_seqlen_kv": 8,
    } | others


def expected_of(q, k, v, mask, left, sinks):
    """One sequence's result and log-sum-exp."""
    diagonal = len(k) - len(q) if "BOTTOM_RIGHT" in mask else 0
    ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None] - diagonal
    seen = ahead <= (0 if "CAUSAL" in mask else math.inf)
    seen &= ahead >= (-math.inf if left < 0 else -left)
    scores = formulas.attention_scores(q, k, seen.to(q.device), SCALE, None)
    lse = scores.logsumexp(-1)
    total = lse if sinks is None else lse.logaddexp(sinks.view(-1, 1))
    return formulas.weighted_values(scores, v) * (lse - total).exp().T[..., None], total


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("softmax", ["VANILLA", "LEARNABLE"])
@pytest.mark.parametrize(
    ("layout", "mask", "left", "queries", "keys", "rooms"),
    [
        ("BSHD_BSHD_BSHD", "CAUSAL", -1, [6, 6], [6, 6], (6, 6)),
        ("SBHD_SB2HD", "CAUSAL", 2, [6, 6], [6, 6], (6, 6)),
        ("SBH3D", "NO", -1, [3, 3], [7, 7], (3, 7)),
        ("BS3HD", "CAUSAL_BOTTOM_RIGHT", 0, [3, 3], [7, 7], (3, 7)),
        ("BSHD_BSHD_BSHD", "PADDING", -1, [2, 5, 4], [7, 1, 3], (5, 7)),
        ("SBHD_SBHD_SBHD", "PADDING_CAUSAL", 3, [2, 6, 4], [2, 6, 4], (6, 6)),
        ("BSHD_BSH2D", "PADDING_CAUSAL_BOTTOM_RIGHT", -1, [2, 5, 1], [7, 5, 3], (5, 7)),
        ("THD_THD_THD", "PADDING_CAUSAL", -1, [2, 6, 4], [2, 6, 4], None),
        ("T3HD", "PADDING", -1, [2, 5, 4], [7, 1, 3], (6, 8)),
    ],
)
def test_results_and_gradients(device, layout, mask, left, queries, keys, rooms, softmax, dtype):
    """Each sequence has `rooms` places for its queries and its keys, and NaN in those left over."""
    is_packed = layout.startswith("T")

    def sequences(lengths, heads):
        rows = torch.randn(sum(lengths), heads, WIDTH, device=device).to(dtype).double()
        return [each.requires_grad_() for each in rows.split(lengths)]

    def hosts(pieces, side, filler=math.nan):
        if rooms is not None:
            gaps = [(0, 0, 0, 0, 0, rooms[side] - len(each)) for each in pieces]
            pad = torch.nn.functional.pad
            pieces = [pad(*each, value=filler) for each in zip(pieces, gaps, strict=True)]
        axis = 1 if layout.startswith("S") else 0
        return (torch.cat(pieces) if is_packed else torch.stack(pieces, axis)).detach()

    q, d_o = sequences(queries, HEADS), sequences(queries, HEADS)
    k, v = sequences(keys, KV_HEADS), sequences(keys, KV_HEADS)
    sinks = None
    if softmax == "LEARNABLE":
        sinks = torch.randn(1, HEADS, 1, 1, device=device, requires_grad=True)
    rows = [expected_of(*each, mask, left, sinks) for each in zip(q, k, v, strict=True)]
    outs = [out for out, _ in rows]

    given = settings(layout, mask, left, softmax, softmax_offset=sinks)
    for side, (suffix, lengths) in enumerate((("q", queries), ("kv", keys))):
        given[f"cu_seqlens_{suffix}"] = starts_of(lengths, device)
        if is_packed and rooms is not None:
            given[f"cu_seqlens_{suffix}_padded"] = starts_of([rooms[side]] * len(lengths), device)
    inputs = {"q": (q, 0), "k": (k, 1), "v": (v, 1)}
    given |= {name: hosts(*each).to(dtype) for name, each in inputs.items()}
    out, *saved = call(te_fl.fused_attn_fwd, **given)
    given |= {"o": out, "d_o": hosts(d_o, 0).to(dtype), "aux_ctx_tensors": saved}
    *grads, grad_bias, grad_sinks = call(te_fl.fused_attn_bwd, **given)

    def close(got, expected):
        tolerance = 1e-4 if dtype == torch.float32 else 4e-2
        torch.testing.assert_close(got.double(), expected.double(), rtol=tolerance, atol=tolerance)

    torch.autograd.backward(outs, d_o)
    assert out.is_contiguous() and out.dtype == dtype and grad_bias is None
    close(out, hosts(outs, 0, 0.0))
    first_lse = saved[0][: queries[0], :, 0].T if is_packed else saved[0][0, :, : queries[0], 0]
    close(first_lse, rows[0][1])
    for got, (pieces, side) in zip(grads, inputs.values(), strict=True):
        close(got, hosts([each.grad for each in pieces], side, 0.0))
    if sinks is None:
        assert grad_sinks is None
    else:
        close(grad_sinks, sinks.grad)


LACKING = {
    "dropout": {"p_dropout": 0.1},
    "a bias": {"bias_type": member("ALIBI")},
    "an arbitrary mask": {"mask": "ARBITRARY"},
    "not causal": {"mask": "NO", "left": 2},
    "NVTE_Paged_KV": {"layout": "Paged_KV_BSHD_BSHD_BSHD"},
    "NVTE_THD_BSHD_BSHD": {"layout": "THD_BSHD_BSHD"},
    "return_max_logit": {"return_max_logit": True},
}


@pytest.fixture
def backend_for(monkeypatch):
    backends = SimpleNamespace(NVTE_No_Backend="none", NVTE_F16_arbitrary_seqlen="fused")
    host = SimpleNamespace(NVTE_Fused_Attn_Backend=backends)
    monkeypatch.setitem(sys.modules, "transformer_engine.plugin.core.ops", host)
    monkeypatch.delenv("TE_FL_STRICT", raising=False)

    def ask(**changes):
        given = {"is_training": True, "q_dtype": BF16_CODE, "kv_dtype": BF16_CODE}
        given |= {"head_dim_qk": 192, "head_dim_v": 128} | settings(**changes)
        given["window_size_left"], given["window_size_right"] = given["window_size"]
        return call(te_fl.get_fused_attn_backend, **given)

    return ask


def test_what_is_served_is_claimed(backend_for):
    assert backend_for() == backend_for(left=3, softmax="OFF_BY_ONE") == "fused"
    assert backend_for(mask="CAUSAL_BOTTOM_RIGHT", max_seqlen_kv=9) == "fused"
    assert backend_for(p_dropout=0.1, is_training=False) == "fused"


@pytest.mark.parametrize(
    ("reason", "changes"),
    [
        *LACKING.items(),
        ("top left", {"max_seqlen_kv": 9}),
        ("dtype", {"q_dtype": F32_CODE, "kv_dtype": F32_CODE}),
        ("head sizes", {"head_dim_qk": 512}),
    ],
)
def test_the_rest_is_left_to_the_host(backend_for, monkeypatch, reason, changes):
    with pytest.raises(NotImplementedError, match=reason):
        backend_for(**changes)
    monkeypatch.setenv("TE_FL_STRICT", "0")
    assert backend_for(**changes) == "none"


@pytest.mark.parametrize(
    ("reason", "changes"),
    [
        *LACKING.items(),
        ("top left", {"mask": "PADDING_CAUSAL", "cu_seqlens_kv": int32([0, 7], "cpu")}),
        ("quantizer", {"s_quantizer": object()}),
        ("scale of 0", {"attn_scale": 0.0}),
    ],
)
def test_the_forward_refuses_what_it_lacks(reason, changes):
    given = dict.fromkeys("qkv", torch.ones(1, 8, 2, WIDTH))
    given |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), int32([0, 8], "cpu"))
    with pytest.raises(NotImplementedError, match=reason):
        call(te_fl.fused_attn_fwd, **given | settings(**changes))
