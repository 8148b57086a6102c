"""Every type of language model in transformers, patched, beside its stock twin.

Run as a program, this writes docs/model-table.md.
"""

import copy
import functools
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import transformers
from every_model import build, listed_classes, make_image, make_inputs, model_classes
from tiny_models import any_attention, assert_near, counted_calls

import treadle

PAGE = Path(__file__).parents[2] / "docs" / "model-table.md"
COLUMNS = {
    "Norms": ("rms_norm", "add_rms_norm", "gated_rms_norm"),
    "Gates": ("swiglu", "geglu", "silu_and_mul", "gelu_and_mul", "experts"),
    "Experts": ("experts",),
    "Rotations": ("apply_rotary", "qk_norm_rotary"),
    "Attention": ("attention",),
    "Delta rule": ("gated_delta_rule",),
    "Loss": ("linear_cross_entropy",),
}
# These must get all that they have, and those with a vision tower must be tried with an image.
CURRENT_TEXT = """qwen3_moe qwen3_next qwen3_5_text qwen3_5_moe_text gpt_oss deepseek_v3 glm4
    glm4_moe llama4_text gemma gemma2 gemma3_text gemma3n_text gemma4_text mixtral ministral
    ministral3 phi3 olmo2 olmo3 granite smollm3""".split()  # noqa: SIM905
CURRENT_VISION = """qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 llama4 paligemma gemma3 gemma4 mistral3
    llava""".split()  # noqa: SIM905
CURRENT_EXPERTS = """qwen3_moe qwen3_next qwen3_5_moe_text qwen3_vl_moe gpt_oss deepseek_v3 glm4_moe
    mixtral""".split()  # noqa: SIM905
CURRENT_HYBRIDS = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_5")


@dataclass
class Outcome:
    # Why the stock model could not be built or run.
    obstacle: str = ""
    # How the patched one differed.
    error: Exception | None = None
    has_rms_norm: bool = False
    has_seen_image: bool = False
    columns: set = field(default_factory=set)
    warnings: list = field(default_factory=list)


def image_features(model):
    arguments = {name: each.to(model.device) for name, each in make_image(model).items()}
    if model.config.model_type == "llama4":  # Older releases have no default.
        arguments["vision_feature_select_strategy"] = "default"
    output = model.get_image_features(**arguments, return_dict=True)
    features = output.last_hidden_state if output.pooler_output is None else output.pooler_output
    return torch.cat([each.flatten() for each in features])


def train(model, with_image):
    """One backward pass. Returns the loss, and the logits of a call without labels."""
    torch.manual_seed(0)
    model.zero_grad()
    inputs = make_inputs(model)
    loss = model(**inputs).loss
    if loss is None or not loss.isfinite():
        raise ValueError("it gives no finite loss")
    (loss + image_features(model).sin().mean() if with_image else loss).backward()
    if not model.config.is_encoder_decoder:
        del inputs["labels"]
    with torch.no_grad():
        return loss.detach(), model(**inputs).logits


def can_see_image(model):
    try:
        with torch.no_grad():
            return bool(image_features(model).isfinite().all())
    except Exception:  # It has no tower, or one that takes its images in yet another way.
        return False


def assert_gradients_agree(model, stock):
    """Each against its own size, but for those that are zero except for rounding."""
    expected = {name: p.grad for name, p in stock.named_parameters() if p.grad is not None}
    actual = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert expected and actual.keys() == expected.keys()
    noise = 1e-6 * torch.stack([each.norm() for each in expected.values()]).norm()
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() <= 2e-4 * gradient.norm() + noise, name


def compare(name, device="cpu", **settings):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            stock = build(name, **settings).to(device)
            model = copy.deepcopy(stock)
            with_image = can_see_image(stock)
            expected = train(stock, with_image)
        except Exception as error:
            cause = " ".join(str(error.__cause__ or error).split())
            return Outcome(obstacle=re.split(r"(?<=\w\w)\. |, but", cause)[0][:110].rstrip("."))
        norms = (type(each).__name__ for each in stock.modules())
        outcome = Outcome(
            has_rms_norm=any("RMSNorm" in n for n in norms), has_seen_image=with_image
        )
        try:
            with any_attention(device), counted_calls() as counts:
                actual = train(treadle.patch(model), with_image)
            assert_near(actual[0], expected[0])
            assert_near(actual[1], expected[1], 1e-4)
            assert_gradients_agree(model, stock)
        except Exception as error:
            outcome.error = error
    outcome.columns = {column for column, ops in COLUMNS.items() if any(map(counts.get, ops))}
    outcome.warnings = [str(w.message) for w in caught if "treadle.patch" in str(w.message)]
    return outcome


outcome_of = functools.cache(compare)


def outcomes():
    return {(model_type, name): outcome_of(name) for model_type, name in model_classes()}


def check(outcome):
    if outcome.error is not None:
        raise outcome.error
    if "Loss" not in outcome.columns:
        assert outcome.warnings, "the loss stayed stock without a warning"


@pytest.mark.parametrize("name", [name for _, name in model_classes()])
def test_the_loss_logits_and_gradients_are_the_stock_ones(name):
    outcome = outcome_of(name)
    if not outcome.obstacle:
        check(outcome)
    elif is_the_pages_release():
        assert name in PAGE.read_text().partition("## Not built")[2], outcome.obstacle
    else:
        pytest.skip(outcome.obstacle)


@pytest.mark.parametrize("model_type", CURRENT_TEXT + CURRENT_VISION)
def test_a_current_model_runs_on_all_our_operators(model_type, device):
    name = dict(listed_classes())[model_type]
    outcome = outcome_of(name) if device == "cpu" else compare(name, device)
    assert not outcome.obstacle
    check(outcome)
    # PaliGemma's attention to its prefix is not causal.
    expected = set(COLUMNS) - ({"Attention"} if model_type == "paligemma" else set())
    # On a GPU, our experts and our delta rule are tuned only for 16 bits.
    if device != "cpu" or model_type not in CURRENT_EXPERTS:
        expected.remove("Experts")
    if device != "cpu" or model_type not in CURRENT_HYBRIDS:
        expected.remove("Delta rule")
    assert outcome.columns == expected and not outcome.warnings
    assert outcome.has_seen_image == (model_type in CURRENT_VISION)


def served_types(results):
    """Those with an RMS norm that run our norms and our loss, and all with an RMS norm."""
    normed = {key: each for key, each in results.items() if each.has_rms_norm}
    types = {model_type for model_type, _ in normed}
    missed = {key[0] for key, each in normed.items() if not {"Norms", "Loss"} <= each.columns}
    return types - missed, types


def test_most_types_with_an_rms_norm_run_our_norms_and_our_loss():
    served, types = served_types(outcomes())
    assert len(types) >= 100
    assert len(served) >= 0.8 * len(types), sorted(types - served)


def is_the_pages_release():
    return f"transformers {transformers.__version__}," in PAGE.read_text()


TEMPLATE = """\
# Models

For each causal and image-text class of transformers {release}, a test builds a random model of
about two layers and [patches](models.md) it. In f32 on the CPU, its loss, logits and gradients must
equal the stock ones. A mark means that at least one such operator of ours ran, and
`treadle.report(model)` has the details. Gates are those of MLPs and of experts, and Experts marks
the [whole blocks](experts.md#in-a-model). Delta rule marks
the [linear attentions](models.md#linear-attention), and Image the vision towers that ran too.
The batch is padded, and a policy names our attention, which by default
runs [only where it is tuned](models.md#attention).

{built} of {classes} classes could be built. Of the {types} types that have an RMS norm,
{served} run our norms and our loss.
`python tests/python/test_patch_every_model.py` writes this page.

| Type | Class | Norms | Gates | Experts | Rotations | Attention | Delta rule | Loss | Image |
|---|---|---|---|---|---|---|---|---|---|
{rows}

## Not built

The test could not shrink these, or could not train the stock model on its inputs. `patch` treats
them as any other model, but that is not tested.

{unbuilt}
"""


def page(results):
    served, types = served_types(results)
    rows, unbuilt = [], []
    for (model_type, name), each in results.items():
        marks = [*(column in each.columns for column in COLUMNS), each.has_seen_image]
        if each.obstacle:
            unbuilt.append(f"- {name}")
        else:
            cells = [model_type, name, *("✓" if mark else "-" for mark in marks)]
            rows.append(f"| {' | '.join(cells)} |")
    return TEMPLATE.format(
        release=transformers.__version__,
        built=len(rows),
        classes=len(results),
        types=len(types),
        served=len(served),
        rows="\n".join(rows),
        unbuilt="\n".join(unbuilt),
    )


def test_the_page_is_current():
    if not is_the_pages_release():
        pytest.skip("the page is of another release of transformers")
    assert PAGE.read_text() == page(outcomes()), f"run {__file__}"


if __name__ == "__main__":
    for (_, name), outcome in outcomes().items():
        if outcome.obstacle:
            print(f"{name} was not built: {outcome.obstacle}")
        else:
            check(outcome)
    PAGE.write_text(page(outcomes()))
