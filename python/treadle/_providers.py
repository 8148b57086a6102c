"""Lists the providers, says why one is chosen, and counts their calls."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle import _native

_DEVICE_ALIASES = {"npu": "ascend", "nvidia": "cuda"}
# Parts of the reason that `explain` gives for its choice.
_NAMED_BY_POLICY = "the first to accept under"
_TUNED = "tuned for this input"


@dataclass(frozen=True)
class ProviderReport:
    """One provider's verdict.

    The verdict is "chosen", "available", "refused", "denied", "unavailable", "not built" or
    "not implemented". The vendor is empty unless the kind is "vendor".
    """

    provider: str
    kind: str
    vendor: str
    verdict: str
    reason: str


@dataclass(frozen=True)
class Explanation:
    """Every provider's verdict on one call, in the order in which they are tried."""

    op: str
    device: str
    reports: tuple[ProviderReport, ...]

    @property
    def provider(self) -> str | None:
        """The provider that would run, or None if the call would fail."""
        return next((r.provider for r in self.reports if r.verdict == "chosen"), None)

    def __str__(self) -> str:
        name_width = max((len(r.provider) for r in self.reports), default=0)
        verdict_width = max((len(r.verdict) for r in self.reports), default=0)
        lines = [f"{self.op} on {self.device}: {self.provider or 'no provider serves this call'}"]
        for r in self.reports:
            lines.append(f"  {r.provider:{name_width}}  {r.verdict:{verdict_width}}  {r.reason}")
        return "\n".join(lines)


class Fit(NamedTuple):
    """Why a provider was chosen. If neither holds, there is none or no better."""

    is_tuned: bool
    is_named_by_policy: bool


def fit_of(explanation: Explanation) -> Fit:
    reason = next((each.reason for each in explanation.reports if each.verdict == "chosen"), "")
    return Fit(_TUNED in reason, _NAMED_BY_POLICY in reason)


def device_type_of(device: object) -> int:
    name = str(getattr(device, "type", device)).partition(":")[0].strip().lower()
    known = _native.device_types()
    name = _DEVICE_ALIASES.get(name, name)
    if name not in known:
        raise ValueError(f"device is {device!r}; expected one of {', '.join(known)}")
    return known.index(name)


def reports_on(op: str, device: object) -> list[ProviderReport]:
    return [ProviderReport(*entry) for entry in _native.providers(op, device_type_of(device))]


def providers(op: str, device: object) -> list[str]:
    """The providers that may run `op` on "cpu", "cuda" or "ascend", in the order tried."""
    if not isinstance(op, str):
        raise TypeError(f"providers: op is {op!r}; expected an operator's name")
    return [r.provider for r in reports_on(op, device) if r.verdict == "available"]


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says which provider would serve `function(*args, **kwargs)`, and why.

    The function is followed as far as its first call of an operator, which does not run.
    """
    outer = _native.set_explaining(True)
    try:
        function(*args, **kwargs)
    except _native.Explained as explained:
        op, device, entries = explained.args
        return Explanation(op, device, tuple(ProviderReport(*entry) for entry in entries))
    finally:
        _native.set_explaining(outer)
    raise ValueError(f"explain: {function!r} called none of Treadle's operators")


def call_counts() -> dict[tuple[str, str, str], int]:
    """How many calls each (operator, device, provider) has served, on all threads."""
    return dict(sorted(_native.call_counts().items()))


def reset_call_counts() -> None:
    """Sets every count of `call_counts` to 0."""
    _native.reset_call_counts()


def load_plugin(path: str | os.PathLike[str]) -> None:
    """Adds the providers of a shared library: all of them, or none. A second load does nothing."""
    _native.load_plugin(os.fspath(path))
