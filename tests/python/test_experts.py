"""`route` and `experts`: inputs on which others went wrong, real sizes, and bad calls."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import on_threads, with_gradients
from tiny_models import relative_error, skip_without_hopper

import treadle
from treadle.bench import formulas

BF16 = torch.bfloat16


def block(device, tokens, count=8, top_k=2, width=64, inner=32, dtype=BF16):
    """x, weights, ids, gate_up and down."""
    with torch.device(device):
        weights, ids = treadle.route(torch.randn(tokens, count), top_k)
        gate_up = torch.randn(count, 2 * inner, width) / math.sqrt(width)
        down = torch.randn(count, width, inner) / math.sqrt(inner)
        return [
            torch.randn(tokens, width).to(dtype),
            weights,
            ids,
            gate_up.to(dtype),
            down.to(dtype),
        ]


def assert_as_near_as_pytorch(inputs):
    upstream = torch.randn_like(inputs[0])
    wide = [each.double() if each.is_floating_point() else each for each in inputs]
    results = (
        with_gradients(treadle.experts, inputs, upstream),
        with_gradients(formulas.experts, inputs, upstream),
        with_gradients(formulas.experts, wide, upstream),
    )
    for ours, theirs, expected in zip(*results, strict=True):
        assert relative_error(ours, expected) <= 2 * relative_error(theirs, expected)


@pytest.mark.parametrize("options", [{}, {"score": "sigmoid"}, {"groups": 2, "top_groups": 1}])
@pytest.mark.parametrize("has_bias", [False, True])
def test_nan_and_minus_infinity_repeat_no_expert(device, has_bias, options):
    logits = torch.randn(4, 8, device=device)
    options = {**options, "bias": torch.zeros(8, device=device) if has_bias else None}
    expected = treadle.route(logits, 3, **options)
    logits[1], logits[2] = torch.nan, -torch.inf
    logits[2, 5] = 0
    weights, ids = treadle.route(logits, 3, **options)
    assert all(len(set(row)) == 3 and set(row) <= set(range(8)) for row in ids.tolist())
    assert weights[1].isnan().all() and ids[2, 0] == 5 and weights[2].tolist() == [1, 0, 0]
    assert torch.equal(weights[::3], expected[0][::3]) and torch.equal(ids[::3], expected[1][::3])


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
def test_extreme_logits_have_the_gradients_of_the_reference(score, renormalize):
    """Every fourth token has one, and its neighbours in a pack stay finite."""
    logits, upstream = torch.randn(70, 37), torch.randn(70, 3)
    logits[::4, 5] = torch.tensor([math.nan, math.inf, -math.inf, 200, -200, 30]).repeat(3)
    logits.requires_grad_()

    def gradient(provider):
        options = {"score": score, "renormalize": renormalize, "provider": provider}
        return torch.autograd.grad(treadle.route(logits, 3, **options)[0], logits, upstream)[0]

    result = gradient("native")
    torch.testing.assert_close(result, gradient("reference"), equal_nan=True)
    assert result[0].isnan().any() and result[1::4].isfinite().all()


def test_the_bias_keeps_its_precision(device):
    logits, bias = torch.zeros(1, 2, dtype=BF16), torch.tensor([8, 8.01])
    weights, ids = treadle.route(logits.to(device), 1, score="sigmoid", bias=bias.to(device))
    assert (weights.dtype, ids.dtype, ids.item()) == (torch.float32, torch.int32, 1)


@given(st.lists(st.sampled_from([-1.0, -0.0, 0.0, 2.0]), min_size=1, max_size=70), st.data())
def test_the_lower_id_wins_among_equals(device, values, data):
    top_k = data.draw(st.integers(1, len(values)))
    ids = treadle.route(torch.tensor([values], device=device), top_k)[1]
    assert ids[0].tolist() == sorted(range(len(values)), key=lambda e: -values[e])[:top_k]


@pytest.mark.parametrize(("chosen", "sizes"), [([0, 2, 0], [2, 0, 1]), ([-1, 3, 3], [0, 0, 0])])
def test_an_expert_with_no_token_gets_zeros(device, chosen, sizes):
    """Gate and up are 32, where SiLU is the identity."""
    x, weights = torch.ones(3, 8, dtype=BF16, device=device), torch.ones(3, 1, device=device)
    gate_up, down = x.new_full((3, 16, 8), 4), x.new_ones(3, 8, 8)
    inputs = [x, weights, torch.tensor(chosen, device=device)[:, None], gate_up, down]
    *_, grad_gate_up, grad_down = with_gradients(treadle.experts, inputs, x)
    counts = x.new_tensor(sizes)[:, None, None]
    assert torch.equal(grad_down, (32 * 32 * counts).expand_as(down))
    assert torch.equal(grad_gate_up, (8 * 32 * counts).expand_as(gate_up))


def test_a_share_of_the_experts_gives_its_terms_alone(device):
    """As under expert parallelism, where the other weights may be anything."""
    x, weights, ids, gate_up, down = block(device, 50, dtype=torch.float32)
    total = 0
    for first in (0, 4):
        is_own = (ids >= first) & (ids < first + 4)
        own = weights.where(is_own, torch.nan), (ids - first).where(is_own, 4)
        total += treadle.experts(x, *own, gate_up[first : first + 4], down[first : first + 4])
    assert relative_error(total, treadle.experts(x, weights, ids, gate_up, down)) < 1e-6


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("tokens", [1, 12, 700])
def test_16_bits_are_as_near_as_pytorch(device, tokens, dtype):
    assert_as_near_as_pytorch(block(device, tokens, width=264, inner=136, dtype=dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("tokens", "is_crowded"), [(8, False), (3000, False), (3000, True)])
def test_a_real_block(tokens, is_crowded, is_transposed):
    inputs = block("cuda", tokens, count=32, top_k=4, width=2048, inner=768)
    if is_crowded:
        inputs[2][:, :3] = torch.tensor([31, 5, 6])
    if is_transposed:
        inputs[3:] = [each.mT.contiguous().mT for each in inputs[3:]]
    assert_as_near_as_pytorch(inputs)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [1056, 1070])
def test_the_cpu_writes_large_gradients_with_the_same_bits_on_any_threads(width, dtype):
    """From 16 MiB they go past the cache, if their rows are aligned. Most experts are idle."""
    inputs = block("cpu", 300, count=20, width=width, inner=200, dtype=dtype)
    inputs[2][:] = torch.tensor([3, 19])
    inputs[2][:5, 1] = 7
    with treadle.policy(per_op="experts=native"):
        assert_as_near_as_pytorch(inputs)
        results = [
            on_threads(n, with_gradients, treadle.experts, inputs, inputs[0]) for n in (1, 2)
        ]
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("tokens", [3, 400])
def test_the_bits_repeat_with_gradients_on_or_off(device, tokens):
    inputs = block(device, tokens)
    first, second = (with_gradients(treadle.experts, inputs, inputs[0]) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert torch.equal(first[0], treadle.experts(*inputs))


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_batch_invariance(device, dtype):
    *of_tokens, gate_up, down = block(device, 700, width=328, inner=136, dtype=dtype)
    with treadle.policy(batch_invariant=True):
        whole = treadle.experts(*of_tokens, gate_up, down)
        for rows in (slice(0, 1), slice(699, 700), slice(5, 14), slice(100, 231)):
            part = treadle.experts(*(each[rows] for each in of_tokens), gate_up, down)
            assert torch.equal(part, whole[rows])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 300])
def test_a_graph_follows_new_choices(tokens):
    inputs, other = block("cuda", tokens), block("cuda", tokens)
    treadle.experts(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = treadle.experts(*inputs)
    torch._foreach_copy_(inputs[1:3], other[1:3])
    graph.replay()
    assert torch.equal(out, treadle.experts(*inputs))


@pytest.mark.gpu
def test_few_tokens_are_streamed_and_many_go_to_hopper():
    skip_without_hopper("experts")
    chosen = [treadle.explain(treadle.experts, *block("cuda", n)).provider for n in (16, 17)]
    assert chosen == ["native", "hopper"]


def test_numpy_arrays():
    logits, inputs = torch.randn(5, 8), block("cpu", 5, dtype=torch.float32)
    inputs[1:3] = treadle.route(logits, 2)
    arrays = [each.numpy() for each in inputs]
    arrays[1:3] = treadle.route(logits.numpy(), 2)
    assert np.array_equal(treadle.experts(*arrays), treadle.experts(*inputs).numpy())


@pytest.mark.parametrize(
    ("top_k", "options", "error", "message"),
    [
        (0, {}, ValueError, "top_k is 0, expected 1 to 8"),
        (9, {}, ValueError, "top_k is 9, expected 1 to 8"),
        (2.0, {}, TypeError, "top_k"),
        (3, {"groups": 4}, ValueError, "top_k is 3, expected 1 to 2"),
        (2, {"groups": 3}, ValueError, "expected a divisor of the 8 experts"),
        (2, {"groups": 2, "top_groups": 3}, ValueError, "top_groups is 3"),
        (2, {"score": "tanh"}, ValueError, "score is 'tanh'"),
        (2, {"scale": math.inf}, ValueError, "scale is inf"),
        (2, {"bias": torch.zeros(7)}, ValueError, r"bias has shape \[7\]"),
    ],
)
@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_bad_route(top_k, options, error, message, needs_grad):
    with pytest.raises(error, match=message):
        treadle.route(torch.zeros(3, 8, requires_grad=needs_grad), top_k, **options)


@pytest.mark.parametrize(
    ("index", "change", "options", "error", "message"),
    [
        (0, lambda x: x[None], {}, ValueError, "x"),
        (1, lambda weights: weights[:, :1], {}, ValueError, "weights has shape"),
        (2, lambda ids: ids + 9, {}, ValueError, "mean none, holds"),
        (2, lambda ids: ids - 9, {}, ValueError, "mean none, holds"),
        (2, torch.Tensor.float, {}, TypeError, "ids"),
        (3, lambda gate_up: gate_up[:, :-1], {}, ValueError, "gate_up has shape"),
        (4, torch.Tensor.float, {}, TypeError, "down has dtype float32"),
        (4, lambda down: down[:0], {}, ValueError, "expected from 1 to 4096 experts"),
        (0, torch.clone, {"activation": "relu"}, ValueError, "activation is 'relu'"),
        (0, torch.clone, {"activation": "gelu", "limit": 7.0}, ValueError, "only with SiLU"),
        (0, torch.clone, {"limit": 0}, ValueError, "limit is 0"),
    ],
)
def test_a_bad_block_writes_nothing(index, change, options, error, message):
    inputs = block("cpu", 5)
    out = torch.ones_like(inputs[0])
    inputs[index] = change(inputs[index])
    with pytest.raises(error, match=message):
        treadle.experts(*inputs, **options, out=out)
    assert (out == 1).all()
