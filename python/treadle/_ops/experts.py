"""A mixture of experts: choosing each token's experts, and running them."""

import math
from typing import Any

from treadle._arrays import Array, DType, empty, shape_of
from treadle._ops.gated import silu_options
from treadle._ops.gradient_layout import with_dense_rows
from treadle._quantized.weight import QuantizedWeight
from treadle._record import (
    Record,
    Result,
    dense_like,
    dtype_if_needed,
    empty_dense,
    empty_if_typed,
    like,
    needs_grad,
    optional_gradient,
)
from treadle._routing import define

MOST_EXPERTS = 4096
# For each name, the flags gelu and exact.
_ACTIVATIONS = {"silu": (False, False), "gelu_tanh": (True, False), "gelu": (True, True)}


def _for_each_choice(dtype: str) -> Result:
    def allocate(logits: Array, top_k: int) -> Array:
        shape = shape_of(logits)
        # The operator reports a bad top_k.
        is_valid = hasattr(top_k, "__index__") and len(shape) == 2 and 0 < top_k <= shape[1]
        return empty(logits, (*shape[:1], top_k if is_valid else 1), dtype)

    return Result(allocate, ("logits", "top_k"))


def _empty_projected(x: Array, ids: Array, gate_up: Array) -> Array:
    return empty(x, (math.prod(shape_of(ids)), *shape_of(gate_up)[1:2]))


def _rows_if(wanted: bool, x: Array) -> Array | None:
    return empty_dense(x) if wanted else None


def _bias_gradient(weight: str) -> Result:
    def allocate(matrices: Array, dtype: DType | None) -> Array | None:
        return empty_if_typed(matrices, matrices.shape[:2], dtype)

    return Result(allocate, (weight, dtype_if_needed(f"{weight}_bias")), is_optional=True)


_ROUTE = define(
    Record(
        "route",
        {"weights": _for_each_choice("float32"), "ids": _for_each_choice("int32")},
        Record("route_backward", {"grad_logits": like("logits")}),
        constants=("bias",),
        takes_outputs=False,
    )
)
_RESULTS = {
    "out": dense_like("x"),
    "projected": Result(_empty_projected, ("x", "ids", "gate_up"), only_for_backward=True),
}
_INPUT_GRADIENTS = {
    "grad_x": Result(_rows_if, (needs_grad("x"), "x"), is_optional=True),
    "grad_weights": optional_gradient("weights"),
}
_BIAS_GRADIENTS = {
    "grad_gate_up_bias": _bias_gradient("gate_up"),
    "grad_down_bias": _bias_gradient("down"),
}
_EXPERTS = define(
    Record(
        "experts",
        _RESULTS,
        Record(
            "experts_backward",
            {
                **_INPUT_GRADIENTS,
                "grad_gate_up": optional_gradient("gate_up"),
                "grad_down": optional_gradient("down"),
                **_BIAS_GRADIENTS,
            },
            gradients=with_dense_rows,
        ),
        autocasts=True,
        never_cast=("weights",),
    )
)
_QUANTIZED_EXPERTS = define(
    Record(
        "experts_quantized",
        _RESULTS,
        Record(
            "experts_quantized_backward",
            {**_INPUT_GRADIENTS, **_BIAS_GRADIENTS},
            gradients=with_dense_rows,
        ),
        autocasts=True,
        never_cast=("weights", "gate_up", "gate_up_scale", "down", "down_scale"),
    )
)


def _codes_of(name: str, weight: Array | QuantizedWeight) -> dict[str, Any]:
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(f"experts: {name} is not a QuantizedWeight; expected both or neither")
    if weight.order is not None:
        raise ValueError(f"experts: {name} has an order, as GPTQ's act-order gives; expected none")
    return {
        name: weight.codes,
        f"{name}_scale": weight.scale,
        f"{name}_zero_point": weight.zero_point,
        f"{name}_group": weight.group,
    }


def route(
    logits: Array,
    top_k: int,
    *,
    score: str = "softmax",
    renormalize: bool = True,
    bias: Array | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    provider: str | None = None,
) -> tuple[Array, Array]:
    """Returns each token's f32 weights and int32 ids, both [T, top_k], with the best first.

    Args:
        logits: [T, E]. Among equals the lower id wins.
        score: "softmax" or "sigmoid". A weight is `scale` times its expert's score.
        renormalize: Divides the chosen scores by their sum.
        bias: [E]. It is added to the scores for the choice alone, and gets no gradient.
        groups, top_groups: Only experts of the best `top_groups` of `groups` equal groups are
            chosen. A group ranks by its best expert, or with a bias by the sum of its best two.
    """
    if score not in ("softmax", "sigmoid"):
        raise ValueError(f"route: score is {score!r}; expected 'softmax' or 'sigmoid'")
    weights, ids = _ROUTE()(
        logits=logits,
        bias=bias,
        top_k=top_k,
        sigmoid=score == "sigmoid",
        renormalize=renormalize,
        groups=groups,
        top_groups=top_groups,
        scale=scale,
        provider=provider,
    )
    return weights, ids


def experts(
    x: Array,
    weights: Array,
    ids: Array,
    gate_up: Array | QuantizedWeight,
    down: Array | QuantizedWeight,
    *,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    interleaved: bool = False,
    out: Array | None = None,
    provider: str | None = None,
) -> Array:
    """Returns, for each token, the weighted sum of its experts' gated MLPs.

    Args:
        x: [T, H].
        weights, ids: [T, K], as `route` gives them. An id of -1 or E adds nothing.
        gate_up: [E, 2 I, H], with gate first, or in the even rows if `interleaved`.
        down: [E, H, I]. Either weight may be a transposed view, or both a `QuantizedWeight`.
        activation: "silu", "gelu_tanh" or "gelu".
        limit, alpha, up_offset: As in `swiglu`.
        gate_up_bias, down_bias: [E, 2 I] and [E, H].
    """
    if not isinstance(activation, str) or activation not in _ACTIVATIONS:
        raise ValueError(
            f"experts: activation is {activation!r}; expected 'silu', 'gelu_tanh' or 'gelu'"
        )
    gelu, exact = _ACTIVATIONS[activation]
    operator, matrices = _EXPERTS, {"gate_up": gate_up, "down": down}
    if isinstance(gate_up, QuantizedWeight) or isinstance(down, QuantizedWeight):
        operator = _QUANTIZED_EXPERTS
        matrices = {**_codes_of("gate_up", gate_up), **_codes_of("down", down)}
    return operator()(
        x=x,
        weights=weights,
        ids=ids,
        **matrices,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        out=out,
        interleaved=interleaved,
        gelu=gelu,
        exact=exact,
        **silu_options("experts", limit, alpha, up_offset),
        provider=provider,
    )[0]
