"""`patch(model, fp8=True)`."""

import copy
import functools
import pickle
import weakref

import peft
import pytest
import torch
import transformers
from fp8_checks import (
    DTYPE_OF_ATTENTION,
    WHOLE,
    WIDE_HEADS,
    allow_fp8,
    assert_as_near_as_emulated,
    assert_equal,
    emulate,
    gradients,
    in_fp8,
    recorded_casts,
)
from tiny_models import (
    FAMILIES,
    LAYERS,
    assert_near,
    counted_calls,
    make_ids,
    make_model,
    make_other,
    relative_error,
    row_of,
)
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import treadle
from treadle._torch import fp8

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
_BOTH_FORMS = [("Qwen3", {}), ("Qwen3", WIDE_HEADS), ("Gemma3", WHOLE)]


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients(place, family):
    stock = make_model(family, place)
    assert_as_near_as_emulated(in_fp8(copy.deepcopy(stock)), stock, make_ids(place, length=33))


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Qwen3", "Gemma3"])
@pytest.mark.parametrize(
    "sizes",
    [{}, {**WHOLE, "intermediate_size": 144}, {**WHOLE, "head_dim": 256}],
    ids=["tiny", "wide", "heads"],
)
def test_the_fused_steps_round_as_separate_layers_do(family, sizes):
    """In f32 on the CPU most batches round alike. In the others one value flips, and spreads."""
    stock = make_model(family, **sizes)

    def gap(ids):
        actual, expected = gradients(model, ids), gradients(emulated, ids)
        return max(relative_error(actual[name], expected[name]) for name in expected)

    with allow_fp8("cpu"):
        model, emulated = in_fp8(copy.deepcopy(stock)), emulate(stock)
        assert any(gap(make_ids(length=4)) < 1e-4 for _ in range(10))


@pytest.mark.parametrize(("family", "head_dim"), [("Qwen2", 64), ("Qwen2", 128), ("Gemma3", 256)])
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_16_bits_in_whole_tiles(place, dtype, family, head_dim):
    stock = make_model(family, place, dtype, **{**WHOLE, "head_dim": head_dim})
    assert_as_near_as_emulated(in_fp8(copy.deepcopy(stock)), stock, make_ids(place, length=64))


@pytest.mark.parametrize(("family", "sizes"), _BOTH_FORMS)
def test_autocast_over_f32_weights(place, family, sizes):
    def under_autocast(model, ids):
        with torch.autocast(place, BF16):
            loss = model.train()(ids, labels=ids).loss
            assert model.model(ids).last_hidden_state.dtype == F32
            assert model(ids).logits.dtype == BF16
        loss.backward()
        return {name: each.grad for name, each in model.named_parameters()}

    stock, ids = make_model(family, place, **sizes), make_ids(place, length=64)
    assert_as_near_as_emulated(in_fp8(copy.deepcopy(stock)), stock, ids, under_autocast)


def test_a_layer_takes_twelve_products_and_its_norms_and_activation_write_fp8(place):
    model = in_fp8(make_model("Qwen3", place, BF16, **WHOLE))
    with counted_calls() as counts:
        gradients(model, make_ids(place, length=64))
    assert counts["linear_fp8"] == 12 * LAYERS
    assert counts["rms_norm_fp8_tiles"] == 4 * LAYERS and counts["rms_norm"] == 1
    assert counts["gated_fp8_tiles"] == counts["gated_gradients_fp8_tiles"] == LAYERS
    assert counts["rotary_gradients_fp8_tiles"] == LAYERS and not counts["qk_norm_rotary_backward"]
    assert not counts["swiglu"] and counts["linear_cross_entropy"] == 1
    if place == "cuda":
        assert ("linear_fp8", "cuda", "native") not in treadle.call_counts()


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(
    ("family", "head_dim"), [("Qwen3", 128), ("Llama", 64), ("Gemma3", 128), ("Gemma3", 256)]
)
def test_only_the_weights_are_cast_by_themselves(place, family, head_dim, checkpointed):
    sizes = {**WHOLE, "head_dim": head_dim}
    model = in_fp8(make_model(family, place, DTYPE_OF_ATTENTION[place], **sizes))
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    with recorded_casts() as casts, counted_calls() as counts:
        gradients(model, make_ids(place, length=40))
    weights = {each.data_ptr() for each in model.parameters()}
    assert casts and [each.shape for each in casts if each.data_ptr() not in weights] == []
    assert counts["rms_norm_gradient_fp8_tiles"] == 2 * LAYERS + 1
    assert counts["attention_fp8_tiles_backward"] == LAYERS
    assert counts["attention"] == 0 or place == "cpu"


@pytest.mark.parametrize("mask", ["left", "right", "packed"])
def test_attention_writes_fp8_under_a_mask(place, mask):
    stock = make_model("Llama", place, DTYPE_OF_ATTENTION[place], **WIDE_HEADS)
    ids, tokens = make_ids(place, length=70), torch.arange(70, device=place).expand(2, -1)
    kept = {"left": tokens >= 9, "right": tokens < 61}.get(mask, tokens >= 0)
    inputs = {"position_ids": tokens % 30} if mask == "packed" else {"attention_mask": kept.long()}
    # A padded token's result is anything, so it predicts no label.
    inputs["labels"] = ids.masked_fill(~(kept & kept.roll(1, 1)), -100)
    with counted_calls() as counts:
        assert_as_near_as_emulated(in_fp8(copy.deepcopy(stock)), stock, ids, **inputs)
    assert counts["attention_fp8_tiles"] == counts["gated_gradients_fp8_tiles"] == LAYERS


def test_a_backward_in_inference_mode(place):
    model, ids = in_fp8(make_model("Qwen3", place)), make_ids(place)
    expected = gradients(copy.deepcopy(model), ids)
    loss = model.train()(ids, labels=ids, use_cache=False).loss
    with torch.inference_mode():
        loss.backward()
    assert_equal({name: each.grad for name, each in model.named_parameters()}, expected)


def test_a_backward_that_stops_between_layers_leaves_nothing_behind(place):
    model, ids = in_fp8(make_model("Qwen3", place)), make_ids(place)
    outputs = []
    # With output_hidden_states, the next layer would hand over no gradient.
    with model.model.layers[0].register_forward_hook(lambda *call: outputs.append(call[-1])):
        loss = model(ids, labels=ids).loss
    # A GPU's autograd thread would hold the gradient for a moment after `grad` has returned.
    with torch.autograd.set_multithreading_enabled(False):
        gradient = weakref.ref(torch.autograd.grad(loss, outputs[0])[0])
    assert gradient() is None


def _double_the_data(grad):
    grad.data.mul_(2)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("hook", [lambda grad: grad.mul_(2), _double_the_data], ids=["mul", "data"])
def test_a_changed_gradient_is_cast_again(place, hook, late):
    """A norm's gradient has already written the old one in FP8."""
    model, ids = in_fp8(make_model("Qwen3", place)), make_ids(place)

    def with_hook(hook):
        def watch(module, inputs, out):
            outputs.append(out) if late else out.register_hook(hook)

        outputs = []
        model.zero_grad()
        with model.model.layers[0].register_forward_hook(watch):
            loss = model(ids, labels=ids).loss
        for out in outputs:
            out.register_hook(hook)
        loss.backward()
        return {name: each.grad for name, each in model.named_parameters()}

    assert_equal(with_hook(hook), with_hook(lambda grad: 2 * grad))


@pytest.mark.parametrize("change", ["second_use", "node_hook"])
def test_a_gradient_that_autograd_changes_is_cast_again(place, change):
    model, ids = in_fp8(make_model("Qwen3", place)), make_ids(place)

    def run(is_joined):
        def watch(module, inputs, out):
            # Another node between the layers keeps the FP8 from being handed over.
            outputs.append(out if is_joined else out * 1)
            return outputs[0]

        outputs = []
        model.zero_grad()
        with model.model.layers[0].register_forward_hook(watch):
            loss = model(ids, labels=ids).loss
        if change == "second_use":
            loss = loss + outputs[0].square().mean()
        else:
            outputs[0].grad_fn.register_prehook(lambda grads: (grads[0].mul_(2),))
        loss.backward()
        return {name: each.grad for name, each in model.named_parameters()}

    assert_equal(run(True), run(False))


@pytest.mark.parametrize(("family", "sizes"), _BOTH_FORMS)
@pytest.mark.parametrize("trained", ["down_proj", "gate_proj", "k_proj", "o_proj", "layernorm"])
def test_frozen_parameters_change_no_other_gradient(place, trained, family, sizes):
    model, ids = in_fp8(make_model(family, place, **sizes)), make_ids(place)
    expected = {name: each for name, each in gradients(model, ids).items() if trained in name}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    with counted_calls() as counts:
        assert_equal(gradients(model, ids), expected)
    assert counts["linear_fp8"] <= 9 * LAYERS


@pytest.mark.parametrize(("family", "sizes"), _BOTH_FORMS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_changes_no_bit(place, reentrant, family, sizes):
    model, ids = in_fp8(make_model(family, place, BF16, **sizes)), make_ids(place)
    checkpointed = copy.deepcopy(model)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    # Scales that were kept from an earlier step would be far off.
    for factor in (1, 100, 0.01):
        for each in (model, checkpointed):
            each.model.layers[0].input_layernorm.weight.data.fill_(factor)
        assert_equal(gradients(checkpointed, ids), gradients(model, ids))


def test_a_hook_that_comes_before_the_recomputation(place):
    model, ids = in_fp8(make_model("Qwen3", place)), make_ids(place)
    expected = gradients(copy.deepcopy(model), ids)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    loss = model.train()(ids, labels=ids, use_cache=False).loss
    for layer in model.model.layers:
        for module in (layer.mlp.up_proj, layer.self_attn.v_proj):
            module.register_forward_hook(lambda *_: None)
    loss.backward()
    assert_equal({name: each.grad for name, each in model.named_parameters()}, expected)


def test_selective_checkpointing_and_other_modes_see_the_products(place):
    stock, ids = make_model("Qwen3", place), make_ids(place, length=33)
    model, seen = in_fp8(copy.deepcopy(stock)), []

    def keep_products(context, op, *args, **kwargs):
        seen.append(op)
        is_product = op is torch.ops.treadle.fp8_projection.default
        return CheckpointPolicy.MUST_SAVE if is_product else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, keep_products)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    assert_as_near_as_emulated(model, stock, ids)
    assert torch.ops.treadle.fp8_projection.default in seen
    with FlopCounterMode(display=False), counted_calls() as counts:
        model.eval()(ids)
    assert counts["linear_fp8"] == 7 * LAYERS


@pytest.mark.gpu
def test_a_policy_may_prefer_hopper():
    with allow_fp8("cuda"), treadle.policy(prefer="hopper"):
        stock = make_model("Qwen3", "cuda", BF16, **WHOLE)
        assert_as_near_as_emulated(in_fp8(copy.deepcopy(stock)), stock, make_ids("cuda", length=64))


def test_offloading_keeps_the_strides_that_cublas_needs(place, monkeypatch):
    model, ids = in_fp8(make_model("Qwen3", place, head_dim=64)), make_ids(place, length=70)
    expected, multiply, strides = gradients(model, ids), fp8.multiply, []

    def watch(x, weight, *rest):
        of_squares = weight.scales.stride(0) % 4 if len(weight.scales) > 1 else 0
        strides.append((x.scales.stride(0), of_squares))
        return multiply(x, weight, *rest)

    monkeypatch.setattr(fp8, "multiply", watch)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        actual = gradients(model, ids)
    assert set(strides) == {(1, 0)}
    for name, gradient in expected.items():
        assert_near(actual[name], gradient, 1e-2)


def test_accumulation_and_a_loss_scale(place):
    model, batches = in_fp8(make_model("Llama", place)), [make_ids(place) for _ in range(2)]
    first, second = (gradients(model, ids) for ids in batches)
    gradients(model, batches[0], 2.0**12)
    (model(batches[1], labels=batches[1], use_cache=False).loss * 2.0**12).backward()
    for name, parameter in model.named_parameters():
        assert_near(parameter.grad / 2**12, first[name] + second[name], 1e-6)


@pytest.mark.parametrize(("family", "sizes"), _BOTH_FORMS)
def test_the_bits_are_the_same_with_gradients_off(place, family, sizes):
    model, ids = in_fp8(make_model(family, place, BF16, **sizes)), make_ids(place, length=64)
    with torch.no_grad():
        expected = model(ids).logits
    assert torch.equal(model(ids).logits, expected)


def test_a_decoding_step_runs_as_without_fp8(place):
    plain, ids = treadle.patch(make_model("Qwen3", place, BF16)), make_ids(place, length=1)
    model, results = in_fp8(copy.deepcopy(plain)), []
    for each in (plain, model):
        with torch.no_grad(), counted_calls() as counts:
            results.append((each(ids).logits.tolist(), counts))
    assert results[0] == results[1]
    with counted_calls() as counts:
        assert model.generate(make_ids(place), max_new_tokens=3, do_sample=False).shape == (2, 12)
    assert counts["linear_fp8"] == 4 * LAYERS


@pytest.mark.parametrize(
    "name", ["self_attn", "self_attn.k_proj", "self_attn.o_proj", "input_layernorm", "mlp.up_proj"]
)
@pytest.mark.parametrize("family", ["Qwen3", "Gemma3"])
def test_a_module_with_a_hook_is_called(place, family, name):
    stock, ids = make_model(family, place), make_ids(place, length=33)
    model = in_fp8(copy.deepcopy(stock))

    def double(module, inputs, out):
        return (2 * out[0], *out[1:]) if isinstance(out, tuple) else 2 * out

    for each in (model, stock):
        each.model.layers[0].get_submodule(name).register_forward_hook(double)
    assert_as_near_as_emulated(model, stock, ids)


def test_a_result_may_be_overwritten(place):
    model = in_fp8(make_model("Qwen3", place))
    mlp, x = model.model.layers[0].mlp, torch.randn(2, 5, 32, device=place, requires_grad=True)
    for module in (mlp, mlp.up_proj):
        (expected,) = torch.autograd.grad((module(x) * 2).sum(), x)
        assert torch.equal(torch.autograd.grad(module(x).mul_(2).sum(), x)[0], expected)


@pytest.mark.parametrize(("family", "count"), [("Phi3", 4), ("GPTNeoX", 4), ("Mixtral", 4)])
@pytest.mark.filterwarnings("ignore:treadle.patch")
def test_other_models_but_not_their_routers_or_heads(place, family, count):
    stock, ids = make_other(family).to(place), make_ids(place)
    model = in_fp8(copy.deepcopy(stock))
    assert row_of(model, "Fp8Linear").count == count
    assert type(model.get_output_embeddings()) is torch.nn.Linear
    with counted_calls() as counts:
        assert 1e-3 < relative_error(model(ids).logits, stock(ids).logits) < 0.15
    assert counts["linear_fp8"] >= 2


def test_torch_compile_traces_it(place):
    torch.compiler.reset()
    stock, ids = make_model("Qwen3", place), make_ids(place, length=33)
    model = in_fp8(copy.deepcopy(stock))
    model.compile(backend="aot_eager", fullgraph=True)
    with counted_calls() as counts:
        assert_as_near_as_emulated(model, stock, ids)
    assert counts["linear_fp8"] == 3 * 7 * LAYERS


def test_parameters_and_checkpoints_stay_as_they_are(place, tmp_path):
    stock, ids = make_model("Qwen2", place, BF16), make_ids(place)
    model = in_fp8(copy.deepcopy(stock))
    logits = model(ids).logits
    assert_equal(model.state_dict(), stock.state_dict())
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=BF16).to(place)
    assert_equal(loaded.state_dict(), stock.state_dict())
    pickled = pickle.dumps(model)
    assert b"treadle._patch.fp8_linear" in pickled and b"Fp8Linear" in pickled
    assert torch.equal(pickle.loads(pickled)(ids).logits, logits)

    plain = treadle.patch(copy.deepcopy(stock))
    assert torch.equal(treadle.patch(copy.deepcopy(model))(ids).logits, plain(ids).logits)
    treadle.unpatch(model)
    assert list(map(type, model.modules())) == list(map(type, stock.modules()))


def test_the_report_names_the_layers_that_stay_in_16_bits(place):
    stock, ids = make_model("Qwen3", place, intermediate_size=40), make_ids(place, length=33)
    model = in_fp8(copy.deepcopy(stock))
    rows = [row for row in treadle.report(model).rows if row.role == "projection"]
    assert [(row.count, row.operators, row.reason) for row in rows] == [
        (4 * LAYERS, ("linear_fp8",), ""),
        (3 * LAYERS, (), "FP8 needs widths that are multiples of 16"),
    ]
    assert_as_near_as_emulated(model, stock, ids)
    assert all(row.role != "projection" for row in treadle.report(treadle.patch(model)).rows)


def test_gates_and_routers_stay_in_16_bits(place):
    def block(name, outputs):
        module = type(name, (torch.nn.Module,), {})()
        module.layer = torch.nn.Linear(256, outputs, device=place)
        return module

    blocks = block("MLP", 128), block("GateMLP", 32), block("RouterMLP", 128)
    in_fp8(torch.nn.ModuleList(blocks))
    assert [type(each.layer).__name__ for each in blocks] == ["Fp8Linear", "Linear", "Linear"]


@pytest.mark.filterwarnings("ignore:treadle.patch")
def test_a_shared_expert_decodes_in_16_bits(place):
    sizes = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 48}
    model = in_fp8(make_other("Qwen2Moe", num_experts=4, **sizes).to(place))
    for length, products in ((64, 5), (1, 0)):
        with torch.no_grad(), counted_calls() as counts:
            model(make_ids(place, length=length))
        assert counts["linear_fp8"] == products


def test_peft_s_saved_modules_run_in_fp8(place):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["down_proj"])
    model = in_fp8(peft.get_peft_model(make_model("Qwen3", place), config))
    assert row_of(model, "Fp8Linear").count == 8 * LAYERS


def test_a_parametrized_layer_leaves_fp8_too(place):
    model = in_fp8(make_model("Qwen3", place))
    torch.nn.utils.parametrizations.weight_norm(model.model.layers[0].mlp.up_proj)
    assert row_of(model, "Fp8Linear").count == 7 * LAYERS
    with counted_calls() as counts:
        treadle.patch(model)(make_ids(place))
    assert not counts["linear_fp8"]


@pytest.mark.gpu
def test_a_policy_cannot_slip_in_the_slow_product():
    with treadle.policy(prefer="native"), pytest.raises(treadle.UnsupportedError, match="prefer"):
        in_fp8(make_model("Qwen3", "cuda"))


def test_what_linear_refuses_is_still_refused(place):
    mlp = in_fp8(make_model("Qwen3", place)).model.layers[0].mlp
    for x in (torch.ones(2, 5, 48), torch.ones(2, 5, 32, dtype=BF16)):
        with pytest.raises(RuntimeError, match=r"shapes cannot be multiplied|dtype"):
            mlp(x.to(place))
    assert mlp(torch.ones(2, 0, 32, device=place)).shape == (2, 0, 32)


def test_a_device_with_no_fp8_gets_a_clear_error(monkeypatch):
    message = "fp8=True needs a Hopper GPU .* the CPU has no FP8 instructions"
    model = make_model()
    classes = list(map(type, model.modules()))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(treadle.UnsupportedError, match=message):
        in_fp8(model)
    assert list(map(type, model.modules())) == classes

    # It may yet be moved to the GPU, as Trainer does.
    with monkeypatch.context() as with_a_gpu:
        with_a_gpu.setattr(torch.cuda, "device_count", lambda: 1)
        in_fp8(model)
    for module, x in (
        (model, make_ids()),
        (model.model.layers[0].mlp.up_proj, torch.ones(1, 3, 32)),
    ):
        with pytest.raises(treadle.UnsupportedError, match=message):
            module(x)


def test_bad_requests(place):
    with pytest.raises(TypeError, match="fp8 is 'yes', expected True or False"):
        treadle.patch(make_model(), fp8="yes")
    with pytest.raises(treadle.UnsupportedError, match="no attention or MLP of Sequential"):
        in_fp8(torch.nn.Sequential(torch.nn.Linear(32, 32)).to(place))
