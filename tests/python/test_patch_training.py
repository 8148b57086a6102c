"""A patched model trains as the stock one does."""

import copy
import sys

import peft
import pytest
import torch
import transformers
from tiny_models import (
    FAMILIES,
    LAYERS,
    VOCAB,
    assert_near,
    assert_same_gradients,
    assert_trains_alike,
    cache_keyword,
    counted_calls,
    make_ids,
    make_model,
    make_pair,
    relative_error,
)

import treadle
import treadle.optim
from treadle._patch import halves, layers, projections


def all_gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def all_weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_match(family, device):
    stock, patched = make_pair(family, device)
    ids = make_ids(device)
    labels = ids.clone()
    labels[0, :4] = -100
    with counted_calls() as counts:
        assert assert_trains_alike(patched, stock, ids, labels=labels).logits is None
    assert counts["linear_cross_entropy"] == 1
    assert counts["add_rms_norm_backward"] == 2 * LAYERS


@pytest.mark.parametrize("fused_loss", [None, False, True])
def test_when_the_loss_is_fused(fused_loss):
    stock, patched = make_pair()
    treadle.patch(patched, fused_loss=fused_loss)
    ids = make_ids()
    for training, gradients in ((True, True), (True, False), (False, True)):
        with torch.set_grad_enabled(gradients):
            output = patched.train(training)(ids, labels=ids)
            assert patched(ids).logits is not None
        assert_near(output.loss, stock(ids, labels=ids).loss)
        is_fused = training and gradients if fused_loss is None else fused_loss
        assert (output.logits is None) == is_fused


def test_the_arguments_of_the_stock_loss(device):
    ids = make_ids(device)
    for options in (
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": make_ids(device)},
        {"ignore_index": int(ids[0, 3])},
        {"labels": ids.cpu()},
        {"logits_to_keep": 3, "labels": ids[:, -3:]},
    ):
        stock, patched = make_pair(device=device)
        assert assert_trains_alike(patched, stock, ids, **options).logits is None


def test_a_loss_of_the_users_own_is_called_and_a_bias_is_fused():
    stock, patched = make_pair("Llama")
    for model in (stock, patched):
        model.loss_function = lambda logits, labels, vocab_size: logits.square().mean()
    assert assert_trains_alike(patched, stock, make_ids()).logits is not None

    stock, patched = make_pair("Llama")
    for model in (stock, patched):
        model.lm_head.bias = torch.nn.Parameter(torch.linspace(-1, 1, VOCAB))
    assert assert_trains_alike(patched, stock, make_ids()).logits is None


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Gemma3"])
def test_bf16_is_as_accurate_as_stock_and_keeps_its_dtypes(family, weights, device):
    stock, patched = make_pair(family, device, weights)
    exact = copy.deepcopy(stock).double()
    ids = make_ids(device, batch=8)
    exact(ids, labels=ids).loss.backward()

    dtypes = {stock: [], patched: []}
    for model, seen in dtypes.items():
        layer = model.model.layers[1]
        for module in (layer, layer.mlp, model.model.norm):
            module.register_forward_hook(
                lambda _, args, out, seen=seen: seen.extend((args[0].dtype, out.dtype))
            )
        with torch.autocast(device, torch.bfloat16, enabled=weights == torch.float32):
            output = model(ids, labels=ids, use_cache=True)
            seen.append(model(ids).logits.dtype)
        output.loss.backward()
        cached = output[cache_keyword(model)].layers[0]
        seen += [output.loss.dtype, cached.keys.dtype, cached.values.dtype]
        seen += [parameter.grad.dtype for parameter in model.parameters()]
    assert dtypes[patched] == dtypes[stock]
    ours, theirs = (
        relative_error(all_gradients(m), all_gradients(exact)) for m in (patched, stock)
    )
    assert ours <= 1.2 * theirs


def count_halves(monkeypatch):
    calls, after_attention = [], layers.after_attention
    monkeypatch.setattr(
        layers, "after_attention", lambda *a: calls.append(1) or after_attention(*a)
    )
    return calls


@pytest.mark.parametrize("product_adds", [False, True])
@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Qwen3"])
def test_a_plain_layer_trains_in_halves_and_a_hooked_one_does_not(
    family, product_adds, device, monkeypatch
):
    """The product adds the residual in 16 bits on CUDA; float32 lets the comparison be close."""
    monkeypatch.setattr(halves, "_product_can_add", lambda x: product_adds)
    calls = count_halves(monkeypatch)
    stock, patched = make_pair(family, device)
    assert_trains_alike(patched, stock, make_ids(device))
    assert len(calls) == LAYERS
    for model in (stock, patched):
        model.model.layers[1].mlp.register_forward_hook(lambda module, args, out: 2 * out)
    assert_trains_alike(patched, stock, make_ids(device), use_cache=False)
    assert len(calls) == 2 * LAYERS - 1


@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
def test_any_one_parameter_of_a_layer_may_be_the_only_one_trained(family):
    stock, patched = make_pair(family)
    for name, _ in stock.model.layers[0].named_parameters():
        for model in (stock, patched):
            model.requires_grad_(False).zero_grad()
            model.model.layers[0].get_parameter(name).requires_grad_()
        assert_trains_alike(patched, stock, make_ids())


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
def test_halves_give_the_bits_of_the_separate_operators(family, autocast, device, monkeypatch):
    monkeypatch.setattr(halves, "_product_can_add", lambda x: False)
    monkeypatch.setattr(halves, "fuses", lambda x, decodes: False)
    monkeypatch.setattr(projections, "_EMULATED_CPU_DTYPES", ())
    calls, ids, gradients = count_halves(monkeypatch), make_ids(device), []
    for hooked in (False, True):
        model = treadle.patch(
            make_model(family, device, torch.bfloat16, attn_implementation="eager")
        )
        for layer in model.model.layers if hooked else ():
            layer.mlp.register_forward_hook(lambda *_: None)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(ids, labels=ids).loss
        loss.backward()
        gradients.append(all_gradients(model))
    assert len(calls) == LAYERS and torch.equal(*gradients)


def test_a_models_backward_follows_the_policy_and_refuses_a_double_backward():
    patched, ids = treadle.patch(make_model()), make_ids()
    for op in ("qk_norm_rotary_backward", "swiglu_backward"):
        with treadle.policy(per_op={op: "vendor"}):
            loss = patched(ids, labels=ids).loss
        with pytest.raises(treadle.UnsupportedError, match=op):
            loss.backward()
    with pytest.raises(RuntimeError, match=r"create_graph=True.*treadle\.unpatch"):
        torch.autograd.grad(patched(ids).logits.sum(), [*patched.parameters()], create_graph=True)


@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Gemma3"])
def test_a_replaced_rotation_is_called(family, monkeypatch):
    stock, patched = make_pair(family)
    modeling = sys.modules[type(stock).__module__]
    rotate = modeling.apply_rotary_pos_emb
    monkeypatch.setattr(modeling, "apply_rotary_pos_emb", lambda q, *rest: rotate(2 * q, *rest))
    assert_trains_alike(patched, stock, make_ids())


@pytest.mark.parametrize("family", ["Llama", "Gemma3"])
def test_autocast_may_be_on_for_the_backward_alone(family, device):
    stock, patched = make_pair(family, device, attn_implementation="eager")
    ids = make_ids(device)
    stock(ids, labels=ids).loss.backward()
    loss = patched(ids, labels=ids).loss
    with torch.autocast(device, torch.bfloat16):
        loss.backward()
    assert_same_gradients(patched, stock, 0.05)


@pytest.mark.parametrize("family", ["Mistral", "Qwen3"])
def test_halves_with_padding_dropout_and_a_retained_graph(family, device, monkeypatch):
    calls, ids = count_halves(monkeypatch), make_ids(device)
    stock, patched = make_pair(family, device, attn_implementation="eager", attention_dropout=0.3)
    mask = torch.ones_like(ids)
    mask[0, :2] = mask[1, -2:] = 0
    for model in (stock, patched):
        torch.manual_seed(1)
        loss = model.train()(ids, attention_mask=mask, labels=ids).loss
        loss.backward(retain_graph=True)
        (3 * loss).backward()
    assert len(calls) == LAYERS
    assert_same_gradients(patched, stock)


def test_f16_with_a_gradient_scaler(device):
    stock, patched = make_pair(device=device)
    start, ids = all_weights(stock), make_ids(device)
    scales = []
    for model, adamw in ((stock, torch.optim.AdamW), (patched, treadle.optim.AdamW)):
        optimizer = adamw(model.parameters(), 1e-2, eps=1e-3)
        # The first step overflows and must be skipped.
        scaler = torch.amp.GradScaler(device, init_scale=2.0**40, backoff_factor=2.0**-30)
        for step in range(3):
            with torch.autocast(device, torch.float16):
                loss = model(ids, labels=ids).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            assert torch.equal(all_weights(model), start) == (step == 0)
        scales.append(scaler.get_scale())
    assert scales == [1024, 1024]
    assert_near(all_weights(patched) - start, all_weights(stock) - start, 0.02)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("patch_first", [False, True])
def test_gradient_checkpointing_recomputes_each_layer_once(reentrant, patch_first, device):
    stock, model = make_model(device=device), make_model(device=device)
    if patch_first:
        treadle.patch(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    treadle.patch(model)
    with counted_calls() as counts:
        assert_trains_alike(model, stock, make_ids(device))
    assert counts["qk_norm_rotary"] == 2 * LAYERS


def test_accumulated_gradients_equal_those_of_one_batch(device):
    stock, patched = make_pair(device=device)
    ids = make_ids(device, batch=4)
    labels = ids.clone()
    labels[0], labels[1, :5] = -100, -100
    stock(ids, labels=labels).loss.backward()
    count = (labels[:, 1:] != -100).sum()
    for part, part_labels in zip(ids.split(1), labels.split(1), strict=True):
        patched(part, labels=part_labels, num_items_in_batch=count).loss.backward()
    assert_same_gradients(patched, stock)


def test_frozen_weights_get_no_gradient(device):
    stock, patched = make_pair("Llama", device)
    for model in (stock, patched):
        for index, parameter in enumerate(model.parameters()):
            parameter.requires_grad_(index % 3 == 1)
    assert_trains_alike(patched, stock, make_ids(device))
    assert all(each.grad is None for each in patched.parameters() if not each.requires_grad)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], "all-linear", ["up_proj", "lm_head"]])
def test_lora(targets, patch_first, device):
    def adapt(model):
        torch.manual_seed(1)
        config = peft.LoraConfig("CAUSAL_LM", r=2, target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    stock, model = adapt(make_model("Llama", device)), make_model("Llama", device)
    model = adapt(treadle.patch(model)) if patch_first else treadle.patch(adapt(model))
    ids = make_ids(device)
    with counted_calls() as counts:
        output = assert_trains_alike(model, stock, ids)
    assert counts["apply_rotary"] == LAYERS
    assert (output.logits is not None) == ("lm_head" in targets)
    with torch.no_grad():
        expected = stock(ids[:, :2]).logits
        assert_near(model(ids[:, :2]).logits, expected)
        assert_near(model.merge_and_unload()(ids[:, :2]).logits, expected)


def run_trainer(model, folder, device, *, resume=None, **settings):
    ids = torch.randint(1, VOCAB, (16, 7), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row, "unused": 0} for row in ids]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        logging_steps=1,
        use_cpu=device == "cpu",
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to=[],
        **settings,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data[:4],
        compute_metrics=lambda result: {"largest_logit": result.predictions.max()},
        optimizers=(treadle.optim.AdamW(model.parameters(), 1e-3), None),
    )
    trainer.train(resume)
    return trainer


def test_trainer_logs_the_stock_losses_and_metrics(device, tmp_path):
    with counted_calls() as counts:
        stock, patched = (
            run_trainer(model, tmp_path, device).state.log_history
            for model in make_pair(device=device)
        )
    assert counts["linear_cross_entropy"] == 8
    for name in ("loss", "grad_norm", "eval_loss", "eval_largest_logit"):
        expected = [float(entry[name]) for entry in stock if name in entry]
        assert len(expected) >= 2
        actual = [float(entry[name]) for entry in patched if name in entry]
        assert actual == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_gives_the_same_bits(dtype, device, tmp_path):
    # Eager attention has a deterministic backward on every device.
    whole, resumed = (
        treadle.patch(make_model("Llama", device, dtype, attn_implementation="eager"))
        for _ in range(2)
    )
    run_trainer(whole, tmp_path / "whole", device)
    assert not torch.equal(all_weights(resumed), all_weights(whole))
    with counted_calls() as counts:
        run_trainer(resumed, tmp_path / "rest", device, resume=str(tmp_path / "whole/checkpoint-2"))
    assert counts["linear_cross_entropy"] == 4
    assert torch.equal(all_weights(resumed), all_weights(whole))


def test_the_patch_survives_accelerates_mixed_precision_wrapper(device, tmp_path):
    patched = treadle.patch(make_model(device=device))
    trainer = run_trainer(patched, tmp_path, device, bf16=True)
    model = trainer.accelerator.unwrap_model(patched, keep_fp32_wrapper=False).train()
    ids = make_ids(device)
    assert model(ids, labels=ids).logits is None
    assert treadle.unpatch(model)(ids, labels=ids).logits is not None


@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Gemma2"])
def test_torch_compile_traces_the_whole_model(family, device):
    torch.compiler.reset()
    stock, patched = make_pair(family, device)
    patched.compile(fullgraph=True, backend="aot_eager")
    with counted_calls() as counts:
        assert assert_trains_alike(patched, stock, make_ids(device), use_cache=False).logits is None
    assert counts["add_rms_norm_backward"] == LAYERS

    ids = make_ids(device, length=1)
    with torch.no_grad():
        assert_near(patched.eval()(ids).logits, stock.eval()(ids).logits)


def test_a_layer_keeps_only_what_its_backward_needs():
    def saved_values_per_token(layers):
        patched = treadle.patch(make_model())
        patched.config.num_hidden_layers = layers
        weights = {parameter.untyped_storage().data_ptr() for parameter in patched.parameters()}
        saved = {}

        def record(tensor):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in weights:
                saved[storage.data_ptr()] = storage
            return tensor

        ids = make_ids()
        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            patched(ids, labels=ids, use_cache=False)
        return sum(storage.nbytes() for storage in saved.values()) / 4 / ids.numel()

    hidden, query, key, gate, heads = 32, 64, 32, 48, 4
    # Each norm's input and output; q and k before and after the rotation, v, the attention's
    # output; gate and up, but not their product; a statistic for each norm and head.
    expected = 4 * hidden + 3 * query + 3 * key + 2 * gate + 2 + heads
    assert saved_values_per_token(2) - saved_values_per_token(1) == pytest.approx(expected)
