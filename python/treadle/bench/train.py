"""Time a training step of a Qwen3-0.6B-shaped model beside the peers."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from treadle._native import UnsupportedError
from treadle.bench import _train_curves, _train_step
from treadle.bench._options import positive
from treadle.bench._train_step import FIRST_LOSS_TOLERANCE, SIDES, Workload

FORMAT_VERSION = 1

_SIZES = {
    "cuda": {"layers": 28, "vocab": 151936, "batch": 8, "length": 2048},
    "cpu": {"layers": 2, "vocab": 8192, "batch": 1, "length": 128},
}
_CUDA_CURVE_BATCH = {"batch": 4, "length": 512}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=tuple(_SIZES), help="default: cuda if there is one")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES, help="default: all")
    for name, meaning in (
        ("layers", "decoder layers"),
        ("vocab", "size of the vocabulary"),
        ("batch", "sequences in a step"),
        ("length", "tokens in a sequence"),
    ):
        defaults = f"{_SIZES['cuda'][name]} on cuda, {_SIZES['cpu'][name]} on cpu"
        parser.add_argument(f"--{name}", type=positive, help=f"{meaning} (default: {defaults})")
    parser.add_argument("--steps", type=positive, help="default: 10, or 200 with --text")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the batches")
    parser.add_argument("--fp8", action="store_true", help="train Treadle's side in FP8")
    parser.add_argument("--profile", action="store_true", help="list each side's slowest kernels")
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="instead of timing, train stock and patched on this text and compare their losses "
        "(on cuda the default batch is then 4 x 512)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


def run(args: argparse.Namespace) -> int:
    missing = [name for name in ("torch", "transformers") if not importlib.util.find_spec(name)]
    if missing:
        return _fail(f"{' and '.join(missing)} not found; install treadle[bench]")
    if args.json and not args.json.parent.is_dir():
        return _fail(f"there is no folder {args.json.parent}")
    if args.json and args.json.is_dir():
        return _fail(f"{args.json} is a folder")
    import torch

    from treadle._torch.fp8 import require_fp8
    from treadle.bench.hardware import describe

    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        return _fail("there is no CUDA device")
    sizes = _SIZES[device] | (_CUDA_CURVE_BATCH if args.text and device == "cuda" else {})
    workload = Workload(
        device=device,
        steps=args.steps or (200 if args.text else 10),
        fp8=args.fp8,
        seed=args.seed,
        **{name: getattr(args, name) or default for name, default in sizes.items()},
    )
    if workload.length < 2:
        return _fail("--length must be at least 2, so that there is a token to predict")
    if not 0 <= workload.seed < 2**32:
        return _fail(f"--seed must be from 0 to {2**32 - 1}")
    try:
        if args.fp8:
            require_fp8(torch.device(device))
        tokens = _train_curves.read_tokens(args.text, workload) if args.text else None
    except (OSError, ValueError, UnsupportedError) as error:
        return _fail(str(error))

    hardware = describe(torch.device(device))
    print(
        f"Qwen3, {workload.layers} layers, vocabulary {workload.vocab}, {workload.batch} x "
        f"{workload.length} tokens, bf16 weights and AdamW state, on {hardware}"
        + ("; Treadle's products in FP8" if args.fp8 else ""),
        flush=True,
    )
    report: dict[str, Any] = {
        "format": "treadle-bench-train",
        "version": FORMAT_VERSION,
        "hardware": hardware,
        "packages": {name: importlib.metadata.version(name) for name in ("torch", "transformers")},
        "workload": dataclasses.asdict(workload),
    }
    if tokens is not None:
        report["curves"] = _train_curves.compare(workload, tokens)
        is_right = _train_curves.print_comparison(report["curves"])
    else:
        report["sides"] = _time_sides(workload, list(dict.fromkeys(args.sides)), args.profile)
        is_right = _print_summary(report["sides"])
    if args.json:
        args.json.write_text(json.dumps(report, indent=1) + "\n")
    return 0 if is_right else 1


def _fail(message: str) -> int:
    print(f"treadle bench train: {message}", file=sys.stderr)
    return 2


def _time_sides(workload: Workload, sides: list[str], profile: bool) -> dict[str, dict[str, Any]]:
    print(f"\n{'':<14}{'step ms':>10}{'tokens/s':>10}{'peak GiB':>10}{'first s':>9}{'loss':>9}")
    results = {}
    for side in sides:
        results[side] = result = _time_side(workload, side, profile, is_alone=len(sides) == 1)
        if "step_ms" in result:
            rate = workload.batch * workload.length / result["step_ms"] * 1e3
            peak = "-" if result["peak_gib"] is None else f"{result['peak_gib']:.2f}"
            line = f"{result['step_ms']:>10.1f}{rate:>10.0f}{peak:>10}"
            line += f"{result['first_step_s']:>9.1f}{result['first_loss']:>9.4f}"
        else:
            line = "".join(f"{outcome}: {reason}" for outcome, reason in result.items())
        print(f"{side:<14}{line}", flush=True)
    return results


def _time_side(workload: Workload, side: str, profile: bool, is_alone: bool) -> dict[str, Any]:
    if side.startswith("liger") and workload.device != "cuda":
        return {"skipped": "needs a GPU"}
    if side.startswith("liger") and not importlib.util.find_spec("liger_kernel"):
        return {"skipped": "liger-kernel is not installed"}
    try:
        if is_alone:
            return _train_step.measure(workload, side, profile)
        # In one process, the first side would warm up the libraries for the others, and Liger
        # would change transformers for them.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_train_step.measure, workload, side, profile).result()
    except Exception as error:  # A side that runs out of memory should not cost the rest.
        first_line = str(error).strip().partition("\n")[0]
        return {"failed": f"{type(error).__name__}: {first_line}"}


def _print_summary(results: dict[str, dict[str, Any]]) -> bool:
    """Returns whether our side, if it was asked for, ran and agrees with the peers."""
    timed = {side: result for side, result in results.items() if "step_ms" in result}
    ours = timed.get("treadle")
    is_right = ours is not None or "treadle" not in results
    print()
    for side, peer in timed.items():
        if ours is None or peer is ours:
            continue
        if abs(ours["first_loss"] / peer["first_loss"] - 1) <= FIRST_LOSS_TOLERANCE:
            print(f"treadle is {peer['step_ms'] / ours['step_ms']:.3f} x as fast as {side}")
        else:
            print(f"treadle and {side} disagree on the first loss, so their times do not compare")
            is_right = False
    for side, result in timed.items():
        if "kernels" in result:
            total = sum(kernel["ms"] for kernel in result["kernels"])
            print(f"\nOne step of {side}: {total:.1f} ms in kernels\n{'ms':>9}{'calls':>7}")
            for kernel in result["kernels"][:40]:
                print(f"{kernel['ms']:>9.2f}{kernel['calls']:>7}  {kernel['name'][:140]}")
    return is_right
