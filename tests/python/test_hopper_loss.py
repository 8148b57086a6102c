"""Hopper's loss, which stores exponentials in place of logits, at sizes beyond the self-test's."""

import pytest
import torch
import torch.nn.functional as F
from tiny_models import relative_error, skip_without_hopper

import treadle

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def needs_hopper():
    skip_without_hopper("linear_cross_entropy")


def head(spread=1.0, offset=0.0, rows=2600, width=520, vocabulary=20008):
    """Logits with this deviation and mean. Every other target is its row's largest logit."""
    hidden = torch.randn(rows, width, device="cuda")
    weight = torch.randn(vocabulary, width, device="cuda") * spread * width**-0.5
    hidden[:, 0], weight[:, 0] = 1, offset
    target = torch.randint(vocabulary, (rows,), device="cuda")
    target[::2] = (hidden[::2] @ weight.t()).argmax(1)
    target[3::5], target[1] = -100, vocabulary - 1
    return hidden.to(BF16), weight.to(BF16), target


def results(hidden, weight, target, provider, reduction="mean"):
    """With no provider, those of float64."""
    leaves = [(each if provider else each.double()).detach() for each in (hidden, weight)]
    hidden, weight = (each.requires_grad_() for each in leaves)
    if provider:
        options = {"reduction": reduction, "provider": provider}
        loss = treadle.linear_cross_entropy(hidden, weight, target, **options)
    else:
        loss = F.cross_entropy(hidden @ weight.t(), target, reduction=reduction)
    upstream = torch.linspace(-3, 5, loss.numel(), device="cuda").view(loss.shape)
    return loss.detach(), *torch.autograd.grad(loss, leaves, upstream.to(loss.dtype))


# From a spread of 8, some tiles lie too far above their target's logit.
@pytest.mark.parametrize(
    ("spread", "offset"), [(0.02, 0), (1, 0), (3, -120), (3, 120), (8, 0), (40, 0), (1e4, 0)]
)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_it_is_about_as_exact_as_stored_logits(spread, offset, reduction):
    inputs = head(spread, offset)
    ours, stored, exact = (results(*inputs, each, reduction) for each in ("hopper", "native", None))
    torch.testing.assert_close(ours[0], stored[0], rtol=1e-5, atol=1e-5)
    for got, theirs, wanted in zip(ours[1:], stored[1:], exact[1:], strict=True):
        assert relative_error(got, wanted) <= 1.5 * relative_error(theirs, wanted)
    assert all(map(torch.equal, results(*inputs, "hopper", reduction), ours))


def test_it_is_the_default_for_a_large_head_and_gradients_change_no_bit_of_the_loss():
    inputs = head(rows=8192, width=1024, vocabulary=50304)
    assert treadle.explain(treadle.linear_cross_entropy, *inputs).provider == "hopper"
    assert torch.equal(treadle.linear_cross_entropy(*inputs), results(*inputs, "hopper")[0])


def test_a_loss_without_gradients_takes_no_memory_for_logits():
    hidden, weight, target = head()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    treadle.linear_cross_entropy(hidden, weight, target, provider="hopper")
    # A chunk has half of the logits, each of two bytes.
    assert torch.cuda.max_memory_allocated() - before < len(hidden) * len(weight) / 4


def test_an_ignored_row_may_hold_nan():
    hidden, weight, target = head()
    expected = results(hidden, weight, target, "hopper")
    hidden[3], hidden[8, 5] = torch.nan, torch.inf
    assert all(map(torch.equal, results(hidden, weight, target, "hopper"), expected))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_loss_scaler_sees_what_is_not_finite(value):
    hidden, weight, target = head()
    hidden[4, 7] = value
    losses, grad_hidden, grad_weight = results(hidden, weight, target, "hopper", "none")
    assert losses.isnan().nonzero().tolist() == [[4]]
    assert grad_hidden.isnan().any(1).nonzero().tolist() == [[4]] and grad_weight.isnan().any()
