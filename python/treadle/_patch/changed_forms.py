"""Compares the known spellings with the installed release of transformers."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from treadle._patch.forms import SPELLINGS, Form
from treadle._patch.recognition import UnknownFormError, method_of, read, spelling_of


@dataclass(frozen=True)
class Change:
    example: str
    form: Form
    # What has become of it: its new digest, or why it has none.
    outcome: str


def locate(example: str) -> tuple[Any, str]:
    """The class or module that holds the example's code, and the name of that code."""
    folder, name = example.split(".")
    modeling = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    member = getattr(modeling, name)
    return (member, method_of(member)) if isinstance(member, type) else (modeling, name)


def examples() -> dict[str, Form]:
    return {spelling.example: spelling.form for spelling in SPELLINGS}


def changes() -> Iterator[Change]:
    for example, form in examples().items():
        try:
            _, found = read(*locate(example))
        except (ImportError, AttributeError) as error:
            yield Change(example, form, f"is gone: {error}")
        except UnknownFormError as error:
            yield Change(example, form, str(error))
        else:
            if spelling_of(found) is None:
                digest = found.digest_with_names if form.has_fixed_names else found.digest
                attributes = " ".join(found.attributes) or "none"
                yield Change(example, form, f"is now {digest}, with the attributes: {attributes}")
