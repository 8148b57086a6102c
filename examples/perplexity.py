"""Gives a language model's perplexity in bf16, and with its weights in each quantised format.

python examples/perplexity.py --formats bf16 int4 int4:32
"""

import argparse
import copy
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import treadle


def perplexity(model: torch.nn.Module, windows: torch.Tensor) -> float:
    with torch.inference_mode():
        losses = [model(input_ids=ids, labels=ids).loss.item() for ids in windows.split(1)]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    add("--text", type=Path, help="a UTF-8 file (default: the help topics of this Python)")
    add("--formats", nargs="+", default=["bf16", "fp8", "int8", "int4"], metavar="FORMAT[:GROUP]")
    add("--windows", type=int, default=32, help="spread evenly over the text (default: 32)")
    add("--length", type=int, default=1024, help="tokens in a window (default: 1024)")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.windows < 1 or args.length < 2:
        parser.error("expected at least one window, of at least two tokens")

    text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(args.model).encode(text, verbose=False)
    available = len(tokens) // args.length
    if available < args.windows:
        parser.error(f"the text has {len(tokens)} tokens; expected {args.windows * args.length}")
    windows = torch.tensor(tokens, device=args.device).unfold(0, args.length, args.length)
    windows = windows[torch.arange(args.windows) * available // args.windows]
    dense = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)

    print(f"{'format':<12}{'weights, MB':>12}{'perplexity':>12}")
    for name in args.formats:
        model = treadle.patch(copy.deepcopy(dense).to(args.device))
        format, _, group = name.partition(":")
        if format != "bf16":
            treadle.quantize(model, format, group=int(group or 128))
        size = sum(each.nbytes for each in model.parameters()) / 1e6
        print(f"{name:<12}{size:>12.1f}{perplexity(model, windows):>12.3f}", flush=True)


if __name__ == "__main__":
    main()
