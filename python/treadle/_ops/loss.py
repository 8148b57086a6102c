"""The fused loss and the log-probabilities of a linear layer, which never hold all the logits."""

from functools import partial
from typing import Any

from treadle._arrays import Array, empty, is_torch, shape_of
from treadle._ops.zero_options import refuse_zeros
from treadle._record import Arguments, Extra, Record, Result, needs_grad
from treadle._routing import define

# The values of treadle_reduction.
_REDUCTIONS = {"mean": 0, "sum": 1, "none": 2}


def _with_numbered_reduction(arguments: Arguments) -> Arguments:
    return {**arguments, "reduction": _REDUCTIONS[arguments["reduction"]]}


def _empty_loss(hidden: Array, reduction: int) -> Array:
    shape = shape_of(hidden)[:-1] if reduction == _REDUCTIONS["none"] else ()
    return empty(hidden, shape, "float32")


def _dense_if(dtype: str | None, wanted: bool, like: Array) -> Array | None:
    return empty(like, like.shape, dtype) if wanted else None


def _raw_gradient(member: str) -> Result:
    """An unscaled gradient. Taking it in the forward spares a second pass over the logits."""
    wanted = Extra(
        "bool",
        f"for_{member}",
        (member, "reduction"),
        lambda needed, _, reduction: needed and reduction != "none",
    )
    allocate = partial(_dense_if, "float32")
    return Result(allocate, (wanted, member), is_optional=True, only_for_backward=True)


def _gradient(member: str) -> Result:
    return Result(partial(_dense_if, None), (needs_grad(member), member), is_optional=True)


def _per_token(dtype: str, hidden: Array) -> Array:
    return empty(hidden, shape_of(hidden)[:-1], dtype)


def _softcap_member(op: str, softcap: float | None) -> float:
    if softcap == 0:
        refuse_zeros(op, softcap=softcap)
    return softcap or 0.0


def _gradients(*members: str) -> dict[str, Result]:
    return {f"grad_{member}": _gradient(member) for member in members}


def _loss_record(*members: str, **naming: Any) -> Record:
    """The loss's record, with the gradients of these members."""
    shared = {
        "schema_types": {"reduction": "str"},
        "to_members": _with_numbered_reduction,
        **naming,
    }
    return Record(
        "linear_cross_entropy",
        {
            "loss": Result(_empty_loss, ("hidden", "reduction")),
            **{f"raw_grad_{member}": _raw_gradient(member) for member in members},
        },
        Record("linear_cross_entropy_backward", _gradients(*members), **shared),
        autocasts=True,
        takes_outputs=False,
        **shared,
    )


_LOSS = define(_loss_record("hidden", "weight", omits=("bias", "raw_grad_bias", "grad_bias")))
_LOSS_WITH_BIAS = define(_loss_record("hidden", "weight", "bias", suffix="_with_bias"))

_FLOAT_PER_TOKEN = Result(partial(_per_token, "float32"), ("hidden",))

_LINEAR_LOG_PROBS = define(
    Record(
        "linear_log_probs",
        {
            "log_prob": _FLOAT_PER_TOKEN,
            "entropy": _FLOAT_PER_TOKEN,
            "top1": Result(partial(_per_token, "int64"), ("hidden",)),
            "logsumexp": _FLOAT_PER_TOKEN,
        },
        Record("linear_log_probs_backward", _gradients("hidden", "weight", "bias")),
        autocasts=True,
        takes_outputs=False,
    )
)


def linear_cross_entropy(
    hidden: Array,
    weight: Array,
    target: Array,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
    provider: str | None = None,
    bias: Array | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> Array:
    """Returns the cross entropy of `linear(hidden, weight, bias)`, never holding all the logits.

    `hidden` is [..., H], `weight` [V, H] and `target` [...]. `reduction` is "mean", "sum" or
    "none". A `softcap` c maps each logit z to `c * tanh(z / c)`. `label_smoothing` is as in
    PyTorch, and `z_loss` times the square of a row's log-sum-exp is added to that row's loss.
    """
    if reduction not in _REDUCTIONS:
        raise ValueError(
            f"linear_cross_entropy: reduction is {reduction!r}; expected 'mean', 'sum' or 'none'"
        )
    loss = _LOSS if bias is None else _LOSS_WITH_BIAS
    return loss()(
        hidden=hidden,
        weight=weight,
        target=target,
        ignore_index=ignore_index,
        reduction=reduction,
        softcap=_softcap_member("linear_cross_entropy", softcap),
        bias=bias,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        provider=provider,
    )[0]


def linear_log_probs(
    hidden: Array,
    weight: Array,
    target: Array,
    *,
    bias: Array | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    provider: str | None = None,
) -> tuple[Array, Array, Array]:
    """Returns each row's log-probability of its target, its entropy and its argmax.

    They are of the softmax of `cap(linear(hidden, weight, bias)) / temperature`, whose logits are
    never all held. `hidden` is [..., H], `weight` [V, H], and `target` and the results [...]. The
    first two are f32 and differentiable. An ignored row gives 0, 0 and -1.
    """

    def compute(rows: Array, targets: Array) -> tuple[Array, Array, Array]:
        log_prob, entropy, top1, _ = _LINEAR_LOG_PROBS()(
            hidden=rows,
            weight=weight,
            bias=bias,
            target=targets,
            ignore_index=ignore_index,
            temperature=temperature,
            softcap=_softcap_member("linear_log_probs", softcap),
            provider=provider,
        )
        return log_prob, entropy, top1

    if is_torch(target):
        from treadle._torch.ignored_rows import kept_rows, on_rows

        kept = kept_rows(hidden, weight, target, ignore_index)
        if kept is not None:
            return on_rows(compute, hidden, target, kept)
    return compute(hidden, target)
