"""Patched models on the stand-in's device, beside the same models on the CPU.

See the step ascend_models of .ci/run for what it needs.
"""

import collections
import copy

import pytest
import torch
import torch_npu
import transformers
from every_model import build
from tiny_models import (
    FAMILIES,
    LAYERS,
    VOCAB,
    assert_near,
    assert_same_gradients,
    make_model,
    relative_error,
    row_of,
)

import treadle

pytestmark = pytest.mark.filterwarnings("error:treadle.patch")

ROWS, LENGTH = 2, 12
LEARNING_RATE = 0.01


def make_moe(dtype=torch.float32, experts=4):
    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCAB,
        hidden_size=32,
        moe_intermediate_size=32,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        num_experts=experts,
        num_experts_per_tok=2,
        norm_topk_prob=True,
    )
    torch.manual_seed(0)
    model = transformers.Qwen3MoeForCausalLM(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.to(dtype)


MODELS = {"Qwen3": make_model, "Qwen3Moe": make_moe}


def make_batch(kind):
    ids = torch.randint(1, VOCAB, (ROWS, LENGTH), generator=torch.Generator().manual_seed(1))
    batch = {"input_ids": ids, "labels": ids.clone()}
    if kind == "padded":
        mask = torch.ones_like(ids)
        mask[0, :3] = mask[1, -4:] = 0
        # The first token after padding is predicted from a row that sees nothing.
        batch["labels"][mask == 0] = batch["labels"][0, 3] = -100
        batch["attention_mask"] = mask
    elif kind in ("packed", "offsets"):
        sizes = (5, 7, 1, 3, 8)
        batch["position_ids"] = torch.cat([torch.arange(n) for n in sizes]).view_as(ids)
        if kind == "offsets":
            offsets = torch.tensor((0, *sizes)).cumsum(0).int()
            batch |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    return batch


def on_npu(batch):
    return {name: tensor.to("npu") for name, tensor in batch.items()}


def patched_on_npu(model):
    return treadle.patch(copy.deepcopy(model).to("npu"))


def ascend_calls():
    """Of each operator. No other device's provider may have run."""
    calls = collections.Counter()
    for (operator, device, _), count in treadle.call_counts().items():
        assert device == "ascend" or not count
        calls[operator] += count
    return dict(+calls)


def take_step(model, batch, optimiser_class, **options):
    """Returns the loss, and each parameter's gradient and change, all in f32 on the CPU."""
    before = [each.detach().clone() for each in model.parameters()]
    # With the usual eps a first step is the gradient's sign, which noise decides near 0.
    optimiser = optimiser_class(model.parameters(), lr=LEARNING_RATE, eps=1e-3, **options)
    loss = model.train()(**batch, use_cache=False).loss
    loss.backward()
    optimiser.step()
    results = {"loss": loss.detach().cpu().float()}
    for (name, parameter), old in zip(model.named_parameters(), before, strict=True):
        results[f"gradient of {name}"] = parameter.grad.cpu().float()
        results[f"change of {name}"] = parameter.detach().cpu().float() - old.cpu().float()
    return results


def assert_same_step(model, stock, kind="plain", tolerance=1e-4):
    """Returns the calls of the step on the NPU."""
    expected = take_step(stock, make_batch(kind), torch.optim.Adam)
    treadle.reset_call_counts()
    actual = take_step(model, on_npu(make_batch(kind)), treadle.optim.Adam)
    for name, each in expected.items():
        assert relative_error(actual[name], each) <= tolerance, name
    return ascend_calls()


def calls_of_a_step(name, norms_in_rotation=(4, 2)):
    """aclnn's rotation has the norms as steps, and its backward repeats them."""
    forward = {"rms_norm": LAYERS + 1, "linear_cross_entropy": 1}
    forward |= dict.fromkeys(["add_rms_norm", "qk_norm_rotary", "attention"], LAYERS)
    mlp = ["swiglu"] if name == "Qwen3" else ["route", "experts", "silu_and_mul"]
    forward |= dict.fromkeys(mlp, LAYERS)
    backward = {f"{operator}_backward": count for operator, count in forward.items()}
    forward["rms_norm"] += norms_in_rotation[0] * LAYERS
    backward["rms_norm_backward"] += norms_in_rotation[1] * LAYERS
    return forward | backward | {"multi_tensor_adam": 1}


@pytest.mark.parametrize("kind", ["plain", "padded", "packed", "offsets"])
@pytest.mark.parametrize("name", MODELS)
def test_a_training_step_matches_the_cpus(name, kind):
    stock = MODELS[name]()
    calls = assert_same_step(patched_on_npu(stock), stock, kind)
    assert calls == calls_of_a_step(name)


@pytest.mark.parametrize("name", MODELS)
def test_a_training_step_on_treadles_own_kernels(name):
    stock = MODELS[name]()
    with treadle.policy(prefer="native"):
        calls = assert_same_step(patched_on_npu(stock), stock, "packed")
    assert calls == calls_of_a_step(name, norms_in_rotation=(0, 0))
    served = {
        op for (op, _, by), count in treadle.call_counts().items() if count and by == "native"
    }
    assert {"rms_norm", "qk_norm_rotary_backward", "multi_tensor_adam"} <= served


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_step_in_16_bits_is_as_near_to_f32_as_the_cpus(name, is_autocast, dtype):
    stock, batch = MODELS[name](dtype=torch.float32 if is_autocast else dtype), make_batch("packed")
    exact = take_step(copy.deepcopy(stock).float(), batch, torch.optim.Adam)
    model, twin = patched_on_npu(stock), treadle.patch(stock)
    with torch.autocast("cpu", dtype, is_autocast):
        on_cpu = take_step(twin, batch, treadle.optim.Adam, master_weights=True)
    treadle.reset_call_counts()
    with torch.autocast("npu", dtype, is_autocast):
        actual = take_step(model, on_npu(batch), treadle.optim.Adam, master_weights=True)
    assert {"attention_backward", "linear_cross_entropy_backward"} <= ascend_calls().keys()
    assert is_autocast or ascend_calls() == calls_of_a_step(name)
    assert relative_error(actual["loss"], exact["loss"]) <= torch.finfo(dtype).eps
    for kind in "gradient", "change":
        ours, cpus, expected = (
            torch.cat([each.flatten() for key, each in side.items() if key.startswith(kind)])
            for side in (actual, on_cpu, exact)
        )
        assert relative_error(ours, expected) <= 2 * relative_error(cpus, expected), kind


@pytest.mark.parametrize("kind", ["padded", "packed"])
@pytest.mark.parametrize("family", FAMILIES)
def test_other_families_with_windows_biases_and_caps(family, kind):
    stock = make_model(family)
    calls = assert_same_step(patched_on_npu(stock), stock, kind)
    # CANN's attention has no cap.
    assert calls.get("attention_backward") == (None if family == "Gemma2" else LAYERS)
    assert calls["linear_cross_entropy_backward"] == 1


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize(
    "make", [make_moe, lambda: make_model("Gemma2")], ids=["served", "refused"]
)
def test_activation_checkpointing(make, is_reentrant):
    stock = make()
    model = patched_on_npu(stock)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    calls = assert_same_step(model, stock, "offsets")
    assert calls["add_rms_norm"] == 2 * calls["add_rms_norm_backward"] == 2 * LAYERS


@pytest.mark.parametrize("suffix", ["", "_backward"])
@pytest.mark.parametrize("operator", ["attention", "route", "experts", "linear_cross_entropy"])
def test_an_operator_with_no_provider_is_left_to_the_stock_code(operator, suffix):
    stock = make_moe()
    with treadle.policy(per_op={operator + suffix: "reference"}):
        calls = assert_same_step(patched_on_npu(stock), stock, "offsets")
    expected = calls_of_a_step("Qwen3Moe")
    del expected[operator], expected[f"{operator}_backward"]
    assert calls == expected


@pytest.mark.parametrize(
    "per_op", [{"route": "reference"}, {"qk_norm_rotary": "reference", "apply_rotary": "native"}]
)
def test_a_recomputation_takes_the_path_of_its_forward(per_op):
    """It runs on the device's autograd thread, which a `policy` block does not reach."""
    stock = make_moe()
    model = patched_on_npu(stock)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with treadle.policy(per_op=per_op):
        calls = assert_same_step(model, stock)
    assert next(iter(per_op)) not in calls


def test_more_experts_than_cann_takes_are_left_to_the_stock_code():
    stock = make_moe(experts=1025).model.layers[0].mlp
    block, x = patched_on_npu(stock), torch.randn(1, 3, 32)
    treadle.reset_call_counts()
    with torch.no_grad():
        assert_near(block(x.to("npu")).cpu(), stock(x))
    assert ascend_calls() == {"route": 1, "silu_and_mul": 1}


def test_a_hybrids_linear_attention_keeps_packed_documents_apart():
    stock = build("Qwen3_5ForCausalLM")
    # The stock model would let them mix.
    model, twin, batch = patched_on_npu(stock), treadle.patch(stock), make_batch("packed")
    twin(**batch, use_cache=False).loss.backward()
    treadle.reset_call_counts()
    model(**on_npu(batch), use_cache=False).loss.backward()
    calls = ascend_calls()
    assert_same_gradients(model.cpu(), twin)
    assert calls["gated_rms_norm_backward"] and "gated_delta_rule" not in calls


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_a_quantised_model_and_its_gradient(format):
    results = []
    for device in "cpu", "npu":
        model = treadle.patch(treadle.quantize(make_moe(), format, group=32).to(device))
        batch = {name: each.to(device) for name, each in make_batch("padded").items()}
        treadle.reset_call_counts()
        loss = model.train()(**batch).loss
        loss.backward()
        results.append((loss.cpu(), model.model.embed_tokens.weight.grad.cpu()))
    for actual, expected in zip(results[1], results[0], strict=True):
        assert_near(actual, expected, 1e-4)
    calls = ascend_calls()
    assert calls["linear_quantized_backward"] == 4 * LAYERS
    assert calls["experts_quantized_backward"] == LAYERS


def test_weights_in_fp8_are_refused_with_the_reason():
    model = treadle.quantize(make_model(), "fp8").to("npu")
    with pytest.raises(
        treadle.UnsupportedError, match=r"(?is)linear_quantized.*aclnn.*(fp8|float8)"
    ):
        model(**on_npu(make_batch("plain")))


def test_a_compiled_model_runs_the_stock_code():
    stock, batch = make_model(), make_batch("plain")
    model = patched_on_npu(stock)
    model.compile(backend="eager")
    treadle.reset_call_counts()
    assert_near(model(**on_npu(batch)).loss.cpu(), stock(**batch).loss)
    assert not ascend_calls()


def test_a_compiled_call_takes_a_host_copy():
    def attend(x, starts, **host):
        return treadle.attention(x, x, x, causal=True, query_starts=starts, **host)

    x, starts = torch.randn(9, 2, 16), torch.tensor([0, 4, 9]).int()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    out = compiled(x.to("npu"), starts.to("npu"), host_query_starts=starts)
    assert_near(out.cpu(), attend(x, starts))
    with pytest.raises(ValueError, match="expected one device"):
        attend(x.to("meta"), starts, host_query_starts=starts)


@pytest.mark.parametrize(
    ("kind", "waits"), [("plain", 0), ("padded", 1), ("packed", 1), ("offsets", 1)]
)
def test_a_step_waits_for_the_device_only_to_read_a_mask(kind, waits):
    model, batch = patched_on_npu(make_moe()).train(), on_npu(make_batch(kind))
    optimiser = treadle.optim.Adam(model.parameters())
    torch_npu.take_waits()
    model(**batch, use_cache=False).loss.backward()
    optimiser.step()
    assert torch_npu.take_waits() == waits


@pytest.mark.parametrize("name", MODELS)
def test_generate_gives_the_cpus_tokens(name):
    stock, batch = MODELS[name]().eval(), make_batch("plain")
    batch = {"input_ids": batch["input_ids"], "attention_mask": torch.ones(ROWS, LENGTH).long()}
    batch["attention_mask"][0, :3] = 0
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    expected = stock.generate(**batch, **options)
    treadle.reset_call_counts()
    actual = patched_on_npu(stock).generate(**on_npu(batch), **options)
    assert ascend_calls()["attention"] == LAYERS
    assert torch.equal(actual.sequences.cpu(), expected.sequences)
    assert_near(torch.stack(actual.logits).cpu(), torch.stack(expected.logits))


def test_the_report_tells_what_runs():
    model = patched_on_npu(make_moe())
    assert row_of(model, "Qwen3MoeAttention").operators == ("qk_norm_rotary", "attention")
    assert row_of(model, "Qwen3MoeExperts").operators == ("experts",)
    with treadle.policy(per_op={"attention": "reference"}):
        assert "no provider serves attention" in row_of(model, "Qwen3MoeAttention").reason
