"""`write_cache` and `paged_attention`, by every provider: known faults, and properties."""

import math
import random
from dataclasses import dataclass

import pytest
import torch
from attention_checks import (
    FP8,
    NAN,
    assert_follows_formula,
    assert_same_but_for_rounding,
    each_provider,
    int32,
    random_heads,
    replayable,
    starts_of,
)

import treadle

F16, BF16 = torch.float16, torch.bfloat16
by_every_provider = each_provider("paged_attention")
in_16_and_8_bits = pytest.mark.parametrize("stored", [BF16, FP8], ids=["bf16", "fp8"])


@dataclass
class Cache:
    """Pages in random order. Slots that no sequence owns hold NaN."""

    keys: torch.Tensor
    values: torch.Tensor
    table: torch.Tensor
    scales: dict

    @classmethod
    def empty(cls, key, value, sequences, capacity, page_size=16, stored=None, scales=()):
        device, width = key.device, -(-capacity // page_size)
        pages = sequences * width + 1
        caches = [
            x.new_full((pages, page_size, *x.shape[1:]), NAN).to(stored or x.dtype)
            for x in (key, value)
        ]
        table = torch.randperm(pages, device=device)[1:].view(sequences, width).int()
        names = ("key_scale", "value_scale")
        scales = {n: torch.tensor([s], device=device) for n, s in zip(names, scales, strict=False)}
        return cls(*caches, table, scales)

    @classmethod
    def holding(cls, key, value, lengths, **layout):
        """The table's entries past a sequence's last page are out of range."""
        cache = cls.empty(key, value, len(lengths), max(lengths) + 20, **layout)
        cache.write(key, value, cache.slots(lengths))
        for row, length in zip(cache.table, lengths, strict=True):
            row[-(-length // cache.keys.shape[1]) :] = 2**30
        return cache

    def slots(self, lengths):
        page_size, device = self.keys.shape[1], self.table.device
        slots = self.table[..., None].long() * page_size + torch.arange(page_size, device=device)
        slots = slots.flatten(1)
        return slots[torch.arange(slots.shape[1], device=device) < int32(lengths, device)[:, None]]

    def write(self, key, value, slots, **options):
        treadle.write_cache(key, value, self.keys, self.values, slots, **self.scales, **options)

    def attend(self, provider, query, lengths, **options):
        lengths = lengths if torch.is_tensor(lengths) else int32(lengths, provider.device)
        with provider.or_skip() as name:
            paged = self.keys, self.values, self.table, lengths
            return treadle.paged_attention(query, *paged, **self.scales, **options, provider=name)


def filled(values, provider, heads=1, width=128):
    """A token for each value, which fills its heads."""
    column = torch.tensor(values, dtype=BF16, device=provider.device)
    return column[:, None, None].repeat(1, heads, width)


@by_every_provider
@in_16_and_8_bits
@pytest.mark.parametrize("queries", [1, 17])
def test_unused_slots_are_not_read(provider, stored, queries):
    key, value = filled([0] * 17, provider), filled([1] * 17, provider)
    cache = Cache.holding(key, value, [17], stored=stored)
    starts = None if queries == 1 else starts_of([queries], provider.device)
    assert cache.attend(provider, value[:queries], [17], query_starts=starts).eq(1).all()


@by_every_provider
def test_a_page_more_than_4_gib_into_the_cache(provider):
    def sparse_cache():
        memory = torch.empty(4098 << 20, dtype=FP8, device=provider.device)
        return memory.as_strided((4098, 16, 1, 128), (1 << 20, 128, 128, 1))

    cache = Cache(sparse_cache(), sparse_cache(), int32([[4097]], provider.device), {})
    slots = int32([4097 * 16, 1 * 16], provider.device)
    cache.write(filled([0, 0], provider), filled([1, 2], provider), slots)
    assert cache.values[4097, 0].float().eq(1).all() and cache.values[1, 0].float().eq(2).all()
    assert cache.attend(provider, filled([1], provider), [1]).eq(1).all()


@by_every_provider
@pytest.mark.parametrize("step", ["prefill", "decode", "cached_prefix"])
def test_fp8_scales_apply_on_every_path(provider, step):
    key = filled([1, 0], provider)
    cache = Cache.holding(key, key, [2], stored=FP8, scales=(0.5, 0.25))
    page = cache.table[0, 0].item()
    assert [each[page, :2, 0, 0].tolist() for each in (cache.keys, cache.values)] == [
        [2, 0],
        [4, 0],
    ]
    queries = 2 if step == "prefill" else 1
    starts = None if step == "decode" else starts_of([queries], provider.device)
    query = filled([1] * queries, provider)
    out = cache.attend(provider, query, [2], query_starts=starts, scale=1 / 128)
    assert out[-1, 0].tolist() == pytest.approx([0.7311] * 128, abs=6e-3)  # Unscaled, 3.523.


@by_every_provider
def test_fp8_with_unequal_head_sizes(provider):
    key = filled([1], provider, width=192)
    value = (torch.arange(128, device=provider.device) % 8).to(BF16).view(1, 1, 128)
    assert torch.equal(Cache.holding(key, value, [1], stored=FP8).attend(provider, key, [1]), value)


@by_every_provider
@in_16_and_8_bits
@pytest.mark.parametrize(("batch", "window"), [(1, 4), (1, None), (8, None), (200, 4)])
def test_a_sink_counts_once_however_the_keys_are_split(provider, stored, batch, window):
    """The fewer the sequences, the more parts a kernel cuts each into."""
    ones = filled([1] * 4096, provider, width=64)
    cache = Cache.holding(ones, ones, [4096], stored=stored)
    cache.table = cache.table.repeat(batch, 1)
    sinks = torch.full((2,), math.log(window or 4096), device=provider.device)
    query = filled([0] * batch, provider, 2, 64)
    out = cache.attend(provider, query, [4096] * batch, window=window, sinks=sinks, scale=0.125)
    assert out.eq(0.5).all()


def as_stored(tensor, stored, scale):
    """Values that a cache of this dtype holds exactly. The scale is a power of 2."""
    return (tensor / scale).to(stored).to(tensor.dtype) * scale


def drawn_step(seed, device):
    """A cache, the arguments of a call on it, and the same call's arguments without pages."""
    draw = random.Random(seed)
    longest = 5000 if device == "cuda" else 200
    lengths = [draw.choice([1, 16, 17, 130, draw.randrange(1, longest)]) for _ in range(5)]
    lengths += [longest, 0]
    is_decoding = seed % 2 == 0
    queries = [1 if is_decoding else min(n, draw.choice([0, 1, 4, 70, 300])) for n in lengths]
    heads = draw.choice([(2, 2), (8, 2), (7, 1), (20, 1)])
    widths = [(128, 128), (64, 64), (256, 256), (192, 128), (24, 40)][seed % 5]
    dtype = [BF16, BF16, F16, BF16, BF16, F16, torch.float32][seed % 7]
    stored, scales = (FP8, (0.25, 0.125)) if seed % 3 == 0 else (dtype, ())
    query, key, value, _ = random_heads(
        device, dtype, [sum(queries)], [sum(lengths)], heads, widths
    )
    if scales:
        key, value = as_stored(key, stored, scales[0]), as_stored(value, stored, scales[1])
    page_size = draw.choice([1, 5, 16, 16, 64, 256])
    cache = Cache.holding(key, value, lengths, page_size=page_size, stored=stored, scales=scales)
    options = {
        "window": draw.choice([None, None, 1, 90]),
        "softcap": draw.choice([None, 3.0]),
        "sinks": draw.choice([None, torch.randn(heads[0], device=device)]),
        "query_starts": starts_of(queries, device),
    }
    paged = options | {"lengths": lengths} | ({"query_starts": None} if is_decoding else {})
    unpaged = options | {"causal": True, "key_starts": starts_of(lengths, device)}
    return cache, (query, key, value), paged, unpaged


@by_every_provider
@pytest.mark.parametrize("seed", range(15))
def test_paged_equals_unpaged_and_the_formula(provider, seed):
    cache, tensors, paged, unpaged = drawn_step(seed, provider.device)
    out = cache.attend(provider, tensors[0], **paged)
    assert_follows_formula([out], *tensors, **unpaged)
    assert_same_but_for_rounding([out], [treadle.attention(*tensors, **unpaged)])


@by_every_provider
@pytest.mark.parametrize("seed", [0, 1, 3])
def test_bits_repeat_and_the_hint_changes_nothing(provider, seed):
    cache, (query, *_), paged, _ = drawn_step(seed, provider.device)
    expected = cache.attend(provider, query, **paged)
    assert torch.equal(cache.attend(provider, query, **paged), expected)
    for max_query in (1, 300, 2**40):
        hinted = cache.attend(provider, query, **paged, max_query=max_query)
        assert_same_but_for_rounding([hinted], [expected])


@by_every_provider
@in_16_and_8_bits
@pytest.mark.parametrize("is_decoding", [True, False], ids=["decode", "mixed"])
def test_one_graph_serves_any_lengths(provider, stored, is_decoding):
    device = provider.device
    capacity, tokens = 4096 if device == "cuda" else 128, 3 if is_decoding else 40
    query, key, value, _ = random_heads(device, BF16, [tokens], [3 * capacity], (8, 2), (128, 128))
    key, value = as_stored(key, stored, 1), as_stored(value, stored, 1)
    cache = Cache.empty(key, value, 3, capacity, stored=stored)
    slots = torch.full((len(key),), -1, device=device)
    lengths, starts = int32([1] * 3, device), starts_of([1] * 3, device)

    def step():
        cache.write(key, value, slots)
        return cache.attend(provider, query, lengths, query_starts=None if is_decoding else starts)

    replay = replayable(step, device)
    for keys, queries in (
        ([1, 17, 30], [1, 17, 20]),
        ([capacity, 0, 100], [40, 0, 0]),
        ([capacity - 1, capacity // 2, 5], [1, 2, 5]),
    ):
        lengths.copy_(int32(keys, device))
        starts.copy_(starts_of([1] * 3 if is_decoding else queries, device))
        slots.fill_(-1)[: sum(keys)] = cache.slots(keys)
        offsets = {"query_starts": starts, "key_starts": starts_of(keys, device)}
        assert_follows_formula([replay()], query, key, value, causal=True, **offsets)


@by_every_provider
def test_lengths_may_come_from_the_kernel_before(provider):
    """On Hopper, decoding first reads them while that kernel is still running."""
    device = provider.device
    query, key, value, _ = random_heads(device, BF16, [3], [3 * 512], (8, 2), (64, 64))
    cache = Cache.empty(key, value, 3, 512)
    cache.write(key, value, cache.slots([512] * 3))
    rounds = [int32(keys, device) for keys in ([512, 1, 90], [7, 512, 300], [300, 7, 512])]
    peaks = [torch.nn.functional.one_hot(keys.long(), 1 << 17).float() for keys in rounds]
    lengths = int32([0] * 3, device)

    def step():
        return [cache.attend(provider, query, treadle.argmax(x, out=lengths)) for x in peaks]

    for result, keys in zip(replayable(step, device)(), rounds, strict=True):
        assert torch.equal(result, cache.attend(provider, query, keys))


@each_provider("write_cache")
@pytest.mark.parametrize("stored", [BF16, torch.float32, FP8], ids=["bf16", "f32", "fp8"])
@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=["int32", "int64"])
def test_only_the_given_slots_are_written(provider, stored, index):
    device = provider.device
    key, value = torch.randn(4, 2, 192, device=device, dtype=BF16).split([128, 64], -1)
    key[0, 0, 0] = 1000  # FP8 saturates.
    # As vLLM lays them out, with the heads outside the tokens.
    caches = [torch.ones(3, 2, 4, n, device=device).to(stored).transpose(1, 2) for n in (128, 64)]
    slots = torch.tensor([11, -1, 0, 6], dtype=index, device=device)
    scales = [torch.tensor([each], device=device) for each in (0.5, 2.0)]
    with provider.or_skip() as name:
        options = {"key_scale": scales[0], "value_scale": scales[1], "provider": name}
        treadle.write_cache(key, value, *caches, slots, **options)
    for cache, new, scale in zip(caches, (key, value), scales, strict=True):
        limit = torch.finfo(stored).max
        expected = torch.ones(12, *new.shape[1:], device=device)
        expected[[11, 0, 6]] = (new / scale).clamp(-limit, limit).to(stored).float()[[0, 2, 3]]
        assert torch.equal(cache.float().flatten(0, 1), expected)


@pytest.mark.gpu
@in_16_and_8_bits
@pytest.mark.parametrize("width", [64, 128, 256])
def test_a_bad_page_spoils_only_its_own_among_many_short_sequences(stored, width):
    """A block then has several, and loads the next one's keys before it ends the last."""
    draw = random.Random(0)
    lengths = [draw.choice([0, 1, 17, 64, 65, 200]) for _ in range(600)]
    queries = [min(length, draw.choice([0, 1, 1, 3, 40])) for length in lengths]
    query, *new, _ = random_heads(
        "cuda", BF16, [sum(queries)], [sum(lengths)], (16, 8), (width, width)
    )
    key, value = (as_stored(each, stored, 1) for each in new)
    cache = Cache.holding(key, value, lengths, stored=stored)
    is_bad = torch.zeros(len(lengths), dtype=torch.bool, device="cuda")
    for index in range(0, len(lengths), 7):
        if lengths[index]:
            cache.table[index, draw.choice([0, (lengths[index] - 1) // 16])] = -1
            is_bad[index] = True
    starts, paged = starts_of(queries, "cuda"), (cache.keys, cache.values, cache.table)
    out = treadle.paged_attention(query, *paged, int32(lengths, "cuda"), query_starts=starts)
    expected = treadle.attention(
        query, key, value, causal=True, query_starts=starts, key_starts=starts_of(lengths, "cuda")
    )
    is_spoiled = is_bad.repeat_interleave(int32(queries, "cuda"))
    assert out[is_spoiled].isnan().all()
    assert_same_but_for_rounding([out[~is_spoiled]], [expected[~is_spoiled]])


@pytest.mark.gpu
def test_bad_indices_on_a_device_touch_no_other_memory():
    query, key, value, _ = random_heads("cuda", BF16, [3], [3], widths=(128, 128))
    # Each tensor lies between guards.
    memory = torch.ones(2, 6, 16, 2, 128, dtype=BF16, device="cuda")
    out = torch.ones(5, 4, 128, dtype=BF16, device="cuda")
    caches = memory[:, 1:-1]
    treadle.write_cache(key, value, *caches, torch.tensor([64, 2**40, -2], device="cuda"))
    assert memory.eq(1).all()
    memory[:, 0] = memory[:, -1] = 1000
    table, lengths = int32([[0, 1], [4, -1], [2, 3]], "cuda"), int32([20, 32, 2**30], "cuda")
    for starts in (None, int32([0, 1, 2, 99], "cuda")):
        treadle.paged_attention(query, *caches, table, lengths, query_starts=starts, out=out[1:-1])
        assert (out[[0, 1, 4]] - 1).abs().max() <= 2**-7 and not out.gt(2).any()


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"lengths": int32([33], "cpu")}, "lengths holds 33"),
        ({"block_table": int32([[0, 2]], "cpu")}, "block_table holds 2"),
        ({"block_table": torch.tensor([[0, 1]])}, "block_table has dtype"),
        ({"query": torch.zeros(2, 2, 8)}, "one query for each sequence"),
        ({"key_scale": torch.ones(2)}, "key_scale has shape"),
        ({"window": 0}, "window is 0"),
        ({"query": torch.zeros(1, 2, 8, requires_grad=True)}, "has no gradient"),
    ],
)
def test_a_bad_call_is_refused_and_writes_nothing(changed, message):
    out, pages = torch.ones(1, 2, 8), torch.zeros(2, 16, 1, 8)
    arguments = {"query": torch.zeros(1, 2, 8), "key_cache": pages, "value_cache": pages}
    arguments |= {"block_table": int32([[0, 1]], "cpu"), "lengths": int32([17], "cpu")}
    with pytest.raises((ValueError, TypeError, RuntimeError), match=f"^paged_attention.*{message}"):
        treadle.paged_attention(**arguments | changed, out=out)
    assert out.eq(1).all()


def test_a_slot_past_the_cache_is_refused_before_any_is_written():
    new, caches = torch.ones(2, 1, 8), torch.zeros(2, 2, 4, 1, 8)
    with pytest.raises(ValueError, match="slots holds 8 at index 1"):
        treadle.write_cache(new, new, *caches, torch.tensor([0, 8]))
    assert not caches.any()
