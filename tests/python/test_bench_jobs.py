"""`treadle bench jobs`, on tiny models. No test depends on how long anything takes."""

import json
import math
from pathlib import Path

import pytest
import torch

import treadle
from treadle.bench import _job_session, reader, results, workers
from treadle.bench.job_list import JOBS
from treadle.bench.results import Environment, JobRow, JobTiming
from treadle.cli import main

GPU = Environment("cuda", "a GPU", "", "2026-01-01", {"torch": "2.11"})


def run(*words):
    return main(["bench", "jobs", *map(str, words)])


def timed(job, side, ms, loss=4.0):
    return JobRow(job, side, JobTiming(ms, 1.0, ms / 10, loss, None))


@pytest.fixture
def stored(tmp_path):
    def store(*rows, name="jobs.json"):
        results.write_jobs(tmp_path / name, GPU, rows)
        return tmp_path / name

    return store


def test_version_1_is_read_and_written_back_unchanged(tmp_path):
    released, written = Path(__file__).parent / "data" / "bench_jobs_v1.json", tmp_path / "new.json"
    results.write_jobs(written, *reader.load_jobs([released]))
    assert json.loads(written.read_text()) == json.loads(released.read_text())


@pytest.fixture(autouse=True)
def one_timed_call(monkeypatch):
    monkeypatch.setattr(_job_session, "_TIMED_STEPS", 1)
    monkeypatch.setattr(_job_session, "_TIMED_GENERATIONS", 1)


@pytest.fixture
def asked(monkeypatch):
    """What each worker was asked. These workers time nothing, and `compile` hangs in them."""
    requests = []

    class Worker:
        def __init__(self, open_session):
            requests.append([])

        def environment(self):
            return GPU

        def send(self, method, job, side):
            requests[-1].append((job, side))

        def receive(self, timeout):
            job, side = requests[-1][-1]
            if side == "compile":
                raise workers.WorkerLost(f"no result within {timeout} s")
            return timed(job, side, 1), side if side == "liger" else None

        def stop(self):
            requests[-1].append("stopped")

    monkeypatch.setattr(workers, "Worker", Worker)
    return requests


@pytest.mark.parametrize("job", [job for job in JOBS if job not in ("wide", "generate1")])
def test_a_job_starts_from_the_same_loss_stock_and_patched(job, device):
    if job == "lora":
        pytest.importorskip("peft")
    session, rows, calls = _job_session.Session(device, is_tiny=True), [], []
    for side in ("eager", "treadle"):
        treadle.reset_call_counts()
        rows.append(session.measure(job, side))
        calls.append(treadle.call_counts())
    assert [row.error for row in rows] == ["", ""]
    assert not calls[0] and calls[1]
    stock, ours = (row.timing for row in rows)
    assert ours.first_loss == pytest.approx(stock.first_loss, rel=2e-3)
    assert ours.first_loss == pytest.approx(math.log(256), abs=0.2)
    assert (ours.peak_gib is not None) == (device == "cuda")


def test_the_packed_peer_gets_the_documents_that_the_positions_mark():
    inputs = _job_session._training_inputs(JOBS["packed"], "varlen", torch.device("cpu"))
    firsts = (inputs["position_ids"][0] == 0).nonzero().flatten().tolist()
    assert len(firsts) > 10 and inputs["starts"].tolist() == [*firsts, 16384]
    assert inputs["longest"] == inputs["position_ids"].max() + 1


def test_a_side_that_fails_is_reported_and_ends_its_process(monkeypatch):
    def run_out_of_memory(*args):
        raise MemoryError("no\nroom")

    monkeypatch.setattr(_job_session, "_build", run_out_of_memory)
    session = _job_session.Session("cpu", is_tiny=True)
    assert session.measure("dense", "eager").error == "MemoryError: no room"
    assert session.fatal_column


def test_a_missing_library_is_named(monkeypatch):
    session = _job_session.Session("cpu", is_tiny=True)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert session.measure("lora", "eager") == JobRow("lora", "eager", missing="peft")


def test_the_command_measures_stores_and_reports_again(tmp_path, capsys):
    path = tmp_path / "jobs.json"
    assert run("packed:treadle,eager,varlen", "--device", "cpu", "--json", path) == 0
    text = capsys.readouterr().out
    assert "tiny jobs" in text and "- packed, varlen: missing a GPU" in text
    assert "Beside the best peer" in text
    assert json.loads(path.read_text())["format"] == "treadle-bench-jobs"
    assert run("--from", path) == 0
    assert capsys.readouterr().out == text


def test_a_peer_that_hangs_or_changes_transformers_costs_only_its_process(asked, capsys):
    assert run("dense", "generate1:eager", "--timeout", 7) == 0
    assert asked == [
        [("dense", "treadle"), ("dense", "eager"), ("dense", "compile"), "stopped"],
        [("dense", "liger"), "stopped"],
        [("generate1", "eager"), "stopped"],
    ]
    assert "- dense, compile: failed: no result within 7 s" in capsys.readouterr().out


def test_a_side_is_run_for_the_jobs_that_have_it(asked):
    assert run("wide:fp8", "dense", "packed", "--sides", "varlen") == 0
    assert asked == [[("wide", "fp8"), ("packed", "varlen"), "stopped"]]


def test_the_best_peer_is_the_fastest_that_computes_the_same(stored, capsys):
    sides = [timed("dense", "treadle", 100), timed("dense", "fp8", 50, 4.1)]
    sides += [timed("dense", "eager", 300), timed("dense", "compile", 150, 4.004)]
    line = "| dense | 100.0 | compile | 150.0 | 1.50x | 10.00 | 15.00 |"
    assert run("--from", stored(*sides), "--markdown") == 0
    assert line in capsys.readouterr().out
    wrong = stored(timed("dense", "liger", 20, 4.1), name="more.json")
    assert run("--from", stored(*sides), wrong, "--markdown") == 1
    text = capsys.readouterr().out
    assert line in text and "- dense, liger: it and treadle disagree" in text


def test_fp8_is_compared_only_with_fp8(stored, capsys):
    sides = [timed("wide", "treadle", 200), timed("wide", "compile", 210)]
    sides += [timed("wide", "treadle-fp8", 150, 4.1), timed("wide", "fp8", 180, 4.1)]
    assert run("--from", stored(*sides), "--markdown") == 0
    text = capsys.readouterr().out
    assert "| wide | 200.0 | compile | 210.0 | 1.05x |" in text
    assert "| wide in fp8 | 150.0 | fp8 | 180.0 | 1.20x |" in text


@pytest.mark.parametrize(("side", "status"), [("treadle", 1), ("treadle-fp8", 1), ("liger", 0)])
def test_only_a_failure_of_treadles_fails_the_command(side, status, stored):
    assert run("--from", stored(JobRow("dense", side, error="it broke"))) == status


def test_the_plot_has_each_side_that_was_timed(stored, tmp_path):
    pytest.importorskip("matplotlib")
    rows = timed("lora", "treadle", 12.5), timed("lora", "eager", 40), JobRow("lora", "liger")
    assert run("--from", stored(*rows), "--plot", tmp_path / "jobs.svg") == 0
    drawing = (tmp_path / "jobs.svg").read_text()
    assert all(f"{label}</text>" in drawing for label in ("lora", "treadle", "eager", "12.5"))
    assert "liger" not in drawing


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sparse", "there is no job 'sparse'"),
        ("dense:varlen", "dense has no side 'varlen'"),
        ("generate1 --sides liger", "none of these jobs"),
        ("--plot jobs.gif", ".svg or .png"),
        ("--json missing/jobs.json", "cannot write"),
        ("--from damaged.json", "row 1: ms is -1"),
    ],
)
def test_a_bad_request_is_refused(words, message, asked, stored, capsys, monkeypatch):
    monkeypatch.chdir(stored(timed("dense", "eager", -1), name="damaged.json").parent)
    assert run(*words.split()) == 2
    assert message in capsys.readouterr().err and not asked


def test_options_may_come_before_the_word_jobs(asked, tmp_path, capsys):
    path = tmp_path / "jobs.json"
    assert main(["bench", "--json", str(path), "--timeout", "7", "jobs", "dense:compile"]) == 0
    assert "no result within 7 s" in path.read_text()
    assert run("dense:compile") == 0
    assert "no result within 300 s" in capsys.readouterr().out
