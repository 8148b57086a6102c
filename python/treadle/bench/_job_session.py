"""Runs one side of a job after another, in the process that `treadle bench jobs` starts."""

from __future__ import annotations

import contextlib
import gc
import importlib.metadata
import importlib.util
import itertools
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor

import treadle
from treadle.bench import hardware
from treadle.bench._train_step import Trainer, random_model
from treadle.bench.cases import document_lengths
from treadle.bench.job_list import FP8, FP8_SIDES, JOBS, OURS_FP8, Job
from treadle.bench.results import OURS, Environment, JobRow, JobTiming

_TIMED_STEPS = 5
_TIMED_GENERATIONS = 3
_LEARNING_RATE = 1e-5
_COMPILED_SIDES = ("compile", "varlen", FP8)
_GPU_SIDES = ("varlen", *FP8_SIDES, "liger")
_SIDE_MODULES = {"liger": "liger_kernel", FP8: "torchao"}
# transformers uses the last two, on every side, where they are installed.
_DISTRIBUTIONS = ("peft", "liger-kernel", "torchao", "flash-linear-attention", "causal-conv1d")


def _varlen_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **named: Any
) -> tuple[Tensor, None]:
    from torch.nn.attention.varlen import varlen_attn

    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    key, value = (each.repeat_interleave(module.num_key_value_groups, 1) for each in (key, value))
    starts, longest = named["starts"], named["longest"]
    out = varlen_attn(query, key, value, starts, starts, longest, longest, window_size=(-1, 0))
    return out[None], None


def _build(job: Job, side: str, device: torch.device) -> Any:
    if side == "varlen":
        transformers.AttentionInterface.register("varlen", _varlen_attention)
    attention = "varlen" if side == "varlen" else "sdpa"
    model = random_model(job.family, device, attention, max_position_embeddings=32768, **job.sizes)
    if side in (OURS, OURS_FP8):
        treadle.patch(model, fp8=side == OURS_FP8)
    elif side == "liger":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model=model)
    elif side == FP8:
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model.model)
    if job.lora_rank:
        import peft

        config = peft.LoraConfig(r=job.lora_rank, target_modules="all-linear")
        peft.inject_adapter_in_model(config, model)
    return model


def _training_inputs(job: Job, side: str, device: torch.device) -> dict[str, Any]:
    inputs: dict[str, Any] = {"use_cache": False}
    if job.is_packed:
        lengths = document_lengths(job.length, job.length)
        inputs["position_ids"] = torch.cat([torch.arange(n) for n in lengths])[None].to(device)
        if side == "varlen":
            starts = [0, *itertools.accumulate(lengths)]
            inputs["starts"] = torch.tensor(starts, dtype=torch.int32, device=device)
            inputs["longest"] = max(lengths)
    return inputs


class Session:
    def __init__(self, device: str | None, is_tiny: bool) -> None:
        self._device = hardware.find_device(device)
        self._is_cuda = self._device.type == "cuda"
        self._is_tiny = is_tiny or not self._is_cuda
        if self._device.index is not None:
            torch.cuda.set_device(self._device)
        self.fatal_column: str | None = None

    def environment(self) -> Environment:
        found = hardware.environment(self._device, {"transformers": transformers.__version__})
        for name in _DISTRIBUTIONS:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                found.versions[name] = importlib.metadata.version(name)
        # So a tiny run's results are never merged with a real one's.
        return replace(found, hardware=f"{found.hardware}, tiny jobs") if self._is_tiny else found

    def measure(self, name: str, side: str) -> JobRow:
        job = JOBS[name].tiny() if self._is_tiny else JOBS[name]
        if missing := self._missing(job, side):
            return JobRow(name, side, missing=missing)
        try:
            row = JobRow(name, side, self._time(job, side))
            torch.compiler.reset()
            gc.collect()
            if self._is_cuda:
                torch.cuda.empty_cache()
        except Exception as error:  # A side that runs out of memory should not cost the rest.
            text = " ".join(str(error).split())[:300]
            row = JobRow(name, side, error=f"{type(error).__name__}: {text}")
        # Liger changes transformers' classes for good.
        if row.error or side == "liger":
            self.fatal_column = side
        return row

    def _missing(self, job: Job, side: str) -> str:
        if side in _GPU_SIDES and not self._is_cuda:
            return "a GPU"
        modules = (_SIDE_MODULES.get(side), "peft" if job.lora_rank else None)
        return " and ".join(m for m in modules if m and not importlib.util.find_spec(m))

    def _time(self, job: Job, side: str) -> JobTiming:
        model = _build(job, side, self._device)
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(job.sizes["vocab_size"], (job.batch, job.length), generator=generator)
        run = self._generate if job.new_tokens else self._train
        timing = run(job, side, model, ids.to(self._device))
        if not math.isfinite(timing.first_loss + (timing.last_loss or 0)):
            raise ArithmeticError("the loss is not finite")
        return timing

    def _train(self, job: Job, side: str, model: Any, ids: Tensor) -> JobTiming:
        trainer = Trainer(model, side, _LEARNING_RATE, compiles=side in _COMPILED_SIDES)
        inputs, losses = _training_inputs(job, side, self._device), []
        timing = self._repeat(lambda: losses.append(trainer.step(ids, **inputs)), _TIMED_STEPS)
        return replace(timing, first_loss=losses[0], last_loss=losses[-1])

    def _generate(self, job: Job, side: str, model: Any, ids: Tensor) -> JobTiming:
        options = {
            "attention_mask": torch.ones_like(ids),
            "max_new_tokens": job.new_tokens,
            "min_new_tokens": job.new_tokens,
            "do_sample": False,
            "pad_token_id": 0,
            # With a static cache on a GPU, transformers compiles the decoding step.
            **({"cache_implementation": "static"} if side == "compile" else {}),
        }
        model.eval()
        timing = self._repeat(lambda: model.generate(ids, **options), _TIMED_GENERATIONS)
        # Random weights give near ties, so right sides may still choose other tokens.
        with torch.no_grad():
            return replace(timing, first_loss=model(ids[:1], labels=ids[:1]).loss.item())

    def _repeat(self, call: Callable[[], object], count: int) -> JobTiming:
        """The second call is not timed either, since it may compile again."""
        first = self._seconds(call)
        call()
        if self._is_cuda:
            torch.cuda.reset_peak_memory_stats()
        median = statistics.median(self._seconds(call) for _ in range(count))
        peak = torch.cuda.max_memory_allocated() / 2**30 if self._is_cuda else None
        return JobTiming(1e3 * median, first, peak, first_loss=math.nan, last_loss=None)

    def _seconds(self, call: Callable[[], object]) -> float:
        synchronize = torch.get_device_module(self._device).synchronize
        synchronize()
        start = time.perf_counter()
        call()
        synchronize()
        return time.perf_counter() - start
