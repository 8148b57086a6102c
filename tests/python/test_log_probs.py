"""What trainers need of `linear_log_probs` and the loss, beyond their formulas."""

import pickle

import pytest
import torch
from oracle import FLOATS, assert_rounds_to, gradients, in_float64

import treadle
from treadle._torch import ignored_rows
from treadle.bench import formulas

VOCABULARY = 1100  # Several slabs.


def head(device, dtype=torch.float32, rows=24, vocabulary=VOCABULARY):
    """Hidden states, a weight, and targets of which every third is ignored."""
    hidden = torch.randn(rows, 16).to(device, dtype).requires_grad_()
    weight = (torch.randn(vocabulary, 16) / 4).to(device, dtype).requires_grad_()
    target = torch.randint(vocabulary, (rows,), device=device)
    target[::3] = -100
    return hidden, weight, target


def results_and_gradients(hidden, weight, target, **options):
    results = treadle.linear_log_probs(hidden, weight, target, **options)
    return *results, *gradients(results, (hidden, weight))


@pytest.mark.parametrize("dtype", FLOATS)
def test_bits_do_not_depend_on_gradients(dtype, device):
    inputs = head(device, dtype, rows=300)
    recorded = treadle.linear_log_probs(*inputs, temperature=0.7)
    with torch.no_grad():
        plain = treadle.linear_log_probs(*inputs, temperature=0.7)
    assert [each.requires_grad for each in recorded] == [True, True, False]
    assert all(map(torch.equal, recorded, plain))


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_nothing_of_an_ignored_row_is_read(dtype, has_bias, device):
    hidden, weight, target = head(device, dtype)
    bias = torch.randn(VOCABULARY).to(device, dtype) if has_bias else None

    def run(filler):
        with torch.no_grad():
            hidden[::3] = filler
        upstream = torch.ones(len(target), device=device)
        upstream[::3] = filler
        results = treadle.linear_log_probs(hidden, weight, target, bias=bias)
        return *results, *torch.autograd.grad(results[:2], (hidden, weight), (upstream, upstream))

    log_prob, entropy, top1, grad_hidden, _ = spoiled = run(torch.nan)
    assert all(map(torch.equal, spoiled, run(1.0)))
    assert not any(each[::3].any() for each in (log_prob, entropy, top1 + 1, grad_hidden))


@pytest.mark.parametrize("kept", [0, 16, 47])
def test_a_large_call_leaves_ignored_rows_out(kept, device, monkeypatch):
    hidden, weight, target = head(device, rows=48)
    target.random_(VOCABULARY)[torch.randperm(48)[kept:]] = -100
    inputs = hidden.view(4, 12, 16).transpose(0, 1), weight, target.view(4, 12).T
    expected = results_and_gradients(*inputs)

    sizes, on_rows = [], ignored_rows.on_rows
    monkeypatch.setattr(ignored_rows, "_LEAST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(
        ignored_rows, "on_rows", lambda *args: sizes.append(len(args[-1])) or on_rows(*args)
    )
    if device == "cpu":
        monkeypatch.setattr(ignored_rows, "_may_wait_for", lambda target: True)
    torch.testing.assert_close(results_and_gradients(*inputs), expected)
    assert sizes == ([] if kept == 47 else [kept])
    with pytest.raises(ValueError, match="target"):
        treadle.linear_log_probs(hidden, weight, target[:-1])


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("provider", [None, "native"])
def test_either_result_alone_has_a_gradient(used, provider, device):
    inputs = head(device)
    wide = in_float64(inputs)
    actual = gradients(treadle.linear_log_probs(*inputs, provider=provider)[used], inputs)
    expected = gradients(formulas.linear_log_probs(*wide)[used], wide)
    for grad, wanted in zip(actual, expected, strict=True):
        assert_rounds_to(grad, wanted)


def test_top1_is_the_first_of_equals(device):
    hidden, weight, target = head(device, torch.bfloat16, vocabulary=9000)
    bias = torch.zeros(9000, device=device)
    bias[[2700, 2703, 3000, 4100, 8999]] = 1
    top1 = treadle.linear_log_probs(hidden * 0, weight, target, bias=bias)[2]
    assert torch.equal(top1, torch.where(target == -100, -1, 2700))


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_a_bias_of_minus_infinity_rules_tokens_out(softcap, device):
    hidden, weight, target = head(device)
    bias = torch.zeros(VOCABULARY, device=device)
    bias[:600] = -torch.inf
    target = torch.where(target == -100, target, target % 500 + 600)
    actual = results_and_gradients(hidden, weight, target, bias=bias, softcap=softcap)
    *wide, wide_bias = in_float64((hidden, weight, target, bias.clamp(min=-1e4)))
    expected = formulas.linear_log_probs(*wide, bias=wide_bias, softcap=softcap)
    for result, wanted in zip(actual, (*expected, *gradients(expected, wide)), strict=True):
        assert_rounds_to(result, wanted)


def test_a_nan_stays_in_its_row(device):
    hidden, weight, target = head(device)
    hidden = hidden.detach()
    hidden[1, 5] = torch.nan
    log_prob, entropy, top1 = treadle.linear_log_probs(hidden, weight, target)
    assert log_prob.isnan().nonzero().tolist() == entropy.isnan().nonzero().tolist() == [[1]]
    assert top1[1] == -1


@pytest.mark.parametrize(("upstream", "size"), [(1e-6, 1024.0), (2.0**20, 2.0**-10)])
def test_float16_gradients_neither_underflow_nor_overflow(upstream, size, device):
    """The logits' gradient is out of f16's range, but the hidden states' is not."""
    hidden, weight, target = head(device, torch.float16)
    inputs = (hidden / size).detach().requires_grad_(), (weight * size).detach(), target
    wide = in_float64(inputs)
    for function, tensors in (treadle.linear_log_probs, inputs), (formulas.linear_log_probs, wide):
        log_prob, entropy, _ = function(*tensors)
        ((log_prob + entropy).sum() * upstream).backward()
    assert_rounds_to(inputs[0].grad, wide[0].grad, roundings=4)


@pytest.mark.gpu
def test_a_graph_replays_with_other_rows_ignored(monkeypatch):
    hidden, weight, target = head("cuda", torch.bfloat16, rows=3000)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        upstream = torch.randn(3000, device="cuda")

        def step():
            results = treadle.linear_log_probs(hidden, weight, target)
            grads = torch.autograd.grad(results[:2], (hidden, weight), (upstream, upstream))
            return [each.detach() for each in (*results, *grads)]

        step()
        with monkeypatch.context() as patch, torch.cuda.graph(graph, stream=stream):
            patch.setattr(ignored_rows, "_LEAST_MULTIPLICATIONS", 0)  # A wait would be an error.
            replayed = step()
        for kept in (5, 3000, 0):
            target.random_(VOCABULARY)[kept:] = -100
            graph.replay()
            assert all(map(torch.equal, replayed, step()))


@pytest.mark.gpu
def test_the_logits_are_never_all_held():
    inputs = head("cuda", torch.bfloat16, rows=8192, vocabulary=131072)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results_and_gradients(*inputs)
    assert torch.cuda.max_memory_allocated() - before < 8192 * 131072 * 2 / 4


def test_the_loss_module_takes_a_bias(device):
    inputs, bias = head(device), torch.randn(VOCABULARY, device=device)
    loss = treadle.nn.LinearCrossEntropyLoss()(*inputs, bias=bias)
    *wide, wide_bias = in_float64((*inputs, bias))
    assert_rounds_to(loss, formulas.linear_cross_entropy(*wide, bias=wide_bias))


def test_a_loss_module_pickled_without_the_later_options_runs():
    module, inputs = treadle.nn.LinearCrossEntropyLoss(), head("cpu")
    del module.label_smoothing, module.z_loss
    loaded = pickle.loads(pickle.dumps(module))
    assert torch.equal(loaded(*inputs), treadle.linear_cross_entropy(*inputs))


def test_one_compiled_graph_serves_any_length(device):
    function = torch.compile(
        treadle.linear_log_probs, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for rows, stance in ((5, "default"), (7, "fail_on_recompile")):
        inputs = head(device, rows=rows)
        with torch.compiler.set_stance(stance):
            results = function(*inputs)
        actual = (*results, *gradients(results, inputs))
        assert all(map(torch.equal, actual, results_and_gradients(*inputs)))


@pytest.mark.parametrize("provider", ["native", "reference"])
def test_top1_is_of_the_logits_where_a_cap_makes_them_equal(provider):
    weight, target = torch.tensor([[100.0], [300], [200]]), torch.tensor([0])
    top1 = treadle.linear_log_probs(torch.ones(1, 1), weight, target, softcap=1, provider=provider)[
        2
    ]
    assert top1.tolist() == [1]
