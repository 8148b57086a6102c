"""A patched model answers as the stock one does, and stays an ordinary transformers model."""

import copy
import functools
import inspect
import io

import accelerate
import pytest
import torch
import transformers
from tiny_models import (
    FAMILIES,
    LAYERS,
    assert_near,
    assert_trains_alike,
    cache_keyword,
    counted_calls,
    make_ids,
    make_model,
    make_pair,
    relative_error,
)
from transformers.models.qwen3 import modeling_qwen3

import treadle
from treadle._patch import kernels, npu

pytestmark = pytest.mark.filterwarnings("error:treadle.patch")


def assert_same_logits(model, stock, ids, **kwargs):
    """Returns the operators that `model` called."""
    with torch.no_grad():
        expected = stock.eval()(ids, **kwargs).logits
        with counted_calls() as counts:
            assert_near(model.eval()(ids, **kwargs).logits, expected)
    return counts


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_and_every_step_is_fused(family, device):
    stock, patched = make_pair(family, device)
    counts = assert_same_logits(patched, stock, make_ids(device))
    is_gemma = family.startswith("Gemma")
    assert counts["rms_norm"] == (3 if is_gemma else 1) * LAYERS + 1
    assert counts["add_rms_norm"] == LAYERS
    assert counts["geglu" if is_gemma else "swiglu"] == LAYERS
    assert counts["qk_norm_rotary" if family.endswith("3") else "apply_rotary"] == LAYERS


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_of_a_padded_batch_are_equal(family, cache, device):
    stock, patched = make_pair(family, device)
    ids = make_ids(device)
    ids[0, :3] = 0
    options = {
        "attention_mask": (ids != 0).long(),
        "max_new_tokens": 6,
        "cache_implementation": cache,
        "disable_compile": True,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    actual, expected = (model.eval().generate(ids, **options) for model in (patched, stock))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_near(torch.stack(actual.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Gemma3"])
@torch.no_grad()
def test_16_bit_models_are_as_accurate_as_stock(family, dtype, device):
    stock, patched = make_pair(family, device, dtype)
    ids = make_ids(device, batch=8)
    exact = copy.deepcopy(stock).double()(ids).logits
    logits = patched(ids).logits
    assert logits.dtype == dtype
    assert relative_error(logits, exact) <= 1.2 * relative_error(stock(ids).logits, exact)


def test_decoding_uses_our_linear_layers(device):
    stock, patched = make_pair("Llama", device)
    counts = assert_same_logits(patched, stock, make_ids(device, length=1))
    assert counts["linear"] == 7 * LAYERS + 1


@pytest.mark.parametrize(
    ("activation", "fused"), [("gelu", True), ("gelu_new", True), ("swish", True), ("relu", False)]
)
def test_other_activations(activation, fused, device):
    stock, patched = make_pair("Llama", device, hidden_act=activation)
    counts = assert_same_logits(patched, stock, make_ids(device))
    assert counts["geglu"] + counts["swiglu"] == LAYERS * fused
    assert_trains_alike(patched, stock, make_ids(device))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_attention_function_gets_the_stock_arguments(family):
    calls = []

    def attend(module, query, key, value, mask, **kwargs):
        calls.append({name: item for name, item in kwargs.items() if name != "position_ids"})
        return query.transpose(1, 2), None

    transformers.AttentionInterface.register("recorded", attend)
    for model in make_pair(family, attn_implementation="recorded", attention_dropout=0.25):
        model.train()(make_ids(), a_future_argument=3)
    assert calls[0]["a_future_argument"] == 3
    assert calls[:LAYERS] == calls[LAYERS:]


@torch.no_grad()
def test_output_options(device):
    stock, patched = make_pair("Qwen3", device, attn_implementation="eager")
    ids = make_ids(device)
    options = {"output_hidden_states": True, "output_attentions": True}
    actual, expected = patched(ids, **options), stock(ids, **options)
    assert actual.keys() == expected.keys()
    for field in ("hidden_states", "attentions"):
        assert_near(torch.stack(actual[field]), torch.stack(expected[field]))
    for keep in (2, torch.tensor([0, 5], device=device)):
        assert_same_logits(patched, stock, ids, logits_to_keep=keep)

    as_tuple = patched(ids, torch.ones_like(ids), return_dict=False)
    assert isinstance(as_tuple, tuple)
    assert len(as_tuple) == len(stock(ids, return_dict=False))
    assert_near(as_tuple[0], expected.logits)
    with pytest.raises(TypeError, match="input_ids"):
        patched(ids, input_ids=ids)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@torch.no_grad()
def test_the_older_name_of_the_cache_still_works():
    stock, patched = make_pair()
    ids = make_ids()
    cache = patched(ids[:, :-1], use_cache=True)[cache_keyword(patched)]
    assert_near(patched(ids[:, -1:], past_key_values=cache).logits, stock(ids).logits[:, -1:])


@pytest.mark.parametrize("family", ["Qwen3", "Gemma3"])
def test_a_hook_on_any_module_sees_and_changes_the_stock_values(family):
    stock, patched = make_pair(family)
    ids = make_ids(batch=1, length=4)
    seen = []

    def scale(module, args, output):
        seen.append(output[0] if isinstance(output, tuple) else output)
        return (1.5 * seen[-1], *output[1:]) if isinstance(output, tuple) else 1.5 * output

    layer = stock.model.layers[0].named_modules(prefix="model.layers.0")
    for name in [*dict(layer), "model.norm", "lm_head"]:
        hooks = [each.get_submodule(name).register_forward_hook(scale) for each in (stock, patched)]
        seen.clear()
        assert_same_logits(patched, stock, ids)
        assert_trains_alike(patched, stock, ids)
        assert len(seen) == 4, name
        assert_near(seen[1], seen[0])
        for hook in hooks:
            hook.remove()


@pytest.mark.parametrize(
    "register",
    [
        "register_forward_pre_hook",
        "register_full_backward_hook",
        "register_full_backward_pre_hook",
    ],
)
def test_other_kinds_of_hook_fire(register):
    patched = treadle.patch(make_model())
    layer = patched.model.layers[1]
    modules = [each for each in layer.modules() if not any(each.children())] + [patched.lm_head]
    fired = set()
    for module in modules:
        getattr(module, register)(lambda module, *_: fired.add(module))
    ids = make_ids()
    patched(ids, labels=ids).loss.backward()
    assert fired == set(modules)


def test_a_global_hook_sees_every_module():
    patched = treadle.patch(make_model())
    fired = set()
    with torch.nn.modules.module.register_module_forward_hook(lambda each, *_: fired.add(each)):
        patched(make_ids())
    assert fired == set(patched.modules()) - {patched.model.layers}


def test_replaced_forwards_and_parametrized_weights_are_honoured():
    stock, patched = make_pair()
    for model in (stock, patched):
        layer = model.model.layers[0]
        layer.post_attention_layernorm.forward = torch.tanh
        for module in (layer.input_layernorm, layer.self_attn.q_norm, layer.mlp.down_proj):
            torch.nn.utils.parametrize.register_parametrization(module, "weight", torch.nn.Tanh())
    assert_same_logits(patched, stock, make_ids(length=2))
    assert_trains_alike(patched, stock, make_ids())
    assert not assert_same_logits(treadle.unpatch(patched), stock, make_ids())


def test_only_this_instance_changes_and_unpatch_restores_it():
    stock, patched = make_pair()
    ids = make_ids()
    assert not assert_same_logits(stock, patched, ids)
    assert treadle.patch(patched) is patched
    assert repr(patched) == repr(stock)
    assert patched.state_dict().keys() == stock.state_dict().keys()
    for ours, theirs in zip(patched.modules(), stock.modules(), strict=True):
        assert isinstance(ours, type(theirs))
        assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)

    assert treadle.unpatch(patched) is patched
    assert not assert_same_logits(patched, stock, ids)
    for ours, theirs in zip(patched.modules(), stock.modules(), strict=True):
        assert type(ours) is type(theirs)
        assert vars(ours).keys() == vars(theirs).keys()


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_patched_and_has_its_own_weights(duplicate, device):
    stock, patched = make_pair(device=device)
    twin = duplicate(treadle.patch(patched, fused_loss=True))
    for parameter in patched.parameters():
        parameter.detach().zero_()
    ids = make_ids(device)
    assert assert_same_logits(twin, stock, ids)["qk_norm_rotary"] == LAYERS
    assert twin.eval()(ids, labels=ids).logits is None
    assert not assert_same_logits(treadle.unpatch(twin), stock, ids)


def test_save_pretrained_writes_the_stock_files(tmp_path):
    for name, model in zip(("stock", "patched"), make_pair(), strict=True):
        model.save_pretrained(tmp_path / name)
    stock, patched = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}
        for name in ("stock", "patched")
    )
    assert "model.safetensors" in stock
    assert patched == stock


@pytest.mark.parametrize("patch_first", [False, True])
def test_offloaded_layers(patch_first, device, tmp_path):
    stock = make_model("Llama", device)
    model = treadle.patch(make_model("Llama")) if patch_first else make_model("Llama")
    main = 0 if device == "cuda" else "cpu"
    resident = ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm")
    device_map = dict.fromkeys(resident, main) | {"model.layers.1": "disk", "lm_head": "disk"}
    accelerate.dispatch_model(model, device_map, offload_dir=tmp_path)
    assert model.lm_head.weight.is_meta
    if not patch_first:
        treadle.patch(model)
    ids = make_ids(device, length=2)
    assert assert_same_logits(model, stock, ids)["apply_rotary"] == LAYERS
    assert not assert_same_logits(treadle.unpatch(model), stock, ids)


def test_float64_and_meta_models_run_the_stock_code():
    stock, patched = make_pair(dtype=torch.float64)
    with counted_calls() as counts:
        assert_trains_alike(patched, stock, make_ids())
        patched.to("meta", torch.float32)
        assert patched(make_ids("meta"), use_cache=True).logits.shape == (2, 9, 96)
    assert not counts


@pytest.mark.filterwarnings("ignore")
def test_tracers_and_transforms_see_the_stock_code():
    stock, patched = (model.model.layers[0].mlp for model in make_pair())
    x = torch.randn(2, 3, 32)
    assert_near(torch.func.vmap(patched)(x), stock(x))
    if hasattr(torch.jit, "trace"):  # Later releases of torch have removed it.
        with torch.no_grad():
            assert_near(torch.jit.trace(patched, torch.randn_like(x))(x), stock(x))
    assert_near(torch.export.export(patched, (torch.randn_like(x),)).module()(x), stock(x))


def test_a_device_that_serves_only_some_operators(monkeypatch):
    """The CPU stands in for an NPU which lacks two operators and a gradient, and refuses one."""
    providers = treadle.providers

    def refuse(*args, **kwargs):
        raise treadle.UnsupportedError("no provider serves this call")

    missing = ("qk_norm_rotary", "swiglu_backward", "linear_cross_entropy")
    monkeypatch.setattr(npu, "providers", lambda op, on: providers(op, on) * (op not in missing))
    monkeypatch.setattr(kernels, "add_rms_norm", functools.wraps(treadle.add_rms_norm)(refuse))
    monkeypatch.setattr(kernels, "_COMPLETE", kernels.Kernels(is_complete=False))
    stock, patched = make_pair()
    counts = assert_same_logits(patched, stock, make_ids(length=2))
    assert counts == {"rms_norm": 4 * LAYERS + 1, "apply_rotary": LAYERS, "attention": LAYERS}
    with counted_calls() as counts:
        assert assert_trains_alike(patched, stock, make_ids()).logits is not None
    served = ("rms_norm", "apply_rotary", "attention")
    assert set(counts) == {*served, *(f"{name}_backward" for name in served)}


def test_a_subclass_with_its_own_forward_is_left_alone():
    class HalvedMLP(modeling_qwen3.Qwen3MLP):
        @functools.wraps(modeling_qwen3.Qwen3MLP.forward)
        def forward(self, x):
            return super().forward(x) / 2

    stock = make_model()
    stock.model.layers[0].mlp.__class__ = HalvedMLP
    with pytest.warns(UserWarning, match="left alone.*HalvedMLP") as caught:
        patched = treadle.patch(copy.deepcopy(stock))
    assert caught[0].filename == __file__
    assert assert_same_logits(patched, stock, make_ids())["swiglu"] == LAYERS - 1


def test_a_layer_changed_by_a_later_release_is_left_alone():
    release = dict(vars(modeling_qwen3))
    exec(
        "class Qwen3MLP(Qwen3MLP):\n"
        "    def forward(self, x):\n"
        "        return self.down_proj(self.act_fn(self.gate_proj(x)).clamp(max=0.1))",
        release,
    )
    stock = make_model()
    stock.model.layers[0].mlp.__class__ = release["Qwen3MLP"]
    with pytest.warns(UserWarning, match="left alone.*Qwen3MLP"):
        patched = treadle.patch(copy.deepcopy(stock))
    assert_same_logits(patched, stock, make_ids())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "settings",
    [
        {"normalized_shape": 16},
        {"normalized_shape": (4, 16), "eps": 1e-5},
        {"normalized_shape": 16, "elementwise_affine": False},
    ],
)
def test_any_other_model_gets_its_torch_norms_replaced(settings, dtype, device):
    stock = torch.nn.Sequential(torch.nn.RMSNorm(**settings)).to(device, dtype)
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter)
    patched = treadle.patch(copy.deepcopy(stock))
    # Small enough for eps to matter.
    x = 1e-3 * torch.randn(3, 4, 16, device=device, dtype=dtype)
    with counted_calls() as counts:
        assert_near(patched(x), stock(x), 1e-6 if dtype == torch.float32 else 4e-3)
    assert counts["rms_norm"] == 1
    with torch.autocast(device, torch.bfloat16):
        assert patched(x).dtype == stock(x).dtype
    with pytest.raises(RuntimeError, match="normalized_shape"):
        patched(x[..., :8])


def test_a_model_with_nothing_to_replace_gets_a_warning():
    with pytest.warns(UserWarning, match="no layer to replace in Linear"):
        treadle.patch(torch.nn.Linear(2, 2))


def test_bad_arguments():
    with pytest.raises(TypeError, match="expected a torch.nn.Module"):
        treadle.patch("Qwen/Qwen3-0.6B")
    with pytest.raises(TypeError, match="expected a torch.nn.Module"):
        treadle.unpatch(None)
    with pytest.raises(TypeError, match="fused_loss is 'no'"):
        treadle.patch(make_model(), fused_loss="no")
