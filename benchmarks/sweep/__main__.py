"""Times every op and format at random shapes, and lists the shapes that are behind PyTorch."""

import argparse
import json
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from benchmarks import machine
from benchmarks.case import Case
from benchmarks.sweep.measure import PooledDraw, copy_microseconds, microseconds
from benchmarks.sweep.shapes import FAMILIES, SIZES, Family
from benchmarks.table import align
from normkern._progress import Progress

BENCHMARKS = Path(__file__).parent.parent
FILE = "sweep.jsonl"
# For a few milliseconds after gigabytes are freed, an H100 gives kernels a seventh less bandwidth.
SETTLING_SECONDS = 0.05
# A shape is behind PyTorch if it is slower by more than both of these.
NEGLIGIBLE_SHARE, NEGLIGIBLE_MICROSECONDS = 0.05, 1.0

Record = dict[str, Any]


def run(match: str, count: int) -> list[Record]:
    torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    families = [family for family in FAMILIES if match in family.name]
    progress, records = Progress("timing", len(families)), []
    for family in families:
        draw = PooledDraw("cuda", family.fp32_parameters)
        for size in SIZES:
            for case in map(family.make, family.shapes(size, count)):
                records.append({"op": family.name, "size": size, **_figures(family, case, draw)})
        torch.cuda.empty_cache()  # Every graph has left a pool of its own.
        time.sleep(SETTLING_SECONDS)
        progress.advance()
    return records


def _figures(family: Family, case: Case, draw: PooledDraw) -> Record:
    ours = microseconds(case, "normkern", draw)
    figures = {
        "shape": case.shape,
        "microseconds": round(ours, 2),
        "of_copy": round(copy_microseconds(case.bytes_moved) / ours, 3),
    }
    # PyTorch's LayerNorm refuses fp32 parameters for 16-bit rows, and its RMSNorm runs unfused.
    if case.offers("pytorch") and not family.fp32_parameters:
        figures["pytorch"] = round(microseconds(case, "pytorch", draw), 2)
    return figures


def render(headers: list[Record], records: list[Record]) -> str:
    groups: defaultdict[str, defaultdict[str, list[Record]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for record in records:
        groups[record["op"]][record["size"]].append(record)
    lines = [["[of copy: median, worst]", *SIZES]]
    lines += [[op, *(_summary(sizes[size]) for size in SIZES)] for op, sizes in groups.items()]
    shares = align(lines, left=tuple(range(len(SIZES) + 1)))
    title = "; ".join(f"{header['gpu']}, {header['date']}" for header in headers)
    return f"{title}\n{shares}\n\n{_against_pytorch(records)}"


def _against_pytorch(records: list[Record]) -> str:
    compared = [record for record in records if "pytorch" in record]
    if not compared:
        return "No shape was timed beside PyTorch."
    behind = sorted(filter(_is_behind, compared), key=lambda r: r["pytorch"] / r["microseconds"])
    lines = [[f"[behind PyTorch: {len(behind)} of {len(compared)}]", "shape", "µs", "PyTorch's"]]
    lines += [
        [r["op"], _shape(r), f"{r['microseconds']:.1f}", f"{r['pytorch']:.1f}"] for r in behind
    ]
    return align(lines, left=(0, 1))


def _is_behind(record: Record) -> bool:
    lag: float = record["microseconds"] - record["pytorch"]
    return lag > NEGLIGIBLE_MICROSECONDS and lag > NEGLIGIBLE_SHARE * float(record["pytorch"])


def _shape(record: Record) -> str:
    return "x".join(map(str, record["shape"]))


def _summary(records: list[Record]) -> str:
    if not records:
        return "-"
    median = statistics.median(record["of_copy"] for record in records)
    worst = min(records, key=lambda record: record["of_copy"])
    return f"{median:4.0%} {worst['of_copy']:4.0%} {_shape(worst)}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    add = parser.add_argument
    add("--match", default="", metavar="TEXT", help="run only the ops whose name contains this")
    add("--shapes", type=int, default=10, help="for each op and size (default: 10)")
    add("--out", type=Path, default=BENCHMARKS / "scratch", metavar="DIR", help=f"gets {FILE}")
    add(
        "--report",
        type=Path,
        nargs="?",
        const=BENCHMARKS / "results",
        metavar="DIR",
        help="time nothing; print the results in DIR (default: benchmarks/results)",
    )
    options = parser.parse_args(argv)

    path = (options.report or options.out) / FILE
    if not options.report:
        if not torch.cuda.is_available():
            sys.exit("The sweep needs a CUDA GPU. --report prints stored results without one.")
        lines = [machine.describe("cuda"), *run(options.match, options.shapes)]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    if not path.exists():
        sys.exit(f"There is no {path}.")
    # As in a suite's file, each run's shapes follow a line with its GPU and date.
    lines = list(map(json.loads, path.read_text().splitlines()))
    headers = [line for line in lines if "gpu" in line]
    print(render(headers, [line for line in lines if "op" in line]))


if __name__ == "__main__":
    main()
