"""The speed targets, and how a set of results stands against them."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.case import Case
from benchmarks.ops.activation import Activation
from benchmarks.ops.add_rmsnorm import AddRMSNorm
from benchmarks.ops.backward import Backward
from benchmarks.ops.gated import Gated
from benchmarks.ops.layernorm import AddLayerNorm, LayerNorm
from benchmarks.ops.modulated import Modulated
from benchmarks.ops.quantize import LayerNormQuant, Quantize, RMSNormQuant
from benchmarks.ops.rmsnorm import RMSNorm
from benchmarks.results import Cell, SuiteResults
from benchmarks.suites import NVFP4_ROW, SUITES
from benchmarks.table import align

LARGE_FROM_BYTES = 256 * 10**6
WITHIN_3_PERCENT = 1 / 1.03
NEGLIGIBLE_MICROSECONDS = 0.1

CASES = [case for cases in SUITES.values() for case in cases]


@dataclass(frozen=True)
class Target:
    """The figure must reach `least` in every case, or in their geometric mean."""

    name: str
    cases: list[Case]
    figure: Callable[[Cell], float | None]
    least: float
    style: str = ".3f"
    mean: bool = False

    def judge(self, cells: dict[str, Cell]) -> list[str]:
        """The measured figure, the verdict and a remark."""
        labels = [case.label for case in self.cases]
        ran = [label for label in labels if label in cells and "normkern" in cells[label].results]
        if broken := [label for label in ran if cells[label].time("normkern") is None]:
            return ["-", "MISSED", f"no right result in {len(broken)}, first {broken[0]}"]
        figures = {
            label: figure for label in ran if (figure := self.figure(cells[label])) is not None
        }
        if not figures:
            return ["-", "not run", ""]

        worst = min(figures, key=figures.__getitem__)
        measured = statistics.geometric_mean(figures.values()) if self.mean else figures[worst]
        verdict = "MISSED" if measured < self.least else "met"
        if len(figures) < len(labels):
            verdict += f" ({len(figures)} of {len(labels)} run)"
        reached = sum(figure >= self.least for figure in figures.values())
        return [f"{measured:{self.style}}", verdict, f"{reached}/{len(figures)}, worst {worst}"]


def render(suites: dict[str, SuiteResults]) -> str:
    cells = {label: cell for suite in suites.values() for label, cell in suite.cells.items()}
    lines = [["[targets]", "needs", "measured", "verdict", "cells that reach it"]]
    lines += [[each.name, f"{each.least:{each.style}}", *each.judge(cells)] for each in TARGETS]
    return align(lines, left=(0, 3, 4))


def _of_copy(name: str, least: float, selects: Callable[[Case], bool]) -> Target:
    cases = [case for case in CASES if case.bytes_moved >= LARGE_FROM_BYTES and selects(case)]
    return Target(f"Large {name}, of copy", cases, lambda cell: cell.share_of_copy, least, ".1%")


def _is_awkward(case: Case) -> bool:
    return isinstance(case, RMSNorm) and (case.width % 2 == 1 or case.layout != "dense")


def _writes_bits(case: Case, bits: int) -> bool:
    return isinstance(case, Quantize) and case.format.bits == bits


def _is_norm_to_row_nvfp4(case: Case) -> bool:
    """The row's maximum may take a second reduction, after that of the norm."""
    return isinstance(case, RMSNormQuant | LayerNormQuant) and case.format == NVFP4_ROW


def _share_without_allocating(cell: Cell) -> float | None:
    return 0.0 if cell.results["normkern"].allocated else cell.share_of_copy


def _against_best_peer(cell: Cell) -> float | None:
    return cell.against_best_peer


def _against_best_peer_but_for_noise(cell: Cell) -> float | None:
    """As `against_best_peer`, except that a negligible lag counts as a tie."""
    ratio, ours = cell.against_best_peer, cell.time("normkern")
    if ratio and ours and ours * (1 - ratio) <= NEGLIGIBLE_MICROSECONDS:
        return max(ratio, 1.0)
    return ratio


TARGETS = (
    _of_copy(
        "RMSNorm and residual add",
        0.97,
        lambda case: isinstance(case, RMSNorm | AddRMSNorm) and not _is_awkward(case),
    ),
    _of_copy("RMSNorm, odd widths and views", 0.90, _is_awkward),
    Target(
        "A million rows with no allocation, of copy",
        SUITES["million"],
        _share_without_allocating,
        0.97,
        ".1%",
    ),
    Target(
        "RMSNorm of 1 to 32 rows, mean vs best peer",
        [case for case in SUITES["decode"] if case.rows <= 32],
        _against_best_peer,
        1.10,
        mean=True,
    ),
    Target(
        "Host time of rmsnorm, vs F.rms_norm",
        [case for case in SUITES["host"] if isinstance(case, RMSNorm)],
        lambda cell: cell.speedup("pytorch"),
        1.0,
    ),
    _of_copy("activations", 0.95, lambda case: isinstance(case, Activation)),
    _of_copy("FP8 outputs", 0.95, lambda case: _writes_bits(case, 8)),
    _of_copy(
        "FP4 outputs", 0.90, lambda case: _writes_bits(case, 4) and not _is_norm_to_row_nvfp4(case)
    ),
    _of_copy("norms into per-row NVFP4", 0.85, _is_norm_to_row_nvfp4),
    Target(
        "LayerNorm grid, vs best peer", SUITES["layernorm"], _against_best_peer, WITHIN_3_PERCENT
    ),
    _of_copy(
        "LayerNorm, modulated, gated",
        0.95,
        lambda case: isinstance(case, LayerNorm | AddLayerNorm | Modulated | Gated),
    ),
    _of_copy("backward passes", 0.92, lambda case: isinstance(case, Backward)),
    Target(
        "Every GPU cell, vs best peer (or 0.1 µs)",
        [case for case in CASES if not case.host_time],
        _against_best_peer_but_for_noise,
        WITHIN_3_PERCENT,
    ),
)
