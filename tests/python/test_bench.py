"""The measuring half of `treadle bench`. No test depends on how long anything takes."""

import contextlib
import inspect
import itertools
import json
import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import treadle
from treadle.bench import (
    attention_peers,
    cases,
    check,
    formulas,
    hardware,
    limit,
    measure,
    peers,
    results,
    timing,
    workers,
)
from treadle.bench.cases import Case, Operator
from treadle.bench.memory import Memory, duplicate
from treadle.cli import main


def tiny(op, *details):
    return Case(op, cases.OPERATORS[op].family.example, *details)


def build(op):
    torch.manual_seed(0)
    return measure.build(tiny(op), Memory(torch.device("cpu"), torch.float32))


def takes_a_provider(member):
    return inspect.isfunction(member) and "provider" in inspect.signature(member).parameters


def run(*words):
    return main(["bench", *map(str, words)])


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(timing, "_SAMPLE_SECONDS", 1e-9)
    monkeypatch.setattr(timing, "_WALL_SECONDS", 0)
    monkeypatch.setattr(measure, "_MOST_COPIES", 2)


@pytest.fixture
def session(device):
    with measure.Session(device, ["eager"], ["reference"]) as opened:
        yield opened


@pytest.mark.parametrize("op", cases.OPERATORS)
def test_every_operator_passes_its_check_and_is_timed(session, op):
    for details in [("f32", "dense"), ("bf16", "strided"), ("f16", "unaligned")]:
        row = session.measure(tiny(op, *details))
        assert row.errors == {}
        assert row.provider
        assert {"treadle", "eager"} <= row.microseconds.keys()
        assert "limit" in row.microseconds or row.flops


def test_every_public_operator_is_measured():
    names = [name for name in treadle.__all__ if takes_a_provider(getattr(treadle, name))]
    assert "rms_norm" in names
    assert set(names) <= set(cases.OPERATORS)


def test_a_product_has_a_limit_only_while_memory_bounds_it(session):
    thin, square = (session.measure(Case("linear", (rows, 64, 64))) for rows in (1, 64))
    assert "limit" in thin.microseconds and "limit" not in square.microseconds


# The least that each call must read and write: a bf16 takes 2 bytes, an f32 4 and an index 8.
TRAFFIC = {
    # x and the result, and the weight.
    Case("rms_norm", (3, 40)): 2 * (2 * 120 + 40),
    # x, two gradients of its shape, the weight and its gradient, and each row's rstd.
    Case("rms_norm_backward", (3, 40)): 2 * (3 * 120 + 2 * 40) + 4 * 3,
    # One more gradient comes in. The two addends share the one that goes out.
    Case("add_rms_norm_backward", (3, 40)): 2 * (4 * 120 + 2 * 40) + 4 * 3,
    # Two inputs, their gradients, and the result's gradient.
    Case("swiglu_backward", (3, 40)): 2 * 5 * 120,
    # Both halves, a byte for each result, and each row's scale.
    Case("silu_and_mul_fp8", (3, 40)): 2 * 240 + 120 + 4 * 3,
    # Six heads in and out, and each token's 8 distinct cosines and 8 sines.
    Case("apply_rotary", (3, 4, 2, 16)): 2 * (2 * 3 * 6 * 16 + 3 * 16),
    # Every result, but only the inputs that the mask leaves.
    Case("causal_softmax", (2, 5, 8)): 2 * 2 * (40 + 4 + 5 + 6 + 7 + 8),
    # Three rows of the table, in and out, and their ids.
    Case("embedding", (3, 10, 16)): 2 * 2 * 48 + 8 * 3,
    # x and the result, half a byte for each weight, and each output's scale and zero point.
    Case("linear_quantized-int4", (2, 32, 24)): 2 * 2 * (32 + 24) + 32 * 24 // 2 + 3 * 24,
    # Likewise for the three projections of two experts out of four.
    Case("experts_quantized-int4", (1, 4, 2, 32, 16)): 2 * 2 * 32 + 2 * (3 * 256 + 3 * 64),
    # Seven keys and values of a byte each, though they take two pages; the query and the result.
    Case("paged_attention-fp8", (1, 4, 2, 16, 7, 4)): 2 * 7 * 32 + 2 * 2 * 64 + 4 * 3,
    # Three keys and values, in and out, and their slots.
    Case("write_cache", (3, 2, 16, 4)): 2 * 2 * 2 * 96 + 8 * 3,
}


@pytest.mark.parametrize("case", TRAFFIC, ids=lambda case: case.op)
def test_only_the_bytes_that_must_move_are_counted(session, case):
    assert session.measure(case).bytes == TRAFFIC[case]


def test_adam_is_measured_on_the_parameters_of_a_real_qwen3(session):
    transformers = pytest.importorskip("transformers")
    config = transformers.Qwen3Config(
        vocab_size=10,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=128,
    )
    count = transformers.Qwen3Model(config).num_parameters()
    # It reads the gradient, and reads and writes the parameter and both moments.
    assert session.measure(Case("multi_tensor_adam", (2, 128, 10))).bytes == 2 * 7 * count


@pytest.mark.parametrize(
    "op",
    [
        "linear",
        "linear_backward",
        "gemm",
        "gemm_backward",
        "linear_cross_entropy",
        "linear_log_probs",
    ],
)
def test_flops_are_those_that_pytorch_counts(op):
    call = (work := build(op)).call_of(work.formula)
    with FlopCounterMode(display=False) as counter:
        call()
    assert work.flops == counter.get_total_flops() > 0


@pytest.mark.parametrize(
    "op", [op for op in cases.OPERATORS if not (op.endswith("_backward") or tiny(op).is_attention)]
)
def test_the_compiled_peer_gets_one_whole_graph(op):
    torch.compiler.reset()
    work, twin = build(op), build(op)
    compiled = torch.compile(work.formula, backend="eager", dynamic=False, fullgraph=True)
    got, expected = work.call_of(compiled)(), twin.call_of(twin.formula)()
    torch.testing.assert_close(work.decode(got), twin.decode(expected))


@pytest.mark.parametrize("op", ["rms_norm", "rms_norm_backward", "swiglu_backward"])
def test_an_operator_needs_no_builder(session, op, monkeypatch):
    monkeypatch.delitem(measure._BUILDERS, op)
    case = Case(op, (3, 40))
    row = session.measure(case)
    assert (row.errors, row.bytes) == ({}, TRAFFIC[case])
    assert {"limit", "treadle", "eager"} <= row.microseconds.keys()


@pytest.mark.parametrize("op", ["scaled_softmax", "scaled_softmax_backward"])
def test_a_formula_and_an_entry_are_enough_for_a_new_operator(op, monkeypatch):
    def function(x, *, factor, provider=None):
        return treadle.causal_softmax(x, scale=factor, provider=provider)

    def causal_softmax(x, *, factor):
        return formulas.causal_softmax(x * factor)

    entry = Operator(cases.SOFTMAX, lambda shape: [shape], {"factor": 3.0})
    monkeypatch.setitem(cases.OPERATORS, op, entry)
    monkeypatch.setattr(treadle, "scaled_softmax", function, raising=False)
    monkeypatch.setattr(formulas, "scaled_softmax", causal_softmax, raising=False)
    with measure.Session("cpu", ["eager"], ["reference"]) as session:
        row = session.measure(tiny(op, "f32"))
        assert (row.errors, row.provider) == ({}, "native")
        assert set(row.microseconds) == {"limit", "treadle", "reference", "eager"}
        monkeypatch.setattr(treadle, "scaled_softmax", lambda x, factor: function(x, factor=1.0))
        assert "wrong result" in session.measure(tiny(op, "f32")).errors["treadle"]


def test_a_provider_gets_a_column_where_it_serves():
    with measure.Session("cpu", [], ["reference", "cublas"]) as session:
        row = session.measure(tiny("multi_tensor_adam"))
    assert (row.errors, set(row.microseconds)) == ({}, {"limit", "treadle", "reference"})


def test_a_wrong_result_is_reported_and_not_timed(session, monkeypatch):
    monkeypatch.setattr(formulas, "swiglu", formulas.geglu)
    row = session.measure(tiny("swiglu", "f32"))
    assert "wrong result" in row.errors["treadle"]
    assert row.failed
    assert "treadle" not in row.microseconds
    assert "limit" in row.microseconds


def test_an_output_that_is_never_written_is_caught(session, monkeypatch):
    assert not session.measure(tiny("rms_norm")).failed  # This leaves the right values behind.
    monkeypatch.setattr("treadle.bench.work.native_call", lambda *members: lambda **named: None)
    assert "wrong result" in session.measure(tiny("rms_norm")).errors["treadle"]


@pytest.mark.parametrize(
    "damage",
    [lambda x: x * 1.03, lambda x: x.index_fill(0, torch.tensor(5), 9), lambda x: x[1:]],
)
def test_the_check_catches_a_small_bias_one_bad_element_and_a_bad_shape(damage):
    expected = torch.randn(1 << 20)
    check.check(expected.bfloat16(), expected, 2**-7)
    with pytest.raises(check.WrongResult):
        check.check(damage(expected), expected, 2**-7)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("read", "written"), [(1600, 1600), (3210, 1600), (800, 1600), (6400, 4800), (15998, 2)]
)
def test_the_limit_moves_the_same_bytes_in_the_same_directions(read, written, in_place):
    memory = Memory(torch.device("cpu"), torch.float32)
    for split in limit.splits(read, written):
        probe = limit.probe(split, memory, in_place and read >= written)
        moved = {False: 0, True: 0}
        for (_, _, _, is_written, *_), tensor in zip(probe.func.members, probe.args, strict=True):
            moved[is_written] += 0 if tensor is None else tensor.nbytes
        assert list(moved.values()) == pytest.approx([read, written], abs=(read + written) / 100)
        probe()


@pytest.mark.parametrize(
    ("layout", "is_contiguous", "is_aligned"),
    [("dense", True, True), ("strided", False, True), ("unaligned", True, False)],
)
def test_a_layout_is_what_its_name_says_and_survives_a_copy(layout, is_contiguous, is_aligned):
    memory = Memory(torch.device("cpu"), torch.float32)
    memory.rewind(layout)
    tensor = memory.activations(3, 8)
    assert tensor.is_contiguous() == is_contiguous
    assert {row.data_ptr() % 16 == 0 for row in tensor} == {is_aligned}
    copy = duplicate(tensor)
    assert torch.equal(copy, tensor) and copy.data_ptr() != tensor.data_ptr()
    assert (copy.stride(), copy.data_ptr() % 16) == (tensor.stride(), tensor.data_ptr() % 16)


@pytest.mark.parametrize(("op", "is_cold"), [("linear", True), ("swiglu", False)])
def test_weights_overflow_the_cache_and_small_activations_stay_in_it(op, is_cold, monkeypatch):
    cache, footprints = 10_000, []

    def record(calls, device):
        tensors = [each for call in calls for each in call.args if torch.is_tensor(each)]
        footprints.append(sum({each.data_ptr(): each.nbytes for each in tensors}.values()))
        return 1.0

    monkeypatch.setattr(measure, "_MOST_COPIES", math.inf)
    monkeypatch.setattr(hardware, "cache_bytes", lambda device: cache)
    monkeypatch.setattr(timing, "by_wall_clock", record)
    with measure.Session("cpu", ["eager"]) as session:
        row = session.measure(tiny(op, "f32"))
    assert (row.errors, row.cold) == ({}, is_cold)
    assert len(footprints) >= len(row.microseconds) == 3
    assert all(size > 2 * cache if is_cold else size < cache for size in footprints)


def test_a_time_is_the_mean_of_the_calls_and_ignores_one_stall(monkeypatch):
    clock = {"seconds": 0.0, "calls": 0}

    def spend(seconds):
        clock["calls"] += 1
        clock["seconds"] += seconds + (clock["calls"] == 4)

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock["seconds"])
    calls = [lambda: spend(10e-6), lambda: spend(30e-6)]
    microseconds = timing.by_wall_clock(calls, torch.device("cpu"))
    assert clock["seconds"] > 1 and microseconds == pytest.approx(20)


def test_sides_that_take_turns_share_a_drift_alike():
    clock = itertools.count()
    times = timing.in_turns({name: lambda: next(clock) for name in "abc"})
    assert times == {"a": 6, "b": 7, "c": 8}  # One after the other, they would be 5 apart.


ATTENTION = [op for op in cases.OPERATORS if tiny(op).is_attention]


@pytest.mark.parametrize("op", ATTENTION)
def test_attentions_flops_count_the_scores_that_are_seen(op):
    work = build(op)
    members = work.ours.keywords
    masking = {name: members.get(name) for name in ("causal", "window", "query_starts")}
    tokens = members["query"].shape[-3]
    scores = formulas.attention_mask(tokens, tokens, "cpu", **masking).sum().item()
    products = 5 if op.endswith("_backward") else 2
    assert work.flops == 2 * products * scores * members["query"].numel() // tokens


def separate_sequences(query, key, value, starts, key_starts, longest, most_keys, window_size):
    """What the manual says of varlen_attn, which needs a GPU."""
    assert longest == most_keys == starts.diff().max() and window_size[1] == 0
    window = window_size[0] + 1 or None
    return formulas.attention(query, key, value, causal=True, window=window, query_starts=starts)


@pytest.mark.parametrize("op", ATTENTION)
def test_each_of_attentions_peers_computes_the_same(op, device, monkeypatch):
    variant = op.removesuffix("_backward").partition("-")[2]
    expected = {"packed": {"varlen"}, "window": {"varlen"}, "softcap": set(), "sinks": set()}
    monkeypatch.setattr(peers, "is_available", lambda name, device: True)
    if device == "cpu":
        monkeypatch.setattr(attention_peers, "_varlen_attn", lambda: (separate_sequences, {}))
    with measure.Session(device, ["cudnn", "flash", "efficient", "varlen", "liger"]) as session:
        row = session.measure(Case(op, (2, 128, 4, 2, 64)))
    assert row.errors == {}
    # A back end that lacks a kernel is left out.
    assert row.microseconds.keys() - {"cudnn", "efficient"} == {
        "treadle",
        *expected.get(variant, {"flash"}),
    }


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("op", [op for op in ATTENTION if not op.endswith("_backward")])
def test_flex_attention_gets_the_same_masks_and_scores(op, monkeypatch):
    uncompiled = attention_peers._flex_attention
    monkeypatch.setattr(attention_peers, "_compiled_flex_attention", lambda: uncompiled)
    work = build(op)
    out = work.peers["flex"](*[each.detach() for each in work.inputs])
    torch.testing.assert_close([out], work.expected())


@pytest.mark.parametrize("op", ["paged_attention-fp8", "experts_quantized-int4"])
def test_what_is_quantised_is_timed_beside_what_is_not(session, op):
    row = session.measure(tiny(op))
    assert row.errors == {} and results.UNQUANTISED in row.microseconds


@pytest.mark.gpu
def test_every_installed_peer_is_captured():
    with measure.Session("cuda", cases.PEERS) as session:
        row = session.measure(Case("rms_norm_backward", (8, 256)))
    assert row.errors == {}
    assert "compile" in row.microseconds


def test_trls_head_is_a_peer_of_the_log_probabilities_alone(device, monkeypatch):
    pytest.importorskip("trl", "1.20")
    monkeypatch.setattr(peers, "is_available", lambda name, device: True)
    with measure.Session(device, ["trl"]) as session:
        rows = [
            session.measure(Case(f"linear_{op}", (6, 16, 40)))
            for op in ("log_probs", "cross_entropy")
        ]
    assert [(row.errors, "trl" in row.microseconds) for row in rows] == [({}, True), ({}, False)]


def test_the_cpu_leaves_out_only_the_largest_shapes_of_a_suite():
    on_gpu, on_cpu = (
        set(cases.select(on_cpu=on_cpu, ops=["swiglu"], suites=["sweep"]))
        for on_cpu in (False, True)
    )
    assert on_cpu < on_gpu
    kept, left_out = (
        [math.prod(case.shape) for case in each] for each in (on_cpu, on_gpu - on_cpu)
    )
    assert max(kept) < min(left_out)
    largest = max(on_gpu, key=lambda case: math.prod(case.shape))
    assert cases.select(on_cpu=True, ops=["swiglu"], shapes=[largest.shape]) == [largest]


def test_the_shapes_between_are_none_of_the_sweeps():
    sweep, between = (cases.select(on_cpu=False, suites=[name]) for name in ("sweep", "between"))
    assert not set(sweep) & set(between)


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ({"ops": ["swiglu"], "rows": [2, 3], "widths": [5]}, ["2x5", "3x5"]),
        ({"ops": ["gemm"], "shapes": [(1, 2, 3, 4)], "dtypes": ["f16"]}, ["1x2x3x4 f16"]),
    ],
)
def test_given_axes_replace_the_suites(options, labels):
    assert [case.label for case in cases.select(on_cpu=True, **options)] == labels


def test_the_axes_that_are_not_given_stay_the_suites():
    def shapes(op, **options):
        return {case.shape for case in cases.select(on_cpu=False, ops=[op], **options)}

    assert shapes("swiglu", widths=[5]) == {(rows, 5) for rows, _ in shapes("swiglu")}
    assert shapes("apply_rotary", rows=[7]) == {(7, *rest) for _, *rest in shapes("apply_rotary")}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--ops layer_norm", "no operator matches 'layer_norm'; known: "),
        ("--ops linear --shapes 8x8", "rows x inputs x outputs"),
        ("--ops linear --widths 8", "not --widths"),
        ("--shapes 8x8 --rows 8", "not both"),
        ("--ops call --suite between", "nothing to measure"),
        ("--plot plot.gif", ".svg or .png"),
        ("--json missing/results.json", "cannot write"),
    ],
)
def test_a_bad_request_is_refused(words, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run("--json", "results.json", *words.split()) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("words", ["--rows 0", "--shapes 8x", "--dtype f8", "--peers jax"])
def test_a_bad_value_is_refused(words):
    with pytest.raises(SystemExit, match="2"):
        run(*words.split())


@pytest.mark.parametrize("name", ["tpu", "cuda:99"])
def test_a_missing_device_is_refused(name):
    with pytest.raises(ValueError, match=name):
        measure.Session(name, [])


def test_the_command_compiles_in_two_processes_and_stores_every_row(tmp_path, capsys):
    path = tmp_path / "results.json"
    options = "--device cpu --ops rms_norm,swiglu_* --rows 2,3 --widths 64 --jobs 2"
    assert run(*options.split(), "--json", path) == 0
    stored = json.loads(path.read_text())
    assert (stored["version"], stored["versions"]["torch"]) == (1, torch.__version__)
    assert sorted((row["op"], row["shape"]) for row in stored["rows"]) == [
        (op, [rows, 64]) for op in ("rms_norm", "swiglu_backward") for rows in (2, 3)
    ]
    assert all(set(row["microseconds"]) == {"limit", "treadle", "eager"} for row in stored["rows"])
    assert "swiglu_backward\n" in capsys.readouterr().out


def test_the_run_goes_on_after_a_worker_dies():
    settings = workers.Settings("cpu", [], [], jobs=1, timeout=600)
    with contextlib.closing(workers.Workers(settings)) as pool:
        rows = pool.measure([tiny("geglu"), tiny("swiglu"), tiny("swiglu", "f16"), tiny("argmax")])
        assert not next(rows).failed
        pool._workers[0]._process.kill()
        crashed, skipped, later = rows
    assert "status -9" in crashed.errors[results.OURS]
    assert "skipped" in skipped.errors[results.OURS]
    assert not later.failed
