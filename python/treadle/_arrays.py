"""What differs between torch, NumPy and CuPy. None of them is imported here.

The allocators return None for any other object, and the operator then names the argument. The
extension has faster forms of most of them, for calls that nothing is tracing.
"""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

from treadle._native import empty_if_untraced

# A torch tensor, or a NumPy or CuPy array.
Array: TypeAlias = Any
# A dtype of the array's own framework.
DType: TypeAlias = Any

# NCHW, NHWC, ND and NCDHW: the formats of torch_npu whose strides tell the truth.
_PLAIN_NPU_FORMATS = (0, 1, 2, 30)


_torch: Any = sys.modules.get("torch")


def remember_torch() -> None:
    """Call it outside a trace. It keeps `sys.modules` out of traced code.

    torch.compile copies that table, and fails if a thread or the garbage collector changes it.
    """
    global _torch
    _torch = sys.modules.get("torch")


def loaded_torch() -> Any:
    return sys.modules.get("torch") if _torch is None else _torch


def _framework(array: Array, name: str, class_name: str) -> Any:
    module = loaded_torch() if name == "torch" else sys.modules.get(name)
    if module is not None and isinstance(array, getattr(module, class_name)):
        return module
    return None


def is_torch(array: Array) -> bool:
    torch = loaded_torch()
    return torch is not None and isinstance(array, torch.Tensor)


def refuse_batched(op: str, name: str, array: Array) -> None:
    """Raises if it stands for a batch of tensors, under one of torch's two kinds of vmap."""
    if not is_torch(array):
        return
    functorch = loaded_torch()._C._functorch
    if functorch.is_batchedtensor(array) or functorch.is_legacy_batchedtensor(array):
        raise TypeError(
            f"{op}: {name} is batched by vmap or by jacobian(vectorize=True), which Treadle does "
            "not support; use a loop, or treadle.unpatch the model"
        )


def is_numpy_or_cupy(array: Array) -> bool:
    if is_torch(array):
        return False
    return bool(_framework(array, "numpy", "ndarray") or _framework(array, "cupy", "ndarray"))


def shape_of(array: Array) -> tuple[int, ...]:
    return getattr(array, "shape", ())


def empty_like(like: Array, dtype: DType = None) -> Array:
    """A dense array with the shape of `like`, and its order of axes in memory."""
    torch = loaded_torch()
    if torch is not None and isinstance(like, torch.Tensor):
        return torch.empty_like(like) if dtype is None else torch.empty_like(like, dtype=dtype)
    if numpy := _framework(like, "numpy", "ndarray"):
        # NumPy would put a broadcast axis innermost.
        return numpy.empty_like(like, dtype, order="C" if 0 in like.strides else "K", subok=False)
    if cupy := _framework(like, "cupy", "ndarray"):
        with like.device:
            return cupy.empty_like(like, dtype, order="C" if 0 in like.strides else "K")
    return None


def empty(like: Array, shape: Sequence[int], dtype: DType | str = None) -> Array:
    """A row-major array on the device of `like`, and by default of its dtype.

    A dtype may be given by its name, which is the same in every framework.
    """
    torch = loaded_torch()
    if torch is not None and isinstance(like, torch.Tensor):
        if isinstance(dtype, str):
            dtype = getattr(torch, dtype)
        if not torch.compiler.is_dynamo_compiling():
            fresh = empty_if_untraced(like, shape, dtype)
            if fresh is not None:
                return fresh
        return like.new_empty(shape, dtype=dtype)
    numpy = _framework(like, "numpy", "ndarray")
    cupy = _framework(like, "cupy", "ndarray")
    if not numpy and not cupy:
        return None
    if numpy:
        return numpy.empty(shape, dtype or like.dtype)
    with like.device:
        return cupy.empty(shape, dtype or like.dtype)


def empty_for_linear(x: Array, weight: Array, dtype: DType = None) -> Array:
    return empty(x, (*shape_of(x)[:-1], *shape_of(weight)[:1]), dtype)


def empty_per_row(x: Array) -> Array:
    """One float32 for each row, as [..., 1]."""
    return empty(x, (*shape_of(x)[:-1], 1), "float32")


def empty_indices(x: Array) -> Array:
    """One int64 for each row."""
    return empty(x, shape_of(x)[:-1], "int64")


def empty_for_attention(query: Array, value: Array, dtype: DType = None) -> Array:
    return empty(query, (*shape_of(query)[:-1], *shape_of(value)[-1:]), dtype)


def empty_per_head(query: Array) -> Array:
    """One float32 for each head of each token."""
    return empty(query, shape_of(query)[:-1], "float32")


def _is_dtype_for(like: Array, dtype: DType) -> bool:
    torch = loaded_torch()
    if torch is not None and isinstance(like, torch.Tensor):
        return isinstance(dtype, torch.dtype)
    if is_numpy_or_cupy(like):
        try:
            sys.modules["numpy"].dtype(dtype)
        except (TypeError, ValueError):
            return False
    return True


def check_out_dtype(op: str, out_dtype: DType, like: Array, out: Array | None = None) -> None:
    if not _is_dtype_for(like, out_dtype):
        raise TypeError(
            f"{op}: out_dtype is {out_dtype!r}; expected a dtype for a {type(like).__name__}"
        )
    if out is not None and getattr(out, "dtype", out_dtype) != out_dtype:
        raise TypeError(f"{op}: out has dtype {out.dtype}; expected out_dtype, {out_dtype}")


# The extension calls the rest.


def can_allocate(like: Array) -> bool:
    return empty(like, (0,)) is not None


def export(array: Array) -> object:
    """A DLPack capsule, made without waiting for the stream on which the operator will run."""
    if torch := _framework(array, "torch", "Tensor"):
        return torch.utils.dlpack.to_dlpack(array)
    options = {"stream": -1} if _framework(array, "cupy", "ndarray") else {}
    try:
        return array.__dlpack__(max_version=(1, 1), **options)
    except TypeError:
        return array.__dlpack__(**options)


def cuda_stream(array: Array) -> int:
    if torch := _framework(array, "torch", "Tensor"):
        return torch.cuda.current_stream(array.device).cuda_stream
    if cupy := _framework(array, "cupy", "ndarray"):
        return cupy.cuda.get_current_stream(array.device.id).ptr
    # Exporting it has ordered its producer's work before the default stream's.
    return 0


def npu_stream(op: str, tensors: Sequence[Array]) -> int:
    """Checks the tensors' formats, then reads the stream, which drains torch_npu's queue."""
    torch_npu: Any = sys.modules.get("torch_npu")
    for tensor in tensors:
        device = getattr(tensor, "device", "unknown")
        if torch_npu is None or getattr(device, "type", None) != "npu":
            raise ValueError(
                f"{op}: a tensor is on device {device}; expected all on cpu, cuda or npu"
            )
        layout = int(torch_npu.get_npu_format(tensor))
        if layout not in _PLAIN_NPU_FORMATS:
            raise ValueError(
                f"{op}: a tensor of shape {tuple(tensor.shape)} has the private NPU format "
                f"{layout}; expected a plain one, as from torch_npu.npu_format_cast(tensor, 2)"
            )
    return torch_npu.npu.current_stream(tensors[0].device).npu_stream


def _on_stream(op: str, like: Array, stream: int) -> AbstractContextManager[object]:
    if cupy := _framework(like, "cupy", "ndarray"):
        return cupy.cuda.ExternalStream(stream, like.device.id)
    torch = _framework(like, "torch", "Tensor")
    if torch and like.device.type == "cuda":
        if stream == 0:
            return torch.cuda.stream(torch.cuda.default_stream(like.device))
        return torch.cuda.stream(torch.cuda.ExternalStream(stream, like.device))
    if torch and not like.is_cpu and stream != npu_stream(op, [like]):
        raise ValueError(f"{op}: stream is {stream:#x}; with a workspace, expected the current one")
    return nullcontext()


def workspace(op: str, like: Array, size: int, stream: int | None) -> Array:
    """Scratch memory, which the framework will reuse only in the order of the call's stream."""
    with nullcontext() if stream is None else _on_stream(op, like, stream):
        memory = empty(like, (size,), "uint8")
    if memory is None:
        raise TypeError(
            f"{op}: cannot allocate a workspace beside a {type(like).__name__}; "
            "expected a torch, NumPy or CuPy array"
        )
    torch = _framework(memory, "torch", "Tensor")
    if torch and memory.device.type == "npu" and torch.are_deterministic_algorithms_enabled():
        # torch has queued a fill of the new memory, which must not overtake the call.
        npu_stream(op, [memory])
    return memory
