"""The measuring half of `treadle bench`. No test depends on how long anything takes."""

import argparse
import contextlib
import json

import pytest
import torch

from treadle.bench import cases, check, formulas, limit, measure, results, timing, workers
from treadle.bench.cases import Case
from treadle.bench.memory import Memory, duplicate
from treadle.cli import bench

TINY = {
    cases.ROW: (3, 40),
    cases.ROTARY: (3, 4, 2, 16),
    cases.SOFTMAX: (2, 5, 8),
    cases.LINEAR: (2, 32, 24),
    cases.LINEAR_BACKWARD: (9, 32, 24),
    cases.GEMM: (2, 9, 32, 24),
    cases.LOSS: (6, 16, 40),
    cases.ADAM: (1, 8, 10),
    cases.ATTENTION: (2, 4, 2, 64, 7),
    cases.EMBEDDING: (3, 10, 16),
    cases.ARGMAX: (3, 40),
    cases.CALL: (1, 64),
}


def tiny(op, *details):
    return Case(op, TINY[cases.OPERATORS[op]], *details)


def run(*words):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    return bench.run(parser.parse_args([str(word) for word in words]))


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(timing, "_SAMPLE_SECONDS", 1e-9)
    monkeypatch.setattr(timing, "_WALL_SECONDS", 0)
    monkeypatch.setattr(measure, "_MOST_COPIES", 2)


@pytest.fixture
def session(device):
    with measure.Session(device, ["eager"], ["reference"]) as opened:
        yield opened


@pytest.mark.parametrize("op", cases.OPERATORS)
def test_every_operator_passes_its_check_and_is_timed(session, op):
    for details in [("f32", "dense"), ("bf16", "strided"), ("f16", "unaligned")]:
        row = session.measure(tiny(op, *details))
        assert row.errors == {}
        assert row.provider
        assert {"treadle", "eager"} <= row.microseconds.keys()
        is_bound_by_arithmetic = row.case.family in (cases.LINEAR_BACKWARD, cases.GEMM, cases.LOSS)
        assert ("limit" in row.microseconds) != is_bound_by_arithmetic


@pytest.mark.parametrize(
    ("op", "size"),
    [
        ("rms_norm", 2 * (2 * 120 + 40)),
        ("add_rms_norm_backward", 2 * (4 * 120 + 2 * 40) + 4 * 3),
        ("silu_and_mul_fp8", 2 * 240 + 120 + 4 * 3),
        ("apply_rotary", 2 * (2 * 3 * 6 * 16 + 3 * 16)),
        ("causal_softmax", 2 * 2 * (40 + 4 + 5 + 6 + 7 + 8)),
        ("embedding", 2 * 2 * 48 + 8 * 3),
        ("multi_tensor_adam", 2 * 7 * (15 * 64 + 80 + 3 * 8 + 256)),
    ],
)
def test_only_the_bytes_that_must_move_are_counted(session, op, size):
    assert session.measure(tiny(op)).bytes == size


def test_a_provider_gets_a_column_where_it_serves():
    with measure.Session("cpu", [], ["reference", "cublas"]) as session:
        row = session.measure(tiny("multi_tensor_adam"))
    assert (row.errors, set(row.microseconds)) == ({}, {"limit", "treadle", "reference"})


def test_a_wrong_result_is_reported_and_not_timed(session, monkeypatch):
    monkeypatch.setattr(formulas, "swiglu", formulas.geglu)
    row = session.measure(tiny("swiglu", "f32"))
    assert "wrong result" in row.errors["treadle"]
    assert row.failed
    assert "treadle" not in row.microseconds
    assert "limit" in row.microseconds


def test_an_output_that_is_never_written_is_caught(session, monkeypatch):
    assert not session.measure(tiny("rms_norm")).failed  # This leaves the right values behind.
    monkeypatch.setattr("treadle.bench.work.native_call", lambda *members: lambda **named: None)
    assert "wrong result" in session.measure(tiny("rms_norm")).errors["treadle"]


@pytest.mark.parametrize(
    "damage",
    [lambda x: x * 1.03, lambda x: x.index_fill(0, torch.tensor(5), 9), lambda x: x[1:]],
)
def test_the_check_catches_a_small_bias_one_bad_element_and_a_bad_shape(damage):
    expected = torch.randn(1 << 20)
    check.check(expected.bfloat16(), expected, 2**-7)
    with pytest.raises(check.WrongResult):
        check.check(damage(expected), expected, 2**-7)


@pytest.mark.parametrize(
    ("read", "written", "parts"),
    [
        (1600, 1600, [(1, 1, 1600), (3, 3, 528)]),
        (3210, 1600, [(2, 1, 1600), (4, 2, 800)]),
        (800, 1600, [(1, 2, 800)]),
        (6400, 4800, [(4, 3, 1600)]),
        (15998, 2, [(1, 0, 16000), (4, 0, 4000)]),
        (2, 2, [(1, 1, 16), (3, 3, 16)]),
    ],
)
def test_the_limit_moves_the_same_bytes_in_the_same_directions(read, written, parts):
    assert limit.splits(read, written) == parts


@pytest.mark.parametrize(
    ("layout", "strides", "offset"),
    [("dense", (8, 1), 0), ("strided", (72, 1), 0), ("unaligned", (8, 1), 4)],
)
def test_layouts_survive_a_peers_copy(layout, strides, offset):
    memory = Memory(torch.device("cpu"), torch.float32)
    memory.rewind(layout)
    tensor = memory.activations(3, 8)
    copy = duplicate(tensor)
    assert torch.equal(copy, tensor) and copy.data_ptr() != tensor.data_ptr()
    assert {(each.stride(), each.data_ptr() % 16) for each in (tensor, copy)} == {(strides, offset)}


def test_weights_are_rotated_and_small_activations_are_not(monkeypatch):
    counts = []
    monkeypatch.setattr(timing, "by_wall_clock", lambda calls, _: counts.append(len(calls)) or 1)
    with measure.Session("cpu", ["eager"]) as session:
        assert [session.measure(tiny(op)).cold for op in ("linear", "swiglu")] == [True, False]
    assert counts == [2] * 4 + [1] * 3


@pytest.mark.gpu
def test_every_installed_peer_is_captured():
    with measure.Session("cuda", cases.PEERS) as session:
        row = session.measure(Case("rms_norm_backward", (8, 256)))
    assert row.errors == {}
    assert "compile" in row.microseconds


def test_the_sweep_is_the_grid_and_the_cpu_leaves_out_its_largest():
    on_gpu, on_cpu = (
        cases.select(on_cpu=on_cpu, ops=["rms_norm"], suites=["sweep"]) for on_cpu in (False, True)
    )
    assert len(on_gpu) == 5 * 9 + 1 + 6
    assert [case.label for case in on_gpu if case not in on_cpu] == [
        "16384x4097",
        "16384x7168",
        "16384x16384",
    ]


def test_the_shapes_between_are_none_of_the_sweeps():
    sweep, between = (cases.select(on_cpu=False, suites=[name]) for name in ("sweep", "between"))
    assert not set(sweep) & set(between)


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ({"ops": ["swiglu"], "rows": [2, 3], "widths": [5]}, ["2x5", "3x5"]),
        ({"ops": ["swiglu"], "widths": [5]}, ["1x5", "128x5", "8192x5"]),
        ({"ops": ["apply_rotary"], "rows": [7]}, ["7x16x8x128"]),
        ({"ops": ["gemm"], "shapes": [(1, 2, 3, 4)], "dtypes": ["f16"]}, ["1x2x3x4 f16"]),
    ],
)
def test_given_axes_replace_the_suites(options, labels):
    assert [case.label for case in cases.select(on_cpu=True, **options)] == labels


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--ops layer_norm", "no operator matches 'layer_norm'; known: rms_norm,"),
        ("--ops linear --shapes 8x8", "rows x inputs x outputs"),
        ("--ops linear --widths 8", "not --widths"),
        ("--shapes 8x8 --rows 8", "not both"),
        ("--ops call --suite between", "nothing to measure"),
        ("--plot plot.gif", ".svg or .png"),
        ("--json missing/results.json", "cannot write"),
    ],
)
def test_a_bad_request_is_refused(words, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run("--json", "results.json", *words.split()) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("words", ["--rows 0", "--shapes 8x", "--dtype f8", "--peers jax"])
def test_a_bad_value_is_refused(words):
    with pytest.raises(SystemExit, match="2"):
        run(*words.split())


@pytest.mark.parametrize("name", ["tpu", "cuda:99"])
def test_a_missing_device_is_refused(name):
    with pytest.raises(ValueError, match=name):
        measure.Session(name, [])


def test_the_command_compiles_in_two_processes_and_stores_every_row(tmp_path, capsys):
    path = tmp_path / "results.json"
    options = "--device cpu --ops rms_norm,swiglu_* --rows 2,3 --widths 64 --jobs 2"
    assert run(*options.split(), "--json", path) == 0
    stored = json.loads(path.read_text())
    assert (stored["version"], stored["versions"]["torch"]) == (1, torch.__version__)
    assert sorted((row["op"], row["shape"]) for row in stored["rows"]) == [
        (op, [rows, 64]) for op in ("rms_norm", "swiglu_backward") for rows in (2, 3)
    ]
    assert all(set(row["microseconds"]) == {"limit", "treadle", "eager"} for row in stored["rows"])
    assert "swiglu_backward\n" in capsys.readouterr().out


def test_the_run_goes_on_after_a_worker_dies():
    settings = workers.Settings("cpu", [], [], jobs=1, timeout=600)
    with contextlib.closing(workers.Workers(settings)) as pool:
        rows = pool.measure([tiny("geglu"), tiny("swiglu"), tiny("swiglu", "f16"), tiny("argmax")])
        assert not next(rows).failed
        pool._workers[0]._process.kill()
        crashed, skipped, later = rows
    assert "status -9" in crashed.errors[results.OURS]
    assert "skipped" in skipped.errors[results.OURS]
    assert not later.failed
