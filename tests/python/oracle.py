"""Small calls of each differentiable operator, to compare with its formula in float64.

An operator whose inputs `treadle.bench.cases` describes gets its plain case from there. The cases
written here add options, inputs that get no gradient, and allowance for further roundings.
"""

import subprocess
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

import treadle
from treadle.bench import formulas
from treadle.bench.cases import DIFFERENTIABLE

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def assert_rounds_to(actual, expected, roundings=1):
    """`actual` is the float64 `expected`, but for float32 arithmetic and its own rounding.

    Each further rounding is of an intermediate value, and so is relative to the largest.
    """
    expected = expected.detach().cpu()
    if not actual.is_floating_point():
        assert torch.equal(actual.cpu(), expected)
        return
    half_ulp = torch.finfo(actual.dtype).eps / 2
    largest = expected.abs().max().item() if expected.numel() else 0
    atol = (4e-6 + (roundings - 1) * half_ulp) * largest + 1e-7
    torch.testing.assert_close(actual.detach().cpu().double(), expected, rtol=half_ulp, atol=atol)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def close(got, expected):
    torch.testing.assert_close(got.double(), expected.double(), rtol=1e-5, atol=1e-5)


def as_tuple(results):
    return tuple(r for r in results if r is not None) if isinstance(results, tuple) else (results,)


def on_threads(count, function, *arguments):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return function(*arguments)
    finally:
        torch.set_num_threads(before)


def run_python(code, timeout=300, **options):
    """Runs the code in a fresh process, and returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@dataclass
class Case:
    function: Callable
    formula: Callable
    # The shapes of the inputs that have the call's dtype, and get any gradient.
    shapes: list
    # Makes the inputs that follow, and get none.
    constants: Callable = tuple
    # How many times a value is rounded to the inputs' dtype on its way to a result.
    roundings: int = 1
    has_gradient: bool = True

    def inputs(self, device, dtype=torch.float32, requires_grad=False):
        variables = [torch.randn(shape).to(device, dtype) for shape in self.shapes]
        constants = [constant.to(device) for constant in self.constants()]
        requires_grad = requires_grad and self.has_gradient
        return [variable.requires_grad_(requires_grad) for variable in variables] + constants

    def results_and_gradients(self, inputs):
        """Of copies, since some operators update an input."""
        results = as_tuple(self.function(*[each.clone() for each in inputs]))
        return results + gradients(results, inputs)


def in_float64(tensors):
    return [
        t.detach().cpu().double().requires_grad_(t.requires_grad)
        if t.is_floating_point()
        else t.cpu()
        for t in tensors
    ]


def cos_and_sin(batch=2, tokens=5, width=16):
    angles = torch.randn(batch, tokens, width // 2).repeat(1, 1, 2)
    return angles.cos(), angles.sin()


def _positions_and_cache(*shape):
    return lambda: (torch.randint(9, shape), torch.randn(9, 8))


def _target():
    return (torch.tensor([[3, -100, 0], [36, 7, 7]]),)


def _case(op, shapes, constants=tuple, *, roundings=1, call=None, **options):
    """The operator and its formula, with the same options.

    `call(function, *inputs)` calls either one, where the inputs are not its leading arguments.
    """
    function = getattr(treadle if hasattr(treadle, op) else treadle.nn, op)
    pair = [partial(each, **options) for each in (function, getattr(formulas, op))]
    if call:
        pair = [partial(call, each) for each in pair]
    return Case(*pair, shapes, constants, roundings)


def _rotate_into_new_tensors(query, key, positions, cache):
    outputs = {"query_out": torch.empty_like(query), "key_out": torch.empty_like(key)}
    return treadle.rotary_embedding(positions, query, key, 16, cache, **outputs)


def _loss_case(**options):
    # The logits, and their gradient, are rounded to the inputs' dtype.
    return _case("linear_cross_entropy", [(2, 3, 8), (37, 8)], _target, roundings=9, **options)


def _biased_head_case(op, **options):
    def call(function, hidden, weight, bias, target):
        return function(hidden, weight, target, bias=bias)

    return _case(op, [(2, 3, 8), (37, 8), (37,)], _target, call=call, roundings=9, **options)


def _attention_with_sinks(attention, query, key, value, sinks, key_spans):
    return attention(query, key, value, sinks=sinks, key_spans=key_spans)


def _packed_attention(attention, query, key, value, query_starts, key_starts):
    return attention(query, key, value, query_starts=query_starts, key_starts=key_starts)


def _route_case(*bias, **options):
    def call(route, logits, *given):
        weights, _ = route(logits, 3, bias=given[0] if given else None)
        return weights.to(logits) if torch.is_tensor(logits) else weights.astype(logits.dtype)

    constants = partial(map, torch.tensor, bias)
    return _case("route", [(5, 8)], constants, call=call, roundings=3, **options)


def _experts_case(shapes, call, **options):
    """The second of four experts has no token, and two choices are no expert."""
    ids = [[0, 2], [3, -1], [2, 0], [4, 3], [0, 3]]
    shapes = [(5, 16), (5, 2), *shapes]
    return _case("experts", shapes, int32_tensors(ids), call=call, roundings=9, **options)


def _plain_experts(experts, x, weights, gate_up, down, ids):
    return experts(x, weights, ids, gate_up, down)


def _transposed_experts(experts, x, weights, gate_up, down, gate_up_bias, down_bias, ids):
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    # Some tests pass what is no array, for the operator to refuse.
    matrices = (
        each.swapaxes(1, 2) if hasattr(each, "swapaxes") else each for each in (gate_up, down)
    )
    return experts(x, weights, ids, *matrices, **biases)


def _packed_delta_rule(rule, query, key, value, log_decay, beta, state, starts):
    return rule(query, key, value, log_decay, beta, state=state, starts=starts)


def _packed_convolution(convolve, x, weight, bias, state, starts):
    return convolve(x, weight, bias, state=state, starts=starts)


def int32_tensors(*lists):
    return lambda: [torch.tensor(each, dtype=torch.int32) for each in lists]


ROWS = (2, 3, 40)
HEADS = [(2, 4, 5, 16), (2, 2, 5, 16)]
QKV = [(2, 5, 4, 16), (2, 7, 2, 16), (2, 7, 2, 8)]
DELTA_RULE = [(2, 5, 2, 16), (2, 5, 2, 16), (2, 5, 4, 8), (2, 5, 4), (2, 5, 4)]
OVER_LOGITS = ("linear_cross_entropy", "linear_log_probs")
NORM_OPTIONS = {"eps": 0.25, "weight_offset": 0.5}
# No dtype holds this limit: PyTorch's releases differ on the gradient exactly there.
SILU_OPTIONS = {"limit": 0.7, "alpha": 1.702, "up_offset": 1.0}

# A case is named OPERATOR, or OPERATOR-VARIANT.
CASES = {
    op: _case(op, entry.inputs(entry.family.example), **entry.options)
    for op, entry in DIFFERENTIABLE.items()
    if entry.inputs
} | {
    "rms_norm-no_weight": _case("rms_norm", [ROWS], weight=None),
    "rms_norm-options": _case("rms_norm", [ROWS, (40,)], **NORM_OPTIONS),
    "add_rms_norm": _case("add_rms_norm", [ROWS, ROWS, (40,)], roundings=3, **NORM_OPTIONS),
    "gemma_rms_norm": Case(
        partial(treadle.gemma_rms_norm, eps=0.25),
        lambda x, w: (formulas.gemma_rms_norm(x, w, 0.25), formulas.rstd(x, 0.25).detach()),
        [ROWS, (40,)],
    ),
    "silu_and_mul-dim": _case("silu_and_mul", [ROWS], dim=0),
    "gated_rms_norm-no_weight": _case("gated_rms_norm", [ROWS, ROWS], weight=None, eps=0.25),
    "silu_and_mul-options": _case("silu_and_mul", [ROWS], **SILU_OPTIONS),
    "swiglu-options": _case("swiglu", [ROWS, ROWS], **SILU_OPTIONS),
    "swiglu-alternating": _case(
        "swiglu",
        [(2, 3, 80)],
        call=lambda swiglu, x: swiglu(x[..., 1::2], x[..., ::2]),
        **SILU_OPTIONS,
    ),
    "gelu_and_mul-exact": _case("gelu_and_mul", [ROWS], dim=0, approximate="none"),
    "geglu-exact": _case("geglu", [ROWS, ROWS], approximate="none"),
    "rotary_embedding": Case(
        _rotate_into_new_tensors,
        lambda q, k, positions, cache: formulas.rotary_embedding(positions, q, k, 16, cache),
        [(2, 5, 48), (2, 5, 2, 16)],
        _positions_and_cache(2, 5),
    ),
    "rotary_embedding-in_place": _case(
        "rotary_embedding",
        [(5, 48)],
        _positions_and_cache(5),
        call=lambda rotate, q, positions, cache: rotate(positions, q * 1, None, 16, cache),
        is_neox=False,
        inverse=True,
    ),
    **{
        f"rotary_embedding-{name}": _case(
            "rotary_embedding",
            [(2, 5, 48)],
            _positions_and_cache(3, 2, 5),
            call=lambda rotate, q, positions, cache: rotate(positions, q * 1, None, 16, cache),
            sections=(2, 1, 1),
            interleaved_sections=name != "sections",
        )
        for name in ("sections", "interleaved_sections")
    },
    "apply_rotary": _case("apply_rotary", HEADS, cos_and_sin),
    "apply_rotary-interleaved": _case(
        "apply_rotary", HEADS, partial(cos_and_sin, 2, 5, 8), interleaved=True
    ),
    "qk_norm_rotary-interleaved": _case(
        "qk_norm_rotary", [*HEADS, (16,), (16,)], cos_and_sin, roundings=3, interleaved=True
    ),
    "qk_norm_rotary": _case(
        "qk_norm_rotary",
        [*HEADS, (16,), (16,)],
        partial(cos_and_sin, 1, 5, 8),
        roundings=3,
        **NORM_OPTIONS,
    ),
    "causal_softmax": _case("causal_softmax", [(2, 5, 9)], roundings=3, scale=0.5),
    # The weights may be rounded to the inputs' dtype, and the backward reads the rounded result.
    "attention": _case("attention", QKV, roundings=4, causal=True),
    "attention-options": _case(
        "attention",
        [*QKV, (4,)],
        int32_tensors([[0, 6], [3, 7]]),
        call=_attention_with_sinks,
        roundings=4,
        causal=True,
        window=3,
        scale=0.3,
        softcap=2.0,
    ),
    "attention-packed": _case(
        "attention",
        [shape[1:] for shape in QKV],
        int32_tensors([0, 3, 3, 4], [0, 2, 3, 7]),
        call=_packed_attention,
        roundings=4,
    ),
    "route": _route_case(),
    "route-as_scored": _route_case(renormalize=False, scale=2.5),
    "route-groups": _route_case([0.0, 2.0] + [0.0] * 6, score="sigmoid", groups=4, top_groups=2),
    "experts": _experts_case([(4, 48, 16), (4, 16, 24)], _plain_experts),
    "experts-gelu": _experts_case([(4, 48, 16), (4, 16, 24)], _plain_experts, activation="gelu"),
    "experts-options": _experts_case(
        [(4, 16, 48), (4, 24, 16), (4, 48), (4, 16)],
        _transposed_experts,
        interleaved=True,
        alpha=1.702,
        up_offset=1.0,
    ),
    "gated_delta_rule": _case("gated_delta_rule", DELTA_RULE, normalize_qk=True),
    "gated_delta_rule-packed": _case(
        "gated_delta_rule",
        [(1, *shape[1:]) for shape in DELTA_RULE],
        lambda: [torch.randn(3, 4, 16, 8), *int32_tensors([0, 3, 3, 4])()],
        call=_packed_delta_rule,
        normalize_qk=True,
        scale=0.3,
    ),
    "causal_conv1d": _case("causal_conv1d", [ROWS, (40, 4)]),
    "causal_conv1d-packed": _case(
        "causal_conv1d",
        [(1, 7, 40), (40, 3), (40,), (3, 2, 40)],
        int32_tensors([1, 5, 5, 6]),
        call=_packed_convolution,
        activation="silu",
    ),
    "linear": _case("linear", [ROWS, (24, 40), (24,)]),
    "linear-vector": _case("linear", [(40,), (24, 40)]),
    "gemm": _case(
        "gemm",
        [(2, 1, 5, 8), (3, 7, 8), (5, 1), (7,)],
        call=lambda gemm, a, b, c, bias: gemm(a, b, c=c, bias=bias),
        alpha=0.5,
        beta=2.0,
        trans_b=True,
    ),
    "gemm-trans_a": _case("gemm", [(8, 5), (2, 8, 7)], trans_a=True),
    "linear_cross_entropy": _loss_case(),
    "linear_cross_entropy-sum": _loss_case(reduction="sum", softcap=3.0),
    "linear_cross_entropy-none": _loss_case(reduction="none"),
    "linear_cross_entropy-options": _biased_head_case(
        "linear_cross_entropy", label_smoothing=0.1, z_loss=0.01
    ),
    "linear_cross_entropy-bias_none": _biased_head_case("linear_cross_entropy", reduction="none"),
    "linear_log_probs": _case("linear_log_probs", [(2, 3, 8), (37, 8)], _target, roundings=9),
    "linear_log_probs-options": _biased_head_case("linear_log_probs", temperature=1.5, softcap=9.0),
    **{
        f"gated_projection-{name}": _case(
            "gated_projection", [ROWS, ROWS, (24, 40), *bias], roundings=3, activation=name
        )
        for name, bias in [("silu", []), ("gelu_tanh", [(24,)]), ("gelu", [])]
    },
}


def gradients(results, inputs):
    """The gradients of a weighted sum of the results. Every dtype holds the weights exactly."""
    results = [result for result in as_tuple(results) if result.requires_grad]
    if not any(each.requires_grad for each in inputs):
        return ()
    weights = [
        (torch.arange(result.numel()) * 5 % 13 / 4 - 1.25).view(result.shape).to(result)
        for result in results
    ]
    return torch.autograd.grad(results, [t for t in inputs if t.requires_grad], weights)


def with_gradients(function, inputs, upstream):
    inputs = [each.detach().requires_grad_(each.is_floating_point()) for each in inputs]
    out = function(*inputs)
    leaves = [each for each in inputs if each.requires_grad]
    return out, *torch.autograd.grad(out, leaves, upstream.to(out.dtype))
