import argparse
import json
from pathlib import Path

import pytest
from fp8_checks import allow_fp8
from tiny_models import counted_calls

from treadle.bench import _train_step, train

LICENSE = Path(__file__).parents[2] / "LICENSE"


def run(*arguments):
    parser = argparse.ArgumentParser()
    train.add_arguments(parser)
    sizes = ["--layers", "1", "--vocab", "64", "--batch", "1", "--length", "4", "--steps", "2"]
    return train.run(parser.parse_args([*sizes, *map(str, arguments)]))


def test_a_timed_step(device, tmp_path):
    path = tmp_path / "report.json"
    assert run("--device", device, "--sides", "treadle", "--profile", "--json", path) == 0
    report = json.loads(path.read_text())
    assert (report["format"], report["version"]) == ("treadle-bench-train", 1)
    ours = report["sides"]["treadle"]
    assert ours["step_ms"] > 0
    assert 3 < ours["first_loss"] < 6  # Near log(64).
    assert (ours["peak_gib"] is not None) == (device == "cuda")
    assert ours["kernels"][0]["ms"] >= ours["kernels"][-1]["ms"] > 0


def test_a_side_that_cannot_run_is_reported(capsys, monkeypatch):
    assert run("--device", "cpu", "--sides", "liger") == 0
    assert "skipped: needs a GPU" in capsys.readouterr().out

    def run_out_of_memory(*args):
        raise MemoryError("no room")

    monkeypatch.setattr(_train_step, "measure", run_out_of_memory)
    assert run("--sides", "treadle") == 1
    assert "failed: MemoryError: no room" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("loss", "status", "verdict"),
    [(4.001, 0, "2.000 x as fast as eager"), (4.1, 1, "disagree on the first loss")],
)
def test_speeds_are_compared_only_if_the_losses_agree(loss, status, verdict, monkeypatch, capsys):
    results = {
        "eager": {"step_ms": 2.0, "first_loss": 4.0},
        "treadle": {"step_ms": 1.0, "first_loss": loss},
    }
    monkeypatch.setattr(train, "_time_sides", lambda *args: results)
    assert run() == status
    assert verdict in capsys.readouterr().out


def test_loss_curves(device, tmp_path):
    path = tmp_path / "report.json"
    assert run("--device", device, "--text", LICENSE, "--json", path) == 0
    curves = json.loads(path.read_text())["curves"]
    pairs = zip(curves["patched_losses"], curves["stock_losses"], strict=True)
    gap = max(abs(ours / theirs - 1) for ours, theirs in pairs)
    assert curves["largest_gap"] == pytest.approx(gap, abs=1e-6)
    assert gap < 0.01
    assert curves["same_bits"]


def test_the_seed_decides_the_training(tmp_path):
    path, losses = tmp_path / "report.json", []
    for seed in (1, 1, 2):
        assert run("--device", "cpu", "--sides", "treadle", "--seed", seed, "--json", path) == 0
        losses.append(json.loads(path.read_text())["sides"]["treadle"]["first_loss"])
    assert losses[0] == losses[1] != losses[2]


@pytest.mark.gpu
def test_loss_curves_in_fp8(tmp_path):
    path = tmp_path / "report.json"
    with allow_fp8("cuda"), counted_calls() as counts:
        assert run("--device", "cuda", "--fp8", "--text", LICENSE, "--json", path) == 0
    assert counts["linear_fp8"] and json.loads(path.read_text())["curves"]["largest_gap"] < 0.05


def test_bad_arguments(tmp_path, capsys):
    (tmp_path / "short.txt").write_text("two words", "utf-8-sig")
    for arguments, message in (
        (["--text", tmp_path / "short.txt"], "has 2 tokens, expected at least 4"),
        (["--text", tmp_path / "absent.txt"], "absent.txt"),
        (["--json", tmp_path / "absent/report.json"], "there is no folder"),
        (["--json", tmp_path], "is a folder"),
        (["--length", 1], "must be at least 2"),
        (["--seed", -1], "--seed must be from 0"),
        (["--device", "cpu", "--fp8"], "needs a Hopper GPU"),
    ):
        assert run(*arguments) == 2
        assert message in capsys.readouterr().err
    with pytest.raises(SystemExit):
        run("--steps", 0)
