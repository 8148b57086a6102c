"""TRL's trainers, with patched models and `linear_log_probs` in their heads.

Each runs TRL's own code, in which a few global names are bound anew. TRL's modules stay as they
are, so its own trainers in the same process do too.
"""

from __future__ import annotations

import warnings
from functools import partial
from types import FunctionType
from typing import Any

import trl
from torch.nn import Module
from trl.trainer import utils

import treadle
from treadle._patch.fp8_linear import uses_fp8
from treadle.compat._trl_kernel import Kernel, is_known_kernel

__all__ = ["DPOTrainer", "GRPOTrainer", "SFTTrainer"]

_ADD_HEAD = "add_fused_lm_head"
_KERNEL = "_ChunkedLogProbFunction"


def _with_globals(function: Any, replacements: dict[str, Any]) -> FunctionType:
    """A copy of the function in which, and in whose inner functions, some globals are replaced."""
    namespace = {**function.__globals__, **replacements}
    # Given a module's name, torch.compile would look globals up in that module.
    del namespace["__name__"]
    copy = FunctionType(
        function.__code__, namespace, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _looks_up(function: Any, name: str) -> bool:
    """Whether the function, or one that it defines, uses the global of this name."""
    if not isinstance(function, FunctionType) or name not in function.__globals__:
        return False
    code = function.__code__
    return any(name in getattr(each, "co_names", ()) for each in (code, *code.co_consts))


def _add_head(fp8: bool, model: Any, *args: Any, **kwargs: Any) -> None:
    """TRL calls this for the policy and the reference, before it wraps or runs either."""
    # Outside its head, TRL expects a call with labels to give logits.
    treadle.patch(model, fused_loss=False, fp8=fp8)
    replacements = {
        _KERNEL: Kernel(getattr(utils, _KERNEL)),
        # Where this holds, TRL leaves out the ignored tokens before it calls the kernel.
        "_use_triton": lambda device: device.type == "cpu" or utils._use_triton(device),
    }
    _with_globals(utils.add_fused_lm_head, replacements)(model, *args, **kwargs)


def _hash_module(fp8: bool, module: Any) -> str:
    """Keys DPO's cache of reference log-probabilities. The stock model rounds differently."""
    return f"{utils.hash_module(module)} treadle {treadle.__version__}" + (" fp8" if fp8 else "")


def _obstacle(init: Any) -> str | None:
    if not _looks_up(init, _ADD_HEAD):
        return f"its __init__ does not call {_ADD_HEAD}, as that of TRL 1.20 does"
    add_head = init.__globals__[_ADD_HEAD]
    if add_head is not getattr(utils, _ADD_HEAD, None) or not _looks_up(add_head, _KERNEL):
        return f"{_ADD_HEAD} is not that of TRL 1.20"
    if not is_known_kernel(getattr(utils, _KERNEL)):
        return "the kernel of its head does not compute what that of TRL 1.20 does"
    return None


class _OnTreadle:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        init = super().__init__.__func__  # type: ignore[attr-defined]
        obstacle = _obstacle(init)
        if obstacle is None:
            # The policy and the reference must round alike, so FP8 in one is FP8 in both.
            given = (*args, *kwargs.values())
            fp8 = any(isinstance(each, Module) and uses_fp8(each) for each in given)
            ours = {_ADD_HEAD: partial(_add_head, fp8), "hash_module": partial(_hash_module, fp8)}
            init = _with_globals(init, ours)
        else:
            trainer = f"{type(self).__name__} of TRL {trl.__version__}"
            warnings.warn(f"{trainer} runs without Treadle: {obstacle}", stacklevel=2)
        init(self, *args, **kwargs)


class SFTTrainer(_OnTreadle, trl.SFTTrainer):
    """`trl.SFTTrainer`, on Treadle's operators."""


class DPOTrainer(_OnTreadle, trl.DPOTrainer):
    """`trl.DPOTrainer`, with the policy and the reference on Treadle's operators."""


class GRPOTrainer(_OnTreadle, trl.GRPOTrainer):
    """`trl.GRPOTrainer`, with the policy and the reference on Treadle's operators."""
