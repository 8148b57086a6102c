"""The forms that the patch knows, and the fingerprints of their spellings in transformers."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace
from typing import ClassVar

# What a config may call SiLU.
SILU_NAMES = ("silu", "swish")


class Role(enum.Enum):
    NORM = "norm"
    MLP = "MLP"
    EXPERTS = "experts"
    ROUTER = "router"
    BLOCK = "block of experts"
    ROTATION = "rotation"
    ATTENTION = "attention"
    LINEAR_ATTENTION = "linear attention"
    LAYER = "decoder layer"
    TRUNK = "trunk"
    HEAD = "head"
    ADAPTER = "adapter"
    PROJECTION = "projection"


class Layout(enum.Enum):
    """Where a table of cosines or sines holds each pair's value twice."""

    HALVES = "at i and i + R/2"
    PAIRS = "at 2i and 2i + 1"


@dataclass(frozen=True)
class Form:
    role: ClassVar[Role]
    # Whether the names of its attributes and parameters belong to the fingerprint.
    has_fixed_names: ClassVar[bool] = False
    # Whether it is a module's function, and not a class's method.
    is_function: ClassVar[bool] = False


@dataclass(frozen=True)
class Norm(Form):
    """Slots: `eps`, `weight`, `has_weight`, and `unless`, which must be unset."""

    role = Role.NORM
    weight_offset: float = 0.0
    # It rounds to the input's dtype first, and the product with the weight may widen the result.
    rounds_first: bool = False
    # With a weight of another dtype, it rounds in a way that we do not.
    needs_one_dtype: bool = False


@dataclass(frozen=True)
class GatedNorm(Form):
    """`norm(x) * activation(gate)`. Slots: `eps`, `weight` and `activation`, a name."""

    role = Role.NORM


@dataclass(frozen=True)
class TorchNorm(Form):
    role = Role.NORM


@dataclass(frozen=True)
class Mlp(Form):
    """`down(act(gate(x)) * up(x))`.

    Slots: `gate` and `up`, or `gate_up`; `down`; `act`, or else it is SiLU; `swiglu`'s `limit` and
    `alpha`; and `unless`, which must be unset.
    """

    role = Role.MLP
    up_offset: float = 0.0


@dataclass(frozen=True)
class ExpertGate(Form):
    """The activation between the experts' two products. Slots: `act`, `limit` and `alpha`."""

    role = Role.EXPERTS
    up_offset: float = 0.0
    interleaved: bool = False


@dataclass(frozen=True)
class Router(Form):
    """Returns the logits of a linear layer, and the weights and ids that `route` makes of them.

    Slots: `width`, to which it flattens its input; `weight` and `linear_bias`; and `route`'s own
    `top_k`, `renormalize`, `bias`, `groups`, `top_groups` and `scale`.
    """

    role = Role.ROUTER
    score: str = "softmax"
    has_float32_logits: bool = False
    # To the dtype of the logits.
    rounds_weights: bool = True


@dataclass(frozen=True)
class Rotation(Form):
    role = Role.ROTATION
    has_fixed_names = True
    is_function = True
    # Its arguments and their shapes: a key of `rotations.CALLS`.
    call: str = "pair"
    # Our operators read each value once, so they equal it only on tables of this layout.
    layout: Layout | None = Layout.HALVES
    interleaved: bool = False
    is_partial: bool = False
    # Otherwise f32 tables widen the result.
    keeps_dtype: bool = False


@dataclass(frozen=True)
class Attention(Form):
    """Llama's, with these differences."""

    role = Role.ATTENTION
    has_fixed_names = True
    # The axis that holds the heads when queries and keys go through their norms, if they do.
    qk_norm_head_axis: int | None = None
    # Keywords of the attention function, each with the attribute that holds its value.
    options: tuple[tuple[str, str], ...] = ()
    window_in_config: bool = False
    cache_takes_kwargs: bool = False


@dataclass(frozen=True)
class GatedAttention(Attention):
    """`q_proj` gives a gate after each head's query, whose sigmoid multiplies the head's result."""


@dataclass(frozen=True)
class GatedDelta(Form):
    """A linear attention: `causal_conv1d` with SiLU, and `gated_delta_rule` on unit keys."""

    role = Role.LINEAR_ATTENTION
    has_fixed_names = True
    # The linear layers that give the queries, keys and values, together or apart, then the norm's
    # gate, then the logits of beta and of the decay. Two layers give all these by key head.
    inputs: tuple[str, ...] = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
    norm: str = "norm"
    output: str = "out_proj"
    # The attribute that says whether beta goes up to 2.
    doubles_beta: str | None = None


@dataclass(frozen=True)
class GatedSharedExpert(Form):
    """`experts(x) + sigmoid(shared_gate(x)) * shared(x)`."""

    role = Role.BLOCK


@dataclass(frozen=True)
class AttentionFunction(Form):
    """`softmax(scaling * query . key + mask) value`, as `sdpa` or a model's `eager` computes it."""

    role = Role.ATTENTION
    has_fixed_names = True
    is_function = True
    # It applies its argument `softcap`.
    has_cap: bool = False
    # It adds the module's `sinks` to the denominator.
    has_sinks: bool = False


@dataclass(frozen=True)
class Layer(Form):
    """Llama's, with norms after its two blocks too if they are named."""

    role = Role.LAYER
    has_fixed_names = True
    after_attention: str | None = None
    before_mlp: str = "post_attention_layernorm"
    after_mlp: str | None = None


@dataclass(frozen=True)
class Head(Form):
    """It has no fingerprint, since its own forward always runs."""

    role = Role.HEAD


@dataclass(frozen=True)
class Lora(Form):
    """PEFT's `lora.Linear`. It keeps its class, since adapters come and go after `patch`."""

    role = Role.ADAPTER
    has_fixed_names = True


@dataclass(frozen=True)
class Spelling:
    form: Form
    # Where transformers has it: a model's folder, and a class or function of its modeling file.
    example: str
    digest: str
    # What each attribute of `self` is to the form, in the order of the fingerprint's.
    slots: str = ""


LLAMA_ROTATION = Rotation()

_LLAMA_NORM = Norm(rounds_first=True)
_GEMMA_NORM = Norm(weight_offset=1.0)
_NORMS = (
    Spelling(_LLAMA_NORM, "llama.LlamaRMSNorm", "b5f3e48299b7", "eps weight"),
    Spelling(_LLAMA_NORM, "llama4.Llama4TextRMSNorm", "ef4202e1c944", "eps weight"),
    Spelling(_GEMMA_NORM, "gemma.GemmaRMSNorm", "15b6763add62", "eps weight"),
    Spelling(_GEMMA_NORM, "qwen4_exp.Qwen4ExpTextRMSNorm", "47756436f296", "unless eps weight"),
    Spelling(Norm(), "olmo2.Olmo2RMSNorm", "3365a9955150", "eps weight"),
    Spelling(Norm(), "helium.HeliumRMSNorm", "8c83a0ed1d80", "eps weight"),
    Spelling(Norm(), "moshi.MoshiRMSNorm", "336caf2b7b87", "eps weight"),
    Spelling(Norm(), "gemma4.Gemma4RMSNorm", "797e1a05397a", "eps weight has_weight"),
    Spelling(Norm(), "llama4.Llama4TextL2Norm", "68ccc6d2ce19", "eps"),
    Spelling(
        replace(_LLAMA_NORM, needs_one_dtype=True),
        "idefics.IdeficsRMSNorm",
        "d77ca41c8f97",
        "eps weight",
    ),
    Spelling(
        GatedNorm(), "qwen3_next.Qwen3NextRMSNormGated", "3b6cf6c7fc3c", "eps weight activation"
    ),
)

_MLPS = (
    Spelling(Mlp(), "llama.LlamaMLP", "4c887a6879f5", "gate act up down"),
    Spelling(Mlp(), "llama4.Llama4TextMLP", "7e5f931ac0fc", "gate act up down"),
    Spelling(Mlp(), "recurrent_gemma.RecurrentGemmaMlp", "de82a52f728a", "gate act up down"),
    Spelling(Mlp(), "lfm2.Lfm2MLP", "4735682d4ffd", "gate up down"),
    Spelling(Mlp(), "gemma3n.Gemma3nTextMLP", "b5d3cfc2aac8", "gate unless act up down"),
    Spelling(Mlp(), "gemma3n.Gemma3nTextMLP", "f9f855b68c7d", "gate _ unless act up down"),
    Spelling(Mlp(), "deepseek_v4.DeepseekV4MLP", "698a28d05a9a", "gate limit up act down"),
    Spelling(Mlp(), "glm5_next.Glm5NextTextMLP", "cf19b40ac3fb", "gate up limit act down"),
    Spelling(Mlp(), "phi3.Phi3MLP", "921b4f7aa4a5", "gate_up act down"),
    Spelling(Mlp(), "granitemoeshared.GraniteMoeSharedMLP", "f8c0ee27e9ff", "gate_up act down"),
    Spelling(
        Mlp(up_offset=1.0),
        "minimax_m3_vl.MiniMaxM3VLDenseMLP",
        "a85767846f75",
        "gate_up limit alpha down",
    ),
    Spelling(ExpertGate(), "mixtral.MixtralExperts", "7016a8079977", "act"),
    Spelling(
        ExpertGate(up_offset=1.0, interleaved=True),
        "gpt_oss.GptOssExperts",
        "b5ef21fa78c9",
        "limit alpha",
    ),
)

_ROUTERS = (
    Spelling(
        Router(), "qwen3_moe.Qwen3MoeTopKRouter", "d5bcf2b6a82a", "width weight top_k renormalize"
    ),
    Spelling(Router(), "qwen3_5_moe.Qwen3_5MoeTopKRouter", "b4fd075b1aae", "width weight top_k"),
    Spelling(Router(), "gpt_oss.GptOssTopKRouter", "5fc6bbe3aecc", "weight linear_bias top_k"),
    Spelling(
        Router(rounds_weights=False),
        "mixtral.MixtralTopKRouter",
        "93d362e90ec7",
        "width weight top_k",
    ),
    Spelling(
        Router("sigmoid", has_float32_logits=True),
        "deepseek_v3.DeepseekV3TopkRouter",
        "00f8b6282045",
        "width weight bias groups _ top_groups top_k renormalize scale",
    ),
)

_PARTIAL = Rotation(is_partial=True)
_KEEPING_DTYPE = Rotation(keeps_dtype=True)
_INTERLEAVED = Rotation(layout=None, interleaved=True)
_ROTATIONS = (
    Spelling(LLAMA_ROTATION, "llama.apply_rotary_pos_emb", "494f19d75bb1"),
    Spelling(_PARTIAL, "qwen3_next.apply_rotary_pos_emb", "4e5df0f4bca3"),
    Spelling(_PARTIAL, "phi3.apply_rotary_pos_emb", "f345895c1d98"),
    Spelling(_PARTIAL, "nemotron.apply_rotary_pos_emb", "3c0f2fc7f7ec"),
    Spelling(_KEEPING_DTYPE, "olmo2.apply_rotary_pos_emb", "3396d12a0363"),
    Spelling(_KEEPING_DTYPE, "modernbert_decoder.apply_rotary_pos_emb", "1b142ab66022"),
    Spelling(_INTERLEAVED, "helium.apply_rotary_pos_emb", "928a779d36e9"),
    Spelling(replace(_INTERLEAVED, is_partial=True), "glm4.apply_rotary_pos_emb", "2b176c4e7370"),
    Spelling(
        replace(_INTERLEAVED, keeps_dtype=True), "ernie4_5.apply_rotary_pos_emb", "92376f6d5891"
    ),
    Spelling(
        Rotation(layout=Layout.PAIRS, interleaved=True, keeps_dtype=True),
        "cohere.apply_rotary_pos_emb",
        "c9cd93c8d1b2",
    ),
    Spelling(
        Rotation(layout=Layout.PAIRS, interleaved=True, is_partial=True),
        "glm4v.apply_rotary_pos_emb",
        "cd5af0ad55ab",
    ),
    Spelling(Rotation("single"), "gemma4.apply_rotary_pos_emb", "2b83d326930c"),
    Spelling(
        Rotation("unbatched", keeps_dtype=True),
        "qwen3_vl.apply_rotary_pos_emb_vision",
        "bc1705716ff2",
    ),
    Spelling(Rotation("half tables", None), "gpt_oss.apply_rotary_pos_emb", "4a9a2473abb3"),
    Spelling(
        Rotation("regrouped", None), "deepseek_v3.apply_rotary_pos_emb_interleave", "fe5c15426333"
    ),
    Spelling(
        Rotation("complex", None, interleaved=True, keeps_dtype=True),
        "llama4.apply_rotary_emb",
        "8da5c3f86a7f",
    ),
)


def _attention(form: Attention, example: str, older: str, newer: str) -> tuple[Spelling, ...]:
    """Later releases of transformers hand the layer's other arguments to the cache."""
    return (
        Spelling(form, example, older),
        Spelling(replace(form, cache_takes_kwargs=True), example, newer),
    )


_WINDOW = ("sliding_window", "sliding_window")
_SOFTCAP = ("softcap", "attn_logit_softcapping")
_ATTENTIONS = (
    *_attention(Attention(), "llama.LlamaAttention", "1b702aec7e5a", "df38b25c15f3"),
    *_attention(
        Attention(window_in_config=True), "mistral.MistralAttention", "6dc97061e6d4", "8b507e545243"
    ),
    *_attention(
        Attention(None, (_WINDOW,)), "qwen2.Qwen2Attention", "03ab7e065f3a", "51fe5e65de0c"
    ),
    *_attention(Attention(2, (_WINDOW,)), "qwen3.Qwen3Attention", "d9bd82090b38", "d93a2ec6a008"),
    *_attention(Attention(2), "qwen3_vl.Qwen3VLTextAttention", "48e7ee181281", "e1f1f0ffbdf5"),
    *_attention(
        Attention(None, (_WINDOW, _SOFTCAP)),
        "gemma2.Gemma2Attention",
        "158661b77d3c",
        "138faead3f7e",
    ),
    *_attention(Attention(1, (_WINDOW,)), "gemma3.Gemma3Attention", "2fb9c18f0270", "19f2ede3587c"),
    *_attention(GatedAttention(2), "qwen3_5.Qwen3_5Attention", "796765ccfa60", "885e5d01febe"),
)

_GROUPED_DELTA = GatedDelta(("in_proj_qkvz", "in_proj_ba"))
_OLMO_DELTA = GatedDelta(
    ("q_proj", "k_proj", "v_proj", "g_proj", "b_proj", "a_proj"),
    "o_norm",
    "o_proj",
    "allow_neg_eigval",
)
# Each as an older and a newer release spell it.
_LINEAR_ATTENTIONS = tuple(
    Spelling(form, example, digest)
    for form, example, *digests in (
        (GatedDelta(), "qwen3_5.Qwen3_5GatedDeltaNet", "41de487da07e", "d06bc45fadb1"),
        (_GROUPED_DELTA, "qwen3_next.Qwen3NextGatedDeltaNet", "6a98504bdb21", "2cc89aa49322"),
        (_OLMO_DELTA, "olmo_hybrid.OlmoHybridGatedDeltaNet", "7066ccad1dfc", "e3689e61dcd2"),
    )
    for digest in digests
)

_WITH_SINKS = AttentionFunction(has_sinks=True)
_EAGER_FUNCTIONS = (
    Spelling(AttentionFunction(), "llama.eager_attention_forward", "30c4c839e50c"),
    Spelling(AttentionFunction(has_cap=True), "gemma2.eager_attention_forward", "5a52c35bb160"),
    Spelling(_WITH_SINKS, "gpt_oss.eager_attention_forward", "142e4791325a"),
    Spelling(_WITH_SINKS, "granite_swa.eager_attention_forward", "00aea2293608"),
    Spelling(_WITH_SINKS, "mimo_v2_flash.eager_attention_forward", "b820f47aec37"),
)

_GEMMA_LAYER = Layer(
    "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
)
_GLM_LAYER = Layer("post_self_attn_layernorm", after_mlp="post_mlp_layernorm")
_LAYERS = (
    Spelling(Layer(), "llama.LlamaDecoderLayer", "a15f131654d1"),
    Spelling(Layer(), "mixtral.MixtralDecoderLayer", "5af253a726c6"),
    Spelling(Layer(), "qwen3_vl.Qwen3VLTextDecoderLayer", "ea58f2fc6921"),
    Spelling(_GEMMA_LAYER, "gemma2.Gemma2DecoderLayer", "4386727f13a9"),
    Spelling(_GLM_LAYER, "glm4.Glm4DecoderLayer", "123dc79883cf"),
)

_GATED_SHARED_EXPERT = Spelling(
    GatedSharedExpert(),
    "qwen3_next.Qwen3NextSparseMoeBlock",
    "0b2a6c51a257",
    "shared router experts shared_gate",
)

SPELLINGS = (
    *_NORMS,
    *_MLPS,
    *_ROUTERS,
    _GATED_SHARED_EXPERT,
    *_ROTATIONS,
    *_ATTENTIONS,
    *_LINEAR_ATTENTIONS,
    *_EAGER_FUNCTIONS,
    *_LAYERS,
)

# That of PEFT 0.18 to 0.22. It is not transformers', so `treadle forms` does not look for it.
LORA = Spelling(Lora(), "lora.Linear", "89910eaf9ec6")
