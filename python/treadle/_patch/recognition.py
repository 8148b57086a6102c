"""Tells which form a class or a function computes."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import FunctionType, ModuleType
from typing import Any

import torch

from treadle._patch import forms
from treadle._patch.aliases import can_alias, module_of
from treadle._patch.fingerprint import Binding, Fingerprint, UnreadableError, fingerprint
from treadle._patch.forms import Role, Spelling

# Our forwards look these up in the stock module at each call, so their code may be any.
ROTATION_NAME = "apply_rotary_pos_emb"
EAGER_NAME = "eager_attention_forward"
REGISTRY_NAME = "ALL_ATTENTION_FUNCTIONS"
# The last only chooses between two ways to one result.
BY_NAME = (ROTATION_NAME, EAGER_NAME, REGISTRY_NAME, "ACT2FN", "is_torchdynamo_exporting")
# The method through which transformers' implementations of experts apply their activation.
EXPERT_GATE = "_apply_gate"

_OLD_CACHE = "past_key_values"
_BY_DIGEST = {spelling.digest: spelling for spelling in forms.SPELLINGS}
_DECLARED: dict[type, Known] = {}
# How the names of classes end.
_ROLE_WORDS = (
    ("Norm", Role.NORM),
    ("Experts", Role.EXPERTS),
    ("Router", Role.ROUTER),
    ("MLP", Role.MLP),
    ("Mlp", Role.MLP),
    ("FeedForward", Role.MLP),
    ("Attention", Role.ATTENTION),
    ("DeltaNet", Role.LINEAR_ATTENTION),
    ("DecoderLayer", Role.LAYER),
)


class UnknownFormError(Exception):
    """The message says why the code stays stock."""


@dataclass(frozen=True)
class Known:
    """Code whose form is known."""

    form: Any
    # The stock code, without its decorators.
    function: Any
    bindings: tuple[Binding, ...]
    # The attribute that fills each of the form's slots.
    names: Mapping[str, str] = field(default_factory=dict)
    # The helpers that an instance could hide behind attributes of its own.
    methods: tuple[str, ...] = ()
    # Reloading tools put new code into old functions.
    codes: tuple[Any, ...] = ()

    def holds(self, module: torch.nn.Module | None = None) -> bool:
        """Whether the code is still what was recognised. It is asked at each call."""
        for holder, name, value in self.bindings:
            if getattr(holder, name, None) is not value:
                return False
        for name in self.methods:  # noqa: SIM110, as a generator costs more than the test
            if module is not None and name in module.__dict__:
                return False
        return True

    @property
    def modeling(self) -> ModuleType:
        return sys.modules[self.function.__globals__["__name__"]]

    @property
    def cache_keyword(self) -> str:
        parameters = inspect.signature(self.function).parameters
        return next((name for name in ("cache", "cache_params") if name in parameters), _OLD_CACHE)


def is_from(function: Any, *packages: str) -> bool:
    # functools.wraps copies __module__, but not the globals.
    module = getattr(function, "__globals__", {}).get("__name__", "")
    return any(module == each or module.startswith(f"{each}.") for each in packages)


def wrappers_of(function: Any) -> Iterator[Any]:
    """The function, and then each that it wraps."""
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def is_transformers_code(function: Any) -> bool:
    # Its decorators include torch's no_grad and one of the package `kernels`.
    *wrappers, innermost = wrappers_of(function)
    return is_from(innermost, "transformers") and all(
        is_from(each, "transformers", "kernels", "torch") for each in wrappers
    )


def is_transformers_hook(hook: Any) -> bool:
    """Those only record outputs, and do nothing unless a call asks for them."""
    return getattr(hook, "__module__", "").startswith("transformers.")


def has_own_forward(module: torch.nn.Module) -> bool:
    """accelerate's does not count: it moves tensors, and calls the class's."""
    own = module.__dict__
    return "forward" in own and "_old_forward" not in own


def _is_harmless(wrapper: Any) -> bool:
    """Whether our forward may do without this decorator."""
    if is_from(wrapper, "transformers.utils.deprecation"):
        # A call that uses the older name goes to the stock forward.
        old_name = inspect.getclosurevars(wrapper).nonlocals.get("old_name")
        return old_name in (_OLD_CACHE, "cache_params")
    if is_from(wrapper, "transformers.integrations.accelerate"):
        # Our forward of a linear attention runs these hooks too.
        return inspect.getclosurevars(wrapper).nonlocals.get("child_module_names") == ["conv1d"]
    if is_from(wrapper, "transformers.modeling_layers"):
        # transformers wraps the forward of our subclass too.
        return wrapper.__code__.co_name == "forward_with_checkpointing"
    # These only choose among implementations of a function.
    if is_from(wrapper, "transformers.integrations.hub_kernels"):
        return "torch_function" in wrapper.__code__.co_freevars
    return is_from(wrapper, "kernels") and wrapper.__code__.co_name == "new_forward"


def _undecorated(function: Any) -> Any:
    """Without the decorators that are known to leave its result alone."""
    if isinstance(function, torch.nn.Module) and is_from(function.forward, "kernels"):
        # Where that package is installed, transformers turns a function into a module.
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    while _is_harmless(function):
        function = function.__wrapped__
    return function


def method_of(cls: type) -> str:
    return EXPERT_GATE if hasattr(cls, EXPERT_GATE) else "forward"


def read(holder: Any, name: str, by_name: Collection[str] = BY_NAME) -> tuple[Any, Fingerprint]:
    """A class's method or a module's function, undecorated, and its fingerprint."""
    function = _undecorated(getattr(holder, name))
    try:
        if hasattr(function, "__wrapped__"):
            raise UnreadableError("it has a decorator that is not known")
        owner = holder if isinstance(holder, type) else None
        return function, fingerprint(function, owner, by_name, _undecorated)
    except UnreadableError as error:
        raise UnknownFormError(f"its {name} is not a known form: {error}") from None


def spelling_of(found: Fingerprint) -> Spelling | None:
    return _BY_DIGEST.get(found.digest_with_names) or _BY_DIGEST.get(found.digest)


def _match(holder: Any, name: str) -> Known:
    function, found = read(holder, name)
    spelling = spelling_of(found)
    if spelling is None or isinstance(holder, type) == spelling.form.is_function:
        raise UnknownFormError(f"its {name} is not a known form")
    return _known(holder, name, function, found, spelling)


def _known(holder: Any, name: str, function: Any, found: Fingerprint, spelling: Spelling) -> Known:
    helpers = [value for _, _, value in found.bindings if isinstance(value, FunctionType)]
    return Known(
        spelling.form,
        function,
        ((holder, name, getattr(holder, name)), *found.bindings),
        dict(zip(spelling.slots.split(), found.attributes, strict=False)),
        tuple(each for owner, each, _ in found.bindings if isinstance(owner, type)),
        tuple(each.__code__ for each in (function, *helpers)),
    )


def recognize_lora(cls: type) -> Known:
    """Describes a class with the forward of PEFT's `lora.Linear`."""
    # Only a call with keywords, or of a layer that is both merged and disabled, reaches these.
    unused = ("VARIANT_KWARG_KEYS", "_mixed_batch_forward", "unmerge")
    function, found = read(cls, "forward", unused)
    if found.digest_with_names != forms.LORA.digest:
        raise UnknownFormError("its forward is not a known form")
    return _known(cls, "forward", function, found, forms.LORA)


def is_head(cls: type) -> bool:
    """Whether it is a language model of transformers that takes labels."""
    generation = sys.modules.get("transformers.generation.utils")
    return (
        generation is not None
        and issubclass(cls, generation.GenerationMixin)
        and any(
            "labels" in inspect.signature(base.forward).parameters
            for base in cls.__mro__
            if "forward" in vars(base) and hasattr(base, "forward")
        )
    )


def _loss_bindings() -> tuple[Binding, ...]:
    """Deferred logits pass through these, so they must not hand them to an autograd function."""
    from transformers.loss import loss_utils

    bindings = []
    for holder, name in (
        (loss_utils, "ForCausalLMLoss"),
        (loss_utils, "fixed_cross_entropy"),
        (torch.nn.functional, "cross_entropy"),
    ):
        if not is_from(getattr(holder, name, None), holder.__name__):
            raise UnknownFormError(f"{holder.__name__}.{name} has been replaced")
        bindings.append((holder, name, getattr(holder, name)))
    return tuple(bindings)


def recognize(cls: Any) -> Known:
    """Describes a class whose code, its own or inherited, we can replace."""
    for base in cls.__mro__:
        declared = _DECLARED.get(base)
        if declared is not None and declared.holds():
            _, name, value = declared.bindings[0]
            if getattr(cls, name) is value:
                return replace(declared, bindings=((cls, name, value), *declared.bindings))
    forward = cls.forward
    own = (cls, "forward", forward)
    if forward is torch.nn.RMSNorm.forward and is_from(forward, "torch"):
        return Known(forms.TorchNorm(), forward, (own,))
    if is_head(cls):
        if not is_transformers_code(forward):
            raise UnknownFormError("its forward is not transformers' own")
        return Known(forms.Head(), inspect.unwrap(forward), (own, *_loss_bindings()))
    if is_from(forward, "torch"):
        raise UnknownFormError("no operator of Treadle's replaces it")
    return _match(cls, method_of(cls))


def recognize_function(modeling: ModuleType, name: str, role: Role) -> Known | None:
    try:
        known = _match(modeling, name)
    except (UnknownFormError, AttributeError):
        return None
    return known if known.form.role is role else None


def rotations_called_by(function: Any) -> dict[str, Known]:
    """The known rotations among the globals that the function calls, by their names."""
    modeling = module_of(function)
    if modeling is None:
        return {}
    found = {}
    for name in function.__code__.co_names:
        is_candidate = "rotary" in name and can_alias(function, name)
        if is_candidate and (known := recognize_function(modeling, name, Role.ROTATION)):
            found[name] = known
    return found


def role_by_name(cls: type) -> Role | None:
    """What a class of no known form seems to be. It only decides what is reported."""
    if is_head(cls):
        return Role.HEAD
    for base in cls.__mro__:
        for word, role in _ROLE_WORDS:
            if base.__name__.removesuffix("Gated").endswith(word):
                return role
    return None


def declare(cls: Any, like: Any) -> None:
    for name, value in (("cls", cls), ("like", like)):
        if not (isinstance(value, type) and issubclass(value, torch.nn.Module)):
            raise TypeError(
                f"register_form: {name} is {value!r}; expected a subclass of torch.nn.Module"
            )
    try:
        known = recognize(like)
    except UnknownFormError as error:
        raise ValueError(f"register_form: like is {like.__name__}, but {error}") from None
    name = known.bindings[0][1]
    if not hasattr(cls, name):
        raise ValueError(f"register_form: {cls.__name__} has no {name}, which {like.__name__} has")
    kept = _loss_bindings() if known.form.role is Role.HEAD else ()
    _DECLARED[cls] = replace(known, bindings=((cls, name, getattr(cls, name)), *kept), methods=())
