"""Each differentiable operator as a small call, beside its formula in plain torch."""

import subprocess
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

import treadle

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def assert_rounds_to(actual, expected, roundings=1):
    """`actual` is the float64 `expected`, but for float32 arithmetic and its own rounding.

    Each further rounding is of an intermediate value, and so is relative to the largest.
    """
    expected = expected.detach().cpu()
    half_ulp = torch.finfo(actual.dtype).eps / 2
    largest = expected.abs().max().item() if expected.numel() else 0
    atol = (4e-6 + (roundings - 1) * half_ulp) * largest + 1e-7
    torch.testing.assert_close(actual.detach().cpu().double(), expected, rtol=half_ulp, atol=atol)


def as_tuple(results):
    return tuple(r for r in results if r is not None) if isinstance(results, tuple) else (results,)


def run_python(code, **options):
    """Runs the code in a fresh process, and returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def rstd(x, eps=1e-6):
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def rms_norm(x, weight=None, eps=1e-6, weight_offset=0.0):
    return x * rstd(x, eps) * (weight_offset + (1 if weight is None else weight))


def rotate(x, cos, sin, neox=True):
    """`cos` and `sin` hold one value for each pair."""
    half = cos.shape[-1]
    head, rest = x[..., : 2 * half], x[..., 2 * half :]
    a, b = head.chunk(2, -1) if neox else (head[..., 0::2], head[..., 1::2])
    pairs = torch.stack([a * cos - b * sin, b * cos + a * sin], -2 if neox else -1)
    return torch.cat([pairs.flatten(-2), rest], -1)


def rotary_embedding(positions, x, head_size, cache, neox=True, inverse=False):
    cos, sin = cache[positions].unsqueeze(-2).chunk(2, -1)
    heads = x.reshape(*positions.shape, -1, head_size)
    return rotate(heads, cos, -sin if inverse else sin, neox).reshape(x.shape)


def apply_rotary(query, key, cos, sin):
    tables = [table[:, None].chunk(2, -1)[0] for table in (cos, sin)]
    return rotate(query, *tables), rotate(key, *tables)


def causal_softmax(x, scale=1.0):
    rows, columns = x.shape[-2:]
    visible = torch.ones(rows, columns, dtype=torch.bool, device=x.device).tril(columns - rows)
    return (x * scale).masked_fill(~visible, -torch.inf).softmax(-1)


def loss(hidden, weight, target, softcap=None, **options):
    logits = hidden @ weight.T
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    losses = F.cross_entropy(logits.flatten(0, -2), target.flatten(), **options)
    return losses.view(target.shape) if losses.dim() else losses


gelu_tanh = partial(F.gelu, approximate="tanh")


def _and_mul(activation, dim):
    return lambda x: activation(x.chunk(2, dim)[0]) * x.chunk(2, dim)[1]


@dataclass
class Case:
    function: Callable
    formula: Callable
    # Of the inputs that get a gradient.
    shapes: list
    # Makes the inputs that follow, and get none.
    constants: Callable = tuple
    roundings: int = 1

    def inputs(self, device, dtype=torch.float32, requires_grad=False):
        variables = [torch.randn(shape).to(device, dtype) for shape in self.shapes]
        constants = [constant.to(device) for constant in self.constants()]
        return [variable.requires_grad_(requires_grad) for variable in variables] + constants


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


def _table(*positions):
    return lambda: (torch.randint(9, positions), torch.randn(9, 8))


def _target():
    return (torch.tensor([[3, -100, 0], [36, 7, 7]]),)


def _rotary_embedding(query, key, positions, cache):
    outputs = {"query_out": torch.empty_like(query), "key_out": torch.empty_like(key)}
    return treadle.rotary_embedding(positions, query, key, 16, cache, **outputs)


def _loss_case(**options):
    # The logits, and their gradient, are rounded to the inputs' dtype.
    function = partial(treadle.linear_cross_entropy, **options)
    return Case(function, partial(loss, **options), [(2, 3, 8), (37, 8)], _target, roundings=9)


ROWS = (2, 3, 40)
HEADS = [(2, 4, 5, 16), (2, 2, 5, 16)]

CASES = {
    "rms_norm": Case(treadle.rms_norm, rms_norm, [ROWS, (40,)]),
    "rms_norm-no_weight": Case(lambda x: treadle.rms_norm(x, None), rms_norm, [ROWS]),
    "rms_norm-options": Case(
        partial(treadle.rms_norm, eps=0.25, weight_offset=0.5),
        partial(rms_norm, eps=0.25, weight_offset=0.5),
        [ROWS, (40,)],
    ),
    "add_rms_norm": Case(
        partial(treadle.add_rms_norm, eps=0.25, weight_offset=0.5),
        lambda x, residual, w: (rms_norm(x + residual, w, 0.25, 0.5), x + residual),
        [ROWS, ROWS, (40,)],
        roundings=3,
    ),
    "gemma_rms_norm": Case(
        partial(treadle.gemma_rms_norm, eps=0.25),
        lambda x, w: (rms_norm(x, w, 0.25, 1), rstd(x, 0.25).detach()),
        [ROWS, (40,)],
    ),
    "silu_and_mul": Case(treadle.silu_and_mul, _and_mul(F.silu, -1), [ROWS]),
    "silu_and_mul-dim": Case(partial(treadle.silu_and_mul, dim=0), _and_mul(F.silu, 0), [ROWS]),
    "gelu_and_mul": Case(treadle.gelu_and_mul, _and_mul(gelu_tanh, -1), [ROWS]),
    "gelu_and_mul-exact": Case(
        partial(treadle.gelu_and_mul, dim=0, approximate="none"), _and_mul(F.gelu, 0), [ROWS]
    ),
    "swiglu": Case(treadle.swiglu, lambda x, gate: x * F.silu(gate), [ROWS, ROWS]),
    "geglu": Case(treadle.geglu, lambda x, gate: x * gelu_tanh(gate), [ROWS, ROWS]),
    "geglu-exact": Case(
        partial(treadle.geglu, approximate="none"), lambda x, gate: x * F.gelu(gate), [ROWS, ROWS]
    ),
    "rotary_embedding": Case(
        _rotary_embedding,
        lambda q, k, at, cache: tuple(rotary_embedding(at, x, 16, cache) for x in (q, k)),
        [(2, 5, 48), (2, 5, 2, 16)],
        _table(2, 5),
    ),
    "rotary_embedding-in_place": Case(
        lambda q, at, cache: treadle.rotary_embedding(
            at, q * 1, None, 16, cache, False, inverse=True
        ),
        lambda q, at, cache: rotary_embedding(at, q, 16, cache, neox=False, inverse=True),
        [(5, 48)],
        _table(5),
    ),
    "apply_rotary": Case(treadle.apply_rotary, apply_rotary, HEADS, cos_and_sin),
    "qk_norm_rotary": Case(
        partial(treadle.qk_norm_rotary, eps=0.25, weight_offset=0.5),
        lambda q, k, q_weight, k_weight, *tables: apply_rotary(
            rms_norm(q, q_weight, 0.25, 0.5), rms_norm(k, k_weight, 0.25, 0.5), *tables
        ),
        [*HEADS, (16,), (16,)],
        partial(cos_and_sin, 1, 5, 8),
        roundings=3,
    ),
    "causal_softmax": Case(
        partial(treadle.causal_softmax, scale=0.5),
        partial(causal_softmax, scale=0.5),
        [(2, 5, 9)],
        roundings=3,
    ),
    "linear": Case(treadle.linear, F.linear, [ROWS, (24, 40), (24,)]),
    "linear-vector": Case(treadle.linear, F.linear, [(40,), (24, 40)]),
    "gemm": Case(
        lambda a, b, c, bias: treadle.gemm(a, b, c=c, bias=bias, alpha=0.5, beta=2.0, trans_b=True),
        lambda a, b, c, bias: 0.5 * a @ b.mT + 2 * c + bias,
        [(2, 1, 5, 8), (3, 7, 8), (5, 1), (7,)],
    ),
    "gemm-trans_a": Case(
        partial(treadle.gemm, trans_a=True), lambda a, b: a.mT @ b, [(8, 5), (2, 8, 7)]
    ),
    "linear_cross_entropy": _loss_case(),
    "linear_cross_entropy-sum": _loss_case(reduction="sum", softcap=3.0),
    "linear_cross_entropy-none": _loss_case(reduction="none"),
    **{
        f"gated_projection-{name}": Case(
            partial(treadle.nn.gated_projection, activation=name),
            lambda gate, up, *layer, f=activation: F.linear(f(gate) * up, *layer),
            [ROWS, ROWS, (24, 40), *bias],
            roundings=3,
        )
        for name, activation, bias in [
            ("silu", F.silu, []),
            ("gelu_tanh", gelu_tanh, [(24,)]),
            ("gelu", F.gelu, []),
        ]
    },
}


def gradients(results, inputs):
    """Of a fixed weighting of the results, whose weights every dtype holds exactly."""
    results = [result for result in as_tuple(results) if result.requires_grad]
    weights = [
        (torch.arange(result.numel()) * 5 % 13 / 4 - 1.25).view(result.shape).to(result)
        for result in results
    ]
    return torch.autograd.grad(results, [t for t in inputs if t.requires_grad], weights)
