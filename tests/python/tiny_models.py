"""Small random transformers models, and comparisons of a patched one with its stock twin."""

import collections
import contextlib
import copy
import importlib
import inspect

import pytest
import torch
import transformers

import treadle

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2", "Gemma3")
VOCAB = 96
LAYERS = 2

# Windows shorter than the inputs, and caps low enough to bend the logits.
_SETTINGS = {
    "Llama": {"attention_bias": True, "mlp_bias": True},
    "Mistral": {"sliding_window": 4},
    "Qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "Qwen3": {"tie_word_embeddings": True},
    "Gemma2": {
        "sliding_window": 4,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 2.0,
        "attn_implementation": "eager",
    },
    "Gemma3": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
}


def make_model(family="Qwen3", device="cpu", dtype=torch.float32, **settings):
    cls = getattr(transformers, f"{family}ForCausalLM")
    sizes = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 48, "head_dim": 16}
    config = cls.config_class(
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        bos_token_id=None,
        eos_token_id=None,
        pad_token_id=0,
        **{**sizes, **_SETTINGS[family], **settings},
    )
    torch.manual_seed(0)
    model = cls(config)
    # Stock norms and biases start as ones or zeros, which would hide a mix-up between them.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.to(device, dtype)


def make_other(family, **settings):
    """One layer of a family that is not among FAMILIES."""
    cls = getattr(transformers, f"{family}ForCausalLM")
    config = cls.config_class(
        vocab_size=VOCAB,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        bos_token_id=None,
        eos_token_id=1,
        pad_token_id=0,
        initializer_range=0.1,
        **settings,
    )
    model = cls(config)
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias, mean=1)
    return model


def make_pair(*args, **kwargs):
    stock = make_model(*args, **kwargs)
    return stock, treadle.patch(copy.deepcopy(stock))


def make_ids(device="cpu", batch=2, length=9):
    """By default more rows than our streaming products take."""
    return torch.randint(1, VOCAB, (batch, length)).to(device)


def cache_keyword(model):
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def row_of(model, name):
    (row,) = (row for row in treadle.report(model).rows if row.name == name)
    return row


@contextlib.contextmanager
def counted_calls():
    """Gives the number of calls of each operator, once the block has ended."""
    counts = collections.Counter()
    treadle.reset_call_counts()
    yield counts
    for (operator, _, _), count in treadle.call_counts().items():
        counts[operator] += count


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_near(actual, expected, tolerance=1e-5):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert relative_error(actual, expected) <= tolerance


def assert_same_gradients(model, stock, tolerance=1e-4):
    actual, expected = (
        {name: each.grad for name, each in side.named_parameters() if each.grad is not None}
        for side in (model, stock)
    )
    assert expected and actual.keys() == expected.keys()
    for name, gradient in expected.items():
        assert actual[name].dtype == gradient.dtype, name
        assert relative_error(actual[name], gradient) <= tolerance, name


def assert_trains_alike(model, stock, ids, **kwargs):
    """Compares one backward pass, and returns the patched model's output."""
    outputs = [each.train()(input_ids=ids, **{"labels": ids, **kwargs}) for each in (model, stock)]
    for output in outputs:
        output.loss.backward()
    assert_near(outputs[0].loss, outputs[1].loss)
    assert_same_gradients(model, stock)
    return outputs[0]


def attention_orders(device):
    """Under these, patched models run our attention even where it is slow, as in f32."""
    order = "native|reference" if device == "cpu" else "native"
    return {"attention": order, "attention_backward": order}


def any_attention(device="cpu"):
    return treadle.policy(per_op=attention_orders(device))


def fuse_at_any_size(monkeypatch):
    """Patched models then call the fused products on every device, as on Hopper they do."""
    for module in (
        "_patch.fused_mlp",
        "_patch.halves",
        "_patch.lora_projections",
        "_patch.projections",
        "_torch.gated_projection",
    ):
        monkeypatch.setattr(
            importlib.import_module(f"treadle.{module}"), "fuses", lambda *_, **__: True
        )
    monkeypatch.setattr("treadle._torch.fused_products.prefers_linear_sum", lambda *_: True)
    monkeypatch.setattr("treadle._patch.halves._product_can_add", lambda _: True)


def assert_two_tokens_have_the_bits_of_a_batch(model, device):
    ids = make_ids(device, batch=9, length=40)
    with treadle.policy(batch_invariant=True):
        whole = model(ids).logits
        with torch.no_grad():
            assert torch.equal(model(ids[3:4, :2]).logits, whole[3:4, :2])


def skip_without_hopper(op="linear"):
    if "hopper" not in treadle.providers(op, "cuda"):
        pytest.skip("needs a Hopper GPU")
