"""examples/generate on the stand-in's device, beside the same program on the CPU.

GENERATE names the program: see the step ascend_models of .ci/run.
"""

import os
import subprocess

import pytest
import torch
import transformers
from tiny_models import VOCAB

import treadle

PROMPT = [5, 17, 0, VOCAB - 1, 42]
COUNT = 16


def make_model(family="qwen3", **settings):
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=VOCAB,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        **settings,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    # With the usual small weights a model repeats one token, whatever its attention does.
    for name, parameter in model.named_parameters():
        parameter.normal_(1 if "norm" in name else 0, 0.2)
    return model


def generate(folder, device, *options, **variables):
    command = [os.environ["GENERATE"], folder, *PROMPT, "--tokens", COUNT, "--device", device]
    result = subprocess.run(
        [*map(str, command), *options], capture_output=True, text=True, env=os.environ | variables
    )
    assert result.returncode == 0, result.stderr
    lines = dict(line.split(": ") for line in result.stdout.splitlines())
    return [int(token) for token in lines["tokens"].split()]


def assert_decodes_as_the_cpu(model, folder, *options, **variables):
    """The variables are for the NPU's run alone."""
    model.save_pretrained(folder)
    expected = generate(folder, "cpu", *options)
    assert len(expected) == COUNT and len(set(expected)) > 4
    assert generate(folder, "ascend", *options, **variables) == expected


def test_qwen3(tmp_path):
    assert_decodes_as_the_cpu(make_model(), tmp_path)


def test_qwen3_on_treadles_own_kernels(tmp_path):
    assert_decodes_as_the_cpu(make_model(), tmp_path, TREADLE_PREFER="native")


def test_biases(tmp_path):
    assert_decodes_as_the_cpu(make_model("llama", attention_bias=True, mlp_bias=True), tmp_path)


def test_a_sliding_window(tmp_path):
    assert_decodes_as_the_cpu(make_model("mistral", sliding_window=3), tmp_path)


@pytest.mark.parametrize(("format", "group"), [("int8", 0), ("int8", 32), ("int4", 32)])
def test_a_quantised_checkpoint(tmp_path, format, group):
    model = treadle.quantize(make_model(), format, group=group)
    assert_decodes_as_the_cpu(model, tmp_path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("format", [None, "int8", "int4"])
def test_in_16_bits_each_token_is_nearly_the_best(tmp_path, format, dtype):
    """Rounding may turn a close choice. CANN's kernel for quantised weights needs 16 bits."""
    model = make_model().to(dtype)
    if format is not None:
        treadle.quantize(model, format, group=32)
    model.save_pretrained(tmp_path)
    tokens = generate(tmp_path, "ascend")
    with treadle.quantized_checkpoints():
        exact = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    logits = exact(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
    shortfall = logits.amax(-1) - logits[range(COUNT), tokens]
    assert shortfall.max() < 8 * torch.finfo(dtype).eps * logits.abs().max()


def test_weights_in_fp8_are_refused(tmp_path):
    treadle.quantize(make_model(), "fp8").save_pretrained(tmp_path)
    with pytest.raises(AssertionError, match=r"(?is)generate: linear_quantized.*(fp8|float8)"):
        generate(tmp_path, "ascend")


def test_sampling(tmp_path):
    assert_decodes_as_the_cpu(make_model(), tmp_path, "--seed", "1", "--top-k", "20")
