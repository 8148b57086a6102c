"""The whole jobs that `treadle bench jobs` times, and the sides that run them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

QWEN3: dict[str, Any] = {  # Qwen3-0.6B.
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
_LLAMA3 = {  # Eight layers of Llama-3-8B.
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
_QWEN3_MOE = {  # Four layers of Qwen3-30B-A3B.
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
_QWEN3_5 = {  # Three of its layers in four have linear attention.
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
# The most of each size that a tiny job has.
_TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}

# Treadle and torchao in FP8. They run only on request, and are compared only with each other.
FP8_SIDES = OURS_FP8, FP8 = "treadle-fp8", "fp8"
SIDES = ("treadle", "eager", "compile", "varlen", *FP8_SIDES, "liger")


@dataclass(frozen=True)
class Job:
    """A training step, or with `new_tokens` a greedy generation, on random weights and tokens."""

    family: str
    sizes: dict[str, Any]
    batch: int
    length: int
    is_packed: bool = False
    lora_rank: int = 0
    new_tokens: int = 0

    @property
    def sides(self) -> list[str]:
        if self.new_tokens:
            return ["treadle", "eager", "compile"]
        return [side for side in SIDES if side != "varlen" or self.is_packed]

    def tiny(self) -> Job:
        return replace(
            self,
            sizes={name: min(size, _TINY.get(name, size)) for name, size in self.sizes.items()},
            batch=min(self.batch, 2),
            length=64,
            new_tokens=min(self.new_tokens, 4),
        )


JOBS = {
    "dense": Job("qwen3", QWEN3, 8, 2048),
    "wide": Job("llama", _LLAMA3, 2, 4096),
    "lora": Job("llama", _LLAMA3, 2, 4096, lora_rank=16),
    "packed": Job("qwen3", QWEN3, 1, 16384, is_packed=True),
    "experts": Job("qwen3_moe", _QWEN3_MOE, 4, 2048),
    "hybrid": Job("qwen3_5_text", _QWEN3_5, 4, 2048),
    "generate1": Job("qwen3", QWEN3, 1, 128, new_tokens=64),
    "generate64": Job("qwen3", QWEN3, 64, 128, new_tokens=64),
}
