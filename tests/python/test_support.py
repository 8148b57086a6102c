"""docs/support.md says what the registry does. `treadle info --support` prints its tables."""

from pathlib import Path

import pytest

from treadle import _native
from treadle._providers import reports_on
from treadle.cli import main

PAGE = Path(__file__).parents[2] / "docs" / "support.md"


def cells(markdown, device):
    """The dtypes of each (operator, provider) that is served."""
    section = markdown.partition(f"## {device}\n")[2].partition("\n## ")[0]
    rows = [
        [cell.strip(" `") for cell in line.strip("|").split("|")]
        for line in section.splitlines()
        if line.startswith("| ")
    ]
    return {
        (op, provider): dtypes
        for op, *row in rows[1:]
        for provider, dtypes in zip(rows[0][1:], row, strict=True)
        if dtypes != "-"
    }


@pytest.mark.parametrize("kind", _native.device_types())
def test_the_page_is_current(kind, capsys):
    """Where the device is missing, a built provider still says which operators it has."""
    verdicts = {
        (op, report.provider): report.verdict
        for op in _native.operator_names()
        for report in reports_on(op, kind)
        if report.verdict != "not built"
    }
    if not verdicts:
        pytest.skip(f"the {kind} back end was not built")
    built = {provider for _, provider in verdicts}
    written = {key: cell for key, cell in cells(PAGE.read_text(), kind).items() if key[1] in built}
    assert set(written) == {key for key in verdicts if verdicts[key] != "not implemented"}

    assert main(["info", "--support"]) == 0
    printed = cells(capsys.readouterr().out, kind)
    assert set(printed) == {key for key in verdicts if verdicts[key] == "available"}
    for key, dtypes in printed.items():
        # oneDNN's 16-bit dtypes depend on the processor and on its own release.
        assert dtypes.startswith("f32") if key[1] == "onednn" else dtypes == written[key], key
