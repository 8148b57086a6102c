"""Products with quantised weights that fill a GPU, which the self-test's cases are too small to."""

import pytest
import torch

import treadle

pytestmark = pytest.mark.gpu

FORMATS = [("int4", 128), ("int4", 32), ("int8", 64), ("int8", 0), ("fp8", 128)]
DTYPES = [torch.bfloat16, torch.float16]


def operands(shape, format, group, dtype):
    rows, inputs, outputs = shape
    generator = torch.Generator("cuda").manual_seed(0)
    x, weight, bias = (
        torch.randn(size, generator=generator, device="cuda", dtype=dtype)
        for size in ((rows, inputs), (outputs, inputs), (outputs,))
    )
    return x, treadle.quantize(weight, format, group=group), bias


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("format", "group"), FORMATS)
@pytest.mark.parametrize(
    "shape",
    [
        # Several tiles in a block of `native`, and several lines for each warp.
        (3, 4384, 6700),
        (15, 4384, 6700),
        (13, 288, 70001),
        # `hopper`'s kernel of few rows, with one, two and four parts, and in two waves.
        (16, 4128, 14000),
        (7, 14336, 4100),
        (29, 8224, 2048),
        (1, 4096, 20004),
        # Each height of `hopper`'s tiles, with the inner axis whole and in parts.
        (31, 3104, 1700),
        (60, 1056, 16000),
        (120, 1056, 16004),
        (250, 1056, 16000),
        (250, 8224, 4000),
    ],
)
def test_every_result_is_within_the_rounding_of_the_weights(shape, format, group, dtype):
    x, weight, bias = operands(shape, format, group, dtype)
    exact = weight.dequantize().double()
    expected = x.double() @ exact.T + bias
    # The weights' rounding errors are independent, so they add up as squares.
    spread = (x.double().square() @ exact.square().T).sqrt()
    allowed = torch.finfo(dtype).eps * (2 * spread + expected.abs())
    for provider in {"native", "hopper"}.intersection(
        treadle.providers("linear_quantized", "cuda")
    ):
        error = treadle.linear(x, weight, bias, provider=provider) - expected
        assert (error.abs() <= allowed).all(), provider


@pytest.mark.parametrize(("format", "group"), FORMATS)
def test_native_gives_a_row_the_same_bits_among_up_to_128(format, group):
    x, weight, bias = operands((128, 4384, 2200), format, group, torch.bfloat16)
    together = treadle.linear(x, weight, bias, provider="native")
    for rows in (slice(5, 6), slice(3, 11), slice(100, 127)):
        alone = treadle.linear(x[rows], weight, bias, provider="native")
        assert torch.equal(alone, together[rows])
