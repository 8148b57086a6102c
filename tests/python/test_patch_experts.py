"""Patched models run their routed experts as one operator."""

import copy
import pickle

import pytest
import torch
from every_model import build
from tiny_models import (
    assert_near,
    assert_same_gradients,
    assert_trains_alike,
    assert_two_tokens_have_the_bits_of_a_batch,
    counted_calls,
    make_ids,
    relative_error,
    skip_without_hopper,
)
from transformers.integrations import moe

import treadle

FAMILIES = ("Qwen3Moe", "Mixtral", "DeepseekV3", "Glm4Moe", "GptOss", "Qwen3Next", "Qwen3_5Moe")


def blocks_of(model):
    return [each for each in model.modules() if hasattr(each, "_apply_gate")]


def row_of_experts(model):
    (row,) = (row for row in treadle.report(model).rows if row.role == "experts")
    return row


def pair(family="Qwen3Moe", device="cpu"):
    stock = build(f"{family}ForCausalLM").to(device)
    return stock, treadle.patch(copy.deepcopy(stock))


@pytest.fixture
def in_f32(device):
    """A GPU's are not tuned for f32, so they run only by name."""
    with treadle.policy(per_op={"experts": "native"} if device == "cuda" else {}):
        yield


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_and_greedy_tokens_are_the_stock_ones(device, in_f32, family):
    (stock, model), ids = pair(family, device), make_ids(device)
    with counted_calls() as counts:
        assert_trains_alike(model, stock, ids)
    assert counts["experts"] == counts["experts_backward"] == len(blocks_of(model)) > 0
    assert counts["route"] == counts["route_backward"] == counts["experts"]
    assert row_of_experts(model).operators == ("experts",)
    options = {"max_new_tokens": 6, "do_sample": False, "attention_mask": torch.ones_like(ids)}
    assert torch.equal(*(each.eval().generate(ids, **options) for each in (model, stock)))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_16_bits_are_as_near_as_the_stock_block(family):
    skip_without_hopper("experts")
    exact = blocks_of(build(f"{family}ForCausalLM").to("cuda", torch.bfloat16))[0]
    stock, ours = copy.deepcopy(exact), treadle.patch(copy.deepcopy(exact))
    x = torch.randn(300, exact.config.hidden_size, device="cuda").bfloat16()
    weights, ids = treadle.route(torch.randn(300, len(exact.down_proj), device="cuda"), 2)
    expected = exact.float()(x.float(), ids.long(), weights)
    with counted_calls() as counts:
        errors = [relative_error(each(x, ids.long(), weights), expected) for each in (ours, stock)]
    assert counts["experts"] == 1 and errors[0] < 2 * errors[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES),
        ("Qwen3Moe", {"norm_topk_prob": True}),
        ("DeepseekV3", {"n_routed_experts": 16, "n_group": 4, "topk_group": 2}),
        ("DeepseekV3", {"norm_topk_prob": False}),
    ],
)
def test_a_router_returns_what_the_stock_one_does(device, family, settings, dtype):
    model = build(f"{family}ForCausalLM", **settings).to(device, dtype)
    stock = next(each for each in model.modules() if type(each).__name__.endswith("Router"))
    for bias in stock.buffers():
        bias.normal_(std=0.2)
    ours = treadle.patch(copy.deepcopy(stock))
    x = torch.randn(40, stock.weight.shape[1]).to(device, dtype)
    with counted_calls() as counts:
        actual, expected = ours(x), stock(x)
    assert counts["route"] == 1
    assert [each.dtype for each in actual] == [each.dtype for each in expected]
    tolerance = 4 * torch.finfo(dtype).eps
    assert_near(actual[0], expected[0], tolerance)
    # Neither the order of a token's choices counts, nor which of two equal logits wins.
    logits = actual[0]
    by_expert = [logits.float().mul(0).scatter(1, i, w.float()) for _, w, i in (actual, expected)]
    has_tie = (logits.sort().values.diff() == 0).any(-1)
    assert_near(*(each[~has_tie] for each in by_expert), tolerance)


@pytest.mark.parametrize("family", ["Qwen3Moe", "Mixtral"])
def test_batch_invariance(device, family):
    model = treadle.patch(build(f"{family}ForCausalLM").to(device, torch.bfloat16))
    assert_two_tokens_have_the_bits_of_a_batch(model, device)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(is_reentrant):
    stock, model = pair()
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert_trains_alike(model, stock, make_ids(), use_cache=False)


def test_frozen_experts_pass_the_gradient_on():
    stock, model = pair()
    for block in (*blocks_of(stock), *blocks_of(model)):
        block.requires_grad_(False)
    assert_trains_alike(model, stock, make_ids())


def test_a_compiled_block_is_one_graph():
    stock, ours = (blocks_of(each)[0] for each in pair("GptOss"))
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 9):
        x = torch.randn(tokens, stock.config.hidden_size)
        weights, ids = treadle.route(torch.randn(tokens, len(stock.down_proj)), 2)
        with counted_calls() as counts:
            out = compiled(x, top_k_index=ids.long(), top_k_weights=weights)
        assert counts["experts"] == 1
        assert_near(out, stock(x, ids.long(), weights))


def test_a_pickled_model_keeps_them():
    model = pickle.loads(pickle.dumps(pair()[1]))
    with counted_calls() as counts:
        model(make_ids())
    assert counts["experts"] == len(blocks_of(model))


def test_a_recomputation_takes_the_path_of_its_forward(monkeypatch):
    (stock, model), ids = pair(), make_ids()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    losses = [each(ids, labels=ids, use_cache=False).loss for each in (model, stock)]
    # As when a `policy` block has ended, or does not reach autograd's thread.
    monkeypatch.setattr("treadle._patch.experts.most_tuned_tokens", lambda *_: 0)
    sum(losses).backward()
    assert_same_gradients(model, stock)


def doubled_implementation(model, monkeypatch):
    def doubled(*args):
        return 2 * moe.grouped_mm_experts_forward(*args)

    model.set_experts_implementation("grouped_mm")
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "grouped_mm", doubled)


def eager_implementation(model, _):
    model.set_experts_implementation("eager")


def hooked_activation(model, _):
    for block in blocks_of(model):
        block.act_fn.register_forward_hook(lambda _, inputs, out: 2 * out)


def replaced_gate(model, _):
    for block in blocks_of(model):
        block._apply_gate = lambda gate_up: gate_up.chunk(2, -1)[0]


def parametrized_weight(model, _):
    for block in blocks_of(model):
        torch.manual_seed(0)
        torch.nn.utils.parametrizations.spectral_norm(block, "down_proj")
    treadle.report(model)  # It must not advance the power iteration.


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (doubled_implementation, "grouped_mm, has its own products"),
        (eager_implementation, "eager, has its own gate"),
        (parametrized_weight, "its weights have a parametrization"),
        (hooked_activation, "its activation has a hook"),
        (replaced_gate, "the instance has a gate of its own"),
    ],
)
def test_what_computes_something_else_stays_stock(change, reason, monkeypatch):
    stock, model = pair()
    for each in (stock, model):
        change(each, monkeypatch)
    with counted_calls() as counts:
        assert_trains_alike(model, stock, make_ids())
    assert not counts["experts"] and reason in row_of_experts(model).reason


def test_the_report_names_our_activation_in_eager_experts():
    model = pair("GptOss")[1]
    model.set_experts_implementation("eager")
    with counted_calls() as counts:
        model(make_ids())
    assert counts["swiglu"] and row_of_experts(model).operators == ("swiglu",)


@pytest.mark.parametrize("shard", [lambda x: x.new_empty(0), torch.flatten])
def test_weights_that_sharding_has_put_away(shard):
    model = build("Qwen3MoeForCausalLM")
    whole = {each: each.data for block in blocks_of(model) for each in block.parameters()}
    for parameter, data in whole.items():
        parameter.data = shard(data)
    assert "not whole" in row_of_experts(treadle.patch(model)).reason
    for parameter, data in whole.items():
        parameter.data = data
    assert row_of_experts(model).operators == ("experts",)


def test_calls_that_our_operators_do_not_take():
    stock = build("Qwen3MoeForCausalLM", num_experts=4097, moe_intermediate_size=4)
    assert_trains_alike(treadle.patch(copy.deepcopy(stock)), stock, make_ids())
    stock, ours = (blocks_of(each)[0] for each in pair())
    x = torch.randn(5, stock.config.hidden_size)
    weights, ids = treadle.route(torch.randn(5, len(stock.down_proj)), 2)
    assert_near(*(each(x, ids.long(), weights[..., None]) for each in (ours, stock)))


def test_autocast_to_another_dtype_gets_the_stock_products():
    model = pair()[1]
    with torch.autocast("cpu", torch.bfloat16), counted_calls() as counts:
        model(make_ids())
        assert "autocast is on" in row_of_experts(model).reason
    assert not counts["experts"]


@pytest.mark.gpu
def test_wide_experts_with_many_tokens_get_the_stock_products():
    skip_without_hopper("experts")
    model = build("Qwen3MoeForCausalLM", moe_intermediate_size=4104).to("cuda", torch.bfloat16)
    block = blocks_of(treadle.patch(model))[0]
    assert "beyond 256 tokens to an expert" in row_of_experts(model).reason
    count, width, _ = block.down_proj.shape
    for tokens, calls in ((256 * count, 1), (256 * count + 1, 0)):
        weights, ids = treadle.route(torch.randn(tokens, count, device="cuda"), 1)
        with counted_calls() as counts:
            block(torch.randn(tokens, width, device="cuda").bfloat16(), ids.long(), weights)
        assert counts["experts"] == calls


@pytest.mark.gpu
def test_the_stock_products_run_where_ours_are_not_tuned():
    stock, model = pair(device="cuda")
    with counted_calls() as counts:
        assert_trains_alike(model, stock, make_ids("cuda"))
    assert not counts["experts"]
    assert "no provider is tuned for its float32 products" in row_of_experts(model).reason
