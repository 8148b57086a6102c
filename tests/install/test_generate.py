import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from commands import build_project, run
from safetensors.torch import load_file, save_file

import treadle

SIZES = {
    "vocab_size": 199,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "head_dim": 64}),
    "mistral": ("mistral", {"head_dim": 8, "num_attention_heads": 16, "num_key_value_heads": 8}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
}
PROMPT = [5, 17, 0, 198, 42]
LONG_PROMPT = [i * i % 199 for i in range(270)]
COUNT = 24
ABSENT = object()
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build_project("examples/generate", tmp_path_factory.mktemp("generate")) / "generate"


def make_model(name, **changes):
    family, settings = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | settings | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    # With the usual small weights a model repeats one token, whatever its attention does.
    for key, parameter in model.named_parameters():
        parameter.normal_(1 if "norm" in key else 0, 0.2)
    return model


def greedy(model, prompt):
    ids = torch.tensor([prompt])
    for _ in range(COUNT):
        ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)
    return ids[0, len(prompt) :].tolist()


def sampled(model, prompt, seed, **options):
    ids = list(prompt)
    for _ in range(COUNT):
        logits = model(torch.tensor([ids])).logits[0, -1]
        ids.append(treadle.sample(logits, *torch.tensor([seed, len(ids) - 1]), **options).item())
    return ids[len(prompt) :]


def generate(program, folder, prompt, *options):
    output = run(program, folder, *prompt, "--tokens", COUNT, *options)
    lines = dict(line.split(": ") for line in output.splitlines())
    assert list(lines) == ["tokens", "prefill", "decode", "limit"]
    return [int(token) for token in lines["tokens"].split()]


def edit_config(folder, **changes):
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(
        json.dumps({key: value for key, value in config.items() if value is not ABSENT})
    )


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "other")
    (folder / "other").replace(folder / "model.safetensors")


def transformers_tokens(folder, prompt):
    """What a user gets from the folder, with transformers' own loading and cache."""
    (folder / "generation_config.json").unlink(missing_ok=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.tensor([prompt])
    ids = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=COUNT, eos_token_id=None
    )
    return ids[0, len(prompt) :].tolist()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    make_model("qwen3").save_pretrained(folder)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_f32_tokens_equal_transformers(program, tmp_path, name, device):
    model = make_model(name)
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    for prompt in [7], PROMPT, LONG_PROMPT:
        expected = greedy(model, prompt)
        assert len(set(expected)) > 4
        assert generate(program, tmp_path, prompt, "--device", device) == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_16_bit_weights(program, saved, tmp_path, name, dtype, device):
    model = make_model("qwen3").to(dtype)
    model.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    widened = generate(program, tmp_path, PROMPT, "--device", device, "--dtype", "f32")
    assert widened == greedy(model, PROMPT)

    tokens = generate(program, tmp_path, PROMPT, "--device", device)
    assert tokens == generate(program, saved, PROMPT, "--device", device, "--dtype", name)
    # Rounding may change a close choice, but only to a token that is nearly the best.
    logits = model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
    shortfall = logits.amax(-1) - logits[range(COUNT), tokens]
    assert shortfall.max() < 8 * torch.finfo(dtype).eps * logits.abs().max()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 2.0, "top_k": 20, "top_p": 0.9}, {"temperature": 1.5, "min_p": 0.1}],
    ids=str,
)
def test_sampling_draws_what_the_library_does(program, folder, device, options):
    # Beyond the window the steps run without a graph.
    edit_config(folder, **SLIDING | {"max_window_layers": 0, "sliding_window": 16})
    model, seed = transformers.AutoModelForCausalLM.from_pretrained(folder), 2**40 + 3
    words = [
        word for name, each in options.items() for word in ("--" + name.replace("_", "-"), each)
    ]
    tokens = generate(program, folder, PROMPT, "--device", device, "--seed", seed, *words)
    assert tokens == sampled(model, PROMPT, seed, **options) != greedy(model, PROMPT)


@pytest.mark.parametrize("device", DEVICES)
def test_stopping_at_the_end_of_a_text(program, folder, device):
    def until_end():
        line = run(program, folder, *PROMPT, "--tokens", COUNT, "--device", device, "--stop-at-end")
        return list(map(int, line.splitlines()[0].split()[1:]))

    tokens = generate(program, folder, PROMPT)
    first, second, *_, last = dict.fromkeys(tokens)
    unused = next(each for each in PROMPT if each not in tokens)
    edit_config(folder, eos_token_id=last)
    assert until_end() == tokens[: tokens.index(last) + 1]
    for ends, end in (([unused, second], second), (first, first), (unused, None)):
        (folder / "generation_config.json").write_text(
            json.dumps({"eos_token_id": ends}), "utf-8-sig"
        )
        assert until_end() == (tokens if end is None else tokens[: tokens.index(end) + 1])
    assert generate(program, folder, PROMPT) == tokens


def without(settings, *keys):
    return {key: value for key, value in settings.items() if key not in keys}


CONTEXT = "original_max_position_embeddings"
OLD_LLAMA3 = {"rope_parameters": ABSENT, "rope_theta": 500.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 8, "layer_types": ABSENT}
MIXED = ["full_attention", "sliding_attention"]
SAME_MODEL = [
    ("llama3", {"rope_scaling": {}}),
    ("llama3", {"rope_scaling": None}),
    ("llama3", {"rope_theta": 7.0, "note": "é😀\n"}),
    ("llama3", OLD_LLAMA3 | {"rope_scaling": without(LLAMA3, "rope_theta")}),
    ("llama3", OLD_LLAMA3 | {"rope_scaling": without(LLAMA3, "rope_type") | {"type": "llama3"}}),
    ("llama", {"hidden_act": "swish"}),
    ("llama", {"num_key_value_heads": ABSENT, "head_dim": ABSENT, "rope_parameters": ABSENT}),
    ("llama", {"pretraining_tp": 2, "attention_dropout": 0.5, "is_causal": True}),
    ("llama", {"sliding_window": None, "use_sliding_window": True}),
    ("llama", {"sliding_window": 400}),
    ("llama", {"sliding_window": 8, "use_cache": False}),
    ("llama", {"sliding_window": 8, "layer_types": ["full_attention"] * 2}),
    ("qwen3", {"sliding_window": 8, "attention_chunk_size": 8, "mlp_bias": True}),
    ("mistral", {"sliding_window": None, "attention_bias": True, "mlp_bias": True}),
    ("mistral", {"num_key_value_heads": ABSENT}),
    ("qwen2", {"sliding_window": 8, "attention_bias": False, "mlp_bias": True}),
    ("qwen2", SLIDING),
    ("qwen3", SLIDING),
    ("qwen3", SLIDING | {"max_window_layers": 0, "sliding_window": ABSENT}),
    ("qwen3", SLIDING | {"max_window_layers": 0, "sliding_window": None}),
]
OTHER_MODEL = [
    ("llama3", {"rope_scaling": {"rope_type": "default"}}),
    ("llama3", {CONTEXT: 16}),
    ("llama3", {"rope_parameters": without(LLAMA3, CONTEXT)}),
    ("llama3", OLD_LLAMA3),
    ("llama", {"rms_norm_eps": 0.5}),
    ("llama", {"sliding_window": 8}),
    ("llama", {"sliding_window": 2, "use_sliding_window": False}),
    ("llama", {"sliding_window": 8, "layer_types": MIXED}),
    ("llama", {"attention_chunk_size": 8}),
    ("mistral", {"sliding_window": 8}),
    ("mistral", {"sliding_window": 8, "use_cache": False, "use_sliding_window": False}),
    ("qwen2", SLIDING | {"max_window_layers": 1}),
    ("qwen3", SLIDING | {"max_window_layers": 0}),
    ("qwen3", SLIDING | {"max_window_layers": 1}),
    ("qwen3", SLIDING | {"max_window_layers": 0, "use_cache": False}),
    ("qwen3", SLIDING | {"layer_types": MIXED[::-1]}),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "changes"), SAME_MODEL + OTHER_MODEL)
def test_a_key_means_what_it_means_to_transformers(program, tmp_path, name, changes, device):
    model = make_model(name)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    for prompt in PROMPT, LONG_PROMPT[:40]:
        expected = transformers_tokens(tmp_path, prompt)
        assert generate(program, tmp_path, prompt, "--device", device) == expected
    assert (expected == greedy(model, prompt)) == ((name, changes) in SAME_MODEL)


@pytest.mark.parametrize("device", DEVICES)
def test_windows_and_full_layers_across_chunks(program, folder, device):
    changes = {"max_window_layers": 1, "sliding_window": 260, "max_position_embeddings": 4096}
    edit_config(folder, **SLIDING | changes)
    prompt = [i * i % 199 for i in range(2060)]
    expected = transformers_tokens(folder, prompt)
    assert generate(program, folder, prompt, "--device", device) == expected


def test_mistral_has_a_window_unless_it_is_null(program, tmp_path):
    make_model("mistral").save_pretrained(tmp_path)
    prompt, tokens = [7] * 2000 + [i * i % 199 for i in range(4096)], []
    for window in 4096, ABSENT, None:
        edit_config(tmp_path, sliding_window=window, max_position_embeddings=ABSENT)
        tokens.append(generate(program, tmp_path, prompt))
    assert tokens[0] == tokens[1] != tokens[2]


@pytest.mark.parametrize(
    ("provider", "unused"), [("vendor", "attention"), ("native", "causal_softmax")]
)
def test_the_prompt_takes_attention_where_it_is_served(program, folder, provider, unused):
    edit_config(folder, **SLIDING | {"max_window_layers": 0, "sliding_window": 260})
    result = subprocess.run(
        [program, folder, *map(str, LONG_PROMPT), "--tokens", str(COUNT)],
        env=os.environ | {"TREADLE_PER_OP": f"attention={provider}", "TREADLE_LOG": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    tokens = result.stdout.splitlines()[0].split()[1:]
    assert list(map(int, tokens)) == transformers_tokens(folder, LONG_PROMPT)
    assert {"attention", "causal_softmax"} - set(result.stderr.split()) == {unused}


@pytest.mark.parametrize(
    "changes", [{"dtype": "float32"}, {"dtype": ABSENT, "torch_dtype": "float32"}]
)
def test_the_configs_dtype_comes_before_the_weights(program, tmp_path, changes):
    make_model("llama3").bfloat16().save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    assert generate(program, tmp_path, PROMPT) == transformers_tokens(tmp_path, PROMPT)
    # A step reads 104,000 weights.
    assert "for 0.4 MB" in run(program, tmp_path, 1)
    for spelling in "bf16", "bfloat16":
        assert "for 0.2 MB" in run(program, tmp_path, 1, "--dtype", spelling)
    edit_config(tmp_path, dtype=ABSENT, torch_dtype=ABSENT)
    assert "for 0.2 MB" in run(program, tmp_path, 1)


@pytest.mark.parametrize("head", [dict.pop, lambda tensors, key: tensors[key].clone()])
def test_tied_weights_stored_as_the_head(program, folder, head):
    expected = transformers_tokens(folder, PROMPT)
    edit_tensors(
        folder, lambda t: t.update({"lm_head.weight": head(t, "model.embed_tokens.weight")})
    )
    assert generate(program, folder, PROMPT) == transformers_tokens(folder, PROMPT) == expected


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_json_as_windows_saves_it(program, tmp_path, name):
    model = make_model("qwen3")
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    text = (tmp_path / name).read_text()
    (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert generate(program, tmp_path, PROMPT) == greedy(model, PROMPT)
    (tmp_path / name).write_text(text, encoding="utf-16")
    assert f"{name}: invalid JSON, or not UTF-8" in run(program, tmp_path, 1, succeeds=False)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_git_lfs_pointer(program, folder, name):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"
    (folder / name).write_text(pointer)
    assert f"{name}: it is a Git LFS pointer" in run(program, folder, 1, succeeds=False)


def test_a_web_page_in_place_of_the_weights(program, folder):
    (folder / "model.safetensors").write_text("<!DOCTYPE html><title>Sign in</title>")
    error = run(program, folder, 1, succeeds=False)
    assert "not safetensors, or its header exceeds the limit of 4194304 bytes" in error


def test_a_config_of_20_mb(program, folder):
    edit_config(folder, note="x" * 20_000_000)
    size = (folder / "config.json").stat().st_size
    error = run(program, folder, 1, succeeds=False)
    assert f"config.json: it has {size} bytes of JSON, and the limit is 4194304" in error


def test_deep_nesting_needs_no_stack(program, folder):
    expected = generate(program, folder, PROMPT)
    text, deep = (folder / "config.json").read_text(), "[" * 300_000 + "]" * 300_000
    (folder / "config.json").write_text(text.replace("{", f'{{"note": {deep},', 1))
    assert generate(program, folder, PROMPT) == expected
    (folder / "config.json").write_text(text.replace('"full_attention"', deep, 1))
    assert "layer_types must be a string" in run(program, folder, 1, succeeds=False)


def test_an_adapter_beside_the_model(program, folder):
    (folder / "adapter_config.json").write_text("{}")
    assert "merge the adapter" in run(program, folder, 1, succeeds=False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 64}, "has shape [199, 48], but config.json implies [199, 64]"),
        (
            {"num_hidden_layers": 3, "layer_types": None},
            "lacks model.layers.2.input_layernorm.weight",
        ),
        ({"num_hidden_layers": 1}, "has model.layers.1.input_layernorm.weight, which config"),
        ({"model_type": "llama"}, "has model.layers.0.self_attn.k_norm.weight"),
        ({"tie_word_embeddings": False}, "lacks lm_head.weight"),
        ({"model_type": "gemma😀"}, "config.json: model_type is gemma😀, expected llama, mistral"),
        ({"model_type": "mistral"}, "a mistral must have no layer_types"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type is yarn"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type is linear"),
        ({"rope_parameters": {"full_attention": LLAMA3}}, "for each type of layer is not supp"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor must be 1"),
        ({"hidden_act": "gelu"}, "hidden_act must be silu or swish"),
        ({"is_causal": False}, "is_causal must be true"),
        ({"layer_types": MIXED}, "but sliding_window or use_sliding_window is not set"),
        ({"layer_types": ["chunked_attention"] * 2}, "layer_types has chunked_attention"),
        ({"layer_types": MIXED[:1]}, "layer_types has fewer entries than num_hidden_layers"),
        (SLIDING | {"sliding_window": 0}, "sliding_window must be a whole number from 2"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config is not supported"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights is not supported"),
        ({"configuration_files": ["config.5.0.json"]}, "configuration_files is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config lacks quant_method"),
        ({"dtype": "float64"}, "dtype is float64, expected float32"),
        ({"rms_norm_eps": float("nan")}, "invalid JSON"),
        ({"num_key_value_heads": 3}, "must be a multiple of num_key_value_heads"),
        ({"vocab_size": "199"}, "vocab_size must be a whole number"),
        ({"vocab_size": None}, "lacks vocab_size"),
    ],
)
def test_a_mismatched_config(program, folder, changes, message):
    edit_config(folder, **changes)
    assert message in run(program, folder, 1, succeeds=False)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
@pytest.mark.parametrize(
    ("name", "message"), [("model.safetensors", "truncated"), ("config.json", "invalid JSON")]
)
def test_a_truncated_file(program, folder, name, message, kept):
    (folder / name).write_bytes((folder / name).read_bytes().rstrip(b"\n")[:kept])
    error = run(program, folder, 1, succeeds=False)
    assert name in error
    assert message in error


def test_a_missing_shard(program, tmp_path):
    make_model("qwen3").save_pretrained(tmp_path, max_shard_size="60KB")
    shard = max(tmp_path.glob("*.safetensors"))
    shard.unlink()
    assert f"{shard}: No such file" in run(program, tmp_path, 1, succeeds=False)


def test_integer_weights(program, folder):
    edit_tensors(folder, lambda t: t.update({"model.norm.weight": torch.ones(48).char()}))
    assert "model.norm.weight has dtype I8" in run(program, folder, 1, succeeds=False)


# Each was written by its layout's own library.
QUANTIZED = Path(__file__).parents[1] / "python" / "data" / "quantized"


def quantized_folder(layout, tmp_path):
    """A copy, without act-order."""
    folder = shutil.copytree(QUANTIZED / layout, tmp_path / layout)
    edit_tensors(
        folder, lambda t: t.update({key: t[key].sort()[0] for key in t if key.endswith("g_idx")})
    )
    return folder


def assert_as_in_python(program, folder, prompt, device):
    """It samples, since a draw depends on every logit."""
    with treadle.quantized_checkpoints():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = generate(program, folder, prompt, "--device", device, "--dtype", "f32", "--seed", 1)
    assert tokens == sampled(model, prompt, 1)
    assert len(set(tokens)) > 4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", ["compressed-tensors", "fp8", "gptq", "gptq_v2", "awq"])
def test_a_quantised_checkpoint(program, tmp_path, layout, device):
    folder = quantized_folder(layout, tmp_path)
    for prompt in [7, 3], [i * i % 31 for i in range(40)]:
        assert_as_in_python(program, folder, prompt, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", ["int4", "int8", "fp8"])
def test_a_model_that_treadle_quantised(program, tmp_path, format, device):
    # Its rows end in a short group.
    treadle.quantize(make_model("qwen3"), format, group=32).save_pretrained(tmp_path)
    assert_as_in_python(program, tmp_path, PROMPT, device)


@pytest.mark.parametrize("block", [None, [128, 128], [20, 16]], ids=str)
def test_joined_layers_keep_their_own_scales(program, tmp_path, block):
    """q has 192 rows, so k starts inside a block. The codes of each layer have another size."""
    model = make_model("qwen3", head_dim=48)
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for index, name in enumerate([key for key in tensors if key.endswith("proj.weight")]):
        weight = tensors[name]
        height, width = block or weight.shape
        scale = (1 + torch.rand(-(-len(weight) // height), -(-weight.shape[1] // width))) / 2 ** (
            index % 7
        )
        spread = scale.repeat_interleave(height, 0).repeat_interleave(width, 1)
        spread = spread[: len(weight), : weight.shape[1]]
        tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
        tensors[name + "_scale_inv"] = scale if block else scale.reshape(())
        model.get_parameter(name).copy_(tensors[name].float() * spread)
    edit_tensors(tmp_path, lambda t: t.update(tensors))
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    assert generate(program, tmp_path, PROMPT) == greedy(model, PROMPT)


def test_the_biases_that_autogptq_adds(program, tmp_path):
    folder, name = quantized_folder("gptq", tmp_path), "model.layers.0.mlp.down_proj.bias"
    expected = generate(program, folder, [7, 3])
    edit_tensors(folder, lambda t: t.update({name: torch.zeros(64)}))
    assert generate(program, folder, [7, 3]) == expected
    edit_tensors(folder, lambda t: t[name].fill_(1))
    assert f"{name} is not zero" in run(program, folder, 1, succeeds=False)


def test_a_missing_order_or_config_is_named(program, tmp_path):
    folder, name = quantized_folder("gptq", tmp_path), "model.layers.0.mlp.down_proj.g_idx"
    edit_tensors(folder, lambda t: t.pop(name))
    assert name in run(program, folder, 1, succeeds=False)
    edit_config(folder, quantization_config=None)
    assert "has no quantization_config" in run(program, folder, 1, succeeds=False)


def test_settings_in_an_older_form(program, tmp_path):
    treadle.quantize(make_model("qwen3"), "int4", group=32).save_pretrained(tmp_path)
    expected = generate(program, tmp_path, PROMPT)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    for scheme in settings["config_groups"].values():
        assert not scheme["weights"].pop("symmetric")
    edit_config(tmp_path, quantization_config=None, compression_config=settings)
    assert generate(program, tmp_path, PROMPT) == expected


def test_act_order_is_refused(program):
    assert "g_idx reorders the inputs (act-order)" in run(
        program, QUANTIZED / "gptq", 1, succeeds=False
    )


@pytest.mark.parametrize(
    ("layout", "changes", "message"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "quant_method is bitsandbytes, expected compr"),
        ("gptq", {"bits": 3}, "bits is 3, expected 4 or 8"),
        ("gptq", {"bits": 8}, "fit no scheme of quantization_config for a weight of [64, 64]"),
        ("gptq", {"group_size": -1}, "scales of shape [2, 64] fit no scheme"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format is marlin"),
        ("gptq", {"dynamic": {"+:.*": {"group_size": 40}}}, "scales fit two schemes"),
        ("awq", {"version": "GEMV"}, "version is GEMV, expected gemm"),
        ("fp8", {"weight_block_size": [64, 32]}, "scales of shape [2, 2] fit no scheme"),
        ("compressed-tensors", {"transform_config": {"a": 1}}, "transform_config is not supp"),
        ("compressed-tensors", {"sparsity_config": {"format": "sparse-24"}}, "format is sparse-24"),
        ("compressed-tensors", {"config_groups": {"a": {"weights": {}}}}, "format is mixed-prec"),
    ],
)
def test_a_mismatched_quantization_config(program, tmp_path, layout, changes, message):
    folder = quantized_folder(layout, tmp_path)
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=settings | changes)
    assert message in run(program, folder, 1, succeeds=False)


@pytest.mark.parametrize("layout", ["compressed-tensors", "fp8", "gptq", "awq"])
def test_each_tensor_of_a_quantised_layer_is_checked(program, tmp_path, layout):
    folder, layer = quantized_folder(layout, tmp_path), "model.layers.0.self_attn.k_proj"
    file = folder / "model.safetensors"
    whole = file.read_bytes()
    names = [key for key in load_file(file) if key.startswith(layer)]
    assert len(names) >= 3
    for name in names:
        for spoil in (lambda t: t[:-1], lambda t: t.view(torch.uint8)):
            edit_tensors(folder, lambda t: t.update({name: spoil(t[name])}))  # noqa: B023
            assert layer in run(program, folder, 1, succeeds=False)
            file.write_bytes(whole)
    file.write_bytes(whole[:-1])
    assert "the file is truncated" in run(program, folder, 1, succeeds=False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "expected a folder and a token id"),
        ([199], "token 199 is outside the vocabulary of 199"),
        (["hello"], "'hello' is not a whole number"),
        ([1, "--tokens", 512], "exceed the model's 512 positions"),
        ([1, "--tokens"], "--tokens needs a value"),
        ([1, "--top-p", 1.5], "'1.5' is not a number from 0 to 1"),
        ([1, "--temperature", "nan"], "'nan' is not a number"),
        ([1, "--stop-at-end"], "nor config.json has an eos_token_id"),
        ([1, "--dtype", "f64"], "'f64' is not a choice"),
    ],
)
def test_bad_arguments(program, saved, words, message):
    assert message in run(program, saved, *words, succeeds=False)
