"""Patched hybrids run their linear attentions on `causal_conv1d` and `gated_delta_rule`."""

import contextlib
import copy
import pickle
import sys
import types

import peft
import pytest
import torch
import transformers
from every_model import build
from test_patch_forms import edit  # noqa: F401, as it is a fixture
from test_patch_generate import (
    WITH_LOGITS,
    assert_generates_alike,
    captures,  # noqa: F401, likewise
    left_padded,
    reason_of,
)
from tiny_models import (
    assert_near,
    assert_same_gradients,
    assert_trains_alike,
    cache_keyword,
    counted_calls,
    fuse_at_any_size,
    make_ids,
    relative_error,
    row_of,
)
from transformers.models.qwen3_5 import modeling_qwen3_5

import treadle
from treadle._patch import decoding, gates, generation, linear_attention, tuning

# ruff: noqa: F811

OPERATORS = ("causal_conv1d", "gated_delta_rule")
WITH_BACKWARDS = (*OPERATORS, *(f"{name}_backward" for name in OPERATORS))
# One of each form.
FORMS = ("Qwen3_5", "Qwen3Next", "OlmoHybrid")
# No two of these are equal, so that none can stand in for another.
SIZES = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_value_head_dim": 8}
LENGTHS = (5, 1, 8, 4)


@pytest.fixture(autouse=True)
def ours_by_name(request):
    """A GPU's providers are not tuned for these models."""
    if "device" not in request.fixturenames or request.getfixturevalue("device") == "cpu":
        yield
        return
    # Reentrant checkpointing recomputes on a thread that no `policy` block reaches.
    treadle.set_policy(per_op=dict.fromkeys((*WITH_BACKWARDS, "experts"), "native"))
    yield
    treadle.set_policy()


def pair(family="Qwen3_5", device="cpu", **settings):
    stock = build(f"{family}ForCausalLM", **{**SIZES, **settings}).to(device)
    # With the stock rates, a state is forgotten within a token or two.
    for layer in mixers_of(stock):
        layer.A_log.data.uniform_(-4, -1)
    return stock, treadle.patch(copy.deepcopy(stock))


def mixers_of(model):
    return [each for each in model.modules() if hasattr(each, "A_log")]


def row_of_mixers(model):
    (row,) = (row for row in treadle.report(model).rows if row.role == "linear attention")
    return row


def new_cache(model):
    return {cache_keyword(model): transformers.DynamicCache(config=model.config)}


def slow_providers(monkeypatch, *, but_steps=False):
    """As a GPU's answer for unusual heads."""

    def why_slow(*arguments):
        return "" if but_steps and arguments[-1] else "it is slow"

    monkeypatch.setattr(linear_attention, "why_delta_rule_is_slow", why_slow)


@pytest.mark.parametrize("family", [*FORMS, "Qwen3_5Moe"])
def test_gradients_are_the_stock_ones(device, family):
    (stock, model), ids = pair(family, device), make_ids(device, length=70)
    mask = left_padded(ids)
    mask[1, -2:] = 0
    with counted_calls() as counts:
        assert_trains_alike(model, stock, ids, attention_mask=mask)
    assert {counts[name] for name in (*WITH_BACKWARDS, "gated_rms_norm")} == {1}
    assert all(each.grad.any() for each in mixers_of(model)[0].parameters())
    assert (row_of_mixers(model).operators, row_of_mixers(model).reason) == (OPERATORS, "")


def test_the_gradients_of_the_heads_are_not_joined(device):
    layer = mixers_of(pair(device=device)[1])[0]
    x = torch.randn(2, 20, layer.hidden_size, device=device, requires_grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(x).sum().backward()
    names = {event.name for event in profile.events()}
    assert "aten::sigmoid" in names and not {"aten::cat", "aten::repeat_interleave"} & names


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(device, is_reentrant):
    stock, model = pair("Qwen3Next", device)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    with counted_calls() as counts:
        assert_trains_alike(model, stock, make_ids(device), use_cache=False)
    assert counts["gated_delta_rule"] == 2


def test_a_recomputation_takes_the_path_of_its_forward(monkeypatch):
    (stock, model), ids = pair(), make_ids()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    losses = [each(ids, labels=ids, use_cache=False).loss for each in (model, stock)]
    slow_providers(monkeypatch)
    sum(losses).backward()
    assert_same_gradients(model, stock)


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=["autocast", "bf16"])
@pytest.mark.parametrize("family", FORMS)
def test_16_bits_are_as_near_as_the_stock_layer(device, family, weights):
    exact = mixers_of(pair(family, device)[0])[0].bfloat16().float()
    stock = copy.deepcopy(exact).to(weights)
    x = torch.randn(2, 40, exact.hidden_size, device=device).bfloat16()

    def results(layer, dtype, casts):
        given = x.to(dtype).detach().requires_grad_()
        with torch.autocast(device, torch.bfloat16, enabled=casts):
            out = layer(given)
        return out, *torch.autograd.grad(out.float().sin().sum(), (given, *layer.parameters()))

    sides = treadle.patch(copy.deepcopy(stock)), stock
    with counted_calls() as counts:
        both = [results(each, weights, weights == torch.float32) for each in sides]
    assert counts["gated_delta_rule_backward"] == 1
    for ours, theirs, expected in zip(*both, results(exact, torch.float32, False), strict=True):
        assert ours.dtype == theirs.dtype
        assert relative_error(ours, expected) < max(2 * relative_error(theirs, expected), 0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("family", ["Qwen3_5", "Qwen3Next"])
def test_a_gpu_runs_ours_by_default_on_the_usual_heads(device, family, captures):
    treadle.set_policy()
    stock, model = pair(
        family, "cuda", linear_key_head_dim=128, linear_value_head_dim=128, num_experts=0
    )
    stock, model, ids = stock.bfloat16().float(), model.bfloat16(), make_ids("cuda", length=150)
    with counted_calls() as counts:
        losses = [each(ids, labels=ids, use_cache=False).loss for each in (model, stock)]
        sum(losses).backward()
    assert {counts[name] for name in WITH_BACKWARDS} == {1}
    for ours, theirs in zip(
        *(mixers_of(each)[0].parameters() for each in (model, stock)), strict=True
    ):
        assert relative_error(ours.grad, theirs.grad) < 0.1
    result = model.eval().generate(ids, **WITH_LOGITS, min_new_tokens=8)
    assert len(captures) == 1 and not reason_of(model)
    expected = stock(result.sequences, use_cache=False).logits[:, -9:-1]
    assert relative_error(torch.stack(result.logits, 1), expected) < 0.05


@pytest.mark.parametrize("family", ["Qwen3_5", "Qwen3Next"])
def test_a_compiled_model_is_one_graph(device, family):
    (stock, model), ids = pair(family, device, num_experts=0), make_ids(device)
    model.compile(fullgraph=True, backend="aot_eager")
    with counted_calls() as counts:
        assert_trains_alike(model, stock, ids, use_cache=False)
    assert counts["gated_delta_rule_backward"] == 1


@torch.no_grad()
def test_a_compiled_layer_takes_any_length_beside_a_cache():
    (stock, model), ids = pair(), make_ids(length=12)
    mixers_of(model)[0].compile(fullgraph=True, dynamic=True, backend="aot_eager")
    cache = new_cache(model)
    with counted_calls() as counts:
        logits = [model(piece, **cache).logits for piece in ids.split((6, 5, 1), 1)]
    assert counts["gated_delta_rule"] == 3
    assert_near(torch.cat(logits, 1), stock(ids).logits)


def test_hooks_see_what_the_stock_ones_do():
    (stock, model), seen = pair(), []

    def double(_, inputs, out):
        seen.append([each.detach() for each in (*inputs, out)])
        return 2 * out

    for (layer,) in map(mixers_of, (model, stock)):
        for part in (layer.in_proj_qkv, layer.in_proj_a, layer.norm, layer.out_proj):
            part.register_forward_hook(double)
    ids = make_ids()
    with counted_calls() as counts:
        assert_trains_alike(model, stock, ids, attention_mask=left_padded(ids))
    assert counts["gated_delta_rule"] == 1 and len(seen) == 8
    torch.testing.assert_close(seen[:4], seen[4:], rtol=1e-3, atol=1e-4)


def test_offloaded_weights():
    accelerate, (stock, model), ids = pytest.importorskip("accelerate"), pair(), make_ids()
    accelerate.cpu_offload(model, torch.device("cpu"))
    with torch.no_grad(), counted_calls() as counts:
        assert_near(model(ids).logits, stock(ids).logits)
    assert counts["gated_delta_rule"] == 1 and mixers_of(model)[0].conv1d.weight.is_meta


@pytest.mark.parametrize("family", ["Qwen3_5", "OlmoHybrid"])
@pytest.mark.parametrize("has_lora", [False, True])
def test_the_fused_products(family, has_lora, monkeypatch):
    fuse_at_any_size(monkeypatch)
    stock = pair(family)[0]
    if has_lora:
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        peft.inject_adapter_in_model(config, stock)
    with counted_calls() as counts:
        assert_trains_alike(treadle.patch(copy.deepcopy(stock)), stock, make_ids())
    assert counts["gated_delta_rule_backward"] == 1 and counts["linear_sum"]


def test_a_pickled_model_keeps_them():
    model = pickle.loads(pickle.dumps(pair()[1]))
    with counted_calls() as counts:
        model(make_ids())
        treadle.unpatch(model)(make_ids())
    assert counts["gated_delta_rule"] == 1


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.filterwarnings("ignore:treadle.patch")
def test_a_helper_behind_a_decorator_belongs_to_the_form(patch_first, edit):
    before = pair() if patch_first else None
    edit(modeling_qwen3_5, "l2norm", "x * inv_norm", "x * inv_norm / 2")
    stock, model = before or pair()
    with counted_calls() as counts:
        assert_trains_alike(model, stock, make_ids())
    assert not counts["gated_delta_rule"] and not row_of_mixers(model).operators


@pytest.mark.parametrize(
    ("settings", "orders", "reason"),
    [
        ({"hidden_act": "relu"}, {}, "its activation is not SiLU"),
        ({"linear_conv_kernel_dim": 9}, {}, "more than 8 taps"),
        *(({}, {name: "vendor"}, f"no provider serves {name} ") for name in WITH_BACKWARDS[:2]),
    ],
)
def test_what_ours_do_not_compute_stays_stock(settings, orders, reason):
    stock, model = pair(**settings)
    with treadle.policy(per_op=orders), counted_calls() as counts:
        assert_trains_alike(model, stock, make_ids())
        assert reason in row_of_mixers(model).reason and not row_of_mixers(model).operators
    assert not counts["gated_delta_rule"]


@pytest.mark.parametrize("name", WITH_BACKWARDS[2:])
def test_only_decoding_does_without_a_backward(name):
    (stock, model), ids = pair(), make_ids()
    with treadle.policy(per_op={name: "vendor"}), counted_calls() as counts:
        assert_generates_alike(model.eval(), stock.eval(), ids, min_new_tokens=8)
        assert row_of_mixers(model).reason.startswith("except in decoding, no provider serves")
    assert counts["gated_delta_rule"] == 7


def test_a_slow_provider_runs_only_by_name(monkeypatch):
    model, ids, fit_of = pair()[1], make_ids(), tuning.fit_of
    monkeypatch.setattr(tuning, "fit_of", lambda each: fit_of(each)._replace(is_tuned=False))
    # Answers are kept for each policy, and no other test has this one.
    with treadle.policy(per_op="gated_rms_norm=native|reference"), counted_calls() as counts:
        model(ids)
        assert "no provider is tuned for causal_conv1d" in row_of_mixers(model).reason
    assert not counts["gated_delta_rule"]
    with treadle.policy(per_op=dict.fromkeys(WITH_BACKWARDS, "reference")), counted_calls():
        model(ids)
    assert treadle.call_counts()["gated_delta_rule", "cpu", "reference"] == 1


def packed(device, rows=1, has_offsets=False):
    """The same documents in one row, or in two: the boundary after 9 tokens cuts the third."""
    lengths = LENGTHS if rows == 1 else (5, 1, 3, 5, 4)
    ids = make_ids(device, rows, sum(lengths) // rows)
    positions = torch.cat([torch.arange(each) for each in lengths]).view_as(ids)
    inputs = {"input_ids": ids, "position_ids": positions.to(device)}
    if has_offsets:
        inputs["cu_seq_lens_q"] = torch.tensor([0, *lengths]).cumsum(0).int().to(device)
    return inputs, ids.flatten().split(lengths)


def assert_keeps_apart(model, stock, inputs, documents):
    actual = model(**inputs).logits.flatten(0, 1)
    expected = torch.cat([stock(each[None]).logits[0] for each in documents])
    assert_near(actual, expected)
    (actual.sin().sum() + expected.sin().sum()).backward()
    assert_same_gradients(model, stock)


@pytest.mark.parametrize("is_ours", [True, False], ids=["ours", "stock"])
@pytest.mark.parametrize(
    ("family", "rows", "has_offsets", "use_cache"),
    [
        ("Qwen3_5", 1, False, False),
        ("Qwen3Next", 2, False, False),
        ("OlmoHybrid", 2, True, False),
        ("Qwen3_5", 1, True, True),
    ],
)
def test_packed_documents_stay_apart(
    device, family, rows, has_offsets, use_cache, is_ours, monkeypatch
):
    if not is_ours:
        slow_providers(monkeypatch)
    (stock, model), (inputs, documents) = pair(family, device), packed(device, rows, has_offsets)
    with counted_calls() as counts:
        assert_keeps_apart(model, stock, {**inputs, "use_cache": use_cache}, documents)
    assert counts["gated_delta_rule_backward"] == is_ours


@pytest.mark.parametrize("way", ["checkpointed", "compiled", "compiled with offsets"])
def test_packed_documents_stay_apart_when(way):
    (stock, model), (inputs, documents) = pair(), packed("cpu", has_offsets="offsets" in way)
    if way == "checkpointed":
        model.gradient_checkpointing_enable()
    else:
        model.compile(backend="aot_eager", fullgraph="offsets" in way)
    assert_keeps_apart(model, stock, {**inputs, "use_cache": False}, documents)


@pytest.mark.parametrize("option", ["use_cache", "attention_mask"])
def test_positions_pack_only_where_they_do_for_the_attention(option):
    (stock, model), (inputs, _) = pair(), packed("cpu")
    ids = inputs.pop("input_ids")
    more = {"use_cache": False, option: True if option == "use_cache" else torch.ones_like(ids)}
    assert_trains_alike(model, stock, ids, **inputs, **more)


def test_offsets_that_the_trunk_does_not_trust_reach_the_stock_layer():
    model, (inputs, _) = pair()[1], packed("cpu", has_offsets=True)
    embedded = model.get_input_embeddings()(inputs["input_ids"])
    treadle.reset_call_counts()
    # Newer releases refuse them, unless flash-linear-attention is installed.
    with contextlib.suppress(ValueError):
        model(inputs_embeds=embedded, cu_seq_lens_q=inputs["cu_seq_lens_q"], use_cache=False)
    called = str([key for key, count in treadle.call_counts().items() if count])
    assert "rms_norm" in called and "gated_delta_rule" not in called


def test_a_packed_batch_leaves_the_states_of_its_rows():
    (stock, model), (inputs, _) = pair(), packed("cpu", has_offsets=True)
    ours, theirs = new_cache(model), new_cache(stock)
    model(**inputs, **ours), stock(inputs["input_ids"], **theirs)
    assert_near(*(next(iter(c.values())).layers[0].recurrent_states[0] for c in (ours, theirs)))


def test_packages_that_keep_documents_apart_get_the_whole_batch(monkeypatch):
    (layer,), calls = mixers_of(pair()[1]), []
    slow_providers(monkeypatch)

    def record(_, x):
        calls.append(x[0].shape[1])
        if x[0].shape[1] == 6:
            raise InterruptedError

    layer.in_proj_z.register_forward_pre_hook(record)
    x = torch.randn(1, 6, layer.hidden_size)
    marks = {"cu_seq_lens_q": torch.tensor([0, 2, 6]), "seq_idx": (torch.arange(6) > 1)[None].int()}
    layer(x, **marks)
    for name in ("fla", "causal_conv1d"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    with pytest.raises(InterruptedError):
        layer(x, **marks)
    assert calls == [2, 4, 6]


@pytest.mark.parametrize(
    ("family", "taps"), [*((family, 4) for family in FORMS), ("Qwen3_5", 1), ("Qwen3_5", 8)]
)
@torch.no_grad()
def test_either_code_continues_from_the_cache_of_the_other(device, family, taps):
    stock, model = pair(family, device, linear_conv_kernel_dim=taps)
    ids, cache = make_ids(device, length=16), new_cache(stock)
    sides = (model, model, stock, model, stock, model, model, stock)
    pieces = ids.split((2, 1, 1, 5, 3, 1, 1, 2), 1)
    with counted_calls() as counts:
        logits = [side(piece, **cache).logits for side, piece in zip(sides, pieces, strict=True)]
    assert counts["gated_delta_rule"] == 5
    assert_near(torch.cat(logits, 1), stock(ids).logits)


def test_gradients_pass_through_a_cache(device):
    (stock,), (ours,) = map(mixers_of, models := pair(device=device))
    x = torch.randn(2, 9, stock.hidden_size, device=device)
    cache = transformers.DynamicCache(config=models[0].config)
    keyword = "cache" if cache_keyword(models[0]) == "cache" else "cache_params"
    outputs = [ours(piece, **{keyword: cache}) for piece in x.split((5, 1, 3), 1)]
    (torch.cat(outputs[1:], 1).sin().sum() + stock(x)[:, 5:].sin().sum()).backward()
    assert_same_gradients(ours, stock)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"cache_implementation": "static", "disable_compile": True}],
    ids=["beams", "static"],
)
def test_other_ways_to_generate(device, options):
    (stock, model), ids = pair(device=device), make_ids(device)
    options = {**options, "attention_mask": left_padded(ids), "min_new_tokens": 8}
    with counted_calls() as counts:
        assert_generates_alike(model.eval(), stock.eval(), ids, **options)
    assert counts["gated_delta_rule"] == 8


@pytest.mark.parametrize(("length", "removed"), [(6, 2), (3, 3), (1, 1)])
@torch.no_grad()
def test_a_cache_that_records_rolls_back(device, length, removed):
    if not hasattr(transformers.Cache, "get_recurrent_states_to_keep"):
        pytest.skip("this release cannot roll a state back")
    (stock, model), ids = pair(device=device), make_ids(device, length=12)
    cache = transformers.DynamicCache(config=model.config)
    model(ids[:, :2], cache=cache)
    cache.activate_past_recording(recurrent_states_to_keep=3)
    with counted_calls() as counts:
        recorded = model(ids[:, 2 : 2 + length], cache=cache).logits
    cache.crop(-removed)
    kept, expected = 2 + length - removed, stock(ids).logits
    assert counts["gated_delta_rule"] == min(length, 4)
    assert_near(recorded, expected[:, 2 : 2 + length])
    assert_near(model(ids[:, kept:], cache=cache).logits, expected[:, kept:])


def test_a_cache_of_another_class_gets_the_stock_code():
    class Mine(transformers.DynamicCache):
        pass

    (stock, model), ids = pair(), make_ids()
    with counted_calls() as counts:
        logits = model(ids, **{cache_keyword(model): Mine(config=model.config)}).logits
    assert not counts["gated_delta_rule"]
    assert_near(logits, stock(ids).logits)


@pytest.mark.parametrize("family", [*FORMS, "Qwen3_5Moe"])
def test_generate_replays_graphs(device, captures, family):
    stock, model = (each.eval() for each in pair(family, device))
    for length, padding in ((9, (3, 0)), (2, (0, 1))):
        ids = make_ids(device, length=length)
        mask = left_padded(ids, padding)
        assert_generates_alike(model, stock, ids, attention_mask=mask, min_new_tokens=8)
    assert len(captures) == 1 and not reason_of(model)


@torch.no_grad()
def test_the_states_outlast_a_growth_and_return_in_the_cache(device, captures, monkeypatch):
    monkeypatch.setattr(generation, "_LEAST_ROOM", 1)
    stock, model = (each.eval() for each in pair(device=device))
    ids, keyword = make_ids(device, length=28), cache_keyword(stock)
    first, expected = assert_generates_alike(model, stock, ids[:, :24], max_new_tokens=12)
    assert len(captures) == 2
    # A later call must not write to what the first has returned.
    model.generate(ids, max_new_tokens=4)
    last = first.sequences[:, -1:]
    assert_near(*(stock(last, **{keyword: each[keyword]}).logits for each in (first, expected)))


@pytest.mark.parametrize("but_steps", [False, True])
def test_graphs_need_our_operators_in_a_step(device, captures, but_steps, monkeypatch):
    slow_providers(monkeypatch, but_steps=but_steps)
    stock, model = (each.eval() for each in pair(device=device))
    assert_generates_alike(model, stock, make_ids(device), min_new_tokens=8)
    assert len(captures) == but_steps
    assert reason_of(model) == ("" if but_steps else "it has linear attention, and it is slow")


def test_a_first_step_that_fails_leaves_the_states_as_they_were(device, captures, monkeypatch):
    def refuse(*_, **__):
        raise decoding.NotServedError("it was refused")

    monkeypatch.setattr(decoding.Step, "attend", refuse)
    stock, model = (each.eval() for each in pair(device=device))
    assert_generates_alike(model, stock, make_ids(device), min_new_tokens=8)
    assert not captures and "it was refused" in reason_of(model)


def test_other_hybrids_get_no_graphs(device, captures):
    stock = build("Lfm2ForCausalLM", layer_types=["conv", "full_attention"]).to(device).eval()
    model = treadle.patch(copy.deepcopy(stock))
    assert_generates_alike(model, stock, make_ids(device))
    assert not captures and reason_of(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["Qwen3_5", "Qwen3_5Moe", "Qwen3Next"])
def test_batch_invariance(device, family, dtype):
    model = pair(family, device)[1].to(dtype).eval()
    ids = make_ids(device, batch=3, length=70)
    options = {**WITH_LOGITS, "min_new_tokens": 8, "attention_mask": left_padded(ids, (0, 5, 67))}
    with treadle.policy(batch_invariant=True):
        result = model.generate(ids, **options)
        documents = [row[start:] for row, start in zip(result.sequences, (0, 5, 67), strict=True)]
        positions = torch.cat([torch.arange(len(each)) for each in documents])[None].to(device)
        logits = model(torch.cat(documents)[None], position_ids=positions, use_cache=False).logits
        assert "batch_invariant" not in [row.name for row in treadle.report(model).rows]
    trained = torch.stack([each[-9:-1] for each in logits[0].split([*map(len, documents)])])
    assert torch.equal(torch.stack(result.logits, 1), trained.float())


@pytest.mark.parametrize("name", ["sigmoid", "softplus"])
def test_an_invariant_gate_has_the_same_bits_in_any_layout(name):
    x = torch.cat((4 * torch.randn(1000), torch.tensor([-200.0, 200.0]))).requires_grad_()
    gate, expected = getattr(gates, name), getattr(torch.nn.functional, name)(x)
    with treadle.policy(batch_invariant=True):
        out = gate(x)
        assert torch.equal(out, gate(torch.stack((x, x), 1)[:, 0]))
        assert torch.equal(out, torch.cat([gate(each) for each in x.split(3)]))
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (out, expected)))


def test_an_invariant_block_with_a_shared_expert_has_the_stock_gradients():
    models, results = pair("Qwen3_5Moe"), []
    x = torch.randn(2, 5, models[0].config.hidden_size, requires_grad=True)
    for model in models:
        block = model.model.layers[0].mlp
        with treadle.policy(batch_invariant=True):
            out = block(x)
            results.append((out, torch.autograd.grad(out.square().sum(), (x, *block.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)


def test_the_report_says_what_is_not_invariant():
    model = pair("OlmoHybrid")[1]
    with treadle.policy(batch_invariant=True):
        assert row_of(model, "batch_invariant").reason.endswith("run in OlmoHybridAttention")
