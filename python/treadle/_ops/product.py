"""Matrix products, with partial sums in float32, and the loss that holds one."""

from treadle._arrays import Array, empty, shape_of
from treadle._native import Operator, empty_for_linear, is_autocasting
from treadle._routing import compiling, route, torch_ops

_LINEAR = Operator("linear")
_GEMM = Operator("gemm")
_LINEAR_CROSS_ENTROPY = Operator("linear_cross_entropy")

# The values of treadle_reduction.
REDUCTIONS = {"mean": 0, "sum": 1, "none": 2}


def gemm_shape(a: Array, b: Array, trans_a: bool, trans_b: bool) -> list[int]:
    """The operator reports shapes that do not fit."""
    of_a, of_b = list(shape_of(a)), list(shape_of(b))
    rank = max(len(of_a), len(of_b), 2)
    of_a, of_b = [1] * (rank - len(of_a)) + of_a, [1] * (rank - len(of_b)) + of_b
    batch = [of_b[axis] if of_a[axis] == 1 else of_a[axis] for axis in range(rank - 2)]
    return [*batch, of_a[-1 if trans_a else -2], of_b[-2 if trans_b else -1]]


def empty_loss(hidden: Array, reduction: str) -> Array:
    return empty(hidden, shape_of(hidden)[:-1] if reduction == "none" else (), "float32")


def linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    allow_tf32: bool = False,
    out: Array | None = None,
    provider: str | None = None,
) -> Array:
    """Returns `x @ weight.T + bias`, as `torch.nn.functional.linear` does."""
    if compiling() or route(x, weight, bias, out) or is_autocasting():
        ops = torch_ops()
        return ops.linear.into(out, ops.autocast(x, weight, bias), (allow_tf32,), provider)
    if out is None:
        out = empty_for_linear(x, weight)
    _LINEAR(x, weight, bias, out, allow_tf32, provider)
    return out


def gemm(
    a: Array,
    b: Array,
    *,
    c: Array | None = None,
    bias: Array | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    trans_a: bool = False,
    trans_b: bool = False,
    allow_tf32: bool = False,
    out: Array | None = None,
    provider: str | None = None,
) -> Array:
    """Returns `alpha * op(a) @ op(b) + beta * c + bias`. Leading axes broadcast.

    `c` is not read when beta is 0, and may be `out`. `out` may be float32 with 16-bit inputs.
    """
    options = (alpha, beta, trans_a, trans_b, allow_tf32)
    if compiling() or route(a, b, c, bias, out) or is_autocasting():
        ops = torch_ops()
        a, b, bias = ops.autocast(a, b, bias)
        if c is not out:  # Casting an accumulator would round it at every call.
            (c,) = ops.autocast(c)
        return ops.gemm.into(out, (a, b, c, bias), options, provider)
    if out is None:
        out = empty(a, gemm_shape(a, b, trans_a, trans_b))
    _GEMM(a, b, c, bias, out, *options, provider)
    return out


def linear_cross_entropy(
    hidden: Array,
    weight: Array,
    target: Array,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
    provider: str | None = None,
) -> Array:
    """Returns `cross_entropy(linear(hidden, weight).float(), target)`, never holding all logits.

    `hidden` is [..., H], `weight` [V, H] and `target` [...]. `reduction` is "mean", "sum" or
    "none". A `softcap` c maps each logit z to `c * tanh(z / c)`.
    """
    if reduction not in REDUCTIONS:
        raise ValueError(
            f"linear_cross_entropy: reduction is {reduction!r}; expected 'mean', 'sum' or 'none'"
        )
    if softcap == 0:
        raise ValueError("linear_cross_entropy: softcap is 0; expected more than 0, or None")
    cap = softcap or 0.0
    if compiling() or route(hidden, weight, target) or is_autocasting():
        ops = torch_ops()
        hidden, weight = ops.autocast(hidden, weight)
        # Taking the gradients now spares the backward a second pass over the logits.
        early = reduction != "none"
        wanted = early and ops.records(hidden), early and ops.records(weight)
        return ops.linear_cross_entropy(
            hidden, weight, target, ignore_index, reduction, cap, *wanted, provider
        )[0]
    loss = empty_loss(hidden, reduction)
    _LINEAR_CROSS_ENTROPY(
        hidden, weight, target, loss, None, None, ignore_index, REDUCTIONS[reduction], cap, provider
    )
    return loss
