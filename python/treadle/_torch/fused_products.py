"""The fused products, for plain tensors outside autograd, and where they beat torch's products."""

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
# Decoding has kernels of its own up to the first count on any GPU, and the second on Hopper.
FEW_ROWS, _SHORT_ROWS = 8, 128


@_policy.cached_per_policy
def _providers_on(device: torch.device) -> tuple[bool, bool]:
    """Whether `hopper` leads the products, and whether the unfused steps have their defaults.

    Fusing would hide those steps from other providers that a policy has chosen for them.
    """
    products = providers("linear", device)
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
    has_defaults = [name for name in products if name != "hopper"][:2] == ["native", "cublas"]
    has_defaults &= all(providers(op, device)[:1] == ["native"] for op in GATED_OPERATORS)
    return is_hopper and products[:1] == ["hopper"], has_defaults


def fuses(x: Tensor, cast_to: torch.dtype | None = None, decodes: bool = False) -> bool:
    """Whether to use the fused products on x. The library still decides each call by its shapes.

    `decodes` says that the caller's products also have kernels for few rows.
    """
    if not x.is_cuda or (cast_to or x.dtype) not in (torch.bfloat16, torch.float16):
        return False
    has_hopper, has_defaults = _providers_on(x.device)
    if _policy.is_batch_invariant():
        return has_hopper
    count, width = x.numel(), x.shape[-1]
    if decodes and count <= FEW_ROWS * width:
        return has_defaults
    is_short = decodes and count <= _SHORT_ROWS * width
    return (is_short or count >= _LEAST_ROWS * width) and has_hopper and has_defaults


def has_short_kernel(x: Tensor) -> bool:
    """Whether Hopper's kernel of up to 128 rows is there for products of x."""
    return x.numel() <= _SHORT_ROWS * x.shape[-1] and fuses(x, decodes=True)


@_policy.cached_per_policy
def _answer_for(*_: object) -> list[bool]:
    """A list for the caller to fill, since the cache must not keep the tensors themselves."""
    return []


def prefers_linear_sum(inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    """Only Hopper's kernel beats torch: the composite rounds less, and is up to a tenth slower."""
    layouts = [(each.shape, each.stride(), each.data_ptr() % 16) for each in (*inputs, *weights)]
    answer = _answer_for(inputs[0].device, *layouts)
    if not answer:
        choice = explain(_LINEAR_SUM, inputs, weights, empty_for_linear(inputs[0], weights[0]))
        answer.append(choice.provider == "hopper" or fit_of(choice).is_named_by_policy)
    return answer[0]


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
    """As `sum_in_torch`, but by `linear_sum` where that is faster."""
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
