"""Fine-tunes a language model on a text file.

    python examples/finetune.py notes.txt --steps 100 --output tuned

Only two lines are Treadle's: `treadle.patch` and `treadle.optim.AdamW`.
"""

import argparse
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import treadle
import treadle.optim


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes a language model on a text file.")
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--output", type=Path, help="a folder for the tuned model")
    args = parser.parse_args()
    if not args.text.is_file():
        parser.error(f"there is no file {args.text}")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer.encode(args.text.read_text(encoding="utf-8"), verbose=False))
    if len(tokens) < args.length:
        parser.error(f"{args.text} has {len(tokens)} tokens, fewer than --length")
    windows = tokens.unfold(0, args.length, 1)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device).train()
    treadle.patch(model)
    # Small updates to bf16 weights would be lost to rounding without an f32 copy.
    optimizer = treadle.optim.AdamW(
        model.parameters(), args.lr, master_weights=dtype != torch.float32
    )
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=args.steps // 10 + 1)

    torch.manual_seed(0)
    for step in range(1, args.steps + 1):
        start = time.perf_counter()
        batch = windows[torch.randint(len(windows), (args.batch,))].to(device)
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        warm_up.step()
        print(
            f"step {step}: loss {loss.item():.3f}, {time.perf_counter() - start:.2f} s", flush=True
        )

    if args.output:
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
