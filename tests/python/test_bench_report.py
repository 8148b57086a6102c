"""The half of `treadle bench` that stores, reads and shows results."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from treadle.bench import reader, report, results, svg
from treadle.bench.cases import Case
from treadle.bench.results import Environment, Row
from treadle.cli import main

VERSION_1 = Path(__file__).parent / "data" / "bench_v1.json"
GPU = Environment("cuda", "a GPU", "", "2026-01-01", {"torch": "2.11"})


def run(*words):
    return main(["bench", *map(str, words)])


def row(op, shape, size=1000, cold=False, errors=None, **times):
    return Row(Case(op, shape), size, 0, cold, "native", times, errors or {})


def table(title, *rows):
    """The cells of a table in the report, by the first of each line."""
    section = report.render(GPU, rows, markdown=True).partition(f"### {title}")[2]
    lines = section.partition("###")[0].strip().splitlines()
    cells = [line[2:-2].split(" | ") for line in lines if line.startswith("| ")]
    return {first: rest for first, *rest in cells[2:]}


def with_values(text, in_row=True, **values):
    """The file with these pieces of JSON in its third row, or in its header."""
    stored = json.loads(text)
    (stored["rows"][2] if in_row else stored).update({key: f"<{key}>" for key in values})
    return re.sub(r'"<(\w+)>"', lambda found: values[found[1]], json.dumps(stored))


@pytest.fixture
def refusal(tmp_path, capsys):
    """Gives the message for a file, which must be refused with nothing printed or written."""

    def refuse(data):
        path = tmp_path / "bad.json"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        assert run("--from", VERSION_1, path, "--json", tmp_path / "copy.json") == 2
        out, message = capsys.readouterr()
        assert (out, list(tmp_path.iterdir())) == ("", [path])
        assert str(path) in message and len(message.replace(str(path), "")) < 250
        return message

    return refuse


def test_version_1_is_read_and_written_back_unchanged(tmp_path):
    assert run("--from", VERSION_1, "--json", tmp_path / "copy.json") == 0
    assert json.loads((tmp_path / "copy.json").read_text()) == json.loads(VERSION_1.read_text())


def test_stored_results_can_be_narrowed_and_printed_as_markdown(capsys):
    assert run("--from", VERSION_1, "--ops", "linear", "--markdown") == 0
    text = capsys.readouterr().out
    assert "### linear\n\n| rows x inputs x outputs | limit | treadle | eager |" in text
    assert "rms_norm" not in text


def test_the_file_is_whole_after_every_row(tmp_path):
    path, rows = tmp_path / "results.json", [row("geglu", (n, 8), treadle=2.5) for n in (1, 2)]
    writer = results.Writer(path, GPU)
    for count, each in enumerate(rows):
        assert reader.load([path]) == (GPU, rows[:count])
        writer.add(each)
    assert reader.load([path]) == (GPU, rows)


def test_a_later_file_replaces_a_case_but_other_hardware_is_refused(tmp_path):
    paths = [tmp_path / "old.json", tmp_path / "new.json"]
    for path, time in zip(paths, (1, 2), strict=True):
        results.Writer(path, GPU).add(row("geglu", (1, 8), treadle=time))
    assert reader.load(paths)[1] == [row("geglu", (1, 8), treadle=2)]
    with pytest.raises(ValueError, match="different hardware"):
        reader.load([*paths, VERSION_1])


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent="\t", sort_keys=True).encode(),
        lambda text: json.dumps(json.loads(text, parse_int=float)).encode(),
        lambda text: re.sub(r"(?<=: )\d+\.\d+", r'"\g<0>"', text).encode(),
        lambda text: text.replace("true", "1").replace("false", "0").encode(),
        lambda text: text.replace('"op"', '"note": [null], "op"').encode(),
    ],
    ids=["bom", "powershell", "sorted", "floats", "quoted", "numeric_flags", "more_keys"],
)
def test_a_file_saved_another_way_gives_the_same_report(save, tmp_path, capsys):
    (tmp_path / "saved.json").write_bytes(save(VERSION_1.read_text()))
    assert run("--from", VERSION_1) == 0
    expected = capsys.readouterr()
    assert run("--from", tmp_path / "saved.json") == 0
    assert capsys.readouterr() == expected


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("microseconds", '{"treadle": null}', "8192x4096): microseconds['treadle'] is null"),
        *[
            ("microseconds", f'{{"limit": {time}}}', "expected a time")
            for time in ("0", "-1", "NaN", "1e999", "1e-320", "true", '"1,5"', "[]", "9" * 400)
        ],
        ("microseconds", '{"limit": 1, "limit": 2}', "the key 'limit' repeats"),
        ("microseconds", '{"\\ud800": 1}', "a key of microseconds"),
        ("microseconds", "[]", "expected an object"),
        *[
            (key, count, "expected a whole number")
            for key in ("bytes", "flops")
            for count in ("9" * 400, "9" * 5000, "-1", "1.5", "null")
        ],
        ("shape", f"[8, {'9' * 400}]", "a size in shape"),
        ("shape", "[8, 0]", "a size in shape is 0"),
        ("shape", '"128"', "expected a list"),
        ("shape", "[8]", "rows x width"),
        ("shape", "[" * 100 + "]" * 100, "a size in shape"),
        ("shape", "[" * 10**6 + "]" * 10**6, "nested too deeply"),
        ("errors", '{"a":' * 10**6 + "1" + "}" * 10**6, "nested too deeply"),
        ("errors", '{"liger": null}', "expected text"),
        ("op", '"softplus"', "op is 'softplus'"),
        ("op", "[]", "expected text"),
        ("dtype", "{}", "'bf16' or"),
        ("layout", '"sparse"', "'dense' or"),
        ("cold", '"false"', "expected true or false"),
        ("provider", "null", "provider is null"),
        ("provider", "native", "this is not JSON"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_value_is_refused_by_its_row(key, value, cause, refusal):
    message = refusal(with_values(VERSION_1.read_text(), **{key: value}))
    assert "row 3" in message and cause in message


def test_a_missing_key_is_named(refusal):
    for key in json.loads(VERSION_1.read_text()):
        stored = json.loads(VERSION_1.read_text())
        del stored[key]
        assert f"{key} is missing" in refusal(json.dumps(stored))
    for key in json.loads(VERSION_1.read_text())["rows"][0]:
        stored = json.loads(VERSION_1.read_text())
        del stored["rows"][2][key]
        assert re.search(f"row 3.*: {key} is missing", refusal(json.dumps(stored)))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: "", "this is not JSON"),
        (lambda text: text[: text.index("[8192")], "row 3: this is not JSON"),
        (lambda text: text + text, "this is not JSON"),
        (lambda text: "[]", "expected an object"),
        (lambda text: "[" * 10**6, "nested too deeply"),
        (lambda text: text.replace("(R)", "\xae").encode("latin-1"), "not Unicode text"),
        (lambda text: text.replace("treadle-bench", "treadle-bench-train"), "format is"),
        (lambda text: with_values(text, False, version="2"), "version is 2; expected 1"),
        (lambda text: with_values(text, False, hardware="null"), "hardware is null"),
        (lambda text: with_values(text, False, versions="[]"), "versions is []"),
        (lambda text: with_values(text, False, rows="{}"), "rows is {}; expected a list"),
        (lambda text: with_values(text, False, rows="[null]"), "row 1 is null"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(damage, cause, refusal):
    assert cause in refusal(damage(VERSION_1.read_text()))


@pytest.mark.parametrize("name", ["absent.json", "."])
def test_a_path_that_is_no_file_is_refused(name, tmp_path, capsys):
    assert run("--from", tmp_path / name) == 2
    assert str(tmp_path) in capsys.readouterr().err


@pytest.mark.parametrize(("column", "status"), [("treadle", 1), ("cublas", 1), ("liger", 0)])
def test_only_a_failure_of_treadles_fails_the_command(column, status, tmp_path, capsys):
    results.Writer(tmp_path / "r.json", GPU).add(row("geglu", (1, 8), errors={column: "it broke"}))
    assert run("--from", tmp_path / "r.json") == status
    assert f"- geglu 1x8, {column}: it broke" in capsys.readouterr().out


def test_a_line_of_the_table():
    one = row(
        "rms_norm", (8, 128), 4000, eager=6.0, limit=1.5, liger=3.0, treadle=2.0, native=12.34
    )
    header, line = report.render(GPU, [one], markdown=True).split("\n")[5:8:2]
    assert header.startswith("| rows x width | limit | treadle | native | eager | liger | of limit")
    assert (
        line == "| 8x128 | 1.50 | 2.00 | 12.3 | 6.00 | 3.00 | 75.0% | 1.50x | 2.0 GB/s | native |"
    )


def test_an_operator_is_summed_up_by_its_geometric_mean_and_its_worst_shape():
    rows = [
        row("geglu", (1, 8), treadle=1, eager=9, compile=8, limit=0.1),
        row("geglu", (2, 8), cold=True, treadle=2, eager=1, limit=0.5),
        row("geglu", (3, 8), cold=True, treadle=1, liger=2, limit=1),
        row("geglu", (4, 8), errors={"treadle": "wrong result"}, eager=1),
    ]
    # The cube root of 8 * 0.5 * 2; and out of cache, the square root of 25% * 100%.
    assert table("Operators", *rows) == {"geglu": ["4", "2.00x", "0.50x", "50.0%", "25.0%", "2x8"]}


def test_every_loss_is_listed_with_its_winner_and_the_worst_first():
    losses = table(
        "More than 3% behind",
        row("rms_norm", (1, 8), treadle=1.04, eager=1),
        row("rms_norm", (2, 8), treadle=1.02, eager=1),
        row("rms_norm", (3, 8), treadle=2, eager=3, limit=1, cublas=1, eager_f32=1),
        row("geglu", (1, 8), treadle=4, eager=3, liger=1),
    )
    assert list(losses.items()) == [
        ("geglu 1x8", ["4.00", "liger", "1.00", "0.25x"]),
        ("rms_norm 1x8", ["1.04", "eager", "1.00", "0.96x"]),
    ]


@pytest.mark.parametrize(
    ("op", "shape", "megabytes", "kinds"),
    [
        ("rms_norm", (128, 4096), 2, {"forward, up to 128 rows"}),
        ("rms_norm", (2, 65, 4096), 2, set()),
        ("swiglu_backward", (1, 4096), 1, set()),
        ("rms_norm", (8192, 4096), 134, {"norms, activations and rotations, from 128 MB"}),
        ("rms_norm", (8192, 4097), 134, {"forward, odd or unaligned, from 128 MB"}),
        ("causal_softmax", (32, 2048, 2048), 403, {"causal softmax, from 128 MB"}),
        ("rms_norm_fp8", (16384, 4096), 201, {"fp8, from 128 MB"}),
        ("geglu_backward", (8192, 4096), 336, {"backward and Adam, from 128 MB"}),
        ("linear", (8, 1024, 1024), 2, {"linear, 1 to 8 rows, weights up to 16 MB"}),
        ("linear", (8, 4096, 4096), 34, set()),
        ("linear", (1, 4096, 14336), 117, {"linear, 1 to 8 rows, weights above 100 MB"}),
        ("linear", (9, 1024, 1024), 2, {"linear, 9 to 128 rows, weights up to 16 MB"}),
        ("gemm", (1, 128, 64, 64), 1, {"products, from 128 rows"}),
        ("gemm", (128, 9, 64, 64), 1, set()),
    ],
)
def test_a_case_counts_as_the_kinds_of_work_whose_names_fit_it(op, shape, megabytes, kinds):
    found = table("Kinds of work", row(op, shape, megabytes * 10**6, treadle=1, eager=2, limit=1))
    assert found.keys() - {"row operators"} == {*kinds, "every shape"}
    assert ("row operators" in found) == (op not in ("linear", "gemm"))


def test_attention_is_summed_up_against_each_of_its_peers():
    shape, paged = (8, 2048, 16, 8, 128), (32, 32, 8, 128, 4096, 16)
    kinds = table(
        "Kinds of work",
        row("attention", shape, treadle=2, native=5, cudnn=3, flash=4),
        row("attention", (*shape[:4], 256), treadle=1, cudnn=9, flash=4),
        row("attention-packed_backward", shape, treadle=1, varlen=1, eager=7),
        row("paged_attention", paged, 10**8, treadle=1, limit=1),
        row("paged_attention-fp8", paged, 3 * 10**8, treadle=2, limit=1, unquantised=3),
    )
    assert {name: cells[:3] for name, cells in kinds.items() if name != "every shape"} == {
        "attention, head sizes 64 and 128": ["cudnn", "1", "1.50x"],
        "attention by native, head sizes 64 and 128": ["flash", "1", "0.80x"],
        "attention: packed, window, cap, sinks or head size 256": ["best peer", "2", "2.00x"],
        "paged decoding in fp8, from 256 MB": ["limit", "1", "50.0%"],
        "fp8's gain in that": ["unquantised", "1", "1.50x"],
    }


def test_a_summary_is_the_report_less_its_tables_of_shapes(capsys):
    assert run("--from", VERSION_1, "--markdown") == 0
    head, *sections = capsys.readouterr().out.split("### ")
    assert run("--from", VERSION_1, "--markdown", "--summary") == 0
    assert [each.partition("\n")[0] for each in sections[:2]] == ["rms_norm", "linear"]
    assert capsys.readouterr().out.split("### ") == [head, *sections[2:]]


def test_plots(tmp_path):
    pytest.importorskip("matplotlib")
    for name in ("plot.svg", "plot.png"):
        assert run("--from", VERSION_1, "--plot", tmp_path / name) == 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    drawing = (tmp_path / "plot.svg").read_text()
    for label in ("rms_norm", "linear", "limit", "treadle", "PyTorch eager", "128x2048"):
        assert f">{label}</text>" in drawing


def test_attention_is_plotted_by_its_arithmetic(tmp_path):
    pytest.importorskip("matplotlib")
    one = row("attention", (1, 8, 1, 1, 64), treadle=2, cudnn=3)
    one.flops = 10**6
    results.Writer(tmp_path / "r.json", GPU).add(one)
    assert run("--from", tmp_path / "r.json", "--plot", tmp_path / "plot.svg") == 0
    for label in ("GFLOP/s", "cuDNN", "500"):
        assert f">{label}</text>" in (tmp_path / "plot.svg").read_text()


def test_a_plot_takes_any_name(tmp_path):
    pytest.importorskip("matplotlib")
    odd = Environment("cpu", "$\\x$ <&\0", "", "", {})
    results.Writer(tmp_path / "r.json", odd).add(row("geglu", (1, 8), limit=1, **{"$^$": 2}))
    assert run("--from", tmp_path / "r.json", "--plot", tmp_path / "plot.svg") == 0
    texts = {
        each.text.strip() for each in ElementTree.parse(tmp_path / "plot.svg").findall(".//{*}text")
    }
    assert {"$\\x$ <&", "$^$"} <= texts


def test_a_compact_drawing_keeps_its_shapes_styles_and_clipping():
    drawing = svg.compact("""<svg xmlns="http://www.w3.org/2000/svg">
      <g id="axes"><g id="line" clip-path="url(#box)">
        <path d="M 1.04 2
                 L 3.26 -4.999" style="stroke: red"/>
      </g><text x="7.51" style="fill: blue">0.125</text><path style="stroke: red"/></g>
    </svg>""")
    clipped, text, other, sheet = ElementTree.fromstring(drawing)
    assert (clipped.get("clip-path"), clipped[0].get("d")) == ("url(#box)", "M 1 2 L 3.3 -5")
    assert (text.get("x"), text.text) == ("7.5", "0.125")
    styles = dict(re.findall(r"\.(\w+)\{(.*?)\}", sheet.text))
    used = [styles[each.get("class")] for each in (clipped[0], text, other)]
    assert used == ["stroke: red", "fill: blue", "stroke: red"] and len(styles) == 2
