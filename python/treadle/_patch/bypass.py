"""Decides whether a module need be called, alike in a forward and in its recomputation.

Fused and separate operators save different tensors, and activation checkpointing fails if a
recomputation saves others than its forward did. A hook may come or go in between.
"""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module

from treadle._native import AUTOGRAD, route
from treadle._patch.fp8_linear import Fp8Linear, is_decoding_step
from treadle._patch.kernels import autocast_dtype
from treadle._patch.recognition import Known
from treadle._torch.plain import can_bypass, is_plain_tensor

# Attributes of a patched class: its Known, and the forward that we gave it.
KNOWN_AS = "_treadle_known_as"
OUR_FORWARD = "_treadle_forward"
# Likewise, the known rotations which its forward calls.
ROTATIONS = "_treadle_rotations"

_saved_tensor_hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks
_is_grad_enabled = torch.is_grad_enabled
_is_compiling = torch.compiler.is_compiling


def as_in_forward(question: Any, answer: bool) -> bool:
    """Returns `answer`, or in a recomputation the one that the forward gave to this question."""
    if not _is_grad_enabled() or _is_compiling():
        return answer
    hooks = _saved_tensor_hooks(False)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return answer
    state = vars(hooks[0])
    if "treadle_answers" not in state:
        state["treadle_answers"] = _answers_behind(hooks[0])
    answers, is_recomputation = state["treadle_answers"]
    if not is_recomputation:
        answers[question].append(answer)
    elif answers.get(question):
        return answers[question].popleft()
    return answer


def _answers_behind(pack_hook: Any) -> tuple[dict[Any, collections.deque[bool]], bool]:
    """torch tells which region runs only through the hook that packs its saved tensors."""
    while hasattr(pack_hook, "__wrapped__"):
        pack_hook = pack_hook.__wrapped__
    cells = dict(zip(pack_hook.__code__.co_freevars, pack_hook.__closure__ or (), strict=True))
    answers: dict[Any, collections.deque[bool]] = collections.defaultdict(collections.deque)
    if "target_frame_ref" in cells:
        given = getattr(cells["target_frame_ref"].cell_contents(), "treadle_answers", {})
        # A copy, since a retained graph is recomputed again.
        return {question: each.copy() for question, each in given.items()}, True
    if "frame" in cells:
        cells["frame"].cell_contents.treadle_answers = answers
    return answers, False


def need_not_call(module: Module) -> bool:
    return as_in_forward(module, can_bypass(module))


def is_untraced(module: Module, x: Tensor) -> bool:
    """Whether no dispatch mode or tensor subclass must see the operators that the module runs."""
    return as_in_forward((module, "route"), route(x) <= AUTOGRAD)


def bypassed(module: Any) -> Known | None:
    """What a patched module computes, if it need not be called."""
    cls = type(module)
    known = getattr(cls, KNOWN_AS, None)
    if known is None or cls.forward is not getattr(cls, OUR_FORWARD):
        return None
    return known if as_in_forward(module, can_bypass(module) and known.holds(module)) else None


def linear_parameters(linear: Any, cls: Any = Linear) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias of a linear layer of this class that need not be called."""
    if type(linear) is not cls or not need_not_call(linear):
        return None
    parameters = linear._parameters
    if "weight" not in parameters or "bias" not in parameters:
        return None
    weight, bias = parameters["weight"], parameters["bias"]
    if not is_plain_tensor(weight) or not (bias is None or is_plain_tensor(bias)):
        return None
    return weight, bias


def fusable_parameters(linear: Any, x: Tensor) -> tuple[Tensor, Tensor | None] | None:
    """The same, if the layer can be applied to x, and not in FP8."""
    skips_fp8 = type(linear) is Fp8Linear and is_decoding_step(x)
    parameters = linear_parameters(linear, Fp8Linear if skips_fp8 else Linear)
    if parameters is None or parameters[0].dtype == x.dtype or autocast_dtype(x) is not None:
        return parameters
    return None
