"""Works out whether a CUDA graph can stand in for a model's forward, and what it depends on."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import _has_any_global_hook

from treadle import _policy
from treadle._patch import linear_attention
from treadle._patch.bypass import KNOWN_AS, ROTATIONS
from treadle._patch.decoding import NotServedError
from treadle._patch.experts import most_tokens_of
from treadle._patch.forms import Role
from treadle._patch.recognition import UnknownFormError, is_transformers_hook, role_by_name
from treadle._patch.tuning import FEW_TOKENS
from treadle._torch.plain import PLAIN_TYPES

# The attribute of a head that holds patch's `graphs`.
GRAPHS_OPTION = "_treadle_graphs"
DEVICE_TYPE = "cuda"

# Their forwards keep no state on the host that a replay would miss.
_TRUSTED = (
    "transformers.models.",
    "transformers.activations",
    "torch.nn.modules.",
    "peft.tuners.lora.",
    "peft.utils.",
    "treadle.",
)
# Qwen-VL sets `rope_deltas` anew in each call, but it reaches a step only through its positions.
_UNWATCHED = frozenset(vars(Module())) - {"training"} | {"rope_deltas"}
PRIMITIVES = (bool, int, float, str, type(None))


def _frozen(value: Any) -> Any:
    kind = type(value)
    if kind in PRIMITIVES:
        return value
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape, value.stride(), value.dtype
    if kind is dict:
        return [(name, _frozen(each)) for name, each in value.items()]
    if kind in (list, tuple, set):
        return [*map(_frozen, value)]
    return id(value)


def _check_class(cls: Any) -> Any:
    """Returns the code of its forward, and of the stock one behind that."""
    forwards = [base.forward for base in cls.__mro__ if "forward" in vars(base)][:2]
    known = (getattr(cls, KNOWN_AS, None), *getattr(cls, ROTATIONS, ()))
    is_intact = all(each.holds() for each in known if each is not None)
    for forward in forwards:
        if not (is_intact and (getattr(forward, "__module__", None) or "").startswith(_TRUSTED)):
            raise NotServedError(f"the code of {cls.__name__} is yours, or another library's")
    return [forward.__code__ for forward in forwards]


def _check_experts(module: Module) -> None:
    """transformers' implementations may wait for the device, which a graph cannot."""
    try:
        if most_tokens_of(module, type(module)) <= FEW_TOKENS:
            raise UnknownFormError("ours are tuned only for few tokens")
    except UnknownFormError as error:
        raise NotServedError(f"it has experts, and {error}") from None


def _is_our_linear_attention(cls: type) -> bool:
    known = getattr(cls, KNOWN_AS, None)
    return known is not None and known.form.role is Role.LINEAR_ATTENTION


def linear_attention_indices(model: Any) -> set[int]:
    """The layers of a cache that our linear attentions use."""
    return {each.layer_idx for each in model.modules() if _is_our_linear_attention(type(each))}


def _check_instance(module: Module, is_root: bool) -> None:
    own = module.__dict__
    for hooks in (own["_forward_hooks"], own["_forward_pre_hooks"]):
        for hook in hooks.values() if hooks else ():
            if not is_transformers_hook(hook):
                raise NotServedError(f"a {type(module).__name__} has a hook")
    # accelerate wraps the root's forward for mixed precision, and ours runs within that.
    is_wrapped = "forward" in own and not (is_root and "_original_forward" in own)
    if is_wrapped or own.get("_compiled_call_impl") is not None:
        raise NotServedError(f"a {type(module).__name__} is compiled, or has a forward of its own")
    if own["training"] and own.get("p") and isinstance(module, torch.nn.Dropout):
        raise NotServedError("it has dropout, and is in training mode")
    if "rope_type" in own and any(kind in str(own["rope_type"]) for kind in ("dynamic", "long")):
        raise NotServedError("its rotation's frequencies change with the length")


def signature_of(model: Any) -> list[Any]:
    """A graph is good for as long as this stays equal. Raises NotServedError."""
    if not model.__dict__.get(GRAPHS_OPTION, True):
        raise NotServedError("graphs is False")
    device = model.device
    if device.type != DEVICE_TYPE:
        raise NotServedError("it is not on a CUDA device")
    if not getattr(model, "_can_compile_fullgraph", False):
        raise NotServedError("transformers does not declare its forward free of branches on data")
    if _has_any_global_hook():
        raise NotServedError("a global hook is set")
    signature: list[Any] = [_settings(device)]
    codes: dict[type, Any] = {}
    of_experts: set[type] = set()
    of_linear_attentions: set[type] = set()
    configs: dict[int, Any] = {}
    modules: list[Any] = [model]
    for module in modules:
        cls, own = type(module), module.__dict__
        if cls not in codes:
            codes[cls] = _check_class(cls)
            if role_by_name(cls) is Role.EXPERTS:
                of_experts.add(cls)
            if _is_our_linear_attention(cls):
                of_linear_attentions.add(cls)
        _check_instance(module, module is model)
        if cls in of_experts:
            _check_experts(module)
        if cls in of_linear_attentions and (reason := linear_attention.why_stock(module, True)):
            raise NotServedError(f"it has linear attention, and {reason}")
        signature += cls, [_frozen(own[name]) for name in own.keys() - _UNWATCHED]
        for tensor in (*own["_parameters"].values(), *own["_buffers"].values()):
            if tensor is not None and (type(tensor) not in PLAIN_TYPES or tensor.device != device):
                raise NotServedError("its weights are not all plain tensors on one device")
            signature.append(_frozen(tensor))
        if hasattr(config := own.get("config"), "__dict__"):
            configs[id(config)] = config
        modules += [child for child in own["_modules"].values() if child is not None]
    return [signature, codes, [_frozen(vars(config)) for config in configs.values()]]


def _settings(device: torch.device) -> tuple[Any, ...]:
    """What a graph depends on outside the model."""
    return (
        device,
        torch.get_device_module(device).current_stream(device),
        _policy.thread.policy,
        _policy.process_policy,
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.is_inference_mode_enabled(),
        torch.backends.cuda.matmul.fp32_precision,
    )
