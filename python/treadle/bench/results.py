"""Measurements, and the file that stores them."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.bench.cases import DTYPES, PEERS, Case

FORMAT = "treadle-bench"
VERSION = 1

# The columns that are neither a peer nor a provider.
OURS = "treadle"
LIMIT = "limit"
EAGER_F32 = "eager_f32"


@dataclass(frozen=True)
class Environment:
    device: str
    hardware: str
    instruction_set: str
    date: str
    versions: dict[str, str]

    def __str__(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return f"{self.hardware}; {versions}; {self.date}"


@dataclass
class Row:
    case: Case
    bytes: int = 0
    flops: int = 0
    cold: bool = False  # Whether the data came from memory, not from a cache.
    provider: str = ""
    microseconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    def speed_over(self, *columns: str) -> float | None:
        """Treadle's speed as a multiple of that of the fastest of these columns."""
        times = [self.microseconds[name] for name in columns if name in self.microseconds]
        return min(times) / self.microseconds[OURS] if times and OURS in self.microseconds else None

    @property
    def failed(self) -> bool:
        """Whether anything of Treadle's failed; a peer's failure is only reported."""
        return any(column not in (*PEERS, EAGER_F32) for column in self.errors)


class Writer:
    """Keeps a file that is complete JSON after every row."""

    _END = b"\n]}\n"

    def __init__(self, path: Path, environment: Environment) -> None:
        header = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(environment)}
        path.write_bytes(json.dumps(header)[:-1].encode() + b', "rows": [' + self._END)
        self._path = path
        self._separator = "\n"

    def add(self, row: Row) -> None:
        record = dataclasses.asdict(row)
        record["microseconds"] = {key: round(value, 3) for key, value in row.microseconds.items()}
        line = self._separator + json.dumps({**record.pop("case"), **record})
        with self._path.open("r+b") as file:
            file.seek(-len(self._END), 2)
            file.write(line.encode() + self._END)
        self._separator = ",\n"


def _parse_row(record: dict[str, Any]) -> Row:
    shape = tuple(int(size) for size in record["shape"])
    case = Case(record["op"], shape, record["dtype"], str(record["layout"]))
    times = {column: float(time) for column, time in record["microseconds"].items()}
    if not case.family.fits(shape) or case.dtype not in DTYPES:
        raise ValueError(f"{case.op} has no case {case.label}")
    if not all(0 < time < math.inf for time in times.values()):
        raise ValueError(f"a time of {case.op} {case.label} is not a positive number")
    return Row(
        case,
        int(record["bytes"]),
        int(record["flops"]),
        bool(record["cold"]),
        str(record["provider"]),
        times,
        {column: str(text) for column, text in record["errors"].items()},
    )


def _read(path: Path) -> tuple[Environment, list[Row]]:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise ValueError(f"its format is {stored['format']!r}")
        if stored["version"] != VERSION:
            raise ValueError(f"it has version {stored['version']}; this Treadle reads {VERSION}")
        texts = {key: str(stored[key]) for key in ("device", "hardware", "instruction_set", "date")}
        environment = Environment(**texts, versions=dict(stored["versions"]))
        return environment, [_parse_row(record) for record in stored["rows"]]
    except KeyError as error:
        raise ValueError(
            f"cannot read results from {path}: {error} is missing or unknown"
        ) from None
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"cannot read results from {path}: {error}") from None


def load(paths: Sequence[Path]) -> tuple[Environment, list[Row]]:
    """Merges runs on one kind of hardware. A later row replaces an earlier one of its case."""
    runs = [_read(path) for path in paths]
    hardware = {environment.hardware for environment, _ in runs}
    if len(hardware) > 1:
        raise ValueError(f"these results are of different hardware: {'; '.join(sorted(hardware))}")
    return runs[-1][0], list({row.case: row for _, rows in runs for row in rows}.values())
