"""A plugin for TransformerEngine-FL, which finds it through the entry point `te_fl.plugin`.

Like the host's own functions, these record no gradient. What Treadle does not do raises
NotImplementedError before anything is written, and the host then tries its next implementation.
"""

from __future__ import annotations

from typing import Any

from treadle.compat._te_fl.activations import (
    dgeglu,
    dgelu,
    dqgeglu,
    dqgelu,
    dsilu,
    dswiglu,
    geglu,
    gelu,
    qgeglu,
    qgelu,
    silu,
    swiglu,
)
from treadle.compat._te_fl.adam import (
    multi_tensor_adam,
    multi_tensor_adam_capturable,
    multi_tensor_adam_param_remainder,
)
from treadle.compat._te_fl.attention import fused_attn_bwd, fused_attn_fwd, get_fused_attn_backend
from treadle.compat._te_fl.norms import layernorm_bwd, layernorm_fwd, rmsnorm_bwd, rmsnorm_fwd
from treadle.compat._te_fl.policy import set_policy
from treadle.compat._te_fl.product import generic_gemm

__all__ = [
    "dgeglu",
    "dgelu",
    "dqgeglu",
    "dqgelu",
    "dsilu",
    "dswiglu",
    "fused_attn_bwd",
    "fused_attn_fwd",
    "geglu",
    "gelu",
    "generic_gemm",
    "get_fused_attn_backend",
    "layernorm_bwd",
    "layernorm_fwd",
    "multi_tensor_adam",
    "multi_tensor_adam_capturable",
    "multi_tensor_adam_capturable_master",
    "multi_tensor_adam_param_remainder",
    "qgeglu",
    "qgelu",
    "register",
    "rmsnorm_bwd",
    "rmsnorm_fwd",
    "set_policy",
    "silu",
    "swiglu",
]

# The masters are a fifth list.
multi_tensor_adam_capturable_master = multi_tensor_adam_capturable

# The host's own vendor has 100, and the higher is tried first.
_PRIORITY = 110
# These take several passes over memory where that vendor has one kernel, so they come after it.
_COMPOSED = ("layernorm_fwd", "layernorm_bwd", "multi_tensor_adam_param_remainder")
_COMPOSED_PRIORITY = 90


def register(registry: Any) -> None:
    """Adds this module's operators to the host's registry, as the vendor `treadle`."""
    from transformer_engine.plugin.core import BackendImplKind, OpImpl

    registry.register_many(
        [
            OpImpl(
                op_name=name,
                impl_id="vendor.treadle",
                kind=BackendImplKind.VENDOR,
                fn=globals()[name],
                vendor="treadle",
                priority=_COMPOSED_PRIORITY if name in _COMPOSED else _PRIORITY,
            )
            for name in __all__
            if name not in ("register", "set_policy")
        ]
    )
