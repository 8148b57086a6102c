"""Models with quantised experts: conversion, the patch, LoRA, and checkpoints."""

import copy
import json
import pickle
import re

import pytest
import torch
import transformers
from every_model import build
from safetensors.torch import load_file, save_file
from test_patch_experts import FAMILIES, blocks_of, row_of_experts
from test_patch_generate import assert_generates_alike, captures, reason_of  # noqa: F401, a fixture
from test_quantized_models import (  # noqa: F401, a fixture
    CHECKPOINTS,
    FORMATS,
    adapt,
    edited,
    load,
    quantized_layers,
    without_libraries,
)
from tiny_models import (
    assert_near,
    assert_trains_alike,
    assert_two_tokens_have_the_bits_of_a_batch,
    counted_calls,
    make_ids,
)
from transformers.integrations import moe

import treadle
from treadle import UnsupportedError
from treadle._quantized import loading
from treadle._quantized.experts_layer import STACKS, QuantizedExperts

EXPERTS = "model.layers.0.mlp.experts"
FLOAT8 = torch.float8_e4m3fn


def make(family="Qwen3Moe", **settings):
    return build(f"{family}ForCausalLM", **settings)


def quantized_blocks(model):
    return {name: each for name, each in model.named_modules() if type(each) is QuantizedExperts}


def make_twins(family, format, device="cpu", group=16, first=lambda model: model, **settings):
    """A quantised model, and a stock one with the same rounded weights, frozen."""
    stock = make(family, **settings).to(device)
    model = treadle.quantize(first(copy.deepcopy(stock)), format, group=group)
    weights = [stock.get_submodule(name).weight for name in quantized_layers(model)]
    with torch.no_grad():
        for block in blocks_of(stock):
            for each in (block.gate_up_proj, block.down_proj):
                each.requires_grad_(False)
                weights += (each.mT if block.is_transposed else each).unbind()
        for weight in weights:
            weight.copy_(treadle.quantize(weight, format, group=group).dequantize())
            weight.requires_grad_(False)
    return model, stock


def assert_same_stacks(model, other):
    ours, theirs = (quantized_blocks(each) for each in (model, other))
    assert ours and ours.keys() == theirs.keys()
    for name, block in ours.items():
        for stack in STACKS:
            first, second = (each.stack(stack).dequantize().cpu() for each in (block, theirs[name]))
            assert torch.equal(first, second), name


@pytest.mark.parametrize(("family", "format"), [*zip(FAMILIES, 3 * FORMATS, strict=False)])
def test_a_model_trains_as_its_rounded_twin_patched_or_not(device, family, format):
    (model, stock), ids = make_twins(family, format, device), make_ids(device)
    count = len(blocks_of(stock))
    for change in (lambda each: each, treadle.patch):
        with counted_calls() as counts:
            assert_trains_alike(change(model), stock, ids)
        assert counts["experts_quantized"] == counts["experts_quantized_backward"] == count > 0
    row = row_of_experts(model)
    assert (row.name, row.count) == (f"QuantizedExperts ({format})", count)
    assert (row.operators, row.reason) == (("experts_quantized",), "")
    assert len(quantized_blocks(treadle.unpatch(model))) == count


@pytest.mark.usefixtures("captures")
@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_a_model_that_was_patched_first_generates_with_graphs(device, family):
    model, stock = (each.eval() for each in make_twins(family, "int4", device, first=treadle.patch))
    ids = make_ids(device)
    assert_generates_alike(model, stock, ids, attention_mask=torch.ones_like(ids))
    assert not reason_of(model)


def test_strict_accepts_them_and_the_model_compiles_whole(device):
    model, stock = make_twins("Mixtral", "fp8", device, num_hidden_layers=1)
    compiled = torch.compile(treadle.patch(model, strict=True), backend="aot_eager", fullgraph=True)
    ids = make_ids(device)
    losses = [each(input_ids=ids, labels=ids).loss for each in (compiled, stock)]
    weights = [each.model.layers[0].mlp.gate.weight for each in (model, stock)]
    assert_near(*losses)
    assert_near(*(torch.autograd.grad(*at)[0] for at in zip(losses, weights, strict=True)), 1e-4)


def test_batch_invariance(device):
    model = treadle.patch(treadle.quantize(make().to(device, torch.bfloat16), "int4", group=32))
    assert_two_tokens_have_the_bits_of_a_batch(model, device)


@pytest.mark.parametrize("is_adapted_first", [False, True])
def test_lora_trains_on_the_other_layers(device, is_adapted_first):
    def with_lora(model):
        return adapt(model, target_modules=["q_proj", "o_proj"])

    model, stock = make_twins("Qwen3Moe", "int4", device)
    if is_adapted_first:
        model = treadle.quantize(with_lora(make().to(device)), "int4", group=16)
    else:
        model = with_lora(model)
    assert len(quantized_blocks(model)) == 2
    treadle.patch(model).gradient_checkpointing_enable({"use_reentrant": False})
    assert_trains_alike(model, with_lora(stock), make_ids(device), use_cache=False)


@pytest.mark.parametrize(("family", "format"), [("GptOss", "fp8"), ("Qwen3Moe", "int4")])
def test_copies_casts_and_moves_keep_the_stacks(device, family, format):
    model, ids = treadle.patch(treadle.quantize(make(family), format, group=16)), make_ids()
    other = treadle.quantize(make(family, initializer_range=1.0), format, group=16)
    other.load_state_dict(model.state_dict())
    logits = model(ids).logits
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), treadle.patch(other)):
        assert torch.equal(each(ids).logits, logits)
    assert_same_stacks(other.to(device, torch.bfloat16), model)
    errors = (other(ids.to(device)).logits.cpu() - logits).norm(dim=-1) / logits.norm(dim=-1)
    # Rounding may send a token to another expert.
    assert errors.median() < 0.05


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_dequantising_gives_the_stock_experts(family, is_patched):
    model, stock = make_twins(family, "int8")
    model = (treadle.patch(model) if is_patched else model).dequantize()
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    with counted_calls() as counts:
        assert_trains_alike(model, stock.requires_grad_(), make_ids())
    assert counts["experts"] == is_patched * len(blocks_of(stock))
    assert type(blocks_of(treadle.unpatch(model))[0]) is type(blocks_of(stock)[0])


def test_a_refusal_changes_no_module():
    model = make()
    model.model.layers[1].mlp.experts.down_proj.data[3, 0, 0] = torch.inf
    with pytest.raises(ValueError, match="model.layers.1.mlp.experts.down_proj holds a NaN"):
        treadle.quantize(model, "int8")
    assert not quantized_layers(model) and not quantized_blocks(model)


def with_own_gate(block, _):
    block._apply_gate = lambda gate_up: gate_up.chunk(2, -1)[0]


def with_own_implementation(block, monkeypatch):
    block.config = copy.deepcopy(block.config)
    block.config._experts_implementation = "mine"
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "mine", lambda _, x, *choices: x)


def with_narrow_weights(block, _):
    block.gate_up_proj.data = block.gate_up_proj.data[:, :24].clone()
    block.down_proj.data = block.down_proj.data[..., :12].clone()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_own_gate, "the instance has a gate of its own"),
        (with_own_implementation, "its implementation, mine, is not transformers' own"),
        (with_narrow_weights, "int4 needs a multiple of 8 inputs"),
        (lambda block, _: vars(block).update(forward=block.forward), "a forward of its own"),
        (lambda block, _: torch.nn.utils.parametrizations.weight_norm(block, "down_proj"), "param"),
    ],
)
def test_experts_that_cannot_be_converted_stay_with_a_warning(change, reason, monkeypatch):
    model = make()
    change(model.get_submodule(EXPERTS), monkeypatch)
    with pytest.warns(UserWarning, match=f"left {EXPERTS}: .*{reason}") as caught:
        treadle.quantize(model, "int4")
    assert caught[0].filename == __file__
    assert [*quantized_blocks(model)] == ["model.layers.1.mlp.experts"]
    assert model(make_ids()).logits.isfinite().all()


def test_experts_of_another_form_or_with_an_adapter_stay_with_a_warning():
    adapted = adapt(make(), target_modules=[], target_parameters=["experts.down_proj"])
    for model, reason in ((make("Llama4"), "not a known form"), (adapted, "it has an adapter")):
        with pytest.warns(UserWarning, match=f"experts: .*{reason}"):
            assert not quantized_blocks(treadle.quantize(model, "int8"))


@pytest.mark.parametrize(
    ("family", "format", "group", "inner"),
    [
        ("Qwen3Moe", "fp8", 128, 128),
        ("Qwen3Moe", "fp8", 128, 160),
        ("Mixtral", "int4", 128, 192),
        ("DeepseekV3", "int8", 0, 32),
        ("Glm4Moe", "int4", 24, 32),
        ("GptOss", "fp8", 128, 128),
        ("GptOss", "int4", 32, 96),
        ("Qwen3Next", "fp8", 0, 32),
        ("Qwen3_5Moe", "int4", 16, 32),
    ],
)
def test_a_saved_model_loads_again(tmp_path, device, family, format, group, inner):
    name = "intermediate_size" if family in ("Mixtral", "GptOss") else "moe_intermediate_size"
    model = treadle.quantize(make(family, **{name: inner}).to(device), format, group=group).eval()
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    loaded, info = load(tmp_path, device_map=device, output_loading_info=True)
    assert not any(info.values()) and loaded.state_dict().keys() == model.state_dict().keys()
    assert_same_stacks(loaded, model)
    for block in quantized_blocks(loaded).values():
        keeps_blocks = (family, inner) == ("Qwen3Moe", 128)
        assert block.stack("gate_up").has_blocks == keeps_blocks
    ids = make_ids(device)
    assert_near(loaded(ids).logits, model(ids).logits)


def test_a_checkpoint_may_have_plain_blocks_too(tmp_path):
    model, ids = make().eval(), make_ids()
    model.save_pretrained(tmp_path)
    plain = {k: v for k, v in load_file(tmp_path / "model.safetensors").items() if EXPERTS in k}
    hook = model.get_submodule(EXPERTS).act_fn.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match=f"left {EXPERTS}"), hook:
        treadle.quantize(model, "int8").save_pretrained(tmp_path)
    stacked = load_file(tmp_path / "model.safetensors")
    for state in (stacked, {k: v for k, v in stacked.items() if EXPERTS not in k} | plain):
        save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
        loaded = load(tmp_path)
        assert_same_stacks(loaded, model)
        assert_near(loaded(ids).logits, model(ids).logits)


@pytest.mark.parametrize(("family", "format"), [("Qwen3Moe", "fp8"), ("Mixtral", "int8")])
def test_transformers_reads_what_we_save(tmp_path, family, format):
    pytest.importorskip("compressed_tensors")
    model, ids = treadle.quantize(make(family), format, group=0).eval(), make_ids()
    model.save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    # Its release 5.17 rounds FP8 experts to bf16.
    assert_near(theirs(ids).logits, model(ids).logits, 5e-3 if format == "fp8" else 1e-5)


@pytest.mark.parametrize(("format", "inner"), [("int4", 160), ("fp8", 128), ("fp8", 160)])
def test_compressed_tensors_reads_each_expert_that_we_save(tmp_path, format, inner):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.utils import is_match

    model = treadle.quantize(make(hidden_size=256, moe_intermediate_size=inner), format)
    model.save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    config = library.quantization.QuantizationConfig.model_validate(stored)
    assert "model.layers.0.mlp.gate" in config.ignore
    state = load_file(tmp_path / "model.safetensors")
    for name, expected in matrices_of(model):
        tensors = {key.removeprefix(f"{name}."): v for key, v in state.items() if name in key}
        layer = torch.nn.Linear(1, 1)
        (scheme,) = (s for s in config.config_groups.values() if is_match(name, layer, s.targets))
        compressor = library.compressors.BaseCompressor.get_value_from_registry(scheme.format)
        assert_near(compressor.decompress(tensors, scheme)["weight"], expected)


def matrices_of(model):
    """Each projection of each expert of the first layer, whose gate comes first."""
    gate_up, down = (model.get_submodule(EXPERTS).stack(name).dequantize() for name in STACKS)
    for name, stack in zip(("gate", "up", "down"), (*gate_up.chunk(2, 1), down), strict=True):
        for expert, matrix in enumerate(stack):
            yield f"{EXPERTS}.{expert}.{name}_proj", matrix.cpu()


@pytest.mark.usefixtures("without_libraries")
@pytest.mark.parametrize("layout", ["gptq", "awq"])
def test_a_checkpoint_loads_as_its_library_reads_it(device, layout):
    folder = CHECKPOINTS / f"experts-{layout}"
    model, info = load(folder, device_map=device, output_loading_info=True)
    assert not any(info.values())
    products = json.loads((folder / "products.json").read_text())
    for name, matrix in matrices_of(model):
        ours = matrix @ torch.arange(matrix.shape[1]).cos()
        # The library rounds its weights to f16. One wrong code is a step of about 0.03.
        torch.testing.assert_close(ours, torch.tensor(products[name]), rtol=0, atol=2e-3)
    assert model(torch.tensor([[1, 2, 3]], device=device)).logits.isfinite().all()


def published_in_fp8(folder, family, block, **settings):
    """Writes a model under the names of its published checkpoints, and returns its weights."""
    make(family, **settings).bfloat16().save_pretrained(folder)
    state = load_file(folder / "model.safetensors")
    exact = dict(state)
    for name in [name for name in state if re.search(r"(_proj|\.w\d)\.weight", name)]:
        rows, width = state[name].shape
        height, group = block or (rows, width)
        scale = (1 + torch.rand(-(-rows // height), -(-width // group))) / 256
        spread = scale.repeat_interleave(height, 0).repeat_interleave(group, 1)[:rows, :width]
        state[name] = (state[name] / spread).to(FLOAT8)
        state[f"{name}_scale_inv"] = scale if block else scale.squeeze()
        exact[name] = state[name].float() * spread
    save_file(exact, folder / "model.safetensors", {"format": "pt"})
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # A further layer, as DeepSeek-V3 has for predicting more tokens.
    state |= {k.replace(".1.", ".2.", 1): v.clone() for k, v in state.items() if "layers.1." in k}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    stock.config.quantization_config = {"quant_method": "fp8", "weight_block_size": block}
    stock.config.save_pretrained(folder)
    return stock


@pytest.mark.parametrize(
    ("family", "block", "settings"),
    [
        ("Qwen3Moe", [128, 128], {"hidden_size": 256, "moe_intermediate_size": 256}),
        ("DeepseekV3", [128, 128], {"hidden_size": 192, "moe_intermediate_size": 160}),
        ("Mixtral", None, {}),
    ],
)
def test_fp8_with_scales_of_blocks_or_tensors(tmp_path, device, family, block, settings):
    stock, ids = published_in_fp8(tmp_path, family, block, **settings), make_ids()
    model = load(tmp_path, dtype=torch.float32, device_map=device)
    assert len(quantized_blocks(model)) == len(blocks_of(stock))
    assert_near(model(ids.to(device)).logits.cpu(), stock(ids).logits, 1e-4)


def test_no_expert_is_held_in_16_bits_while_loading(monkeypatch):
    held, folder = [], CHECKPOINTS / "experts-awq"

    def finish(model, *args):
        tensors = [*model.parameters(), *model.buffers()]
        tensors += [v for m in model.modules() for v in vars(m).values() if torch.is_tensor(v)]
        held.append(sum(each.nbytes for each in tensors if not each.is_meta))
        stock_finish(model, *args)

    stock_finish = loading.finish
    monkeypatch.setattr(loading, "finish", finish)
    load(folder)
    assert 0 < held[0] <= (folder / "model.safetensors").stat().st_size


UP = f"{EXPERTS}.1.up_proj"
GPTQ_NAMES = ("qweight", "qzeros", "scales", "g_idx")
NO_UP = {f"{UP}.{name}": None for name in GPTQ_NAMES}


def up_of(rows, bits=4, groups=2):
    return {
        f"{UP}.qweight": torch.zeros(2 * bits, rows, dtype=torch.int32),
        f"{UP}.qzeros": torch.zeros(groups, rows * bits // 32, dtype=torch.int32),
        f"{UP}.scales": torch.ones(groups, rows),
        f"{UP}.g_idx": None,
    }


def only_for_up(**settings):
    return {"dynamic": {f"+:{UP}": settings}}


@pytest.mark.parametrize(
    ("config", "tensors", "error", "message"),
    [
        ({}, NO_UP, ValueError, f"{UP} is missing; the model has 3 experts"),
        ({}, {f"{UP}.scales": None}, ValueError, f"{UP}: gptq: scales is missing"),
        ({}, NO_UP | {f"{UP}.weight": torch.ones(32, 64)}, UnsupportedError, f"{UP} is not quan"),
        ({}, {f"{EXPERTS}.3.up_proj.scales": torch.ones(1)}, ValueError, "3.up_proj is none of"),
        ({}, {f"{EXPERTS}.fused.scales": torch.ones(1)}, UnsupportedError, "fused is quantised"),
        ({}, {f"{EXPERTS}.up.0.qweight": torch.ones(1)}, UnsupportedError, "up.0 is quantised"),
        ({}, up_of(24), ValueError, rf"{UP}: the weight has shape \[24, 64\]; expected \[32, 64\]"),
        (only_for_up(bits=8), up_of(32, bits=8), UnsupportedError, f"but {UP} is int8 in groups"),
        (only_for_up(group_size=-1), up_of(32, groups=1), UnsupportedError, f"{UP} is int4 in who"),
        ({}, {f"{UP}.g_idx": torch.arange(64).int() % 2}, UnsupportedError, f"{UP} has act-order"),
    ],
)
def test_a_bad_checkpoint_gets_a_clear_error(tmp_path, config, tensors, error, message):
    with pytest.raises(error, match=message):
        load(edited(tmp_path, "experts-gptq", config, tensors))


def test_experts_may_differ_in_having_zero_points(tmp_path):
    """GPTQ stores the middle code as 7."""
    symmetric = {f"{UP}.qzeros": torch.full((2, 4), 0x77777777, dtype=torch.int32)}
    folders = edited(tmp_path, "experts-gptq", {}, symmetric), CHECKPOINTS / "experts-gptq"
    ours, whole = (load(each).get_submodule(EXPERTS).stack("gate_up") for each in folders)
    assert whole.zero_point[1, 32:].any()
    whole.zero_point.data[1, 32:] = 0
    assert torch.equal(ours.dequantize(), whole.dequantize())


@pytest.mark.parametrize(("bias", "message"), [(None, "is missing"), (torch.ones(3), "has shape")])
def test_a_bad_bias_is_named(tmp_path, bias, message):
    treadle.quantize(make("GptOss"), "int8").save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors") | {f"{UP}.bias": bias}
    state = {name: each for name, each in state.items() if each is not None}
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=f"{UP}: bias {message}"):
        load(tmp_path)
