"""`linear_log_probs` behind the interface of TRL's `ChunkedLogProbFunction`."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor

import treadle
from treadle._patch.kernels import autocast_dtype, kernels_for

# In the order of the kernel's results. The first of them, the log-probabilities, is always given.
_OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


class Kernel:
    """Stands for TRL's kernel, to which it leaves what the operator does not compute."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock
        self._option_names = [name for name, _ in _parameters(stock.forward)[len(_COMMON) :]]
        self._warned: set[str] = set()

    def apply(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None = None,
        logit_scale: float = 1.0,
        outputs: tuple[str, ...] = _OUTPUTS,
        *options: Any,
    ) -> tuple[Tensor | None, ...]:
        """`options` are what each release of TRL appends. One that is None changes nothing."""
        cap = final_logit_softcapping
        arguments = (hidden, weight, bias, targets, temperature, chunk_size, cap, logit_scale)
        given = {
            name: value
            for name, value in zip(self._option_names, options, strict=False)
            if value is not None
        }
        vocab_size = given.pop("vocab_size", None)
        obstacle = _obstacle(hidden, weight, logit_scale, list(given))
        if obstacle is not None:
            self._warn(f"TRL's own kernel runs in place of treadle.linear_log_probs: {obstacle}")
            return self._stock.apply(*arguments, outputs, *options)

        if vocab_size is not None:
            weight, bias = weight[:vocab_size], None if bias is None else bias[:vocab_size]
        if autocast_dtype(hidden) is None:
            weight = weight.to(hidden.dtype)
        # With a scale s, c·tanh(s·z / c) / T is (c/s)·tanh(z / (c/s)) / (T/s).
        divisor = temperature / logit_scale
        log_probs, entropy, top1 = treadle.linear_log_probs(
            hidden,
            weight,
            targets,
            bias=bias,
            temperature=divisor,
            softcap=None if cap is None else cap / logit_scale,
        )
        results = {"entropy": entropy, "is_top1": top1 == targets}

        # Even where TRL's kernel must run too, the log-probabilities stay ours: DPO subtracts those
        # of the reference model, which is asked for nothing else.
        with torch.no_grad():
            if "mean_logits" in outputs and cap is None:
                results["mean_logits"] = _mean_logits(hidden, weight, bias) / divisor
            missing = tuple(name for name in outputs if name in _OUTPUTS and name not in results)
            if missing:
                self._warn(
                    f"TRL's own kernel runs after treadle.linear_log_probs, for "
                    f"{' and '.join(missing)}: that costs another pass over the logits"
                )
                stock = self._stock.apply(*arguments, missing, *options)[1:]
                results = dict(zip(_OUTPUTS, stock, strict=False)) | results
        return (log_probs, *(results[name] if name in outputs else None for name in _OUTPUTS), None)

    def _warn(self, message: str) -> None:
        # Python's own filter forgets what it has shown whenever a library changes the filters.
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)


def _parameters(function: Any) -> list[tuple[str, Any]]:
    """The names and defaults of its parameters, after `self` or `ctx`."""
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.default) for each in parameters][1:]


_COMMON = _parameters(Kernel.apply)[:-1]


def _obstacle(hidden: Tensor, weight: Tensor, logit_scale: float, options: list[str]) -> str | None:
    if options:
        return f"the call has {' and '.join(options)}"
    if logit_scale <= 0:
        return f"the logits' scale is {logit_scale}"
    if hasattr(weight, "ds_status"):
        return "DeepSpeed's ZeRO-3 frees the head's weight before the backward"
    for tensor in (hidden, weight):
        kernels = kernels_for(tensor)
        if kernels is None or not kernels.is_complete:
            return (
                f"it does not serve a {type(tensor).__name__} of {tensor.dtype} on {tensor.device}"
            )
    return None


def _mean_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Without a cap, the mean logit is the logit of the mean row."""
    means = (hidden * weight.mean(0, dtype=torch.float32)).sum(-1)
    return means if bias is None else means + bias.mean(dtype=torch.float32)


def is_known_kernel(stock: Any) -> bool:
    """Whether it takes our arguments, and gives the formula's results and gradients on a sample."""
    if torch.autograd.Function not in getattr(stock, "__mro__", ()):
        return False
    theirs = _parameters(stock.forward)
    common, options = theirs[: len(_COMMON)], theirs[len(_COMMON) :]
    if common != _COMMON or any(default is not None for _, default in options):
        return False

    generator = torch.Generator().manual_seed(0)
    hidden, weight, bias = inputs = [
        torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").requires_grad_()
        for shape in ((5, 4), (5, 4), (5,))
    ]
    targets = torch.arange(5, device="cpu")
    temperature, cap, scale = 0.7, 3.0, 1.5
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        results = stock.apply(hidden, weight, bias, targets, temperature, 2, cap, scale)
        if len(results) != len(_OUTPUTS) + 2:
            return False
        logits = cap * torch.tanh(scale * (hidden @ weight.T + bias) / cap) / temperature
        log_p = logits.log_softmax(-1)
        actual = [results[0], results[1], results[3], results[4]]
        expected = [
            log_p.diagonal(),
            -(log_p.exp() * log_p).sum(-1),
            logits.mean(-1),
            logits.argmax(-1) == targets,
        ]
        for side in (actual, expected):
            side += torch.autograd.grad((side[0] + 2 * side[1]).sum(), inputs)
    return all(
        a.dtype == e.dtype and torch.allclose(a, e, rtol=1e-4, atol=1e-4)
        for a, e in zip(actual, expected, strict=True)
    )
