"""Providers from outside. A plugin is never unloaded, so it gets a process of its own."""

import os
import subprocess
from pathlib import Path

import pytest
from oracle import run_python

import treadle

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("by_variable", [False, True])
def test_the_example_plugin_serves_what_it_accepts(by_variable, tmp_path):
    library = tmp_path / "plugin.so"
    options = ["-std=c11", "-shared", "-fPIC", f"-I{ROOT / 'include'}", "-o", library]
    subprocess.run(["cc", *options, ROOT / "examples/plugin/plugin.c", "-lm"], check=True)
    code = f"""
        import numpy, pathlib, treadle

        x = numpy.full(4, 20, "float32")
        treadle.swiglu(x, x)
        if not {by_variable}:
            treadle.load_plugin(pathlib.Path({str(library)!r}))
        treadle.set_policy(prefer="vendor:example")
        print(treadle.swiglu(x, x)[0], treadle.swiglu(x[::2], x[::2])[0], treadle.call_counts())
    """
    variables = {"TREADLE_PLUGINS": str(library)} if by_variable else {}
    counts = {("swiglu", "cpu", "native"): 2, ("swiglu", "cpu", "plain_loop"): 1}
    assert run_python(code, env=os.environ | variables) == f"400.0 400.0 {counts}"


def test_a_file_that_is_no_plugin(tmp_path):
    with pytest.raises(ValueError, match="cannot load .*missing.so"):
        treadle.load_plugin(tmp_path / "missing.so")
    with pytest.raises(ValueError, match="is no plugin"):
        treadle.load_plugin(treadle._native.__file__)
