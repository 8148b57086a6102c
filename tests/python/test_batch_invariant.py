"""The policy `batch_invariant`: a token's bits do not depend on its batch."""

import copy
import os
import subprocess
import sys

import peft
import pytest
import torch
from tiny_models import assert_same_gradients, cache_keyword, make_ids, make_model

import treadle
from treadle._native import Operator

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
DTYPES = pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)


@pytest.fixture(autouse=True)
def invariant():
    treadle.set_policy(batch_invariant=True)
    yield
    treadle.set_policy()


def random(device, dtype, *shape):
    return torch.randn(shape).to(device, dtype)


def assert_rows_keep_their_bits(function, *batched):
    """Each kernel has its range of row counts."""
    whole = function(*batched)
    for count in (1, 2, 8, 9, 17, 64, 129, 300):
        first = int(torch.randint(len(batched[0]) - count, ()))
        part = function(*(each[first : first + count].clone() for each in batched))
        assert torch.equal(part, whole[first : first + count]), count


def many_rows(device):
    return 9000 if device == "cuda" else 320


def test_linear_fp8_on_the_cpu():
    weight = treadle.quantize(torch.randn(264, 1152), "fp8")
    assert_rows_keep_their_bits(
        lambda q, scale: treadle.linear_fp8(q, scale, weight, out_dtype=torch.float32),
        *treadle.rms_norm_fp8(torch.randn(320, 1152), None),
    )


@DTYPES
@pytest.mark.parametrize(("outputs", "inputs"), [(264, 1096), (7, 13)])
def test_products(device, dtype, outputs, inputs):
    x, addend = (random(device, dtype, many_rows(device), width) for width in (inputs, outputs))
    weight, up = (random(device, dtype, outputs, inputs) / inputs**0.5 for _ in range(2))
    bias, norm = random(device, dtype, outputs), random(device, dtype, inputs)

    def gated(x, **members):
        out = x.new_empty(len(x), outputs)
        Operator("gated_linear")(x, weight, up, out, **members)
        return out

    def listed(x):
        outs = [x.new_empty(len(x), outputs) for _ in range(2)]
        Operator("linear_list")([x, x], [weight, up], outs, [bias, bias], norm_weight=norm)
        return torch.cat(outs, 1)

    def added(x, addend):
        out = torch.empty_like(addend)
        Operator("gemm")(x, weight, addend, bias, out, beta=1.0, trans_b=True)
        return out

    assert_rows_keep_their_bits(lambda x: treadle.linear(x, weight, bias), x)
    assert_rows_keep_their_bits(added, x, addend)
    assert_rows_keep_their_bits(listed, x)
    assert_rows_keep_their_bits(gated, x)
    assert_rows_keep_their_bits(lambda x: gated(x, gelu=True, norm_weight=norm), x)


@pytest.mark.parametrize("format", ["int4", "int8", "fp8"])
def test_quantised_products(device, format):
    weight = treadle.quantize(random(device, BF16, 264, 1024), format)
    x = random(device, BF16, many_rows(device), 1024)
    assert_rows_keep_their_bits(lambda x: treadle.linear(x, weight), x)


@DTYPES
@pytest.mark.parametrize("width", [128, 1000, 5120])
def test_row_operators(device, dtype, width):
    x, other = (random(device, dtype, many_rows(device), width) for _ in range(2))
    weight = random(device, dtype, width)
    for function in (
        lambda x, _: treadle.rms_norm(x, weight),
        lambda x, other: treadle.add_rms_norm(x, other, weight)[0],
        lambda x, other: treadle.gated_rms_norm(x, other, weight),
        treadle.swiglu,
        treadle.geglu,
    ):
        assert_rows_keep_their_bits(function, x, other)


@DTYPES
def test_log_probabilities_and_losses(device, dtype):
    hidden = random(device, dtype, many_rows(device), 64)
    weight = random(device, dtype, 40000 if device == "cuda" else 4200, 64) / 4
    targets = torch.randint(len(weight), (len(hidden),)).to(device)
    for function in (
        lambda x, ids: torch.stack(treadle.linear_log_probs(x, weight, ids)[:2], 1),
        lambda x, ids: treadle.linear_cross_entropy(x, weight, ids, reduction="none"),
    ):
        assert_rows_keep_their_bits(function, hidden, targets)


@pytest.mark.parametrize(
    ("dtype", "width", "provider"),
    [(BF16, 128, None), (F16, 64, None), (BF16, 256, None), (F32, 24, None), (BF16, 64, "native")],
)
@pytest.mark.parametrize("options", [{}, {"window": 150, "softcap": 20.0}], ids=["plain", "window"])
def test_attention(device, dtype, width, provider, options):
    def attend(query, key, value, **layout):
        return treadle.attention(
            query, key, value, causal=True, provider=provider, **options, **layout
        )

    length, padding = 1700 if device == "cuda" else 330, 37
    query, key, value = (3 * random(device, dtype, 1, length, heads, width) for heads in (4, 2, 2))
    whole = attend(query, key, value)
    for first, end in ((0, 1), (0, 40), (200, 201), (171, 305), (length - 1, length)):
        part = attend(query[:, first:end], key[:, :end], value[:, :end])
        assert torch.equal(part, whole[:, first:end]), (first, end)
    padded = [torch.cat((each[:, -padding:], each), 1) for each in (query, key, value)]
    spans = torch.tensor([[padding, padding + length]] * 3, dtype=torch.int32, device=device)
    batch = attend(*(each.expand(3, -1, -1, -1).contiguous() for each in padded), key_spans=spans)
    assert torch.equal(batch[2:, padding:], whole)
    starts = torch.tensor([0, padding, padding + length], dtype=torch.int32, device=device)
    assert torch.equal(attend(*(x[0] for x in padded), query_starts=starts)[padding:], whole[0])


def assert_generates_the_bits_of_training(model, device, new_tokens):
    ids, padding = make_ids(device, batch=3, length=11), (0, 4, 9)
    mask = (torch.arange(11) >= torch.tensor(padding)[:, None]).long().to(device)
    options = {"return_dict_in_generate": True, "output_logits": True, "do_sample": True}
    result = model.eval().generate(ids, attention_mask=mask, max_new_tokens=new_tokens, **options)
    sequences = [row[skipped:] for row, skipped in zip(result.sequences, padding, strict=True)]
    positions = torch.cat([torch.arange(len(each)) for each in sequences]).to(device)
    packed = model.train()(
        torch.cat(sequences)[None], position_ids=positions[None], use_cache=False
    )
    assert packed.logits.requires_grad
    trained = packed.logits[0].split([len(each) for each in sequences])
    expected = torch.stack([each[-new_tokens - 1 : -1] for each in trained])
    assert torch.equal(torch.stack(result.logits, 1), expected.float())


@pytest.mark.parametrize(
    ("family", "dtype", "new_tokens"),
    [("Qwen3", BF16, 256), ("Llama", F16, 30), ("Gemma3", BF16, 150), ("Gemma2", F32, 30)],
)
@pytest.mark.parametrize("graphs", [True, False])
def test_generated_logits_are_those_of_a_packed_training_forward(
    device, family, dtype, new_tokens, graphs
):
    if device == "cpu" and not graphs:
        pytest.skip("the CPU has no graphs to turn off")
    sizes = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 128}
    model = treadle.patch(make_model(family, device, dtype, **sizes), graphs=graphs)
    assert_generates_the_bits_of_training(model, device, new_tokens)


def test_beams_keep_all_keys_and_what_would_lose_the_bits_is_refused(device):
    model, ids = treadle.patch(make_model("Mistral", device).eval()), make_ids(device)
    result = model.generate(ids, max_new_tokens=2, num_beams=2, return_dict_in_generate=True)
    assert result[cache_keyword(model)].layers[0].keys.shape[2] == 10
    with pytest.raises(treadle.UnsupportedError, match="a static cache"):
        model.generate(ids, max_new_tokens=2, cache_implementation="static")
    with pytest.raises(treadle.UnsupportedError, match="padding with holes"):
        model(ids, attention_mask=(torch.arange(9, device=device) != 4).expand(2, -1))


def test_so_are_those_with_adapters(device):
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(make_model("Qwen3", device, BF16, head_dim=64), config)
    assert_generates_the_bits_of_training(treadle.patch(model), device, 200)


def test_gradients_stay_right_and_may_use_any_provider(device):
    stock, ids = make_model("Qwen3", device), make_ids(device, length=40)
    model = treadle.patch(copy.deepcopy(stock))
    treadle.reset_call_counts()
    for each in (model, stock):
        each.train()(ids, labels=ids).loss.backward()
    assert_same_gradients(model, stock)
    assert (("gemm", "cuda", "cublas") in treadle.call_counts()) == (device == "cuda")


def test_a_provider_that_cannot_promise_it_refuses(device):
    x, vendor = torch.ones(4, 8, device=device), {"cpu": "onednn", "cuda": "cublas"}[device]
    heads, cache = x.view(1, 4, 8), torch.zeros(1, 4, 5, 8, device=device)
    lengths = torch.zeros(1, dtype=torch.int32, device=device)
    with pytest.raises(treadle.UnsupportedError, match="cannot promise the same bits in any batch"):
        treadle.decode_attention(heads, heads, heads, cache, cache.clone(), lengths)
    assert not cache.any()
    with treadle.policy():
        if vendor not in treadle.providers("linear", device):
            pytest.skip(f"{vendor} is not there")
    (report,) = (r for r in treadle.explain(treadle.linear, x, x).reports if r.provider == vendor)
    assert report.verdict == "denied" and "batch_invariant" in report.reason
    with pytest.raises(treadle.UnsupportedError, match="batch_invariant"):
        treadle.linear(x, x, provider=vendor)


@pytest.mark.parametrize(
    ("value", "text"), [("1", "True"), ("0", "False"), ("2", "expected 0 or 1")]
)
def test_the_variable(value, text):
    code = "from treadle import _policy; print(_policy.is_batch_invariant())"
    environment = {**os.environ, "TREADLE_BATCH_INVARIANT": value}
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False
    )
    assert text in result.stdout + result.stderr


def test_a_program_exported_with_five_options_still_runs():
    with treadle._policy.applied('["reference", "", "", "", false]'):
        assert treadle.providers("rms_norm", "cpu")[0] == "reference"
        assert not treadle._policy.is_batch_invariant()
