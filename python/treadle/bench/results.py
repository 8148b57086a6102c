"""Measurements, and the writing of the file that stores them. `reader` reads it."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from treadle.bench.cases import PEERS, Case

FORMAT = "treadle-bench"
JOBS_FORMAT = "treadle-bench-jobs"
VERSION = 1

# The columns that are neither a peer nor a provider.
OURS = "treadle"
LIMIT = "limit"
EAGER_F32 = "eager_f32"  # PyTorch in f32, since many CPUs have no fast 16-bit product.
UNQUANTISED = "unquantised"  # Treadle on a cache or weight of the same values, unquantised.
# Starts the error of a call that an NPU's providers do not serve, which is no failure.
REFUSED = "refused: "


@dataclass(frozen=True)
class Environment:
    device: str
    hardware: str
    instruction_set: str
    date: str
    versions: dict[str, str]

    def __str__(self) -> str:
        names = sorted(self.versions, key=lambda name: (name != "treadle", name != "torch", name))
        versions = ", ".join(f"{name} {self.versions[name]}" for name in names)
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

    def speed_over(self, *columns: str, side: str = OURS) -> float | None:
        """Treadle's speed as a multiple of that of the fastest of these columns."""
        times = [self.microseconds[name] for name in columns if name in self.microseconds]
        return min(times) / self.microseconds[side] if times and side in self.microseconds else None

    @property
    def failed(self) -> bool:
        """Whether anything of Treadle's failed; a peer's failure is only reported."""
        return any(
            column not in (*PEERS, EAGER_F32) and not self.is_refused(column)
            for column in self.errors
        )

    def is_refused(self, column: str) -> bool:
        return self.errors.get(column, "").startswith(REFUSED)


@dataclass(frozen=True)
class JobTiming:
    ms: float
    first_s: float  # The first step or generation, with any compilation.
    peak_gib: float | None  # On a GPU.
    first_loss: float  # From the same weights on every side. Of a generation, the prompt's.
    last_loss: float | None  # Of training.


@dataclass(frozen=True)
class JobRow:
    """One side of a job: its timing, or what it lacks, or how it failed."""

    job: str
    side: str
    timing: JobTiming | None = None
    missing: str = ""
    error: str = ""


def write_jobs(path: Path, environment: Environment, rows: Sequence[JobRow]) -> None:
    stored = {"format": JOBS_FORMAT, "version": VERSION, **dataclasses.asdict(environment)}
    stored["rows"] = [dataclasses.asdict(row) for row in rows]
    path.write_text(json.dumps(stored, indent=1) + "\n")


class Writer:
    """Appends rows to a file that is valid JSON after each, so a run may be cut short."""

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
