"""What the functions return, and where they write it."""

import inspect

import oracle
import pytest
import torch
from oracle import CASES, FLOATS, OVER_LOGITS, as_tuple, assert_rounds_to, in_float64
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import treadle
from treadle.bench import formulas

BF16, F32 = torch.bfloat16, torch.float32
# These have two results, and tests of their own.
TWO_RESULTS = ("add_rms_norm", "gated_delta_rule", "causal_conv1d")
TAKES_OUT = [
    name
    for name, case in CASES.items()
    if "out" in inspect.signature(case.function).parameters and name not in TWO_RESULTS
]


def test_every_operator_with_a_backward_has_a_case():
    treadle.register_torch_ops()
    backwards = [name for name in torch.ops.treadle if name.endswith("_backward")]
    tested = {name.partition("-")[0] + "_backward" for name in CASES}
    # These have their oracles in test_fp8_products.py and test_quantized_{operators,experts}.py.
    elsewhere = ("fp8_projection", "linear_quantized", "experts_quantized")
    assert tested | {f"{name}_backward" for name in elsewhere} == set(backwards)


@pytest.mark.parametrize("name", CASES)
def test_the_oracle_keeps_float64(name):
    """The formulas also serve the benchmark, where a cast to float32 would go unnoticed."""
    inputs = in_float64(CASES[name].inputs("cpu", requires_grad=True))
    dtypes = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            results = op(*args, **(kwargs or {}))
            dtypes.update(each.dtype for each in tree_leaves(results) if torch.is_tensor(each))
            return results

    with Recorder():
        CASES[name].formula(*inputs)
    assert {dtype for dtype in dtypes if dtype.is_floating_point} == {torch.float64}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", CASES)
def test_values(name, dtype, device):
    case = CASES[name]
    inputs = case.inputs(device, dtype)
    before = [tensor.clone() for tensor in inputs]
    results = as_tuple(case.function(*inputs))
    # These give f32, from logits that were rounded to the inputs' dtype.
    is_head = name.startswith(OVER_LOGITS)
    for result, expected in zip(results, as_tuple(case.formula(*in_float64(inputs))), strict=True):
        assert result.device.type == device
        narrows = is_head and result.is_floating_point()
        assert_rounds_to(result.to(dtype) if narrows else result, expected, case.roundings)
    assert results[0].dtype == (F32 if is_head else dtype)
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


def test_round_before_weight(device):
    # 4 / sqrt(12.5) is 1.1314, or 1.1328 in bf16. Times 3, these round to different neighbours.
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
    assert_rounds_to(rstd, formulas.rstd(x.double()))

    total, own = x.double() + residual, x * 1
    results = treadle.add_rms_norm(
        own, residual, None, out=own, residual_out=residual, rstd_out=rstd
    )
    assert results[0] is own and results[1] is residual
    assert_rounds_to(own, formulas.rms_norm(total, None))
    assert_rounds_to(residual, total)
    assert_rounds_to(rstd, formulas.rstd(total))


def test_rotation_inside_a_fused_qkv(device):
    qkv = torch.randn(2, 32, device=device)
    before, positions = qkv.clone(), torch.tensor([1, 0], dtype=torch.int32, device=device)
    cache = torch.randn(2, 8, device=device)
    query, key = qkv[:, :16].view(2, 2, 8), qkv[:, 16:24]
    results = treadle.rotary_embedding(positions, query, key, 8, cache, rotary_dim=8)
    assert results[0] is query and results[1] is key
    heads = before[:, :24].double()
    expected, _ = formulas.rotary_embedding(positions.long(), heads, None, 8, cache.double())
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


@pytest.mark.gpu
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("size", "rotated"), [(96, 96), (256, 64), (128, 96), (72, 48)])
def test_the_fused_norm_and_rotation_has_the_bits_of_its_steps(size, rotated, interleaved):
    def random(*shape):
        return torch.randn(shape, device="cuda", dtype=BF16)

    heads, weights = [random(1, count, 700, size) for count in (8, 2)], random(2, size)
    tables = random(2, 1, 700, rotated // 2).repeat(1, 1, 1, 2)
    normed = map(treadle.rms_norm, heads, weights)
    steps = treadle.apply_rotary(*normed, *tables, interleaved=interleaved)
    fused = treadle.qk_norm_rotary(*heads, *weights, *tables, interleaved=interleaved)
    assert all(map(torch.equal, fused, steps))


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
        exact = formulas.rms_norm(total, weight, 0.25, weight_offset=1.0)
        q, scales = treadle.rms_norm_fp8(
            x, weight, 0.25, residual=residual, weight_offset=1.0, scale=option
        )
        assert torch.equal(residual, total)
    else:
        exact = formulas.silu_and_mul(x)
        q, scales = treadle.silu_and_mul_fp8(x, scale=option)
    blocks = exact.view(3, -1, 128 if scale == "block128" else exact.shape[-1])
    if scale == "given":
        assert scales is given_scale
    else:
        torch.testing.assert_close(scales, formulas.float8_scale(blocks).squeeze(-1))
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
        cached = [cache[b, None, :, : length + 1] for cache in (keys, values)]
        wide = in_float64([query[b, None], *cached])
        assert_rounds_to(out[b, None], formulas.decode_attention(*wide, scale=scale))


def test_embedding_and_argmax(device):
    table = torch.randn(9, 40).to(device, BF16)
    ids = torch.tensor([[8, 0, 8]], device=device)
    assert torch.equal(treadle.embedding(ids, table), formulas.embedding(ids, table))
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
