"""A patched model runs our attention where that is right and faster, and builds no mask for it."""

import copy
import itertools
import pickle
import random

import peft
import pytest
import torch
import transformers
from every_model import build
from tiny_models import (
    FAMILIES,
    LAYERS,
    any_attention,
    assert_near,
    assert_same_gradients,
    assert_trains_alike,
    attention_orders,
    cache_keyword,
    counted_calls,
    make_ids,
    make_model,
    make_pair,
    relative_error,
    row_of,
)
from torch.profiler import ProfilerActivity, profile
from transformers import masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import treadle
import treadle.optim
from treadle._patch import attend, registry, trunks, tuning
from treadle._patch.masks import CausalMask, padded_starts_of, spans_of, starts_of

pytestmark = pytest.mark.filterwarnings("error:treadle.patch")

KINDS = ("plain", "full", "left", "right", "counted", "packed", "offsets")
# No other axis of the tiny models has this extent.
LENGTH = 11
OURS = ("attention", "attention_backward")


@pytest.fixture
def ours(device):
    # The process's policy, since on a GPU a reentrant checkpoint recomputes on another thread.
    treadle.set_policy(per_op=attention_orders(device))
    yield device
    treadle.set_policy()


@pytest.fixture
def ours_on_cpu():
    with any_attention():
        yield


def make_batch(kind, device="cpu", length=LENGTH):
    """The ids, and the other arguments of a model. Padding has no part in the loss."""
    ids = make_ids(device, length=length)
    mask, labels = torch.ones_like(ids), ids.clone()
    lengths = (3, 1, length - 4, length - 5, 5)
    arguments = {"use_cache": False, "labels": labels}
    if kind == "left":
        mask[0, :3], labels[0, :4] = 0, -100
    elif kind == "right":
        mask[1, -6:], labels[1, -6:] = 0, -100
    elif kind == "holes":
        mask[0, 2:4] = 0
    elif kind == "counted":
        arguments["position_ids"] = torch.arange(length, device=device)[None] + 2
    elif kind in ("packed", "offsets"):
        positions = torch.cat([torch.arange(each) for each in lengths])
        arguments["position_ids"] = positions.view(2, length).to(device)
    if kind == "offsets":
        # TRL pads them with empty sequences.
        starts = torch.tensor([0, *itertools.accumulate((*lengths, 0, 0))], device=device).int()
        arguments |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
        arguments |= {"max_length_q": max(lengths), "max_length_k": max(lengths)}
    if kind in ("full", "left", "right", "holes"):
        arguments["attention_mask"] = mask
    return ids, arguments


def attention_calls(model, stock, ids, **arguments):
    """Compares a backward pass, and returns how often our attention ran forward."""
    with counted_calls() as counts:
        assert_trains_alike(model, stock, ids, **arguments)
    return counts["attention"]


def torch_calls(function):
    """The name of each of torch's operators that it calls, with the shape of each argument."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        function()
    return {(each.name, tuple(shape)) for each in profiler.events() for shape in each.input_shapes}


def builds_mask(calls):
    return any(shape[-2:] == (LENGTH, LENGTH) for _, shape in calls)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_kind_of_batch_trains_as_stock(family, kind, ours):
    stock, patched = make_pair(family, ours)
    ids, arguments = make_batch(kind, ours)
    with counted_calls() as counts:
        assert_trains_alike(patched, stock, ids, **arguments)
    assert [counts[op] for op in OURS] == [LAYERS, LAYERS]


@pytest.mark.parametrize("kind", ["plain", "left", "right", "packed"])
@pytest.mark.parametrize(
    "name",
    [
        "GptOssForCausalLM",
        "MiMoV2FlashForCausalLM",
        "DeepseekV3ForCausalLM",
        "Gemma3ForConditionalGeneration",
    ],
)
def test_sinks_unequal_head_sizes_and_masks_made_elsewhere(name, kind, ours):
    """MiMo makes its masks in lambdas, and Gemma 3 outside its text model."""
    stock = build(name).to(ours)
    ids, arguments = make_batch(kind, ours)
    ids = ids % 64 + 4
    patched = treadle.patch(copy.deepcopy(stock))
    assert not builds_mask(torch_calls(lambda: patched(ids, **arguments)))
    assert attention_calls(patched, stock, ids, **arguments) > 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["Qwen2", "Qwen3", "Gemma2"])
def test_no_mask_is_built_and_no_head_is_copied(family, kind, ours_on_cpu):
    stock, patched = make_pair(family)
    ids, arguments = make_batch(kind)
    calls = torch_calls(lambda: patched.train()(ids, **arguments).loss.backward())
    assert not builds_mask(calls)
    for name, shape in calls:
        is_of_heads = len(shape) >= 4 or shape[:1] + shape[2:] == (2 * LENGTH, 16)
        assert not (is_of_heads and name == "aten::copy_"), shape
    if kind == "packed":
        assert builds_mask(torch_calls(lambda: stock(ids, **arguments)))


@pytest.mark.parametrize("kind", ["plain", "left", "packed"])
def test_the_public_operator_gives_the_same_bits(kind, ours_on_cpu, monkeypatch):
    direct, public = (treadle.patch(build("GptOssForCausalLM")) for _ in range(2))
    ids, arguments = make_batch(kind)
    logits = [direct(ids, **arguments | {"labels": None}).logits]
    monkeypatch.setattr(registry, "can_attend_directly", lambda *_: False)
    logits.append(public(ids, **arguments | {"labels": None}).logits)
    for each in logits:
        each.square().sum().backward()
    assert torch.equal(*logits)
    assert_same_gradients(public, direct, 0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_forward_fetches_at_most_one_tensor(kind, ours_on_cpu, monkeypatch):
    """Qwen2 has two masks. The GPU's test below counts the waits themselves."""
    fetched, cpu = [], torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: fetched.append(x) or cpu(x))
    monkeypatch.setattr(masking_utils, "_preprocess_mask_arguments", None)
    ids, arguments = make_batch(kind)
    treadle.patch(make_model("Qwen2"))(ids, **arguments)
    assert len(fetched) == (kind not in ("plain", "offsets"))


@pytest.mark.parametrize("kind", ["packed", "offsets"])
def test_the_longest_sequence_is_passed_on(kind, ours_on_cpu, monkeypatch):
    calls, run = [], attend._ATTENTION
    monkeypatch.setattr(attend, "_ATTENTION", lambda *a: calls.append(a[-2:]) or run(*a))
    ids, arguments = make_batch(kind)
    treadle.patch(make_model())(ids, **arguments)
    assert calls == [(7, 7)] * LAYERS


@pytest.mark.parametrize("offsets", [[0, 6, 9], [0, 6, 10], [0, 6]], ids=["all", "cut", "extended"])
@pytest.mark.parametrize("has_positions", [False, True])
@pytest.mark.parametrize("is_ours", [False, True])
@pytest.mark.parametrize("family", ["Mistral", "Gemma2"])
@torch.no_grad()
def test_offsets_alone_keep_sequences_apart_whichever_code_runs(
    family, is_ours, has_positions, offsets
):
    stock, patched = make_pair(family)
    ids, starts = make_ids(batch=1), torch.tensor(offsets)
    more = {"position_ids": torch.arange(9)[None], "use_cache": False} if has_positions else {}
    policy = any_attention() if is_ours else treadle.policy(per_op={"attention": "vendor"})
    with policy, counted_calls() as counts:
        logits = patched(ids, cu_seq_lens_q=starts, cu_seq_lens_k=starts, **more).logits
    assert counts["attention"] == LAYERS * is_ours
    assert_near(logits, torch.cat([stock(each).logits for each in ids.split(6, 1)], 1))


@torch.no_grad()
def test_offsets_join_no_rows_and_leave_none_out(ours_on_cpu):
    stock, patched = make_pair()
    ids = make_ids()
    assert_near(patched(ids, cu_seq_lens_q=torch.tensor([0, 18])).logits, stock(ids).logits)
    with pytest.raises(ValueError, match="rows laid end to end"):
        patched(ids, cu_seq_lens_q=torch.tensor([0, 4, 9]))


def test_positions_pack_nothing_beside_a_cache_or_a_padding_mask(ours_on_cpu):
    ids, arguments = make_batch("packed")
    for more in ({"use_cache": True}, {"attention_mask": torch.ones_like(ids)}):
        assert attention_calls(*reversed(make_pair()), ids, **arguments | more) == LAYERS


@pytest.mark.parametrize("family", ["Qwen3", "Gemma2"])
def test_a_users_mask_gets_the_stock_code(family, ours):
    stock, patched = make_pair(family, ours)
    ids, arguments = make_batch("holes", ours)
    assert attention_calls(patched, stock, ids, **arguments) == 0
    mask = torch.randn(2, 1, LENGTH, LENGTH, device=ours)
    assert attention_calls(patched, stock, ids, attention_mask=mask) == 0


@pytest.mark.parametrize("in_config", [False, True])
@pytest.mark.parametrize("kind", ["plain", "left", "offsets"])
def test_dropout_gets_the_stock_code_in_training(kind, in_config, ours_on_cpu):
    stock, patched = make_pair("Qwen2", attention_dropout=0.3)
    ids, arguments = make_batch(kind)
    patched.config.attention_dropout *= in_config
    with counted_calls() as counts:
        for model in (stock, patched):
            torch.manual_seed(1)
            model.train()(ids, **arguments).loss.backward()
        patched.eval()(ids, **arguments)
    assert [counts[op] for op in OURS] == [LAYERS, 0]
    assert_same_gradients(patched, stock)


@torch.no_grad()
def test_the_weights_are_there_for_those_who_ask(ours_on_cpu):
    stock, patched = make_pair("Gemma2")
    ids, seen = make_ids(), []
    expected = stock(ids, output_attentions=True).attentions
    assert_near(torch.stack(patched(ids, output_attentions=True).attentions), torch.stack(expected))
    patched.model.layers[0].self_attn.register_forward_hook(lambda *call: seen.append(call[2][1]))
    with counted_calls() as counts:
        patched(ids)
    assert counts["attention"] == LAYERS - 1
    assert_near(seen[0], expected[0])

    options = {"cache_implementation": "static", "max_new_tokens": 1, "disable_compile": True}
    options |= {"output_attentions": True, "return_dict_in_generate": True}
    outputs = (model.generate(ids, **options) for model in (patched, stock))
    assert_near(*(torch.stack(each.attentions[0]) for each in outputs))


@pytest.mark.parametrize("watcher", ["wrapper", "global_hook"])
@torch.no_grad()
def test_the_weights_are_there_for_a_wrapper_or_a_global_hook(watcher, ours_on_cpu, request):
    stock, patched = make_pair("Gemma2")
    ids, outputs = make_ids(), {}
    expected = stock(ids, output_attentions=True).attentions[0]
    attention = patched.model.layers[0].self_attn
    if watcher == "wrapper":
        forward = attention.forward
        attention.forward = lambda **kwargs: outputs.setdefault(attention, forward(**kwargs))
    else:
        register = torch.nn.modules.module.register_module_forward_hook
        request.addfinalizer(register(lambda module, _, out: outputs.update({module: out})).remove)
    patched(ids)
    assert_near(outputs[attention][1], expected)


def test_another_implementation_is_respected(ours_on_cpu):
    ids, arguments = make_batch("left")
    stock, patched = make_pair(attn_implementation="eager")
    assert attention_calls(patched, stock, ids, **arguments) == 0
    for model in (stock, patched):
        model.set_attn_implementation("sdpa")
    assert attention_calls(patched, stock, ids, **arguments) == LAYERS


def test_an_instance_that_shares_the_config_stays_stock(ours_on_cpu):
    patched = treadle.patch(make_model())
    with counted_calls() as counts:
        transformers.Qwen3ForCausalLM(patched.config)(make_ids())
    assert not counts and patched.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("kind", ["plain", "packed"])
@pytest.mark.parametrize("replaced", ["registry", "torch", "eager", "mask"])
def test_another_librarys_function_is_called(replaced, kind, ours_on_cpu, monkeypatch):
    stock, patched = make_pair("Gemma2" if replaced == "eager" else "Qwen3")
    modeling = transformers.models.gemma2.modeling_gemma2
    holder, name = {
        "registry": (ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa"),
        "torch": (vars(torch.nn.functional), "scaled_dot_product_attention"),
        "eager": (vars(modeling), "eager_attention_forward"),
        "mask": (vars(transformers.models.qwen3.modeling_qwen3), "create_causal_mask"),
    }[replaced]
    original = holder[name]

    def replacement(*args, **kwargs):
        if replaced == "mask":
            return torch.zeros(1, 1, LENGTH, LENGTH)
        return original(args[0], 2 * args[1], *args[2:], **kwargs)

    monkeypatch.setitem(holder, name, replacement)
    ids, arguments = make_batch(kind)
    assert attention_calls(patched, stock, ids, **arguments) == 0


@pytest.mark.parametrize("family", ["Mistral", "Gemma2"])
def test_a_hook_may_read_and_change_the_mask(family, ours_on_cpu):
    stock, patched = make_pair(family)
    seen = []

    def read(module, args, kwargs):
        seen.append(torch.cat([kwargs["attention_mask"], kwargs["attention_mask"][:1]]))

    for model in (stock, patched):
        model.model.layers[1].register_forward_pre_hook(read, with_kwargs=True)
    ids, arguments = make_batch("left")
    assert attention_calls(patched, stock, ids, **arguments) == 1
    assert seen[0].dtype == seen[1].dtype and torch.equal(*seen)


@pytest.mark.parametrize("family", ["Mistral", "Gemma2"])
def test_a_hook_may_change_the_mask_in_place(family, ours_on_cpu):
    stock, patched = make_pair(family)

    def hide_a_key(module, args, kwargs):
        mask, is_seen = kwargs["attention_mask"], torch.arange(LENGTH) != 5
        if mask.dtype == torch.bool:
            mask &= is_seen
        else:
            mask -= 100.0 * ~is_seen

    for model in (stock, patched):
        model.model.layers[0].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    ids, arguments = make_batch("left")
    assert attention_calls(patched, stock, ids, **arguments) < LAYERS


def test_a_layer_that_was_never_patched_gets_a_dense_mask(ours_on_cpu):
    stock, patched = make_pair("Gemma2")
    treadle.unpatch(patched.model.layers[0])
    ids, arguments = make_batch("packed")
    assert attention_calls(patched, stock, ids, **arguments) == 1


def test_a_moved_or_stored_mask_is_still_described():
    mask = CausalMask((1, 1, 3, 3), torch.bool, torch.device("cpu"), 3, 2)
    mask.key_spans = torch.tensor([[1, 3]], dtype=torch.int32)
    assert mask.to("meta", non_blocking=True).key_spans.is_meta and not mask.key_spans.is_meta
    stored = pickle.loads(pickle.dumps(mask))
    assert not (mask.is_exposed or stored.is_exposed)
    assert stored.to(torch.int32).tolist() == [[[[0, 0, 0], [0, 1, 0], [0, 1, 1]]]]


def test_spans_and_offsets_describe_the_stock_masks():
    draw = random.Random(0)
    for _ in range(100):
        batch, length = draw.randint(1, 3), draw.randint(1, 6)
        rows = [[draw.random() < 0.6 for _ in range(length)] for _ in range(batch)]
        spans = spans_of(torch.tensor(rows))
        has_holes = any("0" in "".join(str(int(x)) for x in row).strip("0") for row in rows)
        assert (spans is None) == has_holes
        if spans is not None:
            assert [[a <= i < b for i in range(length)] for a, b in spans.tolist()] == rows

        positions = torch.randint(3, (batch, length))
        numbers = (positions.diff(prepend=positions[:, :1]) != 1).cumsum(1)
        expected = (numbers[:, :, None] == numbers[:, None]).tril()[:, None]
        for find in (starts_of, padded_starts_of):
            mask = CausalMask(expected.shape, torch.bool, positions.device, length, None)
            mask.starts = find(positions)
            assert mask.starts[[0, -1]].tolist() == [0, batch * length]
            assert mask.starts.dtype == torch.int32 and torch.equal(mask.dense(), expected)


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Gemma2"])
def test_generate_prefills_with_ours_and_decodes_with_the_stock_code(
    family, cache, is_padded, ours
):
    stock, patched = make_pair(family, ours)
    ids = make_ids(ours)
    ids[0, : 3 * is_padded] = 0
    options = {"attention_mask": (ids != 0).long(), "max_new_tokens": 4}
    options |= {"cache_implementation": cache, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    with counted_calls() as counts:
        actual, expected = (each.eval().generate(ids, **options) for each in (patched, stock))
    assert_near(torch.stack(actual.logits), torch.stack(expected.logits))
    assert counts["attention"] == LAYERS


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("family", ["Mistral", "Qwen2", "Gemma2"])
@torch.no_grad()
def test_a_prompt_may_come_in_chunks(family, is_static, ours):
    stock, patched = make_pair(family, ours)
    ids, arguments = make_batch("left", ours)
    mask = arguments["attention_mask"]
    cache = transformers.StaticCache(stock.config, 16) if is_static else None
    with counted_calls() as counts:
        for begin, end in ((0, 2), (2, 7), (7, LENGTH)):
            more = {cache_keyword(patched): cache, "use_cache": True}
            output = patched(ids[:, begin:end], mask[:, :end], **more)
            cache = output[cache_keyword(patched)]
    assert_near(output.logits, stock(ids, mask).logits[:, 7:])
    # After its first chunk, a static cache counts its tokens on the device.
    assert counts["attention"] >= LAYERS if is_static else counts["attention"] == 3 * LAYERS


def test_continuous_batching_gives_the_stock_tokens():
    prompts = [[5, 9, 3, 7], [8, 2]]
    settings = transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16)
    tokens = []
    # It runs the model on a thread of its own.
    treadle.set_policy(per_op="attention=reference;attention_backward=reference")
    try:
        for model in make_pair():
            results = model.eval().generate_batch(prompts, settings, sizes, progress_bar=False)
            tokens.append([each.generated_tokens for each in results.values()])
    finally:
        treadle.set_policy()
    assert tokens[0] == tokens[1] and [len(each) for each in tokens[0]] == [3, 3]


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["plain", "left", "packed"])
def test_checkpointing_changes_no_bit(kind, reentrant, ours):
    plain, checkpointed = (treadle.patch(make_model("Qwen2", ours)).train() for _ in range(2))
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ids, arguments = make_batch(kind, ours)
    with counted_calls() as counts:
        for model in (plain, checkpointed):
            model(ids, **arguments).loss.backward()
    assert [counts[op] for op in OURS] == [3 * LAYERS, 2 * LAYERS]
    assert_same_gradients(checkpointed, plain, 0)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("is_ours", [False, True])
def test_a_recomputation_takes_the_path_of_its_forward(is_ours):
    stock, patched = make_pair()
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    ids = make_ids()
    stock(ids, labels=ids).loss.backward()
    named, denied = any_attention(), treadle.policy(per_op={"attention_backward": "vendor"})
    with counted_calls() as counts:
        with named if is_ours else denied:
            loss = patched.train()(ids, labels=ids).loss
        with denied if is_ours else named:
            loss.backward()
    assert counts["attention"] == 2 * LAYERS * is_ours
    assert_same_gradients(patched, stock)


@pytest.mark.parametrize(
    ("scope", "kind"),
    [("model", "left"), ("model", "packed"), ("layers", "left"), ("layers", "offsets")],
)
def test_torch_compile(scope, kind, ours):
    torch.compiler.reset()
    stock, patched = make_pair("Qwen2", ours)
    for module in [patched] if scope == "model" else patched.model.layers:
        module.compile(fullgraph=True, backend="aot_eager", dynamic=kind == "offsets")
    ids, arguments = make_batch(kind, ours)
    # A graph cannot look for holes in the padding.
    expected = 0 if (scope, kind) == ("model", "left") else LAYERS
    assert attention_calls(patched, stock, ids, **arguments) == expected
    assert trunks._thread.call is None


def test_a_graph_may_break_within_the_trunk(ours_on_cpu):
    torch.compiler.reset()
    stock, patched = make_pair("Mistral")
    patched.model.layers[1].register_forward_hook(lambda *_: torch._dynamo.graph_break())
    patched.compile(backend="eager")
    ids, arguments = make_batch("packed")
    assert attention_calls(patched, stock, ids, **arguments) == LAYERS


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapters_copies_and_unpatching(ours_on_cpu):
    def adapt(model):
        torch.manual_seed(1)
        config = peft.LoraConfig("CAUSAL_LM", r=2, target_modules="all-linear")
        config.init_lora_weights = False
        return peft.get_peft_model(model, config)

    stock, patched = make_pair()
    ids, arguments = make_batch("packed")
    for twin in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert attention_calls(twin, copy.deepcopy(stock), ids, **arguments) == LAYERS
    stock, patched = adapt(stock), adapt(patched)
    assert attention_calls(patched, stock, ids, **arguments) == LAYERS
    assert attention_calls(treadle.unpatch(patched), stock, ids, **arguments) == 0


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("config", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_learnt_prompts(config, ours_on_cpu):
    models = []
    for model in make_pair():
        torch.manual_seed(1)
        models.insert(0, peft.get_peft_model(model, config("CAUSAL_LM", num_virtual_tokens=2)))
    ids, arguments = make_batch("right")
    assert attention_calls(*models, ids, **arguments) == LAYERS
    # The collator's offsets do not count the prompt's tokens.
    assert attention_calls(*models, ids, **make_batch("offsets")[1]) == LAYERS
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 3}
    assert torch.equal(*(each.eval().generate(input_ids=ids, **options) for each in models))


def test_the_report_says_what_runs_and_why_not():
    patched = treadle.patch(make_model(attention_dropout=0.1)).eval()
    with any_attention():
        assert row_of(patched, "Qwen3Attention").operators == ("qk_norm_rotary", "attention")
        assert row_of(patched, "Qwen3Model").operators == ("attention",)
        assert row_of(patched.train(), "Qwen3Attention").reason == "it has dropout"
        patched.set_attn_implementation("eager")
        assert row_of(patched, "Qwen3Attention").reason == "its attn_implementation is eager"
        assert not row_of(patched, "Qwen3Model").operators
    with treadle.policy(per_op={"attention": "vendor"}):
        row = row_of(treadle.patch(make_model()), "Qwen3Attention")
    assert row.reason == "no provider serves attention with float32 heads of 16 on cpu"


def is_hopper(device):
    return device == "cuda" and torch.cuda.get_device_capability() == (9, 0)


@pytest.mark.parametrize("has_16_bit_products", [False, True])
@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.float32, 64), (torch.bfloat16, 6), (torch.bfloat16, 64)]
)
@torch.no_grad()
def test_by_default_ours_runs_only_where_it_is_faster(
    dtype, width, has_16_bit_products, device, monkeypatch, request
):
    monkeypatch.setattr(tuning, "is_emulated_dtype", lambda _: not has_16_bit_products)
    tuning.why_slow.cache_clear()
    request.addfinalizer(tuning.why_slow.cache_clear)
    if device == "cuda":
        packed = (dtype, width) == (torch.bfloat16, 64)
        plain = packed and is_hopper(device)
    else:
        packed, plain = True, dtype == torch.float32 or not has_16_bit_products
    patched = treadle.patch(make_model("Llama", device, dtype, head_dim=width))
    for kind, is_ours in (("plain", plain), ("packed", packed)):
        ids, arguments = make_batch(kind, device)
        with counted_calls() as counts:
            patched(ids, **arguments)
        assert counts["attention"] == LAYERS * is_ours
    row = row_of(patched, "LlamaAttention")
    assert ("attention" in row.operators, not row.reason) == (packed, plain)


def test_a_slow_provider_runs_only_if_a_policy_names_it():
    def objection(*args, **kwargs):
        with treadle.policy(*args, **kwargs):
            return tuning._objection(treadle.explain(treadle.attention, *heads), lambda _: False)

    heads = [torch.zeros(1, 2, 1, 8)] * 3
    assert objection() == objection("reference") == ""
    assert objection(per_op="attention=vendor") == "no provider serves attention"
    reason = "slow for this input (plain loops); no provider is tuned for it"
    last_resort = treadle.ProviderReport("reference", "reference", "", "chosen", reason)
    explanation = treadle.Explanation("attention", "cpu", (last_resort,))
    assert tuning._objection(explanation, lambda _: False) == "no provider is tuned for attention"


@torch.no_grad()
def test_a_change_of_the_processs_policy_is_noticed():
    patched, calls = treadle.patch(make_model()), []
    try:
        for provider in ("reference", "vendor"):
            treadle.set_policy(per_op=dict.fromkeys(OURS, provider))
            with counted_calls() as counts:
                patched(make_ids())
            calls.append(counts["attention"])
    finally:
        treadle.set_policy()
    assert calls == [LAYERS, 0]


def gradients_of(model):
    return torch.cat([each.grad.flatten() for each in model.parameters()])


def policy_for_16_bits(device):
    """On a Hopper, the default must choose ours."""
    return treadle.policy() if is_hopper(device) else any_attention(device)


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["plain", "left", "packed"])
@pytest.mark.parametrize("family", ["Qwen3", "Gemma2"])
def test_bf16_is_as_accurate_as_stock(family, kind, weights, device):
    stock, patched = make_pair(family, device, weights, head_dim=64)
    # In float64, the lowest number overflows `eager`'s f32 softmax.
    exact = copy.deepcopy(stock).float()
    ids, arguments = make_batch(kind, device, 24 if device == "cpu" else 300)
    exact(ids, **arguments).loss.backward()
    with policy_for_16_bits(device), counted_calls() as counts:
        for model in (stock, patched):
            with torch.autocast(device, torch.bfloat16, enabled=weights == torch.float32):
                loss = model(ids, **arguments).loss
            loss.backward()
    assert [counts[op] for op in OURS] == [LAYERS, LAYERS]
    errors = [relative_error(gradients_of(each), gradients_of(exact)) for each in (patched, stock)]
    assert errors[0] <= 1.2 * errors[1]


@pytest.mark.parametrize("kind", ["plain", "packed"])
def test_two_runs_give_the_same_bits_with_no_deterministic_mode(kind, device):
    """The GPU's sizes are such that torch sorts the embedding's ids, as it does in a real step."""
    sizes = {"vocab_size": 8192, "hidden_size": 256, "head_dim": 128} if device == "cuda" else {}
    ids, arguments = make_batch(kind, device, 2304 if device == "cuda" else LENGTH)
    runs = []
    for _ in range(2):
        model = treadle.patch(make_model("Qwen3", device, torch.bfloat16, **sizes)).train()
        optimizer = treadle.optim.AdamW(model.parameters(), 1e-3)
        with policy_for_16_bits(device), counted_calls() as counts:
            for _ in range(3):
                optimizer.zero_grad()
                model(ids, **arguments).loss.backward()
                optimizer.step()
        runs.append([gradients_of(model), *model.parameters()])
    assert counts["attention_backward"] == 3 * LAYERS
    assert not torch.are_deterministic_algorithms_enabled()
    assert all(map(torch.equal, *runs))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_the_host_waits_for_the_gpu_at_most_once(kind, recwarn):
    trunk = treadle.patch(make_model("Qwen2", "cuda", torch.bfloat16, head_dim=64)).model
    ids, arguments = make_batch(kind, "cuda")
    del arguments["labels"]
    trunk(ids, **arguments)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with policy_for_16_bits("cuda"), counted_calls() as counts:
            trunk(ids, **arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    waits = [each for each in recwarn if "called a synchronizing" in str(each.message)]
    assert counts["attention"] == LAYERS
    assert len(waits) == (kind not in ("plain", "offsets"))
