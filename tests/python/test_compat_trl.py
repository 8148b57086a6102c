"""Our trainers give the losses, metrics and weights of TRL's own."""

import contextlib
import copy
import functools
import inspect
import math

import pytest
import torch
from fp8_checks import allow_fp8
from gloo_ranks import WORLD_SIZE, check_on_each_rank
from tiny_models import LAYERS, VOCAB, assert_near, counted_calls, make_ids, make_model, make_other
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import treadle

trl = pytest.importorskip("trl", minversion="1.20")

import datasets  # noqa: E402
import peft  # noqa: E402
from tiny_trainers import (  # noqa: E402
    STEPS,
    assert_runs_as_stock,
    make_dataset,
    make_trainer,
    reloaded,
    run,
    weights_of,
)

import treadle.compat.trl as ours  # noqa: E402
from treadle.compat._trl_kernel import Kernel  # noqa: E402

KINDS = ("SFT", "DPO", "GRPO")
PROMPT_TUNING = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
STOCK_KERNEL = trl.trainer.utils._ChunkedLogProbFunction

pytestmark = pytest.mark.filterwarnings("error:TRL's own kernel", "error:.*runs without Treadle")


def lora(**settings):
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", **settings})
    return {"peft_config": config}


def assert_served(counts, kind):
    """The policy and any reference made one call for each batch."""
    models = 1 if kind == "SFT" else 2
    evaluated_batches = 2 if kind == "GRPO" else 1
    assert counts["linear_log_probs"] == models * (STEPS + evaluated_batches)
    assert counts["linear_log_probs_backward"] == STEPS


def logged(logs, name):
    return [value for (_, key), value in logs.items() if key == name]


@pytest.mark.parametrize(
    ("kind", "metrics"),
    [
        ("SFT", ["loss", "entropy", "mean_token_accuracy", "eval_mean_token_accuracy"]),
        ("DPO", ["loss", "entropy", "mean_token_accuracy", "rewards/margins", "logits/chosen"]),
        ("GRPO", ["loss", "entropy", "kl", "reward", "eval_reward"]),
    ],
)
def test_a_trainer_runs_as_stock(kind, metrics, device, tmp_path):
    logs, counts = assert_runs_as_stock(kind, make_model(), tmp_path, use_cpu=device == "cpu")
    assert_served(counts, kind)
    assert counts["qk_norm_rotary"]
    assert [name for name in metrics if not any(logged(logs, name))] == []


@pytest.mark.parametrize("kind", KINDS)
def test_lora_with_accumulation_and_checkpointing(kind, device, tmp_path):
    _, counts = assert_runs_as_stock(
        kind,
        make_model(),
        tmp_path,
        given=lora(),
        use_cpu=device == "cpu",
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
    )
    assert counts["linear_log_probs_backward"] == 2 * STEPS


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("SFT", {"packing": True, "max_length": 16, "per_device_train_batch_size": 2}),
        ("SFT", {"padding_free": True, "max_length": None}),
        ("SFT", {"loss_type": "dft"}),
        ("SFT", {"given": lora(modules_to_save=["lm_head"])}),
        ("SFT", {"given": {"peft_config": PROMPT_TUNING}}),
        ("DPO", {"loss_type": ["ipo", "sft"], "ld_alpha": 0.5}),
        ("DPO", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
        ("GRPO", {"temperature": 0.6, "top_entropy_quantile": 0.5, "entropy_coef": 0.3}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_options(kind, settings, tmp_path):
    _, counts = assert_runs_as_stock(kind, make_model("Llama"), tmp_path, **settings)
    assert_served(counts, kind)
    assert counts["attention_backward"]


def test_grpo_scores_old_completions_again(tmp_path):
    logs, counts = assert_runs_as_stock("GRPO", make_model(), tmp_path, num_iterations=2, beta=0.0)
    # The old policy scores the one batch of training, and the two of the evaluation.
    assert counts["linear_log_probs"] == (STEPS + 1) + (2 + 2)
    assert any(logged(logs, "clip_ratio/region_mean"))


def test_precomputed_reference(tmp_path):
    # With the policy as its own reference, the first rewards' signs would be those of rounding.
    settings = {"given": {"ref_model": make_model("Llama")}, "precompute_ref_log_probs": True}
    _, counts = assert_runs_as_stock("DPO", make_model(), tmp_path, **settings)
    assert counts["linear_log_probs"] == STEPS + 1


@pytest.mark.parametrize("kind", KINDS)
def test_the_routers_auxiliary_loss(kind, tmp_path):
    model = make_other("Mixtral", num_local_experts=4, router_aux_loss_coef=0.5)
    logs, counts = assert_runs_as_stock(kind, model, tmp_path)
    assert_served(counts, kind)
    assert min(logged(logs, "aux_loss")) > 0


@pytest.mark.filterwarnings("ignore:treadle.patch")
@pytest.mark.parametrize(
    ("kind", "build"),
    [
        pytest.param("SFT", lambda: make_model("Gemma2"), id="cap"),
        pytest.param("DPO", lambda: make_other("Granite", logits_scaling=0.4), id="scale"),
        pytest.param("DPO", lambda: make_other("Phi"), id="bias"),
    ],
)
def test_heads(kind, build, tmp_path):
    _, counts = assert_runs_as_stock(kind, build(), tmp_path)
    assert_served(counts, kind)


def make_scorers(model, tmp_path, kind="GRPO", **settings):
    """Our trainer's model and the stock one's."""
    return [make_trainer(each, kind, model, tmp_path, **settings).model for each in (ours, trl)]


def assert_score_alike(models, ids, tolerance=1e-5, **inputs):
    """Compares one call of TRL's head and its gradients, and returns our calls."""
    with counted_calls() as counts:
        outputs = [each(ids, **{"labels": ids, **inputs}, fused_lm_head=True) for each in models]
        for output in outputs:
            (output.loss + output.entropy.mean()).backward()
    assert outputs[0].keys() == outputs[1].keys()
    for name, value in outputs[1].items():
        torch.testing.assert_close(outputs[0][name], value, rtol=tolerance, atol=tolerance)
    for actual, expected in zip(*(each.lm_head.parameters() for each in models), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad, rtol=tolerance, atol=tolerance)
    return counts


@pytest.mark.filterwarnings("ignore:treadle.patch")
def test_bias_scale_cap_and_temperature_together(device, tmp_path):
    model = make_other("Phi", logit_scale=2.5, final_logit_softcapping=3.0)
    models = make_scorers(model, tmp_path, temperature=0.7, use_cpu=device == "cpu")
    assert assert_score_alike(models, make_ids(device))["linear_log_probs"] == 1


@pytest.mark.skipif(
    "vocab_size" not in inspect.signature(STOCK_KERNEL.forward).parameters,
    reason="TRL scores every row of a padded head before 1.21",
)
@pytest.mark.filterwarnings("ignore:treadle.patch")
@pytest.mark.parametrize("cap", [None, 3.0])
def test_the_padding_of_a_head_is_not_scored(cap, device, tmp_path):
    unpadded = VOCAB // 2
    model = make_other("Phi", unpadded_vocab_size=unpadded, final_logit_softcapping=cap)
    models = make_scorers(model, tmp_path, "DPO", use_cpu=device == "cpu")
    with pytest.warns(UserWarning, match="runs after") if cap else contextlib.nullcontext():
        assert assert_score_alike(models, make_ids(device) % unpadded)["linear_log_probs"] == 1
    assert not models[0].lm_head.weight.grad[unpadded:].any()


def test_a_batch_with_no_label(device, tmp_path):
    models = make_scorers(make_model(), tmp_path, "DPO", use_cpu=device == "cpu")
    ids = make_ids(device)
    assert_score_alike(models, ids, labels=torch.full_like(ids, -100))


def test_ignored_tokens_are_not_scored(tmp_path, monkeypatch):
    model = make_trainer(ours, "SFT", make_model(), tmp_path).model
    seen, operator = [], treadle.linear_log_probs

    def spy(hidden, *args, **kwargs):
        seen.append(len(hidden))
        return operator(hidden, *args, **kwargs)

    monkeypatch.setattr(treadle, "linear_log_probs", spy)
    labels = torch.tensor([[-100, -100, 5, -100, 7]])
    model(make_ids(batch=1, length=5), labels=labels, fused_lm_head=True)
    assert seen == [2]


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        pytest.param(torch.float32, {"bf16": True}, id="autocast"),
        pytest.param(torch.bfloat16, {"cast_lm_head_to_fp32": True}, id="f32-head"),
    ],
)
def test_16_bits_are_as_near_to_f32_as_stock(dtype, settings, device, tmp_path):
    ids, model = make_ids(device, length=32), make_model().bfloat16().to(dtype)
    place = {"use_cpu": device == "cpu"}
    exact = make_trainer(trl, "GRPO", copy.deepcopy(model).float(), tmp_path, **place).model
    expected = exact(ids, labels=ids, fused_lm_head=True)
    expected.loss.backward()
    errors = []
    for each in make_scorers(model, tmp_path, **place, **settings):
        with torch.autocast(device, torch.bfloat16):
            output = each(ids, labels=ids, fused_lm_head=True)
        output.loss.backward()
        pairs = [
            (output.log_probs, expected.log_probs),
            (each.lm_head.weight.grad, exact.lm_head.weight.grad),
        ]
        assert all(actual.dtype == torch.float32 for actual, _ in pairs)
        errors.append(torch.stack([(actual - wanted).norm() for actual, wanted in pairs]))
    assert (errors[0] <= 2 * errors[1]).all()


def untrained_losses(trainer):
    logs, _, counts = run(trainer)
    assert counts["linear_log_probs"] and counts["qk_norm_rotary"]
    return logged(logs, "loss") + logged(logs, "eval_loss")


def make_untrained(library, folder, device="cpu", **settings):
    # One batch holds the whole set, so that a precomputed row has the same padding.
    settings |= {"per_device_train_batch_size": 8, "learning_rate": 0.0, "bf16": True}
    model = make_model(dtype=torch.bfloat16)
    return make_trainer(library, "DPO", model, folder, use_cpu=device == "cpu", **settings)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(dict, id="loaded"),
        pytest.param(lambda: {"gradient_checkpointing": True}, id="checkpointed"),
        pytest.param(
            lambda: {"given": {"ref_model": make_model(dtype=torch.bfloat16)}}, id="given"
        ),
        pytest.param(lambda: {"precompute_ref_log_probs": True}, id="precomputed"),
        pytest.param(lambda: {"given": lora()}, id="disabled-adapter"),
        pytest.param(
            lambda: {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 1},
            id="synchronised",
        ),
    ],
)
def test_untrained_dpo_in_bf16_has_a_loss_of_log_2(settings, device, tmp_path):
    losses = untrained_losses(make_untrained(ours, tmp_path, device, **settings()))
    assert losses == pytest.approx([math.log(2)] * (STEPS + 1), abs=1e-6)


def test_a_policy_in_fp8_stays_so_and_gets_a_reference_in_fp8(tmp_path):
    with allow_fp8("cpu"):
        model = treadle.patch(reloaded(make_model(), tmp_path / "model"), fp8=True)
        trainer = make_trainer(ours, "DPO", model, tmp_path)
        with counted_calls() as counts:
            assert trainer.evaluate()["eval_loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert counts["linear_fp8"] == 2 * 4 * LAYERS


def test_a_patched_policy_under_trls_own_dpo_is_off(tmp_path):
    """The test above can fail: this model rounds differently when it is patched."""
    trainer = make_untrained(trl, tmp_path)
    treadle.patch(trainer.model)
    assert abs(trainer.evaluate()["eval_loss"] - math.log(2)) > 1e-5


def test_the_stock_models_cached_reference_is_not_used(tmp_path):
    make_dataset("DPO").save_to_disk(tmp_path / "data")

    def precompute(library):
        given = {"train_dataset": datasets.load_from_disk(tmp_path / "data")}
        with counted_calls() as counts:
            trainer = make_untrained(library, tmp_path, given=given, precompute_ref_log_probs=True)
        return list(trainer.train_dataset["ref_chosen_logps"]), counts["linear_log_probs"]

    (stock, _), (first, calls), (second, later_calls) = map(precompute, (trl, ours, ours))
    assert stock != first == second
    assert later_calls < calls


@pytest.mark.parametrize(
    ("family", "settings", "missing"),
    [("Gemma2", {}, "mean_logits"), ("Qwen3", {"use_weighting": True}, "log_sum_sq_probs")],
)
def test_trl_adds_what_the_operator_lacks(family, settings, missing, tmp_path):
    with pytest.warns(UserWarning, match=f"runs after .* for {missing}:") as caught:
        _, counts = assert_runs_as_stock("DPO", make_model(family), tmp_path, **settings)
    assert_served(counts, "DPO")
    assert sum("TRL's own kernel" in str(each.message) for each in caught) == 1


def test_losses_that_need_the_logits_get_them(tmp_path):
    def first_logit(outputs, labels, num_items_in_batch):
        return outputs.logits[..., 0].square().mean()

    for settings in (
        {"label_smoothing_factor": 0.1},
        {"given": {"compute_loss_func": first_logit}},
    ):
        _, counts = assert_runs_as_stock("SFT", make_model(), tmp_path, **settings)
        assert (counts["linear_log_probs"], counts["linear_log_probs_backward"]) == (STEPS + 1, 0)


@pytest.mark.filterwarnings("ignore:treadle.patch")
@pytest.mark.parametrize("cause", ["support_ids", "score_ids", "scale", "float64", "ZeRO-3"])
def test_a_call_that_is_not_served_runs_trls_kernel(cause, tmp_path):
    model = make_other("Cohere", logit_scale=-1.0) if cause == "scale" else make_model()
    models = make_scorers(model.double() if cause == "float64" else model, tmp_path)
    if cause == "ZeRO-3":
        models[0].lm_head.weight.ds_status = "available"
    ids = make_ids()
    inputs = {cause: torch.stack([ids, ids - 1], -1)} if cause.endswith("_ids") else {}
    with pytest.warns(UserWarning, match=f"runs in place of .*{cause}"):
        assert not assert_score_alike(models, ids, **inputs)["linear_log_probs"]


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_on_the_head_is_refused(kind, tmp_path):
    given = lora(target_modules=["lm_head"])
    with pytest.raises(ValueError, match="adapter to `lm_head` is not supported"):
        make_trainer(ours, kind, make_model("Llama"), tmp_path, given=given)


def with_a_shift(default):
    """TRL's kernel, with one more argument, which it adds to the log-probabilities."""
    signature = inspect.signature(STOCK_KERNEL.forward)
    count = len(signature.parameters) - 1

    class Shifted(STOCK_KERNEL):
        @staticmethod
        def forward(ctx, *args):
            log_probs, *rest = STOCK_KERNEL.forward(ctx, *args[:count])
            return log_probs + sum(args[count:]), *rest

    shift = inspect.Parameter("shift", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)
    Shifted.forward.__signature__ = signature.replace(
        parameters=[*signature.parameters.values(), shift]
    )
    return Shifted, count


def test_a_later_option_is_served_until_it_is_given(tmp_path, monkeypatch):
    shifted, count = with_a_shift(None)
    monkeypatch.setattr("trl.trainer.utils._ChunkedLogProbFunction", shifted)
    assert_served(run(make_trainer(ours, "SFT", make_model(), tmp_path))[2], "SFT")

    generator = torch.Generator().manual_seed(0)
    hidden, weight = torch.randn(2, 5, 4, generator=generator)
    arguments = (hidden, weight, None, torch.arange(5), 1.0, 2, None, 1.0, ())
    arguments += (None,) * (count - len(arguments))
    with pytest.warns(UserWarning, match="runs in place of .*the call has shift"):
        actual = Kernel(shifted).apply(*arguments, 2.0)[0]
    assert_near(actual, (hidden @ weight.T).log_softmax(-1).diagonal() + 2)


class EntropyInBits(STOCK_KERNEL):
    @staticmethod
    @functools.wraps(STOCK_KERNEL.forward)
    def forward(ctx, *args):
        log_probs, entropy, *rest = STOCK_KERNEL.forward(ctx, *args)
        return log_probs, entropy / math.log(2), *rest


class HalvedGradient(STOCK_KERNEL):
    @staticmethod
    def backward(ctx, grad, *rest):
        return STOCK_KERNEL.backward(ctx, grad / 2, *rest)


def wrapped(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("trl.SFTTrainer.__init__", wrapped(trl.SFTTrainer.__init__), "does not call"),
        (
            "trl.trainer.sft_trainer.add_fused_lm_head",
            wrapped(trl.trainer.utils.add_fused_lm_head),
            "is not that of",
        ),
        ("trl.trainer.utils._ChunkedLogProbFunction", with_a_shift(0.0)[0], "does not compute"),
        ("trl.trainer.utils._ChunkedLogProbFunction", EntropyInBits, "does not compute"),
        ("trl.trainer.utils._ChunkedLogProbFunction", HalvedGradient, "does not compute"),
    ],
)
def test_a_changed_trl_runs_as_it_is(name, value, message, tmp_path, monkeypatch):
    monkeypatch.setattr(name, value)
    with pytest.warns(UserWarning, match=f"SFTTrainer .* runs without Treadle: .*{message}"):
        trainer = make_trainer(ours, "SFT", make_model(), tmp_path, max_steps=1)
    assert not run(trainer)[2]


def test_a_subclass_of_trls_trainer_is_served_when_it_comes_first(tmp_path):
    class Theirs(trl.SFTTrainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.is_theirs = True

    class Library:
        class SFTTrainer(Theirs, ours.SFTTrainer):
            pass

    trainer = make_trainer(Library, "SFT", make_model(), tmp_path)
    assert trainer.is_theirs
    assert_served(run(trainer)[2], "SFT")


def test_the_model_is_an_ordinary_one_afterwards(tmp_path):
    model, stock = make_scorers(make_model(), tmp_path, "SFT")
    ids = make_ids()
    expected = stock(ids, labels=ids).logits
    assert_near(model.train()(ids, labels=ids).logits, expected)
    with counted_calls() as counts:
        assert_near(treadle.unpatch(model)(ids).logits, expected)
    assert not counts["qk_norm_rotary"]


def test_dpo_goes_on_from_sfts_model(tmp_path):
    losses = []
    for library in (trl, ours):
        first = make_trainer(library, "SFT", make_model(), tmp_path)
        first.train()
        logs, _, counts = run(make_trainer(library, "DPO", first.model, tmp_path))
        losses.append(logged(logs, "loss"))
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    assert_served(counts, "DPO")


def test_a_run_resumes_from_its_checkpoint(tmp_path):
    whole, resumed = (
        make_trainer(ours, "DPO", make_model(), tmp_path, save_strategy="steps", save_steps=1)
        for _ in range(2)
    )
    whole.train()
    with counted_calls() as counts:
        resumed.train(resume_from_checkpoint=str(tmp_path / "output" / "checkpoint-1"))
    assert counts["linear_log_probs_backward"] == STEPS - 1
    assert torch.equal(weights_of(resumed), weights_of(whole))


def test_torch_compile(tmp_path):
    model, stock = make_scorers(make_model(), tmp_path, "DPO")
    torch.compiler.reset()
    model.compile(backend="eager")
    counts = assert_score_alike((model, stock), make_ids())
    assert counts["linear_log_probs"] == counts["linear_log_probs_backward"] == 1


def check_on_rank(rank, folder):
    for kind in KINDS:
        logs, counts = assert_runs_as_stock(kind, make_model(), folder, ddp_backend="gloo")
        assert counts["linear_log_probs_backward"] == STEPS
        # One process would take two steps for the eight rows.
        assert kind == "GRPO" or logged(logs, "epoch")[0] == 1

    # FSDP2 makes the head's weight a DTensor, which TRL gathers.
    mesh = init_device_mesh("cpu", (WORLD_SIZE,))
    models = make_scorers(make_model("Llama"), folder, ddp_backend="gloo")
    for model in models:
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    assert assert_score_alike(models, make_ids())["linear_log_probs_backward"] == 1


def test_ddp_and_fsdp2(tmp_path):
    check_on_each_rank(check_on_rank, tmp_path)
