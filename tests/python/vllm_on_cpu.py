"""Lets the engine of vLLM 0.35's CUDA wheel decode greedily on the CPU.

That wheel lacks the C++ functions that keep the CPU runner's books, sample and attend. These are
slow stand-ins for them. Importing this module also keeps vLLM from reaching the network.
"""

import os

import torch

os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
)

_LIBRARY = torch.library.Library("_C", "FRAGMENT")


def _spans(requests, starts):
    """Each sequence's place in the batch, its request, and where its tokens start and end."""
    bounds = starts.tolist()
    return [(i, request, bounds[i], bounds[i + 1]) for i, request in enumerate(requests.tolist())]


def gather_block_table_cpu(table, out, requests, counts, rows):
    for i, request in enumerate(requests.tolist()):
        out[i, : counts[request]] = table[request, : counts[request]]


def compute_slot_mapping_cpu(table, out, requests, starts, positions, page, enabled, padding):
    out.fill_(padding)
    for _, request, start, end in _spans(requests, starts):
        own = positions[start:end]
        out[start:end] = table[request, own // page] * page + own % page


def prepare_prefill_inputs_cpu(ids, following, requests, starts, tokens, prompt_lengths, done):
    for _, request, start, end in _spans(requests, starts):
        if done[request] < prompt_lengths[request]:
            ids[start:end] = tokens[request, done[request] : done[request] + end - start]


def prepare_pos_seq_lens_cpu(requests, starts, done, positions, lengths):
    lengths.zero_()
    for i, request, start, end in _spans(requests, starts):
        positions[start:end] = torch.arange(end - start) + done[request]
        lengths[i] = done[request] + end - start


def combine_sampled_and_draft_tokens_cpu(ids, requests, last, starts, lengths, prompt_lengths, *_):
    for i, request, _, end in _spans(requests, starts):
        if lengths[i] > prompt_lengths[request]:
            ids[end - 1] = last[request].item()
    return starts[1 : len(requests) + 1].long() - 1


def post_update_cpu(requests, done, last, bins, sampled, counts, rejected, starts, tokens, total):
    for i, request, start, end in _spans(requests, starts):
        if request < 0:
            continue
        if counts[i]:
            last[request] = tokens[request, total[request]] = sampled[i, 0].item()
            total[request] += 1
        done[request] += end - start - rejected[i]


def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


def cpu_attn_get_scheduler_metadata(**_):
    return torch.empty(0)


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    page = key_cache.shape[2]
    key_cache[slots // page, :, slots % page] = key[: len(slots)]
    value_cache[slots // page, :, slots % page] = value[: len(slots)]


def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    for i, length, start, end in _spans(seq_lens, query_start_loc):
        pages = block_table[i, : -(-length // key_cache.shape[2])].long()
        key, value = (
            cache[pages].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - end + start)
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1)[None], key, value, mask, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)


def install():
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    # This picks the runner that needs no Triton.
    CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
    _LIBRARY.define("init_cpu_memory_env(int[] nodes) -> ()")
    _LIBRARY.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
    from vllm import _cpu_ops

    for name, function in globals().items():
        if "cpu" in name.split("_"):
            setattr(_cpu_ops, name, function)
