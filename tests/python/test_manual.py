"""The manual's links lead somewhere, and its Python examples run."""

import contextlib
import doctest
import re
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from tiny_models import make_ids, make_model

import treadle

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# .ci/extending.py carries out the first, and test_compat_vllm_wheel.py has the second's example.
RUN_ELSEWHERE = ("extending.md", "vllm.md")


def name_of(page):
    return str(page.relative_to(ROOT))


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def links_of(page):
    """The file and the anchor of each link within the repository."""
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        yield (page.parent / file).resolve() if file else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in links_of(page):
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{target.name} has no #{anchor}"


def test_every_page_is_linked_to():
    linked = {target for page in PAGES for target, _ in links_of(page) if target != page}
    assert not {*PAGES[1:]} - linked


def is_signature(block):
    """It starts with the bare name of one of Treadle's functions."""
    call = re.match(r"(?:optim\.)?(\w+)\(", block)
    return bool(call) and call[1] in (*treadle.__all__, "AdamW")


def examples_of(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [block for block in blocks if not is_signature(block)]


@pytest.fixture
def given(monkeypatch, tmp_path):
    """What the pages leave to the reader. A tiny model stands in for any that is downloaded."""
    load = transformers.AutoModelForCausalLM.from_pretrained

    def load_local_or_tiny(name, dtype=torch.float32):
        return load(name) if Path(name).is_dir() else make_model(dtype=dtype, vocab_size=10000)

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", load_local_or_tiny)
    monkeypatch.chdir(tmp_path)
    model, ids, stepped = make_model(), make_ids(), torch.zeros(8, requires_grad=True)
    stepped.grad = torch.ones(8)
    yield {
        "torch": torch,
        "treadle": treadle,
        "model": model,
        "ids": ids,
        "mask": torch.ones_like(ids),
        "batches": [ids, ids],
        "documents": [*ids],
        "x": torch.randn(8, 64),
        "weight": torch.ones(64),
        "optimizer": treadle.optim.AdamW([stepped]),
        "state": {"weight": torch.zeros(2)},
        "path": tmp_path / "checkpoint",
        "trainer": types.SimpleNamespace(model=model, ref_model=make_model()),
    }
    treadle.set_policy()
    for name in ("flash_attn", "flash_attn.flash_attn_interface", "infini", "infini.ops"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples_of(p) and p.name not in RUN_ELSEWHERE], ids=name_of
)
def test_examples_run(page, given):
    policy = contextlib.nullcontext()
    if page.name == "trl.md":
        pytest.importorskip("trl")
    elif page.name == "optimisers.md":
        dcp.save(given["state"], checkpoint_id=given["path"])
    elif page.name == "fp8.md":
        policy = treadle.policy(per_op={"linear_fp8": "native"})
    with policy:
        for block in examples_of(page):
            typed = [each.source for each in doctest.DocTestParser().get_examples(block)]
            exec(compile("".join(typed) or block, name_of(page), "exec"), given)
