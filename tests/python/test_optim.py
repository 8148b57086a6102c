"""The optimisers step as torch's do, and exchange checkpoints with them."""

import copy
import io
from pathlib import Path

import pytest
import torch
from oracle import assert_equal
from torch.nn import Parameter

import treadle
from treadle.optim import Adam, AdamW

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
PAIRS = [(AdamW, torch.optim.AdamW), (Adam, torch.optim.Adam)]
# With the default eps, the first steps would keep only the gradients' signs.
SETTINGS = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 0.2}


def make_params(device, dtype=F32, shapes=((3, 5), (), (0, 4), (1031,))):
    generator = torch.Generator().manual_seed(0)
    return [Parameter(torch.randn(s, generator=generator).to(device, dtype)) for s in shapes]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def set_gradients(optimizer, step):
    """Every dtype holds them exactly."""
    for index, param in enumerate(params_of(optimizer)):
        values = (torch.arange(param.numel()) * 5 + 3 * step + index) % 13 / 4 - 1.25
        param.grad = values.view(param.shape).to(param)


def train(optimizer, steps):
    for step in steps:
        set_gradients(optimizer, step)
        optimizer.step()
    return params_of(optimizer)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


@pytest.mark.parametrize("settings", [{}, SETTINGS])
@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_steps_and_state_match_torch(ours, theirs, settings, device):
    optimizers = [cls(make_params(device), **settings) for cls in (ours, theirs)]
    torch.testing.assert_close(*(train(optimizer, range(5)) for optimizer in optimizers))
    states = (optimizer.state_dict()["state"] for optimizer in optimizers)
    torch.testing.assert_close(*states, check_device=False)


def test_groups_a_scheduler_and_missing_gradients(device):
    results = []
    for cls in (AdamW, torch.optim.AdamW):
        params = make_params(device, shapes=[(7,)] * 4)
        groups = [{"params": params[:2]}, {"params": params[2:3], "weight_decay": 0, "eps": 1.0}]
        optimizer = cls(groups, **SETTINGS)
        optimizer.add_param_group({"params": params[3:], "betas": (0.5, 0.6)})
        # It changes beta1 as well as lr.
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2, 0.3], total_steps=7)
        for step in range(6):
            set_gradients(optimizer, step)
            if step % 2:
                params[0].grad = None
            optimizer.step()
            scheduler.step()
        assert [optimizer.state[param]["step"] for param in params] == [3, 6, 6, 6]
        results.append(params)
    torch.testing.assert_close(*results)


def test_thousands_of_tensors_of_mixed_dtypes_take_two_calls(device):
    dtypes = [F32, F16, BF16]
    values = make_params(device, shapes=[(1 + index % 67,) for index in range(2100)])
    params = [Parameter(value.detach().to(dtypes[i % 3])) for i, value in enumerate(values)]
    wide = Parameter(torch.cat([param.detach().float() for param in params]))
    for param in params:
        param.grad = torch.randn_like(param)
    wide.grad = torch.cat([param.grad.float() for param in params])
    optimizer = AdamW(params, **SETTINGS, master_weights=True)
    theirs = torch.optim.AdamW([wide], **SETTINGS)
    treadle.reset_call_counts()
    for _ in range(2):
        optimizer.step()
        theirs.step()
    assert sum(treadle.call_counts().values()) == 2 * 2
    masters = [optimizer.state[param].get("master_param", param) for param in params]
    torch.testing.assert_close(torch.cat(masters), wide)
    assert all(torch.equal(p, m.to(p.dtype)) for p, m in zip(params, masters, strict=True))


def test_master_weights_keep_a_decay_that_rounding_would_lose(device):
    plain, kept = (Parameter(torch.ones(3, dtype=BF16, device=device)) for _ in range(2))
    plain.grad, kept.grad = torch.zeros_like(plain), torch.zeros_like(kept)
    groups = [{"params": [plain]}, {"params": [kept], "master_weights": True}]
    optimizer = AdamW(groups, lr=0.1, weight_decay=0.01)
    for _ in range(1000):
        optimizer.step()
    assert optimizer.state[kept]["master_param"].tolist() == pytest.approx([0.3677] * 3, abs=5e-5)
    assert kept.tolist() == [0.3671875] * 3
    assert plain.tolist() == [1] * 3


@pytest.mark.parametrize("state_dtype", [None, F16, BF16])
def test_the_dtype_of_the_state(state_dtype, device):
    optimizer = AdamW(make_params(device), **SETTINGS, state_dtype=state_dtype)
    expected = train(torch.optim.AdamW(make_params(device), **SETTINGS), range(3))
    # Each of the later steps, of about lr, reads moments that were rounded.
    error = 2 * SETTINGS["lr"] * torch.finfo(state_dtype or F32).eps + 1e-6
    torch.testing.assert_close(train(optimizer, range(3)), expected, rtol=0, atol=error)
    for state in optimizer.state.values():
        assert state["exp_avg"].dtype == (state_dtype or F32)
        assert state["exp_avg_sq"].dtype == (BF16 if state_dtype == BF16 else F32)


def test_any_strides(device):
    results = []
    for cls in (AdamW, torch.optim.AdamW):
        buffer = make_params(device, shapes=[(6, 10)])[0].detach()
        params = [Parameter(buffer[:3].T), Parameter(buffer[3:, 1::2])]
        params.append(Parameter(torch.ones(2, 1, 100, device=device)))
        optimizer = cls(params, **SETTINGS)
        set_gradients(optimizer, 0)
        params[2].grad = params[2].grad.as_strided((2, 1, 100), (100, 1, 1))
        optimizer.step()
        results.append((buffer, params[2]))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("unscale_first", [False, True])
def test_a_gradient_scaler_skips_an_overflow(unscale_first, device):
    results = []
    for cls in (AdamW, torch.optim.AdamW):
        params = make_params(device, shapes=[(5,), (9,)])
        optimizer, scaler = cls(params, **SETTINGS), torch.amp.GradScaler(device, 1024.0)
        for factor in (torch.inf, 1.0, torch.nan, 2.0):
            optimizer.zero_grad()
            scaler.scale(params[0].square().sum() + factor * params[1].sum()).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(params, 1.0)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 256
        assert [optimizer.state[param]["step"] for param in params] == [2, 2]
        results.append(params)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("to_torch", [False, True])
@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_a_checkpoint_moves_to_and_from_torch(ours, theirs, to_torch, device):
    first, second = (ours, theirs) if to_torch else (theirs, ours)
    saver = first(make_params(device), **SETTINGS)
    loader = second(copy.deepcopy(train(saver, range(2))))
    loader.load_state_dict(through_a_file(saver.state_dict()))
    expected = train(theirs(make_params(device), **SETTINGS), range(4))
    torch.testing.assert_close(train(loader, range(2, 4)), expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"master_weights": True},
        {"state_dtype": BF16},
        {"state_dtype": F16, "stochastic_rounding": True},
    ],
)
def test_a_resumed_run_gives_the_same_bits(options, device):
    whole = AdamW(make_params(device, BF16), **SETTINGS, **options)
    resumed = AdamW(copy.deepcopy(train(whole, range(2))), **options)
    # Not through a file: the two must not come to share their state.
    resumed.load_state_dict(whole.state_dict())
    assert_equal(train(resumed, range(2, 4)), train(whole, range(2, 4)))
    assert_equal(resumed.state_dict()["state"], whole.state_dict()["state"])


@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")
def test_a_master_copy_that_torch_has_left_behind_is_not_used():
    ours = AdamW(make_params("cpu", BF16), **SETTINGS, master_weights=True)
    params = train(ours, range(1))
    theirs = torch.optim.AdamW(params)
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    expected = copy.deepcopy(train(theirs, range(1, 3)))
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    ours.param_groups[0]["lr"] = 0.0
    assert_equal(train(ours, range(1)), expected)


def test_a_checkpoint_of_release_0_1_loads(device):
    """The file holds the parameters and the optimiser after the first two steps of this run."""
    saved = torch.load(Path(__file__).parent / "data" / "adamw_0.1.pt", weights_only=True)
    params = [Parameter(param.to(device)) for param in saved["params"]]
    optimizer = AdamW(params, master_weights=True)
    optimizer.load_state_dict(saved["optimizer"])
    train(optimizer, range(2, 4))

    start = [Parameter(torch.linspace(-2, 2, 9)), Parameter(torch.full((2, 3), 0.5))]
    expected = train(torch.optim.AdamW(start, **SETTINGS), range(4))
    actual = [optimizer.state[params[0]]["master_param"], params[1]]
    torch.testing.assert_close(actual, expected, check_device=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state_version": 2}, "version 2; this release reads up to 1"),
        ({"amsgrad": True}, "amsgrad is set"),
        ({"maximize": True}, "maximize is set"),
        ({"params": [0]}, "doesn't match the size"),
    ],
)
def test_a_checkpoint_that_cannot_be_followed_changes_nothing(change, message):
    saver, loader = AdamW(make_params("cpu"), **SETTINGS), AdamW(make_params("cpu"))
    train(saver, range(1))
    saved, before = saver.state_dict(), loader.state_dict()
    saved["param_groups"][0].update(change)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(saved)
    assert loader.state_dict() == before


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lr": -1}, ValueError, "lr is -1"),
        ({"lr": torch.ones(2)}, ValueError, "lr has 2 elements"),
        ({"eps": torch.nan}, ValueError, "eps is nan"),
        ({"weight_decay": -0.5}, ValueError, "weight_decay is -0.5"),
        ({"betas": (0.9, 1.0)}, ValueError, "betas is"),
        ({"state_dtype": torch.int8}, TypeError, "state_dtype is torch.int8"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=f"AdamW: {message}"):
        AdamW(make_params("cpu"), **options)


def test_a_parameter_that_cannot_be_updated_stops_the_whole_step():
    good = Parameter(torch.ones(4))
    wide, sparse = Parameter(torch.ones(4, dtype=torch.float64)), Parameter(torch.ones(4))
    good.grad, wide.grad = torch.ones_like(good), torch.ones_like(wide)
    sparse.grad = torch.ones(4).to_sparse()
    for bad, message in ((wide, "dtype float64"), (sparse, "expected a strided tensor")):
        for groups in ([good, bad], [{"params": [good]}, {"params": [bad]}]):
            optimizer = AdamW(groups)
            with pytest.raises(TypeError, match=message):
                optimizer.step()
            assert good.eq(1).all() and optimizer.state[good]["step"] == 0


def test_a_bad_option_of_a_later_group_stops_the_whole_step(device):
    params = [Parameter(torch.ones(4, device=device)) for _ in range(2)]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = AdamW([{"params": [param]} for param in params])
    optimizer.param_groups[1]["lr"] = -1.0
    with pytest.raises(ValueError, match="lr is -1"):
        optimizer.step()
    optimizer.param_groups[1]["lr"] = 1.0
    assert treadle.explain(optimizer.step).op == "multi_tensor_adam"
    assert all(param.eq(1).all() for param in params)


def test_a_closure_and_autograds_check_of_versions():
    (param,) = make_params("cpu", shapes=[(4,)])
    stale = param.square().sum()

    def closure():
        param.sum().backward()
        return "the loss"

    assert AdamW([param]).step(closure) == "the loss"
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_compiled_step(device):
    torch.compiler.reset()
    eager, traced = (AdamW(make_params(device), **SETTINGS) for _ in range(2))
    traced.step = torch.compile(traced.step, backend="aot_eager")
    assert_equal(train(traced, range(3)), train(eager, range(3)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F32, F16, BF16])
@pytest.mark.parametrize("narrow_state", [False, True])
@pytest.mark.parametrize("master_weights", [False, True])
def test_a_large_step_equals_small_ones(dtype, narrow_state, master_weights):
    """From 2^25 elements on, each block of the kernel takes several chunks."""
    options = {"master_weights": master_weights, "state_dtype": dtype if narrow_state else F32}
    shapes = [(2**24 + 13,), (2**24 + 5000,)]
    together = AdamW(make_params("cuda", dtype, shapes), **SETTINGS, **options)
    apart = [AdamW([each], **SETTINGS, **options) for each in make_params("cuda", dtype, shapes)]
    for _ in range(2):
        for param, alone in zip(params_of(together), apart, strict=True):
            param.grad = params_of(alone)[0].grad = torch.randn_like(param)
            alone.step()
        together.step()
    for param, alone in zip(params_of(together), apart, strict=True):
        assert torch.equal(param, params_of(alone)[0])


@pytest.mark.gpu
def test_a_scaled_step_does_not_wait_for_the_device():
    (param,) = make_params("cuda", shapes=[(9,)])
    optimizer, scaler = AdamW([param]), torch.amp.GradScaler("cuda")
    scaler.scale(param.sum()).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        scaler.step(optimizer)
        scaler.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.state[param]["step"] == 1


@pytest.mark.gpu
def test_a_captured_step_follows_the_gradients_the_step_count_and_lr():
    lr = torch.tensor(0.1, device="cuda")
    captured = AdamW(make_params("cuda"), **SETTINGS | {"lr": lr})
    eager = torch.optim.AdamW(make_params("cuda"), **SETTINGS)
    params, expected = train(captured, range(1)), train(eager, range(1))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    for step in range(1, 4):
        lr.fill_(0.1 / step)
        eager.param_groups[0]["lr"] = 0.1 / step
        for param, twin in zip(params, train(eager, [step]), strict=True):
            param.grad.copy_(twin.grad)
        graph.replay()
    torch.testing.assert_close(params, expected)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_the_first_step_cannot_be_captured():
    optimizer = AdamW(make_params("cuda"))
    set_gradients(optimizer, 0)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="one step"):
        optimizer.step()


@pytest.mark.gpu
def test_parameters_on_two_devices():
    optimizers = [cls(make_params("cpu") + make_params("cuda"), **SETTINGS) for cls in PAIRS[0]]
    torch.testing.assert_close(*(train(optimizer, range(2)) for optimizer in optimizers))


@pytest.mark.gpu
def test_more_elements_than_32_bits_count():
    param = Parameter(torch.ones(2**31 + 8, dtype=BF16, device="cuda"))
    param.grad = torch.ones_like(param)
    AdamW([param], lr=0.1, weight_decay=0, state_dtype=BF16).step()
    assert [bound.item() for bound in param.detach().aminmax()] == [0.8984375] * 2
    del param
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_a_parameter_gets_the_same_bits_in_a_large_call():
    """There a block takes several chunks."""
    sizes = [5 * 2048 + 43, 2**25]
    start, grad = ([torch.randn(n, device="cuda").bfloat16() for n in sizes] for _ in range(2))
    results = []
    for count in (1, 2):
        parameters = [each.clone().requires_grad_() for each in start[:count]]
        optimizer = treadle.optim.AdamW(parameters, 0.1, state_dtype=torch.bfloat16)
        for parameter, own in zip(parameters, grad, strict=False):
            parameter.grad = own
        for _ in range(2):
            optimizer.step()
        results.append(parameters)
    assert torch.equal(results[0][0], results[1][0])
    expected = start[1].float() * (1 - 0.1 * 0.01) ** 2 - 0.2 * grad[1].sign()
    assert ((results[1][1] - expected).abs() > 0.08).float().mean() < 1e-5
