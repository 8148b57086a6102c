"""The vLLM plug-in without vLLM. test_compat_vllm_wheel.py has the tests that need it."""

import importlib
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from oracle import FLOATS, assert_rounds_to, in_float64
from torch._subclasses import FakeTensorMode

import treadle
from treadle.bench import formulas
from treadle.compat import _vllm_fp8, _vllm_ir
from treadle.compat import vllm as plugin

EPS = 1e-5
FP8 = torch.float8_e4m3fn


def example(name, dtype=torch.float32, device="cpu"):
    """Arguments of one of vLLM's IR operators, and the results in float64."""
    x, residual, qkv, cache, weight = (
        torch.randn(shape).to(device, dtype) for shape in ((5, 64), (5, 64), (5, 128), (9, 8), 64)
    )
    positions = torch.tensor([3, 0, 8, 1, 1], device=device)
    query, key = qkv[:, :64], qkv[:, 64:96]
    if name == "rms_norm":
        return (x, weight, EPS), [formulas.rms_norm(*in_float64([x, weight]), EPS)]
    if name == "fused_add_rms_norm":
        expected = formulas.add_rms_norm(*in_float64([x, residual, weight]), EPS)
        return (x, residual, weight, EPS), expected
    heads = [each.double().unflatten(1, (-1, 16)) for each in (query, key)]
    rotated = formulas.rotary_embedding(positions, *heads, 16, cache.double(), False)
    expected = [each.flatten(1) for each in rotated]
    if name == "rotary_embedding":
        return (positions, query, key, 16, cache, False), expected
    return (positions, query, 16, cache, False), expected[:1]


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", plugin.ir_op_priority())
def test_an_ir_operator_gives_new_tensors_or_works_in_place(name, dtype, device):
    supports, function, in_place = _vllm_ir.IMPLEMENTATIONS[name]
    arguments, expected = example(name, dtype, device)
    assert supports(*arguments)
    results = listed(function(*arguments))
    for actual, wanted in zip(results, expected, strict=True):
        assert_rounds_to(actual, wanted, roundings=3)
    if in_place:
        activations = arguments[name.startswith("rotary") :]
        for actual, own, wanted in zip(
            listed(in_place(*arguments)), activations, results, strict=False
        ):
            assert actual is own
            assert torch.equal(actual, wanted)


@pytest.mark.parametrize("name", plugin.ir_op_priority())
def test_an_ir_operator_takes_fake_tensors(name):
    supports, function, _ = _vllm_ir.IMPLEMENTATIONS[name]
    arguments, expected = example(name)
    with FakeTensorMode() as mode:
        fakes = [mode.from_tensor(each) if torch.is_tensor(each) else each for each in arguments]
        assert supports(*fakes)
        assert [x.shape for x in listed(function(*fakes))] == [x.shape for x in expected]


def test_a_norm_rounds_to_its_weights_dtype():
    x, weight = torch.randn(16, 64).bfloat16(), torch.randn(64).bfloat16()
    rounded, unrounded = (
        treadle.rms_norm(x, weight, EPS, round_before_weight=rounds) for rounds in (True, False)
    )
    assert not torch.equal(rounded, unrounded)
    assert torch.equal(_vllm_ir.rms_norm(x, weight, EPS), rounded)
    assert torch.equal(_vllm_ir.rms_norm(x, weight.float(), EPS), unrounded)


def test_positions_past_the_query_are_not_used():
    (positions, *rest), expected = example("rotary_embedding")
    results = _vllm_ir.rotate(torch.cat([positions, torch.tensor([99])]), *rest)
    assert_rounds_to(results[1], expected[1])


@pytest.mark.parametrize(
    ("name", "index", "change"),
    [
        ("rms_norm", 0, torch.Tensor.double),
        ("rms_norm", 0, lambda x: x.to("meta")),
        ("rms_norm", 1, torch.Tensor.bfloat16),
        ("rms_norm", 1, lambda weight: weight.expand(5, -1)),
        ("rms_norm", 3, lambda variance_size: 32),
        ("fused_add_rms_norm", 1, torch.Tensor.bfloat16),
        ("fused_add_rms_norm", 1, lambda residual: residual[:1]),
        ("fused_add_rms_norm", 4, lambda variance_size: 32),
        ("rotary_embedding", 0, lambda positions: positions[None]),
        ("rotary_embedding", 2, lambda key: key.unflatten(1, (4, 8))),
        ("rotary_embedding", 4, lambda cache: cache[None]),
        ("rotary_embedding_query_only", 3, torch.Tensor.double),
    ],
)
def test_an_ir_operator_declines_what_treadle_lacks(name, index, change):
    arguments = [*example(name)[0], *[None] * name.endswith("norm")]
    arguments[index] = change(arguments[index])
    assert not _vllm_ir.IMPLEMENTATIONS[name][0](*arguments)


# vLLM's schemas.
FP8_OPERATORS = {
    "rms_norm_static_fp8_quant": "Tensor! q, Tensor x, Tensor weight, Tensor scale, float eps",
    "fused_add_rms_norm_static_fp8_quant": "Tensor! q, Tensor x, Tensor! residual, Tensor weight, "
    "Tensor scale, float eps",
    "rms_norm_dynamic_per_token_quant": "Tensor! q, Tensor x, Tensor weight, Tensor! scale, "
    "float eps, Tensor? scale_ub, Tensor!? residual",
    "rms_norm_per_block_quant": "Tensor! q, Tensor x, Tensor weight, Tensor! scale, float eps, "
    "Tensor? scale_ub, Tensor!? residual, int group_size, bool is_scale_transposed",
    "silu_and_mul_quant": "Tensor! q, Tensor x, Tensor scale",
    "silu_and_mul_per_block_quant": "Tensor! q, Tensor x, Tensor! scale, int group_size, "
    "Tensor? scale_ub=None, bool is_scale_transposed=False",
}


@pytest.fixture
def fp8(device):
    """Operators as vLLM's, of which only `rms_norm_per_block_quant` had a kernel before ours."""
    theirs, ours = (torch.library.Library("not_vllm", kind) for kind in ("FRAGMENT", "IMPL"))
    for name, parameters in FP8_OPERATORS.items():
        theirs.define(f"{name}({parameters}) -> ()")
    displaced = Mock(return_value=None)
    theirs.impl("rms_norm_per_block_quant", displaced, device.upper())
    _vllm_fp8.replace_kernels(ours, device.upper())
    yield SimpleNamespace(ops=torch.ops.not_vllm, displaced=displaced)
    ours._destroy()
    theirs._destroy()


def fp8_arguments(name, device):
    scale = torch.full((1,), 0.05, device=device)
    if "token" in name:
        scale = torch.empty(6, 1, device=device)
    elif "block" in name:
        scale = torch.empty(2, 6, device=device).t()
    values = {
        "q": torch.zeros(2, 3, 256, device=device).to(FP8),
        "x": torch.randn(2, 3, 512 if "silu" in name else 256, device=device),
        "residual": torch.randn(2, 3, 256, device=device),
        "weight": torch.randn(256, device=device),
        "scale": scale,
        "eps": EPS,
        "scale_ub": None,
        "group_size": 128,
        "is_scale_transposed": True,
    }
    keys = [each.split()[1].partition("=")[0] for each in FP8_OPERATORS[name].split(", ")]
    return {key: values[key] for key in keys}


@pytest.mark.parametrize("name", FP8_OPERATORS)
def test_an_fp8_operator_writes_values_and_scales(fp8, name, device):
    arguments = fp8_arguments(name, device)
    total = arguments["x"] + arguments.get("residual", 0)
    getattr(fp8.ops, name)(**arguments)
    if "silu" in name:
        expected = formulas.silu_and_mul(total)
    else:
        expected = formulas.rms_norm(total, arguments["weight"], EPS)
    assert torch.equal(arguments.get("residual", total), total)
    scale = arguments["scale"].reshape(-1, 1)
    q, expected = arguments["q"].float().view(len(scale), -1), expected.view(len(scale), -1)
    torch.testing.assert_close(q * scale, expected, rtol=2**-4, atol=1e-4)
    if len(scale) > 1:
        torch.testing.assert_close(scale, formulas.float8_scale(expected))
    fp8.displaced.assert_not_called()


@pytest.mark.parametrize(
    ("key", "change", "reason"),
    [
        ("q", lambda q: q.view(torch.int8), "the result is torch.int8"),
        ("x", torch.Tensor.double, "no provider has silu_and_mul_fp8 for torch.float64"),
        ("scale_ub", lambda _: torch.ones(1), "no scale_ub"),
        ("group_size", lambda _: 64, "group_size is 64"),
        ("is_scale_transposed", lambda _: False, "strides do not match"),
        ("scale", lambda scale: scale[:, :1], "not one for each 128"),
    ],
)
def test_a_declined_fp8_call_goes_to_vllms_kernel_or_raises(fp8, device, key, change, reason):
    def call(name):
        arguments = fp8_arguments(name, device)
        value = change(arguments[key])
        arguments[key] = value.to(device) if torch.is_tensor(value) else value
        getattr(fp8.ops, name)(**arguments)

    treadle.reset_call_counts()
    call("rms_norm_per_block_quant")
    fp8.displaced.assert_called_once()
    with pytest.raises(treadle.UnsupportedError, match=reason):
        call("silu_and_mul_per_block_quant")
    assert not treadle.call_counts()


def test_fp8_needs_vllms_operators():
    with pytest.raises(RuntimeError, match="this build of vLLM lacks rms_norm_static_fp8_quant"):
        _vllm_fp8.replace_kernels(torch.library.Library("no_vllm", "IMPL"), "CPU")


class IrOp:
    def __init__(self):
        self.impls = {}

    def register_impl(self, provider, **options):
        assert provider not in self.impls
        return lambda function: self.impls.update({provider: (function, options)})


def layer_class(class_name, name, registry):
    """As a layer of vLLM, which takes its settings by keyword and answers "vLLM's"."""

    def register_oot(ours):
        assert class_name not in registry
        ours.name, registry[class_name] = class_name, ours

    members = {
        "name": name,
        "__init__": lambda self, **settings: vars(self).update(settings),
        "forward": lambda self, *tensors: "vLLM's",
        "register_oot": staticmethod(register_oot),
    }
    return type(class_name, (), members)


@pytest.fixture
def host(monkeypatch):
    """One object that stands for each module of vLLM that the plug-in imports."""
    host = SimpleNamespace(op_registry_oot={}, environment_variables={}, custom_ops=["none"])
    for name in plugin.ir_op_priority():
        setattr(host, name, IrOp())
    for name in {class_name for class_name, *_ in LAYERS}:
        setattr(host, name, layer_class(name, name.lower(), host.op_registry_oot))
    host._FUSED_ACT_QUANT, host._FUSED_ACT_QUANT_SUPPORT = {(host.SiluAndMul, "fp8"): "fused"}, {}
    host.ops = host.envs = host.activation = host.layernorm = host.fused_act_quant = host
    host.get_cached_compilation_config = lambda: host
    executor = ("", ".custom_op", ".layers", ".layers.fusion")
    for suffix in ("", ".ir", ".config", *(f".model_executor{each}" for each in executor)):
        monkeypatch.setitem(sys.modules, "vllm" + suffix, host)
    # The layers are made again from these classes, and forgotten afterwards.
    module = "treadle.compat._vllm_layers"
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(module, None, raising=False)
    del sys.modules[module]
    importlib.import_module(module)
    monkeypatch.setenv("TREADLE_VLLM_OPS", "layers")
    return host


def test_unless_chosen_it_only_offers_the_ir_operators(host, monkeypatch):
    monkeypatch.delenv("TREADLE_VLLM_OPS")
    plugin.register()
    plugin.register()
    assert host.rms_norm.impls["treadle"][0] is _vllm_ir.rms_norm
    function, options = host.rotary_embedding.impls["treadle"]
    assert (function, options["functional_impl"]) == (_vllm_ir.rotate_in_place, _vllm_ir.rotate)
    assert options["inplace"]
    assert not host.op_registry_oot
    assert not host.environment_variables


def test_another_release_of_vllm_stops_only_a_user_who_chose_treadle(host, monkeypatch):
    del host.rotary_embedding
    with pytest.raises(RuntimeError, match="for vLLM 0.35"):
        plugin.register()
    monkeypatch.delenv("TREADLE_VLLM_OPS")
    with pytest.warns(UserWarning, match="for vLLM 0.35"):
        plugin.register()


def test_an_unknown_part_is_an_error(monkeypatch):
    monkeypatch.setenv("TREADLE_VLLM_OPS", "layers,attention")
    with pytest.raises(ValueError, match="expected layers, fp8 or both"):
        plugin.register()


def test_another_plugins_layer_is_an_error_and_nothing_is_replaced(host):
    host.op_registry_oot["GeluAndMul"] = IrOp
    with pytest.raises(RuntimeError, match="has already replaced vLLM's GeluAndMul"):
        plugin.register()
    assert list(host.op_registry_oot) == ["GeluAndMul"]


def test_the_layers_keep_vllms_fusions_and_key_its_cache(host):
    plugin.register()
    plugin.register()
    assert host._FUSED_ACT_QUANT[host.op_registry_oot["SiluAndMul"], "fp8"] == "fused"
    assert host.environment_variables["TREADLE_VLLM_OPS"]() == "layers"


WEIGHT = torch.linspace(-1, 2, 32)
GATED_NORM = {
    "weight": WEIGHT,
    "eps": EPS,
    "group_size": None,
    "norm_before_gate": True,
    "activation": "swish",
}
# Each class, its settings, and its formula, or None where vLLM's own code must run.
LAYERS = [
    ("SiluAndMul", {}, formulas.silu_and_mul),
    ("MulAndSilu", {}, lambda x: formulas.swiglu(*x.chunk(2, -1))),
    ("GeluAndMul", {"approximate": "none"}, lambda x: formulas.gelu_and_mul(x, approximate="none")),
    (
        "SiluAndMulWithClamp",
        {"swiglu_limit": 0.5, "alpha": 1.5, "beta": 2.0},
        lambda x: formulas.silu_and_mul(x, limit=0.5, alpha=1.5, up_offset=2.0),
    ),
    ("SiluAndMulWithClamp", {"swiglu_limit": 0.0}, None),
    (
        "SwigluOAIAndMul",
        {"limit": 0.5, "alpha": 1.5},
        lambda x: formulas.swiglu(x[:, 1::2], x[:, ::2], limit=0.5, alpha=1.5, up_offset=1.0),
    ),
    ("RMSNormGated", GATED_NORM, lambda x, z: formulas.gated_rms_norm(x, z, WEIGHT.double(), EPS)),
    ("RMSNormGated", GATED_NORM | {"group_size": 8}, None),
    ("RMSNormGated", GATED_NORM | {"norm_before_gate": False}, None),
    ("RMSNormGated", GATED_NORM | {"activation": "sigmoid"}, None),
]


@pytest.mark.parametrize(("name", "settings", "formula"), LAYERS)
def test_a_layer_computes_its_formula_or_leaves_the_call_to_vllm(host, name, settings, formula):
    plugin.register()
    layer = host.op_registry_oot[name](**settings)
    inputs = list(torch.randn(2 if name == "RMSNormGated" else 1, 3, 32))
    if formula:
        assert_rounds_to(layer.forward(*inputs), formula(*in_float64(inputs)))
    else:
        assert layer.forward(*inputs) == "vLLM's"
    assert layer.forward(*in_float64(inputs)) == "vLLM's"
    host.custom_ops = ["all", f"-{name.lower()}"]
    assert host.op_registry_oot[name](**settings).forward(*inputs) == "vLLM's"
