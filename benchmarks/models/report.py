"""models.jsonl, whose first line describes the machine, and its table."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.models.measure import Result
from benchmarks.models.variants import PATCHED, STOCK
from benchmarks.table import align

FILE = "models.jsonl"
# The least speed-up of the patched model over the stock one.
TARGETS = {"decode": 1.5, "prefill": 1.35}
# Well above bf16's noise, and below the difference of about 1 that a wrong norm makes.
MOST_DIFFERENCE = 0.2


def write(folder: Path, machine: dict[str, Any], results: list[Result]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    lines = [json.dumps(record) + "\n" for record in (machine, *map(asdict, results))]
    (folder / FILE).write_text("".join(lines))


def render(folder: Path) -> str:
    machine, *records = map(json.loads, (folder / FILE).read_text().splitlines())
    results = {(record["workload"], record["variant"]): Result(**record) for record in records}

    def speedup(result: Result) -> float:
        return results[result.workload, STOCK].milliseconds / result.milliseconds

    table = [["[models]", "", "", "p50 ms", "vs stock", "peak GiB", "difference"]]
    for each in results.values():
        labels = [each.workload, each.shape] if each.variant == STOCK else ["", ""]
        peak = "-" if each.peak_bytes is None else f"{each.peak_bytes / 2**30:.2f}"
        figures = [f"{each.milliseconds:.2f}", f"{speedup(each):.3f}", peak]
        table.append([*labels, each.variant, *figures, f"{each.difference:.1e}"])

    targets = [["[targets]", "needs", "measured", "verdict"]]
    for workload, least in TARGETS.items():
        result = results.get((workload, PATCHED))
        if result is None:
            outcome = ["-", "not run"]
        elif not result.difference <= MOST_DIFFERENCE:
            outcome = ["-", "MISSED: wrong result"]
        else:
            outcome = [f"{speedup(result):.3f}", "met" if speedup(result) >= least else "MISSED"]
        targets.append([f"Patched {workload}, vs stock", f"{least:.3f}", *outcome])

    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    heading = f"{machine['gpu']}, {machine['date']}\n{versions}"
    return "\n\n".join([heading, align(table, left=(0, 1, 2)), align(targets, left=(0, 3))])
