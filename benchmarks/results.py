"""Results on disk: a JSONL file for each suite, whose first line describes the machine."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.case import PEERS


@dataclass(frozen=True)
class Result:
    suite: str
    cell: str
    implementation: str
    bytes: int
    status: str  # ok, wrong, missing, fails, crashes or hangs
    microseconds: float | None = None
    error: float | None = None
    allocated: int | None = None
    detail: str | None = None


@dataclass
class Cell:
    """The results for one line of the table. Only those that are right count in a ratio."""

    results: dict[str, Result] = field(default_factory=dict)

    def time(self, implementation: str) -> float | None:
        result = self.results.get(implementation)
        return result.microseconds if result and result.status == "ok" else None

    def speedup(self, *others: str, of: str = "normkern") -> float | None:
        """How many times as fast `of` is as the fastest of `others`."""
        ours = self.time(of)
        theirs = [time for other in others if (time := self.time(other))]
        return min(theirs) / ours if ours and theirs else None

    @property
    def share_of_copy(self) -> float | None:
        return self.speedup("copy")

    @property
    def against_best_peer(self) -> float | None:
        return self.speedup(*PEERS)


@dataclass
class SuiteResults:
    machine: dict[str, Any]
    cells: dict[str, Cell]


class Writer:
    """Appends each result as it comes. A suite's file is replaced when its first result does."""

    def __init__(self, folder: Path, machine: dict[str, Any]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._machine = folder, machine
        self._started: set[str] = set()

    def write(self, result: Result) -> None:
        path = self._folder / f"{result.suite}.jsonl"
        if result.suite not in self._started:
            self._started.add(result.suite)
            path.write_text(json.dumps(self._machine) + "\n")
        fields = {name: value for name, value in asdict(result).items() if value is not None}
        with path.open("a") as file:
            file.write(json.dumps(fields) + "\n")


def read(folder: Path, suites: Iterable[str]) -> dict[str, SuiteResults]:
    """Those of `suites` that have a file in `folder`."""
    paths = {suite: folder / f"{suite}.jsonl" for suite in suites}
    return {suite: _read_suite(path) for suite, path in paths.items() if path.exists()}


def _read_suite(path: Path) -> SuiteResults:
    machine, *records = map(json.loads, path.read_text().splitlines())
    # Failures are written first; taking the cells from the timings keeps the suite's own order.
    records.sort(key=lambda record: "microseconds" not in record)
    cells: dict[str, Cell] = {}
    for record in records:
        result = Result(**record)
        cells.setdefault(result.cell, Cell()).results[result.implementation] = result
    return SuiteResults(machine, cells)
