"""A small call of every operator of the registry: those of `oracle.CASES`, and the rest.

The rest have no gradient, take quantised weights or have no public function. The tests of layouts,
invalid input, threads and long runs take them all.
"""

from functools import partial

import torch
import torch.nn.functional as F
from oracle import CASES, Case, cos_and_sin, int32_tensors

import treadle
from treadle import QuantizedWeight
from treadle._native import Operator
from treadle.bench import formulas

F32, FP8 = torch.float32, torch.float8_e4m3fn
TILE = 128
ROWS = (5, 40)

_no_gradient = partial(Case, has_gradient=False)


def _scaled(x):
    """What is rounded to FP8, and its scale."""
    scale = formulas.float8_scale(x)
    return x / scale, scale


def _greedy_sample(logits, seeds, offsets, top_ks):
    return treadle.sample(logits, seeds, offsets, temperature=0.7, top_k=top_ks)


def _options_of_sample():
    return torch.arange(5), torch.arange(5), torch.ones(5, dtype=torch.int32)


def _write_cache(key, value, key_cache, value_cache, slots):
    treadle.write_cache(key, value, key_cache, value_cache, slots)
    return key_cache, value_cache


def _write_cache_formula(*inputs):
    return formulas.write_cache(*(each.contiguous() for each in inputs))


def _attend_to_each(queries, keys, values, lengths):
    """One query of each sequence, to its first keys."""
    return torch.cat(
        [
            formulas.attention(query[None], key[:length], value[:length])
            for query, key, value, length in zip(queries, keys, values, lengths, strict=True)
        ]
    )


def paged_formula(query, key_cache, value_cache, block_table, lengths):
    keys, values = (cache[block_table].flatten(1, 2) for cache in (key_cache, value_cache))
    return _attend_to_each(query, keys, values, lengths)


def _decoding_formula(query, key, value, key_cache, value_cache, lengths):
    keys, values = key_cache.transpose(1, 2), value_cache.transpose(1, 2)
    keys[range(len(query)), lengths], values[range(len(query)), lengths] = key, value
    return _attend_to_each(query, keys, values, lengths + 1)


def int8_weight(*shape):
    """The codes and the scales of whole rows."""
    return torch.randint(-127, 128, shape, dtype=torch.int8), torch.rand(*shape[:-1], 1) / 100


def _quantized_experts(weight, experts, x, weights, ids, *stacks):
    return experts(x, weights, ids, weight(*stacks[:2]), weight(*stacks[2:]))


def _stacks():
    ids = torch.tensor([[0, 2], [3, -1], [2, 0], [4, 3], [0, 3]], dtype=torch.int32)
    return ids, *int8_weight(4, 64, 32), *int8_weight(4, 32, 32)


def _fp8_factors():
    """Tensor cores keep 14 bits of a sum, which is all that one of small whole numbers needs."""
    q, codes = (torch.randint(-3, 4, (rows, TILE)).to(FP8) for rows in (5, 24))
    return q, torch.rand(5, 1), codes, torch.rand(24, 1)


def _adam(grad, param, exp_avg, exp_avg_sq):
    Operator("multi_tensor_adam")([grad], [param], [exp_avg], [exp_avg_sq], lr=0.5)
    return param, exp_avg, exp_avg_sq


def _adam_formula(grad, param, exp_avg, exp_avg_sq):
    exp_avg, exp_avg_sq = exp_avg.lerp(grad, 0.1), exp_avg_sq.lerp(grad.square(), 0.001)
    return param - 0.5 * (exp_avg / 0.1) / ((exp_avg_sq / 0.001).sqrt() + 1e-8), exp_avg, exp_avg_sq


def _new_outputs(inputs, outputs):
    """For each member, from its shape and its dtype, or None for that of the inputs."""
    # Some tests pass what is no tensor, for the operator to refuse.
    like = next((each for each in inputs if torch.is_tensor(each)), torch.empty(0))
    return {name: like.new_empty(shape, dtype=dtype) for name, (shape, dtype) in outputs.items()}


def _inner(op, formula, shapes, outputs, constants=tuple, call=Operator.__call__):
    """An operator that has no public function. By default its inputs are its first members."""
    operator = Operator(op)

    def function(*inputs):
        results = _new_outputs(inputs, outputs)
        call(operator, *inputs, **results)
        return tuple(results.values())

    return _no_gradient(function, formula, shapes, constants)


def _like(shape, *names):
    return dict.fromkeys(names, (shape, None))


def _tile_outputs(parts=1):
    return {
        "out": ((TILE, parts * TILE), FP8),
        "scale_out": ((TILE, parts), F32),
        "transposed": ((parts * TILE, TILE), FP8),
        "transposed_scale": ((parts * TILE, 1), F32),
    }


def _tiles(*parts):
    """Those outputs, of matrices that lie side by side and each fit in a tile."""
    padded = [F.pad(each, (0, TILE - each.shape[1], 0, TILE - len(each))) for each in parts]
    values, scales = zip(*map(_scaled, padded), strict=True)
    return torch.cat(values, 1), torch.cat(scales, 1), *_scaled(torch.cat(padded, 1).t())


def _gradients_of(formula, upstream, *inputs):
    return torch.func.vjp(formula, *inputs)[1](upstream)


def _norm_gradient_formula(grad_out, grad_residual, x, weight, rstd):
    grad, normed = grad_out * weight, x * rstd
    grad_x = grad_residual + rstd * (grad - normed * (grad * normed).mean(-1, keepdim=True))
    return *_tiles(grad_x), grad_x


def _rotary_gradients_formula(grad_query, grad_key, grad_value, cos, sin):
    heads = (each.view(1, 5, -1, 16).transpose(1, 2) for each in (grad_query, grad_key))
    rotated_back = formulas.apply_rotary(*heads, cos[None], -sin[None])
    return _tiles(*(each[0].transpose(0, 1).flatten(1) for each in rotated_back), grad_value)


_QKV = [(1, 5, 2, 64), (1, 7, 1, 64), (1, 7, 1, 64)]
_OF_ATTENTION = {**_like(_QKV[0], "out"), "lse": (_QKV[0][:3], F32)}
_OF_ITS_BACKWARD = {**_like(_QKV[0], "grad_query"), **_like(_QKV[1], "grad_key", "grad_value")}


def _attention_in_tiles(query, key, value, grad_out):
    heads, tiles = (query, key, value), _tile_outputs()
    saved = _new_outputs(heads, _OF_ATTENTION)
    plain = _new_outputs(heads, {"fp8_out": tiles.pop("out"), "scale_out": tiles.pop("scale_out")})
    Operator("attention_fp8_tiles")(*heads, **saved, **plain)
    results = _new_outputs(heads, tiles | _OF_ITS_BACKWARD)
    Operator("attention_fp8_tiles_backward")(grad_out, *heads, **saved, **results)
    return *plain.values(), *results.values()


def _attention_in_tiles_formula(query, key, value, grad_out):
    out = formulas.attention(query, key, value)
    return *_tiles(out[0].flatten(1)), *_gradients_of(
        formulas.attention, grad_out, query, key, value
    )


_PAGES = [(4, 4, 2, 64)] * 2
_WEIGHTS = [(24, 40)] * 2

OTHER_CASES = {
    "argmax": _no_gradient(treadle.argmax, formulas.argmax, [ROWS]),
    "sample": _no_gradient(
        _greedy_sample, lambda logits, *_: logits.argmax(-1), [ROWS], _options_of_sample
    ),
    "embedding": _no_gradient(
        lambda table, ids: treadle.embedding(ids, table),
        lambda table, ids: table[ids],
        [ROWS],
        int32_tensors([[4, 0], [2, 2]]),
    ),
    "write_cache": _no_gradient(
        _write_cache, _write_cache_formula, [(3, 2, 64)] * 2 + _PAGES, int32_tensors([9, 0, 15])
    ),
    "paged_attention": _no_gradient(
        treadle.paged_attention,
        paged_formula,
        [(2, 4, 64), *_PAGES],
        int32_tensors([[3, 1], [0, 2]], [7, 3]),
    ),
    "decode_attention": _no_gradient(
        treadle.decode_attention,
        _decoding_formula,
        [(2, 4, 64), *[(2, 2, 64)] * 2, *[(2, 2, 6, 64)] * 2],
        int32_tensors([5, 2]),
    ),
    "rms_norm_fp8": _no_gradient(
        treadle.rms_norm_fp8, lambda *inputs: _scaled(formulas.rms_norm(*inputs)), [ROWS, (40,)]
    ),
    "silu_and_mul_fp8": _no_gradient(
        treadle.silu_and_mul_fp8, lambda x: _scaled(formulas.silu_and_mul(x)), [ROWS]
    ),
    "multi_tensor_adam": _no_gradient(
        _adam, _adam_formula, [ROWS] * 2, lambda: (torch.randn(ROWS), torch.rand(ROWS))
    ),
    "dequantize": _no_gradient(
        lambda *weight: QuantizedWeight(*weight).dequantize(),
        torch.mul,
        [],
        partial(int8_weight, 24, 64),
    ),
    "linear_quantized": Case(
        lambda x, bias, *weight: treadle.linear(x, QuantizedWeight(*weight), bias),
        lambda x, bias, codes, scale: formulas.linear(x, codes * scale, bias),
        [(2, 3, 64), (24,)],
        partial(int8_weight, 24, 64),
    ),
    "experts_quantized": Case(
        partial(_quantized_experts, QuantizedWeight, treadle.experts),
        partial(_quantized_experts, torch.mul, formulas.experts),
        [(5, 32), (5, 2)],
        _stacks,
        roundings=9,
    ),
    "linear_fp8": _no_gradient(
        lambda q, scale, *weight: treadle.linear_fp8(
            q, scale, QuantizedWeight(*weight), out_dtype=F32
        ),
        lambda q, scale, codes, weight_scale: formulas.linear(q * scale, codes * weight_scale),
        [],
        _fp8_factors,
    ),
    "copy": _inner("copy", torch.clone, [ROWS], {"out": (ROWS, F32)}),
    "gated_linear": _inner(
        "gated_linear",
        formulas.gated_linear,
        [ROWS, *_WEIGHTS],
        _like((5, 24), "out", "gate", "up"),
    ),
    "gate_up_gradients": _inner(
        "gate_up_gradients",
        formulas.gate_up_gradients,
        [(5, 24), (24, 40), ROWS, ROWS],
        _like(ROWS, "grad_gate", "grad_up", "hidden"),
    ),
    "linear_sum": _inner(
        "linear_sum",
        lambda *inputs: formulas.linear_sum(inputs[:2], inputs[2:]),
        [ROWS, ROWS, *_WEIGHTS],
        _like((5, 24), "out"),
        call=lambda operator, *inputs, out: operator(inputs[:2], inputs[2:], out),
    ),
    "linear_list": _inner(
        "linear_list",
        lambda *inputs: tuple(formulas.linear_list(inputs[:2], inputs[2:])),
        [ROWS, ROWS, *_WEIGHTS],
        _like((5, 24), "first", "second"),
        call=lambda operator, *inputs, **outs: operator(inputs[:2], inputs[2:], [*outs.values()]),
    ),
    "cast_fp8_tiles": _inner("cast_fp8_tiles", _tiles, [ROWS], _tile_outputs()),
    "rms_norm_fp8_tiles": _inner(
        "rms_norm_fp8_tiles",
        lambda x, weight: (*_tiles(formulas.rms_norm(x, weight)), formulas.rstd(x)),
        [ROWS, (40,)],
        _tile_outputs() | {"rstd_out": ((5, 1), F32)},
    ),
    "rms_norm_gradient_fp8_tiles": _inner(
        "rms_norm_gradient_fp8_tiles",
        _norm_gradient_formula,
        [ROWS, ROWS, ROWS, (40,)],
        _tile_outputs() | _like(ROWS, "grad_x"),
        lambda: [torch.rand(5, 1) + 0.5],
    ),
    "gated_fp8_tiles": _inner(
        "gated_fp8_tiles",
        lambda gate, up: _tiles(formulas.swiglu(up, gate)),
        [ROWS] * 2,
        _tile_outputs(),
    ),
    "gated_gradients_fp8_tiles": _inner(
        "gated_gradients_fp8_tiles",
        lambda grad, gate, up: _tiles(*reversed(_gradients_of(formulas.swiglu, grad, up, gate))),
        [ROWS] * 3,
        _tile_outputs(parts=2),
    ),
    "rotary_gradients_fp8_tiles": _inner(
        "rotary_gradients_fp8_tiles",
        _rotary_gradients_formula,
        [(5, 64), (5, 32), (5, 32)],
        _tile_outputs(parts=3),
        lambda: [table[0] for table in cos_and_sin()],
    ),
    "attention_fp8_tiles": _no_gradient(
        _attention_in_tiles, _attention_in_tiles_formula, [*_QKV, _QKV[0]]
    ),
}
EVERY_CASE = CASES | OTHER_CASES
