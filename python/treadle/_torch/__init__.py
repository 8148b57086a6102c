"""The operators as torch sees them: with autograd, and as torch.ops.treadle.*."""

from treadle._torch.gated import gated_projection, geglu, gelu_and_mul, silu_and_mul, swiglu
from treadle._torch.loss import linear_cross_entropy
from treadle._torch.norm import add_rms_norm, gemma_rms_norm, rms_norm
from treadle._torch.product import gemm, linear
from treadle._torch.rotary import apply_rotary, qk_norm_rotary, rotary_embedding
from treadle._torch.softmax import causal_softmax
from treadle._torch.tensors import autocast, deliver, detached, dtype_of, records
from treadle._torch.writers import writer_without_gradient, writers

__all__ = [
    "add_rms_norm",
    "apply_rotary",
    "autocast",
    "causal_softmax",
    "deliver",
    "detached",
    "dtype_of",
    "gated_projection",
    "geglu",
    "gelu_and_mul",
    "gemm",
    "gemma_rms_norm",
    "linear",
    "linear_cross_entropy",
    "qk_norm_rotary",
    "records",
    "rms_norm",
    "rotary_embedding",
    "silu_and_mul",
    "swiglu",
    "writer_without_gradient",
    "writers",
]
