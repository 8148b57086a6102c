"""Bad input gets an error that names the operator and the argument, and nothing is written."""

import pytest
import torch
from every_operator import EVERY_CASE
from oracle import assert_equal, cos_and_sin

import treadle


class Inputs:
    """Makes tensors, and remembers them."""

    def __init__(self, device):
        self.device, self.made = device, []

    def __call__(self, *shape, dtype=torch.float32, value=7):
        self.made.append((torch.full(shape, value, dtype=dtype, device=self.device), value))
        return self.made[-1][0]

    def ids(self, *shape, value=0, dtype=torch.int64):
        return self(*shape, dtype=dtype, value=value)

    def are_unchanged(self):
        return all(tensor.eq(value).all() for tensor, value in self.made)


def norm_into(x, out):
    treadle.rms_norm(x, None, out=out)


def rotate(t, position=0, width=8, **options):
    treadle.rotary_embedding(t.ids(2, value=position), t(2, 16), t(2, 8), 8, t(4, width), **options)


def rotate_by_axes(t, sections, axes=3, **options):
    treadle.rotary_embedding(
        t.ids(axes, 2), t(2, 16), None, 8, t(4, 8), sections=sections, **options
    )


def attend(t, length=0, heads=4, **options):
    lengths = t.ids(1, value=length, dtype=torch.int32)
    new, caches = (t(1, 2, 8, value=1) for _ in "kv"), (t(1, 2, 3, 8) for _ in "kv")
    treadle.decode_attention(t(1, heads, 8), *new, *caches, lengths, **options)


def loss(t, target=0, **options):
    treadle.linear_cross_entropy(t(2, 8), t(5, 8), t.ids(2, value=target), **options)


def log_probs(t, target=0, **options):
    treadle.linear_log_probs(t(2, 8), t(5, 8), t.ids(2, value=target), **options)


# The start of each message, with a call that deserves it.
BAD_VALUES = {
    r"rms_norm: weight has shape \[4\], expected \[8\]": lambda t: treadle.rms_norm(
        t(2, 8), t(4), out=t(2, 8)
    ),
    r"rms_norm: out has shape \[8, 2\]": lambda t: norm_into(t(2, 8), t(8, 2)),
    r"rms_norm: x has shape \[\], expected 1 or more axes": lambda t: norm_into(t(), t()),
    "rms_norm: x has rank 9; expected at most 8": lambda t: treadle.rms_norm(t(*[1] * 9), None),
    "rms_norm: eps is -1": lambda t: treadle.rms_norm(t(8), None, -1, out=t(8)),
    "rms_norm: weight_offset is nan": lambda t: treadle.rms_norm(
        t(8), None, weight_offset=torch.nan
    ),
    r"rms_norm: rstd_out has shape \[2\]": lambda t: treadle.rms_norm(
        t(2, 8), None, out=t(2, 8), rstd_out=t(2)
    ),
    # While a gradient is recorded, results are computed apart; the rules are the same.
    "add_rms_norm: (residual_)?out overlaps": lambda t: treadle.add_rms_norm(
        t(8).requires_grad_(), t(8), None, out=(out := t(8)), residual_out=out
    ),
    "rms_norm: rstd_out (overlaps|has)": lambda t: treadle.rms_norm(
        t(2, 8).requires_grad_(), None, out=t(2, 8), rstd_out=t(1, 1).expand(2, 1)
    ),
    "linear: out overlaps": lambda t: treadle.linear(x := t(2, 8), t(8, 8).requires_grad_(), out=x),
    "rotary_embedding: (query|key)_out overlaps": lambda t: treadle.rotary_embedding(
        t.ids(2), query := t(2, 8).requires_grad_().clone(), query, 8, t(4, 8)
    ),
    "rms_norm: out overlaps x": lambda t: norm_into((x := t(3, 8))[:2], x[1:]),
    "rms_norm: out has strides that overlap": lambda t: norm_into(t(2, 8), t(8).expand(2, 8)),
    "rms_norm: out has the negative bit": lambda t: norm_into(t(8), t(8)._neg_view()),
    "rms_norm: the tensors are on .* and meta": lambda t: norm_into(t(8).to("meta"), t(8)),
    "swiglu: the tensors are on .* and meta": lambda t: treadle.swiglu(t(8).to("meta"), t(8)),
    "add_rms_norm: out overlaps residual_out": lambda t: treadle.add_rms_norm(
        x := t(8), t(8), None, out=x, residual_out=x
    ),
    "add_rms_norm: residual has shape": lambda t: treadle.add_rms_norm(t(2, 8), t(8), None),
    "gemma_rms_norm: weight is null": lambda t: treadle.gemma_rms_norm(t(8), None),
    "silu_and_mul: x has shape .* even": lambda t: treadle.silu_and_mul(t(2, 7), out=t(2, 3)),
    "silu_and_mul: dim is 2, expected -2 to 1": lambda t: treadle.silu_and_mul(t(2, 8), 2),
    "silu_and_mul: dim is .* 64 bits": lambda t: treadle.silu_and_mul(t(2, 8), 2**64),
    "geglu: approximate is 'erf'": lambda t: treadle.geglu(t(8), t(8), approximate="erf"),
    "swiglu: gate has shape": lambda t: treadle.swiglu(t(2, 8), t(1, 8)),
    "swiglu: limit is -1": lambda t: treadle.swiglu(t(8), t(8), out=t(8), limit=-1),
    "swiglu: limit is nan": lambda t: treadle.swiglu(t(8), t(8), out=t(8), limit=torch.nan),
    "swiglu: alpha_minus_one is inf": lambda t: treadle.swiglu(t(8), t(8), alpha=torch.inf),
    "silu_and_mul: up_offset is nan": lambda t: treadle.silu_and_mul(t(8), up_offset=torch.nan),
    "gated_rms_norm: gate has shape": lambda t: treadle.gated_rms_norm(t(2, 8), t(8), None),
    "gated_rms_norm: weight has shape": lambda t: treadle.gated_rms_norm(t(8), t(8), t(4)),
    "gated_rms_norm: eps is -1": lambda t: treadle.gated_rms_norm(t(8), t(8), None, -1, out=t(8)),
    r"rotary_embedding: sections is \[0, 0, 0\]": lambda t: rotate(t, sections=[0, 0, 0]),
    r"rotary_embedding: sections is \[2, 2\]": lambda t: rotate_by_axes(t, [2, 2]),
    "rotary_embedding: sections are .* add up to 4": lambda t: rotate_by_axes(t, [2, 2, 2]),
    "rotary_embedding: height_section is -1": lambda t: rotate_by_axes(t, [4, -1, 1]),
    "rotary_embedding: sections are given with pre_gathered": lambda t: rotate_by_axes(
        t, [2, 1, 1], pre_gathered=True
    ),
    r"rotary_embedding: positions has shape \[2, 2\], expected \[3, T\]": lambda t: rotate_by_axes(
        t, [2, 1, 1], axes=2
    ),
    "rotary_embedding: interleaved_sections is set without": lambda t: rotate(
        t, interleaved_sections=True
    ),
    "rotary_embedding: cos_sin_cache has shape": lambda t: rotate(t, width=10),
    "rotary_embedding: rotary_dim is 4": lambda t: rotate(t, rotary_dim=4),
    "rotary_embedding: query_out and key_out": lambda t: rotate(t, query_out=t(2, 16)),
    "rotary_embedding: query_out overlaps key": lambda t: treadle.rotary_embedding(
        t.ids(1), q := t(1, 8), k := t(1, 8), 8, t(4, 8), query_out=k, key_out=q
    ),
    "apply_rotary: cos has shape": lambda t: treadle.apply_rotary(
        t(1, 2, 3, 8), t(1, 2, 3, 8), t(1, 4, 8), t(1, 4, 8)
    ),
    "causal_softmax: x has shape .* S <= L": lambda t: treadle.causal_softmax(t(4, 3), out=t(4, 3)),
    "linear: weight has shape": lambda t: treadle.linear(t(2, 8), t(8, 4), out=t(2, 8)),
    "linear: out overlaps x": lambda t: treadle.linear(x := t(8, 8), t(8, 8), out=x),
    "gemm: beta is 1 and c is not given": lambda t: treadle.gemm(
        t(2, 2), t(2, 2), beta=1, out=t(2, 2)
    ),
    "gemm: a has shape .* broadcast": lambda t: treadle.gemm(t(2, 4, 4), t(3, 4, 4)),
    "gemm: a has shape .* 2 or more axes": lambda t: treadle.gemm(t(4), t(4, 4)),
    "linear_cross_entropy: reduction is 'max'": lambda t: loss(t, reduction="max"),
    "linear_cross_entropy: softcap is -1": lambda t: loss(t, softcap=-1),
    "linear_cross_entropy: label_smoothing is 1.5": lambda t: loss(t, label_smoothing=1.5),
    "linear_cross_entropy: z_loss is -1": lambda t: loss(t, z_loss=-1),
    "linear_cross_entropy: bias has shape": lambda t: loss(t, bias=t(4)),
    "linear_log_probs: bias has shape": lambda t: log_probs(t, bias=t(1, 5)),
    "linear_log_probs: softcap is 0": lambda t: log_probs(t, softcap=0),
    "linear_log_probs: softcap / temperature is 1e": lambda t: log_probs(
        t, softcap=1e30, temperature=1e-30
    ),
    "linear_log_probs: temperature is 0": lambda t: log_probs(t, temperature=0),
    "linear_log_probs: temperature is inf": lambda t: log_probs(t, temperature=float("inf")),
    "rms_norm_fp8: x has shape .* 128": lambda t: treadle.rms_norm_fp8(
        t(2, 8), None, residual=t(2, 8), scale="block128"
    ),
    "silu_and_mul_fp8: scale is 'row'": lambda t: treadle.silu_and_mul_fp8(t(8), scale="row"),
    "decode_attention: query has shape .* multiple": lambda t: attend(t, heads=3),
    "decode_attention: scale is 0": lambda t: attend(t, scale=0),
    "argmax: x has shape": lambda t: treadle.argmax(t(2, 0)),
}
BAD_TYPES = {
    "swiglu: limit is of type str": lambda t: treadle.swiglu(t(8), t(8), limit="7"),
    "swiglu: alpha is of type NoneType": lambda t: treadle.swiglu(t(8), t(8), alpha=None),
    "rotary_embedding: time_section is of type float": lambda t: rotate_by_axes(t, [2.0, 1, 1]),
    "rms_norm: x has dtype float64": lambda t: norm_into(t(8, dtype=torch.float64), t(8)),
    "rms_norm: x has dtype torch.bool": lambda t: norm_into(t(8) > 0, t(8)),
    "rms_norm: x is of type list": lambda t: norm_into([1.0] * 8, t(8)),
    "rms_norm: x .* expected a strided tensor": lambda t: norm_into(t(8).to_sparse(), t(8)),
    "rms_norm: eps is of type str": lambda t: treadle.rms_norm(t(8), None, "small", out=t(8)),
    "rms_norm: provider is 0": lambda t: treadle.rms_norm(t(8), None, out=t(8), provider=0),
    "rms_norm: out has dtype .* out_dtype": lambda t: treadle.rms_norm(
        t(8), None, out=t(8), out_dtype=torch.half
    ),
    "add_rms_norm: residual_out has dtype": lambda t: treadle.add_rms_norm(
        t(8), t(8), None, out=t(8), residual_out=t(8, dtype=torch.half)
    ),
    "rms_norm: out_dtype is 'half'": lambda t: treadle.rms_norm(t(8), None, out_dtype="half"),
    "add_rms_norm: out_dtype is 5": lambda t: treadle.add_rms_norm(
        t(8).requires_grad_(), t(8), None, out_dtype=5
    ),
    "apply_rotary: out_dtype is <class 'float'>": lambda t: treadle.apply_rotary(
        t(1, 2, 3, 4), t(1, 2, 3, 4), t(1, 3, 4), t(1, 3, 4), out_dtype=float
    ),
    "qk_norm_rotary: out_dtype is 'half'": lambda t: treadle.qk_norm_rotary(
        t(1, 2, 3, 4), t(1, 2, 3, 4), None, None, t(1, 3, 4), t(1, 3, 4), out_dtype="half"
    ),
    "silu_and_mul: dim is of type float": lambda t: treadle.silu_and_mul(t(8), 0.0),
    "gemm: trans_a is of type str": lambda t: treadle.gemm(t(2, 2), t(2, 2), trans_a="N"),
    "embedding: ids has dtype float32": lambda t: treadle.embedding(t(2), t(9, 8), out=t(2, 8)),
    "rms_norm_fp8: out has dtype": lambda t: treadle.rms_norm_fp8(t(8), None, out=t(8)),
}
OUT_OF_RANGE = {
    "rotary_embedding: positions holds -1": lambda t: rotate(t, -1),
    "rotary_embedding: positions holds 4": lambda t: rotate(t, 4),
    "linear_cross_entropy: target holds 5": lambda t: loss(t, 5),
    "linear_log_probs: target holds 5": lambda t: log_probs(t, 5),
    "embedding: ids holds 9": lambda t: treadle.embedding(t.ids(2, value=9), t(9, 8), out=t(2, 8)),
    "decode_attention: lengths holds 3": lambda t: attend(t, 3),
}


def assert_refused(call, error, message, device):
    inputs = Inputs(device)
    with pytest.raises(error, match=f"^{message}") as caught:
        call(inputs)
    assert "expected" in str(caught.value)
    assert inputs.are_unchanged()


@pytest.mark.parametrize("message", BAD_VALUES)
def test_a_bad_value(message, device):
    assert_refused(BAD_VALUES[message], ValueError, message, device)


@pytest.mark.parametrize("message", BAD_TYPES)
def test_a_bad_type(message, device):
    assert_refused(BAD_TYPES[message], TypeError, message, device)


@pytest.mark.parametrize("message", OUT_OF_RANGE)
def test_an_index_out_of_range_is_an_error_on_the_cpu(message):
    assert_refused(OUT_OF_RANGE[message], ValueError, message, "cpu")


@pytest.mark.gpu
def test_an_index_out_of_range_gives_nan_on_a_device():
    ids, table = torch.tensor([-1, 7, 8], device="cuda"), torch.ones(8, 4, device="cuda")
    query, _ = treadle.rotary_embedding(ids, torch.ones(3, 6, device="cuda"), None, 6, table)
    outside = [True] * 4 + [False] * 2
    assert query.isnan().tolist() == [outside, [False] * 6, outside]
    assert treadle.embedding(ids, table).isnan().tolist() == [[True] * 4, [False] * 4, [True] * 4]
    assert treadle.linear_cross_entropy(table[:3], table, ids).isnan()


def test_what_belongs_to_another_framework():
    tensor, array = torch.ones(8, requires_grad=True), torch.ones(8).numpy()
    with pytest.raises(TypeError, match=r"^rms_norm: weight is a ndarray; expected a torch tensor"):
        treadle.rms_norm(tensor, array)
    with pytest.raises(TypeError, match=r"^rms_norm: out_dtype is torch\.float16; expected"):
        treadle.rms_norm(array, None, out_dtype=torch.half)


@pytest.mark.gpu
def test_mixed_devices():
    with pytest.raises(ValueError, match="weight is on device cpu:0, expected cuda:0 as x is"):
        treadle.rms_norm(torch.ones(8, device="cuda"), torch.ones(8))


# These cases compute on an input before they pass it on.
INDIRECT = ("rotary_embedding-", "swiglu-alternating")


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", [name for name in EVERY_CASE if not name.startswith(INDIRECT)])
def test_any_argument_may_be_anything(name, requires_grad, device):
    """Autograd's route allocates before the operator checks, and must not stumble first."""
    case, op = EVERY_CASE[name], name.partition("-")[0]
    inputs = case.inputs(device, requires_grad=requires_grad)
    message = f"^({op}|{op}_backward|QuantizedWeight): .*expected"
    before = [each.clone() for each in inputs]
    for index, good in enumerate(inputs):
        wrong_dtype = torch.int16 if good.dtype == torch.int8 else torch.int8
        spoilt = [good.new_zeros(good.shape, dtype=wrong_dtype), good.new_zeros([3] * 9)]
        if name != "rotary_embedding" or index > 1:  # That case allocates its outputs itself.
            spoilt += ["text", 1.5, [good]]
        for bad in spoilt:
            with pytest.raises((TypeError, ValueError), match=message):
                case.function(*inputs[:index], bad, *inputs[index + 1 :])
    assert_equal(inputs, before)


@pytest.mark.parametrize("user", ["linear", "linear_fp8", "dequantize"])
@pytest.mark.parametrize(
    "fault",
    [
        {"codes": torch.ones(24, 256)},
        {"scale": torch.ones(24)},
        {"scale": torch.ones(24, 2)},
        {"scale": torch.ones(24, 3), "group": 128},
        {"zero_point": torch.ones(24, 1, dtype=torch.int8)},
        {"group": "whole"},
        {"group": -128},
        {"order": [0]},
    ],
    ids=" ".join,
)
def test_a_quantised_weight_whose_parts_disagree(fault, user):
    q, scale = torch.ones(24, 256).to(torch.float8_e4m3fn), torch.ones(24, 1)
    weight = treadle.QuantizedWeight(**{"codes": q, "scale": scale, **fault})
    call = {
        "linear": lambda: treadle.linear(q.float(), weight),
        "linear_fp8": lambda: treadle.linear_fp8(q, scale, weight, out_dtype=torch.float32),
        "dequantize": weight.dequantize,
    }[user]
    with pytest.raises((TypeError, ValueError), match=r"^\w+: .*expected"):
        call()


def test_freed_storage_is_not_read(device):
    for offset in (0, 8):
        x = torch.ones(16, device=device)
        view = x[offset:]
        x.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="swiglu: x has no storage"):
            treadle.swiglu(view, view)


def test_the_negative_bit_is_honoured(device):
    x = torch.randn(8, device=device)
    assert torch.equal(treadle.swiglu(x._neg_view(), x), treadle.swiglu(-x, x))


def test_fake_and_meta_tensors_get_shapes_and_nothing_runs():
    treadle.reset_call_counts()
    heads, tables = torch.ones(2, 4, 5, 16), cos_and_sin()
    on_meta = [tensor.to("meta") for tensor in (heads, heads, *tables)]
    assert treadle.apply_rotary(*on_meta)[0].is_meta
    with torch._subclasses.FakeTensorMode():
        assert treadle.silu_and_mul(torch.ones(2, 8)).shape == (2, 4)
    assert treadle.call_counts() == {}


def test_a_subclass_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(8)
    result = treadle.swiglu(x.as_subclass(Tagged), x)
    assert type(result) is Tagged and torch.equal(result, treadle.swiglu(x, x))
