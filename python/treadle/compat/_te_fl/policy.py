"""Translates TransformerEngine-FL's settings into Treadle's policy."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import treadle

# The host's operators that each have one of Treadle's to themselves.
OPERATORS = {
    "gelu": "geglu",
    "dgelu": "geglu_backward",
    "geglu": "gelu_and_mul",
    "dgeglu": "gelu_and_mul_backward",
    "silu": "swiglu",
    "dsilu": "swiglu_backward",
    "swiglu": "silu_and_mul",
    "dswiglu": "silu_and_mul_backward",
    "fused_attn_fwd": "attention",
    "fused_attn_bwd": "attention_backward",
    "rmsnorm_fwd": "rms_norm",
    "rmsnorm_bwd": "rms_norm_backward",
    "generic_gemm": "gemm",
    "multi_tensor_adam": "multi_tensor_adam",
}
_VENDORS = {"ascend": "ascend", "cuda": "nvidia", "intel": "intel", "nvidia": "nvidia"}
_KINDS = {"flagos": ("generated", "native"), "vendor": ("vendor",), "reference": ("reference",)}
_EVERY_KIND = ("native", "vendor", "generated", "reference")
_TREADLE = "vendor:treadle"


def _words(value: Any, separator: str) -> list[str]:
    words = value.split(separator) if isinstance(value, str) else value or ()
    return [word.strip().lower() for word in words if word.strip()]


def _as_token(word: str) -> str:
    """Rewrites an implementation's id, such as impl:vendor.cuda or impl:default.flagos."""
    if not word.startswith("impl:"):
        return word
    kind, _, name = word.removeprefix("impl:").partition(".")
    return {"vendor": f"vendor:{name}", "default": "flagos"}.get(kind, kind)


class _Translation:
    def __init__(self) -> None:
        self.foreign: list[str] = []  # The host's operators and vendors that Treadle lacks.

    def vendors(self, names: list[str]) -> list[str]:
        self.foreign += [name for name in names if name not in (*_VENDORS, "treadle")]
        return [_VENDORS[name] for name in names if name in _VENDORS]

    def order(self, tokens: list[str]) -> list[str]:
        order: list[str] = []
        for token in tokens:
            if token == _TREADLE:
                # Where it comes first, the default order serves.
                order += _EVERY_KIND if order else ()
                break
            if token.startswith("vendor:"):
                order += [f"vendor:{name}" for name in self.vendors([token[len("vendor:") :]])]
            elif token in _KINDS:
                order += _KINDS[token]
            else:
                raise ValueError(
                    f"te_fl_per_op has the token {token!r}; "
                    f"expected {', '.join(_KINDS)}, vendor:NAME or impl:ID"
                )
        return list(dict.fromkeys(order))

    def per_op(self, value: Any) -> dict[str, list[str]]:
        if not isinstance(value, Mapping):
            entries = [entry.partition("=") for entry in _words(value, ";")]
            value = {name.strip(): tokens for name, _, tokens in entries}
        orders = {}
        for name, tokens in value.items():
            if not (words := _words(tokens, "|")):
                raise ValueError(f"te_fl_per_op has {name!r}; expected OPERATOR=TOKEN|TOKEN...")
            if name in OPERATORS:
                orders[OPERATORS[name]] = self.order([_as_token(word) for word in words])
            else:
                self.foreign.append(name)
        return orders


def set_policy(config: Any) -> None:
    """Sets Treadle's policy from `te_fl_prefer`, `te_fl_per_op`, `te_fl_allow_vendors` and
    `te_fl_deny_vendors`, which are the keys of a mapping or the attributes of an object.
    """

    def setting(name: str) -> Any:
        key = f"te_fl_{name}"
        return config.get(key) if isinstance(config, Mapping) else getattr(config, key, None)

    prefer = str(setting("prefer") or "").strip().lower()
    if prefer and prefer not in _KINDS:
        raise ValueError(f"te_fl_prefer is {prefer!r}; expected one of {', '.join(_KINDS)}")
    translation = _Translation()
    orders = translation.per_op(setting("per_op"))
    if prefer == "flagos":
        # `prefer` moves one kind only. These three keep their order, which is by size as well.
        for op in set(OPERATORS.values()) - {"gemm", "attention", "attention_backward"}:
            orders.setdefault(op, list(dict.fromkeys((*_KINDS[prefer], *_EVERY_KIND))))
    allow_list = _words(setting("allow_vendors"), ",")
    allowed = translation.vendors(allow_list)
    denied = translation.vendors(_words(setting("deny_vendors"), ","))
    if allow_list and not allowed:
        denied = list(_VENDORS.values())
    treadle.set_policy(
        prefer=_KINDS[prefer][0] if prefer else None,
        per_op=";".join(f"{op}={'|'.join(order)}" for op, order in sorted(orders.items()) if order),
        allow_vendors=",".join(sorted(set(allowed))),
        deny_vendors=",".join(sorted(set(denied))),
    )
    if translation.foreign:
        names = ", ".join(dict.fromkeys(translation.foreign))
        warnings.warn(f"Treadle has no operator or vendor of these names: {names}", stacklevel=2)
