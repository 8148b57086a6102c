"""The command, but for `demo` and `bench`."""

import os
import re
import subprocess
import sys

import pytest
import torch

import treadle
from treadle import _native
from treadle.cli import main


@pytest.fixture
def run(capfd):
    def run(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capfd.readouterr())

    return run


def test_a_reader_that_has_gone_gets_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as pipe:
        command = [sys.executable, "-m", "treadle", "info"]
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (141, "")


def test_version_and_usage(run):
    assert run("--version") == (0, f"treadle {treadle.__version__}\n")
    status, text = run("")
    assert status == 2 and "COMMAND" in text
    for command in ("info", "explain", "demo", "bench"):
        status, text = run(f"{command} --help")
        assert status == 0 and f"usage: treadle {command}" in text


def test_info_lists_each_device_or_says_why_there_is_none(run):
    status, text = run("info")
    assert status == 0
    operators = _native.operator_names()
    # The operators that write tiles for FP8 training have only a reference there.
    served = [op for op in operators if not op.endswith("_fp8_tiles") or "attention" in op]
    line = rf"cpu:0 .*\n +native +native +{len(served)} of {len(operators)} operators"
    assert re.search(line, text)
    assert re.search(r"cuda:0  \S" if torch.cuda.is_available() else r"cuda  none: \w+", text)
    assert re.search(r"ascend  none: \w+", text)


def test_info_needs_no_framework_and_reports_a_wrong_variable():
    code = "import runpy, sys; sys.modules.update(torch=None, numpy=None); "
    command = [sys.executable, "-c", code + "runpy.run_module('treadle', None, '__main__')", "info"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "cpu:0" in result.stdout
    environment = os.environ | {"TREADLE_PREFER": "fast"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 2
    assert result.stderr.startswith("treadle info: TREADLE_PREFER: unknown")


def test_explain_knows_every_operator(run, device):
    for op in _native.operator_names():
        status, text = run(f"explain {op} --device {device}")
        assert status == 0 and text.startswith(f"{op} on {device}: "), text


def test_explain_takes_a_shape_too_large_to_allocate(run):
    status, text = run("explain rms_norm --shape 4194304x16384 --dtype float32")
    assert status == 0
    assert re.search(r"native +chosen .*\n.*onednn.*\n +reference +available", text)


@pytest.mark.parametrize(
    ("short", "long"), [("f32", "float32"), ("f16", "float16"), ("bf16", "bfloat16")]
)
def test_explain_takes_both_spellings_of_a_dtype(short, long, run):
    status, text = run(f"explain gemm --dtype {short}")
    assert status == 0
    assert run(f"explain gemm --dtype {long}") == (0, text)


def test_explain_says_when_no_provider_serves_the_call(run):
    status, text = run("explain rms_norm --device ascend")
    assert status == 1
    assert "no provider serves this call" in text and re.search("not built|unavailable", text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("layer_norm", "rms_norm"),
        ("rms_norm --shape 8by8", "expected extents such as"),
        ("rms_norm --shape 1x1x1x1x1x1x1x1x1", "more than 8 axes"),
        ("rms_norm --shape 99999999999999999999", "no tensor can have the shape"),
        ("rms_norm --dtype int8", "invalid choice"),
        ("rms_norm --device tpu", "expected one of cpu, cuda, ascend"),
        ("rms_norm --provider fast", "provider is 'fast'"),
        ("causal_softmax --shape 9x4", "S <= L"),
        ("linear --features -1", "no tensor can have the shape"),
    ],
)
def test_explain_reports_wrong_usage(options, message, run):
    status, text = run(f"explain {options}")
    assert status == 2 and message in text


def test_selftest_passes_on_its_options_and_its_status(run):
    status, text = run("selftest --device cpu --op argmax")
    assert status == 0 and "argmax" in text and "rms_norm" not in text
    assert run("selftest --op layer_norm")[0] != 0
