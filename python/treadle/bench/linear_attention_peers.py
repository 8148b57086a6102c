"""The gated delta rule and its convolution, as transformers and flash-linear-attention run them.

Each takes Treadle's arguments, and the options that Qwen3.5 gives it.
"""

from __future__ import annotations

import functools
import importlib
import inspect
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from treadle.bench import peers
from treadle.bench.work import Function, NotServed

_QWEN = "transformers.models.qwen3_5.modeling_qwen3_5"
# The convolution has moved between these.
_FLA_CONVOLUTION = ("fla.modules.causal_conv1d", "fla.modules.convolution")


def _function_in(modules: tuple[str, ...], name: str) -> Function:
    for module in modules:
        try:
            function: Function | None = getattr(importlib.import_module(module), name, None)
        except ModuleNotFoundError:
            continue
        if function is not None:
            return function
    raise NotServed


@functools.cache
def _own_code(name: str, is_compiled: bool) -> Function:
    """transformers' wrapper would hand the call to any library of kernels that is installed."""
    function = _function_in((_QWEN,), name)
    if isinstance(function, nn.Module):  # So that a kernel of the Hub can take its place.
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    function = inspect.unwrap(function)
    return peers.compiled(function) if is_compiled else function


@functools.cache
def _fla(name: str) -> Function:
    return _function_in(_FLA_CONVOLUTION if "conv" in name else ("fla.ops.gated_delta_rule",), name)


def _delta_rule(function: Function, *inputs: Tensor, state: Tensor | None) -> Any:
    *rows, log_decay, beta = inputs
    results = function(
        *rows,
        g=log_decay,
        beta=beta,
        initial_state=state,
        output_final_state=state is not None,
        use_qk_l2norm_in_kernel=True,
    )
    return results[0] if state is None else results


def delta_rule_peers(state: Tensor | None) -> dict[str, Function]:
    """With a state they decode, and return the new one too."""

    def own(is_compiled: bool, query: Tensor, key: Tensor, *rest: Tensor, **_: Any) -> Any:
        # Some releases leave this to the layer.
        if (group := rest[0].shape[2] // key.shape[2]) > 1:
            query, key = (each.repeat_interleave(group, 2) for each in (query, key))
        name = f"torch_{'chunk' if state is None else 'recurrent'}_gated_delta_rule"
        return _delta_rule(_own_code(name, is_compiled), query, key, *rest, state=state)

    def fla(*inputs: Tensor, **_: Any) -> Any:
        name = f"{'chunk' if state is None else 'fused_recurrent'}_gated_delta_rule"
        return _delta_rule(_fla(name), *inputs, state=state)

    return _by_name(own, fla)


def convolution_peers(state: Tensor | None) -> dict[str, Function]:
    """With a state they decode. Each then updates a copy, which has a column for every tap."""

    @functools.cache
    def cache_of(_: object) -> Tensor:
        assert state is not None
        return F.pad(state.mT, (1, 0)).contiguous()

    def own(is_compiled: bool, x: Tensor, weight: Tensor, **_: Any) -> Any:
        if state is None:
            return _own_code("causal_conv1d_fn", is_compiled)(x.mT, weight, None, "silu").mT
        update = _own_code("causal_conv1d_update", is_compiled)
        return update(x.mT, cache_of(is_compiled), weight, None, "silu").mT

    def fla(x: Tensor, weight: Tensor, **_: Any) -> Any:
        if state is None:
            return _fla("causal_conv1d")(x, weight, activation="silu")[0]
        return _fla("causal_conv1d_update")(x, cache_of("fla"), weight=weight, activation="silu")[0]

    return _by_name(own, fla)


def _by_name(own: Function, fla: Function) -> dict[str, Function]:
    return {
        "eager": functools.partial(own, False),
        "compile": functools.partial(own, True),
        "fla": fla,
    }
