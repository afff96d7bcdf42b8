"""models.jsonl: a line for each workload, with the machine that it ran on."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

FILE = "models.jsonl"


class Kernel(NamedTuple):
    name: str
    milliseconds: float
    launches: int


class Profile(NamedTuple):
    kernel_ms: float
    outside_floor_ms: float
    launches: int
    kernels: list[Kernel]


@dataclass
class Result:
    """One variant's figures for one step. Those that were not measured are None."""

    wall_ms: float | None = None
    wall_error: float | None = None  # The standard error of that median, as a share of it.
    rounds: int | None = None
    kernel_ms: float | None = None
    outside_floor_ms: float | None = None
    launches: int | None = None
    peak_bytes: int | None = None
    weight_bytes: int | None = None
    first_seconds: float | None = None
    resized_seconds: float | None = None
    distance: float | None = None  # From the stock model's output, in relative L2 norm.
    kernels: list[Kernel] = field(default_factory=list)  # The slowest outside the floor.
    # For a patched variant: how many modules `patch` changed, and how many it left for each reason.
    patched: int | None = None
    skipped: dict[str, int] = field(default_factory=dict)
    error: str | None = None


@dataclass
class Record:
    """One workload in one run. Wall times depend on the host, so runs are never mixed."""

    workload: str
    machine: dict[str, Any]
    shape: str = ""
    variants: dict[str, Result] = field(default_factory=dict)
    error: str | None = None


def read(folder: Path) -> dict[str, Record]:
    path, records = folder / FILE, {}
    for line in map(json.loads, path.read_text().splitlines() if path.exists() else []):
        variants = {name: _result(each) for name, each in line["variants"].items()}
        records[line["workload"]] = Record(**{**line, "variants": variants})
    return records


def store(folder: Path, record: Record) -> None:
    """Replaces this workload's line, and keeps those of the others.

    The file is replaced in one step, so it is whole even if the run is killed.
    """
    records = read(folder)
    records[record.workload] = record
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{FILE}.new"
    draft.write_text("".join(json.dumps(asdict(each)) + "\n" for each in records.values()))
    draft.replace(folder / FILE)


def _result(fields: dict[str, Any]) -> Result:
    return Result(**{**fields, "kernels": [Kernel(*kernel) for kernel in fields["kernels"]]})
