"""Gives a recomputation under activation checkpointing the answers that its forward had."""

from __future__ import annotations

import collections
from typing import Any, TypeVar

import torch

Answer = TypeVar("Answer")

_saved_tensor_hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks
_is_grad_enabled = torch.is_grad_enabled
_is_compiling = torch.compiler.is_compiling


def as_in_forward(question: Any, answer: Answer) -> Answer:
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


def _answers_behind(pack_hook: Any) -> tuple[dict[Any, collections.deque[Any]], bool]:
    """torch tells which region runs only through the hook that packs its saved tensors."""
    while hasattr(pack_hook, "__wrapped__"):
        pack_hook = pack_hook.__wrapped__
    cells = dict(zip(pack_hook.__code__.co_freevars, pack_hook.__closure__ or (), strict=True))
    answers: dict[Any, collections.deque[Any]] = collections.defaultdict(collections.deque)
    if "target_frame_ref" in cells:
        given = getattr(cells["target_frame_ref"].cell_contents(), "treadle_answers", {})
        # A copy, since a retained graph is recomputed again.
        return {question: each.copy() for question, each in given.items()}, True
    if "frame" in cells:
        cells["frame"].cell_contents.treadle_answers = answers
    return answers, False
