"""`attention` over many tiles, heads and sequences. The CPU gets the same calls, shortened."""

import random

import pytest
import torch
from attention_checks import (
    assert_follows_formula,
    assert_near,
    attend,
    each_provider,
    int32,
    random_heads,
    replayable,
    starts_of,
)

from treadle.bench import formulas

F16, BF16 = torch.float16, torch.bfloat16
by_tuned_providers = each_provider("attention", reference=False)


def shortened(length, device):
    # PyTorch's 16-bit products, which set the tolerance, are slow on many CPUs.
    return length if device == "cuda" else -(-length // 16)


def with_sinks(options, heads, device):
    return options | ({"sinks": torch.randn(heads, device=device)} if "sinks" in options else {})


CAUSAL = {"causal": True}
# Batch, queries, keys, heads, widths, dtype and options. Most have more tiles than a GPU has SMs.
BATCHES = {
    "causal": (3, 2048, 2048, (16, 8), (128, 128), BF16, CAUSAL),
    "ragged": (2, 1531, 1531, (14, 2), (64, 64), F16, CAUSAL),
    "full": (2, 777, 1900, (12, 12), (128, 128), F16, {}),
    "full_64": (3, 1100, 515, (9, 3), (64, 64), BF16, {}),
    "prefix": (2, 300, 4001, (32, 1), (128, 128), BF16, CAUSAL),
    "few_keys": (2, 1500, 333, (8, 4), (128, 128), BF16, CAUSAL),
    "many_heads": (5, 200, 200, (64, 8), (64, 64), BF16, CAUSAL),
    "one_query": (9, 1, 3000, (16, 4), (128, 128), BF16, CAUSAL),
    "window": (1, 5000, 5000, (8, 2), (128, 128), BF16, CAUSAL | {"window": 700}),
    "gpt_oss": (2, 1300, 1300, (16, 2), (64, 64), BF16, CAUSAL | {"window": 128, "sinks": True}),
    "gemma": (2, 1200, 1200, (8, 4), (256, 256), BF16, CAUSAL | {"softcap": 5.0}),
    "deepseek": (2, 1100, 1100, (8, 8), (192, 128), BF16, CAUSAL),
    "sharp": (2, 1024, 1024, (8, 4), (128, 128), BF16, CAUSAL | {"scale": 1.0}),
    "padded": (4, 1000, 1000, (8, 2), (128, 128), BF16, CAUSAL | {"key_spans": True}),
    "latent_shared": (1, 900, 900, (6, 1), (192, 128), F16, {}),
    # These have enough tiles for Hopper's single pass. In the last two it divides the heads too.
    "large_padded": (12, 1000, 1000, (16, 8), (128, 128), BF16, CAUSAL | {"key_spans": True}),
    "large_ragged": (8, 1531, 1531, (16, 8), (64, 64), F16, CAUSAL),
    "large_window": (16, 1300, 1300, (8, 8), (64, 64), BF16, CAUSAL | {"window": 300}),
    "large_few_keys": (24, 900, 333, (8, 8), (128, 128), F16, CAUSAL),
    "large_full": (3, 3000, 3000, (28, 4), (128, 128), BF16, {}),
    "large_long": (1, 8000, 8000, (14, 2), (64, 64), BF16, CAUSAL),
    "long_window": (
        4,
        4200,
        4200,
        (4, 2),
        (64, 64),
        F16,
        {"causal": True, "window": 500, "key_spans": True},
    ),
    "heads_of_96": (4, 900, 900, (16, 4), (96, 96), BF16, CAUSAL),
}


@by_tuned_providers
@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_follows_the_formula_and_repeats_its_bits(provider, name):
    batch, queries, keys, heads, widths, dtype, options = BATCHES[name]
    device = provider.device
    queries, keys = shortened(queries, device), shortened(keys, device)
    tensors = random_heads(device, dtype, [batch, queries], [batch, keys], heads, widths)
    options = with_sinks(options, heads[0], device)
    if "window" in options:
        options["window"] = shortened(options["window"], device)
    if "key_spans" in options:
        spans = [[0, keys], [keys // 3, keys], [0, keys // 2], [keys - 1, keys]]
        options["key_spans"] = int32(spans * (batch // 4), device)
    # First alone, so that it is checked even where the provider refuses the backward.
    assert_follows_formula(attend(provider, *tensors[:3], **options), *tensors[:3], **options)
    results = attend(provider, *tensors, **options)
    assert_follows_formula(results, *tensors, **options)
    for _ in range(3):
        assert all(map(torch.equal, attend(provider, *tensors, **options), results))


# Sequences, the longest, heads, widths and options.
PACKED = {
    "documents": (12, 3000, (16, 8), (128, 128), CAUSAL),
    "short": (150, 90, (4, 2), (64, 64), CAUSAL),
    "full": (7, 900, (6, 2), (128, 128), {}),
    "options": (9, 1500, (8, 1), (64, 64), CAUSAL | {"window": 60, "softcap": 4.0, "sinks": True}),
    "wide": (6, 1200, (4, 2), (256, 256), CAUSAL),
}


@by_tuned_providers
@pytest.mark.parametrize("name", PACKED)
def test_packed_sequences_follow_the_formula_and_repeat_their_bits(provider, name):
    count, longest, heads, widths, options = PACKED[name]
    draw, device = random.Random(0), provider.device
    lengths = [shortened(int(longest * draw.random() ** 2), device) for _ in range(count)]
    tokens = [sum(lengths) + shortened(200, device)]  # The last are in no sequence.
    tensors = random_heads(device, BF16, tokens, tokens, heads, widths)
    options = with_sinks(options, heads[0], device) | {"query_starts": starts_of(lengths, device)}
    results = attend(provider, *tensors, **options)
    assert_follows_formula(results, *tensors, **options)
    for _ in range(3):
        assert all(map(torch.equal, attend(provider, *tensors, **options), results))


@by_tuned_providers
def test_one_graph_serves_other_lengths(provider):
    device = provider.device
    tokens = shortened(2400, device)
    tensors = random_heads(device, BF16, [tokens], [tokens], widths=(128, 128))
    options = {"causal": True, "query_starts": starts_of([tokens // 4] * 4, device)}
    replay = replayable(lambda: attend(provider, *tensors, **options), device)
    for lengths in ([tokens, 0, 0, 0], [1, tokens // 2, 0, 33], [0] * 4, [tokens // 5] * 4):
        options["query_starts"].copy_(starts_of(lengths, device))
        for each in tensors:
            each.normal_()
        assert_follows_formula(replay(), *tensors, **options)


def on_rows(rows, query, key, value, grad_out, dtype):
    """The causal formula's result and gradients, if only these queries have a gradient."""
    leaves = [each.to(dtype, copy=True).requires_grad_() for each in (query[:, rows], key, value)]
    seen = torch.arange(key.shape[1], device=key.device) <= rows[:, None]
    out = formulas.weighted_values(formulas.attention_scores(*leaves[:2], seen), leaves[2])
    return [out.detach(), *torch.autograd.grad(out, leaves, grad_out[:, rows].to(dtype))]


@by_tuned_providers
def test_131072_tokens_take_linear_memory(provider):
    device = provider.device
    tokens = 131072 if device == "cuda" else 512
    *inputs, grad_out = random_heads(device, BF16, [1, tokens], [1, tokens], (2, 1), (128, 128))
    grad_out *= 1024  # A key's share of a few rows would otherwise be within the tolerance of 0.
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    out, grad_query, _, grad_value = attend(provider, *inputs, grad_out, causal=True)
    if device == "cuda":
        # The results take 3 of these, and one head's scores would take 512.
        assert torch.cuda.max_memory_allocated() - before <= 16 * grad_out.nbytes

    # Early rows are left out, since their larger values would set the tolerance.
    rows = torch.linspace(tokens // 16, tokens - 1, 61, device=device).long()
    exact, pytorchs = (on_rows(rows, *inputs, grad_out, dtype) for dtype in (torch.float32, BF16))
    assert_near([out[:, rows], grad_query[:, rows]], exact[:2], pytorchs[:2])
    # Each query's weights add up to 1, so every query must have reached the values' gradient.
    totals = [each.sum((0, 1, 2), dtype=torch.float32) for each in (grad_value, grad_out)]
    assert (totals[0] - totals[1]).norm() <= 2**-7 * totals[1].norm()

    sparse = torch.zeros_like(grad_out).index_copy_(1, rows, grad_out[:, rows])
    assert_near(attend(provider, *inputs, sparse, causal=True)[2:], exact[2:], pytorchs[2:])
