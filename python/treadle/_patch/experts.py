"""A block's routed experts: all of them in one operator, or else only their activation."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from treadle._ops.experts import MOST_EXPERTS
from treadle._patch.bypass import KNOWN_AS, OUR_FORWARD
from treadle._patch.forms import ExpertGate
from treadle._patch.kernels import autocast_dtype, kernels_for
from treadle._patch.mlps import (
    activation_of,
    clamp_options,
    gate_halves,
    gate_pair,
    known_activations,
)
from treadle._patch.parallel import wrapped_forwards
from treadle._patch.recognition import (
    EXPERT_GATE,
    Known,
    UnknownFormError,
    has_own_forward,
    is_from,
    recognize,
)
from treadle._patch.recomputation import as_in_forward
from treadle._patch.tuning import most_tuned_tokens
from treadle._quantized.experts_layer import QuantizedExperts
from treadle._torch.plain import is_plain_tensor
from treadle._torch.tensors import dtype_name

_MODULE = "transformers.integrations.moe"
# These compute the same, from the options that a class gives transformers' decorator.
IMPLEMENTATIONS = ("auto", "grouped_mm", "batched_mm")
_KNOWN_OPTIONS = frozenset(
    ("has_gate", "has_bias", "has_post_expert_norm", "is_transposed", "is_concatenated")
)
_INPUTS = ("hidden_states", "top_k_index", "top_k_weights")
_WEIGHTS = {"gate_up": "gate_up_proj", "down": "down_proj"}
_BIASES = {"gate_up_bias": "gate_up_proj_bias", "down_bias": "down_proj_bias"}

# Reads a module's tensor. It takes the arguments of `getattr`.
Reader = Callable[[Any, str, None], Any]


def _is_dense(tensor: Any, rank: int) -> bool:
    if not (is_plain_tensor(tensor) and tensor.dim() == rank and tensor.is_contiguous()):
        return False
    # A GPU's tuned kernels read pieces of 16 bytes.
    return not tensor.is_cuda or torch.compiler.is_compiling() or tensor.data_ptr() % 16 == 0


def _is_decorated(stock: Any) -> bool:
    """Whether its forward only asks transformers' registry, with no option that is new to us."""
    if not (is_from(stock.forward, _MODULE) and is_from(stock.__init__, _MODULE)):
        return False
    registry = inspect.getclosurevars(stock.forward).nonlocals.get("experts_interface")
    options = set(stock.__init__.__code__.co_freevars) - {"original_init"}
    return registry is sys.modules[_MODULE].ALL_EXPERTS_FUNCTIONS and options <= _KNOWN_OPTIONS


@torch.compiler.assume_constant_result
def _is_stock_implementation(name: str | None) -> bool:
    function = sys.modules[_MODULE].ALL_EXPERTS_FUNCTIONS.get(name)
    return name in IMPLEMENTATIONS and is_from(function, _MODULE)


def _read_options(module: Any, known: Known, activations: dict[type, Any]) -> dict[str, Any] | str:
    """The options of `experts` that compute what the module does, or why there are none."""
    if not module.has_gate or getattr(module, "has_post_expert_norm", False):
        return "it has no gate, or has a norm after each expert"
    if EXPERT_GATE in module.__dict__:
        return "the instance has a gate of its own"
    activation = activation_of(module, known, activations)
    options = clamp_options(module, known, activation) if "limit" in known.names else {}
    if activation is None or options is None or not known.holds(module):
        return "its activation has a hook, or is not one of ours"
    return {**options, "activation": activation, "interleaved": known.form.interleaved}


def _read_tensors(module: Any, read: Reader) -> dict[str, Any] | str:
    """The weights and biases as `experts` takes them, or why it cannot."""
    if "parametrizations" in module._modules:
        return "its weights have a parametrization"
    names = {**_WEIGHTS, **_BIASES} if module.has_bias else _WEIGHTS
    tensors: dict[str, Any] = {key: read(module, name, None) for key, name in names.items()}
    for key, each in tensors.items():
        # Between calls, sharding may leave a parameter empty or flat.
        if not _is_dense(each, 3 if key in _WEIGHTS else 2):
            return "its weights are not whole, plain and aligned tensors"
        if each.dtype != tensors["gate_up"].dtype:
            return "its weights differ in dtype"
    if len(tensors["down"]) > MOST_EXPERTS:
        return f"it has more than {MOST_EXPERTS} experts"
    if module.is_transposed:
        tensors |= {name: tensors[name].mT for name in ("gate_up", "down")}
    return tensors


def _read_block(
    module: Any, known: Known, activations: dict[type, Any], read: Reader = getattr
) -> dict[str, Any] | str:
    """The arguments of `experts` that the module holds, or why it is not that operator."""
    implementation = module.config._experts_implementation
    if not _is_stock_implementation(implementation):
        return f"its implementation, {implementation}, has its own products"
    options = _read_options(module, known, activations)
    if isinstance(options, str):
        return options
    tensors = _read_tensors(module, read)
    return tensors if isinstance(tensors, str) else {**tensors, **options}


def fixed_options_of(module: Any, stock: Any) -> dict[str, Any]:
    """The options with which `experts` can take the module's place for good, patched or not.

    Raises UnknownFormError.
    """
    known = recognize(stock)
    if not (isinstance(known.form, ExpertGate) and _is_decorated(stock)):
        raise UnknownFormError("its forward is not a known form")
    if has_own_forward(module):
        raise UnknownFormError("it runs in parallel, or has a forward of its own")
    name = module.config._experts_implementation
    function = sys.modules[_MODULE].ALL_EXPERTS_FUNCTIONS.get(name)
    if function is not None and not is_from(function, "transformers"):
        raise UnknownFormError(f"its implementation, {name}, is not transformers' own")
    options = _read_options(module, known, known_activations())
    if isinstance(options, str):
        raise UnknownFormError(options)
    if isinstance(reason := _read_tensors(module, getattr), str):
        raise UnknownFormError(reason)
    return options


def _read_shard(module: Module, name: str, default: None) -> Any:
    """What transformers' parallelism puts in a parameter's place during a call."""
    tensor: Any = getattr(module, name, default)
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _most_tokens(block: dict[str, Any]) -> float:
    """The mean number of tokens to an expert up to which our operator should run."""
    down = block["down"]
    width, inner = map(int, down.shape[1:])
    is_transposed, activation = not down.is_contiguous(), block["activation"]
    return most_tuned_tokens(down.device, down.dtype, width, inner, is_transposed, activation)


def most_tokens_of(module: Module, cls: Any) -> float:
    """`_most_tokens` of a module of this patched class. Raises UnknownFormError in place of 0."""
    if isinstance(module, QuantizedExperts):
        return torch.inf
    if getattr(cls, OUR_FORWARD, None) is None:
        raise UnknownFormError("its products are transformers' own")
    read = _read_shard if wrapped_forwards(module) else getattr
    block = _read_block(module, getattr(cls, KNOWN_AS), known_activations(), read)
    if isinstance(block, str):
        raise UnknownFormError(block)
    down = block["down"]
    if kernels_for(down) is None or not (most := _most_tokens(block)):
        kind = dtype_name(down.dtype)
        raise UnknownFormError(
            f"no provider is tuned for its {kind} products on {down.device.type}"
        )
    if autocast_dtype(down) not in (None, down.dtype):
        raise UnknownFormError("autocast is on, to another dtype than its weights'")
    return most


def make_experts_forward(stock: Any, known: Known) -> Callable[..., Tensor] | None:
    """Returns None if the class has a forward of its own, and does not ask the registry."""
    if not _is_decorated(stock):
        return None
    activations, stock_forward = known_activations(), stock.forward

    def run(module: Module, x: Any, ids: Any, weights: Any) -> Tensor | None:
        kernels = kernels_for(x)
        if kernels is None or stock.forward is not stock_forward:
            return None
        block = _read_block(module, known, activations)
        if isinstance(block, str) or block["down"].dtype != x.dtype:
            return None
        are_usual = type(ids) is Tensor and is_plain_tensor(weights) and x.dim() == ids.dim() == 2
        if not are_usual or weights.shape != ids.shape or autocast_dtype(x) not in (None, x.dtype):
            return None
        most = _most_tokens(block)
        is_faster = most == torch.inf or ids.numel() <= most * len(block["down"])
        if not as_in_forward((module, "experts"), is_faster):
            return None
        return kernels.experts(x.contiguous(), weights, ids, **block)

    def forward(self: Module, *args: Any, **kwargs: Any) -> Tensor:
        inputs = [*args, *[kwargs[name] for name in _INPUTS[len(args) :] if name in kwargs]]
        is_usual = len(inputs) == len(args) + len(kwargs) == len(_INPUTS)
        out = run(self, *inputs) if is_usual else None
        return stock.forward(self, *args, **kwargs) if out is None else out

    return forward


def make_expert_gate(stock: Any, known: Known) -> Callable[..., Tensor]:
    activations, is_clamped = known_activations(), "limit" in known.names

    def apply_gate(self: Module, gate_up: Tensor) -> Tensor:
        kernels = kernels_for(gate_up) if known.holds(self) else None
        activation = activation_of(self, known, activations)
        options = clamp_options(self, known, activation) if is_clamped else {}
        product = None
        if kernels is not None and activation is not None and options is not None:
            if known.form.interleaved:
                product = gate_pair(
                    kernels, activation, gate_up[..., ::2], gate_up[..., 1::2], options
                )
            else:
                product = gate_halves(kernels, activation, gate_up, options)
        return getattr(stock, EXPERT_GATE)(self, gate_up) if product is None else product

    return apply_gate
