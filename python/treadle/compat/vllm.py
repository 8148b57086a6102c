"""A plug-in for vLLM 0.35: norms, rotary embedding, gated activations and their FP8 forms.

vLLM calls `register` in each of its processes, so it changes nothing that the user has not chosen.
"""

import os
import warnings

__all__ = ["ir_op_priority", "register"]

_VARIABLE = "TREADLE_VLLM_OPS"
_PARTS = ("layers", "fp8")
_IR_OPS = ("rms_norm", "fused_add_rms_norm", "rotary_embedding", "rotary_embedding_query_only")


def ir_op_priority() -> dict[str, list[str]]:
    """The `ir_op_priority` of vLLM's `kernel_config` that tries Treadle first."""
    return {name: ["treadle"] for name in _IR_OPS}


def _chosen_parts() -> set[str]:
    text = os.environ.get(_VARIABLE, "")
    parts = {part.strip() for part in text.split(",")} - {""}
    if not parts <= set(_PARTS):
        raise ValueError(f"{_VARIABLE} is {text!r}; expected layers, fp8 or both, between commas")
    return parts


def register() -> None:
    """Offers Treadle to vLLM's IR operators, and adds the parts that TREADLE_VLLM_OPS names.

    A second call does nothing more.
    """
    parts = _chosen_parts()
    try:
        from treadle.compat import _vllm_ir

        _vllm_ir.register()
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        problem = f"Treadle's plug-in is for vLLM 0.35, and does not fit this one: {error}"
        if parts:
            raise RuntimeError(problem) from error
        # Merely installing Treadle must not stop another release of vLLM.
        warnings.warn(problem, stacklevel=2)
        return
    if "layers" in parts:
        from vllm import envs

        from treadle.compat import _vllm_layers

        _vllm_layers.register()
        # The layers change the graph, and vLLM keys its compiled graphs by these variables.
        envs.environment_variables[_VARIABLE] = lambda: ",".join(sorted(parts))
    if "fp8" in parts:
        from treadle.compat import _vllm_fp8

        _vllm_fp8.register()
