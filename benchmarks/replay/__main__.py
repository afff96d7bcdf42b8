"""Times `generate` on whole models with random weights, with and without `cudagraph`."""

import argparse
import gc
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import machine

from .measure import REPEATS, Caller
from .subjects import KINDS, MODELS, Variant, variants
from .table import tables
from .traffic import bytes_per_step


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--contexts", nargs="+", type=int, default=[256, 8192])
    parser.add_argument("--out", type=Path, default=Path("build/cudagraph.jsonl"))
    parser.add_argument(
        "--show", type=Path, help="print the tables of a saved run, and run nothing"
    )
    parser.add_argument("--toy", action="store_true", help="tiny models on the CPU, to test this")
    options = parser.parse_args(arguments)
    if options.show is None:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        with options.out.open("w") as file:
            for line in _run(options):
                print(json.dumps(line), file=file, flush=True)
                print(json.dumps(line), flush=True)
    text = (options.show or options.out).read_text()
    print(tables([json.loads(line) for line in text.splitlines()]))


def _run(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    device = torch.device("cpu" if options.toy else "cuda")
    toy_machine = {"gpu": "No GPU", "cpu": "", "versions": {"torch": torch.__version__}}
    described: dict[str, Any] = toy_machine if options.toy else machine.describe("cuda")
    described["versions"]["transformers"] = transformers.__version__
    yield described
    sizes = sorted(itertools.product(options.streams, options.contexts))
    for name in options.models:
        for variant in variants(name, options.kinds, device, options.toy):
            for size in sizes if variant.every_size else sizes[:1]:
                yield {"model": name, **_measure(variant, *size, size == sizes[0])}
            variant.model = None  # The next model may need its memory.
        gc.collect()
        torch.cuda.empty_cache()


def _measure(variant: Variant, streams: int, context: int, has_targets: bool) -> dict[str, Any]:
    row: dict[str, Any] = {"variant": variant.name, "streams": streams, "context": context}
    row["bytes"] = bytes_per_step(variant.model, streams, context)
    caller = Caller(variant, streams, context)
    try:
        row |= caller.steady(REPEATS if has_targets else 1)
        if has_targets and variant.report is not None:
            row |= caller.whole_calls()
    except torch.OutOfMemoryError:
        return row
    row |= {name: round(value, 3) for name, value in row.items() if isinstance(value, float)}
    return row | {"reason": variant.report and variant.report.reason}


if __name__ == "__main__":
    main()
