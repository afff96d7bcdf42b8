"""Times whole models, stock and patched, and holds the results against the targets."""

import argparse
import gc
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks import machine
from benchmarks.models import report
from benchmarks.models.measure import Result, measure
from benchmarks.models.variants import variants
from benchmarks.models.workloads import MODELS

BENCHMARKS = Path(__file__).parents[1]


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    add = parser.add_argument
    add("--only", choices=MODELS, help="one model (default: all)")
    add("--toy", action="store_true", help="tiny models on the CPU, to check the benchmark itself")
    add(
        "--out",
        type=Path,
        default=BENCHMARKS / "scratch",
        metavar="DIR",
        help=f"where to write {report.FILE} (default: benchmarks/scratch)",
    )
    add(
        "--report",
        type=Path,
        nargs="?",
        const=BENCHMARKS / "results",
        metavar="DIR",
        help="time nothing; print the results in DIR (default: benchmarks/results)",
    )
    return parser.parse_args(argv)


def describe(toy: bool) -> dict[str, Any]:
    if toy:
        return {"gpu": "CPU", "date": "toy sizes", "versions": {"torch": str(torch.__version__)}}
    description = machine.describe("cuda")
    for package in ("transformers", "diffusers"):
        with suppress(metadata.PackageNotFoundError):
            description["versions"][package] = metadata.version(package)
    return description


def run_model(name: str, toy: bool) -> list[Result]:
    device = torch.device("cpu" if toy else "cuda")
    torch.manual_seed(0)
    try:
        model, workloads = MODELS[name](device, toy)
    except ModuleNotFoundError as error:
        print(f"Skipping {name}: {error}", file=sys.stderr)
        return []
    models = variants(model)
    return [
        result
        for workload in workloads
        for result in measure(workload, models, device, 2 if toy else workload.rounds)
    ]


def main(argv: list[str] | None = None) -> None:
    options = parse(argv)
    if options.report and not (options.report / report.FILE).exists():
        sys.exit(f"There is no {report.FILE} in {options.report}.")
    if not options.report:
        if not options.toy and not torch.cuda.is_available():
            sys.exit("The benchmark needs a CUDA GPU. --report prints stored results without one.")
        description, results = describe(options.toy), []
        for name in [options.only] if options.only else MODELS:
            results += run_model(name, options.toy)
            report.write(options.out, description, results)
            # A bound forward is a cycle, and its weights would count in the next model's peak.
            gc.collect()
    print(report.render(options.report or options.out))


if __name__ == "__main__":
    main()
