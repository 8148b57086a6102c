"""QuantizedWeight: rounding, the layouts of checkpoints, and its products."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import assert_near, skip_without_hopper

import treadle
from treadle import QuantizedWeight, UnsupportedError

FORMATS = ("fp8", "int8", "int4")
FLOAT8 = torch.float8_e4m3fn
read = QuantizedWeight.from_checkpoint


def words(codes, bits=4):
    """Packs the last axis, lowest first."""
    shifts = torch.arange(0, 32, bits)
    return (codes.long().unflatten(-1, (-1, len(shifts))) << shifts).sum(-1).int()


def filled(shape, word):
    return torch.full(shape, word).int()


def each_code(code):
    return code * 0x11111111


def gptq(width=128, groups=1, code=9, zero=8, scale=1.0, **others):
    """Of 8 outputs."""
    return {
        "qweight": filled((width // 8, 8), each_code(code)),
        "qzeros": filled((groups, 1), each_code(zero)),
        "scales": torch.full((groups, 8), scale).half(),
        **others,
    }


def awq(**others):
    zeros = filled((1, 1), 0)
    return {"qweight": filled((8, 1), 0), "qzeros": zeros, "scales": torch.ones(1, 8), **others}


def packed(**others):
    return {"weight_packed": filled((8, 16), 0), "weight_scale": torch.ones(8, 2), **others}


def ones_in_fp8(rows, width, **scales):
    return {"weight": torch.ones(rows, width).to(FLOAT8), **scales}


def unit(index, width, device):
    return torch.eye(width, device=device)[index]


def by_formula(weight):
    """The matrix in float64, as the class's docstring defines it."""
    codes, scale = weight.codes.cpu(), weight.scale.cpu().double()
    if weight.format == "int4":
        codes = ((codes[..., None] >> torch.arange(0, 32, 4)) & 15).flatten(1) - 8
    rows, width = codes.shape
    row = torch.arange(rows)[:, None] // (1 if len(scale) == rows else 128)
    column = torch.arange(width) // (weight.group or width)
    zeros = 0 if weight.zero_point is None else weight.zero_point.cpu()[row, column]
    return ((codes.double() - zeros) * scale[row, column]).to(weight.device)


@given(
    st.sampled_from(FORMATS),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from([1, 7, 130]),
    st.sampled_from([8, 72, 576]),
    st.sampled_from([0, 24, 32, 128]),
    st.sampled_from([1e-5, 1.0, 1e4]),
)
def test_rounding_is_off_by_half_a_step_at_most(device, format, dtype, rows, width, group, size):
    generator = torch.Generator().manual_seed(0)
    dense = (size * torch.randn(width, rows, generator=generator)).to(device, dtype).t()
    dense[0, :32] = 0
    weight = treadle.quantize(dense, format, group=group)
    assert (weight.format, weight.shape, weight.device) == (format, dense.shape, dense.device)
    exact, dense = by_formula(weight), dense.double()
    torch.testing.assert_close(weight.dequantize(), exact.float(), rtol=1e-6, atol=0)
    assert not exact[0, :32].any()
    for part, ours in zip(*(each.split(group or width, 1) for each in (dense, exact)), strict=True):
        if format == "fp8":
            bound = part.abs() / 16 + part.abs().max() / 448 / 1024
        elif format == "int8":
            bound = part.abs().amax(1, True) / 254
        else:
            bound = (part.amax(1, True).clamp(min=0) - part.amin(1, True).clamp(max=0)) / 30
        # A scale is rounded up to the weight's dtype, where f16 has steps of 2^-24.
        assert ((ours - part).abs() <= 1.01 * bound + 2**-25).all()


def test_a_tall_weight_is_rounded_as_its_parts_are():
    dense = torch.randn(2200, 16) * torch.rand(2200, 1)
    whole, end = (treadle.quantize(each, "fp8") for each in (dense, dense[1920:]))
    assert whole.scale.shape == (18, 1)
    assert torch.equal(whole.dequantize()[1920:], end.dequantize())


@pytest.mark.parametrize(
    ("weight", "format", "group", "error", "message"),
    [
        (torch.ones(8, 8), "int3", 8, ValueError, "format is 'int3'"),
        (torch.ones(8, 8), "int4", -1, ValueError, "group is -1"),
        (torch.ones(8, 8), "int4", 8.0, TypeError, "group is 8.0"),
        (torch.ones(8, 12), "int4", 8, ValueError, "multiple of 8 columns"),
        (torch.ones(8), "int8", 8, ValueError, r"shape \[8\]"),
        (torch.ones(0, 8), "int8", 8, ValueError, "not empty"),
        (torch.ones(8, 8).double(), "int8", 8, TypeError, "torch.float64"),
        (torch.ones(8, 8).numpy(), "int8", 8, TypeError, "ndarray"),
        (torch.ones(8, 8, device="meta"), "int8", 8, ValueError, "meta"),
        (torch.tensor([[1, torch.nan]]), "fp8", 8, ValueError, "NaN"),
        (torch.tensor([[1, -torch.inf]]), "int8", 8, ValueError, "infinity"),
    ],
)
def test_what_cannot_be_rounded_is_refused(weight, format, group, error, message):
    with pytest.raises(error, match=message):
        treadle.quantize(weight, format, group=group)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 6e-3)])
def test_linear_and_its_gradients(device, format, rows, dtype, tolerance):
    weight = treadle.quantize(torch.randn(192, 576).to(dtype), format).to(device)
    weight = pickle.loads(pickle.dumps(weight))
    x, bias, upstream = (
        torch.randn(shape).to(device, dtype) for shape in ((rows, 576), (192,), (rows, 192))
    )
    out, exact = treadle.linear(x.requires_grad_(), weight, bias), by_formula(weight)
    assert_near(out, (x.double() @ exact.T + bias).to(dtype), tolerance)
    assert_near(
        *torch.autograd.grad(out, x, upstream), (upstream.double() @ exact).to(dtype), tolerance
    )


def test_autocast_casts_x_and_keeps_the_weight(device):
    weight = treadle.quantize(torch.randn(16, 128, device=device), "fp8")
    x = torch.randn(3, 128, device=device)
    with torch.autocast(device, torch.bfloat16):
        out = treadle.linear(x, weight)
    assert torch.equal(out, treadle.linear(x.bfloat16(), weight))


@pytest.mark.parametrize(
    ("layout", "config", "expected"),
    [("gptq", {}, 0.5), ("gptq_v2", {}, 1), ("gptq", {"checkpoint_format": "gptq_v2"}, 1)],
)
def test_gptqs_two_conventions_for_zeros(layout, config, expected):
    weight = read(layout, gptq(code=9, zero=7, scale=0.5), **config)
    assert weight.dequantize().unique().tolist() == [expected]


def test_a_gptq_zero_of_0_has_borrowed_from_its_neighbour():
    zeros = torch.tensor([[5, 0, 9, 0, 0, 15, 1, 0]])
    stored = (words(zeros).long() - each_code(1)).int()
    weight = read("gptq", gptq(code=0, qzeros=stored))
    assert weight.dequantize()[:, 0].tolist() == (-zeros[0]).tolist()


def test_the_order_of_nibbles():
    word, columns = 0x76543210, [0, 4, 1, 5, 2, 6, 3, 7]
    assert read("awq", awq(qweight=filled((8, 1), word))).dequantize()[:, 0].tolist() == columns
    weight = read("gptq_v2", gptq(8, zero=0, qweight=filled((1, 8), word)))
    assert weight.dequantize()[0].tolist() == [*range(8)]
    weight = read("awq", awq(qweight=filled((8, 1), each_code(8)), qzeros=filled((1, 1), word)))
    assert weight.dequantize()[:, 0].tolist() == [8 - each for each in columns]
    weight = read("gptq_v2", gptq(8, code=8, qzeros=filled((1, 1), word)))
    assert weight.dequantize()[:, 0].tolist() == [8 - each for each in range(8)]


def with_act_order(device):
    scales = torch.tensor([[1.0], [10.0]]).expand(2, 8)
    tensors = gptq(256, 2, scales=scales, g_idx=torch.arange(256).int() % 2)
    return read("gptq_v2", tensors, group_size=128).to(device)


def test_a_group_index_chooses_the_scale(device):
    weight, x = with_act_order(device), unit(1, 256, device).requires_grad_()
    out = treadle.linear(x, weight)
    assert out.tolist() == [10] * 8
    assert torch.autograd.grad(out[0], x)[0].tolist() == [1, 10] * 128
    assert weight.dequantize()[0].tolist() == [1, 10] * 128
    with pytest.raises(ValueError, match=r"x has shape \[264\]"):
        treadle.linear(torch.ones(264, device=device), weight)


def test_a_group_size_of_minus_one_is_the_whole_row(device):
    weight = read("gptq_v2", gptq(256, scale=2.0), group_size=-1).to(device)
    assert treadle.linear(torch.ones(256, device=device), weight).tolist() == [512] * 8


@pytest.mark.parametrize("layout", ["fp8", "compressed-tensors"])
@pytest.mark.parametrize("scale", [1.0, 2.0**-10, 2.0**-20])
def test_each_fp8_layer_keeps_its_own_scale(device, layout, scale):
    weight = read(layout, ones_in_fp8(16, 128, weight_scale=torch.tensor(scale))).to(device)
    x, one = unit(0, 128, device), torch.ones(1, device=device)
    assert treadle.linear(x, weight).tolist() == [scale] * 16
    out = treadle.linear_fp8(x.to(FLOAT8), one, weight, out_dtype=torch.float32)
    assert out.tolist() == [scale] * 16


def test_a_slice_may_start_inside_a_block_of_scales(device):
    scales = torch.tensor([[1.0], [2.0], [4.0]])
    weight = read("fp8", ones_in_fp8(384, 128, weight_scale_inv=scales)).to(device)
    x = unit(0, 128, device)
    assert treadle.linear(x, weight[:192]).tolist() == [1] * 128 + [2] * 64
    assert treadle.linear(x, weight[192:]).tolist() == [2] * 64 + [4] * 128
    with pytest.raises(TypeError, match="slice of rows"):
        weight[:, :64]


def test_a_short_last_group_is_not_guessed():
    tensors = gptq(192, 2, scales=torch.tensor([[1.0], [10.0]]).expand(2, 8))
    weight = read("gptq_v2", tensors, group_size=128)
    assert weight.dequantize()[0].tolist() == [1] * 128 + [10] * 64
    assert weight.zero_point is None
    with pytest.raises(ValueError, match="group_size is None"):
        read("gptq_v2", tensors)


def test_older_spellings_give_the_same_weight():
    codes, zeros = torch.randint(16, (8, 128)), torch.randint(16, (8, 2))
    tensors = packed(weight_packed=words(codes), weight_zero_point=words(zeros.t()).t())
    expected = (codes - zeros.repeat_interleave(64, 1)).float()
    older = {"weight_zero_point": (zeros - 8).char(), "weight_g_idx": filled((128,), -1)}
    whole = {"config_groups": {"group_0": {"weights": {"group_size": 64}}}}
    for each, config in ((tensors, whole), (tensors | older, {"group_size": 64})):
        assert torch.equal(read("compressed-tensors", each, **config).dequantize(), expected)
    in_blocks = ones_in_fp8(8, 8, weight_scale=torch.tensor([[1.0], [2.0]]))
    weight = read("compressed-tensors", in_blocks, strategy="block", block_structure="4x8")
    assert weight.dequantize()[:, 0].tolist() == [1] * 4 + [2] * 4
    assert read("awq", awq(), w_bit=4, q_group_size=8, version="GEMM").group == 8


CT, IN_64 = "compressed-tensors", {"group_size": 64}


@pytest.mark.parametrize(
    ("layout", "tensors", "config", "error", "message"),
    [
        ("gguf", {}, {}, ValueError, "layout is 'gguf'"),
        ("gptq", gptq(qzeros=None), {}, ValueError, "qzeros is missing"),
        ("gptq", gptq(), {"bits": 3}, UnsupportedError, "bits is 3"),
        ("gptq", gptq(), {"bits": 8}, ValueError, r"qzeros has shape \[1, 1\]; expected \[1, 2\]"),
        ("gptq", gptq(), IN_64, ValueError, r"scales has shape \[1, 8\]; expected \[2, 8\]"),
        ("gptq", gptq(), {"checkpoint_format": "marlin"}, UnsupportedError, "'marlin'"),
        ("gptq_v2", gptq(), {"checkpoint_format": "gptq"}, UnsupportedError, "'gptq'"),
        ("gptq", gptq(qweight=torch.ones(16, 8).short()), {}, TypeError, "torch.int16"),
        ("gptq", gptq(qweight=[[0]]), {}, TypeError, "qweight is a list"),
        ("gptq", gptq(128, 2, g_idx=filled((128,), 0)), IN_64, ValueError, "64 columns to each"),
        ("gptq", gptq(g_idx=filled((128,), 1)), {}, ValueError, "g_idx does not give"),
        ("gptq", gptq(g_idx=filled((64,), 0)), {}, ValueError, r"g_idx has shape \[64\]"),
        ("awq", awq(), {"version": "GEMV"}, UnsupportedError, "version is 'gemv'"),
        ("awq", gptq(), {}, ValueError, "scales has shape"),
        (
            "fp8",
            ones_in_fp8(256, 8, weight_scale_inv=torch.ones(1, 1)),
            {},
            ValueError,
            r"\[2, 1\]",
        ),
        ("fp8", ones_in_fp8(8, 8), {}, ValueError, "weight_scale_inv is missing"),
        ("fp8", {"weight": torch.ones(8, 8)}, {}, TypeError, "weight has dtype torch.float32"),
        (CT, packed(), {"group_size": 32}, ValueError, r"expected \[8, 4\]"),
        (CT, packed(), {"strategy": "channel"}, ValueError, r"expected \[8, 1\]"),
        (CT, packed(), {"strategy": "tensor_group"}, UnsupportedError, "'tensor_group'"),
        (CT, packed(), {"type": "float"}, UnsupportedError, "'float'"),
        (CT, packed(), {"num_bits": 2}, UnsupportedError, "num_bits is 2"),
        (CT, packed(), IN_64 | {"symmetric": False}, ValueError, "weight_zero_point is missing"),
        (CT, packed(), IN_64 | {"actorder": "group"}, ValueError, "weight_g_idx is missing"),
        (CT, packed(weight_shape=torch.tensor([8, 64])), IN_64, ValueError, r"expected \[8, 8\]"),
        (CT, packed(weight_shape=torch.tensor([8, 124])), IN_64, UnsupportedError, "124 inputs"),
        (CT, packed(), {"config_groups": {}}, ValueError, "0 schemes"),
    ],
)
def test_tensors_that_are_not_the_layouts_are_refused(layout, tensors, config, error, message):
    with pytest.raises(error, match=message):
        read(layout, tensors, **config)


@pytest.mark.parametrize(
    ("shape", "scale", "group", "bias_dtype", "out_dtype"),
    [
        ((2, 3, 512), "token", 128, None, torch.bfloat16),
        ((8, 384), "block128", 128, torch.bfloat16, torch.bfloat16),
        ((1, 576), "token", 0, torch.float32, torch.float32),
        ((5, 640), "block128", 256, torch.float32, torch.bfloat16),
        ((3, 576), "token", 600, None, torch.float32),
        ((128,), "given", 128, None, torch.float16),
    ],
)
def test_linear_fp8_takes_what_rms_norm_fp8_gives(
    device, shape, scale, group, bias_dtype, out_dtype
):
    width = shape[-1]
    dense = (
        torch.randn(272, width) * torch.linspace(1, 8, width) * torch.linspace(1, 4, 272)[:, None]
    )
    weight = treadle.quantize(dense.to(device), "fp8", group=group)
    bias = bias_dtype and 100 * torch.randn(272, device=device).to(bias_dtype)
    scale = torch.tensor([0.02], device=device) if scale == "given" else scale
    q, scale = treadle.rms_norm_fp8(torch.randn(shape, device=device), None, scale=scale)
    x = q.double() * scale.repeat_interleave(width // scale.shape[-1], -1)
    expected = x @ by_formula(weight).T + (0 if bias is None else bias)
    treadle.reset_call_counts()
    out = treadle.linear_fp8(q, scale, weight, bias, out_dtype=out_dtype)
    in_f32 = 1e-5 if device == "cpu" else 1e-3  # Tensor cores keep 14 bits.
    assert_near(out, expected.to(out_dtype), in_f32 if out_dtype == torch.float32 else 6e-3)
    if device == "cuda":
        skip_without_hopper("linear_fp8")
        assert not any("native" in key for key in treadle.call_counts())


def test_linear_fp8_refuses_what_it_cannot_multiply():
    dense, (q, scale) = torch.randn(8, 256), treadle.rms_norm_fp8(torch.randn(3, 256), None)
    weight = treadle.quantize(dense, "fp8")
    for arguments, error, message in [
        ((q, scale, dense), TypeError, "weight is Tensor"),
        ((q, scale, treadle.quantize(dense, "int8")), TypeError, "weight is int8"),
        ((q, scale, treadle.quantize(dense, "fp8", group=64)), ValueError, "group is 64"),
        ((q.float(), scale, weight), TypeError, "q has dtype torch.float32"),
        ((q, 1.0, weight), TypeError, "scale is a float"),
        ((q[:, :128], scale, weight), ValueError, r"q has shape \[3, 128\]"),
        ((q, scale[:2], weight), ValueError, r"scale has shape \[2, 1\]"),
        ((q, scale, weight, torch.ones(1)), ValueError, "bias"),
        ((q, scale, weight, torch.ones(8, requires_grad=True)), RuntimeError, "no gradient"),
    ]:
        with pytest.raises(error, match=message):
            treadle.linear_fp8(*arguments, out_dtype=torch.float32)


def test_both_products_compile_whole(device):
    ordered, weight = (
        with_act_order(device),
        treadle.quantize(torch.randn(256, 128), "fp8").to(device),
    )

    def layers(x):
        q, scale = treadle.rms_norm_fp8(x, None)
        return treadle.linear(treadle.linear_fp8(q, scale, weight, out_dtype=x.dtype), ordered)

    x = torch.randn(3, 128, device=device)
    assert torch.equal(torch.compile(layers, backend="aot_eager", fullgraph=True)(x), layers(x))
