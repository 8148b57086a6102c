"""The CPU's paths that only tensors larger than the shared cases' reach."""

import pytest
import torch

import treadle

STREAMED_BYTES = 16 << 20
GUARD = 64
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def random(rows, width, dtype):
    """Repeats a prime number of rows, which is faster than drawing them all."""
    return torch.randn(61, width).to(dtype).repeat(rows // 61 + 1, 1)[:rows]


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


def norm_gradient(x, dy):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(treadle.rms_norm(x, None), x, dy)[0]


def rotation(x, table):
    heads = x.unflatten(1, (-1, 128))[None].transpose(1, 2)
    cos, sin = table[None, :, :128], table[None, :, 128:256]
    return treadle.qk_norm_rotary(heads, heads, None, None, cos, sin)[0][0].transpose(0, 1)


OPERATORS = {
    "add_rms_norm": lambda x, y: torch.stack(treadle.add_rms_norm(x, y, None), 1),
    "rms_norm_backward": norm_gradient,
    "rms_norm_fp8": lambda x, y: treadle.rms_norm_fp8(x, None)[0],
    "swiglu": treadle.swiglu,
    "causal_softmax": lambda x, y: treadle.causal_softmax(x[:, None]),
    "qk_norm_rotary": rotation,
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("op", "width"),
    [*((op, 1024) for op in OPERATORS), ("add_rms_norm", 1025), ("rms_norm_backward", 1025)],
)
def test_a_streamed_output_has_the_bits_of_a_small_one(op, width, dtype):
    rows = STREAMED_BYTES // width // (1 if op.endswith("fp8") else dtype.itemsize) + 1
    x, y = random(rows, width, dtype), random(rows, width, dtype)
    small = bits(OPERATORS[op](x[:61], y[:61]))
    assert torch.equal(bits(OPERATORS[op](x, y)), small[torch.arange(rows) % 61])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "gap"), [(1024, 0), (1024, 1), (1025, 0), (1040, 3), (1055, 2)])
def test_streaming_writes_its_rows_and_nothing_between_them(width, gap, dtype):
    rows = STREAMED_BYTES // width // dtype.itemsize + 1
    x = random(rows, width, dtype)
    memory = torch.full((rows * (width + gap) + 2 * GUARD,), 7.0, dtype=dtype)
    expected = memory.clone()

    def rows_of(flat):
        return flat[GUARD:-GUARD].view(rows, -1)[:, :width]

    rows_of(expected).copy_(treadle.rms_norm(x[:61], None)[torch.arange(rows) % 61])
    treadle.rms_norm(x, None, out=rows_of(memory))
    assert torch.equal(memory, expected)


@pytest.mark.parametrize("width", [1024, 1025])
def test_a_streamed_embedding_is_exact(width):
    table = torch.randn(61, width)
    ids = torch.randint(61, (STREAMED_BYTES // width // 4 + 1,))
    assert torch.equal(treadle.embedding(ids, table), table[ids])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 3, 5, 8, 9, 13, 16, 17])
def test_few_rows_times_a_weight_of_many_slices_and_groups(rows, dtype):
    # Small whole numbers make every sum exact.
    x, weight = (torch.randint(-3, 4, (count, 9001)).float() for count in (rows, 301))
    out = torch.empty(rows, 301)
    treadle.linear(x.to(dtype), weight.to(dtype), out=out, provider="native")
    assert torch.equal(out, x @ weight.T)
