"""Draws the `widths` suite: each library's share of copy bandwidth, over the width of a row."""

import argparse
import math
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from benchmarks import results
from benchmarks.ops.rmsnorm import RMSNorm
from benchmarks.results import Cell, SuiteResults
from benchmarks.suites import EVEN_WIDTHS, ODD_WIDTHS, large

RESULTS = Path(__file__).parent / "results"
SUITE = "widths"
LIBRARIES = {
    "normkern": ("normkern", "black", "o"),
    "flashinfer": ("FlashInfer", "#0072b2", "s"),
    "quack": ("quack", "#009e73", "^"),
    "liger": ("Liger", "#cc79a7", "v"),
    "compile": ("torch.compile", "#e69f00", "D"),
    "pytorch": ("F.rms_norm", "#d55e00", "x"),
}


def draw(suite: SuiteResults) -> Figure:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    figure.suptitle(f"RMSNorm of 256 MiB of bf16 on an {suite.gpus[0]}", fontsize=11)
    even, odd = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))
    for axes, widths, line in ((even, EVEN_WIDTHS, "-"), (odd, list(ODD_WIDTHS), ":")):
        cells = [suite.cells.get(large(RMSNorm((1, width))).label, Cell()) for width in widths]
        for implementation, (name, color, marker) in LIBRARIES.items():
            # NaN leaves a gap in the line where there is no right result.
            shares = [cell.speedup("copy", of=implementation) or math.nan for cell in cells]
            layer = 3 if implementation == "normkern" else 2
            axes.plot(widths, shares, marker + line, color=color, label=name, ms=4, zorder=layer)
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
        axes.grid(alpha=0.25)
    powers = [width for width in EVEN_WIDTHS if width.bit_count() == 1]
    even.set_xticks(powers, map(str, powers))
    odd.set_xticks(ODD_WIDTHS, map(str, ODD_WIDTHS))
    even.set(xlabel="width", ylabel="share of copy bandwidth", ylim=(0, 1.06))
    odd.set(xlabel="odd width")
    even.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(handles=even.lines, loc="outside lower center", ncols=6, frameon=False)
    return figure


def save(figure: Figure, path: Path) -> None:
    # So that the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": path.stem, "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument(
        "folder",
        type=Path,
        nargs="?",
        default=RESULTS,
        help=f"has {SUITE}.jsonl and gets {SUITE}.svg (default: benchmarks/results)",
    )
    folder = parser.parse_args(argv).folder
    found = results.read(folder, [SUITE])
    if not found:
        sys.exit(f"There is no {SUITE}.jsonl in {folder}.")
    save(draw(found[SUITE]), folder / f"{SUITE}.svg")


if __name__ == "__main__":
    main()
