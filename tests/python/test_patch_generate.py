"""`generate` over our cache. On the CPU a stand-in for a graph runs the step again."""

import copy
import gc
import operator
import pickle
import threading
import weakref

import peft
import pytest
import torch
import transformers
from every_model import build
from tiny_models import (
    FAMILIES,
    LAYERS,
    assert_near,
    cache_keyword,
    counted_calls,
    make_ids,
    make_model,
    make_other,
    make_pair,
    row_of,
    skip_without_hopper,
)
from transformers.models.qwen3 import modeling_qwen3

import treadle
from treadle._patch import generation, graph_caches, graph_plan, graphs

GREEDY = {"max_new_tokens": 8, "do_sample": False}
WITH_LOGITS = {**GREEDY, "return_dict_in_generate": True, "output_logits": True}


@pytest.fixture
def captures(device, monkeypatch):
    """Has an entry for each capture."""
    made, record = [], graphs.record

    def counting(run, place):
        made.append(place)
        return record(run, place) if device == "cuda" else run

    monkeypatch.setattr(graphs, "record", counting)
    if device == "cpu":
        monkeypatch.setattr(graph_plan, "DEVICE_TYPE", "cpu")
        monkeypatch.setattr(graphs, "memory_of", lambda _: (1 << 30, 1 << 30))
    return made


def pair(family, device, *args, **settings):
    return [each.eval() for each in make_pair(family, device, *args, **settings)]


def left_padded(ids, padding=(3, 0)):
    columns = torch.arange(ids.shape[1])
    return (columns >= torch.tensor(padding)[:, None]).long().to(ids.device)


def assert_generates_alike(model, stock, ids, **options):
    actual, expected = (each.generate(ids, **{**WITH_LOGITS, **options}) for each in (model, stock))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_near(torch.stack(actual.logits), torch.stack(expected.logits), 1e-4)
    return actual, expected


def reason_of(model):
    return row_of(model, "generate").reason


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_are_the_stock_ones(device, captures, family, padded):
    stock, model = pair(family, device)
    for length, padding in ((9, (3, 0)), (12, (0, 7))):
        ids = make_ids(device, length=length)
        mask = left_padded(ids, padding) if padded else torch.ones_like(ids)
        assert_generates_alike(model, stock, ids, attention_mask=mask)
    assert len(captures) == 1 and not reason_of(model)


@pytest.mark.parametrize("family", ["Phi3", "Olmo2", "Granite", "Cohere", "GPTNeoX"])
@pytest.mark.filterwarnings("ignore:treadle.patch")
def test_attentions_of_other_forms(device, captures, family):
    stock = make_other(family).to(device).eval()
    model, ids = treadle.patch(copy.deepcopy(stock)), make_ids(device)
    assert_generates_alike(model, stock, ids, attention_mask=left_padded(ids), min_new_tokens=8)
    assert len(captures) == 1 and not reason_of(model)


@pytest.mark.parametrize("family", ["Qwen3Moe", "Mixtral", "Glm4Moe", "GptOss"])
def test_experts_are_replayed(device, captures, family):
    """On a GPU they are tuned only in 16 bits, where the stock model's tokens may differ."""
    if device == "cuda":
        skip_without_hopper("experts")
    stock = build(f"{family}ForCausalLM").to(device, torch.bfloat16).eval()
    model, ids = treadle.patch(copy.deepcopy(stock)), make_ids(device)
    options = {**WITH_LOGITS, "min_new_tokens": 8, "attention_mask": torch.ones_like(ids)}
    result = model.generate(ids, **options)
    assert len(captures) == 1 and not reason_of(model)
    with torch.no_grad():
        expected = stock.float()(result.sequences).logits[:, -9:-1]
    errors = (torch.stack(result.logits, 1) - expected).norm(dim=-1) / expected.norm(dim=-1)
    # Rounding may send a token to another expert.
    assert errors.median() < 0.05


@pytest.mark.parametrize("batch", [1, 5, 40])
@pytest.mark.parametrize("family", ["Qwen3", "Llama", "Gemma3"])
def test_16_bits_give_the_logits_of_one_forward(device, captures, family, batch):
    stock, model = pair(family, device, torch.bfloat16, hidden_size=128, head_dim=64)
    ids = make_ids(device, batch)
    mask = left_padded(ids, [row % 4 for row in range(batch)])
    result = model.generate(ids, attention_mask=mask, **WITH_LOGITS)
    mask = torch.nn.functional.pad(mask, (0, 8), value=1)
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    with torch.no_grad():
        expected = stock.float()(result.sequences, **inputs).logits[:, -9:-1]
    assert_near(torch.stack(result.logits, 1), expected, 0.06)
    assert len(captures) == 1


@pytest.mark.gpu
def test_a_replay_calls_no_operator():
    model, ids = pair("Qwen3", "cuda")[1], make_ids("cuda")
    model.generate(ids, **GREEDY)
    with counted_calls() as counts:
        model.generate(ids, **GREEDY)
    assert counts["qk_norm_rotary"] == LAYERS and not counts["decode_attention"]


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [2, 20])
def test_a_capture_takes_no_workspace_of_cublas(batch):
    if batch > 8:
        skip_without_hopper()
    model, ids = pair("Qwen3", "cuda")[1].bfloat16(), make_ids("cuda", batch=batch)
    # torch keeps the workspace of every stream that has had a product.
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        model.generate(ids, max_new_tokens=1)
        before = torch.cuda.memory_allocated()
        graphs._capture_stream.cache_clear()
        model.generate(ids, **GREEDY)
    assert torch.cuda.memory_allocated() - before < 8 << 20


@pytest.mark.parametrize(
    ("left", "right", "is_outer"),
    [
        ((2, 5, 1), (2, 1, 3), True),
        ((3, 2, 5, 1), (1, 1), True),
        ((5, 2), (2, 3), False),
        ((5, 1), (1,), False),
    ],
)
def test_a_capture_multiplies_outer_products_by_element(left, right, is_outer):
    left, right = torch.randn(left[::-1]).permute(*range(len(left))[::-1]), torch.randn(right)
    with torch.profiler.profile() as profile, graphs.OuterProductsWithoutCublas():
        product = left @ right
    assert torch.equal(product, left @ right) and product.is_contiguous()
    assert ("aten::matmul" not in {event.name for event in profile.events()}) == is_outer


def test_sampling_stopping_and_streaming_stay_with_transformers(device, captures):
    class Streamer(list):
        put = list.append

        def end(self):
            pass

    ids, results = make_ids(device), []
    for each in pair("Qwen3", device):
        torch.manual_seed(1)
        options = {"do_sample": True, "top_k": 5, "num_return_sequences": 2, "streamer": Streamer()}
        tokens = each.generate(ids, max_new_tokens=20, eos_token_id=[*range(1, 96, 3)], **options)
        results.append((tokens.tolist(), [part.tolist() for part in options["streamer"]]))
    assert results[0] == results[1] and len(results[0][1]) < 21


@pytest.mark.parametrize("padded", [False, True])
def test_the_cache_grows(device, captures, monkeypatch, padded):
    monkeypatch.setattr(generation, "_LEAST_ROOM", 16)
    (stock, model), ids = pair("Gemma3", device), make_ids(device)
    mask = left_padded(ids, (3 * padded, 0))
    assert_generates_alike(model, stock, ids, attention_mask=mask, max_new_tokens=30)
    assert len(captures) == 2


@pytest.mark.parametrize("fits_at_first", [False, True])
def test_without_memory_transformers_cache_takes_over(device, captures, monkeypatch, fits_at_first):
    sizes = iter([1 << 30] * fits_at_first)
    monkeypatch.setattr(generation, "_LEAST_ROOM", 16)
    monkeypatch.setattr(graphs, "memory_of", lambda _: (next(sizes, 100), 1 << 30))
    stock, model = pair("Gemma3", device)
    assert_generates_alike(model, stock, make_ids(device), max_new_tokens=30)
    assert len(captures) == fits_at_first and "half of the free memory" in reason_of(model)


@pytest.mark.parametrize("name", ["Qwen3MLP.forward", "Qwen3Model.forward", "rotate_half"])
def test_code_that_is_replaced_later_runs_in_every_step(device, captures, monkeypatch, name):
    model, ids, calls = pair("Qwen3", device)[1], make_ids(device), []
    model.generate(ids, **GREEDY)
    original = operator.attrgetter(name)(modeling_qwen3)
    monkeypatch.setattr(
        f"{modeling_qwen3.__name__}.{name}", lambda *a, **k: calls.append(1) or original(*a, **k)
    )
    model.generate(ids, **GREEDY)
    assert len(calls) >= 8 and "another library's" in reason_of(model)


def test_a_returned_cache_is_transformers_own(device, captures):
    (stock, model), ids = pair("Gemma3", device), make_ids(device)
    results = assert_generates_alike(model, stock, ids)
    model.generate(make_ids(device), **GREEDY)
    keyword = cache_keyword(model)
    actual, expected = (each[keyword].layers for each in results)
    assert list(map(type, actual)) == list(map(type, expected))
    actual, expected = (
        each.generate(result.sequences, **{keyword: result[keyword]}, **WITH_LOGITS).logits
        for each, result in zip((model, stock), results, strict=True)
    )
    assert_near(torch.stack(actual), torch.stack(expected), 1e-4)
    assert "given a cache" in reason_of(model)


def test_embeddings_as_the_prompt(device, captures):
    stock, model = pair("Llama", device)
    embeddings = stock.model.embed_tokens(make_ids(device))
    assert_generates_alike(model, stock, None, inputs_embeds=embeddings)
    assert len(captures) == 1


def _scale_in_place(model):
    model.model.layers[0].mlp.up_proj.weight.data.mul_(3)


def _replace_weight(model):
    layer = model.model.layers[0].mlp.up_proj
    layer.weight = torch.nn.Parameter(3 * layer.weight)


def _change_scaling(model):
    model.model.layers[1].self_attn.scaling = 2.0


def _change_window(model):
    model.config.sliding_window = 6


@pytest.mark.parametrize(
    ("change", "count"),
    [(_scale_in_place, 1), (_replace_weight, 2), (_change_scaling, 2), (_change_window, 2)],
)
def test_a_changed_model_gets_no_stale_graph(device, captures, change, count):
    (stock, model), ids = pair("Mistral", device), make_ids(device)
    model.generate(ids, **GREEDY)
    for each in (stock, model):
        change(each)
    assert_generates_alike(model, stock, ids)
    assert len(captures) == count


def test_adapters_come_and_go(device, captures):
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    stock = peft.get_peft_model(make_model("Qwen3", device), config).eval()
    model, ids = treadle.patch(copy.deepcopy(stock)), make_ids(device)
    assert_generates_alike(model, stock, ids)
    with model.disable_adapter(), stock.disable_adapter():
        assert_generates_alike(model, stock, ids)
    assert len(captures) == 2


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_quantised_weights(device, captures, format):
    stock = treadle.quantize(make_model("Qwen3", device).eval(), format)
    assert_generates_alike(treadle.patch(copy.deepcopy(stock)), stock, make_ids(device))
    assert len(captures) == 1


def test_an_attention_that_is_unpatched_alone_gets_no_graph(device, captures):
    (stock, model), ids = pair("Qwen3", device), make_ids(device)
    treadle.unpatch(model.model.layers[1].self_attn)
    assert_generates_alike(model, stock, ids)
    assert "is not Treadle's" in reason_of(model)


def test_a_hook_sees_every_step(device, captures):
    model, ids, calls = pair("Qwen3", device)[1], make_ids(device), []
    model.generate(ids, **GREEDY)
    with model.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1)):
        model.generate(ids, **GREEDY)
        assert len(calls) == 8 and "has a hook" in reason_of(model)
    assert not graph_caches.DECODERS[model].idle


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"output_hidden_states": True}, "hidden states"),
        ({"use_cache": False}, "or for none"),
        ({"prefill_chunk_size": 4}, "in chunks"),
        ({"attention_mask": [[1] * 7 + [0] * 2, [1] * 9]}, "not all on the left"),
    ],
)
def test_other_calls_run_as_before(device, captures, options, reason):
    (stock, model), ids = pair("Qwen3", device), make_ids(device)
    if "attention_mask" in options:
        options = {"attention_mask": torch.tensor(options["attention_mask"], device=device)}
    assert_generates_alike(model, stock, ids, **options)
    assert not captures and reason in reason_of(model)


def test_beams_and_guidance(device, captures):
    (stock, model), ids = pair("Qwen3", device), make_ids(device, batch=1)
    assert_generates_alike(model, stock, ids, num_beams=2)
    assert not captures
    assert_generates_alike(model, stock, ids, guidance_scale=1.5)
    assert len(captures) == 1


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"attn_implementation": "eager"}, "dense mask"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "frequencies change"),
    ],
)
def test_other_models_run_as_before(device, captures, settings, reason):
    stock, model = pair("Llama", device, **settings)
    assert_generates_alike(model, stock, make_ids(device))
    assert not captures and reason in reason_of(model)


def test_a_module_of_the_user_s_is_called_in_every_step(device, captures):
    class Counter(torch.nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x

    model = pair("Qwen3", device)[1]
    model.model.norm = Counter()
    model.generate(make_ids(device), **GREEDY)
    assert model.model.norm.calls == 8 and "Counter" in reason_of(model)


def test_graphs_can_be_turned_off(device, captures):
    model = treadle.patch(make_model("Qwen3", device).eval(), graphs=False)
    for each in (model, pickle.loads(pickle.dumps(model))):
        each.generate(make_ids(device), **GREEDY)
        assert not captures and reason_of(each) == "graphs is False"
    with pytest.raises(TypeError, match="graphs is 1, expected True or False"):
        treadle.patch(model, graphs=1)


@pytest.mark.parametrize("family", ["Qwen3", "Gemma2"])
def test_one_cache_serves_plain_and_padded_batches_up_to_its_last_token(device, captures, family):
    (stock, model), ids = pair(family, device), make_ids(device, length=23)
    for padding in ((0, 0), (0, 3), (0, 0), (2, 7)):
        options = {"attention_mask": left_padded(ids, padding), "max_new_tokens": 10}
        assert_generates_alike(model, stock, ids, min_new_tokens=10, **options)
    (decoder,) = graph_caches.DECODERS[model].idle
    assert (decoder.capacity, len(captures)) == (32, 3)


def test_a_padded_prompt_is_stored_once(device, captures, monkeypatch):
    stored, store = [], graph_caches.Decoder.store
    monkeypatch.setattr(graph_caches.Decoder, "store", lambda *a: stored.append(a[1]) or store(*a))
    (stock, model), ids = pair("Qwen3", device), make_ids(device)
    assert_generates_alike(model, stock, ids, attention_mask=left_padded(ids))
    assert stored == [*range(LAYERS)]


def test_what_is_kept_is_bounded(device, captures, monkeypatch):
    model = pair("Qwen3", device)[1]
    for batch in range(1, 7):
        model.generate(make_ids(device, batch), max_new_tokens=2)
    assert [each.batch for each in graph_caches.DECODERS[model].idle] == [3, 4, 5, 6]
    monkeypatch.setattr(graphs, "memory_of", lambda _: (1 << 30, 100))
    model.generate(make_ids(device), max_new_tokens=2)
    assert not graph_caches.DECODERS[model].idle


@pytest.mark.parametrize(
    "action", [torch.nn.Module.cpu, lambda m: m.train(), treadle.unpatch, None]
)
def test_the_cache_is_freed(device, captures, action):
    if device == "cpu" and action is None:
        pytest.skip("the stand-in for a graph holds the model")
    model = pair("Qwen3", device)[1]
    model.generate(make_ids(device), **GREEDY)
    keys = weakref.ref(graph_caches.DECODERS[model].idle[0].layers[0][0])
    if action is None:
        del model
        gc.collect()
    else:
        action(model)
    assert keys() is None


def test_an_error_in_the_loop_leaves_no_trace(device, captures):
    def fail_late(ids, scores):
        if ids.shape[1] > 12:
            raise KeyboardInterrupt
        return scores

    (stock, model), ids = pair("Qwen3", device), make_ids(device)
    with pytest.raises(KeyboardInterrupt):
        model.generate(
            ids, logits_processor=transformers.LogitsProcessorList([fail_late]), **GREEDY
        )
    assert_generates_alike(model, stock, ids)


def test_inference_mode_and_then_none(device, captures):
    (stock, model), ids = pair("Qwen3", device), make_ids(device)
    with torch.inference_mode():
        assert_generates_alike(model, stock, ids)
    assert_generates_alike(model, stock, ids)


def test_two_threads_share_a_model(device, captures):
    (stock, model), prompts = pair("Qwen3", device), [make_ids(device) for _ in range(2)]
    together, results = threading.Barrier(2, timeout=60), {}

    def in_step(ids, scores):
        together.wait()
        return scores

    def run(index):
        processors = transformers.LogitsProcessorList([in_step])
        results[index] = model.generate(prompts[index], logits_processor=processors, **GREEDY)

    threads = [threading.Thread(target=run, args=(index,)) for index in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    for index, ids in enumerate(prompts):
        assert torch.equal(results[index], stock.generate(ids, **GREEDY))
    assert not captures


@pytest.mark.gpu
def test_a_failed_capture_falls_back(monkeypatch):
    (stock, model), ids = pair("Qwen3", "cuda"), make_ids("cuda")
    embed = torch.nn.functional.embedding
    monkeypatch.setattr(
        torch.nn.functional, "embedding", lambda x, *rest: embed(x.cpu().cuda(), *rest)
    )
    assert_generates_alike(model, stock, ids)
    assert "capture failed" in reason_of(model)
    assert model.generate(ids, max_new_tokens=2, do_sample=True).shape == (2, 11)


def test_the_cpu_has_no_graphs():
    assert reason_of(make_pair()[1]) == "it is not on a CUDA device"
