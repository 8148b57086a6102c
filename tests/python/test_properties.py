"""Every operator equals its float64 formula, whatever the shapes, layouts, dtypes and values."""

import math
import random

import oracle
import pytest
import torch
from attention_checks import assert_follows_formula, int32, random_heads
from every_operator import EVERY_CASE, OTHER_CASES, int8_weight, paged_formula
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import CASES, FLOATS, as_tuple, assert_rounds_to, gradients, in_float64

import treadle
from treadle import _native
from treadle.bench import formulas

extents = st.integers(0, 3)
widths = st.integers(1, 70)
dtypes = st.sampled_from(FLOATS)


def laid_out(draw, tensor, may_broadcast=True):
    """The tensor with its axes in any order in memory, with gaps, an offset and a zero stride."""
    shape, axes = tensor.shape, range(tensor.dim())
    order = draw(st.permutations(axes))
    if may_broadcast and tensor.numel() and axes and draw(st.integers(0, 3)) == 3:
        tensor = tensor.narrow(draw(st.sampled_from(axes)), 0, 1)
    step, offset = draw(st.integers(1, 2)), draw(st.integers(0, 3))
    storage = tensor.new_zeros(tensor.numel() * step + offset)
    view = storage[offset::step].view([tensor.shape[axis] for axis in order])
    return view.permute([order.index(axis) for axis in axes]).copy_(tensor).expand(shape)


def assert_follows(function, formula, inputs, roundings=1):
    wide = in_float64(inputs)
    results, expected = as_tuple(function(*inputs)), as_tuple(formula(*wide))
    results, expected = results + gradients(results, inputs), expected + gradients(expected, wide)
    for result, wanted in zip(results, expected, strict=True):
        assert_rounds_to(result, wanted, roundings)


def variables(data, device, shapes, dtype=None):
    torch.manual_seed(0)
    tensors = [torch.randn(shape).to(device, dtype or data.draw(dtypes)) for shape in shapes]
    return [laid_out(data.draw, tensor).requires_grad_() for tensor in tensors]


def test_the_cases_call_every_operator():
    treadle.reset_call_counts()
    for name, case in EVERY_CASE.items():
        # The long runs leave out the variants.
        if "-" not in name:
            case.results_and_gradients(case.inputs("cpu", requires_grad=True))
    called = {op for op, _, _ in treadle.call_counts()}
    # It computes nothing, and only the benchmark calls it.
    assert set(_native.operator_names()) - called == {"stream_probe"}


@pytest.mark.parametrize("name", [name for name in EVERY_CASE if "projection" not in name])
@settings(max_examples=8)
@given(st.data())
def test_any_layout_of_each_input(name, device, data):
    case = EVERY_CASE[name]
    torch.manual_seed(0)
    # Equal rows in a head's weight, or equal keys, would make a gradient of only rounding errors.
    # Among equal logits, the formula of route takes any. Equal offsets leave no tokens.
    # Among the other cases some write their inputs, and some scale such errors up to FP8's range.
    may_broadcast = name not in OTHER_CASES and not name.startswith(
        (*oracle.OVER_LOGITS, "attention", "route", "gated_delta_rule-packed")
    )
    inputs = [laid_out(data.draw, tensor, may_broadcast) for tensor in case.inputs(device)]
    for tensor in inputs[: len(case.shapes)]:
        tensor.requires_grad_(case.has_gradient)
    if name == "rotary_embedding":  # Its outputs copy the inputs' layout, so need dense ones.
        inputs[:2] = [tensor.detach().contiguous().requires_grad_() for tensor in inputs[:2]]
    assert_follows(case.function, case.formula, inputs, case.roundings)


@given(st.data(), st.lists(extents, max_size=7), widths)
def test_rows_of_any_rank_and_mix_of_dtypes(device, data, rows, width):
    shape = [*rows, width]
    x, gate, weight = variables(data, device, [shape, shape, [width]])
    norm = CASES["rms_norm-options"]
    assert_follows(norm.function, norm.formula, [x, weight])
    assert_follows(treadle.swiglu, formulas.swiglu, [x, gate])
    assert treadle.swiglu(x, gate).dtype == treadle.rms_norm(x, weight).dtype == x.dtype


@settings(max_examples=150)
@given(
    st.data(), st.lists(st.integers(1, 3), min_size=1, max_size=5), st.sampled_from([None, *FLOATS])
)
def test_results_are_laid_out_as_torchs_are(device, data, shape, dtype):
    x, weight = laid_out(data.draw, torch.ones(shape, device=device)), torch.ones(5, shape[-1])
    for result, expected in (
        (treadle.rms_norm(x, None, out_dtype=dtype), torch.empty_like(x, dtype=dtype)),
        (treadle.linear(x, weight.to(device)), x.new_empty(*shape[:-1], 5)),
    ):
        torch.testing.assert_close(result, expected.copy_(result), check_stride=True)
        assert result.shape == expected.shape
        assert result.untyped_storage().nbytes() == result.nbytes


@given(st.data(), st.lists(extents, max_size=2), extents, st.integers(0, 70))
def test_softmax_of_any_shape(device, data, batch, rows, more):
    inputs = variables(data, device, [[*batch, rows, rows + more]], torch.float32)
    assert_follows(treadle.causal_softmax, formulas.causal_softmax, inputs)


@given(st.data(), st.tuples(*[extents] * 4), st.integers(1, 20), st.integers(0, 5))
def test_rotations_of_any_shape(device, data, sizes, pairs, passed):
    batch, tokens, *heads = sizes
    size = 2 * pairs + passed
    inputs = variables(data, device, [(batch, count, tokens, size) for count in heads])
    tables = [table.to(device) for table in oracle.cos_and_sin(batch, tokens, 2 * pairs)]
    assert_follows(treadle.apply_rotary, formulas.apply_rotary, inputs + tables)
    normed = CASES["qk_norm_rotary"]
    inputs = variables(data, device, [t.shape for t in inputs] + [[size]] * 2, torch.float32)
    assert_follows(normed.function, normed.formula, inputs + tables)


@given(
    st.data(),
    st.lists(st.tuples(extents, st.booleans(), st.booleans()), max_size=3),
    st.tuples(*[st.integers(0, 9)] * 3),
    st.tuples(st.booleans(), st.booleans()),
)
def test_products_broadcast_as_matmul_does(device, data, batch, sizes, transposes):
    m, n, k = sizes
    of_a = [size if own else 1 for size, own, _ in batch]
    of_b = [size if own else 1 for size, _, own in batch[1:]]

    def gemm(*factors):
        a, b = (t.mT if flag else t for t, flag in zip(factors, transposes, strict=True))
        return treadle.gemm(a, b, trans_a=transposes[0], trans_b=transposes[1])

    assert_follows(gemm, formulas.gemm, variables(data, device, [[*of_a, m, k], [*of_b, k, n]]))
    inputs = variables(data, device, [[*of_a, k], [n, k], [n]])
    assert_follows(treadle.linear, formulas.linear, inputs)


@given(st.data(), st.lists(extents, min_size=1, max_size=3), extents, widths)
def test_the_loss_of_any_shape(device, data, rows, width, vocabulary):
    inputs = variables(data, device, [[*rows, width], [vocabulary, width]], torch.float32)
    inputs.append(torch.randint(-1, vocabulary, rows).to(device))
    options = {"ignore_index": -1, "reduction": data.draw(st.sampled_from(["sum", "none"]))}
    assert_follows(
        lambda *tensors: treadle.linear_cross_entropy(*tensors, **options),
        lambda *tensors: formulas.linear_cross_entropy(*tensors, **options),
        inputs,
    )


@settings(max_examples=15)
@given(st.lists(extents, min_size=1, max_size=3), st.integers(4, 20), st.integers(8, 300))
def test_log_probabilities_of_any_shape(device, rows, width, vocabulary):
    torch.manual_seed(0)
    shapes = [*rows, width], [vocabulary, width]
    inputs = [(torch.randn(shape) / 2).to(device).requires_grad_() for shape in shapes]
    inputs.append(torch.randint(vocabulary, rows).to(device))
    case = CASES["linear_log_probs"]
    assert_follows(case.function, case.formula, inputs, case.roundings)


@settings(max_examples=20)
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 140), st.integers(1, 140)),
    st.sampled_from([(1, 1), (4, 2), (3, 1)]),
    st.sampled_from([(8, 5), (40, 40), (64, 64), (128, 128)]),
    dtypes,
    st.booleans(),
)
def test_attention_of_any_shape(device, sizes, heads, head_sizes, dtype, causal):
    torch.manual_seed(0)
    batch, queries, keys = sizes
    tensors = random_heads(device, dtype, (batch, queries), (batch, keys), heads, head_sizes)
    leaves = [each.clone().requires_grad_() for each in tensors[:3]]
    out = treadle.attention(*leaves, causal=causal)
    actual = [out.detach(), *torch.autograd.grad(out, leaves, tensors[3])]
    assert_follows_formula(actual, *tensors, causal=causal)


@settings(max_examples=20)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(1, 17), widths)
def test_a_paged_cache_of_any_shape(device, lengths, page_size, width):
    torch.manual_seed(0)
    batch, pages = len(lengths), math.ceil(max(lengths) / page_size)
    table = torch.randperm(batch * pages, dtype=torch.int32).view(batch, pages).to(device)
    slots = (table[..., None] * page_size + torch.arange(page_size, device=device)).flatten()
    new = torch.randn(2, len(slots), 2, width).to(device)
    caches = new.new_zeros(2, batch * pages, page_size, 2, width)
    treadle.write_cache(*new, *caches, slots)
    assert torch.equal(caches.flatten(1, 2)[:, slots], new)
    inputs = [torch.randn(batch, 6, width).to(device), *caches, table, int32(lengths, device)]
    assert_follows(treadle.paged_attention, paged_formula, inputs)


@settings(max_examples=20)
@given(
    st.integers(1, 20), st.integers(1, 5), st.integers(1, 3), st.tuples(*[st.integers(8, 70)] * 2)
)
def test_experts_of_any_shape(device, tokens, count, choices, sizes):
    torch.manual_seed(0)
    width, inner = sizes
    shapes = (tokens, width), (tokens, choices), (count, 2 * inner, width), (count, width, inner)
    inputs = [(torch.randn(shape) / 4).to(device).requires_grad_() for shape in shapes]
    inputs.insert(2, torch.randint(count, (tokens, choices)).to(device))
    assert_follows(treadle.experts, formulas.experts, inputs, CASES["experts"].roundings)


@settings(max_examples=20)
@given(st.lists(extents, max_size=3), *[st.integers(8, 70)] * 2)
def test_quantised_products_of_any_shape(device, rows, width, outputs):
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(device).requires_grad_() for shape in ([*rows, width], outputs)]
    inputs += [each.to(device) for each in int8_weight(outputs, width)]
    case = OTHER_CASES["linear_quantized"]
    assert_follows(case.function, case.formula, inputs)


@given(st.data(), st.lists(st.integers(1, 3), max_size=3), widths, dtypes)
def test_in_place_gives_the_values_of_a_new_output(device, data, rows, width, dtype):
    torch.manual_seed(0)
    x, other = (
        laid_out(data.draw, t, False) for t in torch.randn(2, *rows, 1, width).to(device, dtype)
    )
    for call in (
        lambda **out: treadle.rms_norm(x, None, **out),
        lambda **out: treadle.geglu(other, x, **out),
        lambda **out: treadle.causal_softmax(x, **out),
        lambda **out: treadle.gemm(other[..., :1], other, c=x, beta=0.5, **out),
    ):
        twin = torch.empty_strided(x.shape, x.stride(), dtype=dtype, device=device)
        # Alignment may change the order of a sum.
        torch.testing.assert_close(call(out=twin), call(out=x))


SPECIAL = [math.nan, math.inf, -math.inf, -0.0, 6e-8, 1e-40, -3e4, 90.0]


@given(st.lists(st.tuples(st.integers(0, 119), st.sampled_from(SPECIAL)), max_size=4), dtypes)
def test_special_values_reach_what_the_formula_says_and_no_more(device, planted, dtype):
    torch.manual_seed(0)
    x, other = torch.randn(2, 3, 40).to(device, dtype)
    for index, value in planted:
        x.view(-1)[index] = value
    for function, formula, inputs in (
        (treadle.rms_norm, formulas.rms_norm, (x, other[0])),
        (treadle.swiglu, formulas.swiglu, (other, x)),
        (treadle.linear, formulas.linear, (x, other)),
    ):
        expected = formula(*in_float64(inputs))
        largest = expected.nan_to_num(0, 0, 0).abs().amax().item()
        tolerance = {"rtol": torch.finfo(dtype).eps, "atol": 4e-6 * largest + 1e-7}
        actual = function(*inputs).cpu()
        torch.testing.assert_close(actual, expected.to(dtype), equal_nan=True, **tolerance)
    assert torch.equal(treadle.argmax(x), x.argmax(-1))


@pytest.mark.gpu
@pytest.mark.parametrize("multiple", [1, 2, 8])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_cublas_rounds_once_whichever_kernel_adds_the_bias(dtype, multiple):
    """Sums of small integers are exact in float32, so there is one right answer."""
    draw = random.Random(0)
    for _ in range(60):
        rows = int(2 ** draw.uniform(0, 9))
        outputs, inputs = (multiple * int(2 ** draw.uniform(2, top)) for top in (8, 10))
        inputs *= draw.choice([1, 8]) if multiple < 8 else 1
        x, weight, bias = (
            torch.randint(-8, 9, shape, device="cuda").to(dtype)
            for shape in ((rows, inputs), (outputs, inputs), (outputs,))
        )
        expected = formulas.linear(x.double(), weight.double(), bias.double()).to(dtype)
        actual = treadle.linear(x, weight, bias, provider="cublas")
        assert torch.equal(actual, expected), (rows, outputs, inputs)
