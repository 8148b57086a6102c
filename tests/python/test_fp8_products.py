"""One linear layer in FP8: its three products, and inputs on which other libraries went wrong."""

import pytest
import torch
from fp8_checks import allow_fp8, emulated_linear, rounded
from hypothesis import given
from hypothesis import strategies as st
from oracle import with_gradients
from tiny_models import assert_near

import treadle
from treadle._native import Operator
from treadle._torch import fp8
from treadle._torch.fp8_projection import fp8_projection

BF16, F32 = torch.bfloat16, torch.float32


def ours(x, weight, bias=None):
    return fp8_projection(x, weight, bias, x.dtype, None)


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
    actual, expected = (with_gradients(f, tensors, upstream) for f in (ours, emulated_linear))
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
def test_no_product_takes_the_slow_kernel(dtype):
    treadle.reset_call_counts()
    with allow_fp8("cuda"):
        for shape in (((2, 128), 256, 128), ((3, 47), 656, 272)):
            check_products("cuda", *shape, dtype)
    providers = {key[2] for key in treadle.call_counts() if key[0] == "linear_fp8"}
    assert providers and providers <= {"hopper", "cublas"}


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4096, 4352, 1152), (2560, 1792, 10240)], ids=str)
def test_a_large_product_on_hopper(shape):
    """Several waves and bands, and then a last wave that is split."""
    rows, outputs, inner = shape
    x, weight = (uneven(each, inner).to("cuda", BF16) for each in (rows, outputs))
    with allow_fp8("cuda"):
        factors = *fp8.cast_input(x)[0], *fp8.cast_weights([weight])
        outs = torch.full((2, rows, outputs), torch.nan, device="cuda", dtype=BF16)
        for out in outs:
            Operator("linear_fp8")(*factors, out=out, provider="hopper")
    expected = rounded(x) @ rounded(weight, 128).t()
    # No row may be far off, which a norm over all would hide.
    assert ((outs[0] - expected).norm(dim=1) <= 2**-8 * expected.norm(dim=1)).all()
    assert torch.equal(*outs)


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
    out, *grads = with_gradients(ours, [x, weight], torch.zeros_like(x))
    torch.testing.assert_close(out, x, rtol=1e-6, atol=0)
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("column", [6, 7])
def test_a_loss_scaler_sees_what_is_not_finite(place, column, value):
    x, weight = torch.ones(2, 128, device=place), torch.ones(16, 128, device=place)
    upstream = torch.ones(2, 16, device=place)
    x[1, column] = value
    out, _, grad_weight = with_gradients(ours, [x, weight], upstream)
    assert out[1].isnan().all() and grad_weight[:, column].isnan().all()
    torch.testing.assert_close(out[0], torch.full_like(out[0], 128))

    upstream[1, column] = value
    _, grad_x, grad_weight = with_gradients(ours, [torch.ones_like(x), weight], upstream)
    assert grad_x[1].isnan().all() and grad_weight[column].isnan().all()
    assert grad_x[0].isfinite().all()


def test_a_scale_need_not_be_a_power_of_two(place):
    x, weight = (
        fp8.empty(torch.ones(1, device=place), 128, 128, square) for square in (False, True)
    )
    for factor, scale in ((x, 3), (weight, 1)):
        factor.values.copy_(torch.ones(128, 128))
        factor.scales.fill_(scale)
    assert (fp8.multiply(x, weight, BF16) == 384).all()


def test_joined_layers_keep_their_own_scales(place):
    sizes = [1, 2**-10, 2**-20]
    weights = [torch.full((16, 32), size, dtype=F32, device=place) for size in sizes]
    x = fp8.cast_input(torch.eye(32, device=place))[0]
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


def _outputs(rows, width):
    return {"out": (rows, width), "scale_out": (rows, width // 128)}


_CALLS = {
    "cast_fp8_tiles": {"x": (5, 8), "others": (5, 130), **_outputs(128, 384)},
    "rms_norm_fp8_tiles": {"x": (5, 8), "rstd": (5, 1), **_outputs(128, 128)},
    "rms_norm_gradient_fp8_tiles": {
        **dict.fromkeys(("grad_out", "grad_residual", "x", "grad_x"), (5, 8)),
        "rstd": (5, 1),
        "grad_weight": (8,),
        **_outputs(128, 128),
    },
    "attention_fp8_tiles": {
        **dict.fromkeys(("query", "key", "value", "out"), (2, 5, 3, 64)),
        "fp8_out": (128, 256),
        "scale_out": (128, 2),
    },
    "attention_fp8_tiles_backward": {
        **dict.fromkeys(("query", "key", "value", "out"), (2, 5, 3, 64)),
        **dict.fromkeys(("grad_query", "grad_key", "grad_value", "grad_out"), (2, 5, 3, 64)),
        "lse": (2, 5, 3),
        "transposed": (256, 128),
        "transposed_scale": (2, 1),
    },
    "gated_gradients_fp8_tiles": {
        **dict.fromkeys(("grad_out", "gate", "up"), (5, 8)),
        **_outputs(128, 256),
        "hidden_transposed": (128, 128),
        "hidden_transposed_scale": (1, 1),
    },
    "rotary_gradients_fp8_tiles": {
        **dict.fromkeys(("grad_query", "grad_key", "grad_value", "query", "key"), (5, 32)),
        **dict.fromkeys(("q_weight", "k_weight", "grad_q_weight", "grad_k_weight"), (16,)),
        **dict.fromkeys(("cos", "sin"), (5, 16)),
        **_outputs(128, 384),
    },
}


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        ("cast_fp8_tiles", {"others": (6, 130)}, "an entry of others has shape"),
        ("cast_fp8_tiles", {"others": (130,)}, "an entry of others has"),
        ("cast_fp8_tiles", {"others": (5, 128)}, "out has shape"),
        ("rms_norm_fp8_tiles", {"rstd": None}, "one of rstd and rstd_out"),
        ("rms_norm_fp8_tiles", {"rstd_out": (5, 1)}, "one of rstd and rstd_out"),
        ("rms_norm_fp8_tiles", {"rstd": (4, 1)}, "rstd has shape"),
        ("rms_norm_fp8_tiles", {"scale_out": (1, 1)}, "scale_out has shape"),
        ("rms_norm_fp8_tiles", {"normed": (5, 9)}, "normed has shape"),
        ("rms_norm_gradient_fp8_tiles", {"grad_residual": (4, 8)}, "grad_residual has shape"),
        ("rms_norm_gradient_fp8_tiles", {"rstd": (4, 1)}, "rstd has shape"),
        ("rms_norm_gradient_fp8_tiles", {"grad_weight": (9,)}, "grad_weight has shape"),
        ("rms_norm_gradient_fp8_tiles", {"out": None}, "without out"),
        ("attention_fp8_tiles", {"fp8_out": (128, 192)}, "fp8_out has shape"),
        ("attention_fp8_tiles", {"scale_out": (1, 2)}, "scale_out has shape"),
        ("attention_fp8_tiles", {"key": (2, 5, 2, 64)}, "a multiple of the keys'"),
        ("attention_fp8_tiles_backward", {"transposed": (128, 256)}, "transposed has shape"),
        ("gated_gradients_fp8_tiles", {"grad_up": (5, 9)}, "grad_up has shape"),
        ("gated_gradients_fp8_tiles", {"hidden_transposed": None}, "without hidden_transposed"),
        ("gated_gradients_fp8_tiles", {"hidden_transposed_scale": (2, 1)}, "scale has shape"),
        ("rotary_gradients_fp8_tiles", {"cos": (5, 48), "sin": (5, 48)}, "rows of 16, 32, 64"),
        ("rotary_gradients_fp8_tiles", {"cos": (0, 16), "sin": (0, 16)}, "cos has no rows"),
        ("rotary_gradients_fp8_tiles", {"grad_key": (5, 24), "key": (5, 24)}, "whole heads of 16"),
        ("rotary_gradients_fp8_tiles", {"grad_value": (4, 32)}, "grad_value has shape"),
        ("rotary_gradients_fp8_tiles", {"grad_k_weight": None}, "without grad_k_weight"),
        ("rotary_gradients_fp8_tiles", {"grad_key_out": (5, 32)}, "without grad_query_out"),
        ("rotary_gradients_fp8_tiles", {"key": None}, "without key"),
        ("rotary_gradients_fp8_tiles", {"q_weight": (32,)}, "q_weight has shape"),
    ],
)
def test_a_bad_call_for_tiles_is_refused_and_nothing_is_written(op, changes, message, device):
    def call(shapes):
        for name, shape in shapes.items():
            is_fp8 = name.endswith(("fp8_out", "transposed")) or (
                name == "out" and "attention" not in op
            )
            dtype = torch.float8_e4m3fn if is_fp8 else F32
            tensors[name] = shape and torch.ones(shape, device=device).to(dtype)
        Operator(op)(**{name: [x] if name == "others" else x for name, x in tensors.items()})

    tensors = {}
    call(_CALLS[op])
    with pytest.raises(ValueError, match=message):
        call(_CALLS[op] | changes)
    assert all((each.float() == 1).all() for each in tensors.values() if each is not None)


def test_attention_refuses_a_result_that_is_no_matrix(device):
    heads, out = torch.ones(2, 5, 3, 64, device=device), torch.ones(2, 3, 5, 64, device=device)
    values, scales = fp8.empty(heads, 10, 192)
    with pytest.raises(ValueError, match="out cannot be viewed with a row for each token"):
        Operator("attention_fp8_tiles")(
            heads, heads, heads, out=out.transpose(1, 2), fp8_out=values, scale_out=scales
        )
    assert (out == 1).all()


def _bits(*pairs):
    return [each.contiguous().view(torch.uint8) for pair in pairs for each in pair]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(16384, 1024), (4099, 4096), (3000, 2880), (300, 17408)], ids=str
)
def test_a_large_gradient_of_a_norm(shape):
    """Blocks take several tiles and wait for each other. The last is too wide for that."""
    x, grad, residual = (uneven(*shape).to("cuda", BF16) for _ in range(3))
    weight = torch.randn(shape[1], device="cuda", dtype=BF16)
    exact = [each.double().requires_grad_() for each in (x, weight)]
    rstd = exact[0].square().mean(1, keepdim=True).rsqrt()
    expected = torch.autograd.grad(exact[0] * rstd * exact[1], exact, grad.double())

    def run():
        cast, outputs = fp8.empty_for_gradient(x, shape, fp8.Wanted(True, True))
        grads = torch.empty_like(x), torch.empty_like(weight)
        Operator("rms_norm_gradient_fp8_tiles")(
            grad, residual, x, weight, rstd.detach().float(), *outputs, *grads
        )
        return grads, *cast

    grads, *cast = first = run()
    total = expected[0] + residual
    assert ((grads[0] - total).norm(dim=1) <= 2**-8 * total.norm(dim=1)).all()
    assert_near(grads[1], expected[1].to(BF16), 2**-8)
    assert all(
        map(
            torch.equal, _bits(*cast), _bits(*fp8.cast_gradients(grads[:1], fp8.Wanted(True, True)))
        )
    )
    assert all(map(torch.equal, _bits(*first), _bits(*run())))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4, 2048, 16, 128), (3, 1001, 12, 128)], ids=str)
def test_a_large_attention_writes_what_a_cast_would(shape):
    query, key, value, grad = (torch.randn(shape, device="cuda", dtype=BF16) for _ in range(4))
    inputs = [each.clone().requires_grad_() for each in (query, key, value)]
    expected = treadle.attention(*inputs, causal=True)
    rows = expected.detach().view(-1, shape[2] * 128)
    plain, transposed = fp8.empty(rows, *rows.shape), fp8.empty_transposed_input(rows, *rows.shape)
    out, *grads = (torch.empty_like(query) for _ in range(4))
    shared = query, key, value, *[None] * 4, out, query.new_empty(shape[:3], dtype=F32)
    with allow_fp8("cuda"):
        options = {"causal": True, "provider": "hopper"}
        Operator("attention_fp8_tiles")(*shared, fp8_out=plain[0], scale_out=plain[1], **options)
        Operator("attention_fp8_tiles_backward")(
            grad,
            *shared,
            *grads,
            transposed=transposed[0],
            transposed_scale=transposed[1],
            **options,
        )
    assert torch.equal(out, expected)
    assert all(
        map(torch.equal, _bits(plain, transposed), _bits(*fp8.cast_input(rows, transposed=True)))
    )
    for actual, wanted in zip(grads, torch.autograd.grad(expected, inputs, grad), strict=True):
        assert_near(actual, wanted, 2**-10)
