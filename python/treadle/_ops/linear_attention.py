"""The layers that carry a state from token to token."""

from treadle._arrays import Array, empty, shape_of
from treadle._ops.gradient_layout import with_dense_rows
from treadle._ops.zero_options import refuse_zeros
from treadle._record import Record, Result, dense_like, optional_gradient
from treadle._routing import define

MOST_WIDTH = 512
MOST_TAPS = 8


def _sequence_count(x: Array, starts: Array | None) -> tuple[int, ...]:
    """The number of sequences, as a shape. The operator reports a tensor that lacks the axis."""
    if starts is None:
        return tuple(shape_of(x)[:1])
    return tuple(max(offsets - 1, 0) for offsets in shape_of(starts)[:1])


def _empty_state(key: Array, value: Array, starts: Array | None) -> Array:
    of_value = shape_of(value)
    shape = (*_sequence_count(key, starts), *of_value[2:3], *shape_of(key)[3:4], *of_value[3:4])
    return empty(value, shape, "float32")


def _empty_last_inputs(x: Array, weight: Array, starts: Array | None) -> Array:
    kept = [max(taps - 1, 0) for taps in shape_of(weight)[1:2]]
    return empty(x, (*_sequence_count(x, starts), *kept, *shape_of(x)[2:3]))


_DELTA_RULE = define(
    Record(
        "gated_delta_rule",
        {
            "out": dense_like("value"),
            "state_out": Result(_empty_state, ("key", "value", "starts")),
        },
        Record(
            "gated_delta_rule_backward",
            {
                **{
                    f"grad_{name}": dense_like(name)
                    for name in ("query", "key", "value", "log_decay", "beta")
                },
                "grad_state": optional_gradient("state"),
            },
            gradients=with_dense_rows,
        ),
    )
)
_CONVOLUTION = define(
    Record(
        "causal_conv1d",
        {
            "out": dense_like("x"),
            "state_out": Result(_empty_last_inputs, ("x", "weight", "starts")),
        },
        Record(
            "causal_conv1d_backward",
            {
                "grad_x": dense_like("x"),
                "grad_weight": optional_gradient("weight"),
                "grad_bias": optional_gradient("bias"),
                "grad_state": optional_gradient("state"),
            },
            gradients=with_dense_rows,
        ),
    )
)


def gated_delta_rule(
    query: Array,
    key: Array,
    value: Array,
    log_decay: Array,
    beta: Array,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    state: Array | None = None,
    starts: Array | None = None,
    out: Array | None = None,
    state_out: Array | None = None,
    provider: str | None = None,
) -> tuple[Array, Array]:
    """Returns each token's output, and each sequence's state after its last token.

    For each token, `S = exp(log_decay) * S`, then `S += beta * outer(k, v - S.T @ k)`, and the
    output is `scale * S.T @ q`.

    Args:
        query, key: [B, S, key_heads, D].
        value: [B, S, heads, Dv]. The output has its shape and dtype.
        log_decay, beta: [B, S, heads].
        scale: By default 1 / sqrt(D).
        normalize_qk: Divides each query and key by `sqrt(sum of squares + 1e-6)`.
        state: f32 [N, heads, D, Dv], for N sequences. By default zeros.
        starts: int32 [N + 1], where each packed sequence starts and the last one ends. B is then 1.
        state_out: Takes the new state. It may be `state`.
    """
    if scale == 0:
        refuse_zeros("gated_delta_rule", scale=scale)
    out, state_out = _DELTA_RULE()(
        query=query,
        key=key,
        value=value,
        log_decay=log_decay,
        beta=beta,
        state=state,
        starts=starts,
        out=out,
        state_out=state_out,
        scale=0.0 if scale is None else scale,
        normalize_qk=normalize_qk,
        provider=provider,
    )
    return out, state_out


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    state: Array | None = None,
    starts: Array | None = None,
    out: Array | None = None,
    state_out: Array | None = None,
    provider: str | None = None,
) -> tuple[Array, Array]:
    """Returns a causal convolution of each channel, and each sequence's last `taps - 1` inputs.

    Args:
        x: [B, S, C].
        weight, bias: [C, taps] and [C]. The last tap multiplies the token itself.
        activation: None or "silu".
        state: [N, taps - 1, C], the inputs before each of N sequences. By default zeros.
        starts, state_out: As in `gated_delta_rule`.
    """
    if activation not in (None, "silu"):
        raise ValueError(f"causal_conv1d: activation is {activation!r}; expected None or 'silu'")
    out, state_out = _CONVOLUTION()(
        x=x,
        weight=weight,
        bias=bias,
        state=state,
        starts=starts,
        out=out,
        state_out=state_out,
        silu=activation == "silu",
        provider=provider,
    )
    return out, state_out
