"""Choosing providers, and saying why."""

import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import CASES

import treadle
from treadle import _native

# Each CPU provider, with the tokens that name it.
TOKENS_OF = {
    "native": {"native"},
    "onednn": {"onednn", "vendor", "vendor:intel"},
    "reference": {"reference"},
}
TOKENS = sorted({"generated", "cublas", "vendor:ascend"}.union(*TOKENS_OF.values()))
OPERATORS = ["rms_norm", "linear", "gemm", "swiglu_backward"]

needs_onednn = pytest.mark.skipif(
    "onednn" not in treadle.providers("linear", "cpu"), reason="needs oneDNN"
)


@pytest.fixture(autouse=True)
def default_policy():
    treadle.reset_call_counts()
    yield
    treadle.set_policy()


def explain_norm(**options):
    return treadle.explain(treadle.rms_norm, torch.ones(2, 8), None, **options)


def verdicts(explanation):
    return {report.provider: f"{report.verdict}: {report.reason}" for report in explanation.reports}


def test_the_default_order(device):
    assert treadle.providers("rms_norm", "cpu") == ["native", "reference"]
    assert treadle.providers("rms_norm", torch.device(device, 0))[0] == "native"
    assert treadle.providers("rms_norm", "npu") == treadle.providers("rms_norm", "ascend")


@pytest.mark.parametrize("name", [name for name in CASES if "-" not in name])
def test_explain_runs_nothing_and_names_the_provider_that_runs(name, device):
    inputs = CASES[name].inputs(device, requires_grad=True)
    explanation = treadle.explain(CASES[name].function, *inputs)
    assert treadle.call_counts() == {}
    CASES[name].function(*inputs)
    assert treadle.call_counts()[name, device, explanation.provider] == 1


def test_explain_writes_nothing():
    x = torch.full((2, 8), 3.0)
    assert treadle.explain(treadle.rms_norm, x, None, out=x).provider == "native"
    assert x.eq(3).all()
    with pytest.raises(ValueError, match="called none of Treadle's operators"):
        treadle.explain(torch.sin, x)
    with pytest.raises(ValueError, match="weight has shape"):
        treadle.explain(treadle.rms_norm, x, x)
    assert treadle.rms_norm(x, None, 0.0).eq(1).all()


@needs_onednn
def test_explain_says_why_adam_is_native_when_vendors_are_preferred():
    param = torch.nn.Parameter(torch.ones(4))
    param.grad = torch.ones(4)
    treadle.set_policy(prefer="vendor")
    explanation = treadle.explain(treadle.optim.AdamW([param]).step)
    assert list(verdicts(explanation)) == ["onednn", "native", "reference"]
    assert explanation.provider == "native"
    assert re.search("onednn +not implemented +it does not implement multi_t", str(explanation))
    assert param.eq(1).all()


@needs_onednn
@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"deny_vendors": "intel"}, "deny_vendors names intel"),
        (
            {"allow_vendors": ["nvidia", "ascend"]},
            "allow_vendors=nvidia,ascend does not name intel",
        ),
        ({"allow_vendors": "intel", "deny_vendors": "INTEL"}, "deny_vendors names intel"),
        ({"per_op": {"linear": "native"}}, "per_op linear=native does not list it"),
    ],
)
def test_a_denial_names_its_rule(options, rule):
    x = torch.ones(64, 64)
    with treadle.policy(prefer="vendor"):
        assert treadle.explain(treadle.linear, x, x).provider == "onednn"
    with treadle.policy(prefer="vendor", **options):
        assert verdicts(treadle.explain(treadle.linear, x, x))["onednn"] == f"denied: {rule}"
        assert treadle.linear(x, x, provider="onednn").eq(64).all()


@needs_onednn
def test_strict_makes_a_refusal_an_error():
    x, weight, out = torch.ones(4, 8), torch.ones(4, 8).half(), torch.zeros(4, 4)
    with treadle.policy(prefer="onednn"):
        assert verdicts(treadle.explain(treadle.linear, x, weight))["onednn"].startswith("refused")
        assert treadle.linear(x, weight).eq(8).all()
    with treadle.policy(prefer="onednn", strict=True):
        assert treadle.explain(treadle.linear, x, weight).provider is None
        with pytest.raises(treadle.UnsupportedError, match="onednn refused: .*strict"):
            treadle.linear(x, weight, out=out)
    assert not out.any()


def test_a_forced_provider_runs_forward_and_backward_or_fails_with_its_reason():
    x = torch.ones(2, 8, requires_grad=True)
    treadle.rms_norm(x, None, provider=" Reference").sum().backward()
    assert treadle.call_counts() == {
        ("rms_norm", "cpu", "reference"): 1,
        ("rms_norm_backward", "cpu", "reference"): 1,
    }
    with pytest.raises(treadle.UnsupportedError, match="onednn not (implemented|built)"):
        treadle.rms_norm(x, None, provider="onednn")
    with pytest.raises(ValueError, match="'cublas', expected one of this device's: native"):
        treadle.rms_norm(x, None, provider="cublas")


def test_blocks_nest_and_end():
    treadle.set_policy(prefer="reference")
    with pytest.raises(KeyError), treadle.policy(prefer="native"):
        with treadle.policy(per_op="rms_norm=reference"):
            assert explain_norm().provider == "reference"
        assert explain_norm().provider == "native"
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(explain_norm).result().provider == "reference"
        raise KeyError
    assert explain_norm().provider == "reference"
    treadle.set_policy()
    assert explain_norm().provider == "native"


def test_a_block_also_governs_the_backward_of_its_calls(device):
    x = torch.ones(2, 8, device=device, requires_grad=True)
    with treadle.policy(per_op="rms_norm_backward=vendor:intel"):
        y = treadle.rms_norm(x, None)
    with pytest.raises(treadle.UnsupportedError, match="does not list it"):
        y.sum().backward()


def test_the_policy_may_change_while_other_threads_call():
    x, stop = torch.ones(8, 4096), threading.Event()

    def call():
        results = [treadle.linear(x, x).eq(4096).all()]
        while not stop.is_set():
            results.append(treadle.linear(x, x).eq(4096).all())
        return results

    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(call) for _ in range(3)]
        for token in ("vendor", "reference", "native") * 30:
            treadle.set_policy(prefer=token)
            treadle.linear(x, x)
        stop.set()
    assert all(all(future.result()) for future in futures)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"prefer": "fast"}, ValueError, "'fast', expected a kind .*native.*cublas.*nvidia"),
        ({"per_op": "layer_norm=native"}, ValueError, "layer_norm.*rms_norm"),
        ({"per_op": "linear=vendor:amd"}, ValueError, "vendor 'amd', expected one of: intel"),
        ({"per_op": "linear"}, ValueError, "expected OPERATOR=TOKEN"),
        ({"per_op": {"linear": []}}, ValueError, "expected OPERATOR=TOKEN"),
        ({"per_op": "gemm=native;gemm=native"}, ValueError, "gemm is given twice"),
        ({"per_op": {"linear": "native;gemm=native"}}, ValueError, "expected none of"),
        ({"per_op": "gemm=native\0x"}, ValueError, "null character"),
        ({"deny_vendors": "amd"}, ValueError, "deny_vendors: unknown vendor"),
        ({"prefer": 1}, TypeError, "prefer holds 1"),
        ({"per_op": ["gemm=native"]}, TypeError, "per_op holds"),
    ],
)
def test_a_mistake_leaves_the_policy_as_it_was(options, error, message):
    treadle.set_policy(prefer="reference")
    for function in (treadle.set_policy, treadle.policy):
        with pytest.raises(error, match=message):
            function(**options)
    assert explain_norm().provider == "reference"


def test_providers_lists_the_known_names():
    with pytest.raises(ValueError, match="layer_norm.*rms_norm"):
        treadle.providers("layer_norm", "cpu")
    with pytest.raises(ValueError, match="'tpu'; expected one of cpu, cuda, ascend"):
        treadle.providers("rms_norm", "tpu")


rules = st.dictionaries(
    st.sampled_from(OPERATORS), st.lists(st.sampled_from(TOKENS), min_size=1, max_size=4)
)


def as_text(per_op):
    return ";".join(f"{op}={'|'.join(tokens)}" for op, tokens in per_op.items())


@given(rules, st.randoms())
def test_per_op_gives_its_order_whatever_the_case_and_spaces(per_op, random):
    expected = {op: treadle.providers(op, "cpu") for op in OPERATORS}
    for op, tokens in per_op.items():
        named = [name for token in tokens for name in expected[op] if token in TOKENS_OF[name]]
        expected[op] = list(dict.fromkeys(named))
    words = re.split("([;=|:])", as_text(per_op))
    noisy = "".join(random.choice([w, w.upper(), f" {w.title()}\t"]) for w in words)
    for form in (per_op, as_text(per_op), noisy):
        with treadle.policy(per_op=form):
            assert {op: treadle.providers(op, "cpu") for op in OPERATORS} == expected


def is_valid(text):
    listed = [rule.split("=") for rule in text.split(";") if rule]
    return len({rule[0] for rule in listed}) == len(listed) and all(
        len(rule) == 2
        and rule[0] in _native.operator_names()
        and set(rule[1].split("|")) <= {*TOKENS, "vendor:nvidia"}
        for rule in listed
    )


@settings(max_examples=150)
@given(rules, st.integers(0, 60), st.integers(0, 9), st.text(";=|:,%sé\x01", max_size=3))
def test_a_damaged_per_op_is_accepted_exactly_if_it_is_still_valid(per_op, at, cut, inserted):
    text = as_text(per_op)
    text = text[:at] + inserted + text[at + cut :]
    if is_valid(text):
        treadle.policy(per_op=text)
    else:
        with pytest.raises(ValueError, match="per_op: .*expected"):
            treadle.policy(per_op=text)


def test_counts_add_up_over_threads_until_they_are_reset():
    x = torch.ones(2, 8)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: treadle.swiglu(x, x), range(10)))
    treadle.swiglu(x, x, provider="reference")
    assert treadle.call_counts() == {
        ("swiglu", "cpu", "native"): 10,
        ("swiglu", "cpu", "reference"): 1,
    }
    treadle.reset_call_counts()
    assert treadle.call_counts() == {}


def run_with(**variables):
    code = """
import numpy, treadle
x = numpy.ones((64, 64), "f")
for _ in range(3):
    treadle.rms_norm(x, None)
    treadle.linear(x, x)
print(*(provider for _, _, provider in treadle.call_counts()))
"""
    environment = os.environ | {f"TREADLE_{name}": value for name, value in variables.items()}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"PREFER": "reference", "PER_OP": "linear=native"}, "native reference"),
        ({"PER_OP": "linear=vendor|reference", "DENY_VENDORS": "intel"}, "reference native"),
        ({"PER_OP": "linear=vendor|reference", "ALLOW_VENDORS": "nvidia"}, "reference native"),
    ],
)
def test_the_variables_set_the_policy(variables, expected):
    result = run_with(**variables)
    assert (result.stdout.strip(), result.stderr) == (expected, "")


@pytest.mark.parametrize("variable", ["PREFER", "PER_OP", "DENY_VENDORS", "STRICT"])
def test_a_wrong_variable_is_named(variable):
    assert f"ValueError: TREADLE_{variable}" in run_with(**{variable: "fast"}).stderr


def test_the_log_has_each_choice_once_with_its_reason():
    lines = run_with(LOG="1", PREFER="reference").stderr.splitlines()
    assert [line.split()[1] for line in lines] == ["rms_norm", "linear"]
    assert all("-> reference" in line and "prefer=reference" in line for line in lines)
