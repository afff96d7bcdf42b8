"""Draws whole models: how many times as fast as the stock one each variant runs, by wall time."""

import argparse
import sys
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.models import results
from benchmarks.models import variants as v
from benchmarks.models.results import Record, Result
from benchmarks.models.targets import is_wrong, ratio
from benchmarks.plot import RESULTS, save

PICTURE = "models.svg"
WORKLOADS = {
    "qwen3-generate": "Qwen3-1.7B\ngenerate",
    "llama-generate": "Llama-8B\ngenerate",
    "qwen3-moe-generate": "Qwen3-30B-A3B\ngenerate, 12 blocks",
    "gpt-oss-generate": "gpt-oss-20b\ngenerate, 6 blocks",
    "qwen3-8b-prefill": "Qwen3-8B\nprefill of 2048",
    "qwen3-prefill": "Qwen3-1.7B\nprefill of 4×2048",
    "llama-prefill": "Llama-8B\nprefill of 4×2048",
    "qwen3-training": "Qwen3-1.7B\ntraining",
    "llama-training": "Llama-8B\ntraining",
    "bert-1": "BERT-base\nbatch of 1",
    "whisper": "Whisper\nlarge-v3",
    "sd15": "SD 1.5",
    "sdxl": "SDXL",
    "flux": "FLUX",
    "qwen-image": "Qwen-Image",
    "wan": "Wan 1.3B",
    "ltx-video": "LTX-Video",
    "flux-vae": "FLUX's VAE",
}
VARIANTS = {
    v.PATCHED: ("nk.patch", "#0072b2"),
    v.FP8: ("nk.quantize_model, FP8", "#009e73"),
    v.COMPILE: ("torch.compile", "#e69f00"),
}
WORKLOADS_PER_ROW = 9
BAR_WIDTH = 0.26


def speedups(record: Record) -> dict[str, tuple[float, float | None]]:
    """By wall time and by GPU time, for each variant that was timed and is right."""
    stock, found = record.variants.get(v.STOCK, Result()), {}
    for name in VARIANTS:
        result = record.variants.get(name, Result())
        if (by_wall := ratio(stock.wall_ms, result.wall_ms)) and not is_wrong(name, result):
            found[name] = by_wall, ratio(stock.kernel_ms, result.kernel_ms)
    return found


def draw(records: list[Record]) -> Figure:
    starts = range(0, len(records), WORKLOADS_PER_ROW)
    figure = Figure(figsize=(11, 0.8 + 2.4 * len(starts)), layout="constrained")
    machines = {f"{each.machine['gpu']}; {each.machine['cpu']}" for each in records}
    figure.suptitle("\n".join(["Whole models in bf16", *sorted(machines)]), fontsize=10)
    rows = figure.subplots(len(starts), squeeze=False, sharey=True)[:, 0]
    for axes, start in zip(rows, starts):
        _draw_row(axes, records[start : start + WORKLOADS_PER_ROW])
    legend = {
        label: handle for axes in rows for handle, label in zip(*axes.get_legend_handles_labels())
    }
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=5, frameon=False)
    return figure


def _draw_row(axes: Axes, records: list[Record]) -> None:
    axes.axhline(1, color="#888888", linewidth=0.8, label="stock")
    for place, record in enumerate(records):
        found = speedups(record)
        for index, (name, (by_wall, by_gpu)) in enumerate(found.items()):
            x = place + (index - (len(found) - 1) / 2) * BAR_WIDTH
            label, color = VARIANTS[name]
            bars = axes.bar(x, by_wall, BAR_WIDTH, color=color, label=label)
            axes.bar_label(bars, fmt="%.2f", label_type="center", fontsize=7, color="white")
            if by_gpu:
                axes.plot(x, by_gpu, "_", color="black", label="the same by GPU time")
    axes.set_xticks(range(len(records)), [WORKLOADS[each.workload] for each in records], fontsize=8)
    axes.set_xlim(-0.5, WORKLOADS_PER_ROW - 0.5)
    axes.set_ylabel("speed over stock,\nby wall time")
    axes.spines[["top", "right"]].set_visible(False)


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
