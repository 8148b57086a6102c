import sys

import numpy as np
import pytest
import torch
from oracle import close

import treadle
from treadle.bench import formulas
from treadle.compat import infini_ops as ops

CLASSES = {
    ops.RmsNorm: "rms_norm",
    ops.AddRmsNorm: "add_rms_norm",
    ops.FusedAddRmsNorm: "add_rms_norm",
    ops.Swiglu: "swiglu",
    ops.SiluAndMul: "silu_and_mul",
    ops.RotaryEmbedding: "rotary_embedding",
    ops.Linear: "linear",
    ops.Gemm: "gemm",
    ops.CausalSoftmax: "causal_softmax",
    ops.FlashAttnVarlenFunc: "attention",
    ops.FlashAttnWithKvcache: "paged_attention",
    ops.ReshapeAndCacheFlash: "write_cache",
    ops.TopkSoftmax: "route",
    ops.TopkSigmoid: "route",
    ops.GroupedTopk: "route",
    ops.TopKTopPSamplingFromLogits: "sample",
    ops.Embedding: "embedding",
    ops.CutlassScaledMm: "linear_quantized",
}


def norm(x, eps):
    return formulas.rms_norm(x.double(), None, eps)


def rotated(heads, rows, is_neox, offset=0, sign=1):
    """`heads` is [tokens, heads, size], and `rows` each token's cosines and sines."""
    result, positions = heads.double(), torch.arange(len(rows), device=rows.device)
    turned = result[..., offset:]
    result[..., offset:], _ = formulas.rotary_embedding(
        positions, turned, None, turned.shape[-1], rows.double(), is_neox, inverse=sign < 0
    )
    return result


@pytest.mark.parametrize("eps", [(), (0.5,)])
def test_rms_norm(random, eps):
    x, weight, out = random(2, 3, 16) / 1000, random(16), random(2, 3, 16)
    assert ops.rms_norm(x, weight, *eps, out) is None
    close(out, norm(x, *eps or (1e-6,)) * weight)


def test_add_rms_norm_with_outputs_leaves_its_inputs(random):
    x, residual, weight, out, total = random(3, 8), random(3, 8), random(8), *random(2, 3, 8)
    ops.add_rms_norm(x, residual, weight, 0.1, out, total)
    close(total, x + residual)
    close(out, norm(x + residual, 0.1) * weight)


@pytest.mark.parametrize(
    ("function", "weighted"),
    [(ops.add_rms_norm, True), (ops.fused_add_rms_norm, True), (ops.fused_add_rms_norm, False)],
)
def test_add_rms_norm_in_place(random, function, weighted):
    x, residual, weight = random(3, 8), random(3, 8), random(8)
    total = x + residual
    function(x, residual, weight if weighted else None, 0.1)
    close(residual, total)
    close(x, norm(total, 0.1) * (weight if weighted else 1))


def test_swiglu_takes_the_gate_second(random):
    x, gate, out = random(3, 3, 8)
    ops.swiglu(x, gate, out)
    close(out, formulas.swiglu(x, gate))


@pytest.mark.parametrize(("dim", "shape"), [((), (4, 3)), ((-1,), (4, 3)), ((0,), (2, 6))])
def test_silu_and_mul(random, dim, shape):
    x, out = random(4, 6), random(*shape)
    ops.silu_and_mul(x, *dim, out)
    gate, up = x.chunk(2, *dim or (-1,))
    close(out, formulas.swiglu(up, gate))


def test_causal_softmax(random):
    x, out = random(2, 3, 5), random(2, 3, 5)
    ops.causal_softmax(x, out)
    close(out, formulas.causal_softmax(x))


@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize("in_place", [True, False])
def test_rotary_with_the_head_size_first(random, device, is_neox, in_place):
    positions, cache = torch.tensor([5, 0, 2], device=device), random(6, 8)
    query, key = random(3, 4, 12), random(3, 2, 12)
    expected = [rotated(heads, cache[positions], is_neox) for heads in (query, key)]
    outputs = {} if in_place else {"query_out": random(3, 4, 12), "key_out": random(3, 2, 12)}
    ops.rotary_embedding(positions, query, key, 12, cache, is_neox, 8, **outputs)
    for got, wanted in zip(outputs.values() or (query, key), expected, strict=True):
        close(got, wanted)


def test_rotary_pre_gathered(random, device):
    query, key, rows = random(3, 4, 8), random(3, 2, 8), random(3, 8)
    cache = torch.cat([half.repeat(1, 2) for half in rows.chunk(2, -1)])
    outputs = torch.empty_like(query), torch.empty_like(key)
    ops.rotary_embedding(
        torch.arange(3, device=device), query, key, 8, cache, True, 8, *outputs, True
    )
    close(outputs[0], rotated(query, rows, True))
    close(outputs[1], rotated(key, rows, True))


@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize(("offset", "inverse"), [(0, False), (0, True), (2, False), (4, True)])
@pytest.mark.parametrize("flat", [True, False])
def test_rotary_with_an_offset_inside_a_fused_qkv(random, device, is_neox, offset, inverse, flat):
    positions, cache, qkv = torch.tensor([5, 0, 2], device=device), random(6, 8), random(3, 8, 12)
    expected = qkv.double()
    expected[:, :6] = rotated(qkv[:, :6], cache[positions], is_neox, offset, -1 if inverse else 1)
    query, key = (part.flatten(1) if flat else part for part in (qkv[:, :4], qkv[:, 4:6]))
    ops.rotary_embedding(positions, query, key, cache, 12, is_neox, offset, inverse)
    close(qkv, expected)


def test_rotary_without_a_key(random, device):
    positions, cache, query = torch.tensor([[1, 0]], device=device), random(2, 4), random(1, 2, 16)
    expected = rotated(query.view(2, 2, 8), cache[positions[0]], True, 4)
    ops.rotary_embedding(positions, query, None, cache, 8, True, rope_dim_offset=4)
    close(query.view(2, 2, 8), expected)


@pytest.mark.parametrize(
    ("width", "offset", "message"),
    [(16, -1, "offset is -1"), (16, 5, "expected 0 to 4"), (12, 2, "heads of size 8")],
)
def test_rotary_refuses_a_window_that_does_not_fit(width, offset, message):
    query = torch.ones(1, width)
    with pytest.raises(ValueError, match=message):
        ops.rotary_embedding(torch.tensor([0]), query, None, torch.ones(1, 4), 8, True, offset)
    assert query.eq(1).all()


@pytest.mark.parametrize("weight_shape", [(5, 8), (2, 5, 8)])
def test_linear(random, weight_shape):
    x, weight, bias, out = random(2, 3, 8), random(*weight_shape), random(5), random(2, 3, 5)
    ops.linear(x, weight, bias, out)
    close(out, x.double() @ weight.double().mT + bias)


@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
def test_products_with_transposes(random, trans_a, trans_b):
    a, b, bias, c = random(2, 3, 8), random(2, 8, 5), random(5), random(2, 3, 5)
    product, old = a.double() @ b.double(), c.clone()
    a, b = a.mT if trans_a else a, b.mT if trans_b else b
    ops.gemm(a, b, 2.0, -0.5, trans_a, trans_b, c)
    close(c, 2 * product - 0.5 * old)
    ops.gemm(a, b, None, 3.0, 7.0, trans_a, trans_b, c.fill_(torch.nan))
    close(c, 3 * product)
    ops.gemm(a, b, old, None, 2.0, trans_a, trans_b, c)
    close(c, product + 2 * old)
    ops.linear(a, b, bias, trans_a, trans_b, c)
    close(c, product + bias)


@pytest.mark.parametrize(
    ("settings", "alpha", "beta"),
    [((), 1, 1), ((None,) * 2, 1, 1), ((None,) * 4, 1, 1), ((0, 2), 0, 2), ((2, 0), 2, 0)],
)
def test_gemm_defaults_to_a_beta_of_one(random, settings, alpha, beta):
    a, b, c = random(3, 8), random(8, 5), random(3, 5)
    expected = alpha * a.double() @ b.double() + beta * c
    ops.gemm(a, b, *settings, c)
    close(c, expected)


@pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm", "silu_and_mul", "linear", "gemm"])
def test_a_call_of_no_known_form_is_refused(name):
    with pytest.raises(TypeError, match=f"{name}: got 1 positional arguments; expected"):
        getattr(ops, name)(torch.ones(2))


def test_parameters_are_taken_as_plain_tensors():
    out = torch.empty(1, 4)
    ops.rms_norm(torch.ones(1, 4), torch.nn.Parameter(torch.full((4,), 2.0)), out)
    close(out, torch.full((1, 4), 2))
    assert not out.requires_grad


def test_numpy_arrays():
    out = np.empty((1, 4), np.float32)
    ops.rms_norm(np.ones((1, 4), np.float32), np.full(4, 2, np.float32), 0.0, out, stream=0)
    assert out.tolist() == [[2, 2, 2, 2]]


def test_each_active_index_runs_its_provider(random, device):
    providers = treadle.providers("rms_norm", device)
    x, weight = random(4, 256), random(256)
    indices = ops.RmsNorm.active_implementation_indices(device)
    assert indices[: len(providers)] == list(range(len(providers)))
    for index in indices:
        out = torch.empty_like(x)
        treadle.reset_call_counts()
        ops.rms_norm(x, weight, out, implementation_index=index)
        provider = "ninetoothed" if index == 9 else providers[index]
        assert treadle.call_counts() == {("rms_norm", device, provider): 1}
        close(out, norm(x, 1e-6) * weight)


def test_an_index_gives_way_to_the_default_but_9_does_not(monkeypatch):
    # oneDNN has no norm, so it refuses.
    monkeypatch.setattr(treadle, "providers", lambda op, device: ["native", "onednn"])
    x, out = torch.ones(1, 4), torch.zeros(1, 4)
    with pytest.raises(treadle.UnsupportedError, match="ninetoothed"):
        ops.rms_norm(x, None, out, implementation_index=9)
    assert not out.any()
    ops.rms_norm(x, None, out, implementation_index=1)
    close(out, x)


@pytest.mark.parametrize("index", [-1, 8, "native"])
def test_an_unknown_index_is_refused(index):
    with pytest.raises(ValueError, match=f"implementation_index is {index!r}"):
        ops.swiglu(*torch.ones(3, 4), implementation_index=index)


@pytest.mark.parametrize(("cls", "op"), CLASSES.items())
def test_classes(cls, op):
    cls.clear_cache()
    indices = cls.active_implementation_indices
    assert indices("cpu") == list(range(len(treadle.providers(op, "cpu")))) != []
    assert indices("nvidia") == indices("cuda")
    assert bool(indices("cuda")) == bool(treadle.providers(op, "cuda"))
    assert indices("npu") == indices("ascend")
    assert indices("iluvatar") == []


@pytest.mark.gpu
def test_the_given_stream_is_used():
    x, out = torch.ones(4, 64, device="cuda"), torch.zeros(4, 64, device="cuda")
    ops.rms_norm(x, None, torch.empty_like(x))
    graph, capturing, other = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=capturing), torch.cuda.stream(other):
        ops.rms_norm(x, None, out, stream=capturing.cuda_stream)
    assert not out.any()
    graph.replay()
    close(out, x)


def test_install_makes_it_importable_as_infini_ops():
    try:
        ops.install()
        import infini.ops

        assert infini.ops is ops
    finally:
        del sys.modules["infini"], sys.modules["infini.ops"]
