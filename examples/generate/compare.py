"""Times the generate program beside transformers, on one checkpoint and prompt."""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
DTYPES |= {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
QWEN3_0_6B = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}


@torch.inference_mode()
def decode(model: Any, prompt: list[int], count: int) -> tuple[list[int], float]:
    """Returns the greedy tokens, and the tokens a second after the first."""
    ids, tokens, start = torch.tensor([prompt], device=model.device), [], 0.0
    cache: dict[str, Any] = {}
    for step in range(count):
        output = model(ids, **cache, use_cache=True, logits_to_keep=1)
        # transformers has renamed it.
        name = "cache" if "cache" in output else "past_key_values"
        ids, cache = output.logits.argmax(-1), {name: output[name]}
        tokens.append(ids)
        if step == 0:
            ids.item()  # Waits for the device.
            start = time.perf_counter()
    generated = torch.cat(tokens).flatten().tolist()
    return generated, (count - 1) / (time.perf_counter() - start)


def compare(arguments: argparse.Namespace, folder: Path) -> None:
    prompt = list(range(1, arguments.prompt_tokens + 1))
    command = [arguments.program.resolve(), folder, *map(str, prompt)]
    for name in "tokens", "device", "dtype":
        command += [f"--{name}", str(getattr(arguments, name))]
    result = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
    first_line, *speeds = result.stdout.splitlines()
    print(*speeds, sep="\n", flush=True)

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPES[arguments.dtype])
    model.to(arguments.device)
    decode(model, prompt, 4)
    theirs, speed = decode(model, prompt, arguments.tokens)
    ours = [int(token) for token in first_line.split()[1:]]
    agreed = next((i for i, token in enumerate(ours) if token != theirs[i]), len(ours))
    print(f"transformers (eager): {speed:.1f} tokens/s")
    print(f"the first {agreed} of {len(ours)} tokens are equal")
    # After one close choice goes the other way, only this says that the rest is right.
    with torch.inference_mode():
        ids = torch.tensor([prompt + ours[:-1]], device=model.device)
        logits = model(ids, logits_to_keep=len(ours)).logits[0].float()
    shortfall = (logits.amax(-1) - logits[range(len(ours)), ours]).max()
    print(f"each token's logit is within {shortfall:.3g} of the best, of up to {logits.max():.3g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the built generate program")
    parser.add_argument("--model", type=Path, help="a folder (default: random, Qwen3-0.6B's shape)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=128)
    arguments = parser.parse_args()
    if arguments.tokens < 2 or arguments.prompt_tokens < 1:
        parser.error("a speed needs a prompt, and two tokens or more")
    if arguments.model is not None:
        compare(arguments, arguments.model)
        return
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        with torch.device(arguments.device):
            config = Qwen3Config(**QWEN3_0_6B)
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        compare(arguments, Path(folder))


if __name__ == "__main__":
    main()
