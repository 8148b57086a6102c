"""Softmax under a causal mask."""

from treadle._arrays import Array
from treadle._native import Operator, empty_like
from treadle._routing import compiling, route, torch_ops

_CAUSAL_SOFTMAX = Operator("causal_softmax")


def causal_softmax(
    x: Array, *, scale: float = 1.0, out: Array | None = None, provider: str | None = None
) -> Array:
    """Returns the softmax of `scale * x`, which is [..., S, L] with S <= L, under a causal mask.

    Row i covers the columns `j <= i + L - S`. The others are never read, and become 0.
    """
    if compiling() or route(x, out):
        return torch_ops().causal_softmax.into(out, (x,), (scale,), provider)
    if out is None:
        out = empty_like(x, None)
    _CAUSAL_SOFTMAX(x, out, scale, provider)
    return out
