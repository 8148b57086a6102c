"""Quantised models: conversion, the patch, LoRA, and checkpoints."""

import copy
import json
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from every_model import build
from safetensors.torch import load_file, save_file
from tiny_models import (
    LAYERS,
    any_attention,
    assert_near,
    assert_trains_alike,
    counted_calls,
    make_ids,
    make_model,
    make_other,
    row_of,
)
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

import treadle
from treadle import UnsupportedError
from treadle._quantized import loading
from treadle._quantized.layer import QuantizedLinear

FORMATS = ("fp8", "int8", "int4")
# write.py there says which library wrote each.
CHECKPOINTS = Path(__file__).parent / "data" / "quantized"
LAYOUTS = ("compressed-tensors", "fp8", "gptq", "gptq_v2", "awq")
Q_PROJ = "model.layers.0.self_attn.q_proj"


def quantized_layers(model):
    return {name: each for name, each in model.named_modules() if type(each) is QuantizedLinear}


def make_twins(format, *args, group=16, **kwargs):
    """A quantised model, and a stock one with the same rounded weights, frozen."""
    stock = make_model(*args, **kwargs)
    model = treadle.quantize(copy.deepcopy(stock), format, group=group)
    for name in quantized_layers(model):
        weight = stock.get_submodule(name).weight.requires_grad_(False)
        weight.copy_(treadle.quantize(weight, format, group=group).dequantize())
    return model, stock


def load(folder, cls=transformers.AutoModelForCausalLM, **options):
    with treadle.quantized_checkpoints():
        return cls.from_pretrained(folder, **options)


def assert_same_weights(model, other):
    ours, theirs = (quantized_layers(each) for each in (model, other))
    assert ours and ours.keys() == theirs.keys()
    for name, layer in ours.items():
        first, second = (each.quantized_weight for each in (layer, theirs[name]))
        assert torch.equal(first.dequantize().cpu(), second.dequantize().cpu()), name


@pytest.mark.parametrize("format", FORMATS)
def test_a_quantised_model_trains_as_its_rounded_twin(device, format):
    model, stock = make_twins(format, "Llama", device)
    assert len(quantized_layers(model)) == 7 * LAYERS
    with counted_calls() as counts:
        assert_trains_alike(model, stock, make_ids(device))
    assert counts["linear_quantized"] == counts["linear_quantized_backward"] == 7 * LAYERS


@pytest.mark.parametrize("is_patched_first", [False, True])
def test_it_composes_with_the_patch(device, is_patched_first):
    _, stock = make_twins("int4", "Qwen3", device)
    model = make_model("Qwen3", device)
    if is_patched_first:
        treadle.quantize(treadle.patch(model), "int4", group=16)
    else:
        treadle.patch(treadle.quantize(model, "int4", group=16))
    with any_attention(device), counted_calls() as counts:
        assert_trains_alike(model, stock, make_ids(device))
        assert "attention" in row_of(model, "Qwen3Attention").operators
    assert counts["linear_quantized"] == 7 * LAYERS
    assert counts["attention"] == counts["swiglu"] == counts["add_rms_norm"] == LAYERS
    assert counts["linear_cross_entropy"] == 1
    row = row_of(model, "QuantizedLinear (int4)")
    assert (row.count, row.role, row.operators) == (7 * LAYERS, "projection", ("linear_quantized",))
    ids = make_ids(device)
    tokens = [each.eval().generate(ids, max_new_tokens=4) for each in (model, stock)]
    assert torch.equal(*tokens)
    assert len(quantized_layers(treadle.unpatch(model))) == 7 * LAYERS


@pytest.mark.filterwarnings("ignore:.*cannot use save_pretrained")
@pytest.mark.parametrize("is_patched_first", [False, True])
def test_fp8_training_leaves_quantised_layers_alone(is_patched_first):
    model = make_model("Llama")
    attention, ids = model.model.layers[0].self_attn, make_ids()
    expected = model(ids).logits
    steps = [lambda: treadle.quantize(attention, "int8"), lambda: treadle.patch(model, fp8=True)]
    with treadle.policy(per_op={"linear_fp8": "reference"}):
        for step in steps[:: -1 if is_patched_first else 1]:
            step()
        with counted_calls() as counts:
            assert_near(model(ids).logits, expected, 0.1)
    assert counts["linear_quantized"] == row_of(model, "QuantizedLinear (int8)").count == 4
    assert counts["linear_fp8"] and row_of(model, "Fp8Linear").count == 7 * LAYERS - 4


def test_a_patched_quantised_model_compiles_whole(device):
    model, stock = make_twins("fp8", "Llama", device)
    compiled = torch.compile(treadle.patch(model), backend="aot_eager", fullgraph=True)
    ids = make_ids(device)
    losses = [each.train()(input_ids=ids, labels=ids).loss for each in (compiled, stock)]
    assert_near(*losses)
    weights = [each.model.embed_tokens.weight for each in (model, stock)]
    assert_near(
        *(torch.autograd.grad(*each)[0] for each in zip(losses, weights, strict=True)), 1e-4
    )


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [1, 200])
def test_a_layer_is_captured_in_a_cuda_graph(layout, rows):
    mlp = load(CHECKPOINTS / layout, device_map="cuda").model.layers[0].mlp
    x = torch.zeros(rows, 64, device="cuda", dtype=mlp.up_proj.weight.dtype)
    with torch.no_grad():
        mlp(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = mlp(x)
        x.normal_()
        graph.replay()
        assert out.any() and torch.equal(out, mlp(x))


def test_heads_and_routers_stay_as_they_are():
    sizes = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    model = make_other("Qwen2Moe", num_experts=8, num_experts_per_tok=2, **sizes)
    names = [name.split(".", 3)[3] for name in quantized_layers(treadle.quantize(model, "int8"))]
    assert names == [
        *(f"self_attn.{each}_proj" for each in "qkvo"),
        *(f"mlp.shared_expert.{each}_proj" for each in ("gate", "up", "down")),
    ]
    classifier = transformers.LlamaForSequenceClassification(make_model("Llama").config)
    both = treadle.quantize(torch.nn.ModuleList([classifier, make_model("Llama")]), "int8")
    assert [len(quantized_layers(each)) for each in both] == [7 * LAYERS] * 2


def test_any_torch_module_is_converted_but_for_what_cannot_be():
    model = torch.nn.Sequential(*(torch.nn.Linear(width, 8) for width in (16, 12, 8, 8)))
    model[3].weight = model[2].weight
    with pytest.warns(UserWarning, match="left 1: int4 needs") as caught:
        assert treadle.quantize(model, "int4") is model
    assert caught[0].filename == __file__
    assert [*quantized_layers(model)] == ["0"]
    with pytest.raises(UnsupportedError, match="no plain torch.nn.Linear"):
        treadle.quantize(model, "int4")


def test_a_refusal_changes_no_layer():
    model = make_model()
    model.model.layers[1].mlp.down_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="model.layers.1.mlp.down_proj.weight holds a NaN"):
        treadle.quantize(model, "int8")
    assert not quantized_layers(model)
    with pytest.raises(ValueError, match="quantised already"):
        treadle.quantize(treadle.quantize(make_model(), "int8"), "int4")


@pytest.mark.parametrize("format", FORMATS)
def test_copies_casts_and_moves_keep_the_weights(device, format):
    model, ids = treadle.patch(treadle.quantize(make_model("Llama"), format, group=16)), make_ids()
    other = treadle.quantize(make_model("Llama", initializer_range=1.0), format, group=16)
    other.load_state_dict(model.state_dict())
    logits = model(ids).logits
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), treadle.patch(other)):
        assert torch.equal(each(ids).logits, logits)
    other.to(device, torch.bfloat16)
    assert_same_weights(other, model)
    weight = other.get_submodule(Q_PROJ).weight
    assert (weight.dtype, weight.device.type, weight.shape) == (torch.bfloat16, device, (64, 32))
    assert_near(other(ids.to(device)).logits.cpu().float(), logits, 0.03)


def test_a_layers_weight_can_be_read_but_not_written():
    layer, x = treadle.quantize(torch.nn.Linear(16, 8), "int8"), torch.randn(3, 16)
    assert_near(torch.nn.functional.linear(x, layer.weight, layer.bias), layer(x))
    assert layer.weight.T[3].tolist() == layer.quantized_weight.dequantize()[:, 3].tolist()
    assert not layer.weight[2:].clone().zero_().any()
    for write in (
        lambda: layer.weight.data.add_(1),
        lambda: layer.weight.detach().zero_(),
        lambda: layer.weight.__setitem__(0, 1),
        lambda: layer.weight.data[:4].zero_(),
        lambda: layer.weight.T[0].mul_(2),
        lambda: layer.weight.split(4)[1].copy_(x[0]),
        lambda: torch._foreach_mul_([layer.weight], 2),
        lambda: torch.ones(8, 16, out=layer.weight),
        lambda: setattr(layer.weight, "data", torch.ones(8, 16)),
        lambda: setattr(layer, "weight", torch.ones(8, 16)),
    ):
        with pytest.raises(RuntimeError, match="cannot be written"):
            write()


def adapt(model, **settings):
    pytest.importorskip("peft")
    from lora_models import adapt

    return adapt(model, **settings)


@pytest.mark.parametrize(
    ("format", "settings"), [("int4", {}), ("fp8", {}), ("int8", {"use_dora": True})]
)
def test_lora_trains_on_top(device, format, settings):
    model, stock = (adapt(each, **settings) for each in make_twins(format, "Qwen3", device))
    treadle.patch(model).gradient_checkpointing_enable({"use_reentrant": False})
    assert_trains_alike(model, stock, make_ids(device))


def test_an_adapter_merges_only_once_the_model_is_dequantised():
    model, ids = treadle.quantize(adapt(make_model()), "int4"), make_ids()
    assert len(quantized_layers(model)) == 7 * LAYERS
    logits = model(ids).logits
    with pytest.raises(RuntimeError, match=r"call model.dequantize\(\) first"):
        model.merge_adapter()
    assert len(quantized_layers(copy.deepcopy(model).unload())) == 7 * LAYERS
    model.dequantize()
    merged = model.merge_and_unload()
    assert not quantized_layers(merged) and not hasattr(merged.config, "quantization_config")
    assert_near(merged(ids).logits, logits)


def test_dequantised_weights_are_like_the_models_others():
    peft = pytest.importorskip("peft")
    model = treadle.quantize(make_model().bfloat16(), "int8")
    for dtype, expected in ((None, torch.bfloat16), (torch.float16, torch.float16)):
        weight = copy.deepcopy(model).dequantize(dtype).get_submodule(Q_PROJ).weight
        assert weight.requires_grad and weight.dtype == expected
    model, ids = adapt(peft.prepare_model_for_kbit_training(model)), make_ids()
    logits = model(ids).logits
    model.dequantize()
    assert not model.base_model.model.get_submodule(Q_PROJ).weight.requires_grad
    assert_near(model.merge_and_unload()(ids).logits, logits)


def test_saving_around_a_quantised_part_is_not_silent(tmp_path):
    with pytest.warns(UserWarning, match="cannot use save_pretrained"):
        treadle.quantize(make_model().model.layers, "int8")
    model = make_model()
    treadle.quantize(model.model, "int8")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="another model than the one given to treadle.quantize"):
        load(tmp_path)


def saved(folder, format, group, device="cpu"):
    """Widths of 192 and 320 have a short last group of 128."""
    sizes = {"hidden_size": 192, "intermediate_size": 320}
    model = treadle.quantize(make_model("Qwen3", device, **sizes), format, group=group)
    treadle.patch(model).save_pretrained(folder, max_shard_size="300KB")
    return model


SAVED = [("fp8", 128), ("fp8", 0), ("int8", 128), ("int4", 128), ("int4", 0)]


@pytest.mark.parametrize(("format", "group"), [*SAVED, ("int4", 24)])
def test_a_saved_model_loads_again(tmp_path, device, format, group):
    model, ids = saved(tmp_path, format, group, device), make_ids(device)
    loaded = load(tmp_path, device_map=device)
    assert_same_weights(loaded, model)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert_near(loaded(ids).logits, model(ids).logits)


@pytest.mark.parametrize(("format", "group"), SAVED)
def test_compressed_tensors_reads_what_we_save(tmp_path, format, group):
    pytest.importorskip("compressed_tensors")
    model, ids = saved(tmp_path, format, group), make_ids()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not quantized_layers(theirs)
    assert_near(theirs(ids).logits, model(ids).logits)


@pytest.fixture
def without_libraries(monkeypatch):
    for name in ("compressed_tensors", "gptqmodel", "optimum", "awq"):
        monkeypatch.setitem(sys.modules, name, None)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_checkpoint_loads_as_its_library_reads_it(tmp_path, without_libraries, device, layout):
    options = {"dtype": torch.float32, "device_map": device, "output_loading_info": True}
    model, info = load(CHECKPOINTS / layout, **options)
    assert not any(info.values())
    assert len(quantized_layers(model)) == (6 if layout == "gptq_v2" else 7)
    for name, product in json.loads((CHECKPOINTS / layout / "products.json").read_text()).items():
        layer = model.get_submodule(name)
        x = torch.arange(layer.in_features, device=device).cos()
        ours = layer(x) - layer(0 * x)
        # The libraries round their weights to f16. One wrong code is a step of about 0.03.
        torch.testing.assert_close(ours.cpu(), torch.tensor(product), rtol=0, atol=2e-3)
    model.save_pretrained(tmp_path)
    assert_same_weights(load(tmp_path), model)


def test_a_checkpoint_may_have_older_names(tmp_path):
    name = "LlavaForConditionalGeneration"
    model = treadle.quantize(build(name), "int4", group=16)
    # It then saves under the names of its published checkpoints.
    del model._weight_conversions
    model.save_pretrained(tmp_path)
    assert f"language_model.{Q_PROJ}.weight_packed" in load_file(tmp_path / "model.safetensors")
    assert_same_weights(load(tmp_path, getattr(transformers, name)), model)


def test_no_weight_is_held_in_16_bits_while_loading(monkeypatch):
    held = []

    def finish(model, *args):
        tensors = [*model.parameters(), *model.buffers()]
        tensors += [vars(each)["weight"] for each in model.modules() if "weight" in vars(each)]
        held.append(sum(each.nbytes for each in tensors if not each.is_meta))
        stock_finish(model, *args)

    stock_finish = loading.finish
    monkeypatch.setattr(loading, "finish", finish)
    load(CHECKPOINTS / "awq")
    assert 0 < held[0] <= (CHECKPOINTS / "awq" / "model.safetensors").stat().st_size


def test_checkpoints_are_taken_over_only_inside_the_block():
    stock = dict(AUTO_QUANTIZATION_CONFIG_MAPPING)
    stock_functions = dict(vars(transformers.modeling_utils))
    treadle.quantize(make_model(), "int8")
    assert stock == AUTO_QUANTIZATION_CONFIG_MAPPING and stock["gptq"] is transformers.GPTQConfig
    with pytest.raises(KeyError), treadle.quantized_checkpoints():
        load(CHECKPOINTS / "gptq")
        assert quantized_layers(transformers.AutoModel.from_pretrained(CHECKPOINTS / "gptq"))
        raise KeyError
    for name in ("get_hf_quantizer", "log_state_dict_report"):
        assert getattr(transformers.modeling_utils, name) is stock_functions[name]
    assert stock == AUTO_QUANTIZATION_CONFIG_MAPPING


def edited(folder, layout, config=(), tensors=()):
    shutil.copytree(CHECKPOINTS / layout, folder, dirs_exist_ok=True)
    stored = json.loads((folder / "config.json").read_text())
    stored["quantization_config"].update(config)
    (folder / "config.json").write_text(json.dumps(stored))
    state = load_file(CHECKPOINTS / layout / "model.safetensors") | dict(tensors)
    state = {name: each for name, each in state.items() if each is not None}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    return folder


CT = "compressed-tensors"
WORDS = torch.zeros(32, 8, dtype=torch.int32)
HALF_A_LAYER = {f"{Q_PROJ}.weight_packed": WORDS, f"{Q_PROJ}.weight_scale": torch.ones(32, 2)}


@pytest.mark.parametrize(
    ("layout", "config", "tensors", "error", "message"),
    [
        ("gptq", {"bits": 3}, {}, UnsupportedError, "_proj: gptq: bits is 3"),
        ("gptq", {"group_size": 64}, {}, ValueError, "_proj: gptq: scales has shape"),
        ("gptq", {}, {f"{Q_PROJ}.qweight": None}, ValueError, "q_proj: gptq: qweight is missing"),
        ("gptq", {}, {f"{Q_PROJ}.g_idx": None}, ValueError, "q_proj: gptq: g_idx is missing"),
        ("gptq", {"quant_method": "fp8"}, {}, ValueError, "no linear layer has"),
        ("awq", {"version": "gemv"}, {}, UnsupportedError, "version is 'gemv'"),
        ("awq", {}, {"model.layers.0.mlp.act.scales": torch.ones(8)}, UnsupportedError, "mlp.act"),
        (
            "fp8",
            {},
            {f"{Q_PROJ}.weight_scale_inv": None},
            ValueError,
            "weight_scale_inv is missing",
        ),
        (CT, {}, {"model.embed_tokens.weight_packed": WORDS}, UnsupportedError, "embed_tokens"),
        (CT, {}, HALF_A_LAYER | {f"{Q_PROJ}.weight_shape": None}, ValueError, r"shape \[32, 64\]"),
        (CT, {"transform_config": {"config_groups": {}}}, {}, UnsupportedError, "rotated"),
        (CT, {"sparsity_config": {"format": "sparse-bitmask"}}, {}, UnsupportedError, "sparse"),
        (CT, {"config_groups": {}}, {}, ValueError, "no scheme of config_groups targets it"),
        (
            CT,
            {
                "config_groups": {
                    "a": {"format": "nvfp4-pack-quantized", "weights": {"num_bits": 4}}
                }
            },
            {},
            UnsupportedError,
            "format is 'nvfp4-pack-quantized'",
        ),
    ],
)
def test_a_bad_checkpoint_gets_a_clear_error(tmp_path, layout, config, tensors, error, message):
    with pytest.raises(error, match=message):
        load(edited(tmp_path, layout, config, tensors))


@pytest.mark.parametrize(
    ("layout", "place", "changes"),
    [
        ("gptq", "quantization_config", {"quant_method": "GPTQ"}),
        ("gptq_v2", "quantization_config", {"quant_method": "gptq_v2"}),
        ("gptq", "quantize_config.json", {}),
        ("awq", "quant_config.json", {}),
        (CT, "compression_config", {}),
    ],
)
def test_settings_in_an_older_form(tmp_path, layout, place, changes):
    config = json.loads((edited(tmp_path, layout) / "config.json").read_text())
    settings = config.pop("quantization_config") | changes
    if place.endswith(".json"):
        del settings["quant_method"]
        (tmp_path / place).write_text(json.dumps(settings), encoding="utf-8-sig")
    else:
        config[place] = settings
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_weights(load(tmp_path), load(CHECKPOINTS / layout))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("settings", [None, {"quant_method": "unheard_of"}])
def test_quantised_tensors_without_known_settings_are_refused(tmp_path, layout, settings):
    config = json.loads((edited(tmp_path, layout) / "config.json").read_text())
    del config["quantization_config"]
    if settings:
        config["quantization_config"] = settings
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"_proj\.\w+ is a quantised layer's, but the config"):
        load(tmp_path)


def test_a_plain_checkpoint_loads_inside_the_block(tmp_path):
    model, ids = make_model(), make_ids()
    model.save_pretrained(tmp_path)
    assert_near(load(tmp_path)(ids).logits, model(ids).logits)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_truncated_file_is_named(tmp_path, name):
    file = edited(tmp_path, "awq") / "model.safetensors"
    if name != file.name:
        file = file.rename(tmp_path / name)
        torch.save(load_file(CHECKPOINTS / "awq" / "model.safetensors"), file)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        load(tmp_path)


def test_offloading_is_refused(tmp_path):
    places = {"model": "cpu", "lm_head": "disk"}
    with pytest.raises(UnsupportedError, match="offloads"):
        load(CHECKPOINTS / "awq", device_map=places, offload_folder=tmp_path)
