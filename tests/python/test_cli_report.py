"""`treadle report`. tests/ascend/test_report.py runs it on the stand-in for an NPU."""

import os
import platform
import re
import sys
import time
from pathlib import Path

import pytest

import treadle
from treadle.bench import cases
from treadle.cli import _privacy, _programs, _versions, main, report, selftest


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a report of few cases, and returns the status and the text."""
    monkeypatch.setattr(report, "_SELFTEST_OPTIONS", ("--quick", "--op", "rms_norm"))
    one_case = ("--ops", "rms_norm", "--shapes", "4x64")
    monkeypatch.setattr(report, "_BENCH_OPTIONS", (*report._BENCH_OPTIONS, *one_case))

    def write(*options):
        path = tmp_path / "report.txt"
        status = main(["report", "--output", str(path), "--timeout", "1200", *options])
        return status, path.read_text()

    return write


@pytest.fixture
def no_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Puts a shell script on the path."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def script(name, body):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
        return tmp_path / name

    return script


def test_it_holds_the_versions_the_providers_the_self_test_and_a_benchmark(write, device):
    status, text = write("--device", device)
    assert status == 0, text
    assert re.search(rf"^treadle +{treadle.__version__}\nPython +3", text, re.MULTILINE)
    assert re.search(r"^torch \S+ for CUDA", text, re.MULTILINE)
    assert re.search(rf"{device}:0 .*\n.* of \d+ operators", text)
    assert re.search(r"aclnn .* (not built|unavailable): \w", text)
    assert re.search(r"[1-9]\d* passed, 0 failed", text)
    assert re.search(r"treadle +eager.*\n4x64 +[\d.]+ +[\d.]+", text)
    assert "\nrun " not in text
    assert sys.prefix not in text or sys.prefix.startswith("/usr")


def test_without_torch_only_the_benchmark_is_left_out(write, no_torch):
    status, text = write("--device", "cpu")
    assert status == 0
    assert re.search("benchmark on cpu +skipped: PyTorch is not installed", text)
    assert re.search(r"[1-9]\d* passed, 0 failed", text)


def test_a_torch_that_crashes_as_it_loads_is_reported(write, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import os; os.abort()")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}")
    status, text = write("--device", "cpu")
    assert status == 1
    assert re.search(r"self-test on cpu +ok\nPyTorch +FAILED: ended by signal 6 .*\n.*FAILED", text)
    assert 'File ".../torch.py", line 1' in text


def test_an_absent_device_is_a_failure_with_its_reason(write, no_torch):
    status, text = write("--device", "npu:99")
    assert status == 1
    assert re.search("self-test on ascend:99 +FAILED: ended with status 77", text)
    assert re.search(r"SKIPPED ascend:99: \w", text)


def test_its_benchmark_has_the_same_operators_on_every_device():
    on_cpu, elsewhere = (cases.select(on_cpu=each, suites=["brief"]) for each in (True, False))
    assert {case.op for case in on_cpu} == {case.op for case in elsewhere} >= {"attention"}
    assert all(case.family.fits(case.shape) for case in elsewhere)


def test_the_default_device_is_the_first_usable_accelerator():
    listing = "cpu:0  EPYC\n\ncuda:0  V100; unusable: too old\ncuda:1  H100\n\nascend  none: why"
    assert report._first_accelerator(listing) == "cuda:1"
    assert report._first_accelerator(listing.replace("cuda:1", "cuda")) is None


def test_the_self_test_goes_on_after_a_crash_and_a_hang(script, monkeypatch):
    body = """case "$*" in
      *,swiglu,*|*" swiglu,"*) echo 'run cpu/native: swiglu [2]'; exec sleep 600;;
      *--op*) echo "went on with $6,"; echo '5 passed';;
      *) for n in 1 2 3 4 5; do echo "FAILED cpu/native: gemm [$n]: wrong"; done
         echo 'run cpu/native: gemm [5]'; echo 'run cpu/native: argmax [3]'; kill -SEGV $$;;
    esac"""
    monkeypatch.setattr(selftest, "program", lambda: script("selftest", body))
    monkeypatch.setattr(report, "_SILENCE", 0.02)
    text, problem, _ = report._selftest("cpu", 100)
    assert problem.startswith("ended by signal 11")
    assert "gemm [3]: wrong\nFAILED cpu/native: gemm: 2 more cases" in text
    assert "FAILED cpu/native: argmax [3]: ended by signal 11" in text
    assert "FAILED cpu/native: swiglu [2]: stopped after 2 s with no output" in text
    remaining = set(re.search(r"went on with (\S+),", text)[1].split(","))
    assert set(treadle._native.operator_names()) - remaining == {"gemm", "argmax", "swiglu"}


def test_a_program_that_hangs_is_stopped_with_its_children(script):
    text, problem, _ = _programs.run([script("hang", "sleep 600 & echo $!; wait")], 1)
    assert problem == "stopped at its limit of 1 s"
    state = Path(f"/proc/{int(text)}/cmdline")
    deadline = time.monotonic() + 30
    while state.exists() and state.read_bytes():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_benchmark_that_is_cut_short_gives_what_it_measured(script, monkeypatch):
    stored = Path(__file__).parent / "data" / "bench_v1.json"
    real = " ".join(_programs.python())
    body = f'[ "$4" = --from ] && exec {real} "$@"; cp {stored} "$7"; kill -KILL $$'
    monkeypatch.setattr(_programs, "python", lambda *words: [script("bench", body), *words])
    text, problem, _ = report._bench("cpu", 600)
    assert problem.startswith("ended by signal 9")
    assert "Times are microseconds a call" in text


def test_an_interrupt_leaves_the_parts_so_far(write, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(report, "_selftest", interrupt)
    status, text = write("--device", "cpu")
    assert status == 130
    assert re.search("self-test on cpu +not finished", text) and "cpu:0" in text


def test_a_bad_request_runs_nothing(tmp_path, capsys):
    assert main(["report", "--output", str(tmp_path / "absent" / "report.txt")]) == 2
    assert capsys.readouterr().err.startswith("treadle report: [Errno 2]")
    with pytest.raises(SystemExit):
        main(["report", "--device", "tpu"])
    assert "expected cpu, cuda[:N] or npu[:N]" in capsys.readouterr().err


def test_it_names_cann_and_the_chip_but_no_one(write, no_torch, script, tmp_path, monkeypatch):
    files = {
        f"{platform.machine()}-linux/ascend_toolkit_install.info": "innerversion=V1\nversion=8.5.0",
        "driver/version.info": "UserName=installer\nVersion=25.5.1",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(_versions, "_ASCEND_ROOT", tmp_path)
    variables = {
        "ASCEND_HOME_PATH": str(tmp_path),
        "LOGNAME": "alice",
        "TREADLE_NOTE": "from-alice",
        "TREADLE_TOKEN": "0123456789abcdef",
        "PROJECT": "apollo",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    script(
        "npu-smi", "echo '| 0 910B4 | OK |\n| NPU Chip | Process id |\n| 0 0 | 77 | merger.py |'"
    )
    _, text = write("--device", "cpu")
    assert re.search("Ascend driver +25.5.1\nCANN toolkit +8.5.0", text)
    assert "| 0 910B4 | OK |" in text and "TREADLE_NOTE=from-<user>" in text
    for private in ("alice", "0123456789", "apollo", "installer", "merger", str(tmp_path.parent)):
        assert private not in text


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ('File "/data/team/env/lib/site-packages/torch/x.py"', 'File ".../torch/x.py"'),
        ("cannot open /home/Al Ice/merger/plug.so: absent", "cannot open .../plug.so: absent"),
        ("PATHS=/mnt/team/a.so:/mnt/bob/b.so", "PATHS=.../a.so:.../b.so"),
        ("alice@lab7.example, or alice_2 on lab7", "<user>@<host>, or <user>_2 on <host>"),
        ("from https://bob:pass@mirror.example/x", "from <url>"),
        ("cpu/native: 3 GB/s, malice, /usr/local/Ascend/lib64/a.so", None),
    ],
)
def test_what_is_removed_from_a_text(monkeypatch, text, scrubbed):
    monkeypatch.setenv("HOME", "/home/Al Ice")
    monkeypatch.setenv("LOGNAME", "alice")
    monkeypatch.setattr(platform, "node", lambda: "lab7.example")
    assert _privacy.scrub(text) == (scrubbed or text)
