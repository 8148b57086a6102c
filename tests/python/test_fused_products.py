"""The fused products in a patched model, and Hopper's products at sizes beyond the self-test's."""

import copy

import pytest
import torch
from tiny_models import (
    LAYERS,
    fuse_at_any_size,
    make_ids,
    make_model,
    relative_error,
    skip_without_hopper,
)

import treadle
from treadle._native import Operator
from treadle._patch.projections import _project_together
from treadle._torch import fused_products
from treadle.bench import formulas

BF16, F16 = torch.bfloat16, torch.float16
FUSED = ("gated_linear", "gate_up_gradients", "linear_sum")


@pytest.fixture
def fusing(device, monkeypatch):
    fuse_at_any_size(monkeypatch)
    return device


def calls_of(work):
    treadle.reset_call_counts()
    work()
    counts = treadle.call_counts().items()
    return {(op, provider): count for (op, _, provider), count in counts if op in FUSED}


def gradients(model, ids):
    model.train().zero_grad()
    model(ids, labels=ids).loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh", "gelu"])
@pytest.mark.parametrize("frozen", ["", "down_proj"])
def test_a_model_trains_alike(fusing, activation, frozen):
    stock = make_model("Qwen3", fusing, hidden_act=activation)
    for name, parameter in stock.named_parameters():
        parameter.requires_grad_(not frozen or frozen not in name)
    patched, ids = treadle.patch(copy.deepcopy(stock)), make_ids(fusing)
    assert calls_of(lambda: gradients(patched, ids)) == {
        ("gated_linear", "native"): LAYERS,
        ("gate_up_gradients", "native"): LAYERS,
        ("linear_sum", "native"): 3 * LAYERS,
    }
    ours = gradients(patched, ids)
    for name, expected in gradients(stock, ids).items():
        assert relative_error(ours[name], expected) <= 1e-4, name


@pytest.mark.parametrize("autocast", [False, True])
def test_an_mlp_is_fused_in_a_layer_of_another_form(fusing, autocast):
    exact, ids = make_model("Gemma2", fusing), make_ids(fusing)
    stock, patched = copy.deepcopy(exact), treadle.patch(copy.deepcopy(exact))
    with torch.autocast(fusing, BF16, enabled=autocast):
        calls = calls_of(lambda: gradients(patched, ids))
        ours, theirs = gradients(patched, ids), gradients(stock, ids)
        with torch.no_grad():
            without_gradients = patched(ids).logits
        assert torch.equal(patched(ids).logits, without_gradients)
    assert calls.get(("gated_linear", "hopper"), calls.get(("gated_linear", "native"))) == LAYERS
    assert calls["gate_up_gradients", "native"] == LAYERS
    for name, expected in gradients(exact, ids).items():
        bound = max(2 * relative_error(theirs[name], expected), 1e-4)
        assert ours[name].dtype == torch.float32
        assert relative_error(ours[name], expected) <= bound, name


def test_projections_of_one_input_take_batched_gradients(device):
    linears = [torch.nn.Linear(4, 3, device=device) for _ in range(2)]
    x, jacobian = torch.randn(2, 5, 4, device=device), torch.autograd.functional.jacobian
    actual = jacobian(lambda x: sum(_project_together(x, linears)), x, vectorize=True)
    torch.testing.assert_close(actual, jacobian(lambda x: sum(each(x) for each in linears), x))


def test_a_bias_keeps_gate_and_up_apart(fusing):
    model, ids = treadle.patch(make_model("Llama", fusing)), make_ids(fusing)
    calls = calls_of(lambda: gradients(model, ids))
    assert {op for op, _ in calls} == {"gate_up_gradients", "linear_sum"}


@pytest.mark.parametrize("family", ["Qwen3", "Gemma2"])
@pytest.mark.parametrize("op", ["gate_up_gradients", "linear_sum"])
def test_the_backward_follows_the_policy_of_its_forward(fusing, family, op):
    model, ids = treadle.patch(make_model(family, fusing).train()), make_ids(fusing)
    with treadle.policy(per_op={op: ["reference"]}):
        loss = model(ids, labels=ids).loss
    with pytest.raises(treadle.UnsupportedError, match=op):
        loss.backward()


_SHAPES = {
    "gated_linear": {
        "x": (5, 4),
        "gate_weight": (6, 4),
        "up_weight": (6, 4),
        "out": (5, 6),
        "lora_x": (5, 2),
        "lora_gate_weight": (6, 2),
        "lora_up_weight": (6, 2),
    },
    "gate_up_gradients": {
        "grad_out": (5, 4),
        "weight": (4, 6),
        "lora_grad": (5, 2),
        "lora_weight": (2, 6),
        **dict.fromkeys(("gate", "up", "grad_gate", "grad_up"), (5, 6)),
    },
    "linear_sum": {"inputs": (5, 4), "weights": (6, 4), "out": (5, 6), "bias": (6,)},
    "linear_list": {"inputs": (5, 4), "weights": (6, 4), "outs": (5, 6), "biases": (6,)},
}


@pytest.mark.parametrize(
    ("op", "member", "shape", "message"),
    [
        ("gated_linear", "lora_x", None, "lora_gate_weight is given without lora_x"),
        ("gated_linear", "lora_gate_weight", None, "lora_gate_weight"),
        ("gated_linear", "lora_up_weight", None, "lora_x is given without lora_up_weight"),
        ("gated_linear", "lora_x", (4, 2), r"out has shape \[5, 6\]"),
        ("gated_linear", "lora_x", (5, 3), "lora_gate_weight has shape"),
        ("gated_linear", "lora_up_weight", (7, 2), "lora_up_weight has shape"),
        ("gate_up_gradients", "lora_grad", None, "lora_weight is given without lora_grad"),
        ("gate_up_gradients", "lora_weight", None, "lora_grad is given without lora_weight"),
        ("gate_up_gradients", "lora_weight", (2, 7), "lora_weight has shape"),
        ("gate_up_gradients", "lora_grad", (5, 3), "lora_grad has shape"),
        ("gated_linear", "norm_weight", (5,), "norm_weight has shape"),
        ("linear_list", "norm_weight", (6,), "norm_weight has shape"),
        ("linear_sum", "bias", (5,), "bias has shape"),
        ("linear_list", "weights", (6, 5), "an entry of weights has shape"),
        ("linear_list", "outs", (5, 7), "an entry of outs has shape"),
        ("linear_list", "biases", (5,), "an entry of biases has shape"),
    ],
)
def test_a_bad_term_is_refused_and_nothing_is_written(op, member, shape, message, device):
    shapes = {name: each for name, each in (_SHAPES[op] | {member: shape}).items() if each}
    tensors = {name: torch.ones(each, device=device) for name, each in shapes.items()}
    lists = {
        name: [tensors[name]] for name in tensors.keys() & {"inputs", "weights", "outs", "biases"}
    }
    with pytest.raises(ValueError, match=message):
        Operator(op)(**tensors | lists)
    assert all((each == 1).all() for each in tensors.values())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_large_step_fuses_and_is_as_exact_as_the_stock_one(dtype):
    skip_without_hopper()
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "head_dim": 128}
    exact = make_model("Qwen3", "cuda", **sizes)
    with torch.no_grad():
        for parameter in exact.parameters():
            parameter.copy_((parameter / (4 if parameter.ndim == 2 else 1)).to(dtype))
    stock, ids = copy.deepcopy(exact).to(dtype), make_ids("cuda", 8, 1024)
    patched = treadle.patch(copy.deepcopy(stock))
    assert calls_of(lambda: gradients(patched, ids)).keys() >= {(op, "hopper") for op in FUSED}
    ours, theirs = gradients(patched, ids), gradients(stock, ids)
    for name, expected in gradients(exact, ids).items():
        assert relative_error(ours[name], expected) <= 2 * relative_error(theirs[name], expected)
    with torch.no_grad():
        without_gradients = patched(ids).logits
    assert torch.equal(patched(ids).logits, without_gradients)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "fuses"),
    [
        ({"strict": True}, True),
        ({"prefer": "native"}, True),
        ({"prefer": "vendor"}, False),
        ({"deny_vendors": "nvidia"}, False),
        ({"per_op": "swiglu_backward=generated"}, False),
    ],
)
def test_a_policy_for_the_steps_keeps_them_apart(options, fuses):
    skip_without_hopper()
    with treadle.policy(**options):
        assert fused_products.fuses(torch.empty(4096, 8, device="cuda", dtype=BF16)) == fuses


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "rows", "dtype", "chosen"),
    [
        ({}, 16384, BF16, "hopper"),
        ({}, 300, BF16, "cublas"),
        ({}, 8, BF16, "native"),
        ({}, 48, BF16, "hopper"),
        ({"strict": True}, 16384, BF16, "hopper"),
        ({"strict": True}, 300, torch.float32, "cublas"),
        ({"prefer": "native"}, 1, BF16, "native"),
        ({"per_op": "linear=native"}, 16384, BF16, "hopper"),
        ({"prefer": "hopper"}, 1, BF16, "hopper"),
        ({"prefer": "hopper", "strict": True}, 300, torch.float32, None),
        ({"deny_vendors": "nvidia"}, 300, BF16, "hopper"),
    ],
)
def test_hopper_runs_only_where_it_is_tuned_unless_it_is_named(options, rows, dtype, chosen):
    skip_without_hopper()
    x, weight = random(dtype, rows, 1024), random(dtype, 1024, 1024)
    with treadle.policy(**options):
        assert treadle.explain(treadle.linear, x, weight).provider == chosen


def random(dtype, *shape, size=1.0):
    return (size * torch.randn(shape, device="cuda")).to(dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "named", "chosen"),
    [(16384, None, "hopper"), (520, None, None), (520, "native", "native")],
)
def test_torch_sums_an_input_s_gradient_where_hopper_is_not_tuned(rows, named, chosen):
    skip_without_hopper()
    grads, weights = random(BF16, 2, rows, 3072), random(BF16, 2, 3072, 1024, size=0.01)
    totals = []
    with treadle.policy(per_op={"linear_sum": named} if named else {}):
        calls = calls_of(
            lambda: totals.append(fused_products.shared_input_gradient([*grads], [*weights]))
        )
    assert calls == ({("linear_sum", chosen): 1} if chosen else {})
    assert_rounds(totals[0], (grads.double() @ weights.double()).sum(0), 3)


def assert_rounds(actual, expected, roundings):
    """No entry may be far off, which a norm over millions would hide."""
    bound = roundings * torch.finfo(actual.dtype).eps / 2
    assert relative_error(actual, expected) <= bound
    assert (actual - expected).abs().max() <= bound * expected.abs().max()


# Rows, columns and depth: several waves and bands, and then a last wave that is split.
SIZES = [(4104, 4360, 1096), (2600, 1800, 5000)]


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "columns", "depth"), SIZES)
@pytest.mark.parametrize(("trans_a", "trans_b"), [(False, True), (False, False), (True, False)])
@pytest.mark.parametrize("addends", ["", "c", "bias", "c bias"])
def test_a_large_product_is_rounded_once(rows, columns, depth, trans_a, trans_b, addends):
    skip_without_hopper()
    dtype = F16 if addends == "c" else BF16
    a = random(dtype, *((depth, rows) if trans_a else (rows, depth)))
    b = random(dtype, *((columns, depth) if trans_b else (depth, columns)), size=depth**-0.5)
    shapes = {"c": (rows, columns), "bias": (columns,)}
    tensors = {name: random(dtype, *shapes[name]) for name in addends.split()}
    options = {"trans_a": trans_a, "trans_b": trans_b, "beta": 0.5 * ("c" in tensors)}
    out = treadle.gemm(a, b, **tensors, **options, provider="hopper")
    wide = {name: each.double() for name, each in tensors.items()}
    assert_rounds(out, formulas.gemm(a.double(), b.double(), **wide, **options), 1.01)
    assert torch.equal(treadle.gemm(a, b, **tensors, **options, provider="hopper"), out)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "columns", "depth"), SIZES)
@pytest.mark.parametrize("op", FUSED)
def test_a_large_fusion_follows_its_formula(rows, columns, depth, op):
    skip_without_hopper()
    x, weights = random(BF16, rows, depth), random(BF16, 2, columns, depth, size=depth**-0.5)
    inputs = {
        "gated_linear": (x, *weights),
        "gate_up_gradients": (x, weights[0].t().contiguous(), *random(BF16, 2, rows, columns)),
        "linear_sum": ([x, x[:, 8:80], x], [weights[0], weights[0, :, :72], weights[1]]),
    }[op]
    wide = [[x.double() for x in each] if op == "linear_sum" else each.double() for each in inputs]
    expected = getattr(formulas, op)(*wide)
    expected = [expected] if op == "linear_sum" else expected
    results = [torch.full_like(each, torch.nan, dtype=BF16) for each in expected]
    Operator(op)(*inputs, *results, provider="hopper")
    for ours, wanted in zip(results, expected, strict=True):
        assert_rounds(ours, wanted, 1.01 if op == "linear_sum" else 3)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "columns", "depth"), SIZES)
@pytest.mark.parametrize("op", FUSED)
def test_a_low_rank_term_joins_a_large_fusion(rows, columns, depth, op):
    """The formulas get the factors joined along the inner axis."""
    skip_without_hopper()
    rank, size = 16, depth**-0.5
    x, weights = random(BF16, rows, depth + rank), random(BF16, 2, columns, depth + rank, size=size)
    (x_main, x_lora), (main, lora) = (each.split([depth, rank], -1) for each in (x, weights))
    if op == "gated_linear":
        inputs, joined = (x_main, *main), (x, *weights)
        named = {"lora_x": x_lora, "lora_gate_weight": lora[0], "lora_up_weight": lora[1]}
    elif op == "gate_up_gradients":
        weight, halves = weights[0].t().contiguous(), random(BF16, 2, rows, columns)
        inputs, joined = (x_main, weight[:depth], *halves), (x, weight, *halves)
        named = {"lora_grad": x_lora, "lora_weight": weight[depth:]}
    else:
        inputs = [list(each.split([64, 128, depth - 192, rank], -1)) for each in (x, weights[0])]
        named = {"bias": random(BF16, columns)}
    if op == "linear_sum":
        expected = [torch.addmm(named["bias"].double(), x.double(), weights[0].double().t())]
    else:
        expected = getattr(formulas, op)(*(each.double() for each in joined))
    results = [torch.full_like(each, torch.nan, dtype=BF16) for each in expected]
    Operator(op)(*inputs, *results, **named, provider="hopper")
    for ours, wanted in zip(results, expected, strict=True):
        assert_rounds(ours, wanted, 1.01 if op == "linear_sum" else 3)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "columns", "depth"), SIZES)
@pytest.mark.parametrize("form", ["outputs", "biases", "weight_gradients"])
def test_a_large_list_gives_each_its_own_product(rows, columns, depth, form):
    skip_without_hopper()
    x, widths = random(BF16, rows, depth), (columns, 264, 8, 1024)
    others = [random(BF16, width, depth, size=depth**-0.5) for width in widths]
    inputs, weights = [x] * len(widths), others
    if form == "weight_gradients":
        inputs, weights = (
            [each.t().contiguous().t() for each in side] for side in (others, inputs)
        )
    biases = [random(BF16, width) for width in widths] if form == "biases" else None
    expected = formulas.linear_list(
        *([each.double() for each in side] for side in (inputs, weights, biases) if side)
    )
    outs = [torch.full_like(each, torch.nan, dtype=BF16) for each in expected]
    Operator("linear_list")(inputs, weights, outs, biases, provider="hopper")
    for ours, wanted in zip(outs, expected, strict=True):
        assert_rounds(ours, wanted, 1.01)


@pytest.mark.parametrize("has_bias", [(False, False), (True, True), (True, False)])
def test_projections_of_one_input_may_differ_in_their_biases(device, has_bias):
    linears = [torch.nn.Linear(4, 3, bias, device=device) for bias in has_bias]
    x = torch.randn(2, 5, 4, device=device)
    with torch.no_grad():
        weights, biases = zip(*((each.weight, each.bias) for each in linears), strict=True)
        outs = fused_products.shared_input_outputs(x, weights, biases)
        torch.testing.assert_close(outs, [each(x) for each in linears])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [9, 48, 64, 100, 128])
@pytest.mark.parametrize(
    ("columns", "depth"),
    [(1024, 4096), (3080, 1096), (2560, 2560), (8, 72), (904, 4872), (6008, 904), (20000, 520)],
)
def test_a_product_of_few_rows_is_rounded_once(rows, columns, depth):
    skip_without_hopper()
    x, weight = random(BF16, rows, depth), random(BF16, columns, depth, size=depth**-0.5)
    bias = random(BF16, columns)
    out = treadle.linear(x, weight, bias, provider="hopper")
    assert_rounds(out, torch.addmm(bias.double(), x.double(), weight.double().t()), 1.01)
    assert torch.equal(treadle.linear(x, weight, bias, provider="hopper"), out)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [9, 64, 100])
@pytest.mark.parametrize(("columns", "depth"), [(1000, 2056), (3072, 1024), (4872, 904)])
def test_fusions_of_few_rows_follow_their_formulas(rows, columns, depth):
    skip_without_hopper()
    x, weights = random(BF16, rows, depth), random(BF16, 2, columns, depth, size=depth**-0.5)
    expected = formulas.gated_linear(x.double(), *weights.double())
    results = [torch.full_like(each, torch.nan, dtype=BF16) for each in expected]
    Operator("gated_linear")(x, *weights, *results, provider="hopper")
    for ours, wanted in zip(results, expected, strict=True):
        assert_rounds(ours, wanted, 3)
    members = [weights[0], weights[1, :264], weights[1, -8:]]
    biases = [random(BF16, len(each)) for each in members]
    outs = [x.new_full((rows, len(each)), torch.nan) for each in members]
    Operator("linear_list")([x] * 3, members, outs, biases, provider="hopper")
    for ours, weight, bias in zip(outs, members, biases, strict=True):
        assert_rounds(ours, torch.addmm(bias.double(), x.double(), weight.double().t()), 1.01)
