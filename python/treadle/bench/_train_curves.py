"""Trains the stock and the patched model from one seed, and compares their losses."""

from __future__ import annotations

import contextlib
import re
import statistics
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treadle.bench._train_step import Workload, make_trainer

_LEARNING_RATE = 1e-4
_WARM_UP_STEPS = 20
_MAX_GRADIENT_NORM = 1.0
_SMOOTHING_STEPS = 10


def read_tokens(path: Path, workload: Workload) -> list[int]:
    """Hashes words and punctuation into the vocabulary, which needs no tokenizer."""
    words = re.findall(r"\w+|\S", path.read_text(encoding="utf-8-sig", errors="replace"))
    if len(words) < workload.length:
        raise ValueError(f"{path} has {len(words)} tokens, expected at least {workload.length}")
    return [zlib.crc32(word.encode()) % workload.vocab for word in words]


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    """PyTorch's attention adds its gradients in any order unless it is told not to."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            yield
    finally:
        torch.use_deterministic_algorithms(before)


def _train(workload: Workload, side: str, batches: Any) -> tuple[list[float], list[Any]]:
    """Returns each step's loss, and the last weights."""
    trainer = make_trainer(workload, side, _LEARNING_RATE)
    losses = []
    for step, ids in enumerate(batches, 1):
        trainer.optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(1, step / _WARM_UP_STEPS)
        losses.append(trainer.step(ids, _MAX_GRADIENT_NORM))
    return losses, list(trainer.model.parameters())


def _largest_gap(stock: list[float], patched: list[float], window: int) -> float:
    import torch

    means = torch.tensor([stock, patched]).unfold(1, min(window, len(stock)), 1).mean(-1)
    return (means[1] / means[0] - 1).abs().max().item()


def compare(workload: Workload, tokens: list[int]) -> dict[str, Any]:
    import torch

    windows = torch.tensor(tokens).unfold(0, workload.length, 1)
    shape = (workload.steps, workload.batch)
    generator = torch.Generator().manual_seed(workload.seed)
    starts = torch.randint(len(windows), shape, generator=generator)
    batches = windows[starts].to(workload.device)
    with _deterministic():
        stock, _ = _train(workload, "eager", batches)
        patched, weights = _train(workload, "treadle", batches)
        repeated, repeated_weights = _train(workload, "treadle", batches)
    return {
        "text_tokens": len(tokens),
        "stock_losses": stock,
        "patched_losses": patched,
        "largest_gap": _largest_gap(stock, patched, 1),
        "largest_smoothed_gap": _largest_gap(stock, patched, _SMOOTHING_STEPS),
        "same_bits": patched == repeated and all(map(torch.equal, weights, repeated_weights)),
    }


def print_comparison(curves: dict[str, Any]) -> bool:
    """Returns whether our two runs gave the same bits."""
    stock, patched = curves["stock_losses"], curves["patched_losses"]
    print(
        f"{curves['text_tokens']} tokens of text\n\n{'mean of steps':<14}{'stock':>9}{'patched':>9}"
    )
    stride = max(1, len(stock) // 10)
    for start in range(0, len(stock), stride):
        span = f"{start + 1}-{min(start + stride, len(stock))}"
        means = [statistics.fmean(losses[start : start + stride]) for losses in (stock, patched)]
        print(f"{span:<14}{means[0]:>9.4f}{means[1]:>9.4f}")
    print(
        f"\nLargest gap of the loss: {curves['largest_gap']:.3%} at one step, "
        f"{curves['largest_smoothed_gap']:.3%} over {_SMOOTHING_STEPS} steps"
    )
    print(f"Two patched runs give {'the same' if curves['same_bits'] else 'DIFFERENT'} bits")
    return bool(curves["same_bits"])
