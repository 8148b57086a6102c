import json
import shutil

import pytest
import torch
import transformers
from commands import build_project, run
from safetensors.torch import load_file, save_file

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
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
}
PROMPT = [5, 17, 0, 198, 42]
COUNT = 24
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build_project("examples/generate", tmp_path_factory.mktemp("generate")) / "generate"


def make_model(name):
    family, settings = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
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


def generate(program, folder, prompt, *options):
    output = run(program, folder, *prompt, "--tokens", COUNT, *options)
    lines = dict(line.split(": ") for line in output.splitlines())
    assert list(lines) == ["tokens", "prefill", "decode", "limit"]
    return [int(token) for token in lines["tokens"].split()]


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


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
    # The longest prompt takes two chunks.
    for prompt in [7], PROMPT, [i * i % 199 for i in range(270)]:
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


def test_a_config_from_before_transformers_5(program, tmp_path):
    model = make_model("llama3")
    model.save_pretrained(tmp_path)
    scaling = dict(LLAMA3)
    theta = scaling.pop("rope_theta")
    edit_config(
        tmp_path, rope_parameters=None, rope_theta=theta, rope_scaling=scaling, note="é😀\n"
    )
    assert generate(program, tmp_path, PROMPT) == greedy(model, PROMPT)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 64}, "has shape [199, 48], but config.json implies [199, 64]"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2.input_layernorm.weight"),
        ({"num_hidden_layers": 1}, "has model.layers.1.input_layernorm.weight, which config"),
        ({"model_type": "llama"}, "has model.layers.0.self_attn.k_norm.weight"),
        ({"tie_word_embeddings": False}, "lacks lm_head.weight"),
        ({"model_type": "gemma😀"}, "config.json: model_type is gemma😀, expected llama or qwen3"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type is yarn"),
        ({"use_sliding_window": True}, "use_sliding_window must be false"),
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
    tensors = load_file(folder / "model.safetensors")
    tensors["model.norm.weight"] = torch.ones(48, dtype=torch.int8)
    save_file(tensors, folder / "other")
    (folder / "other").replace(folder / "model.safetensors")
    assert "model.norm.weight has dtype I8" in run(program, folder, 1, succeeds=False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "expected a folder and a token id"),
        ([199], "token 199 is outside the vocabulary of 199"),
        (["hello"], "'hello' is not a whole number"),
        ([1, "--tokens", 512], "exceed the model's 512 positions"),
        ([1, "--tokens"], "--tokens needs a value"),
        ([1, "--dtype", "f64"], "'f64' is not a choice"),
    ],
)
def test_bad_arguments(program, saved, words, message):
    assert message in run(program, saved, *words, succeeds=False)
