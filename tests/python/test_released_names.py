"""The names that scripts and stored files rely on. `test_package.py` pins the signatures."""

import argparse
import enum
import importlib
import io
import pickle
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from every_model import build
from fp8_checks import allow_fp8
from tiny_models import make_model
from transformers.quantizers import HfQuantizer

import treadle
from treadle import cli
from treadle.bench import cases, job_list

PINS = Path(__file__).parent / "data" / "names_0.2.txt"


def options_of(parser, command):
    yield command
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from options_of(inner, f"{command} {name}")
        elif action.dest != "help":
            for flag in action.option_strings:
                yield f"{command} {flag}"
                yield from (f"{command} {flag} {choice}" for choice in action.choices or ())


def command_lines(capfd):
    for module in pkgutil.iter_modules(cli.__path__):
        if not module.name.startswith("_"):
            parser = argparse.ArgumentParser()
            importlib.import_module(f"treadle.cli.{module.name}").add_arguments(parser)
            yield from options_of(parser, f"treadle {module.name}")
    # These take lists, so the parser does not know their choices.
    for start, choices in {
        "--suite": cases.SUITES,
        "--layout": cases.LAYOUTS,
        "--peers": cases.PEERS,
        "jobs": job_list.JOBS,
        "jobs --sides": job_list.SIDES,
    }.items():
        yield from (f"treadle bench {start} {choice}" for choice in choices)
    cli.main(["selftest", "--help"])
    for flag in re.findall(r"^  (--[\w-]+)", capfd.readouterr().out, re.MULTILINE):
        yield f"treadle selftest {flag}"


def held_by(each):
    """An enum's value, or the names of an object's attributes and tensors."""
    if isinstance(each, enum.Enum):
        return {repr(each.value)}
    return {*vars(each), *getattr(each, "_parameters", ()), *getattr(each, "_buffers", ())}


def pickles(_):
    """Our classes and functions that a pickle names, and the attributes that are ours."""
    dense, sparse, nn = make_model(), build("Qwen3MoeForCausalLM"), treadle.nn
    stock = {key for each in (*dense.modules(), *sparse.modules()) for key in held_by(each)}
    with allow_fp8("cpu"):
        objects = [treadle.patch(dense, fp8=True, fused_loss=False, graphs=False)]
    objects += [treadle.quantize(each, "int4", group=16) for each in (sparse, torch.ones(8, 16))]
    objects += [nn.RMSNorm(8), nn.GatedMLP(8, 8), nn.LinearCrossEntropyLoss()]
    names = set()

    class Recorder(pickle.Pickler):
        def reducer_override(self, each):
            named = each if hasattr(each, "__qualname__") else type(each)
            name = f"{getattr(named, '__module__', '')}.{named.__qualname__}"
            if name.startswith("treadle.") and named is each:
                names.add(name)
            elif name.startswith("treadle.") and not isinstance(each, HfQuantizer):
                names.update(f"{name} {key}" for key in held_by(each) - stock)
            elif isinstance(each, torch.nn.Module):
                names.update(key for key in vars(each) if key.startswith("_treadle"))
            return NotImplemented

    Recorder(io.BytesIO()).dump(objects)
    return (f"pickle {name}" for name in names)


def optimizer_state(_):
    for options in ({"master_weights": True}, {"stochastic_rounding": True}):
        param = torch.ones(4, dtype=torch.bfloat16, requires_grad=True)
        param.grad = torch.ones_like(param)
        optimizer = treadle.optim.AdamW([param], **options)
        optimizer.step()
        stored = optimizer.state_dict()
        yield from (f"optimizer state {key}" for key in stored["state"][0])
        yield from (f"optimizer group {key}" for key in stored["param_groups"][0])


KINDS = {"treadle": command_lines, "pickle": pickles, "optimizer": optimizer_state}


@pytest.mark.parametrize("kind", KINDS)
def test_every_name_is_pinned_and_every_pin_is_kept(kind, capfd):
    current = set(KINDS[kind](capfd))
    pins = {pin for pin in PINS.read_text().splitlines() if pin.split()[0] == kind}
    assert not pins - current, "these were released"
    assert not current - pins, "append to {}:\n{}".format(
        PINS.name, "\n".join(sorted(current - pins))
    )
