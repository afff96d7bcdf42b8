"""Draws whole models: how many times as fast as the stock one each variant runs, by kernel time."""

import argparse
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.models import results
from benchmarks.models import variants as v
from benchmarks.models.results import Record, Result
from benchmarks.models.targets import is_wrong, ratio
from benchmarks.plot import RESULTS, save

PICTURE = "models.svg"
WORKLOADS = {
    "qwen3-prefill": "Qwen3-1.7B\nprefill",
    "llama-prefill": "Llama-8B\nprefill",
    "qwen3-training": "Qwen3-1.7B\ntraining",
    "llama-training": "Llama-8B\ntraining",
    "flux": "FLUX",
    "wan": "Wan 1.3B",
    "ltx-video": "LTX-Video",
    "qwen-image": "Qwen-Image",
    "flux-vae": "FLUX's VAE",
}
VARIANTS = {
    v.STOCK: ("stock", "#bbbbbb"),
    v.COMPILE: ("torch.compile", "#e69f00"),
    v.PATCHED: ("nk.patch", "#0072b2"),
    v.FP8: ("nk.quantize_model, FP8", "#009e73"),
}
BAR_WIDTH = 0.22


def speedup(record: Record, variant: str) -> float | None:
    result, stock = (record.variants.get(name, Result()) for name in (variant, v.STOCK))
    return None if is_wrong(variant, result) else ratio(stock.kernel_ms, result.kernel_ms)


def draw(records: list[Record]) -> Figure:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    gpus = " and ".join(sorted({record.machine["gpu"] for record in records}))
    figure.suptitle(f"Whole models in bf16 on an {gpus}", fontsize=11)
    axes = figure.subplots()
    for index, (variant, (label, color)) in enumerate(VARIANTS.items()):
        offset = (index - (len(VARIANTS) - 1) / 2) * BAR_WIDTH
        heights = {
            place + offset: height
            for place, record in enumerate(records)
            if (height := speedup(record, variant))
        }
        bars = axes.bar(list(heights), list(heights.values()), BAR_WIDTH, color=color, label=label)
        if variant != v.STOCK:
            axes.bar_label(bars, fmt="%.2f", fontsize=6.5)
    axes.set_xticks(range(len(records)), [WORKLOADS[each.workload] for each in records], fontsize=9)
    axes.set_ylabel("speed over stock, by kernel time")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(VARIANTS), frameon=False)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.plot", description=__doc__)
    parser.add_argument(
        "folder",
        type=Path,
        nargs="?",
        default=RESULTS,
        help=f"has {results.FILE} and gets {PICTURE} (default: benchmarks/results)",
    )
    folder = parser.parse_args(argv).folder
    found = results.read(folder)
    if not (records := [found[name] for name in WORKLOADS if name in found]):
        sys.exit(f"There are no results to draw in {folder / results.FILE}.")
    save(draw(records), folder / PICTURE)


if __name__ == "__main__":
    main()
