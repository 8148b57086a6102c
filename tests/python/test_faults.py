"""Inputs on which other operator libraries have failed, through every provider that takes them.

The faults of streams, optimisers and torch.compile are tested beside those subjects.
"""

import oracle
import pytest
import torch
from oracle import CASES, as_tuple, assert_rounds_to, gradients

import treadle

F16, BF16 = torch.float16, torch.bfloat16


@pytest.fixture(
    params=[
        *(("cpu", kind) for kind in ("native", "vendor", "reference")),
        *(
            pytest.param(("cuda", kind), marks=pytest.mark.gpu)
            for kind in ("native", "vendor", "generated")
        ),
    ],
    ids="-".join,
)
def device(request):
    """The device, with one kind of provider first."""
    with treadle.policy(prefer=request.param[1]):
        yield request.param[0]


def test_offsets_beyond_32_bits(device):
    # Only the pages that are touched take memory on the host.
    x = torch.empty(2**31 + 8, dtype=F16, device=device).as_strided((3, 8), (2**30, 1))
    x.copy_(torch.tensor([[3.0], [2.0], [1.0]]))
    assert treadle.linear(x, x)[2].tolist() == [24, 16, 8]
    treadle.rms_norm(x, None, out=x)
    assert x.eq(1).all()


@pytest.mark.parametrize("name", [name for name in CASES if "-" not in name])
def test_unaligned_storage_between_guards(name, device):
    def shifted(tensor):
        buffer = tensor.new_full((tensor.numel() + 2,), 99)
        buffer[1:-1] = tensor.detach().flatten()
        return buffer[1:-1].view(tensor.shape).requires_grad_(tensor.requires_grad)

    case = CASES[name]
    inputs = [shifted(tensor) for tensor in case.inputs(device, BF16, requires_grad=True)]
    wide = oracle.in_float64(inputs)
    results, expected = as_tuple(case.function(*inputs)), as_tuple(case.formula(*wide))
    results, expected = results + gradients(results, inputs), expected + gradients(expected, wide)
    for result, wanted in zip(results, expected, strict=True):
        assert_rounds_to(result.to(BF16), wanted, case.roundings)


def test_no_store_overruns_a_row(device):
    x, square = torch.ones(7, 769).to(device, F16), torch.ones(769, 769).to(device, F16)
    for write in (
        lambda out: treadle.rms_norm(x, x[0], out=out),
        lambda out: treadle.swiglu(x, x, out=out),
        lambda out: treadle.causal_softmax(x, out=out),
        lambda out: treadle.linear(x, square, out=out),
    ):
        buffer = torch.full((9, 784), -7.0, dtype=F16, device=device)
        out = write(buffer[1:-1, 8:777])
        assert out.ge(0).all() and buffer.eq(-7).sum() == buffer.numel() - out.numel()


@pytest.mark.parametrize("shape", [(1, 3584), (65536, 8), (1, 131072)])
def test_odd_counts_of_warps_and_the_limits_of_a_grid(shape, device):
    ones = torch.ones(shape, dtype=BF16, device=device)
    y, total = treadle.add_rms_norm(ones, ones, ones[0])
    assert y.eq(1).all() and total.eq(2).all() and treadle.rms_norm(ones, ones[0]).eq(1).all()


def test_squares_that_overflow_and_mixed_dtypes(device):
    x = torch.full((1, 8), 300.0, dtype=F16, device=device)
    assert treadle.rms_norm(x, torch.ones_like(x[0])).eq(1).all()
    y = treadle.rms_norm(torch.ones_like(x, dtype=BF16), torch.full((8,), 2.0, device=device))
    assert y.dtype == BF16 and y.eq(2).all()


def test_a_rows_bits_do_not_depend_on_its_batch(device):
    x = torch.randn(257, 1, 4096, device=device)
    for function in (
        lambda rows: treadle.rms_norm(rows, x[0, 0]),
        lambda rows: treadle.add_rms_norm(rows, rows, x[0, 0])[0],
        treadle.silu_and_mul,
        treadle.causal_softmax,
    ):
        alone = function(x[:1])[0]
        assert all(torch.equal(function(x[:count])[0], alone) for count in (255, 256, 257))


def test_the_backward_does_not_overwrite_the_upstream_gradient(device):
    r, x = (torch.randn(4, 64, device=device, requires_grad=True) for _ in range(2))
    (r + treadle.rms_norm(x, None)).backward(torch.ones_like(x))
    assert r.grad.eq(1).all()


def test_a_gradient_repeats_whatever_the_workspace_held(device, monkeypatch):
    inputs = [torch.randn(s, device=device, requires_grad=True) for s in [(4096, 64), (64,)]]
    expected = gradients(treadle.rms_norm(*inputs), inputs)
    allocate = treadle._arrays.workspace
    monkeypatch.setattr(treadle._arrays, "workspace", lambda *args: allocate(*args).fill_(255))
    assert all(map(torch.equal, gradients(treadle.rms_norm(*inputs), inputs), expected))


def test_a_partial_rotation_treats_all_heads_alike(device):
    head = torch.randn(4096, 1, 128).to(device, BF16)
    query, cache = head.repeat(1, 16, 1), torch.randn(4096, 64, device=device)
    treadle.rotary_embedding(torch.arange(4096, device=device), query, None, 128, cache)
    assert query.eq(query[:, :1]).all() and query[..., 64:].eq(head[..., 64:]).all()
    assert not torch.equal(query[:, :1], head)


def test_partial_sums_stay_in_float32(device):
    a, b = torch.ones(16, 4096).to(device, BF16), torch.ones(16, 4096).to(device, BF16)
    b[:, 2048:], b[:, 0] = -1, 2
    assert treadle.linear(a, b).eq(1).all() and treadle.linear(a[:1], b).eq(1).all()


def test_a_changed_table_or_weight_is_read_again(device):
    x, weight = torch.ones(2, 2, 8, device=device)
    at, cache = torch.tensor([0, 0], device=device), torch.tensor([[1.0, 0.0]], device=device)
    for value in (1, 2):
        weight.fill_(value)
        cache[0, 0] = value
        assert treadle.linear(x, weight).eq(8 * value).all()
        assert treadle.rms_norm(x, weight[0], 0.0).eq(value).all()
        assert treadle.rotary_embedding(at, x.clone(), None, 2, cache)[0].eq(value).all()


def test_silu_takes_no_fast_exponential(device):
    gate = torch.arange(8192.0, device=device) / 8192
    actual, expected = treadle.swiglu(torch.ones_like(gate), gate), torch.nn.functional.silu(gate)
    torch.testing.assert_close(actual, expected, rtol=1e-7, atol=1e-7)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [32, 128, 192, 896, 1024, 2560, 4097, 7168, 11008, 16384, 32768])
def test_a_rows_bits_survive_the_kernels_for_many_rows(width):
    x = torch.randn(2**23 // width, 1, width, device="cuda", dtype=torch.float16)
    weight = torch.randn_like(x[0, 0])

    def results(x):
        x = x.detach().requires_grad_()
        rstd = torch.empty(len(x), 1, 1, device=x.device)
        normed = treadle.rms_norm(x, weight)
        treadle.rms_norm(x.detach(), weight, rstd_out=rstd)
        probabilities = treadle.causal_softmax(x)
        gradients = [torch.autograd.grad(y, x, x)[0] for y in (normed, probabilities)]
        return normed, rstd, probabilities, *gradients, treadle.rms_norm_fp8(x.detach(), weight)[1]

    for whole, part in zip(results(x), results(x[:8]), strict=True):
        assert torch.equal(whole[:8], part)
