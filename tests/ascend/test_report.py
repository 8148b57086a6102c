"""`treadle bench` and `treadle report` on the stand-in, under the imitation of torch_npu.

See the step ascend_models of .ci/run for what it needs.
"""

import os
import re

import pytest

from treadle.bench import cases, measure, timing
from treadle.bench import report as tables
from treadle.bench.cases import Case
from treadle.cli import main, report

FUSED = [
    *(
        f"{op}{suffix}"
        for op in ("rms_norm", "silu_and_mul", "apply_rotary", "attention")
        for suffix in ("", "_backward")
    ),
    "add_rms_norm",
    "gemma_rms_norm",
    "attention-full",
]


def tiny(op):
    return Case(op, cases.OPERATORS[op].family.example)


@pytest.fixture
def session(monkeypatch):
    monkeypatch.setattr(timing, "_SAMPLE_SECONDS", 1e-9)
    monkeypatch.setattr(timing, "_WALL_SECONDS", 0)
    monkeypatch.setattr(measure, "_MOST_COPIES", 2)
    with measure.Session(None, ["eager", "torch_npu"]) as opened:
        assert opened.environment().device == "npu"
        yield opened


@pytest.mark.parametrize("op", FUSED)
def test_an_operator_is_checked_and_timed_beside_torch_npus(session, op):
    row = session.measure(tiny(op))
    assert row.errors == {}
    assert row.microseconds.keys() == {"treadle", "eager", "torch_npu"}


@pytest.mark.parametrize("op", ["attention-packed", "decode_attention", "paged_attention"])
def test_attention_gets_its_lengths_on_the_host_too(session, op):
    assert "treadle" in session.measure(tiny(op)).microseconds


def test_a_refusal_is_listed_and_is_no_failure(session):
    rows = [session.measure(tiny(op)) for op in ("cast_fp8_tiles", "attention-softcap")]
    assert not any(row.failed for row in rows)
    text = tables.render(session.environment(), rows)
    assert re.search(r"Refused\n- attention-softcap .*cap.*\n- cast_fp8_tiles .*no provider", text)
    assert "Failures" not in text


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_SELFTEST_OPTIONS", ("--quick", "--op", "rms_norm"))
    one_case = ("--ops", "rms_norm", "--shapes", "4x64")
    monkeypatch.setattr(report, "_BENCH_OPTIONS", (*report._BENCH_OPTIONS, *one_case))

    def write():
        path = tmp_path / "report.txt"
        return main(["report", "--output", str(path), "--timeout", "1200"]), path.read_text()

    return write


def test_the_report_is_of_the_npu(write):
    status, text = write()
    assert status == 0, text
    assert f"ascend:0  {os.environ['STAND_IN_SOC']}" in text
    assert re.search(r"ascend +rms_norm +aclnn +[1-9]\d* served", text)
    assert re.search(r"treadle +eager +torch_npu .*\n4x64( +[\d.]+){3} .* aclnn", text)


def test_the_report_quotes_a_cann_that_fails(write, monkeypatch):
    monkeypatch.setenv("STAND_IN_PLAN_ERROR", "561103")
    monkeypatch.setenv("TREADLE_PER_OP", "rms_norm=aclnn")
    status, text = write()
    assert status == 1
    assert re.search(r"FAILED ascend/aclnn: rms_norm .*561103", text)
    assert re.search(r"Failures\n- rms_norm 4x64, treadle: .*561103", text)
