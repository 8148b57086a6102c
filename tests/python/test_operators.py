"""What the functions return, and where they write it."""

import oracle
import pytest
import torch
import torch.nn.functional as F
from oracle import CASES, FLOATS, as_tuple, assert_rounds_to, in_float64

import treadle

BF16, F32 = torch.bfloat16, torch.float32
TAKES_OUT = [
    name
    for name in CASES
    if name.startswith(("rms_norm-opt", "silu", "gelu", "swi", "geglu", "causal", "gemm-"))
    or name in ("rms_norm", "linear")
]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", CASES)
def test_values(name, dtype, device):
    case = CASES[name]
    inputs = case.inputs(device, dtype)
    before = [tensor.clone() for tensor in inputs]
    results = as_tuple(case.function(*inputs))
    for result, expected in zip(results, as_tuple(case.formula(*in_float64(inputs))), strict=True):
        assert result.device.type == device
        assert_rounds_to(
            result.to(dtype) if "entropy" in name else result, expected, case.roundings
        )
    assert results[0].dtype == (F32 if "entropy" in name else dtype)
    assert all(map(torch.equal, inputs, before))


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", TAKES_OUT)
def test_out_may_be_wider_and_strided(name, requires_grad, device):
    case = CASES[name]
    inputs = case.inputs(device, BF16, requires_grad)
    expected = case.formula(*in_float64(inputs))
    buffer = torch.full((*expected.shape, 2), 7.0, device=device)
    out = buffer[..., 0]
    assert case.function(*inputs, out=out) is out
    assert_rounds_to(out, expected)
    assert (buffer[..., 1] == 7).all()


def test_rounding_order(device):
    x, weight = torch.tensor([3.0, 4.0]).to(device, BF16), torch.full((2,), 3.0).to(device, BF16)
    assert treadle.rms_norm(x, weight)[1] == 3.390625
    assert treadle.rms_norm(x, weight, round_before_weight=True)[1] == 3.40625
    assert treadle.add_rms_norm(x, x * 0, weight, round_before_weight=True)[0][1] == 3.40625


@pytest.mark.parametrize("requires_grad", [False, True])
def test_norms_write_every_output(requires_grad, device):
    x = torch.randn(3, 40).to(device, BF16).requires_grad_(requires_grad)
    residual, rstd = torch.randn(3, 40, device=device), torch.empty(3, 1, device=device)
    y = treadle.rms_norm(x, None, out_dtype=F32, rstd_out=rstd)
    assert y.dtype == F32
    assert_rounds_to(rstd, oracle.rstd(x.double()))

    total, own = x.double() + residual, x * 1
    results = treadle.add_rms_norm(
        own, residual, None, out=own, residual_out=residual, rstd_out=rstd
    )
    assert results[0] is own and results[1] is residual
    assert_rounds_to(own, oracle.rms_norm(total))
    assert_rounds_to(residual, total)
    assert_rounds_to(rstd, oracle.rstd(total))


def test_rotation_inside_a_fused_qkv(device):
    qkv = torch.randn(2, 32, device=device)
    before, positions = qkv.clone(), torch.tensor([1, 0], dtype=torch.int32, device=device)
    cache = torch.randn(2, 8, device=device)
    query, key = qkv[:, :16].view(2, 2, 8), qkv[:, 16:24]
    results = treadle.rotary_embedding(positions, query, key, 8, cache, rotary_dim=8)
    assert results[0] is query and results[1] is key
    expected = oracle.rotary_embedding(positions.long(), before[:, :24].double(), 8, cache.double())
    assert_rounds_to(qkv[:, :24], expected)
    assert torch.equal(qkv[:, 24:], before[:, 24:])


def test_interleaved_and_pre_gathered(device):
    query = torch.tensor([[1.0, 2, 3, 4]], device=device)
    cache = torch.tensor([[0.0] * 4, [1.0] * 4], device=device)
    unread = torch.tensor([99], device=device)
    _, key = treadle.rotary_embedding(unread, query, None, 4, cache, False, pre_gathered=True)
    assert query.tolist() == [[-2, 1, -4, 3]] and key is None


@pytest.mark.parametrize("normed", [False, True])
def test_rotations_keep_the_order_of_axes(normed, device):
    projections = [torch.randn(2, 5, h, 16).to(device, BF16).requires_grad_() for h in (4, 2)]
    heads = [projection.transpose(1, 2) for projection in projections]
    tables = [table.to(device) for table in oracle.cos_and_sin()]
    if normed:
        results = treadle.qk_norm_rotary(*heads, None, None, *tables, out_dtype=F32)
    else:
        results = treadle.apply_rotary(*heads, *tables, out_dtype=F32)
    for head, result, grad in zip(heads, results, oracle.gradients(results, heads), strict=True):
        assert (result.dtype, grad.dtype) == (F32, BF16)
        assert result.stride() == grad.stride() == head.stride()


def test_gemm_accumulates_in_float32(device):
    a, b = torch.ones(1, 4096).to(device, BF16), torch.ones(4096, 1).to(device, BF16)
    b[2048:], b[0] = -1, 2
    total = torch.full((1, 1), 1000.5, device=device)
    with torch.autocast(device, BF16):
        treadle.gemm(a, b, c=total, beta=1.0, out=total)
    assert total.item() == 1001.5


@pytest.mark.parametrize("scale", ["token", "block128", "given"])
@pytest.mark.parametrize("op", ["rms_norm_fp8", "silu_and_mul_fp8"])
def test_float8(op, scale, device):
    x, residual = torch.randn(2, 3, 512, device=device)
    weight = torch.randn(512, device=device)
    given_scale = torch.tensor([0.002], device=device)
    option = given_scale if scale == "given" else scale
    if op == "rms_norm_fp8":
        total = x + residual
        exact = oracle.rms_norm(total, weight, 0.25, 1.0)
        q, scales = treadle.rms_norm_fp8(
            x, weight, 0.25, residual=residual, weight_offset=1.0, scale=option
        )
        assert torch.equal(residual, total)
    else:
        exact = F.silu(x[:, :256]) * x[:, 256:]
        q, scales = treadle.silu_and_mul_fp8(x, scale=option)
    blocks = exact.view(3, -1, 128 if scale == "block128" else exact.shape[-1])
    if scale == "given":
        assert scales is given_scale
    else:
        torch.testing.assert_close(scales, blocks.abs().amax(-1) / 448)
    assert (q.dtype, q.shape) == (torch.float8_e4m3fn, exact.shape)
    wanted = (blocks / scales[..., None]).clamp(-448, 448)
    torch.testing.assert_close(q.float().view(blocks.shape), wanted, rtol=2**-4, atol=2**-9)


@pytest.mark.parametrize("scale", [None, 0.5])
def test_decode_attention(scale, device):
    query = torch.randn(2, 4, 16, device=device)
    key, value = torch.randn(2, 2, 2, 16, device=device)
    keys, values = torch.randn(2, 2, 2, 9, 16, device=device)
    lengths = torch.tensor([0, 8], dtype=torch.int32, device=device)
    out = treadle.decode_attention(query, key, value, keys, values, lengths, scale=scale)
    for b, length in enumerate(lengths.tolist()):
        assert torch.equal(keys[b, :, length], key[b]) and torch.equal(
            values[b, :, length], value[b]
        )
        cached = [t[b, :, : length + 1].double().repeat_interleave(2, 0) for t in (keys, values)]
        scores = query[b, :, None].double() @ cached[0].mT * (scale or 0.25)
        assert_rounds_to(out[b], (scores.softmax(-1) @ cached[1])[:, 0])


def test_embedding_and_argmax(device):
    table = torch.randn(9, 40).to(device, BF16)
    ids = torch.tensor([[8, 0, 8]], device=device)
    assert torch.equal(treadle.embedding(ids, table), table[ids])
    logits = torch.tensor([[1.0, 5, 5], [9, 0, 2]], device=device, requires_grad=True)
    best = treadle.argmax(logits)
    assert best.dtype == torch.int64 and best.tolist() == [1, 0]
    assert treadle.argmax(logits[0]).shape == ()


def test_empty_batch(device):
    x = torch.empty(0, 256, device=device, requires_grad=True)
    weight = torch.ones(256, device=device, requires_grad=True)
    y = treadle.rms_norm(x, weight)
    y.sum().backward()
    assert y.shape == (0, 256) and weight.grad.tolist() == [0] * 256
