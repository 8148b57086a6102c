"""The peers: each formula run eagerly or compiled, and other libraries' kernels for it."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import importlib.util
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from treadle.bench import formulas, npu_peers
from treadle.bench.cases import ATTENTION_PEERS
from treadle.bench.formulas import EPS
from treadle.bench.work import Function

# Each library's module and distribution.
_LIBRARIES = {
    "liger": ("liger_kernel", "liger-kernel"),
    "flashinfer": ("flashinfer", "flashinfer-python"),
    "trl": ("trl", "trl"),
    "fla": ("fla", "fla-core"),
    "torch_npu": ("torch_npu", "torch-npu"),
}


class Peer(NamedTuple):
    function: Function
    overwrites_inputs: bool = False


def is_available(name: str, device: torch.device) -> bool:
    if name == "torch_npu":
        return device.type == "npu"
    if name not in _LIBRARIES:
        return device.type == "cuda" or name not in ATTENTION_PEERS
    return device.type == "cuda" and importlib.util.find_spec(_LIBRARIES[name][0]) is not None


def versions(names: list[str]) -> dict[str, str]:
    found = {}
    for name in _LIBRARIES.keys() & names:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(_LIBRARIES[name][1])
    return found


@functools.cache
def _liger() -> dict[Function, Peer]:
    import torch.distributed.tensor  # noqa: F401  Liger uses it without importing it.
    from liger_kernel.ops import (
        fused_add_rms_norm,
        fused_linear_cross_entropy,
        geglu,
        rms_norm,
        rope,
        swiglu,
    )

    norm = rms_norm.LigerRMSNormFunction.apply
    add_norm = fused_add_rms_norm.LigerFusedAddRMSNormFunction.apply
    silu_mul = swiglu.LigerSiLUMulFunction.apply
    gelu_mul = geglu.LigerGELUMulFunction.apply

    def loss(*inputs: torch.Tensor, reduction: str) -> torch.Tensor:
        function = fused_linear_cross_entropy.LigerFusedLinearCrossEntropyFunction
        return function.apply(*inputs, None, None, -100, 0.0, 0.0, reduction)[0]

    def qk_norm_rotary(query: Any, key: Any, q_weight: Any, k_weight: Any, *tables: Any) -> Any:
        query = norm(query.transpose(1, 2), q_weight, EPS, 0.0, "llama", False).transpose(1, 2)
        key = norm(key.transpose(1, 2), k_weight, EPS, 0.0, "llama", False).transpose(1, 2)
        return rope.LigerRopeFunction.apply(query, key, *tables)

    peers: dict[Function, Peer] = {
        formulas.rms_norm: Peer(lambda x, w: norm(x, w, EPS, 0.0, "llama", False)),
        formulas.gemma_rms_norm: Peer(lambda x, w: norm(x, w, EPS, 1.0, "gemma", False)),
        formulas.add_rms_norm: Peer(lambda x, r, w: add_norm(x, r, w, EPS, 0.0, "llama", False)),
        formulas.swiglu: Peer(lambda x, gate: silu_mul(gate, x), True),
        formulas.geglu: Peer(lambda x, gate: gelu_mul(gate, x), True),
        formulas.apply_rotary: Peer(rope.LigerRopeFunction.apply, True),
        formulas.qk_norm_rotary: Peer(qk_norm_rotary, True),
        formulas.linear_cross_entropy: Peer(loss),
    }
    if joined := getattr(swiglu, "LigerFusedGateUpSiLUMulFunction", None):
        peers[formulas.silu_and_mul] = Peer(joined.apply)
    return peers


@functools.cache
def _flashinfer() -> dict[Function, Peer]:
    import flashinfer

    def add_rms_norm(x: Any, residual: Any, weight: Any) -> Any:
        flashinfer.fused_add_rmsnorm(x, residual, weight, EPS)
        return x, residual

    return {
        formulas.rms_norm: Peer(lambda x, w: flashinfer.rmsnorm(x, w, EPS)),
        formulas.gemma_rms_norm: Peer(lambda x, w: flashinfer.gemma_rmsnorm(x, w, EPS)),
        formulas.add_rms_norm: Peer(add_rms_norm, True),
        formulas.silu_and_mul: Peer(flashinfer.silu_and_mul),
        formulas.gelu_and_mul: Peer(flashinfer.gelu_tanh_and_mul),
    }


def _trl_log_probs(hidden: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> Any:
    """TRL's head as its trainers call it, summed as the benchmark sums ours."""
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE, _ChunkedLogProbFunction

    options = (1.0, _CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, ("entropy", "is_top1"))
    log_prob, entropy, *_ = _ChunkedLogProbFunction.apply(hidden, weight, None, target, *options)
    return (log_prob + entropy).sum()


@functools.cache
def compiled(formula: Function) -> Function:
    return torch.compile(formula, dynamic=False, fullgraph=True)


def find(name: str, formula: Function, needs_gradients: bool) -> Peer | None:
    """What this peer runs in place of the formula, if it has the operator."""
    if name in (*ATTENTION_PEERS, "fla"):  # A builder names these in `Work.peers`.
        return None
    if name == "liger":
        return _liger().get(formula)
    if name == "flashinfer":
        return None if needs_gradients else _flashinfer().get(formula)
    if name == "torch_npu":
        function = npu_peers.find(formula, needs_gradients)
        return None if function is None else Peer(function)
    if name == "trl":
        return (
            Peer(_trl_log_probs) if inspect.unwrap(formula) is formulas.linear_log_probs else None
        )
    if formula is formulas.multi_tensor_adam:
        # It is one fused kernel already, which the compiler would only call.
        return Peer(formula, True) if name == "eager" else None
    return Peer(compiled(formula) if name == "compile" else formula)


@contextlib.contextmanager
def compiler_settings() -> Iterator[None]:
    """Lets a formula be compiled for any number of shapes, and its backward be repeated."""
    import torch._dynamo.config
    import torch._functorch.config

    with (
        torch._dynamo.config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20),
        torch._functorch.config.patch(donated_buffer=False),
    ):
        yield
