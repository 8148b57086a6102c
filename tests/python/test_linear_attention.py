"""`gated_delta_rule` and `causal_conv1d`: their states, inputs on which others went wrong, real
sizes, and bad calls."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import gradients, in_float64, on_threads
from tiny_models import relative_error, skip_without_hopper
from torch.utils._python_dispatch import TorchDispatchMode

import treadle
from treadle.bench import formulas
from treadle.bench.linear_attention_peers import convolution_peers, delta_rule_peers

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
# In the 2-norm. A GPU's chunked kernels round the factors of their products to bf16.
TOLERANCE = {F32: 1e-5, F16: 1e-3, BF16: 1.2e-2}


class Layer(NamedTuple):
    """An operator that is called as `function(*of_tokens, *weights, state=..., starts=...)`."""

    function: Callable
    formula: Callable
    of_tokens: list
    weights: list
    state: torch.Tensor

    @property
    def inputs(self):
        return [*self.of_tokens, *self.weights, self.state]

    @property
    def tolerance(self):
        return TOLERANCE[self.of_tokens[0].dtype]

    def __call__(self, rows=slice(None), tokens=slice(None), **options):
        part = (each[rows, tokens] for each in self.of_tokens)
        return self.function(*part, *self.weights, **{"state": self.state[rows], **options})

    def to(self, device):
        of_tokens, weights = ([each.to(device) for each in own] for own in self[2:4])
        return self._replace(of_tokens=of_tokens, weights=weights, state=self.state.to(device))


def delta_rule(batch, length, dtype=F32, *, states=None, width=128, value_width=None, heads=(1, 2)):
    value_width = value_width or width
    query, key = torch.randn(2, batch, length, heads[0], width).to(dtype)
    value = torch.randn(batch, length, heads[1], value_width).to(dtype)
    log_decay, beta = torch.rand(2, batch, length, heads[1])
    return Layer(
        partial(treadle.gated_delta_rule, normalize_qk=True),
        partial(formulas.gated_delta_rule, normalize_qk=True),
        [query, key, value, log_decay / -8, beta.to(dtype)],
        [],
        torch.randn(states or batch, heads[1], width, value_width) / 4,
    )


def convolution(batch, length, dtype=F32, *, states=None, width=264, taps=4):
    return Layer(
        partial(treadle.causal_conv1d, activation="silu"),
        partial(formulas.causal_conv1d, activation="silu"),
        [torch.randn(batch, length, width).to(dtype)],
        [torch.randn(width, taps).to(dtype), torch.randn(width).to(dtype)],
        torch.randn(states or batch, taps - 1, width).to(dtype),
    )


each_layer = pytest.mark.parametrize("make", [delta_rule, convolution])
each_dtype = pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
# The second takes a GPU's chunked kernels.
each_kernel = pytest.mark.parametrize(("width", "dtype"), [(4, F32), (128, BF16)], ids=str)


def offsets(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def with_gradients(function, inputs, differentiate=gradients, **options):
    """The results and then the gradients. The last input is the state."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    results = function(*inputs[:-1], state=inputs[-1], **options)
    return *results, *differentiate(results, inputs)


def gradients_of(loss):
    return lambda results, inputs: torch.autograd.grad(
        loss(*results), inputs, materialize_grads=True
    )


def assert_near(results, expected, tolerance):
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert result.shape == wanted.shape
        error = (result.cpu().double() - wanted.cpu()).norm()
        assert error <= tolerance * wanted.double().norm().cpu(), index


def assert_same_bits(results, expected):
    torch.testing.assert_close(tuple(results), tuple(expected), rtol=0, atol=0)


def assert_follows_formula(layer, differentiate=gradients, **options):
    results = with_gradients(layer.function, layer.inputs, differentiate, **options)
    expected = with_gradients(layer.formula, in_float64(layer.inputs), differentiate, **options)
    assert_near(results, expected, layer.tolerance)
    assert [each.dtype for each in results[2:]] == [each.dtype for each in layer.inputs]


@each_layer
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize("length", [1, 150])
def test_results_and_gradients(make, length, dtype, device):
    assert_follows_formula(make(2, length, dtype).to(device))


@each_layer
@each_dtype
@pytest.mark.parametrize(
    "loss",
    [
        pytest.param(lambda out, _: out.sum(), id="out"),
        pytest.param(lambda _, state: state.sum(), id="state"),
        pytest.param(lambda out, state: out.sum() - state[:, 0].sum(), id="both"),
    ],
)
def test_upstream_gradients_may_be_absent_or_expanded(make, loss, dtype, device):
    assert_follows_formula(make(1, 70, dtype).to(device), gradients_of(loss))


@each_layer
@pytest.mark.parametrize("used", [0, 1])
def test_the_backward_gets_what_tuned_kernels_need(make, used):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "treadle" and "backward" in op.name():
                upstream.extend(each for each in args[:2] if each is not None)
            return op(*args, **(kwargs or {}))

    layer, upstream = make(1, 3, BF16), []
    with Recorder():
        with_gradients(layer.function, layer.inputs, gradients_of(lambda *both: both[used].sum()))
    assert upstream[0].dtype == BF16 and all(each.is_contiguous() for each in upstream)


@each_dtype
@pytest.mark.parametrize("spread", [0.0, 0.1])
def test_keys_that_are_nearly_equal(spread, dtype, device):
    """With little decay and a beta near 1, a chunk's triangular system is at its worst."""
    layer = delta_rule(1, 200, dtype)
    _, key, _, log_decay, beta = layer.of_tokens
    key.copy_(key[:, :1] + spread * key)
    log_decay /= 100
    beta.copy_(1 - beta / 8)
    layer = layer.to(device)
    results = with_gradients(layer.function, layer.inputs)
    expected = with_gradients(layer.formula, in_float64(layer.inputs))
    # Some gradients are small differences of large terms here.
    assert_near(results, expected, 4 * layer.tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("provider", ["hopper", "native"])
@pytest.mark.parametrize("heads", [(2, 2), (4, 12)], ids=["few_heads", "many_heads"])
def test_long_packed_sequences_repeat_their_bits(provider, heads):
    """With many heads a block takes a whole head, and there are more blocks than fit at once."""
    if provider == "hopper":
        skip_without_hopper("gated_delta_rule")
    layer = delta_rule(1, 1000, BF16, states=6, heads=heads).to("cuda")
    starts = offsets("cuda", 3, 450, 450, 514, 515, 900, 990)
    function = partial(layer.function, starts=starts, provider=provider)
    results = with_gradients(function, layer.inputs)
    exact = [each.double() for each in layer.inputs]
    assert_near(results, with_gradients(layer.formula, exact, starts=starts), layer.tolerance)
    for _ in range(5):
        assert_same_bits(with_gradients(function, layer.inputs), results)


def along_one_axis(device, values, beta, width, dtype):
    """Query and key are a unit vector, and only the first channel of the value is set."""
    unit = F.one_hot(torch.zeros(1, len(values), 1, dtype=torch.int64), width).to(device, dtype)
    value = unit * unit.new_tensor(values)[:, None, None]
    log_decay = torch.zeros(1, len(values), 1, device=device)
    return unit, unit.clone(), value, log_decay, log_decay + beta


@each_kernel
def test_no_decay_is_stable(width, dtype, device):
    inputs = along_one_axis(device, [t % 7 for t in range(200)], 1.0, width, dtype)
    assert torch.equal(treadle.gated_delta_rule(*inputs, scale=1.0)[0], inputs[2])


@each_kernel
@pytest.mark.parametrize("padding", [0, 200])
def test_no_state_crosses_a_boundary(padding, width, dtype, device):
    inputs = along_one_axis(device, [8, 8, 8, 0, 0] + [0] * padding, 0.5, width, dtype)
    starts = offsets(device, 0, 3, 5 + padding)
    out, state = treadle.gated_delta_rule(*inputs, scale=1.0, starts=starts)
    assert out[0, :5, 0, 0].tolist() == [4, 6, 7, 0, 0] and out.count_nonzero() == 3
    assert state[:, 0, 0, 0].tolist() == [7, 0] and state.count_nonzero() == 1


@each_kernel
def test_a_first_token_does_not_read_its_slot(width, dtype, device):
    slot = torch.full((1, 1, width, width), torch.nan, device=device)
    inputs = along_one_axis(device, [8], 0.5, width, dtype)
    out, _ = treadle.gated_delta_rule(*inputs, scale=1.0, state_out=slot)
    for result in (out, slot):
        assert result.flatten()[0] == 4 and result.count_nonzero() == 1


def test_no_input_crosses_a_boundary(device):
    x = torch.tensor([1.0, 2, 3, 4, 5], device=device).view(1, 5, 1)
    weight = x.new_tensor([[100, 10, 1]])
    out, state = treadle.causal_conv1d(x, weight, starts=offsets(device, 0, 3, 4, 5))
    assert out.flatten().tolist() == [1, 12, 123, 4, 5]
    assert state.flatten(1).tolist() == [[2, 3], [0, 4], [0, 5]]


@each_layer
@each_dtype
@pytest.mark.parametrize(("first", "end", "length"), [(0, 4, 6), (70, 135, 210)])
def test_tokens_outside_the_offsets_give_zeros(make, first, end, length, dtype, device):
    layer, starts = make(1, length, dtype).to(device), offsets(device, first, end)
    outside = [*range(first), *range(end, length)]
    expected = with_gradients(layer.function, layer.inputs, starts=starts)
    for each in layer.of_tokens:
        each[:, outside] = torch.nan
    out, _ = layer(starts=starts, out=torch.full_like(expected[0], torch.nan))
    results = with_gradients(layer.function, layer.inputs, starts=starts)
    assert_same_bits((out, *results[1:]), expected)
    for of_tokens in (out, *results[2 : 2 + len(layer.of_tokens)]):
        assert not of_tokens[:, outside].any() and of_tokens[:, first:end].any()


@each_layer
@each_dtype
def test_packed_sequences_are_as_each_alone(make, dtype, device):
    starts = [0, 65, 65, 66, 68, 200]
    layer = make(1, 200, dtype, states=5).to(device)
    count = len(layer.of_tokens)

    def each_alone(*inputs, state):
        results = [
            layer.function(
                *(each[:, begin:end] for each in inputs[:count]), *inputs[count:], state=own
            )
            for (begin, end), own in zip(itertools.pairwise(starts), state.split(1), strict=True)
        ]
        outs, states = zip(*results, strict=True)
        return torch.cat(outs, 1), torch.cat(states)

    packed = with_gradients(layer.function, layer.inputs, starts=offsets(device, *starts))
    alone = with_gradients(each_alone, layer.inputs)
    assert_near(packed, alone, layer.tolerance)
    if device == "cpu":
        assert_same_bits(packed[: 2 + count], alone[: 2 + count])


@each_layer
@each_dtype
@pytest.mark.parametrize("split", [0, 2, 64, 99])
def test_the_state_carries_a_sequence_and_its_gradient_across_calls(make, split, dtype, device):
    layer = make(2, 100, dtype).to(device)
    count = len(layer.of_tokens)

    def in_two_calls(*inputs, state):
        outs = []
        for part in zip(*(each.tensor_split([split], 1) for each in inputs[:count]), strict=True):
            out, state = layer.function(*part, *inputs[count:], state=state)
            outs.append(out)
        return torch.cat(outs, 1), state

    results = (with_gradients(each, layer.inputs) for each in (in_two_calls, layer.function))
    assert_near(*results, layer.tolerance)


@each_layer
@each_dtype
@pytest.mark.parametrize("length", [1, 2, 70])
def test_a_state_may_be_updated_in_place_in_a_larger_cache(make, length, dtype, device):
    layer = make(3, length, dtype).to(device)
    cache = torch.stack([layer.state, layer.state], 1)
    own = cache[:, 1]
    results = layer(state=own, state_out=own)
    assert results[1] is own and torch.equal(cache[:, 0], layer.state)
    assert_same_bits(results, layer())


def test_a_large_batch_decodes_as_in_place(device):
    """The CPU writes new states of 16 MiB past its cache."""
    layer = delta_rule(8, 1, heads=(16, 32)).to(device)
    assert_same_bits(layer(), layer(state_out=layer.state))


@each_layer
def test_overwriting_a_state_that_the_backward_needs_is_an_error(make, device):
    layer = make(1, 3).to(device)
    layer.of_tokens[0].requires_grad_()
    out, _ = layer(state=layer.state, state_out=layer.state)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@each_layer
@each_dtype
def test_decoding_continues_a_prefill(make, dtype, device):
    layer = make(2, 70, dtype).to(device)
    out, state = layer(tokens=slice(33))
    steps = [layer(tokens=slice(t, t + 1), state=state, state_out=state)[0] for t in range(33, 70)]
    results = torch.cat([out, *steps], 1), state
    assert_near(results, layer(), 0 if device == "cpu" else layer.tolerance)


@each_layer
@each_dtype
def test_the_cpu_has_the_same_bits_for_any_batch_and_threads(make, dtype):
    layer = make(5, 70, dtype)
    results = [on_threads(count, with_gradients, layer.function, layer.inputs) for count in (1, 2)]
    assert_same_bits(*results)
    for rows in (slice(0, 1), slice(2, 5)):
        assert_same_bits(layer(rows), [each[rows] for each in results[0][:2]])


@each_layer
@each_dtype
def test_the_bits_repeat_with_gradients_on_or_off(make, dtype, device):
    layer = make(2, 130, dtype).to(device)
    first, second = (with_gradients(layer.function, layer.inputs) for _ in range(2))
    assert_same_bits(first, second)
    assert_same_bits(layer(), first[:2])


@each_layer
def test_no_tokens_pass_the_state_on(make, device):
    layer = make(2, 0).to(device)
    for state in (layer.state, None):
        out, last = layer(state=state)
        assert out.numel() == 0 and torch.equal(last, layer.state * (state is not None))
    results = with_gradients(layer.function, layer.inputs, gradients_of(lambda _, s: s.sum()))
    assert results[-1].eq(1).all() and not any(each.any() for each in results[2:-1])


@each_layer
def test_no_sequences_give_zeros(make, device):
    layer = make(1, 3).to(device)
    layer = layer._replace(state=layer.state[:0])
    results = with_gradients(layer.function, layer.inputs, starts=offsets(device, 2))
    assert results[0].numel() > 0 and not any(each.any() for each in results)


@each_layer
def test_numpy_arrays(make):
    layer, starts = make(1, 9, states=2, width=8), offsets("cpu", 0, 4, 9)
    *arrays, state = (each.numpy().copy() for each in layer.inputs)
    out, last = layer.function(*arrays, state=state, starts=starts.numpy(), state_out=state)
    assert type(out) is np.ndarray and last is state
    assert_same_bits(map(torch.from_numpy, (out, last)), layer(starts=starts))


@each_layer
@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
def test_one_compiled_graph_serves_any_length_and_number_of_sequences(make, device):
    torch.compiler.reset()
    function = make(1, 1).function
    compiled = torch.compile(
        lambda *a, **k: function(*a, **k), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for starts, stance in (
        ((0, 1, 2, 3, 4, 11), "default"),
        (range(0, 24, 3), "fail_on_recompile"),
    ):
        inputs = make(1, starts[-1], states=len(starts) - 1, width=16).to(device).inputs
        run = partial(with_gradients, inputs=inputs, starts=offsets(device, *starts))
        with torch.compiler.set_stance(stance):
            assert_same_bits(run(compiled), run(function))


@each_layer
def test_a_compiled_step_updates_its_state_in_place(make, device):
    torch.compiler.reset()
    layer = make(2, 1, width=16).to(device)
    function, expected = layer.function, layer()

    def step(*inputs):
        return function(*inputs[:-1], state=inputs[-1], state_out=inputs[-1])[0]

    out = torch.compile(step, fullgraph=True, backend="aot_eager")(*layer.inputs)
    assert_same_bits((out, layer.state), expected)


@pytest.mark.gpu
@each_layer
def test_a_graph_follows_new_offsets(make):
    layer, starts = make(1, 200, BF16, states=3).to("cuda"), offsets("cuda", 0, 1, 2, 200)
    layer(starts=starts)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = layer(starts=starts)
    starts.copy_(offsets("cuda", 3, 70, 135, 199))
    graph.replay()
    assert_same_bits(results, layer(starts=starts))


lengths = st.lists(st.integers(0, 40), min_size=1, max_size=4)


def packed(device, make, lengths, margins, **sizes):
    starts = list(itertools.accumulate(lengths, initial=margins[0]))
    torch.manual_seed(0)
    layer = make(1, starts[-1] + margins[1], states=len(lengths), **sizes)
    return layer.to(device), offsets(device, *starts)


def total(out, state):
    return out.cos().sum() + state.cos().sum()


@settings(max_examples=15)
@given(lengths, st.tuples(*[st.integers(0, 2)] * 2), *[st.integers(2, 40)] * 2, st.integers(1, 3))
def test_the_delta_rule_of_any_shape(device, lengths, margins, width, value_width, group):
    sizes = {"width": width, "value_width": value_width, "heads": (2, 2 * group)}
    layer, starts = packed(device, delta_rule, lengths, margins, **sizes)
    assert_follows_formula(layer, gradients_of(total), starts=starts, scale=0.5)


@settings(max_examples=25)
@given(lengths, st.tuples(*[st.integers(0, 2)] * 2), st.integers(1, 300), st.integers(1, 8))
def test_the_convolution_of_any_shape(device, lengths, margins, width, taps):
    layer, starts = packed(device, convolution, lengths, margins, width=width, taps=taps)
    assert_follows_formula(layer, gradients_of(total), starts=starts)


def test_the_formulas_are_those_of_transformers():
    pytest.importorskip("transformers")
    for layer, peers in (
        (delta_rule(2, 70, width=16), delta_rule_peers),
        (convolution(2, 9), convolution_peers),
    ):
        inputs = [*layer.of_tokens, *layer.weights[:1]]
        assert relative_error(peers(None)["eager"](*inputs), layer.formula(*inputs)[0]) < 1e-5


def starting_at(*values, dtype=torch.int32):
    return {"starts": torch.tensor(values, dtype=dtype), "state": None}


BAD_SEQUENCES = [
    ({}, starting_at(0, 7), ValueError, "starts"),
    ({}, starting_at(-1, 6), ValueError, "starts"),
    ({}, starting_at(4, 2), ValueError, "starts"),
    ({}, starting_at(), ValueError, "starts is empty"),
    ({}, starting_at([0, 6]), ValueError, "starts has"),
    ({}, starting_at(0, 6, dtype=torch.int64), TypeError, "starts has dtype int64"),
    ({}, {"starts": offsets("cpu", 0, 2, 6)}, ValueError, "state has shape"),
    ({-1: lambda state: state[:, 1:]}, {}, ValueError, "state has shape"),
]
BAD_DELTA_RULES = [
    ({0: lambda query: query[0]}, {}, ValueError, "query has"),
    ({1: lambda key: key[..., 1:]}, {}, ValueError, "key has shape"),
    (dict.fromkeys((0, 1), lambda x: x.repeat(1, 1, 3, 1)), {}, ValueError, "a multiple of"),
    (dict.fromkeys((0, 1), lambda x: x.repeat(1, 1, 1, 65)), {}, ValueError, "from 1 to 512"),
    (dict.fromkeys((0, 1), lambda x: x[..., :0]), {}, ValueError, "from 1 to 512"),
    (dict.fromkeys((0, 1), lambda x: x[:, 1:]), {}, ValueError, "value has shape"),
    ({3: lambda log_decay: log_decay[..., :1]}, {}, ValueError, "log_decay has shape"),
    ({4: lambda beta: beta[..., None]}, {}, ValueError, "beta has shape"),
    ({4: torch.Tensor.double}, {}, TypeError, "beta has dtype float64"),
    ({-1: torch.Tensor.bfloat16}, {}, TypeError, "state has dtype bfloat16"),
    ({}, {"scale": 0}, ValueError, "scale is 0"),
    ({}, {"scale": math.nan}, ValueError, "scale is nan"),
]
BAD_CONVOLUTIONS = [
    ({1: lambda weight: weight[:, None]}, {}, ValueError, "weight has"),
    ({1: lambda weight: weight.T}, {}, ValueError, "weight has shape"),
    ({1: lambda weight: weight.repeat(1, 3)}, {}, ValueError, "from 1 to 8"),
    ({1: lambda weight: weight[:, :0]}, {}, ValueError, "from 1 to 8"),
    ({2: lambda bias: bias[1:]}, {}, ValueError, "bias has shape"),
    ({}, {"activation": "relu"}, ValueError, "activation is 'relu'"),
]


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize(
    ("make", "changes", "options", "error", "message"),
    [(delta_rule, *each) for each in BAD_SEQUENCES + BAD_DELTA_RULES]
    + [(convolution, *each) for each in BAD_SEQUENCES + BAD_CONVOLUTIONS],
)
def test_a_bad_call_writes_nothing(make, changes, options, error, message, needs_grad):
    layer = make(1, 6, width=8)
    out, state_out = map(torch.ones_like, layer())
    inputs = layer.inputs
    inputs[0].requires_grad_(needs_grad)
    for index, change in changes.items():
        inputs[index] = change(inputs[index])
    call = partial(layer.function, *inputs[:-1], **{"state": inputs[-1], **options})
    for outputs in ({}, {"out": out, "state_out": state_out}):
        with pytest.raises(error, match=message):
            call(**outputs)
    assert out.eq(1).all() and state_out.eq(1).all()


@each_layer
def test_packed_sequences_need_a_batch_of_one(make):
    with pytest.raises(ValueError, match="expected a batch of 1 as starts is given"):
        make(2, 3, width=8)(starts=offsets("cpu", 0, 1, 3))


@each_layer
def test_only_the_state_may_be_overwritten(make):
    layer = make(2, 3, width=8, **({"heads": (2, 2)} if make is delta_rule else {}))
    with pytest.raises(ValueError, match="overlaps"):
        layer(out=layer.of_tokens[0])
    cache = torch.cat([layer.state, layer.state])
    with pytest.raises(ValueError, match="overlaps"):
        layer(state=cache[:2], state_out=cache[1:3])
