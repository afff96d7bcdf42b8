"""Results on disk: a JSONL file for each suite.

A line describes either a run's machine, or one result of the last run described. A file holds
several runs once some of its cells have been measured again and merged into it.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.case import PEERS
from benchmarks.suites import SUITES

Machine = dict[str, Any]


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
    machine: Machine = field(default_factory=dict)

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
    cells: dict[str, Cell]

    @property
    def gpus(self) -> list[str]:
        return gpus_of(self.cells.values())

    @property
    def runs(self) -> list[tuple[Machine, dict[str, Cell]]]:
        """The cells, by the run that measured them."""
        runs: dict[str, tuple[Machine, dict[str, Cell]]] = {}
        for label, cell in self.cells.items():
            runs.setdefault(json.dumps(cell.machine), (cell.machine, {}))[1][label] = cell
        return list(runs.values())


class Writer:
    """Appends each result as it comes. A suite's file is replaced when its first result does."""

    def __init__(self, folder: Path, machine: Machine) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._machine = folder, machine
        self._started: set[str] = set()

    def write(self, result: Result) -> None:
        path = self._folder / f"{result.suite}.jsonl"
        if result.suite not in self._started:
            self._started.add(result.suite)
            path.write_text(json.dumps(self._machine) + "\n")
        with path.open("a") as file:
            file.write(_line(result))


def read(folder: Path, suites: Iterable[str]) -> dict[str, SuiteResults]:
    """Those of `suites` that have a file in `folder`."""
    paths = {suite: folder / f"{suite}.jsonl" for suite in suites}
    return {suite: _read_suite(path) for suite, path in paths.items() if path.exists()}


def merge(source: Path, root: Path, suites: Iterable[str]) -> list[Path]:
    """Brings the cells in `source` into the folder under `root` that holds their GPU's results.

    A cell is replaced whole, so that no ratio spans two runs. Cells that a suite no longer has are
    dropped. Returns the files that it wrote.
    """
    written = []
    for name, suite in read(source, suites).items():
        for gpu in suite.gpus:
            path = _folder_of(gpu, root) / f"{name}.jsonl"
            cells = _read_suite(path).cells if path.exists() else {}
            cells |= {key: cell for key, cell in suite.cells.items() if cell.machine["gpu"] == gpu}
            labels = (case.label for case in SUITES[name])
            if kept := {label: cells[label] for label in labels if label in cells}:
                _write_suite(path, SuiteResults(kept))
                written.append(path)
    return written


def gpus_of(cells: Iterable[Cell]) -> list[str]:
    return list(dict.fromkeys(cell.machine["gpu"] for cell in cells))


def _folder_of(gpu: str, root: Path) -> Path:
    for folder in (root, *sorted(root.glob("*/"))):
        if any(gpu in suite.gpus for suite in read(folder, SUITES).values()):
            return folder
    if not read(root, SUITES):
        return root
    return root / re.sub(r"\W+", "-", gpu.lower().removeprefix("nvidia "))


def _line(result: Result) -> str:
    fields = {name: value for name, value in asdict(result).items() if value is not None}
    return json.dumps(fields) + "\n"


def _write_suite(path: Path, suite: SuiteResults) -> None:
    lines = []
    for machine, cells in suite.runs:
        lines.append(json.dumps(machine) + "\n")
        lines += [_line(result) for cell in cells.values() for result in cell.results.values()]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(lines))


def _read_suite(path: Path) -> SuiteResults:
    machine: Machine = {}
    found = []
    for record in map(json.loads, path.read_text().splitlines()):
        if "gpu" in record:
            machine = record
        else:
            found.append((Result(**record), machine))
    # Failures are written first; taking the cells from the timings keeps the suite's own order.
    found.sort(key=lambda entry: entry[0].microseconds is None)
    cells: dict[str, Cell] = {}
    for result, machine in found:
        cell = cells.setdefault(result.cell, Cell(machine=machine))
        cell.results[result.implementation] = result
    return SuiteResults(cells)
