"""The operators of quantised weights from Python. The self-test has their kernels' cases."""

import pytest
import torch

from treadle._ops.quantized_weight import dequantize, linear_quantized

N, K, GROUP = 24, 128, 32


def int4_weight():
    """Its three tensors, and W in float64."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(-8, 8, (N, K), generator=generator)
    zero_point = torch.randint(-8, 9, (N, K // GROUP), generator=generator, dtype=torch.int8)
    scale = torch.rand(N, K // GROUP, generator=generator)
    words = ((codes + 8).view(N, -1, 8) << 4 * torch.arange(8)).sum(-1).to(torch.int32)
    exact = (codes.view(N, -1, GROUP) - zero_point[..., None]) * scale[..., None].double()
    return (words, scale, zero_point), exact.view(N, K)


def test_the_lowest_nibble_comes_first():
    word = torch.tensor([[0x76543210]], dtype=torch.int32)
    assert dequantize(word, torch.full((1, 1), 0.5)).tolist() == [[i / 2 - 4 for i in range(8)]]


def test_a_block_of_128_rows_shares_its_scales():
    ones, scale = torch.ones(300, 8).to(torch.float8_e4m3fn), torch.tensor([[1.0], [2.0], [4.0]])
    out = linear_quantized(torch.eye(8)[0], ones, scale)
    assert out.tolist() == [1] * 128 + [2] * 128 + [4] * 44


@pytest.mark.parametrize("how", ["eager", "reference", "compiled"])
def test_x_and_the_bias_get_their_gradients(how):
    tensors, exact = int4_weight()
    x, bias = torch.randn(2, 3, K, requires_grad=True), torch.randn(N, requires_grad=True)
    upstream = torch.randn(2, 3, N)

    def layer(x, bias):
        provider = "reference" if how == "reference" else None
        return linear_quantized(x, *tensors, bias, group=GROUP, provider=provider)

    if how == "compiled":
        layer = torch.compile(layer, backend="aot_eager", fullgraph=True)
    out, expected = layer(x, bias), (x.double() @ exact.T + bias).float()
    torch.testing.assert_close(
        (out, *torch.autograd.grad(out, (x, bias), upstream)),
        (expected, *torch.autograd.grad(expected, (x, bias), upstream)),
        rtol=1e-5,
        atol=1e-4,
    )


def test_autocast_leaves_the_scales_alone():
    ones, scale = torch.ones(1, 8, dtype=torch.int8), torch.tensor([[1 + 2**-10]])
    with torch.autocast("cpu"):
        assert linear_quantized(torch.ones(8), ones, scale).dtype == torch.bfloat16
        out = linear_quantized(
            torch.ones(8), ones, scale, out_dtype=torch.float32, provider="reference"
        )
    assert out.item() == 8 + 2**-7


def test_a_scale_that_needs_a_gradient_is_refused():
    (words, scale, _), _ = int4_weight()
    with pytest.raises(RuntimeError, match="scale requires grad"):
        linear_quantized(torch.ones(K), words, scale.requires_grad_(), group=GROUP)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"group": 64}, ValueError, r"scale has shape \[24, 4\], expected \[24, 2\] or \[1, 2\]"),
        ({"group": -1}, ValueError, "group is -1"),
        ({"x": torch.ones(K // 8)}, ValueError, r"x has shape \[16\], expected \[128\]"),
        ({"weight": torch.ones(N, K)}, TypeError, "weight"),
        ({"weight": torch.ones(N, K).to(torch.float8_e4m3fn)}, ValueError, "none with a float8"),
        ({"zero_point": torch.ones(N, 1, dtype=torch.int8)}, ValueError, "zero_point"),
    ],
)
def test_a_bad_weight_is_refused_and_nothing_is_written(changes, error, message):
    tensors, _ = int4_weight()
    members = dict(zip(("weight", "scale", "zero_point"), tensors, strict=True))
    out = torch.zeros(N)
    with pytest.raises(error, match=message):
        linear_quantized(**{"x": torch.ones(K), **members, "group": GROUP, **changes}, out=out)
    assert not out.any()
