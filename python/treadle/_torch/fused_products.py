"""The fused products, for plain tensors outside autograd, and where they beat torch's products."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _policy
from treadle._native import Operator, empty_for_linear, empty_like
from treadle._providers import explain, fit_of, providers
from treadle._torch.activations import GATED_OPERATORS, gelu_flags

_GATED_LINEAR, _GATE_UP_GRADIENTS = Operator("gated_linear"), Operator("gate_up_gradients")
_LINEAR_SUM, _LINEAR_LIST = Operator("linear_sum"), Operator("linear_list")
# With fewer, the tiles of a fused kernel seldom fill a GPU.
_LEAST_ROWS = 512
# Up to these, decoding has kernels of its own: on any GPU, and on Hopper.
FEW_ROWS, _SHORT_ROWS = 8, 128
_MOST_REMEMBERED_SUMS = 1024
_prefers_linear_sum: dict[tuple[object, ...], bool] = {}


@functools.lru_cache(maxsize=64)
def _fuses_on(device: torch.device, policies: object) -> bool:
    """`policies` is only a key. One that chooses other providers for the steps must see them."""
    products = [name for name in providers("linear", device) if name != "hopper"]
    has_defaults = products[:2] == ["native", "cublas"]
    return has_defaults and all(providers(op, device)[:1] == ["native"] for op in GATED_OPERATORS)


@functools.lru_cache(maxsize=64)
def _has_hopper(device: torch.device, policies: object) -> bool:
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
    return is_hopper and providers("linear", device)[:1] == ["hopper"]


def fuses(x: Tensor, cast_to: torch.dtype | None = None, decodes: bool = False) -> bool:
    """Whether products of x should be these. The library still decides each call by its shapes.

    `decodes` says that the caller's also suit few rows.
    """
    if not x.is_cuda or (cast_to or x.dtype) not in (torch.bfloat16, torch.float16):
        return False
    key = x.device, (_policy.thread.policy, _policy.process_policy)
    if _policy.is_batch_invariant():
        return _has_hopper(*key)
    count, width = x.numel(), x.shape[-1]
    if decodes and count <= FEW_ROWS * width:
        return _fuses_on(*key)
    is_short = decodes and count <= _SHORT_ROWS * width
    return (is_short or count >= _LEAST_ROWS * width) and _has_hopper(*key) and _fuses_on(*key)


def has_short_kernel(x: Tensor) -> bool:
    """Whether Hopper's kernel of up to 128 rows is there for products of x."""
    return x.numel() <= _SHORT_ROWS * x.shape[-1] and fuses(x, decodes=True)


def prefers_linear_sum(inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    """Only Hopper's kernel beats torch: the composite rounds less, and is up to a tenth slower."""
    layouts = [(each.shape, each.stride(), each.data_ptr() % 16) for each in (*inputs, *weights)]
    key = (inputs[0].device, _policy.thread.policy, _policy.process_policy, *layouts)
    known = _prefers_linear_sum.get(key)
    if known is None:
        if len(_prefers_linear_sum) >= _MOST_REMEMBERED_SUMS:
            _prefers_linear_sum.clear()
        choice = explain(_LINEAR_SUM, inputs, weights, empty_for_linear(inputs[0], weights[0]))
        known = choice.provider == "hopper" or fit_of(choice).is_named_by_policy
        _prefers_linear_sum[key] = known
    return known


def gated_linear(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    activation: str,
    keeps_halves: bool,
    **members: Any,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns `act(gate) * up`, and gate and up if they are to be kept."""
    out = empty_for_linear(x, gate_weight)
    gate, up = (empty_like(out), empty_like(out)) if keeps_halves else (None, None)
    _GATED_LINEAR(x, gate_weight, up_weight, out, gate, up, **gelu_flags(activation), **members)
    return out, gate, up


def gate_up_gradients(
    grad_out: Tensor,
    weight: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: str,
    for_weight: bool,
    **lora: Tensor,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the gradients of gate and up, and `act(gate) * up` for that of the weight."""
    hidden = up.new_empty(up.shape) if for_weight else None
    results = empty_like(gate), empty_like(up), hidden
    _GATE_UP_GRADIENTS(grad_out, weight, gate, up, *results, **gelu_flags(activation), **lora)
    return results


def sum_in_torch(grads: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """Returns the sum of `grad @ weight`."""
    total = grads[0].mm(weights[0])
    for grad, weight in zip(grads[1:], weights[1:], strict=True):
        total.addmm_(grad, weight)
    return total


def shared_input_gradient(grads: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """The same, by `linear_sum` where that is faster."""
    transposed = [weight.t() for weight in weights]
    if not prefers_linear_sum(grads, transposed):
        return sum_in_torch(grads, weights)
    out = empty_for_linear(grads[0], transposed[0])
    _LINEAR_SUM(grads, transposed, out)
    return out


def shared_input_outputs(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], **norm: Any
) -> list[Tensor]:
    """Returns `linear(x, weight, bias)` for each weight."""
    has_bias = [bias is not None for bias in biases]
    if any(has_bias) != all(has_bias):
        pairs = zip(weights, biases, strict=True)
        return [shared_input_outputs(x, [weight], [bias], **norm)[0] for weight, bias in pairs]
    outs = [empty_for_linear(x, weight) for weight in weights]
    _LINEAR_LIST([x] * len(outs), weights, outs, biases if any(has_bias) else None, **norm)
    return outs


def shared_input_weight_gradients(grads: Sequence[Tensor], x: Tensor) -> list[Tensor]:
    """Returns `grad.t() @ x` for each, of matrices."""
    # Alone, such a product is no faster by `hopper`. An expanded factor would have no fast kernel.
    if len(grads) < 2 or not all(each.is_contiguous() for each in (*grads, x)):
        return [grad.t().mm(x) for grad in grads]
    outs = [x.new_empty(grad.shape[1], x.shape[1]) for grad in grads]
    _LINEAR_LIST([grad.t() for grad in grads], [x.t()] * len(outs), outs)
    return outs
