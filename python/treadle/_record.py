"""What Python must know of an operator beyond the members of its struct.

Direct calls, `out=`, fake kernels, autograd and torch's schemas all derive from one `Record`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from treadle._arrays import Array, DType, empty, empty_like, shape_of

# A call's arguments, by the names of the members and of the extras.
Arguments: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Extra:
    """An argument that says how to allocate a result. It is in torch's schema but not the struct.

    Unless the caller gives it, it is `derive(needs_grad, *values)`: the values are those of the
    forward call's members `of`, and `needs_grad` is true if the first of them needs a gradient.
    """

    schema_type: str
    name: str
    of: tuple[str, ...] = ()
    derive: Callable[..., Any] = field(default=lambda *_: None)


@dataclass(frozen=True)
class Result:
    """An output that the caller need not give. It is then `allocate(*sources)`.

    Attributes:
        sources: Members, by their names, and extras.
        dtype: The extra that must follow the dtype of an output that is given.
        is_optional: `allocate` may return None.
        only_for_backward: A call that records no gradient leaves it out, unless it is given.
    """

    allocate: Callable[..., Array | None]
    sources: tuple[str | Extra, ...]
    dtype: Extra | None = None
    is_optional: bool = False
    only_for_backward: bool = False

    @property
    def source_names(self) -> tuple[str, ...]:
        return tuple(each if isinstance(each, str) else each.name for each in self.sources)


@dataclass(frozen=True)
class Record:
    """One operator.

    A backward's members are matched to the forward's by name. Its input `grad_y` is the gradient
    of the result y, and its result `grad_x` is that of the input x. Any other input is kept from
    the forward call's member of the same name.

    Attributes:
        results: By the names of their members, in the order in which they are returned.
        constants: Tensors that are meant to get no gradient.
        autocasts: Under autocast, its inputs are cast as those of `F.linear` are.
        never_cast: The inputs that autocast leaves as they are.
        takes_outputs: A caller may give its results, which takes `torch.ops.treadle.<op>_out`.
        renamed: Of a backward. For an input, the name that the rule above would give it.
        kept_only_for: Of a backward. An input, and the only input whose gradient needs it.
        gradients: Of a backward. Replaces `run(*given)`, which takes a gradient or None for each
            result of the forward and returns this operator's results, as `gradients(run, *given)`.
        handles_missing: Of a backward. Its `gradients` never passes on a None that `run` would
            have to replace by zeros.
        schema_types: Where a released schema differs from the struct, a member's type there.
        to_members: Returns the arguments with those members as the struct takes them.
        suffix: Of its name in torch. A released schema cannot gain a result, so an operator that
            does has a second record, with a suffix.
        omits: Appended members that its schema leaves out, since only the second record has them.
    """

    name: str
    results: Mapping[str, Result] = field(default_factory=dict)
    backward: "Record | None" = None
    constants: tuple[str, ...] = ()
    autocasts: bool = False
    never_cast: tuple[str, ...] = ()
    takes_outputs: bool = True
    renamed: Mapping[str, str] = field(default_factory=dict)
    kept_only_for: Mapping[str, str] = field(default_factory=dict)
    gradients: Callable[..., Sequence[Any]] | None = None
    handles_missing: bool = False
    schema_types: Mapping[str, str] = field(default_factory=dict)
    to_members: Callable[[Arguments], Arguments] | None = None
    suffix: str = ""
    omits: tuple[str, ...] = ()

    @property
    def torch_name(self) -> str:
        return self.name + self.suffix


# Of the forward operators, by their names in torch.
RECORDS: dict[str, Record] = {}

OUT_DTYPE = Extra("ScalarType?", "out_dtype")


def like(member: str, dtype: Extra | None = None, *, is_optional: bool = False) -> Result:
    """With the shape of that member, its order of axes in memory, and by default its dtype."""
    sources = (member,) if dtype is None else (member, dtype)
    return Result(empty_like, sources, dtype, is_optional)


def empty_dense(x: Array) -> Array:
    """Unlike `empty_like`, it is row-major whatever the order of x."""
    return empty(x, shape_of(x))


def dense_like(member: str) -> Result:
    return Result(empty_dense, (member,))


def shaped(allocate: Callable[..., Array], *members: str, dtype: Extra = OUT_DTYPE) -> Result:
    """`allocate` takes those members, and then a dtype or None."""
    return Result(allocate, (*members, dtype), dtype)


def _like_if(wanted: bool, array: Array | None) -> Array | None:
    return empty_like(array) if wanted else None


def needs_grad(member: str) -> Extra:
    return Extra("bool", f"for_{member}", (member,), lambda needed, _: needed)


def like_if(wanted: str | Extra, member: str) -> Result:
    return Result(_like_if, (wanted, member), is_optional=True)


def optional_gradient(member: str) -> Result:
    """The gradient of an input that the backward keeps, if autograd asks for it."""
    return like_if(needs_grad(member), member)


def _dtype(_: bool, array: Array | None) -> DType | None:
    return None if array is None else array.dtype


def dtype_of(member: str, *, is_optional: bool = False) -> Extra:
    """For the gradient of an input that the backward does not keep."""
    return Extra(
        "ScalarType?" if is_optional else "ScalarType", f"{member}_dtype", (member,), _dtype
    )


def dtype_if_needed(member: str) -> Extra:
    """As `dtype_of`, but None if autograd does not ask for that gradient."""
    return Extra(
        "ScalarType?", f"{member}_dtype", (member,), lambda needed, x: x.dtype if needed else None
    )


def empty_if_typed(like: Array, shape: Sequence[int], dtype: DType | None) -> Array | None:
    """No dtype means that the gradient is not needed."""
    return None if dtype is None else empty(like, shape, dtype)


GRAD_BIAS = Result(
    lambda grad_out, dtype: empty_if_typed(grad_out, grad_out.shape[-1:], dtype),
    ("grad_out", dtype_if_needed("bias")),
    is_optional=True,
)
