"""Subclasses of those layers of vLLM that have no IR operator. A declined call runs vLLM's code."""

from typing import Any

from torch import Tensor
from vllm.config import get_cached_compilation_config
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers import activation, layernorm

import treadle
from treadle.compat._vllm_support import serves


class _Replacement:
    name: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Under Inductor vLLM turns every layer's kernel off, so only one that is named stays off.
        self._is_on = f"-{self.name}" not in get_cached_compilation_config().custom_ops

    def _serves(self, op: str, *tensors: Tensor) -> bool:
        return self._is_on and serves(op, *tensors)


class TreadleSiluAndMul(_Replacement, activation.SiluAndMul):
    def forward(self, x: Tensor) -> Tensor:
        return treadle.silu_and_mul(x) if self._serves("silu_and_mul", x) else super().forward(x)


class TreadleMulAndSilu(_Replacement, activation.MulAndSilu):
    def forward(self, x: Tensor) -> Tensor:
        if not self._serves("swiglu", x):
            return super().forward(x)
        half = x.shape[-1] // 2
        return treadle.swiglu(x[..., :half], x[..., half:])


class TreadleSiluAndMulWithClamp(_Replacement, activation.SiluAndMulWithClamp):
    def forward(self, x: Tensor) -> Tensor:
        if not (self._serves("silu_and_mul", x) and self.swiglu_limit > 0):
            return super().forward(x)
        limit = self.swiglu_limit
        return treadle.silu_and_mul(x, limit=limit, alpha=self.alpha, up_offset=self.beta)


class TreadleSwigluOAIAndMul(_Replacement, activation.SwigluOAIAndMul):
    def forward(self, x: Tensor) -> Tensor:
        if not (self._serves("swiglu", x) and self.limit > 0):
            return super().forward(x)
        up, gate = x[..., 1::2], x[..., ::2]
        return treadle.swiglu(up, gate, limit=self.limit, alpha=self.alpha, up_offset=1.0)


class TreadleGeluAndMul(_Replacement, activation.GeluAndMul):
    def forward(self, x: Tensor) -> Tensor:
        if not self._serves("gelu_and_mul", x):
            return super().forward(x)
        return treadle.gelu_and_mul(x, approximate=self.approximate)


class TreadleRMSNormGated(_Replacement, layernorm.RMSNormGated):
    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        if (
            z is not None
            and z.shape == x.shape
            and self.norm_before_gate
            and self.group_size in (None, x.shape[-1])
            and self.activation in ("silu", "swish")
            and self._serves("gated_rms_norm", x, z, self.weight)
        ):
            return treadle.gated_rms_norm(x, z, self.weight, self.eps)
        return super().forward(x, z)


def _keep_fused_quantization() -> None:
    """vLLM finds the kernel that also quantises an activation by the layer's exact class."""
    from vllm.model_executor.layers.fusion import fused_act_quant

    for table in fused_act_quant._FUSED_ACT_QUANT, fused_act_quant._FUSED_ACT_QUANT_SUPPORT:
        for (layer, key), value in list(table.items()):
            if layer is activation.SiluAndMul:
                table[TreadleSiluAndMul, key] = value


def register() -> None:
    replaced = {ours: ours.__bases__[1] for ours in _Replacement.__subclasses__()}
    for ours, theirs in replaced.items():
        if (other := op_registry_oot.get(theirs.__name__, ours)) is not ours:
            raise RuntimeError(
                f"TREADLE_VLLM_OPS names layers, but {other.__module__} has already replaced "
                f"vLLM's {theirs.__name__}"
            )
    for ours, theirs in replaced.items():
        if theirs.__name__ not in op_registry_oot:
            theirs.register_oot(ours)  # type: ignore[attr-defined]
            # Registering renames it, but `custom_ops` should know it by vLLM's name.
            del ours.name
    _keep_fused_quantization()
