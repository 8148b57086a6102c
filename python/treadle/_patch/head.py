"""The forward of a language model: its output layer and its loss.

Heads have hundreds of distinct forwards, so the stock one always runs. It gets a stand-in for
`self`, whose output layer is ours.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module

from treadle._patch.bypass import KNOWN_AS, fusable_parameters, need_not_call
from treadle._patch.generation import replayed_output
from treadle._patch.kernels import autocast_dtype, kernels_for
from treadle._patch.logits import DeferredLogits, Tape
from treadle._patch.npu import has_providers
from treadle._patch.projections import project
from treadle._patch.recognition import Known, UnknownFormError, is_transformers_code

# Attributes of the model: patch's `fused_loss`, and the names that lead to its output layer.
FUSED_LOSS_OPTION = "_treadle_fused_loss"
OUTPUT_PATH = "_treadle_output_path"
# Models that the first release pickled hold no path.
_USUAL_PATH = ("lm_head",)


def output_path(model: Any, forward_of: Callable[[Module], Any]) -> tuple[str, ...]:
    layer = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if layer is None:
        layer = getattr(model, "lm_head", None)
    name = next((name for name, each in model.named_modules() if each is layer), None)
    if not name:
        raise UnknownFormError("it has no single output layer")
    path = tuple(name.split("."))
    for depth in range(1, len(path)):
        between = model.get_submodule(".".join(path[:depth]))
        if not is_transformers_code(forward_of(between)):
            raise UnknownFormError(
                f"the forward of {type(between).__name__} is not transformers' own"
            )
    return path


class _StandIn:
    """Acts as a module, except that the layer at `path` below it is computed by `output`."""

    # torch.compile looks for it before it is set.
    _treadle_parts: Any = None

    def __init__(self, module: Module, path: tuple[str, ...], output: Callable[..., Any]) -> None:
        object.__setattr__(self, "_treadle_parts", (module, path, output))

    def __getattr__(self, name: str) -> Any:
        module, path, output = self._treadle_parts
        value = getattr(module, name)
        if not path or name != path[0]:
            return value
        # Any other output layer may be used in ways that a stand-in cannot follow, as a list is.
        can_stand_in = type(value) is Linear if len(path) == 1 else isinstance(value, Module)
        return _StandIn(value, path[1:], output) if can_stand_in else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._treadle_parts[0], name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `super()` and `isinstance`."""
        return _StandIn if self._treadle_parts is None else type(self._treadle_parts[0])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, path, output = self._treadle_parts
        if not path:
            is_usual = len(args) == 1 and not kwargs
            return output(module, args[0]) if is_usual else module(*args, **kwargs)
        known = getattr(type(module), KNOWN_AS, None)
        if not need_not_call(module) or not (known is None or known.holds()):
            return module(*args, **kwargs)
        # A wrapper's language model is a patched head itself.
        forward = type(module).forward if known is None else known.bindings[0][2]
        return forward(self, *args, **kwargs)


def _logits(layer: Module, hidden: Tensor) -> Tensor:
    return project(kernels_for(hidden), hidden, (layer,))[0]


def _deferred_logits(tapes: list[Tape], layer: Module, hidden: Tensor) -> Any:
    kernels = kernels_for(hidden)
    has_loss = kernels and (kernels.is_complete or has_providers("linear_cross_entropy", hidden))
    parameters = fusable_parameters(layer, hidden) if has_loss else None
    if parameters is None:
        return _logits(layer, hidden)
    tapes.append(Tape(lambda: _logits(layer, hidden), *parameters))
    return DeferredLogits(tapes[-1], hidden, autocast_dtype(hidden) or hidden.dtype)


def _settled(value: Any) -> Any:
    """A value for the caller: None in place of logits that only the fused loss has used."""
    if not isinstance(value, DeferredLogits):
        return value
    is_unused = value.tape.needed_by is None and value.tape.has_fused_loss
    return None if is_unused else value.real("the output")


def _without_deferred_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        # As transformers' tuples leave out what is None.
        settled = [(each, _settled(each)) for each in output]
        return tuple(new for old, new in settled if new is not None or old is None)
    if isinstance(output, dict) and any(isinstance(v, DeferredLogits) for v in output.values()):
        return type(output)(**{name: _settled(each) for name, each in output.items()})
    return _settled(output)


def _warn_of_real_logits(model: Module, tapes: list[Tape]) -> None:
    for tape in tapes:
        if tape.needed_by is not None and not torch.compiler.is_compiling():
            name = type(model).__name__
            message = f"treadle.patch: {name} computed all its logits, for {tape.needed_by}"
            warnings.warn(message, stacklevel=2)


def _wants_fused_loss(model: Module) -> bool:
    option = model.__dict__.get(FUSED_LOSS_OPTION, False)
    return model.training and torch.is_grad_enabled() if option is None else option


def has_stock_loss(model: Any) -> bool:
    """A loss of the user's own may need a real tensor, as an autograd function does."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    return model.loss_function is ForCausalLMLoss


def make_head_forward(stock: Any, known: Known) -> Callable[..., Any]:
    names = list(inspect.signature(stock.forward).parameters)[1:]
    position = names.index("labels") if "labels" in names else len(names)

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        output = replayed_output(self, run, kwargs)
        return run(self, *args, **kwargs) if output is None else output

    def run(self: Module, *args: Any, **kwargs: Any) -> Any:
        path = self.__dict__.get(OUTPUT_PATH, _USUAL_PATH)
        labels = args[position] if position < len(args) else kwargs.get("labels")
        if not known.holds():
            return stock.forward(self, *args, **kwargs)
        if labels is None or not (_wants_fused_loss(self) and has_stock_loss(self)):
            return stock.forward(_StandIn(self, path, _logits), *args, **kwargs)
        tapes: list[Tape] = []
        stand_in = _StandIn(self, path, functools.partial(_deferred_logits, tapes))
        output = _without_deferred_logits(stock.forward(stand_in, *args, **kwargs))
        _warn_of_real_logits(self, tapes)
        return output

    return forward
