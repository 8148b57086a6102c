import math
import re
import runpy
import sys

import pytest
import tokenizers
import torch
import transformers
from commands import ROOT

TEXT = "The weaver presses a treadle,\nand the café's loom opens its shed.\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: index for index, letter in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture
def finetune(model, tmp_path, monkeypatch, capsys):
    """Returns the status, each step's loss, and the error output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def finetune(options="", text=TEXT, **saving):
        (tmp_path / "notes.txt").write_text(text, **{"encoding": "utf-8"} | saving)
        words = ["notes.txt", "--model", str(model), "--steps", "3", "--length", "32"]
        monkeypatch.setattr(sys, "argv", ["finetune.py", *words, *options.split()])
        try:
            runpy.run_path(str(ROOT / "examples/finetune.py"), run_name="__main__")
            status = 0
        except SystemExit as stop:
            status = stop.code
        output, errors = capsys.readouterr()
        return status, [float(loss) for loss in re.findall(r"loss (\S+),", output)], errors

    return finetune


def test_it_learns_the_text_and_saves_the_model(finetune):
    status, losses, _ = finetune("--steps 20 --lr 0.01 --output new/tuned")
    assert status == 0
    assert losses[0] == pytest.approx(math.log(256), abs=0.2)
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained("new/tuned").encode(TEXT)])
    tuned = transformers.AutoModelForCausalLM.from_pretrained("new/tuned")
    assert tuned(ids, labels=ids).loss < losses[0] / 2


def test_a_bom_and_other_line_ends_are_not_trained_on(finetune):
    status, losses, _ = finetune()
    assert status == 0 and len(losses) == 3
    assert finetune(encoding="utf-8-sig", newline="\r\n")[:2] == (0, losses)


@pytest.mark.parametrize(
    ("options", "saving", "message"),
    [
        ("--output notes.txt", {}, "notes.txt is not a folder"),
        ("--output notes.txt/tuned", {}, "notes.txt is not a folder"),
        ("--length 1", {}, "--length is 1, expected 2 or more"),
        ("--length 500", {}, "has 67 tokens, fewer than --length"),
        ("--batch 0", {}, "--batch is 0, expected 1 or more"),
        ("--steps -1", {}, "--steps is -1, expected 0 or more"),
        ("--lr nan", {}, "--lr is nan"),
        ("--lr inf", {}, "--lr is inf"),
        ("--model ./no/such/folder", {}, "./no/such/folder"),
        ("", {"text": ""}, "has 0 tokens"),
        ("", {"encoding": "cp1252"}, "notes.txt is not UTF-8"),
        ("", {"encoding": "utf-16"}, "notes.txt is not UTF-8"),
    ],
)
def test_bad_input_is_refused_before_training(finetune, tmp_path, options, saving, message):
    status, losses, errors = finetune(f"--output tuned {options}", **saving)
    assert (status, losses) == (2, [])
    assert message in errors
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_the_perplexity_example_measures_each_format(model, tmp_path, monkeypatch, capsys):
    (tmp_path / "notes.txt").write_text(TEXT, encoding="utf-8-sig")
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(model).encode(TEXT)])
    options = f"--windows 1 --length {ids.shape[1]} --formats bf16 int4:32".split()
    words = ["--model", str(model), "--text", str(tmp_path / "notes.txt"), *options]
    monkeypatch.setattr(sys, "argv", ["perplexity.py", *words])
    runpy.run_path(str(ROOT / "examples/perplexity.py"), run_name="__main__")
    dense, rounded = (float(line.split()[2]) for line in capsys.readouterr().out.splitlines()[1:])
    loss = transformers.AutoModelForCausalLM.from_pretrained(model)(ids, labels=ids).loss
    assert dense == pytest.approx(loss.exp().item(), rel=0.005)
    assert rounded != dense and rounded == pytest.approx(dense, rel=0.05)
