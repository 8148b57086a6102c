"""One linear layer in FP8: its three products, and inputs on which other libraries went wrong."""

import pytest
import torch
from fp8_checks import allow_fp8, emulated_linear
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import assert_near

import treadle
from treadle._torch import fp8
from treadle._torch.fp8_projection import fp8_projection

BF16, F32 = torch.bfloat16, torch.float32


@pytest.fixture
def place(device):
    with allow_fp8(device):
        yield device


def ours(x, weight, bias=None):
    return fp8_projection(x, weight, bias, x.dtype, None)


def with_gradients(function, upstream, *tensors):
    leaves = [each.clone().requires_grad_() for each in tensors]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, upstream)


def uneven(*shape):
    """Each row and each column has another size, so that a wrong scale shows."""
    return torch.randn(shape) * torch.randn(*shape[:-1], 1).exp() * torch.randn(shape[-1]).exp()


def check_products(device, leading, inner, outputs, dtype):
    upstream, *tensors = (
        each.to(device, dtype)
        for each in (
            uneven(*leading, outputs),
            uneven(*leading, inner),
            uneven(outputs, inner),
            torch.randn(outputs),
        )
    )
    actual, expected = (with_gradients(f, upstream, *tensors) for f in (ours, emulated_linear))
    # FP8 itself errs by 0.03. Tensor cores keep 14 bits, and results are rounded.
    tolerance = 1e-6 if (device, dtype) == ("cpu", F32) else 6e-3
    for got, wanted in zip(actual, expected, strict=True):
        assert_near(got, wanted, tolerance)


@pytest.mark.parametrize("dtype", [F32, BF16, torch.float16])
@pytest.mark.parametrize(
    "shape", [((2, 128), 256, 128), ((3, 47), 144, 272), ((), 656, 48)], ids=str
)
def test_the_three_products_are_those_of_the_rounded_factors(place, shape, dtype):
    check_products(place, *shape, dtype)


@given(st.integers(1, 270), st.integers(1, 270), st.integers(1, 270))
def test_any_shape(rows, inner, outputs):
    torch.manual_seed(rows)
    with allow_fp8("cpu"):
        check_products("cpu", (rows,), inner, outputs, F32)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F32, BF16, torch.float16])
def test_cublas_takes_every_product(dtype):
    treadle.reset_call_counts()
    with allow_fp8("cuda"):
        for shape in (((2, 128), 256, 128), ((3, 47), 656, 272)):
            check_products("cuda", *shape, dtype)
    providers = {key[2] for key in treadle.call_counts() if key[0] == "linear_fp8"}
    assert providers == {"cublas"}


def test_a_frozen_weight_keeps_no_input(place):
    x, weight = (
        torch.ones(4, 32, device=place, requires_grad=True),
        torch.ones(16, 32, device=place),
    )
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        ours(x, weight)
    assert [each.shape for each in saved] == [weight.shape]


def test_a_block_of_zeros(place):
    x = torch.stack([torch.zeros(128), torch.ones(128)]).to(place)
    weight = torch.eye(128, device=place)
    out, *grads = with_gradients(ours, torch.zeros_like(x), x, weight)
    torch.testing.assert_close(out, x, rtol=1e-6, atol=0)
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("column", [6, 7])
def test_a_loss_scaler_sees_what_is_not_finite(place, column, value):
    x, weight = torch.ones(2, 128, device=place), torch.ones(16, 128, device=place)
    upstream = torch.ones(2, 16, device=place)
    x[1, column] = value
    out, _, grad_weight = with_gradients(ours, upstream, x, weight)
    assert out[1].isnan().all() and grad_weight[:, column].isnan().all()
    torch.testing.assert_close(out[0], torch.full_like(out[0], 128))

    upstream[1, column] = value
    _, grad_x, grad_weight = with_gradients(ours, upstream, torch.ones_like(x), weight)
    assert grad_x[1].isnan().all() and grad_weight[column].isnan().all()
    assert grad_x[0].isfinite().all()


def test_a_scale_need_not_be_a_power_of_two(place):
    x = fp8.empty_pair((128, 128), torch.device(place), True, False)[0]
    weight = fp8.empty_pair((128, 128), torch.device(place), True, False, square_blocks=True)[0]
    for factor, scale in ((x, 3), (weight, 1)):
        factor.values.copy_(torch.ones(128, 128))
        factor.scales.fill_(scale)
    assert (fp8.multiply(x, weight, BF16) == 384).all()


def test_joined_layers_keep_their_own_scales(place):
    sizes = [1, 2**-10, 2**-20]
    weights = [torch.full((16, 32), size, dtype=F32, device=place) for size in sizes]
    x = fp8.cast([torch.eye(32, device=place)], True, False)[0]
    outputs = fp8.project(x, 32, weights, [None] * 3, F32)
    for out, size in zip(outputs, sizes, strict=True):
        torch.testing.assert_close(out, torch.full_like(out, size), rtol=1e-6, atol=0)


@pytest.mark.parametrize("shapes", [[(4, 100), (16, 112)], [(4, 32), (16, 32), (17,)]])
def test_padding_hides_no_wrong_shape(place, shapes):
    with pytest.raises(ValueError, match="fp8_projection: the shapes are"):
        ours(*(torch.ones(shape, device=place) for shape in shapes))


@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_it_is_a_proper_torch_operator(place, frozen):
    tensors = [torch.randn(shape, device=place) for shape in ((2, 9, 32), (48, 32), (48,))]
    for index, tensor in enumerate(tensors):
        tensor.requires_grad_(index != frozen)
    torch.library.opcheck(torch.ops.treadle.fp8_projection.default, (*tensors, BF16))
