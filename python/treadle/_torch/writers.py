"""torch.ops.treadle.<op>_out: an operator as in C, writing to outputs that the caller gives."""

from typing import Any

import torch

from treadle._native import AUTOGRAD, route
from treadle._providers import explain
from treadle._torch.library import OPERATORS, register
from treadle._torch.tensors import records

_NAMES = (
    "add_rms_norm",
    "argmax",
    "causal_softmax",
    "decode_attention",
    "embedding",
    "geglu",
    "gelu_and_mul",
    "gemm",
    "linear",
    "multi_tensor_adam",
    "rms_norm",
    "rms_norm_fp8",
    "rotary_embedding",
    "silu_and_mul",
    "silu_and_mul_fp8",
    "swiglu",
)
_SCALAR_TYPES = {"real": "float", "integer": "int", "flag": "bool"}


class Writer:
    """Is called as the Operator is, except that an absent list is an empty one."""

    def __init__(self, name: str) -> None:
        self._operator = OPERATORS[name]
        self._optional_lists = []
        parameters = []
        for i, (member, kind, is_optional, is_written) in enumerate(self._operator.members):
            type_name = _SCALAR_TYPES.get(kind) or (f"Tensor(a{i}!)" if is_written else "Tensor")
            if kind == "list":
                type_name += "[]"
                if is_optional:
                    self._optional_lists.append(i)
            elif kind == "tensor" and is_optional:
                type_name += "?"
            parameters.append(f"{type_name} {member}")
        schema = f"({', '.join(parameters)}, str? provider=None) -> ()"
        self._overload = register(f"{name}_out", schema, self._run, lambda *members: None)

    def _run(self, *members: Any) -> None:
        values = list(members)
        for i in self._optional_lists:
            values[i] = values[i] or None
        self._operator(*values)

    def check(self, *members: Any) -> None:
        """Raises what the call would raise, and writes nothing. Traced tensors are not checked."""
        if torch.compiler.is_dynamo_compiling() or route(*members) > AUTOGRAD:
            return
        if explain(self._run, *members).provider is None:
            self._run(*members)  # It raises, with each provider's reason.

    def __call__(self, *members: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or route(*members) > AUTOGRAD:
            # The callers have dealt with autograd.
            with torch.no_grad():
                self._overload(*members)
        else:
            self._run(*members)


writers = {name: Writer(name) for name in _NAMES}


def writer_without_gradient(name: str, *tensors: Any) -> Writer:
    if records(*tensors):
        raise RuntimeError(
            f"{name} has no gradient, but an input requires one; "
            "call it under torch.no_grad(), or detach the input"
        )
    return writers[name]
