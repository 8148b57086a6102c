"""The half of `treadle bench` that stores, judges and shows results."""

import argparse
import json
from pathlib import Path

import pytest

from treadle.bench import report, results, targets
from treadle.bench.cases import Case
from treadle.bench.results import Environment, Row
from treadle.cli import bench

VERSION_1 = Path(__file__).parent / "data" / "bench_v1.json"
GPU = Environment("cuda", "a GPU", "", "2026-01-01", {"torch": "2.11"})


def run(*words):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    return bench.run(parser.parse_args([str(word) for word in words]))


def row(op, shape, size=1000, cold=False, errors=None, **times):
    return Row(Case(op, shape), size, 0, cold, "native", times, errors or {})


def outcomes(environment, *rows):
    return {outcome.target.work: outcome for outcome in targets.assess(environment, rows)}


def test_version_1_is_read_and_written_back_unchanged(tmp_path):
    assert run("--from", VERSION_1, "--json", tmp_path / "copy.json") == 0
    assert json.loads((tmp_path / "copy.json").read_text()) == json.loads(VERSION_1.read_text())


def test_stored_results_can_be_narrowed_and_printed_as_markdown(capsys):
    assert run("--from", VERSION_1, "--ops", "linear", "--markdown") == 0
    text = capsys.readouterr().out
    assert "### linear\n\n| rows x inputs x outputs | limit | treadle | eager |" in text
    assert "rms_norm" not in text


def test_the_file_is_whole_after_every_row(tmp_path):
    path, rows = tmp_path / "results.json", [row("geglu", (n, 8), treadle=2.5) for n in (1, 2)]
    writer = results.Writer(path, GPU)
    for count, each in enumerate(rows):
        assert results.load([path]) == (GPU, rows[:count])
        writer.add(each)
    assert results.load([path]) == (GPU, rows)


def test_a_later_file_replaces_a_case_but_other_hardware_is_refused(tmp_path):
    paths = [tmp_path / "old.json", tmp_path / "new.json"]
    for path, time in zip(paths, (1, 2), strict=True):
        results.Writer(path, GPU).add(row("geglu", (1, 8), treadle=time))
    assert results.load(paths)[1] == [row("geglu", (1, 8), treadle=2)]
    with pytest.raises(ValueError, match="different hardware"):
        results.load([*paths, VERSION_1])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "cannot read results"),
        (lambda text: "[]", "cannot read results"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "it has version 2"),
        (lambda text: text.replace('"rms_norm"', '"softplus"'), "'softplus' is missing or unknown"),
        (lambda text: text.replace('"limit": ', '"limit": -'), "not a positive number"),
    ],
)
def test_a_damaged_file_gets_a_clear_error(damage, message, tmp_path, capsys):
    (tmp_path / "bad.json").write_text(damage(VERSION_1.read_text()))
    assert run("--from", tmp_path / "bad.json") == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("column", "status"), [("treadle", 1), ("cublas", 1), ("liger", 0)])
def test_only_a_failure_of_treadles_fails_the_command(column, status, tmp_path, capsys):
    results.Writer(tmp_path / "r.json", GPU).add(row("geglu", (1, 8), errors={column: "it broke"}))
    assert run("--from", tmp_path / "r.json") == status
    assert f"- geglu 1x8, {column}: it broke" in capsys.readouterr().out


def test_a_line_of_the_table():
    one = row(
        "rms_norm", (8, 128), 4000, eager=6.0, limit=1.5, liger=3.0, treadle=2.0, native=12.34
    )
    header, line = report.render(GPU, [one], markdown=True).split("\n")[5:8:2]
    assert header.startswith("| rows x width | limit | treadle | native | eager | liger | of limit")
    assert (
        line == "| 8x128 | 1.50 | 2.00 | 12.3 | 6.00 | 3.00 | 75.0% | 1.50x | 2.0 GB/s | native |"
    )


def test_small_shapes_are_judged_by_their_mean_and_each_by_the_best_peer():
    won = row("rms_norm", (1, 128), treadle=1, eager=9, compile=4)
    lost = row("swiglu", (128, 128), treadle=2, eager=1)
    found = outcomes(GPU, won, lost, row("rms_norm", (129, 128), treadle=1.02, eager=1))
    assert found["forward, up to 128 rows"].mean == pytest.approx(2**0.5)
    assert found["forward, up to 128 rows"].met
    assert found["every shape"].below == [(0.5, lost)]
    assert "- every shape: swiglu 128x128 (0.50x)" in report.render(GPU, [won, lost])


@pytest.mark.parametrize(
    ("op", "shape", "least"),
    [
        ("rms_norm", (16384, 4096), 0.95),
        ("rms_norm", (16384, 4097), 0.80),
        ("causal_softmax", (32, 2048, 2048), 0.85),
        ("rms_norm_fp8", (16384, 4096), 0.90),
        ("geglu_backward", (16384, 4096), 0.85),
        ("multi_tensor_adam", (28, 1024, 151936), 0.85),
        ("linear", (8, 4096, 14336), 0.90),
    ],
)
def test_large_shapes_on_a_gpu_are_judged_by_the_limit(op, shape, least):
    for share, met in ((least + 0.001, True), (least - 0.001, False)):
        (outcome,) = outcomes(GPU, row(op, shape, 1 << 28, treadle=1, limit=share)).values()
        assert outcome.met == met


@pytest.mark.parametrize(
    ("op", "instruction_set", "least"),
    [("rms_norm", "avx512", 0.85), ("rms_norm", "avx2", 0.70), ("geglu", "avx512", 0.50)],
)
def test_the_cpus_target_depends_on_the_arithmetic(op, instruction_set, least):
    cpu = Environment("cpu", "a CPU", instruction_set, "2026-01-01", {})
    (outcome,) = outcomes(cpu, row(op, (8192, 4096), cold=True, treadle=1, limit=1)).values()
    assert outcome.target.least == least


def test_a_failed_shape_misses_its_target():
    failed = row("geglu", (1, 16), errors={"treadle": "wrong result"}, eager=1)
    assert not outcomes(GPU, row("geglu", (1, 8), treadle=1, eager=9), failed)["every shape"].met


def test_plots(tmp_path):
    pytest.importorskip("matplotlib")
    for name in ("plot.svg", "plot.png"):
        assert run("--from", VERSION_1, "--plot", tmp_path / name) == 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    drawing = (tmp_path / "plot.svg").read_text()
    for label in ("rms_norm", "linear", "limit", "treadle", "PyTorch eager", "128x2048"):
        assert f">{label}</text>" in drawing
