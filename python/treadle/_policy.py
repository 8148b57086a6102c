"""Orders the providers, for the process or for one thread."""

import json
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeAlias, TypeVar

from treadle import _native

Names: TypeAlias = str | Iterable[str]
PerOp: TypeAlias = str | Mapping[str, Names]
_Arguments = ParamSpec("_Arguments")
_Answer = TypeVar("_Answer")


class _Thread(threading.local):
    def __init__(self) -> None:
        # The options of the innermost `policy` block. They travel as text, which a compiled graph
        # can hold, to the thread that runs the backward. torch.compile would take a default on
        # the class for the thread's value.
        self.policy: str | None = None


thread = _Thread()
# The options of `set_policy`, for those who cache a choice of provider.
process_policy: str | None = None


def _word(argument: str, word: object, reserved: str) -> str:
    if not isinstance(word, str):
        raise TypeError(f"policy: {argument} holds {word!r}; expected a string")
    if any(character in word for character in reserved):
        raise ValueError(f"policy: {argument} holds {word!r}; expected none of {reserved!r} in it")
    return word


def _joined(argument: str, names: Names | None, separator: str) -> str:
    if names is None:
        return ""
    if isinstance(names, str) or not isinstance(names, Iterable):
        return _word(argument, names, ";=")
    return separator.join(_word(argument, name, ";=") for name in names)


def _encode(
    prefer: str | None,
    per_op: PerOp | None,
    allow_vendors: Names | None,
    deny_vendors: Names | None,
    strict: bool,
    batch_invariant: bool,
) -> str:
    if isinstance(per_op, Mapping):
        per_op = ";".join(
            f"{_word('per_op', op, ';=')}={_joined('per_op', tokens, '|')}"
            for op, tokens in per_op.items()
        )
    return json.dumps(
        [
            "" if prefer is None else _word("prefer", prefer, ""),
            "" if per_op is None else _word("per_op", per_op, ""),
            _joined("allow_vendors", allow_vendors, ","),
            _joined("deny_vendors", deny_vendors, ","),
            bool(strict),
            bool(batch_invariant),
        ]
    )


@lru_cache(maxsize=256)
def _handle(options: str) -> int:
    # An exported program may hold options from before batch_invariant.
    members: list[Any] = [*json.loads(options), False]
    return _native.get_policy(*members[:6])


def cached_per_policy(function: Callable[_Arguments, _Answer]) -> Callable[_Arguments, _Answer]:
    """Like `lru_cache`, for a function whose result also depends on the policy in force."""

    @lru_cache(maxsize=1024)
    def cached(_of_thread: str | None, _of_process: str | None, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    @wraps(function)
    def under_policy(*args: Any, **kwargs: Any) -> Any:
        return cached(thread.policy, process_policy, *args, **kwargs)

    vars(under_policy)["cache_clear"] = cached.cache_clear
    return under_policy


def is_batch_invariant() -> bool:
    """Whether the policy in force, which may be the environment's, asks for it."""
    return _native.policy_for_gradients() != 0


# As torch.compiler.assume_constant_result marks it, which would import torch.
is_batch_invariant._dynamo_marked_constant = True  # type: ignore[attr-defined]


@contextmanager
def for_gradients() -> Iterator[None]:
    """Lifts batch_invariant from this thread's calls, since it would only slow a gradient down."""
    relaxed = _native.policy_for_gradients()
    outer = _native.set_thread_policy(relaxed) if relaxed else 0
    try:
        yield
    finally:
        if relaxed:
            _native.set_thread_policy(outer)


@contextmanager
def applied(options: str | None) -> Iterator[None]:
    """Makes encoded options this thread's policy. None leaves it as it is."""
    if options is None:
        yield
        return
    outer_handle = _native.set_thread_policy(_handle(options))
    outer_options, thread.policy = thread.policy, options
    try:
        yield
    finally:
        thread.policy = outer_options
        _native.set_thread_policy(outer_handle)


def set_policy(
    prefer: str | None = None,
    per_op: PerOp | None = None,
    allow_vendors: Names | None = None,
    deny_vendors: Names | None = None,
    strict: bool = False,
    batch_invariant: bool = False,
) -> None:
    """Replaces the process's policy. With no arguments, returns to the environment's.

    A token is a kind ("native", "vendor", "generated", "reference"), a provider or "vendor:NAME".

    Args:
        prefer: A token that moves to the front of every operator's order.
        per_op: Orders that replace the default, as {"rms_norm": ["generated", "native"]} or
            "rms_norm=generated|native;linear=vendor:nvidia|reference".
        allow_vendors: The only vendors whose providers may run.
        deny_vendors: Vendors whose providers may not run. Deny beats allow.
        strict: Makes a refusal by the first choice an error.
        batch_invariant: Gives a token the same bits in any batch.
    """
    global process_policy
    options = (prefer, per_op, allow_vendors, deny_vendors)
    is_reset = not (strict or batch_invariant) and all(option is None for option in options)
    encoded = None if is_reset else _encode(*options, strict, batch_invariant)
    _native.set_policy(0 if encoded is None else _handle(encoded))
    process_policy = encoded


def policy(
    prefer: str | None = None,
    per_op: PerOp | None = None,
    allow_vendors: Names | None = None,
    deny_vendors: Names | None = None,
    strict: bool = False,
    batch_invariant: bool = False,
) -> AbstractContextManager[None]:
    """Like `set_policy`, for this thread's calls in a `with` block and for their backward."""
    options = _encode(prefer, per_op, allow_vendors, deny_vendors, strict, batch_invariant)
    _handle(options)  # A mistake is reported here, not on entering the block.
    return applied(options)
