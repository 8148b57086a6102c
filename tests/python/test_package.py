"""The public surface, which later releases must keep."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
from oracle import run_python

import treadle
from treadle import _native

ROOT = Path(__file__).parents[2]
MODULES = ["", ".nn", ".optim", ".compat.infini_ops", ".compat.sgl", ".compat.te_fl"]


def public_signatures():
    for suffix in MODULES:
        module = importlib.import_module("treadle" + suffix)
        for name in module.__all__:
            member = getattr(module, name)
            if member is treadle.UnsupportedError:
                yield f"{module.__name__}.{name}"
                continue
            parameters = inspect.signature(member).parameters.values()
            bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
            yield f"{module.__name__}.{name}{bare}"
    # Exported programs hold these.
    treadle.register_torch_ops()
    for name in sorted(torch.ops.treadle):
        yield str(getattr(torch.ops.treadle, name).default._schema)


def test_every_released_signature_is_kept():
    """A signature may grow at its end."""
    current = list(public_signatures())
    for released in (Path(__file__).parent / "data" / "api_0.1.txt").read_text().splitlines():
        start, _, end = (
            released.rpartition(") -> ") if "::" in released else (released[:-1], "", "")
        )
        pattern = re.escape(start) + r"(, .*)?" + (re.escape(f") -> {end}") if end else ".")
        assert any(re.fullmatch(pattern, line) for line in current), released


def test_the_stub_describes_the_extension():
    package = Path(treadle.__file__).parent
    assert (package / "py.typed").is_file()
    stub = ast.parse((package / "_native.pyi").read_text()).body
    declared = {
        node.target.id if isinstance(node, ast.AnnAssign) else node.name for node in stub[1:]
    }
    assert declared == {name for name in vars(_native) if not name.startswith("_")}


def test_importing_loads_no_framework_and_no_back_end():
    output = run_python("""
        import sys, treadle
        mapped = open("/proc/self/maps").read()
        print({"torch", "numpy"} & set(sys.modules), "libtreadle_" in mapped)
    """)
    assert output == "set() False"


@pytest.mark.parametrize("suffix", MODULES[:3])
def test_every_public_name_is_documented(suffix):
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    module = importlib.import_module("treadle" + suffix)
    assert [name for name in module.__all__ if not re.search(rf"\b{name}\b", manual)] == []
    assert all(getattr(module, name).__doc__ for name in module.__all__)
