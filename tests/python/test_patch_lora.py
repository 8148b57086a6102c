"""Layers with PEFT's plain LoRA, whose low-rank terms join their own products."""

import contextlib
import copy
import pickle

import peft
import pytest
import torch
from lora_models import adapt, first_layer
from tiny_models import (
    LAYERS,
    any_attention,
    assert_near,
    assert_same_gradients,
    assert_trains_alike,
    counted_calls,
    fuse_at_any_size,
    make_ids,
    make_model,
    make_other,
    relative_error,
    row_of,
)
from torch.utils.flop_counter import FlopCounterMode

import treadle
from treadle._patch import lora
from treadle._patch.lora_projections import project_with_lora

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
PROJECTIONS = 7 * LAYERS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(params=["separate", "fused"])
def place(request, device, monkeypatch):
    """The device, with the products of a small model and then with those of a large one."""
    if request.param == "fused":
        fuse_at_any_size(monkeypatch)
    return device


def make_twins(family="Qwen3", device="cpu", dtype=F32, **settings):
    """A patched model, and the stock one."""
    stock = adapt(make_model(family, device, dtype), **settings)
    return treadle.patch(copy.deepcopy(stock)), stock


@contextlib.contextmanager
def adapters_called(model):
    """Gives the names of the A that PEFT has multiplied by. A hook would change the path."""
    names = {id(each): name for name, each in model.named_parameters() if ".lora_A." in name}
    called, linear = [], torch.nn.functional.linear

    def spy(x, weight, bias=None):
        if id(weight) in names:
            called.append(names[id(weight)])
        return linear(x, weight, bias)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.functional, "linear", spy)
        yield called


def step(model, ids, **autocast):
    torch.manual_seed(2)
    with torch.autocast(ids.device.type, enabled=bool(autocast), **autocast):
        loss = model.train()(input_ids=ids, labels=ids).loss
    loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Qwen3", "Gemma2"])
@pytest.mark.parametrize("shape", [(2, 9), (1, 3)], ids=["many-rows", "few-rows"])
def test_a_model_trains_alike(place, family, shape):
    model, stock = make_twins(family, place)
    with adapters_called(model) as called:
        assert_trains_alike(model, stock, make_ids(place, *shape))
    assert not called
    row = row_of(model, "lora.Linear")
    assert (row.count, row.role, row.operators) == (PROJECTIONS, "adapter", ("linear_sum",))


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": ["k_proj", "up_proj"]},
        {"target_modules": ["gate_proj", "o_proj"]},
        {"target_modules": ["down_proj"]},
        {"rank_pattern": {"k_proj": 3, "up_proj": 16}, "alpha_pattern": {"v_proj": 1}},
        {"use_rslora": True, "r": 1, "lora_alpha": 2},
    ],
    ids=str,
)
def test_any_set_of_layers_ranks_and_scales(place, settings):
    model, stock = make_twins("Qwen3", place, **settings)
    with adapters_called(model) as called:
        assert_trains_alike(model, stock, make_ids(place))
    assert not called


@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
@pytest.mark.parametrize("trained", ["", "lora_A", "lora_B", "base_layer", "k_proj", "down_proj"])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_any_parameters_are_trained(place, family, trained, dropout):
    models, ids = make_twins(family, place, lora_dropout=dropout), make_ids(place)
    for model in models:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trained in name)
        step(model, ids)
    assert_same_gradients(*models)


def test_joined_weights_and_an_attention_of_another_form(place):
    stock = adapt(make_other("Phi3").to(place))
    model = treadle.patch(copy.deepcopy(stock))
    with adapters_called(model) as called:
        assert_trains_alike(model, stock, make_ids(place))
    # Its attention is of no known form, and calls its own layers.
    assert called and all("self_attn" in name for name in called)
    rows = {row.reason: row.count for row in treadle.report(model).rows if row.role == "adapter"}
    assert rows == {"": 2, "it is not in a patched attention or MLP of a known form": 2}


def test_an_input_is_read_once_and_frozen_weights_cost_nothing():
    model, _ = make_twins()
    attention, rank, tokens = first_layer(model).self_attn, 8, 18
    linears = attention.q_proj, attention.k_proj, attention.v_proj

    x = torch.randn(tokens, 32, requires_grad=True)
    with torch.profiler.profile() as profile:
        outputs = project_with_lora(x, linears, takes_over=False)
    products = [each for each in profile.events() if each.name in ("aten::mm", "aten::addmm")]
    assert len(products) == 1 + 2 * len(linears)

    with FlopCounterMode(display=False) as counter:
        torch.autograd.backward(outputs, outputs)
    width = sum(each.out_features for each in linears)
    for_input, for_adapters = 32 * width, 2 * rank * (width + len(linears) * 32)
    assert counter.get_total_flops() == 2 * tokens * (for_input + for_adapters)


@pytest.mark.parametrize(
    ("frozen", "floats_of_token"), [("lora_A", 2 * 32 + 48), ("lora_B", 3 * 8)]
)
def test_what_only_a_frozen_gradient_needs_is_not_kept(place, frozen, floats_of_token):
    mlp = first_layer(make_twins("Qwen3", place, lora_dropout=0.1)[0].train()).mlp
    x = torch.randn(20, 32, device=place, requires_grad=True)

    def saved_floats():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            mlp(x)
        return sum(each.numel() for each in saved if each.is_floating_point())

    before = saved_floats()
    for name, parameter in mlp.named_parameters():
        if frozen in name:
            parameter.requires_grad_(False)
    assert before - saved_floats() == len(x) * floats_of_token


def test_a_frozen_layer_of_a_constant_has_no_gradient():
    attention = first_layer(make_twins(target_modules=["q_proj"])[0]).self_attn
    linears = attention.q_proj, attention.k_proj
    outputs = project_with_lora(torch.randn(20, 32), linears, takes_over=False)
    assert [each.requires_grad for each in outputs] == [True, False]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_dropout_draws_what_peft_draws(place, checkpointed):
    model, stock = make_twins("Qwen3", place, lora_dropout=0.4)
    for each in (model, stock):
        # One adapter of those that share an input has none.
        first_layer(each).self_attn.k_proj.lora_dropout["default"].p = 0.0
    if checkpointed:
        model.gradient_checkpointing_enable()
    ids = make_ids(place)
    with adapters_called(model) as called:
        step(model, ids)
    step(stock, ids)
    assert not called
    assert_same_gradients(model, stock)
    assert_near(model.eval()(ids).logits, stock.eval()(ids).logits)


@pytest.mark.parametrize(
    ("of_model", "of_adapters", "autocast"),
    [
        (BF16, F32, {}),
        (BF16, BF16, {}),
        (F16, F16, {}),
        (BF16, F32, {"dtype": BF16}),
        (F32, F32, {"dtype": BF16}),
        (F16, F32, {"dtype": F16}),
    ],
    ids=str,
)
@pytest.mark.parametrize("emulates", [False, True])
def test_16_bits_are_as_near_to_f32_as_stock(
    place, of_model, of_adapters, autocast, emulates, monkeypatch
):
    emulated = (BF16, F16) if emulates else ()
    monkeypatch.setattr("treadle._patch.projections._EMULATED_CPU_DTYPES", emulated)
    stock, ids = adapt(make_model("Qwen3", place, of_model)), make_ids(place, 4, 32)
    for name, parameter in stock.named_parameters():
        parameter.data = parameter.data.to(of_adapters if "lora" in name else of_model)
    model, exact = treadle.patch(copy.deepcopy(stock)), copy.deepcopy(stock).float()
    with adapters_called(model) as called:
        ours = step(model, ids, **autocast)
    assert not called
    theirs = step(stock, ids, **autocast)
    for name, expected in step(exact, ids).items():
        assert ours[name].dtype == of_adapters
        assert relative_error(ours[name], expected) <= 2 * relative_error(theirs[name], expected)
    with torch.autocast(place, enabled=bool(autocast), **autocast):
        with torch.no_grad():
            without_gradients = model(ids).logits
        assert torch.equal(model(ids).logits, without_gradients)


def test_the_gradients_of_f32_adapters_are_not_rounded(place):
    model, _ = make_twins("Qwen3", place, BF16)
    for name, gradient in step(model, make_ids(place)).items():
        assert not torch.equal(gradient, gradient.bfloat16().float()), name


def test_f32_adapters_on_an_f16_model_stay_with_peft(place):
    model, _ = make_twins("Qwen3", place, F16)
    with adapters_called(model) as called:
        model(make_ids(place))
    assert len(called) == PROJECTIONS
    row = row_of(model, "lora.Linear")
    assert not row.operators and "torch.float16" in row.reason


def test_a_layer_that_is_called_takes_its_siblings_with_it(place):
    model, stock = make_twins("Qwen3", place, target_modules=["q_proj", "o_proj"])
    first_layer(model).self_attn.k_proj.register_forward_hook(lambda *_: None)
    with adapters_called(model) as called:
        assert_trains_alike(model, stock, make_ids(place))
    assert len(called) == 1
    rows = {row.reason: row.count for row in treadle.report(model).rows if row.role == "adapter"}
    assert rows == {"": 2 * LAYERS - 1, "a layer that shares its input must be called": 1}


class OwnLora(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.linear = linear
        self.lora_A = torch.nn.Linear(linear.in_features, 4, bias=False)
        self.lora_B = torch.nn.Linear(4, linear.out_features, bias=False)

    def forward(self, x):
        return self.linear(x) + self.lora_B(self.lora_A(x))


@pytest.mark.parametrize("name", ["self_attn.q_proj", "mlp.gate_proj", "mlp.down_proj"])
def test_a_lora_layer_that_is_not_peft_s_is_called(place, name):
    stock = make_model("Qwen3", place)
    layer = stock.model.layers[0]
    layer.set_submodule(name, OwnLora(layer.get_submodule(name)).to(place))
    model = treadle.patch(copy.deepcopy(stock))
    assert_trains_alike(model, stock, make_ids(place))
    assert not row_of(model, "lora.OwnLora").operators


def test_disabling_merging_and_switching(place):
    models, ids = make_twins("Qwen3", place), make_ids(place)
    seen = []

    def compare():
        with torch.no_grad(), adapters_called(models[0]) as called:
            ours, theirs = (each(ids).logits for each in models)
        assert_near(ours, theirs, 1e-4)
        seen.append(theirs)
        return len(called)

    assert compare() == 0
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert compare() == 0
    assert relative_error(seen[1], seen[0]) > 0.1
    for each in models:
        each.merge_adapter()
    assert compare() == 0
    # PEFT unmerges a layer when it is first called while disabled.
    with models[0].disable_adapter(), models[1].disable_adapter():
        compare()
    assert_near(seen[3], seen[1], 1e-4)

    for each in models:
        torch.manual_seed(3)
        second = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False)
        each.add_adapter("second", second)
        each.set_adapter("second")
    assert compare() == 0
    for each in models:
        each.base_model.set_adapter(["default", "second"])
    # v_proj has two adapters, and takes q_proj and k_proj with it.
    assert compare() == 4 * LAYERS


def test_a_disabled_adapter_is_not_read(place):
    model, _ = make_twins("Qwen3", place)
    ids = make_ids(place)
    with model.disable_adapter():
        expected = model(ids).logits
        for name, parameter in model.named_parameters():
            if "lora" in name:
                parameter.data.fill_(torch.nan)
        assert torch.equal(model(ids).logits, expected)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_new_adapter_changes_no_bit_of_the_disabled_model(place, family, dropout, dtype):
    model, _ = make_twins(family, place, dtype, init_lora_weights=True, lora_dropout=dropout)
    ids = make_ids(place, 4, 32)
    with torch.no_grad(), model.disable_adapter():
        reference = model.train()(ids).logits
    assert torch.equal(model(ids).logits, reference)


def hook(path):
    def change(model):
        part = first_layer(model).self_attn.o_proj.get_submodule(path)
        part.register_forward_hook(lambda module, args, output: 2 * output)

    return change


def own_dropout(model):
    first_layer(model).self_attn.o_proj.lora_dropout["default"] = torch.nn.Tanh()


def tensor_scale(model):
    first_layer(model).self_attn.o_proj.scaling["default"] = torch.tensor(0.3)


@pytest.mark.parametrize(
    ("settings", "change", "reason"),
    [
        ({"use_dora": True}, None, "DoraLinearVariant"),
        ({"lora_bias": True}, None, "a bias"),
        ({"lora_dropout": 1.0}, None, "drops everything"),
        ({}, hook(""), "it has a hook"),
        ({}, hook("base_layer"), "base layer has a hook"),
        ({}, hook("lora_A.default"), "adapter has a hook"),
        ({}, hook("lora_B.default"), "adapter has a hook"),
        ({}, hook("lora_dropout.default"), "dropout has a hook"),
        ({}, own_dropout, "not torch's"),
        ({}, tensor_scale, "not a number"),
    ],
)
def test_what_is_not_plain_stays_with_peft(place, settings, change, reason):
    model, stock = make_twins("Llama", place, **settings)
    for each in (model, stock) if change else ():
        change(each)
    ids = make_ids(place)
    with adapters_called(model) as called:
        assert_near(model.train()(ids).logits, stock.train()(ids).logits)
    assert any("layers.0.self_attn.o_proj" in name for name in called)
    rows = [row for row in treadle.report(model).rows if row.role == "adapter"]
    assert any(reason in row.reason and not row.operators for row in rows)


def test_a_batch_of_several_adapters_stays_with_peft(place):
    models, ids = make_twins("Qwen3", place), make_ids(place)
    names = ["default", "__base__"]
    assert_near(*(each.eval()(ids, adapter_names=names).logits for each in models))


@pytest.mark.parametrize("has_run", [False, True])
def test_a_changed_forward_stays_with_peft_while_it_lasts(has_run, monkeypatch):
    lora._known.cache_clear()
    model, stock = make_twins()
    ids = make_ids()
    if has_run:
        model(ids)
    forward = peft.tuners.lora.Linear.forward
    monkeypatch.setattr(peft.tuners.lora.Linear, "forward", lambda self, x: forward(self, x) / 2)
    assert_trains_alike(model, stock, ids)
    monkeypatch.undo()
    assert row_of(model, "lora.Linear").operators


def test_a_subclass_with_another_forward_stays_with_peft():
    class Halved(peft.tuners.lora.Linear):
        def forward(self, x):
            return self.base_layer(x) / 2

    models = make_twins()
    for each in models:
        first_layer(each).mlp.up_proj.__class__ = Halved
    assert_trains_alike(*models, make_ids())
    assert "not a known form" in row_of(models[0], "lora.Halved").reason


@pytest.mark.parametrize("comes", [False, True])
def test_a_hook_between_a_forward_and_its_recomputation(place, comes):
    model, stock = make_twins("Qwen3", place)
    model.gradient_checkpointing_enable()
    ids, adapter = make_ids(place), first_layer(model).mlp.up_proj.lora_A["default"]
    handle = None if comes else adapter.register_forward_hook(lambda *_: None)
    loss = model.train()(ids, labels=ids).loss
    adapter.register_forward_hook(lambda *_: None) if comes else handle.remove()
    loss.backward()
    step(stock, ids)
    assert_same_gradients(model, stock)


def test_accumulation_a_retained_graph_and_autocast_in_the_backward(place):
    models, ids = make_twins("Qwen3", place), make_ids(place)
    # On a GPU, PyTorch's f32 attention is made of products, whose backward autocast would reach.
    with any_attention(place):
        losses = [each.train()(ids, labels=ids).loss for each in models]
    for loss in losses:
        loss.backward(retain_graph=True)
    with torch.autocast(place, BF16):
        losses[0].backward()
    losses[1].backward()
    assert_same_gradients(*models)


def test_a_result_can_be_overwritten_and_a_gradient_expanded(place):
    models = make_twins("Qwen3", place)
    x = torch.randn(3, 2, 64, device=place)[..., ::2].transpose(0, 1)
    grads = []
    for each in models:
        leaf = x.detach().requires_grad_()
        first_layer(each).mlp(leaf).mul_(2).sum().backward()
        grads.append(leaf.grad)
    assert_near(*grads)
    assert_same_gradients(*models)


@pytest.mark.parametrize("shape", [(32,), (0, 32), (2, 0, 32)])
def test_an_mlp_takes_any_leading_axes(place, shape):
    x = torch.randn(shape, device=place)
    torch.testing.assert_close(*(first_layer(each).mlp(x) for each in make_twins("Qwen3", place)))


def test_what_the_backward_cannot_do_is_named(place):
    mlp = first_layer(make_twins("Qwen3", place)[0]).mlp
    x = torch.randn(20, 32, device=place, requires_grad=True)
    with pytest.raises(RuntimeError, match="create_graph=True is not supported"):
        torch.autograd.grad(mlp(x).sum(), x, create_graph=True)
    with pytest.raises(TypeError, match="batched by vmap"):
        torch.autograd.functional.jacobian(mlp, x, vectorize=True)


def test_the_backward_follows_the_policy_of_its_forward(device, monkeypatch):
    fuse_at_any_size(monkeypatch)
    model, _ = make_twins("Qwen3", device)
    ids = make_ids(device)
    with treadle.policy(per_op={"gate_up_gradients": ["reference"]}):
        loss = model.train()(ids, labels=ids).loss
    with pytest.raises(treadle.UnsupportedError, match="gate_up_gradients"):
        loss.backward()


def test_a_large_models_mlp_is_fused(device, monkeypatch):
    fuse_at_any_size(monkeypatch)
    model, _ = make_twins("Qwen3", device)
    with counted_calls() as counts:
        step(model, make_ids(device))
    assert counts["gated_linear"] == counts["gate_up_gradients"] == LAYERS


def test_generation_and_a_pickle(place):
    model, stock = make_twins("Qwen3", place)
    model, ids = pickle.loads(pickle.dumps(model.base_model.model)), make_ids(place, 1, 4)
    with adapters_called(model) as called:
        tokens = model.eval().generate(ids, max_new_tokens=6, do_sample=False)
    assert not called
    assert torch.equal(tokens, stock.eval().generate(ids, max_new_tokens=6, do_sample=False))


def test_torch_compile_traces_pefts_code(place):
    model, stock = make_twins("Qwen3", place)
    torch.compiler.reset()
    first_layer(model).mlp.compile(backend="eager", fullgraph=True)
    assert_trains_alike(model, stock, make_ids(place))
