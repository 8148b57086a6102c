"""Patched models run their routed experts as one operator."""

import copy
import pickle

import pytest
import torch
from every_model import build
from tiny_models import (
    assert_near,
    assert_trains_alike,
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


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (doubled_implementation, "grouped_mm, has its own products"),
        (eager_implementation, "eager, has its own gate"),
        (hooked_activation, "its activation has a hook"),
    ],
)
def test_what_computes_something_else_stays_stock(change, reason, monkeypatch):
    stock, model = pair()
    for each in (stock, model):
        change(each, monkeypatch)
    with counted_calls() as counts:
        assert_trains_alike(model, stock, make_ids())
    assert not counts["experts"] and reason in row_of_experts(model).reason


@pytest.mark.gpu
def test_the_stock_products_run_where_ours_are_not_tuned():
    stock, model = pair(device="cuda")
    with counted_calls() as counts:
        assert_trains_alike(model, stock, make_ids("cuda"))
    assert not counts["experts"]
    assert "no provider is tuned for its float32 products" in row_of_experts(model).reason
