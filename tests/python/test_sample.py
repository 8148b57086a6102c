"""`sample`: its distribution, its random numbers, and inputs on which others went wrong."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import treadle
from treadle.bench.formulas import sampled_probabilities


def draws(row, count, seed=7, **options):
    offsets = torch.arange(count, device=row.device)
    return treadle.sample(row.expand(count, -1), torch.full_like(offsets, seed), offsets, **options)


def as_transformers(logits, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0):
    scores = logits[None].double()
    for warper in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or len(logits)),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    return scores[0].softmax(-1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5, "top_k": 30},
        {"top_p": 0.3},
        {"temperature": 2.0, "min_p": 0.3},
        {"top_k": 100, "top_p": 0.8, "min_p": 0.1},
    ],
    ids=str,
)
def test_the_distribution_is_that_of_transformers(device, options):
    logits, count = 1.5 * torch.randn(600), 40000
    expected = count * as_transformers(logits, **options)
    torch.testing.assert_close(count * sampled_probabilities(logits, **options), expected)
    seen = draws(logits.to(device), count, **options).cpu().bincount(minlength=len(logits))
    is_kept = expected > 0
    assert not seen[~is_kept].any()
    # Pearson's statistic, within five of its standard deviations.
    freedom, statistic = is_kept.sum() - 1, ((seen - expected) ** 2 / expected)[is_kept].sum()
    assert statistic < freedom + 5 * (2 * freedom).sqrt()


@given(
    st.lists(st.sampled_from([-torch.inf, -3.0, -0.0, 0.0, 0.5, 2.0, 1e30]), max_size=300),
    st.sampled_from([1e-38, 0.3, 1.0, 1e38]),
    st.integers(1, 310),
    st.sampled_from([0.0, 0.31, 1.0]),
    st.sampled_from([0.0, 0.29, 1.0]),
)
def test_only_what_the_filters_keep_is_drawn(device, values, temperature, top_k, top_p, min_p):
    logits = torch.tensor([*values, -1.0], device=device)
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    wider = {**options, "top_p": top_p + 1e-5, "min_p": min_p * (1 - 1e-5)}
    assert (sampled_probabilities(logits, **wider)[draws(logits, 50, **options)] > 0).all()


def test_the_random_numbers_are_philox_s(device):
    """Its published first word for a key and a counter of zeros is 0x6627e8d5."""
    assert draws(torch.zeros(2**16, device=device), 1, seed=0).item() == 0x6627


def test_a_draw_depends_only_on_its_own_row(device):
    logits = torch.randn(9, 20000).to(device, torch.bfloat16)
    seeds, offsets = torch.randint(-(2**63), 2**63 - 1, (2, 9), device=device)
    options = {
        "temperature": torch.linspace(0, 2, 9, device=device),
        "top_k": torch.tensor([0, 1, 40, 0, 2000, 0, 2**30, 0, 7], device=device),
        "top_p": torch.linspace(1, 0.5, 9, device=device),
        "min_p": torch.linspace(0.1, 0, 9, device=device),
    }
    together = treadle.sample(logits, seeds, offsets, **options)
    for row, expected in enumerate(together):
        own = {name: each[row].item() for name, each in options.items()}
        assert treadle.sample(logits[row].float(), seeds[row], offsets[row], **own) == expected
    strided = logits.t().contiguous().t()
    assert torch.equal(treadle.sample(strided, seeds, offsets, **options), together)


def test_equal_logits_pass_together(device):
    logits = torch.tensor([0.0, -0.0, -1, 0, -2], device=device)
    for options in ({"top_k": 1}, {"top_p": 0}, {"min_p": 1}):
        assert set(draws(logits, 200, **options).tolist()) == {0, 1, 3}
    assert set(draws(-logits.abs(), 200, top_k=4).tolist()) == {0, 1, 2, 3}


def test_no_id_lies_outside_the_vocabulary(device):
    logits = torch.full((50257,), -torch.inf, device=device)
    logits[7] = 0
    assert draws(logits, 300, top_k=2**30, top_p=1.0).unique().tolist() == [7]


def test_a_row_that_is_no_distribution_gives_its_argmax(device):
    nan, inf = torch.nan, torch.inf
    logits = torch.tensor(
        [[nan] * 4, [-inf, -inf, 0, -inf], [9, inf, 0, nan], [0, inf, inf, 1], [-inf] * 4],
        device=device,
    )
    zeros = torch.zeros(5, dtype=torch.int64, device=device)
    assert treadle.sample(logits, zeros, zeros, top_k=3, top_p=0.9).tolist() == [0, 2, 3, 1, 0]


def test_a_logit_of_zero_where_subnormals_are_flushed():
    torch.set_flush_denormal(True)
    try:
        assert draws(torch.tensor([0.5, 0, -1]), 100, top_p=0.7).unique().tolist() == [0, 1]
    finally:
        torch.set_flush_denormal(False)


def test_min_p_tells_neighbouring_floats_apart(device):
    logits = torch.tensor([100, 100 - 2**-17], device=device)
    assert draws(logits, 200, temperature=4e-6, min_p=0.3).unique().tolist() == [0]
    assert draws(logits, 200, temperature=4e-6, min_p=0.1).unique().tolist() == [0, 1]


def test_the_temperature_comes_before_min_p(device):
    logits = torch.tensor([-1.0, -2, -5], device=device)
    assert draws(logits, 500, temperature=0.5, min_p=0.2).unique().tolist() == [0]


@pytest.mark.gpu
def test_a_graph_draws_anew_at_each_replay():
    logits = torch.zeros(1, 1000, device="cuda")
    seed, offset = torch.tensor([7], device="cuda"), torch.tensor([0], device="cuda")
    expected, graph, seen = draws(logits[0], 20).tolist(), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        ids = treadle.sample(logits, seed, offset)
        offset += 1
    for _ in expected:
        graph.replay()
        seen.append(ids.item())
    assert seen == expected and len(set(seen)) > 15


@pytest.mark.gpu
def test_a_device_s_bad_options_count_as_the_nearest_good_ones():
    logits = torch.randn(300, device="cuda")
    for name, bad, good in (
        ("temperature", -1.0, 0),
        ("temperature", torch.nan, 0),
        ("top_k", -1, 0),
        ("top_p", -1.0, 0),
        ("top_p", torch.nan, 1),
        ("min_p", 2.0, 1),
        ("min_p", torch.nan, 0),
    ):
        of_rows = torch.full((50,), bad, device="cuda")
        assert torch.equal(draws(logits, 50, **{name: of_rows}), draws(logits, 50, **{name: good}))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"temperature": -1},
            ValueError,
            "temperature is -1, expected a finite value of at least 0",
        ),
        ({"temperature": torch.nan}, ValueError, "temperature is nan"),
        ({"top_k": -1}, ValueError, "top_k is -1"),
        ({"top_k": 1.5}, TypeError, "top_k is of type float"),
        ({"top_p": 1.1}, ValueError, "top_p is 1.1, expected a value from 0 to 1"),
        ({"min_p": torch.tensor([0.0, 2])}, ValueError, "min_ps holds 2 at index 1"),
        ({"top_k": torch.tensor([3, -1])}, ValueError, "top_ks holds -1 at index 1"),
        ({"top_p": torch.ones(3)}, ValueError, "top_ps has shape"),
        ({"top_k": torch.ones(2)}, TypeError, "top_ks has dtype"),
        ({"seeds": torch.zeros(1, dtype=torch.int64)}, ValueError, "seeds has shape"),
        ({"offsets": torch.zeros(2)}, TypeError, "offsets has dtype"),
        ({"logits": torch.zeros(2, 1, 9)}, ValueError, "logits has"),
        ({"logits": torch.zeros(2, 0)}, ValueError, "expected a last extent from 1"),
    ],
)
def test_a_bad_call_is_refused_and_nothing_is_written(options, error, message):
    zeros, out = torch.zeros(2, dtype=torch.int64), torch.full((2,), -5)
    with pytest.raises(error, match=message):
        treadle.sample(
            **{"logits": torch.zeros(2, 9), "seeds": zeros, "offsets": zeros, **options}, out=out
        )
    assert out.tolist() == [-5, -5]


def test_numpy_and_torch_compile_give_the_same_draws():
    logits, seeds = torch.randn(6, 400, requires_grad=True), torch.arange(6)

    def draw(logits, seeds, top_p):
        return treadle.sample(logits, seeds, seeds + 1, top_k=90, top_p=top_p)

    inputs = logits, seeds, torch.rand(6)
    expected = draw(*inputs)
    assert np.array_equal(draw(*(each.detach().numpy() for each in inputs)), expected)
    assert torch.equal(torch.compile(draw, backend="aot_eager", fullgraph=True)(*inputs), expected)
