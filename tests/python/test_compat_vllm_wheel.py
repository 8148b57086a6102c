"""The plug-in in vLLM itself, on the CPU. docs/vllm.md says how to run these."""

import importlib.util
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from oracle import FLOATS, run_python

import treadle
from treadle.compat import vllm as plugin

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM's wheel")

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPTS = ["The capital of France is", "def fibonacci(n):", "Once upon a time, in a small village"]
TOKENS = 24


def operators_called():
    return {op for op, _, _ in treadle.call_counts()}


@pytest.fixture(scope="module")
def vllm():
    importlib.import_module("vllm_on_cpu").install()  # It sets vLLM's variables, so it comes first.
    import vllm.ir
    from vllm.config import VllmConfig, set_current_vllm_config

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TREADLE_VLLM_OPS", "layers")
        plugin.register()
    with set_current_vllm_config(VllmConfig(), check_compile=False):
        yield vllm


@pytest.fixture(autouse=True)
def inference():
    treadle.reset_call_counts()
    with torch.no_grad():
        yield


def ir_inputs(op, dtype):
    sizes = {"hidden_size": 256}
    if op.name.startswith("rotary"):
        sizes = {"num_heads": 4, "head_size": 64, "rotary_dim": 32}
        sizes |= {"num_kv_heads": 2} if op.name == "rotary_embedding" else {"is_neox": False}
    return op.generate_inputs(num_tokens=7, dtype=dtype, **sizes)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", plugin.ir_op_priority())
def test_an_ir_operator_is_within_vllms_tolerance_of_its_own(vllm, name, dtype):
    op = getattr(vllm.ir.ops, name)
    inputs = ir_inputs(op, dtype)
    expected = op.impls["native"].impl_fn(*inputs)
    with op.set_priority(["treadle", "native"]):
        for call in (op, getattr(op, "maybe_inplace", op)):
            torch.testing.assert_close(call(*inputs), expected, **op.get_tolerance(dtype))
    assert sum(treadle.call_counts().values()) == 2


def test_a_declined_call_goes_to_vllms_next_provider(vllm):
    op = vllm.ir.ops.rms_norm
    inputs = (*ir_inputs(op, torch.float32), 100)
    with op.set_priority(["treadle", "native"]):
        assert torch.equal(op(*inputs), op.impls["native"].impl_fn(*inputs))
    assert not treadle.call_counts()


def test_vllms_compiler_lowers_the_ir_operators_to_treadle(vllm):
    from torch._inductor.compile_fx import compile_fx
    from vllm.compilation.passes.ir.lowering_pass import VllmIRLoweringPass
    from vllm.config import get_current_vllm_config
    from vllm.config.kernel import IrOpPriorityConfig

    ops = vllm.ir.ops
    positions, query, key, *table = ir_inputs(ops.rotary_embedding, torch.float32)

    def layer(positions, query, key, weight):
        query, total = ops.fused_add_rms_norm(
            ops.rms_norm(query, weight, 1e-5), query, weight, 1e-5
        )
        query, key = ops.rotary_embedding(positions, query, key, *table)
        return ops.rotary_embedding_query_only(positions, query, *table) + total, key * 2

    lowering = VllmIRLoweringPass(get_current_vllm_config())
    options = {"post_grad_custom_post_pass": lowering, "force_disable_caches": True}
    compiled = torch.compile(
        layer, backend=lambda *graph: compile_fx(*graph, config_patches=options), fullgraph=True
    )
    inputs = positions, query, key, torch.randn(query.shape[-1])
    for tensor in inputs[:3]:
        torch._dynamo.mark_dynamic(tensor, 0)
    expected = layer(*inputs)
    with IrOpPriorityConfig(**plugin.ir_op_priority()).set_priority():
        torch.testing.assert_close(compiled(*inputs), expected)
    assert operators_called() == {"rms_norm", "add_rms_norm", "rotary_embedding"}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("SiluAndMul", ()),
        ("MulAndSilu", ()),
        ("GeluAndMul", ("none",)),
        ("GeluAndMul", ("tanh",)),
        ("SiluAndMulWithClamp", (0.5, 1.5, 2.0)),
        ("SwigluOAIAndMul", (1.5, 0.5)),
        ("RMSNormGated", (64, 1e-5, None, True)),
    ],
)
def test_a_layer_gives_the_results_of_vllms_own(vllm, name, arguments):
    from vllm.model_executor.layers import activation, layernorm

    is_norm = name == "RMSNormGated"
    layer = getattr(layernorm if is_norm else activation, name)(*arguments)
    for weight in layer.parameters():
        weight.normal_()
    inputs = torch.randn(2 if is_norm else 1, 5, 64)
    torch.testing.assert_close(layer(*inputs), layer.forward_native(*inputs))
    assert sum(treadle.call_counts().values()) == 1


@pytest.fixture(scope="module")
def fp8_operators(vllm):
    pytest.importorskip("vllm._C_stable_libtorch", exc_type=ImportError)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TREADLE_VLLM_OPS", "fp8")
        plugin.register()
    return importlib.import_module("vllm._custom_ops")


def assert_quantises(q, scale, y, columns, static_scale=None):
    """As vLLM's own PyTorch code does, but for values that round the other way."""
    from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
    from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

    is_static = static_scale is not None
    quantiser = QuantFP8(is_static, GroupShape(-1 if is_static else 1, columns), use_ue8m0=False)
    expected_q, expected_scale = quantiser.forward_native(y, static_scale)
    torch.testing.assert_close(scale.flatten(), expected_scale.flatten())
    assert (q.float() != expected_q.float()).float().mean() < 0.005
    torch.testing.assert_close(q.float(), expected_q.float(), rtol=2**-3, atol=2**-9)


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("scales", ["static", "token", "block", "transposed", "aligned"])
def test_an_fp8_norm_gives_the_results_of_vllms_two_steps(vllm, fp8_operators, scales, adds):
    (x, residual), weight, fp8 = torch.randn(2, 7, 256), torch.randn(256), torch.float8_e4m3fn
    total = x + residual if adds else x
    y = vllm.ir.ops.rms_norm.impls["native"].impl_fn(total, weight, 1e-5)
    residuals = {"residual": residual} if adds else {}
    if scales == "static":
        q, scale = torch.empty_like(x, dtype=fp8), torch.tensor([0.01])
        op = getattr(torch.ops._C, f"{'fused_add_' * adds}rms_norm_static_fp8_quant")
        op(q, x, *residuals.values(), weight, scale, 1e-5)
        assert_quantises(q, scale, y, -1, scale)
    elif scales == "token":
        op = fp8_operators.rms_norm_dynamic_per_token_quant
        assert_quantises(*op(x, weight, 1e-5, fp8, **residuals), y, -1)
    else:
        layout = {
            "is_scale_transposed": scales != "block",
            "tma_alignment": 4 * (scales == "aligned"),
        }
        op = fp8_operators.rms_norm_per_block_quant
        assert_quantises(*op(x, weight, 1e-5, fp8, [1, 128], **residuals, **layout), y, 128)
    assert not adds or torch.equal(residual, total)
    assert operators_called() == {"rms_norm_fp8"}


def test_an_fp8_activation_gives_the_results_of_vllms_two_steps(fp8_operators):
    from vllm.model_executor.layers.activation import SiluAndMul
    from vllm.model_executor.layers.fusion import fused_act_quant

    x, layer, scale = torch.randn(7, 512), SiluAndMul(), torch.tensor([0.01])
    y = layer.forward_native(x)
    key = fused_act_quant.kFp8StaticTensorSym
    linear = SimpleNamespace(_input_quant_key=key, input_scale=scale)
    static = fused_act_quant.maybe_fused_act_quant(layer, x, linear)
    assert_quantises(static.data, static.scale, y, -1, scale)
    blocks = fused_act_quant._silu_and_mul_fp8_dynamic_128(x, linear)
    assert_quantises(blocks.data, blocks.scale, y, 128)
    assert_quantises(*fp8_operators.silu_and_mul_per_block_quant(x, 128, static.data.dtype), y, 128)
    assert operators_called() == {"silu_and_mul_fp8"}


@pytest.fixture(scope="module")
def transformers_tokens():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompts = [tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS]
    outputs = [model.generate(**each, max_new_tokens=TOKENS, do_sample=False) for each in prompts]
    return [output[0, -TOKENS:].tolist() for output in outputs]


# It runs in a process of its own, where only the entry point can have registered the plug-in.
ENGINE = """
    import json, treadle, vllm_on_cpu
    vllm_on_cpu.install()
    from vllm import LLM, SamplingParams

    llm = LLM({model!r}, dtype="float32", max_model_len=64, max_num_seqs=4,
              kv_cache_memory_bytes=64 << 20, gpu_memory_utilization=0.1, **{options!r})
    treadle.reset_call_counts()
    outputs = llm.generate({prompts!r}, SamplingParams(temperature=0, max_tokens={tokens}))
    counts = {{op: count for (op, _, _), count in treadle.call_counts().items()}}
    print("RESULT", json.dumps([[each.outputs[0].token_ids for each in outputs], counts]))
"""
# By default vLLM runs transformers' code for Llama, which keeps its own rotation and additions.
DEFAULT_CALLS = {"rms_norm": 61, "silu_and_mul": 30}
OWN_LLAMA = {"LlamaForCausalLM": "vllm.model_executor.models.llama:LlamaForCausalLM"}
OWN_CALLS = {"rms_norm": 1, "add_rms_norm": 60, "rotary_embedding": 30, "silu_and_mul": 30}


@pytest.mark.parametrize(
    ("classes", "is_eager", "calls_a_step"),
    [
        ({}, True, DEFAULT_CALLS),
        ({}, True, {}),
        (OWN_LLAMA, True, OWN_CALLS),
        (OWN_LLAMA, False, OWN_CALLS),
    ],
    ids=["default", "not_chosen", "own_llama", "own_llama_compiled"],
)
def test_the_engine_gives_transformers_tokens(transformers_tokens, classes, is_eager, calls_a_step):
    # The warm-up samples with options that have no stand-in.
    kernels = {"enable_jit_warmup": False}
    options = {
        "model_class_overrides": classes,
        "enforce_eager": is_eager,
        "kernel_config": kernels,
    }
    if calls_a_step:
        kernels["ir_op_priority"] = plugin.ir_op_priority()
        options["compilation_config"] = {"custom_ops": ["-rotary_embedding"]}
    output = run_python(
        ENGINE.format(model=MODEL, options=options, prompts=PROMPTS, tokens=TOKENS),
        timeout=1800,
        cwd=Path(__file__).parent,
        env=os.environ | {"TREADLE_VLLM_OPS": "layers" if calls_a_step else ""},
    )
    tokens, counts = json.loads(output.partition("RESULT")[2].splitlines()[0])
    assert tokens == transformers_tokens
    assert counts == {op: calls * TOKENS for op, calls in calls_a_step.items()}
