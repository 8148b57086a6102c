"""LoRA on layers that run in FP8."""

import copy

import peft
import pytest
import torch
from fp8_checks import (
    DTYPE_OF_ATTENTION,
    WHOLE,
    WIDE_HEADS,
    assert_as_near_as_emulated,
    assert_equal,
    gradients,
    in_fp8,
    recorded_casts,
    rounded,
)
from lora_models import adapt, first_layer
from tiny_models import LAYERS, assert_near, counted_calls, make_ids, make_model, row_of

import treadle
from treadle._patch.fp8_products import read_layers
from treadle._patch.fp8_projections import project_in_fp8

BF16, F32 = torch.bfloat16, torch.float32

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.mark.parametrize("patched_first", [False, True])
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [(F32, {}), (BF16, WHOLE), (BF16, WIDE_HEADS)],
    ids=["padded", "whole", "wide"],
)
def test_the_adapters_join_the_products(place, patched_first, dtype, sizes):
    model = make_model("Qwen2", place, dtype, **sizes)
    stock = adapt(copy.deepcopy(model))
    model = adapt(in_fp8(model)) if patched_first else in_fp8(adapt(model))
    row = row_of(model, "lora.Linear")
    assert (row.count, row.operators) == (7 * LAYERS, ("linear_fp8",))
    with counted_calls() as counts:
        assert_as_near_as_emulated(model, stock, make_ids(place, length=64))
    # Five forward and four backward. The first layer's input needs no gradient.
    assert counts["linear_fp8"] == 9 * LAYERS - 1


def test_the_norms_activation_and_attention_write_fp8_beside_adapters(place):
    model = in_fp8(adapt(make_model("Qwen3", place, DTYPE_OF_ATTENTION[place], **WIDE_HEADS)))
    with recorded_casts() as casts:
        gradients(model, make_ids(place, length=40))
    # The others with a row for each token are reduced inputs, and their gradients.
    assert [each.shape for each in casts if len(each) == 80 and each.shape[1] >= 128] == []


def test_adapters_of_one_input_may_differ_in_dropout(place):
    stock = adapt(make_model("Qwen3", place), lora_dropout=1e-9)
    for name, module in stock.named_modules():
        if name.endswith(("v_proj", "up_proj")):
            module.lora_dropout["default"].p = 0
    assert_as_near_as_emulated(in_fp8(copy.deepcopy(stock)), stock, make_ids(place, length=33))


def test_attention_below_all_that_is_trained_has_no_backward(place):
    stock = make_model("Qwen3", place, DTYPE_OF_ATTENTION[place], **WIDE_HEADS)
    model, ids = in_fp8(adapt(stock, target_modules=["o_proj"])), make_ids(place)
    with counted_calls() as counts:
        gradients(model, ids)
    assert counts["attention_backward"] == LAYERS - 1
    with torch.no_grad():
        expected = model(ids).logits
    assert torch.equal(model(ids).logits, expected)


def test_the_activation_is_not_kept(place):
    model = in_fp8(adapt(make_model("Qwen3", place, intermediate_size=80)))
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape), lambda _: None):
        model(make_ids(place, length=7))
    assert shapes.count((14, 80)) == 2 * LAYERS


@pytest.mark.parametrize("rate", [0.0, 1e-9], ids=["joined", "masked"])
@pytest.mark.parametrize("sizes", [{}, WIDE_HEADS], ids=["padded", "wide"])
def test_autocast_over_f32_weights(place, sizes, rate):
    def under_autocast(model, ids):
        with torch.autocast(place, BF16):
            loss = model.train()(ids, labels=ids).loss
        loss.backward()
        return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}

    stock = adapt(make_model("Qwen3", place, **sizes), lora_dropout=rate)
    assert_as_near_as_emulated(
        in_fp8(copy.deepcopy(stock)), stock, make_ids(place, length=64), under_autocast
    )


@pytest.mark.parametrize("patched_first", [False, True])
def test_injected_adapters_leave_their_base_in_fp8(place, patched_first):
    def inject(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        return peft.inject_adapter_in_model(config, model)

    model = make_model("Qwen3", place)
    model = inject(in_fp8(model)) if patched_first else in_fp8(inject(model))
    assert row_of(model, "Fp8Linear").count == 7 * LAYERS
    stock = inject(make_model("Qwen3", place))
    assert_as_near_as_emulated(model, stock, make_ids(place, length=33))


@pytest.mark.parametrize("trained", ["lora", ""], ids=["adapters", "all"])
@pytest.mark.parametrize("layers", [["q_proj", "v_proj"], ["up_proj"], ["o_proj", "down_proj"]])
@pytest.mark.parametrize("sizes", [{}, WIDE_HEADS], ids=["tiny", "wide"])
def test_any_set_of_layers(place, layers, trained, sizes):
    stock = adapt(
        make_model("Qwen3", place, **sizes),
        target_modules=layers,
        rank_pattern={layers[-1]: 3},
    )
    for name, parameter in stock.named_parameters():
        parameter.requires_grad_(trained in name)
    assert_as_near_as_emulated(in_fp8(copy.deepcopy(stock)), stock, make_ids(place, length=33))


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_the_products_are_those_of_the_rounded_factors(place, rate):
    model = in_fp8(adapt(make_model("Qwen2", place), lora_dropout=rate)).train()
    layer = first_layer(model).self_attn.q_proj.requires_grad_()
    weight, bias = layer.base_layer.weight, layer.base_layer.bias
    a, b, scale = layer.lora_A.default.weight, layer.lora_B.default.weight, layer.scaling["default"]
    x = torch.randn(140, weight.shape[1], device=place, requires_grad=True)
    grad = torch.randn(140, len(weight), device=place)
    torch.manual_seed(2)
    (out,) = project_in_fp8(x, read_layers([layer], x))
    actual = out, *torch.autograd.grad(out, (x, weight, a, b), grad)

    def product(left, right):
        return rounded(left) @ rounded(right, 128).t()

    with torch.no_grad():
        torch.manual_seed(2)
        kept = torch.native_dropout(x, rate, True)[1] / (1 - rate) if rate else 1
        reduced, grad_reduced = (x * kept) @ a.t(), grad @ (b * scale)
        of_adapter = grad_reduced @ a * kept if rate else product(grad_reduced, a.t())
        expected = (
            product(x, weight) + product(reduced, b * scale) + bias,
            product(grad, weight.t()) + of_adapter,
            product(grad.t(), x.t()),
            grad_reduced.t() @ (x * kept),
            grad.t() @ reduced * scale,
        )
    # FP8 itself errs by 0.03.
    for got, wanted in zip(actual, expected, strict=True):
        assert_near(got, wanted.float(), 3e-3)


@pytest.mark.parametrize("sizes", [WHOLE, WIDE_HEADS], ids=["narrow", "wide"])
@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_a_new_adapter_changes_no_bit_of_the_disabled_model(place, rate, sizes):
    stock = make_model("Qwen3", place, BF16, **sizes)
    model = in_fp8(adapt(stock, init_lora_weights=True, lora_dropout=rate)).train()
    ids = make_ids(place, length=64)
    with torch.no_grad(), model.disable_adapter():
        reference = model(ids).logits
    assert torch.equal(model(ids).logits, reference)


def test_merging(place):
    stock, ids = adapt(make_model("Qwen3", place)), make_ids(place, length=33)
    model = in_fp8(copy.deepcopy(stock))
    model.merge_adapter()
    with torch.no_grad(), counted_calls() as counts:
        assert_near(model(ids).logits, stock(ids).logits, 0.15)
    assert counts["linear_fp8"] == 4 * LAYERS


def test_recomputation_changes_no_bit(place):
    model, ids = in_fp8(adapt(make_model("Qwen3", place, BF16))), make_ids(place)
    checkpointed = copy.deepcopy(model)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": False})
    assert_equal(gradients(checkpointed, ids), gradients(model, ids))


def test_a_decoding_step_runs_as_without_fp8(place):
    plain, ids = treadle.patch(adapt(make_model("Qwen3", place, BF16))), make_ids(place, length=1)
    with torch.no_grad():
        assert torch.equal(in_fp8(copy.deepcopy(plain))(ids).logits, plain(ids).logits)


def test_layers_of_which_only_some_run_in_fp8_stay_with_peft(place):
    stock, ids = adapt(make_model("Qwen3", place)), make_ids(place, length=33)
    model = in_fp8(copy.deepcopy(stock))
    first_layer(model).self_attn.k_proj.base_layer.__class__ = torch.nn.Linear
    rows = {row.reason: row.count for row in treadle.report(model).rows if row.role == "adapter"}
    assert rows == {
        "": 7 * LAYERS - 3,
        "only some of the layers that share its input run in FP8": 3,
    }
    assert_as_near_as_emulated(model, stock, ids)


def test_what_linear_refuses_is_still_refused(place):
    mlp = first_layer(in_fp8(adapt(make_model("Qwen3", place)))).mlp
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        mlp(torch.ones(2, 5, 48, device=place))
