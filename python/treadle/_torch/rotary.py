"""The rotations. Without a norm, a backward rotates the other way and needs only the tables."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle._arrays import empty_like
from treadle._torch.functional import Context, Run, functional
from treadle._torch.tensors import dtype_of, empty_if

_TABLE_OPTIONS = (
    "Tensor cos_sin_cache, int head_size, int rotary_dim, bool interleaved, bool pre_gathered, "
    "bool inverse, ScalarType? query_dtype, ScalarType? key_dtype"
)


def _keep_shapes(ctx: Context, results: Sequence[Tensor | None]) -> None:
    ctx.shapes = [None if result is None else result.shape for result in results]


def _filled(ctx: Context, *grads: Any) -> list[Any]:
    """The gradients of the query and the key, with zeros for one that was not used."""
    used = grads[0] if grads[0] is not None else grads[1]
    return [
        used.new_zeros(shape) if grad is None and shape is not None else grad
        for grad, shape in zip(grads, ctx.shapes, strict=True)
    ]


def _rotate_by_table(
    run: Run, name: str, positions: Tensor, query: Tensor, key: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor | None]:
    cache, *options, query_dtype, key_dtype = rest
    results = empty_like(query, query_dtype), empty_like(key, key_dtype)
    run(name, positions, query, key, cache, *results, *options)
    return results


@functional(f"Tensor positions, Tensor query, Tensor? key, {_TABLE_OPTIONS}", "(Tensor, Tensor?)")
def rotary_embedding(run: Run, *arguments: Any) -> tuple[Tensor, Tensor | None]:
    return _rotate_by_table(run, "rotary_embedding", *arguments)


@functional(
    f"Tensor positions, Tensor grad_query_out, Tensor? grad_key_out, {_TABLE_OPTIONS}",
    "(Tensor, Tensor?)",
)
def rotary_embedding_backward(run: Run, *arguments: Any) -> tuple[Tensor, Tensor | None]:
    return _rotate_by_table(run, "rotary_embedding_backward", *arguments)


def _save_table(
    ctx: Context, result: Any, positions: Tensor, query: Tensor, key: Tensor | None, *rest: Any
) -> None:
    ctx.save_for_backward(positions, rest[0])
    ctx.options = (*rest[1:-2], query.dtype, dtype_of(key))
    _keep_shapes(ctx, result)


def _backward_table(ctx: Context, *grads: Any) -> Any:
    positions, cache = ctx.saved_tensors
    given = _filled(ctx, *grads)
    return (None, *rotary_embedding_backward.after(ctx, positions, *given, cache, *ctx.options))


rotary_embedding.differentiate(_save_table, _backward_table)


@functional(
    "Tensor query, Tensor key, Tensor cos, Tensor sin, ScalarType? out_dtype", "(Tensor, Tensor)"
)
def apply_rotary(
    run: Run, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, out_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    results = empty_like(query, out_dtype), empty_like(key, out_dtype)
    run("apply_rotary", query, key, cos, sin, *results)
    return results


@functional(
    "Tensor grad_query_out, Tensor grad_key_out, Tensor cos, Tensor sin, "
    "int[] query_order, ScalarType query_dtype, int[] key_order, ScalarType key_dtype",
    "(Tensor, Tensor)",
)
def apply_rotary_backward(
    run: Run, grad_query_out: Tensor, grad_key_out: Tensor, cos: Tensor, sin: Tensor, *layouts: Any
) -> tuple[Tensor, Tensor]:
    grads = (
        _empty_in_order(grad_query_out, *layouts[:2]),
        _empty_in_order(grad_key_out, *layouts[2:]),
    )
    run("apply_rotary_backward", grad_query_out, grad_key_out, cos, sin, *grads)
    return grads


def _axis_order(tensor: Tensor) -> list[int]:
    """From the outermost in memory to the innermost."""
    return sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)


def _empty_in_order(like: Tensor, order: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_permuted(like.shape, order, dtype=dtype, device=like.device)


def _save_apply(ctx: Context, result: Any, query: Tensor, key: Tensor, *rest: Any) -> None:
    ctx.save_for_backward(*rest[:2])
    ctx.layouts = (_axis_order(result[0]), query.dtype, _axis_order(result[1]), key.dtype)
    _keep_shapes(ctx, result)


def _backward_apply(ctx: Context, *grads: Any) -> Any:
    return apply_rotary_backward.after(ctx, *_filled(ctx, *grads), *ctx.saved_tensors, *ctx.layouts)


apply_rotary.differentiate(_save_apply, _backward_apply)

_NORMED = (
    "Tensor query, Tensor key, Tensor? q_weight, Tensor? k_weight, Tensor cos, Tensor sin, "
    "float eps, float weight_offset"
)


@functional(f"{_NORMED}, bool round_before_weight, ScalarType? out_dtype", "(Tensor, Tensor)")
def qk_norm_rotary(run: Run, query: Tensor, key: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *tensors, eps, weight_offset, round_before_weight, out_dtype = rest
    results = empty_like(query, out_dtype), empty_like(key, out_dtype)
    run("qk_norm_rotary", query, key, *tensors, *results, eps, weight_offset, round_before_weight)
    return results


@functional(
    f"Tensor grad_query_out, Tensor grad_key_out, {_NORMED}, bool for_q_weight, bool for_k_weight",
    "(Tensor, Tensor, Tensor?, Tensor?)",
)
def qk_norm_rotary_backward(run: Run, *arguments: Any) -> tuple[Tensor | None, ...]:
    *tensors, eps, weight_offset, for_q_weight, for_k_weight = arguments
    query, key, q_weight, k_weight = tensors[2:6]
    grads = (
        empty_like(query),
        empty_like(key),
        empty_if(for_q_weight, q_weight),
        empty_if(for_k_weight, k_weight),
    )
    run("qk_norm_rotary_backward", *tensors, *grads, eps, weight_offset)
    return grads


def _save_normed(ctx: Context, result: Any, *arguments: Any) -> None:
    ctx.save_for_backward(*arguments[:6])
    ctx.options = arguments[6:8]
    _keep_shapes(ctx, result)


def _backward_normed(ctx: Context, *grads: Any) -> Any:
    return qk_norm_rotary_backward.after(
        ctx, *_filled(ctx, *grads), *ctx.saved_tensors, *ctx.options, *ctx.needs_input_grad[2:4]
    )


qk_norm_rotary.differentiate(_save_normed, _backward_normed)
