import enum
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from oracle import close

import treadle
from treadle.bench import formulas
from treadle.compat import te_fl
from treadle.compat._te_fl import adam


class DType(enum.IntEnum):
    FLOAT32 = 4
    FLOAT16 = 5
    BFLOAT16 = 6
    FLOAT8 = 7


class Quantized(torch.Tensor):
    pass


def gemm(A, transA, B, transB, **given):
    absent = ("D", "quantizer", "output_dtype", "bias", "bias_type", "gelu_in", "workspace")
    unset = ("gelu", "grad", "accumulate", "use_split_accumulator", "workspace_size")
    defaults = dict.fromkeys(absent) | dict.fromkeys(unset, False)
    return te_fl.generic_gemm(A, transA, B, transB, **defaults | given)


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


def quick_gelu(x):
    return x * torch.sigmoid(1.702 * x)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("gelu", tanh_gelu),
        ("geglu", tanh_gelu),
        ("qgelu", quick_gelu),
        ("qgeglu", quick_gelu),
        ("silu", F.silu),
        ("swiglu", F.silu),
    ],
)
def test_an_activation_and_its_gradient(random, name, function):
    x = 3 * random(2, 3, 40).requires_grad_()
    exact = x.detach().double().requires_grad_()
    gate, up = exact.chunk(2, -1) if name.endswith("glu") else (exact, 1)
    expected = function(gate) * up
    close(getattr(te_fl, name)(x, None), expected)
    grad = random(*expected.shape)
    expected.backward(grad.double())
    for upstream in (grad, grad.flatten(0, 1)):
        close(getattr(te_fl, f"d{name}")(upstream, x, None), exact.grad)


@pytest.mark.parametrize("zero_centered", [False, True])
def test_layernorm_and_its_gradients(random, zero_centered):
    x, gamma, beta, dy = random(2, 3, 16) + 2, random(16), random(16), random(2, 3, 16)
    y, mu, rsigma = te_fl.layernorm_fwd(x, gamma, beta, 0.1, None, None, 4, 0, zero_centered)
    exact = [each.double().requires_grad_() for each in (x, gamma, beta)]
    expected = F.layer_norm(exact[0], (16,), exact[1] + zero_centered, exact[2], 0.1)
    close(y, expected)
    close(mu, x.mean(-1))
    grads = te_fl.layernorm_bwd(dy.flatten(0, 1), x, mu, rsigma, gamma, 0, zero_centered)
    for got, wanted in zip(grads, torch.autograd.grad(expected, exact, dy.double()), strict=True):
        close(got, wanted)
    with pytest.raises(ValueError, match=r"bias has shape \(1,\)"):
        te_fl.layernorm_fwd(x, gamma, beta[:1], 0.1, None, None, 4, 0, False)
    with pytest.raises(TypeError, match="ln_out has dtype torch.uint8"):
        te_fl.layernorm_fwd(x, gamma, beta, 0.1, x.byte(), None, 4, 0, False)
    with pytest.raises(TypeError, match="x has dtype torch.int32"):
        te_fl.layernorm_bwd(dy, x.int(), mu, rsigma, gamma, 0, False)


@pytest.mark.parametrize("zero_centered", [False, True])
def test_rmsnorm_and_its_gradients(random, zero_centered):
    x, gamma, dy = random(2, 3, 16), torch.nn.Parameter(random(16)), random(2, 3, 16)
    y, mean, rsigma = te_fl.rmsnorm_fwd(x, gamma, 0.1, None, None, DType.FLOAT32, 0, zero_centered)

    exact = [each.detach().double().requires_grad_() for each in (x, gamma)]
    rstd = formulas.rstd(exact[0], 0.1).squeeze(-1)
    expected = formulas.rms_norm(*exact, 0.1, weight_offset=float(zero_centered))
    close(y, expected)
    close(rsigma, rstd)
    assert mean is None
    dx, dgamma = torch.autograd.grad(expected, exact, dy.double())
    for upstream, saved in ((dy, rsigma), (dy.flatten(0, 1), rsigma.flatten())):
        got = te_fl.rmsnorm_bwd(upstream, x, saved, gamma, 0, zero_centered, 0.1)
        close(got[0], dx)
        close(got[1], dgamma)


@pytest.mark.parametrize(
    ("otype", "dtype"),
    [(DType.FLOAT32, torch.float32), (5, torch.float16), (None, torch.bfloat16)],
)
def test_rmsnorm_writes_the_dtype_asked_for(otype, dtype):
    x = torch.ones(2, 8, dtype=torch.bfloat16)
    y, _, rsigma = te_fl.rmsnorm_fwd(x, x[0] * 3, 0.0, None, None, otype, 0, False)
    torch.testing.assert_close((y, rsigma), (torch.full((2, 8), 3, dtype=dtype), torch.ones(2)))


def test_rmsnorm_writes_into_ln_out():
    x, out = torch.ones(2, 8), torch.zeros(2, 8)
    assert te_fl.rmsnorm_fwd(x, x[0], 0.0, out, None, 4, 0, True)[0] is out
    assert out.eq(2).all()


def test_rmsnorm_bwd_needs_an_rsigma_for_each_row():
    x = torch.ones(2, 8)
    with pytest.raises(ValueError, match=r"rsigma has shape \(3,\)"):
        te_fl.rmsnorm_bwd(x, x, torch.ones(3), x[0], 0, False)


def test_gemm_in_the_three_layouts_of_a_linear_layer(random):
    x, weight, bias, dy = random(2, 3, 8), random(5, 8), random(5), random(2, 3, 5)
    y, *rest = gemm(weight, True, x, False, bias=bias, alpha=2.0)
    close(y, 2 * x.double() @ weight.double().T + bias)
    assert rest == [None, None, None]
    close(gemm(weight, False, dy, False, grad=True)[0], dy.double() @ weight.double())
    dweight, dbias, _, _ = gemm(x, False, dy, True, bias=bias, grad=True)
    close(dweight, torch.einsum("bso,bsi->oi", dy.double(), x.double()))
    close(dbias, dy.sum((0, 1)))


@pytest.mark.parametrize(
    ("accumulate", "beta", "kept"), [(False, None, 0), (True, None, 1), (True, 0.5, 0.5)]
)
def test_gemm_accumulates_16_bit_inputs_into_an_f32_d(random, accumulate, beta, kept):
    x, weight, out = random(2, 3, 8).bfloat16(), random(8, 5).bfloat16(), random(2, 3, 5)
    expected = x.double() @ weight.double() + kept * out
    assert gemm(weight, False, x, False, D=out, accumulate=accumulate, beta=beta)[0] is out
    close(out, expected)


def test_gemm_writes_the_dtype_asked_for():
    ones = torch.ones(4, 4, dtype=torch.bfloat16)
    out = gemm(ones, True, ones, False, output_dtype=DType.FLOAT32)[0]
    torch.testing.assert_close(out, torch.full((4, 4), 4.0))


def test_gemm_with_gelu_and_with_its_derivative(random):
    x, weight, bias = random(2, 3, 8), random(5, 8), random(5)
    y, _, gelu_input, _ = gemm(weight, True, x, False, bias=bias, gelu=True)
    before = (x.double() @ weight.double().T + bias).requires_grad_()
    after = F.gelu(before, approximate="tanh")
    close(gelu_input, before)
    close(y, after)

    next_weight, dy = random(4, 5), random(2, 3, 4)
    got = gemm(next_weight, False, dy, False, gelu=True, gelu_in=gelu_input, grad=True)[0]
    close(got, torch.autograd.grad(after, before, dy.double() @ next_weight.double())[0])


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"quantizer": object()}, NotImplementedError, "quantizer"),
        ({"comm_overlap": object()}, NotImplementedError, "communication"),
        ({"D": None, "output_dtype": DType.FLOAT8}, NotImplementedError, "dtype"),
        ({"D": torch.ones(4, 4).as_subclass(Quantized)}, NotImplementedError, "Quantized"),
        ({"beta": 1.0}, ValueError, "beta is 1.0"),
        ({"D": None, "accumulate": True}, ValueError, "beta is 1.0"),
        ({"D": torch.ones(2, 8)}, ValueError, r"D has shape \(2, 8\)"),
        ({"gelu": True, "grad": True}, ValueError, "gelu_in is None"),
        ({"gelu": True, "gelu_in": torch.ones(4, 3)}, ValueError, "gelu_in has shape"),
    ],
)
def test_gemm_refuses_before_it_writes(given, error, message):
    ones, out = torch.ones(4, 4), torch.zeros(4, 4)
    with pytest.raises(error, match=message):
        gemm(ones, True, ones, False, **{"D": out} | given)
    assert not out.any()


def test_a_quantizer_is_left_to_the_host():
    x = torch.ones(2, 8)
    with pytest.raises(NotImplementedError):
        te_fl.gelu(x, object())
    with pytest.raises(NotImplementedError):
        te_fl.rmsnorm_fwd(x, x[0], 0.1, None, object(), 4, 0, False)


@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize("bias_correction", [0, 1])
@pytest.mark.parametrize("masters", [False, True])
def test_adam(random, device, mode, bias_correction, masters):
    shapes = [(3, 5), (7,)]
    grads, weights, means, squares = ([random(*shape) for shape in shapes] for _ in range(4))
    squares = [each.square() for each in squares]
    expected = []
    for g, p, m, v in zip(grads, weights, means, squares, strict=True):
        g = g.double() + (0.3 * p if mode == 0 else 0)
        m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g * g
        c1, c2 = (1 - 0.8**3, 1 - 0.9**3) if bias_correction else (1, 1)
        update = (m / c1) / ((v / c2).sqrt() + 1e-3) + (0.3 * p if mode == 1 else 0)
        expected += [p - 0.1 * update, m, v]

    params = [each.bfloat16() for each in weights] if masters else weights
    lists = [grads, params, means, squares, *([weights] if masters else [])]
    go = torch.zeros(1, dtype=torch.int32, device=device)
    te_fl.multi_tensor_adam()(2048, go, lists, 0.1, 0.8, 0.9, 1e-3, 3, mode, bias_correction, 0.3)
    got = [each for state in zip(weights, means, squares, strict=True) for each in state]
    for tensor, wanted in zip(got, expected, strict=True):
        close(tensor, wanted)
    assert all(torch.equal(p, w.to(p.dtype)) for p, w in zip(params, weights, strict=True))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.bool])
def test_adam_skips_on_the_noop_flag(device, dtype):
    state = torch.ones(4, 8, device=device)
    flag = torch.ones(1, dtype=dtype, device=device)
    te_fl.multi_tensor_adam(2048, flag, [[each] for each in state], 0.1, 0.8, 0.9, 0, 1, 1, 1, 0)
    assert state.eq(1).all()


ADAM = 0.8, 0.9, 1e-3


def adam_lists(random):
    """[g, p, m, v] of two tensors, and a copy."""
    states = [random(4, 3, 5), random(4, 700)]
    for state in states:
        state[3].square_()
    copies = [state.clone() for state in states]
    return ([list(each) for each in zip(*both, strict=True)] for both in (states, copies))


@pytest.mark.parametrize("skips", [False, True, None])
@pytest.mark.parametrize("masters", [False, True])
def test_capturable_adam_unscales_and_takes_the_plain_step(random, device, masters, skips):
    lists, expected = adam_lists(random)
    if not skips:
        expected[0] = [grad / 4 for grad in expected[0]]
        te_fl.multi_tensor_adam(2048, None, expected, 0.1, *ADAM, 3, 1, 1, 0.3)
    step = torch.tensor([3], dtype=torch.int32, device=device)
    flag = None if skips is None else torch.full_like(step, skips)
    lr, inv_scale = torch.tensor(0.1, device=device), torch.tensor([0.25], device=device)
    function, given = te_fl.multi_tensor_adam_capturable, lists
    if masters:
        function = te_fl.multi_tensor_adam_capturable_master
        given = [lists[0], [each.bfloat16() for each in lists[1]], *lists[2:], lists[1]]
    function(2048, flag, given, lr, *ADAM, step, 1, 1, 0.3, inv_scale)
    torch.testing.assert_close(lists, expected)
    assert step.item() == 3


def test_adam_keeps_a_masters_low_bits_in_the_remainder(random):
    lists, expected = adam_lists(random)
    lists[1] = [each.bfloat16() for each in lists[1]]
    expected[1] = [each.float() for each in lists[1]]
    lists.append([torch.zeros_like(each, dtype=torch.int16) for each in lists[1]])
    for step in (1, 2, 3):
        te_fl.multi_tensor_adam(2048, None, expected, 0.01, *ADAM, step, 1, 1, 0.3)
        te_fl.multi_tensor_adam_param_remainder(2048, None, lists, 0.01, *ADAM, step, 1, 1, 0.3)
    for param, remainder, master in zip(lists[1], lists[4], expected[1], strict=True):
        torch.testing.assert_close(param.float(), master, rtol=2**-8, atol=0)
        joined = (param.float().view(torch.int32) + remainder).view(torch.float32)
        torch.testing.assert_close(joined, master, rtol=1e-6, atol=1e-7)

    lists[4][1], before = lists[4][1].int(), lists[1][0].clone()
    with pytest.raises(ValueError, match="expected bfloat16 and int16"):
        te_fl.multi_tensor_adam_param_remainder(2048, None, lists, 1.0, *ADAM, 4, 1, 1, 0.3)
    assert torch.equal(lists[1][0], before)


@pytest.mark.parametrize(("count", "mode", "message"), [(3, 1, "3 lists"), (4, 2, "mode is 2")])
def test_adam_refuses(count, mode, message):
    lists = [[torch.ones(2)] for _ in range(count)]
    with pytest.raises(ValueError, match=message):
        te_fl.multi_tensor_adam(2048, None, lists, 0.1, 0.8, 0.9, 0, 1, mode, 1, 0)


def test_adam_keeps_16_bit_moments_sound(device):
    def step(second, gradient, number):
        lists = [[torch.full_like(first, gradient)], [param], [first], [second]]
        te_fl.multi_tensor_adam(2048, None, lists, 0.0, 0.9, 0.999, 1e-8, number, 1, 1, 0.0)

    param, first = torch.zeros(2, 4096, device=device)
    second = torch.ones(4096, dtype=torch.bfloat16, device=device)
    for number in range(1, 101):
        step(second, 0.0, number)
    assert second.double().mean().item() == pytest.approx(0.999**100, rel=0.005)
    with pytest.warns(UserWarning, match="v is float16"):
        step(second.half(), 1.0, 101)


def test_adam_warns_where_16_bit_moments_are_rounded_to_nearest(monkeypatch):
    monkeypatch.setattr(adam, "rounds_stochastically", lambda _: False)
    lists = [[tensor] for tensor in torch.ones(4, 8, dtype=torch.bfloat16)]
    with pytest.warns(UserWarning, match="rounds 16-bit moments to nearest"):
        te_fl.multi_tensor_adam(2048, None, lists, 0.1, 0.9, 0.999, 1e-8, 1, 1, 1, 0.0)


def test_register(monkeypatch):
    host = types.SimpleNamespace(OpImpl=dict, BackendImplKind=types.SimpleNamespace(VENDOR="kind"))
    monkeypatch.setitem(sys.modules, "transformer_engine.plugin.core", host)
    registered = []
    te_fl.register(types.SimpleNamespace(register_many=registered.extend))
    priorities = {each["op_name"]: each.pop("priority") for each in registered}
    assert priorities.keys() == set(te_fl.__all__) - {"register", "set_policy"}
    later = dict.fromkeys(
        ("layernorm_fwd", "layernorm_bwd", "multi_tensor_adam_param_remainder"), 90
    )
    assert priorities == dict.fromkeys(priorities, 110) | later
    common = {"impl_id": "vendor.treadle", "kind": "kind", "vendor": "treadle"}
    assert registered == [
        {"op_name": name, "fn": getattr(te_fl, name), **common} for name in priorities
    ]


@pytest.fixture
def translated(monkeypatch):
    """Sets the policy, and returns those of Treadle's settings that it used."""
    set_policy = treadle.set_policy

    def translate(config):
        used = {}
        monkeypatch.setattr(treadle, "set_policy", lambda **given: used.update(given))
        te_fl.set_policy(config)
        set_policy(**used)
        return {name: value for name, value in used.items() if value}

    yield translate
    set_policy()


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({"learning_rate": 0.1}, {}),
        (
            {
                "te_fl_prefer": "vendor",
                "te_fl_per_op": "rmsnorm_fwd=vendor:ascend|flagos",
                "te_fl_allow_vendors": "ascend",
                "te_fl_deny_vendors": "nvidia",
            },
            {
                "prefer": "vendor",
                "per_op": "rms_norm=vendor:ascend|generated|native",
                "allow_vendors": "ascend",
                "deny_vendors": "nvidia",
            },
        ),
        (
            {"te_fl_per_op": " generic_gemm = impl:vendor.cuda | reference; gelu=flagos;"},
            {"per_op": "geglu=generated|native;gemm=vendor:nvidia|reference"},
        ),
        ({"te_fl_per_op": "rmsnorm_fwd=vendor:treadle|flagos"}, {}),
        ({"te_fl_per_op": "swiglu=reference"}, {"per_op": "silu_and_mul=reference"}),
        (
            {"te_fl_per_op": {"rmsnorm_bwd": ["reference", "vendor:treadle"]}},
            {"per_op": "rms_norm_backward=reference|native|vendor|generated"},
        ),
        ({"te_fl_allow_vendors": ["treadle", "CUDA"]}, {"allow_vendors": "nvidia"}),
        ({"te_fl_allow_vendors": "treadle"}, {"deny_vendors": "ascend,intel,nvidia"}),
    ],
)
def test_set_policy_translates(translated, config, settings):
    assert translated(config) == translated(types.SimpleNamespace(**config)) == settings


def test_preferring_flagos_puts_generated_and_native_first(translated):
    settings = translated({"te_fl_prefer": "flagos"})
    assert settings["prefer"] == "generated"
    assert "rms_norm=generated|native|vendor|reference" in settings["per_op"].split(";")


def test_the_policy_decides_what_runs(translated):
    translated({"te_fl_per_op": "rmsnorm_fwd=reference"})
    treadle.reset_call_counts()
    te_fl.rmsnorm_fwd(torch.ones(2, 8), torch.ones(8), 0.1, None, None, 4, 0, False)
    assert treadle.call_counts() == {("rms_norm", "cpu", "reference"): 1}


def test_the_hosts_other_names_are_passed_over_with_a_warning(translated):
    config = {"te_fl_per_op": "layernorm_fwd=flagos;gelu=reference", "te_fl_deny_vendors": "metax"}
    with pytest.warns(UserWarning, match="layernorm_fwd, metax"):
        assert translated(config) == {"per_op": "geglu=reference"}


@pytest.mark.parametrize(
    "config", [{"te_fl_prefer": "fast"}, {"te_fl_per_op": "gelu=fast"}, {"te_fl_per_op": "fast"}]
)
def test_set_policy_refuses(config):
    with pytest.raises(ValueError, match="'fast'; expected"):
        te_fl.set_policy(config)
