"""A typical call of each operator, on tensors that have a shape but take no memory."""

import math
from typing import Any

import treadle
from treadle import _native
from treadle._providers import device_type_of

Shape = tuple[int, ...]

# The values of treadle_dtype.
FLOATS = {"f32": 10, "f16": 8, "bf16": 9}
_INT8, _INT32, _INT64, _FLOAT32, _FLOAT8 = 0, 2, 3, 10, 12

_CONTEXT_LENGTH = 4096
_EXPERTS = 8
_PAGE_SIZE = 16
_TAPS = 4
_TILE = 128
_DEFAULT_SHAPES = {
    "apply_rotary": (1, 8, 128, 128),
    "qk_norm_rotary": (1, 8, 128, 128),
    "rotary_embedding": (128, 8, 128),
    "decode_attention": (1, 8, 128),
    **dict.fromkeys(("attention", "attention_fp8_tiles"), (1, 1024, 8, 128)),
    "gated_delta_rule": (1, 1024, 16, 128),
    "causal_conv1d": (1, 1024, 6144),
    "write_cache": (128, 8, 128),
    "paged_attention": (8, 8, 128),
    # With one scale a row, dense scales have the strides that cuBLAS needs.
    "linear_fp8": (128, 128),
}
_DTYPES = {
    **dict.fromkeys(("rstd", "rstd_out", "scale_out", "loss", "grad_loss", "lse"), _FLOAT32),
    **dict.fromkeys(("x_scale", "weight_scale", "transposed_scale"), _FLOAT32),
    **dict.fromkeys(("transposed", "fp8_out"), _FLOAT8),
    **dict.fromkeys(("exp_avgs", "exp_avg_sqs"), _FLOAT32),
    **dict.fromkeys(
        ("log_prob", "entropy", "logsumexp", "grad_log_prob", "grad_entropy"), _FLOAT32
    ),
    **dict.fromkeys(("positions", "target", "ids", "top1", "slots", "seeds", "offsets"), _INT64),
    **dict.fromkeys(("lengths", "block_table"), _INT32),
}
_OWN_DTYPES = {
    **{op: {"out": _INT64} for op in ("argmax", "sample")},
    **{op: {"out": _FLOAT8} for op in ("rms_norm_fp8", "silu_and_mul_fp8")},
    "route": {"weights": _FLOAT32},
    "linear_fp8": {"x": _FLOAT8, "weight": _FLOAT8},
    **{
        op: {"weight": _INT8}
        for op in ("linear_quantized", "linear_quantized_backward", "dequantize")
    },
    **{
        op: {"gate_up": _INT8, "down": _INT8}
        for op in ("experts_quantized", "experts_quantized_backward")
    },
}


def default_shape(op: str) -> Shape:
    return _DEFAULT_SHAPES.get(op.removesuffix("_backward"), (128, 1024))


def _tiles(extent: int) -> int:
    return -(-extent // _TILE)


def _tile_shapes(shape: Shape, parts: int = 1) -> dict[str, Shape]:
    down, across = _tiles(shape[0]), parts * _tiles(shape[-1])
    return {
        "transposed": (across * _TILE, down * _TILE),
        "transposed_scale": (across * _TILE, down),
    }


def _shapes(op: str, shape: Shape, features: int) -> dict[str, Shape]:
    """Of the optional tensors that the call gives, and of any whose shape is not the main one."""
    rows, width = shape[:-1], shape[-1]
    half, result = (*rows, width // 2), (*rows, features)
    norm = {"weight": (width,), "rstd": (*rows, 1)}
    table = (1, *shape[-2:])
    cache = (*shape[:2], _CONTEXT_LENGTH, width)
    tokens = (math.prod(shape[:-2]), math.prod(shape[-2:]))
    pages = _CONTEXT_LENGTH // _PAGE_SIZE
    paged = dict.fromkeys(("key_cache", "value_cache"), (pages, _PAGE_SIZE, *shape[-2:]))
    experts = {
        **dict.fromkeys(("weights", "ids"), (*rows, 1)),
        "x": shape,
        "gate_up": (_EXPERTS, 2 * features, width),
        "down": (_EXPERTS, width, features),
        "projected": (*rows, 2 * features),
    }
    by_operator: dict[str, dict[str, Shape]] = {
        "rms_norm": norm,
        "add_rms_norm": norm,
        "gemma_rms_norm": {**norm, "rstd_out": (*rows, 1)},
        "gated_rms_norm": {"weight": (width,)},
        "silu_and_mul": {"out": half},
        "gelu_and_mul": {"out": half},
        "rotary_embedding": {
            **dict.fromkeys(("key", "key_out"), shape),
            "positions": shape[:-2],
            "cos_sin_cache": (_CONTEXT_LENGTH, width),
        },
        "apply_rotary": {"cos": table, "sin": table},
        "qk_norm_rotary": {"cos": table, "sin": table, "q_weight": (width,), "k_weight": (width,)},
        "linear": {"x": shape, "weight": (features, width), "out": result},
        "gemm": {"a": shape, "b": (width, features), "out": result},
        "gated_linear": {
            **dict.fromkeys(("gate_weight", "up_weight"), (features, width)),
            "out": result,
        },
        "gate_up_gradients": {"grad_out": result, "weight": (features, width)},
        "linear_sum": {"weights": (features, width), "out": result},
        "linear_list": {"weights": (features, width), "outs": result},
        "linear_cross_entropy": {
            "hidden": shape,
            "weight": (features, width),
            "target": rows,
            "loss": (),
        },
        "linear_log_probs": {
            "hidden": shape,
            "weight": (features, width),
            **dict.fromkeys(("target", "log_prob", "entropy", "top1", "logsumexp"), rows),
        },
        "rms_norm_fp8": {**norm, "scale_out": (*rows, 1)},
        "silu_and_mul_fp8": {"out": half, "scale_out": (*rows, 1)},
        "cast_fp8_tiles": _tile_shapes(shape),
        "rms_norm_fp8_tiles": {**_tile_shapes(shape), "weight": (width,), "rstd_out": (*rows, 1)},
        "rms_norm_gradient_fp8_tiles": {**_tile_shapes(shape), **norm},
        "gated_fp8_tiles": _tile_shapes(shape),
        "gated_gradients_fp8_tiles": {**_tile_shapes(shape, parts=2), "grad_out": shape},
        "rotary_gradients_fp8_tiles": {
            **_tile_shapes(shape, parts=3),
            **dict.fromkeys(("cos", "sin"), (1, _TILE)),
        },
        "linear_fp8": {
            "x_scale": (*rows, _tiles(width)),
            "weight": (features, width),
            "weight_scale": (_tiles(features), _tiles(width)),
            "out": result,
        },
        "linear_quantized": {
            "x": shape,
            "weight": (features, width),
            "scale": (features, 1),
            "out": result,
        },
        "dequantize": {"scale": (*rows, 1)},
        "decode_attention": {"key_cache": cache, "value_cache": cache, "lengths": shape[:1]},
        "attention": {"lse": rows},
        "attention_fp8_tiles": {
            "lse": rows,
            "fp8_out": tuple(_TILE * _tiles(each) for each in tokens),
            "scale_out": (_TILE * _tiles(tokens[0]), _tiles(tokens[1])),
            **_tile_shapes(tokens),
        },
        "write_cache": {**paged, "slots": shape[:1]},
        "paged_attention": {**paged, "block_table": (shape[0], pages), "lengths": shape[:1]},
        "embedding": {"ids": rows, "table": (features, width)},
        "route": dict.fromkeys(("weights", "ids"), (*rows, 1)),
        "experts": experts,
        "experts_quantized": {
            **experts,
            "gate_up_scale": (_EXPERTS, 2 * features, 1),
            "down_scale": (_EXPERTS, width, 1),
        },
        "gated_delta_rule": dict.fromkeys(("log_decay", "beta"), rows),
        "causal_conv1d": {"weight": (width, _TAPS)},
        "argmax": {"out": rows},
        "sample": dict.fromkeys(("seeds", "offsets", "out"), rows),
        "stream_probe": {"destination0": shape},
    }
    shapes = by_operator.get(op.removesuffix("_backward"), {})
    return shapes | {f"grad_{name}": own for name, own in shapes.items()}


def explain_example(
    op: str,
    shape: Shape,
    dtype: str,
    device: str,
    features: int | None = None,
    provider: str | None = None,
) -> treadle.Explanation:
    operator, device_type = _native.Operator(op), device_type_of(device)
    shapes = _shapes(op, shape, shape[-1] if features is None else features)
    dtypes = _DTYPES | _OWN_DTYPES.get(op, {})
    members: dict[str, Any] = {}
    for name, kind, is_optional, _ in operator.members:
        if name == "head_size":
            members[name] = shape[-1]
        elif name == "host_lengths":
            members[name] = _native.Outline(shapes["lengths"], _INT32, device_type_of("cpu"))
        elif kind in ("tensor", "list") and (not is_optional or (name in shapes and name != "out")):
            own_dtype = dtypes.get(name, FLOATS[dtype])
            outline = _native.Outline(shapes.get(name, shape), own_dtype, device_type)
            members[name] = outline if kind == "tensor" else [outline]
    return treadle.explain(operator, **members, provider=provider)
