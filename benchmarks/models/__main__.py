"""Times whole models, stock and patched, and holds their wall times against the targets."""

import argparse
import fnmatch
import os
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks import machine
from benchmarks.models import report, results, schedule, variants
from benchmarks.models.job import Settings
from benchmarks.models.results import Record, Result
from benchmarks.models.workloads import WORKLOADS

BENCHMARKS = Path(__file__).parents[1]


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    add = parser.add_argument
    add(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help=f"names, or patterns such as 'llama-*' (default: all): {', '.join(WORKLOADS)}",
    )
    add(
        "--variants",
        nargs="+",
        choices=variants.NAMES,
        default=variants.NAMES,
        metavar="NAME",
        help=f"(default: all that a workload has): {', '.join(variants.NAMES)}",
    )
    add("--eager", action="store_true", help="leave out the variants that compile, and the peers")
    add(
        "--kernels",
        nargs="+",
        choices=variants.NAMES,
        default=[],
        metavar="NAME",
        help="also print these variants' slowest kernels outside the floor, and what patch skipped",
    )
    add("--resize", action="store_true", help="also time a change of resolution, which recompiles")
    add("--seconds", type=float, default=0.5, help="the least time for a variant (default: 0.5)")
    add(
        "--timeout",
        type=float,
        default=180,
        metavar="SECONDS",
        help="after which a variant's warm-up, or a timing, counts as hung (default: 180)",
    )
    add(
        "--processes",
        type=int,
        default=2 * (os.cpu_count() or 1),
        metavar="N",
        help="the most workloads to hold in processes at once (default: two for each core)",
    )
    add("--toy", action="store_true", help="tiny models on the CPU, to check the benchmark itself")
    add(
        "--out",
        type=Path,
        default=BENCHMARKS / "scratch",
        metavar="DIR",
        help=f"the folder whose {results.FILE} this run joins (default: benchmarks/scratch)",
    )
    add(
        "--report",
        type=Path,
        nargs="?",
        const=BENCHMARKS / "results",
        metavar="DIR",
        help="time nothing; print the results in DIR (default: benchmarks/results)",
    )
    options = parser.parse_args(argv)
    chosen = set()
    for pattern in options.workloads or ["*"]:
        if not (matches := fnmatch.filter(WORKLOADS, pattern)):
            parser.error(f"no workload matches {pattern!r}; there are {', '.join(WORKLOADS)}")
        chosen.update(matches)
    options.workloads = [name for name in WORKLOADS if name in chosen]
    if options.eager:
        options.variants = [name for name in options.variants if name not in variants.COMPILING]
    return options


def describe(device: str) -> dict[str, Any]:
    versions = {"torch": str(torch.__version__)}
    toy = {"gpu": "no GPU", "cpu": machine.describe_cpu(), "date": "toys", "versions": versions}
    description: dict[str, Any] = machine.describe(device) if device == "cuda" else toy
    for package in ("transformers", "diffusers"):
        with suppress(metadata.PackageNotFoundError):
            description["versions"][package] = metadata.version(package)
    return description


def plan(options: argparse.Namespace, device: str) -> list[Record]:
    """An empty record for each chosen workload that has one of the chosen variants."""
    description, records = describe(device), []
    for workload in options.workloads:
        names = [name for name in WORKLOADS[workload].variants if name in options.variants]
        for name in [name for name in names if not variants.is_available(name, device)]:
            print(
                f"Skipping {name} in {workload}: it needs a GPU and its package.", file=sys.stderr
            )
            names.remove(name)
        if names:
            blank = {name: Result() for name in names}
            records.append(Record(workload, description, variants=blank))
    return records


def run(options: argparse.Namespace) -> None:
    if not options.toy and not torch.cuda.is_available():
        sys.exit("The benchmark needs a CUDA GPU. --report prints stored results without one.")
    device = "cpu" if options.toy else "cuda"
    records = plan(options, device)
    if not records:
        sys.exit("None of these workloads has one of these variants.")
    settings = Settings(0 if options.toy else options.seconds, options.timeout, options.resize)
    if options.toy:
        schedule.run_toys(records, settings, options.out)
        return
    if any(map(variants.is_patched, options.variants)):
        machine.build_normkern(device)
    schedule.run(records, options.processes, settings, options.out)


def main(argv: list[str] | None = None) -> None:
    options = parse(argv)
    if not options.report:
        run(options)
    folder = options.report or options.out
    if not (records := results.read(folder)):
        sys.exit(f"There are no results in {folder / results.FILE}.")
    print(report.render(records, options.workloads, options.kernels))


if __name__ == "__main__":
    main()
