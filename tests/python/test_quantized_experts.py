"""Stacks of quantised weights, and `experts` on them."""

import functools
import pickle
from dataclasses import replace

import pytest
import torch
from oracle import with_gradients
from test_experts import block
from test_quantized_weight import FORMATS, by_formula
from tiny_models import assert_near, counted_calls, relative_error

import treadle
from treadle.bench import formulas

BF16 = torch.bfloat16


def uneven(*shape, device="cpu"):
    """Neighbouring experts, rows and groups then have scales far apart."""
    count, rows, width = shape
    sizes = 2 ** torch.randn(count, 1, 1) * 2 ** torch.randn(rows, 1) * torch.linspace(1, 3, width)
    return ((torch.randn(shape) + 0.3) * sizes / (8 * width**0.5)).to(device)


def in_float64(stack):
    return torch.stack([by_formula(stack[expert]) for expert in range(stack.shape[0])])


def quantized_block(device, tokens, formats, group, dtype, width=288, inner=160):
    """x, weights and ids, and the two stacks."""
    of_tokens = block(device, tokens, count=4, width=width, inner=inner, dtype=dtype)[:3]
    dense = uneven(4, 2 * inner, width, device=device), uneven(4, width, inner, device=device)
    pairs = zip(dense, formats, strict=True)
    return of_tokens, [treadle.quantize(w.to(dtype), format, group=group) for w, format in pairs]


@pytest.mark.parametrize("group", [0, 24, 128])
@pytest.mark.parametrize("format", FORMATS)
def test_a_stack_is_rounded_as_its_matrices_are(device, format, group):
    dense = uneven(3, 200, 136, device=device).mT.contiguous().mT
    stack = treadle.quantize(dense, format, group=group)
    expected = torch.stack([by_formula(treadle.quantize(w, format, group=group)) for w in dense])
    assert (stack.shape, stack.format, stack.device) == (dense.shape, format, dense.device)
    assert stack.has_blocks == (format == "fp8" and group == 128)
    torch.testing.assert_close(stack.dequantize(), expected.float(), rtol=1e-6, atol=0)
    assert stack.dequantize(BF16).dtype == BF16
    assert repr(stack).startswith(f"QuantizedWeight({format}, (3, 200, 136), group={group}")
    copied = pickle.loads(pickle.dumps(stack.to("cpu")))
    assert torch.equal(copied.dequantize(), stack.dequantize().cpu())


@pytest.mark.parametrize("format", FORMATS)
def test_a_stack_is_indexed_as_a_tensor_is(format):
    stack = treadle.quantize(uneven(3, 200, 136), format)
    some, inside_a_block = slice(1, None), slice(100, 190, 2)
    for index in (1, -1, some, slice(0), (2, inside_a_block), (some, inside_a_block)):
        assert torch.equal(stack[index].dequantize(), stack.dequantize()[index])
    for index in (None, True, [0], (0, 1), (0, some, some)):
        with pytest.raises(TypeError, match="the index is"):
            stack[index]
    with pytest.raises(IndexError):
        stack[3]


def assert_as_near_as_pytorch(of_tokens, stacks, biases=(), **options):
    """The result and each gradient, beside PyTorch's on the dequantised weights."""

    def results(function, matrices, dtype):
        def call(x, weights, ids, *biases):
            named = dict(zip(("gate_up_bias", "down_bias"), biases, strict=False))
            return function(x, weights, ids, *matrices, **named, **options)

        x, weights, ids = of_tokens
        weights = weights.double() if dtype == torch.float64 else weights
        inputs = [x.to(dtype), weights, ids, *(bias.to(dtype) for bias in biases)]
        return with_gradients(call, inputs, upstream)

    upstream, exact = torch.randn_like(of_tokens[0]), [*map(in_float64, stacks)]
    dtype = upstream.dtype
    for ours, theirs, expected in zip(
        results(treadle.experts, stacks, dtype),
        results(formulas.experts, [each.to(dtype) for each in exact], dtype),
        results(formulas.experts, exact, torch.float64),
        strict=True,
    ):
        assert ours.dtype == theirs.dtype
        # A routing weight's gradient is a few numbers, so its error varies much.
        bound = max(2 * relative_error(theirs, expected), 4 * torch.finfo(dtype).eps, 1e-5)
        assert relative_error(ours, expected) <= bound


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16], ids=str)
@pytest.mark.parametrize(("tokens", "group"), [(1, 128), (11, 32), (40, 0), (9, 24), (150, 128)])
@pytest.mark.parametrize("format", FORMATS)
def test_results_and_gradients(device, format, tokens, group, dtype):
    assert_as_near_as_pytorch(*quantized_block(device, tokens, [format] * 2, group, dtype))


@pytest.mark.parametrize("tokens", [5, 150])
@pytest.mark.parametrize(
    "options",
    [
        {"interleaved": True, "limit": 0.5, "alpha": 1.702, "up_offset": 1.0},
        {"activation": "gelu_tanh"},
        {"activation": "gelu"},
    ],
)
def test_options_biases_and_two_formats(device, options, tokens):
    of_tokens, stacks = quantized_block(device, tokens, ("fp8", "int4"), 128, torch.float32)
    of_tokens[2][0], of_tokens[2][1, 0] = -1, 4
    biases = [torch.randn(each.shape[:2], device=device) for each in stacks]
    assert_as_near_as_pytorch(of_tokens, stacks, biases, **options)


@pytest.mark.parametrize("tokens", [2, 150])
def test_the_bits_are_the_same_with_gradients_off(device, tokens):
    of_tokens, stacks = quantized_block(device, tokens, ["int4"] * 2, 32, BF16)
    run = functools.partial(treadle.experts, gate_up=stacks[0], down=stacks[1])
    out = torch.empty_like(of_tokens[0])
    assert run(*of_tokens, out=out) is out
    assert torch.equal(out, with_gradients(run, of_tokens, out)[0])


@pytest.mark.parametrize("format", FORMATS)
def test_batch_invariance(device, format):
    of_tokens, stacks = quantized_block(device, 200, [format] * 2, 32, BF16)
    with treadle.policy(batch_invariant=True):
        whole = treadle.experts(*of_tokens, *stacks)
        for rows in (slice(0, 1), slice(5, 14), slice(100, 200)):
            part = treadle.experts(*(each[rows] for each in of_tokens), *stacks)
            assert torch.equal(part, whole[rows])


def test_a_share_of_a_stack_gives_its_terms_alone(device):
    (x, weights, ids), stacks = quantized_block(device, 9, ("int4", "fp8"), 128, torch.float32)
    parts = [
        treadle.experts(x, weights, (ids - first).clamp(-1, 2), *(w[first:][:2] for w in stacks))
        for first in (0, 2)
    ]
    assert_near(sum(parts), treadle.experts(x, weights, ids, *stacks))


def test_autocast_leaves_the_codes_and_scales(device):
    (x, *choices), stacks = quantized_block(device, 9, ("fp8", "int4"), 32, torch.float32)
    with torch.autocast(device, BF16):
        out = treadle.experts(x, *choices, *stacks)
    assert torch.equal(out, treadle.experts(x.to(BF16), *choices, *stacks))


def test_it_compiles_with_its_gradients(device):
    of_tokens, stacks = quantized_block(device, 9, ("fp8", "int4"), 128, torch.float32)

    def run(*inputs):
        return treadle.experts(*inputs, *stacks)

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    with counted_calls() as counts:
        actual = with_gradients(compiled, of_tokens, of_tokens[0])
    assert counts["experts_quantized"] == counts["experts_quantized_backward"] == 1
    assert all(map(torch.equal, actual, with_gradients(run, of_tokens, of_tokens[0])))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 300])
def test_a_graph_follows_new_choices(tokens):
    of_tokens, stacks = quantized_block("cuda", tokens, ["int4"] * 2, 32, BF16)
    treadle.experts(*of_tokens, *stacks)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = treadle.experts(*of_tokens, *stacks)
    of_tokens[2].add_(1).remainder_(4)
    graph.replay()
    assert torch.equal(out, treadle.experts(*of_tokens, *stacks))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda w: w.dequantize(), TypeError, "down is not a QuantizedWeight"),
        (lambda w: replace(w, order=torch.arange(32)), ValueError, "down has an order"),
        (lambda w: w[0], ValueError, "down has"),
        (lambda w: w[1:], ValueError, r"gate_up has shape .*expected \[3, "),
        (lambda w: w[:, 8:], ValueError, "down has shape"),
        (lambda w: replace(w, group=8), ValueError, "down_scale has shape"),
        (lambda w: replace(w, group=-1), ValueError, "down_group is -1"),
        (lambda w: replace(w, scale=w.scale[:1], zero_point=None), ValueError, "down_scale has"),
        (lambda w: replace(w, zero_point=w.zero_point.int()), TypeError, "down_zero_point"),
        (lambda w: replace(w, codes=w.codes.long()), TypeError, "down has"),
    ],
)
def test_a_bad_stack_is_refused(device, change, error, message):
    of_tokens, (gate_up, down) = quantized_block(device, 3, ["int4"] * 2, 16, BF16, 64, 32)
    with pytest.raises(error, match=message):
        treadle.experts(*of_tokens, gate_up, change(down))


def test_what_is_no_stack_or_takes_none():
    with pytest.raises(ValueError, match="or a stack of them"):
        treadle.quantize(torch.ones(2, 2, 8, 8), "int8")
    with pytest.raises(ValueError, match="multiple of 8 columns"):
        treadle.quantize(torch.ones(8, 8, 12), "int4")
    stack, x = treadle.quantize(torch.ones(8, 8, 8), "fp8"), torch.ones(1, 8)
    with pytest.raises(ValueError, match="weight has"):
        treadle.linear(x, stack)
    with pytest.raises(ValueError, match="expected a matrix"):
        treadle.linear_fp8(*treadle.rms_norm_fp8(x, None), stack, out_dtype=BF16)
