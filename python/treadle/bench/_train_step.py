"""One training step, as each side of `treadle bench train` runs it."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import treadle
from treadle.bench.job_list import QWEN3

# Liger's fused loss gives its least memory, and its plain loss its best speed.
SIDES = ("eager", "compile", "liger", "liger-plain", "treadle")
# Every side starts from the same weights and batch, so a first loss further off is wrong.
FIRST_LOSS_TOLERANCE = 0.002
_WARM_UP_STEPS = 3


@dataclass(frozen=True)
class Workload:
    device: str
    layers: int
    vocab: int
    batch: int
    length: int
    steps: int
    # Whether Treadle's side trains in FP8.
    fp8: bool = False
    # Of the weights and the batches.
    seed: int = 0


class Trainer:
    """A model's loss and its optimiser, which is Treadle's on that side and PyTorch's on others."""

    def __init__(self, model: Any, side: str, learning_rate: float, *, compiles: bool) -> None:
        import torch

        self.model = model.train()
        self.loss = (
            _compile(model) if compiles else lambda ids, **more: model(ids, labels=ids, **more).loss
        )
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if side.startswith("treadle"):
            from treadle.optim import AdamW

            self.optimizer = AdamW(trained, learning_rate, state_dtype=trained[0].dtype)
        else:
            self.optimizer = torch.optim.AdamW(trained, learning_rate, fused=True)

    def step(self, ids: Any, max_gradient_norm: float | None = None, **inputs: Any) -> float:
        """Returns the loss, once the device has finished the whole step."""
        import torch

        loss = self.loss(ids, **inputs)
        loss.backward()
        if max_gradient_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), max_gradient_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def random_model(
    family: str, device: object, attention: str = "sdpa", seed: int = 0, **sizes: Any
) -> Any:
    """In bf16. Every side gets the same weights."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **sizes)
    torch.manual_seed(seed)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation=attention
        )


def make_trainer(workload: Workload, side: str, learning_rate: float) -> Trainer:
    if side.startswith("liger"):
        from liger_kernel.transformers import apply_liger_kernel_to_qwen3

        is_fused = side == "liger"
        apply_liger_kernel_to_qwen3(fused_linear_cross_entropy=is_fused, cross_entropy=not is_fused)
    sizes: dict[str, Any] = QWEN3 | {
        "vocab_size": workload.vocab,
        "num_hidden_layers": workload.layers,
    }
    model = random_model("qwen3", workload.device, seed=workload.seed, use_cache=False, **sizes)
    if side == "treadle":
        treadle.patch(model, fp8=workload.fp8)
    return Trainer(model, side, learning_rate, compiles=side == "compile")


def _compile(model: Any) -> Callable[..., Any]:
    """Compiles each layer, and the output layer with the loss, for static shapes."""
    import torch

    for module in (*model.model.layers, model.model.norm):
        module.compile(dynamic=False)

    @torch.compile(dynamic=False)
    def head(hidden: Any, ids: Any) -> Any:
        target = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100)
        logits = model.lm_head(hidden).float()
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten())

    return lambda ids, **more: head(model.model(ids, **more).last_hidden_state, ids)


def measure(workload: Workload, side: str, profile: bool) -> dict[str, Any]:
    import torch

    is_cuda = workload.device == "cuda"
    trainer = make_trainer(workload, side, learning_rate=1e-5)
    shape = (_WARM_UP_STEPS + workload.steps, workload.batch, workload.length)
    generator = torch.Generator().manual_seed(workload.seed)
    batches = torch.randint(workload.vocab, shape, generator=generator).to(workload.device)
    if is_cuda:
        torch.cuda.synchronize()

    losses, seconds = [], []
    for index, ids in enumerate(batches):
        if is_cuda and index == _WARM_UP_STEPS:
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        losses.append(trainer.step(ids))
        seconds.append(time.perf_counter() - start)
    result: dict[str, Any] = {
        "step_ms": 1e3 * statistics.median(seconds[_WARM_UP_STEPS:]),
        "first_step_s": seconds[0],
        "first_loss": losses[0],
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30 if is_cuda else None,
    }
    if profile:
        result["kernels"] = _profile(lambda: trainer.step(batches[0]), is_cuda)
    return result


def _profile(step: Callable[[], float], is_cuda: bool) -> list[dict[str, Any]]:
    """The GPU's kernels, or on the CPU PyTorch's operators and autograd functions."""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA if is_cuda else ProfilerActivity.CPU]) as trace:
        step()
    kernels = []
    for event in trace.key_averages():
        microseconds = event.self_device_time_total if is_cuda else event.self_cpu_time_total
        if microseconds > 0:
            kernels.append({"name": event.key, "calls": event.count, "ms": microseconds / 1e3})
    return sorted(kernels, key=lambda kernel: -kernel["ms"])
