"""The public surface, which later releases must keep."""

import ast
import graphlib
import importlib.util
import inspect
import re
from pathlib import Path

import pytest
import torch
from oracle import run_python

import treadle
from treadle import _native
from treadle._patch.reporting import Report, Row

ROOT = Path(__file__).parents[2]
MODULES = ["", ".nn", ".optim", ".compat.infini_ops", ".compat.sgl", ".compat.te_fl"]
MODULES += [".compat.flash_attn", ".compat.vllm"]
# TRL needs Python 3.11.
HAS_TRL = importlib.util.find_spec("trl") is not None
MODULES += [".compat.trl"] if HAS_TRL else []


PINS = Path(__file__).parent / "data" / "api_0.1.txt"


def public_members(suffixes=MODULES):
    for suffix in suffixes:
        module = importlib.import_module("treadle" + suffix)
        for name in module.__all__:
            yield module, name, getattr(module, name)


def parameters_of(member):
    if member is treadle.UnsupportedError:
        return None
    return [p.replace(annotation=p.empty) for p in inspect.signature(member).parameters.values()]


def attributes_of(cls):
    """The public methods, properties and fields that our own classes give it."""
    for base in cls.__mro__:
        if base.__module__.startswith("treadle"):
            for name in (*vars(base), *getattr(base, "__dataclass_fields__", ())):
                member = getattr(cls, name, None)
                if not name.startswith("_") or name == "__getitem__":
                    yield name, member if inspect.isroutine(member) else None


def signature_of(name, member):
    parameters = member and parameters_of(member)
    return name if parameters is None else f"{name}{inspect.Signature(parameters)}"


def public_signatures():
    named = {f"{module.__name__}.{name}": member for module, name, member in public_members()}
    yield from (signature_of(name, member) for name, member in named.items())
    # What `treadle.report` returns has no public class.
    named |= {"treadle.report.Report": Report, "treadle.report.Row": Row}
    for name, cls in named.items():
        for attribute, member in dict(attributes_of(cls) if inspect.isclass(cls) else ()).items():
            yield signature_of(f"{name}.{attribute}", member)
    # Exported programs hold these.
    treadle.register_torch_ops()
    for name in sorted(torch.ops.treadle):
        yield str(getattr(torch.ops.treadle, name).default._schema)


def name_of(signature):
    return signature.partition("(")[0]


def still_serves(current, released):
    """Whether it is the released signature, or that with optional parameters at its end."""
    if "(" not in released:
        return current == released
    (now, results), (then, released_results) = (
        text.rpartition(") -> ")[::2] if "::" in text else (text[:-1], "")
        for text in (current, released)
    )
    if results != released_results or not now.startswith(then):
        return False
    added = now[len(then) :]
    if added and not then.endswith("(") and not added.startswith(", "):
        return False
    # Brackets hold the commas of a default, and the alias of a schema's tensor.
    parameters = re.sub(r"\(.*?\)|\[.*?\]", "_", added).split(", ")
    return all(not each or "=" in each or each.startswith("*") for each in parameters)


@pytest.mark.parametrize(
    ("released", "current", "expected"),
    [
        ("f(x, y=1)", "f(x, y=1, *, z=(1, 2))", True),
        ("f()", "f(z=None)", True),
        ("f(x, *, y=1)", "f(x, *, y=1, z)", False),
        ("f(x)", "f(x, y)", False),
        ("f()", "f(y)", False),
        ("f(x, y=1)", "f(x, y=10)", False),
        ("f(x)", "f(xs=None)", False),
        ("f(x, y)", "f(x)", False),
        ("t::f(Tensor x) -> Tensor", "t::f(Tensor x, Tensor(a1!)? y=None) -> Tensor", True),
        ("t::f(Tensor x) -> Tensor", "t::f(Tensor x, bool y) -> Tensor", False),
        ("t::f(Tensor x) -> Tensor", "t::f(Tensor x) -> (Tensor, Tensor)", False),
    ],
)
def test_what_counts_as_keeping_a_signature(released, current, expected):
    assert still_serves(current, released) == expected


def test_every_released_signature_is_kept():
    current = {name_of(signature): signature for signature in public_signatures()}
    released = [pin for pin in PINS.read_text().splitlines() if HAS_TRL or ".trl." not in pin]
    assert [pin for pin in released if not still_serves(current.get(name_of(pin), ""), pin)] == []


def test_every_public_name_and_parameter_is_pinned():
    """What a schema gains is a member of a struct, which tests/cpp/abi/released.inc pins."""
    pins = set(PINS.read_text().splitlines())
    schemas = {name_of(pin) for pin in pins if "::" in pin}
    missing = [s for s in public_signatures() if s not in pins and name_of(s) not in schemas]
    assert not missing, "append to {}:\n{}".format(PINS.name, "\n".join(missing))


def imports_of(path, package):
    """Every module that the file may import, at once or later."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in package else node.module
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield getattr(node.args[0], "value", None)


def test_the_package_has_no_circle_of_imports():
    root = Path(treadle.__file__).parent
    package = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in (*root.rglob("*.py"), root / "_native.pyi")
    }
    graph = {name: set(imports_of(path, package)) & set(package) for name, path in package.items()}
    assert {"treadle._patch", "treadle.optim"} <= graph["treadle"]
    graphlib.TopologicalSorter(graph).prepare()  # It raises, and names the circle.


def test_the_stub_describes_the_extension():
    package = Path(treadle.__file__).parent
    assert (package / "py.typed").is_file()
    stub = ast.parse((package / "_native.pyi").read_text()).body
    declared = {
        node.target.id if isinstance(node, ast.AnnAssign) else node.name
        for node in stub
        if not isinstance(node, ast.ImportFrom)
    }
    assert declared == {name for name in vars(_native) if not name.startswith("_")}


def test_importing_loads_no_framework_and_no_back_end():
    output = run_python("""
        import sys, treadle
        mapped = open("/proc/self/maps").read()
        print({"torch", "numpy"} & set(sys.modules), "libtreadle_" in mapped)
    """)
    assert output == "set() False"


def documented_calls(name):
    """The text between the brackets of each `name(...)` that the manual sets as code."""
    for page in (ROOT / "docs").glob("*.md"):
        for code in re.findall(r"```.*?```|`.*?`", page.read_text(), re.DOTALL):
            yield from re.findall(rf"(?<!\w){name}\(((?:[^()]|\([^()]*\))*)\)", code)


@pytest.mark.parametrize(
    ("name", "member"),
    [pytest.param(name, member, id=name) for _, name, member in public_members(MODULES[:3])],
)
def test_the_manual_gives_every_public_signature(name, member):
    assert member.__doc__
    parameters = parameters_of(member)
    if parameters is None:
        assert any(f"`treadle.{name}`" in page.read_text() for page in (ROOT / "docs").glob("*.md"))
        return
    # The manual says once that operators take a provider, and modules a device and a dtype.
    names = {each.name for each in parameters} - {"provider", "device", "dtype"}
    shown = [set(re.findall(r"\w+", call)) for call in documented_calls(name)]
    assert any(names <= words for words in shown), f"no `{name}(...)` shows {sorted(names)}"
