"""The adapters' attention on the stand-in, which needs lengths on the host that callers lack.

See the step ascend_models of .ci/run for what it needs.
"""

import pytest
import torch
import torch_npu  # noqa: F401
from attention_checks import int32
from test_compat_te_fl_attention import call, settings

import treadle
from treadle.compat import flash_attn, te_fl


def assert_as_on_the_cpu(function, *tensors):
    expected = function(*(each.clone() for each in tensors))
    treadle.reset_call_counts()
    got = function(*(each.to("npu") for each in tensors))
    assert {device for _, device, _ in treadle.call_counts()} == {"ascend"}
    torch.testing.assert_close([each.cpu() for each in got], expected, rtol=1e-4, atol=1e-4)


def test_flash_attn_over_packed_sequences():
    def attend(q, k, v, starts):
        return [flash_attn.flash_attn_varlen_func(q, k, v, starts, starts, 5, 5, causal=True)]

    assert_as_on_the_cpu(attend, *torch.randn(3, 8, 2, 16), int32([0, 3, 8], "cpu"))


@pytest.mark.parametrize("causal", [False, True])
def test_flash_attn_over_a_cache(causal):
    def attend(q, k, v, k_cache, v_cache, lengths):
        options = {"cache_seqlens": lengths, "causal": causal}
        return [flash_attn.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, **options), k_cache]

    new, caches = torch.randn(3, 2, 2, 2, 16), torch.randn(2, 2, 16, 2, 16)
    assert_as_on_the_cpu(attend, *new, *caches, int32([3, 9], "cpu"))


def te_step(given, q, k, v, d_o, starts):
    given = given | {"q": q, "k": k, "v": v, "cu_seqlens_q": starts, "cu_seqlens_kv": starts}
    out, *saved = call(te_fl.fused_attn_fwd, **given)
    return [out, *call(te_fl.fused_attn_bwd, **given, o=out, d_o=d_o, aux_ctx_tensors=saved)[:3]]


@pytest.mark.parametrize(("layout", "tokens"), [("THD_THD_THD", [8]), ("BSHD_BSHD_BSHD", [2, 6])])
def test_transformer_engine_over_packed_or_padded_sequences(layout, tokens):
    given = settings(layout, "PADDING_CAUSAL")
    tensors = *torch.randn(4, *tokens, 2, 16), int32([0, 3, 8], "cpu")
    assert_as_on_the_cpu(lambda *moved: te_step(given, *moved), *tensors)


def test_a_deterministic_backward_is_refused():
    q = torch.randn(1, 8, 2, 16).to("npu")
    with pytest.raises(NotImplementedError, match="deterministic backward on an NPU"):
        te_step(settings(deterministic=True), q, q, q, q, int32([0, 8], "npu"))
    with pytest.raises(NotImplementedError, match="deterministic backward on an NPU"):
        flash_attn.flash_attn_func(q.requires_grad_(), q, q, deterministic=True)
