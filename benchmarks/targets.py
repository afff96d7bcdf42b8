"""The speed targets, and how a set of results stands against them."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from benchmarks.case import STOCK_EXPERTS, Case
from benchmarks.ops.activation import Activation
from benchmarks.ops.add_rmsnorm import AddRMSNorm
from benchmarks.ops.backward import Backward
from benchmarks.ops.experts import Experts
from benchmarks.ops.gated import Gated
from benchmarks.ops.host import WithBackward, WithGradient
from benchmarks.ops.layernorm import AddLayerNorm, LayerNorm
from benchmarks.ops.linear import FEW_ROWS, LARGE_WEIGHTS, MOST_ROWS_BESIDE_A_COPY, Linear
from benchmarks.ops.modulated import Modulated
from benchmarks.ops.quantize import LayerNormQuant, Quantize, RMSNormQuant
from benchmarks.ops.rmsnorm import RMSNorm
from benchmarks.results import Cell, SuiteResults, gpus_of
from benchmarks.suites import HOST_RMSNORM, NVFP4_ROW, SUITES
from benchmarks.table import align

LARGE_FROM_BYTES = 256 * 10**6
WITHIN_3_PERCENT = 1 / 1.03
NEGLIGIBLE_MICROSECONDS = 0.1

# Each of these is named after its one op, and has targets of its own.
# The shares of a copy's bandwidth are those of its large cells, forward and backward.
OP_SUITES: dict[str, tuple[float, float | None]] = {
    **dict.fromkeys(
        ("rope", "rmsnorm_rope", "act_and_mul", "modulate", "scaled_add"), (0.95, 0.85)
    ),
    "groupnorm": (0.90, None),
    "channel_rmsnorm": (0.95, None),
}
CASES = [case for cases in SUITES.values() for case in cases]
OTHER_CASES = [case for name, cases in SUITES.items() if name not in OP_SUITES for case in cases]


@dataclass(frozen=True)
class Target:
    """The figure must reach `bound` in every case, or in their geometric mean.

    Without a bound the figure is only reported.
    """

    name: str
    cases: list[Case]
    figure: Callable[[Cell], float | None]
    bound: float | None
    style: str = ".3f"
    mean: bool = False
    at_most: bool = False
    baseline: Callable[[Any], Case] | None = None  # gives the case with the peers that one lacks

    @property
    def needs(self) -> str:
        return "-" if self.bound is None else "≤" * self.at_most + f"{self.bound:{self.style}}"

    def reaches(self, figure: float) -> bool:
        if self.bound is None:
            return True
        return figure <= self.bound if self.at_most else figure >= self.bound

    def judge(self, cells: dict[str, Cell]) -> list[str]:
        """The measured figure, the verdict, the GPU and a remark."""
        labels = [case.label for case in self.cases]
        ran = [label for label in labels if label in cells and "normkern" in cells[label].results]
        gpus = ", ".join(
            gpu.removeprefix("NVIDIA ") for gpu in gpus_of(map(cells.__getitem__, ran))
        )
        if broken := [label for label in ran if cells[label].time("normkern") is None]:
            return ["-", "MISSED", gpus, f"no right result in {len(broken)}, first {broken[0]}"]
        figures = {
            case.label: figure
            for case in self.cases
            if case.label in ran
            and (figure := self.figure(self._with_peers(case, cells))) is not None
        }
        if not figures:
            return ["-", "not run", "", ""]

        worst = (max if self.at_most else min)(figures, key=figures.__getitem__)
        measured = statistics.geometric_mean(figures.values()) if self.mean else figures[worst]
        verdict = "met" if self.reaches(measured) else "MISSED"
        remark = f"{sum(map(self.reaches, figures.values()))}/{len(figures)}, worst {worst}"
        if self.bound is None:
            verdict, remark = "no target", f"worst {worst}"
        if len(figures) < len(labels):
            verdict += f" ({len(figures)} of {len(labels)} run)"
        return [f"{measured:{self.style}}", verdict, gpus, remark]

    def _with_peers(self, case: Case, cells: dict[str, Cell]) -> Cell:
        cell = cells[case.label]
        baseline = cells.get(self.baseline(case).label) if self.baseline else None
        if baseline is None or baseline.machine != cell.machine:
            return cell
        return Cell(baseline.results | cell.results, cell.machine)


def render(suites: dict[str, SuiteResults]) -> str:
    cells = {label: cell for suite in suites.values() for label, cell in suite.cells.items()}
    lines = [["[targets]", "needs", "measured", "verdict", "GPU", "cells that reach it"]]
    lines += [[each.name, each.needs, *each.judge(cells)] for each in TARGETS]
    return align(lines, left=(0, 3, 4, 5))


def _of_copy(
    name: str, least: float | None, selects: Callable[[Case], bool], among: list[Case] = OTHER_CASES
) -> Target:
    cases = [case for case in among if case.bytes_moved >= LARGE_FROM_BYTES and selects(case)]
    return Target(f"Large {name}, of copy", cases, lambda cell: cell.share_of_copy, least, ".1%")


def _of_op(name: str) -> tuple[Target, ...]:
    cases, (forward, backward) = SUITES[name], OP_SUITES[name]
    targets = (
        _of_copy(name, forward, lambda case: not isinstance(case, Backward), cases),
        _of_copy(f"{name} backward", backward, lambda case: isinstance(case, Backward), cases),
        Target(f"Every {name} cell, vs best peer", cases, _against_best_peer, WITHIN_3_PERCENT),
    )
    return tuple(target for target in targets if target.cases)


def _of_products() -> tuple[Target, ...]:
    def where(selects: Callable[[Linear], bool]) -> list[Case]:
        return [case for case in SUITES["linear"] if isinstance(case, Linear) and selects(case)]

    def of_copy(bits: int, least: float) -> Target:
        cases = where(
            lambda case: (
                case.rows <= MOST_ROWS_BESIDE_A_COPY
                and case.weight_shape in LARGE_WEIGHTS
                and case.format.bits == bits
            )
        )
        name = f"Products of 1 to 8 rows in {bits} bits, of copy"
        return Target(name, cases, lambda cell: cell.share_of_copy, least, ".1%")

    def of_cublas(rows: str, most: float, selects: Callable[[Linear], bool]) -> Target:
        name = f"Products of {rows} rows, times cuBLAS's time"
        return Target(name, where(selects), _times_pytorchs, most, ".2f", at_most=True)

    few = where(lambda case: case.rows <= FEW_ROWS)
    return (
        of_copy(8, 0.85),
        of_copy(4, 0.65),
        Target("Products of 1 to 16 rows, vs best peer", few, _against_best_peer, WITHIN_3_PERCENT),
        of_cublas("1 to 64", 1.0, lambda case: case.rows <= 64),
        of_cublas("any number of", 2.0, lambda case: True),
        of_cublas("2048", 1.25, lambda case: case.rows == 2048),
    )


def _of_experts() -> tuple[Target, ...]:
    def target(
        name: str, least: float, peers: tuple[str, ...], selects: Callable[[Experts], bool]
    ) -> Target:
        cases: list[Case] = [c for c in SUITES["experts"] if isinstance(c, Experts) and selects(c)]
        return Target(
            name,
            cases,
            lambda cell: cell.speedup(*peers),
            least,
            ".2f",
            baseline=lambda case: replace(case, format=None),
        )

    def bits(case: Experts) -> int:
        return case.format.bits if case.format else 16

    return (
        target(
            "Experts of one token in bf16, vs transformers",
            2.5,
            STOCK_EXPERTS,
            lambda case: case.rows == 1 and bits(case) == 16,
        ),
        target(
            "Experts of one token in 4 bits, vs transformers",
            4.0,
            STOCK_EXPERTS,
            lambda case: case.rows == 1 and bits(case) == 4,
        ),
        target(
            "MoE block in bf16, vs compile",
            WITHIN_3_PERCENT,
            ("compile",),
            lambda case: case.offers("compile"),
        ),
        target(
            "MoE block in fp16, vs transformers",
            1.5,
            STOCK_EXPERTS,
            lambda case: case.dtype == torch.float16,
        ),
        target(
            "Quantised MoE block, vs transformers in bf16",
            1.0,
            STOCK_EXPERTS,
            lambda case: case.block and bits(case) < 16,
        ),
    )


def _host_time(
    name: str, most: float, kind: type[Case], baseline: Callable[[Case], Case] | None = None
) -> Target:
    cases = [case for case in SUITES["host"] if type(case) is kind]
    name = f"Host time {name}, times F.rms_norm's"
    return Target(name, cases, _times_pytorchs, most, ".2f", at_most=True, baseline=baseline)


def _is_awkward(case: Case) -> bool:
    return isinstance(case, RMSNorm) and (case.width % 2 == 1 or case.layout != "dense")


def _writes_bits(case: Case, bits: int) -> bool:
    return isinstance(case, Quantize) and case.format.bits == bits


def _is_norm_to_row_nvfp4(case: Case) -> bool:
    """The row's maximum may take a second reduction, after that of the norm."""
    return isinstance(case, RMSNormQuant | LayerNormQuant) and case.format == NVFP4_ROW


def _share_without_allocating(cell: Cell) -> float | None:
    return 0.0 if cell.results["normkern"].allocated else cell.share_of_copy


def _times_pytorchs(cell: Cell) -> float | None:
    return cell.speedup("normkern", of="pytorch")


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
    _host_time("of rmsnorm", 1.0, RMSNorm),
    _host_time("with a gradient", 2.0, WithGradient),
    _host_time("with the backward pass", 1.5, WithBackward),
    _host_time("of rmsnorm_quant", 1.5, RMSNormQuant, baseline=lambda _: HOST_RMSNORM),
    _of_copy("activations", 0.95, lambda case: isinstance(case, Activation)),
    _of_copy("FP8 outputs", 0.95, lambda case: _writes_bits(case, 8)),
    _of_copy(
        "FP4 outputs", 0.90, lambda case: _writes_bits(case, 4) and not _is_norm_to_row_nvfp4(case)
    ),
    # Hopper converts to FP4 in software and has no FP4 matrix product, so these have no target.
    _of_copy(
        "RMSNorm into per-row NVFP4",
        None,
        lambda case: _is_norm_to_row_nvfp4(case) and isinstance(case, RMSNormQuant),
    ),
    _of_copy(
        "LayerNorm into per-row NVFP4",
        None,
        lambda case: _is_norm_to_row_nvfp4(case) and isinstance(case, LayerNormQuant),
    ),
    Target(
        "LayerNorm grid, vs best peer", SUITES["layernorm"], _against_best_peer, WITHIN_3_PERCENT
    ),
    _of_copy(
        "LayerNorm, modulated, gated",
        0.95,
        lambda case: isinstance(case, LayerNorm | AddLayerNorm | Modulated | Gated),
    ),
    _of_copy("backward passes", 0.92, lambda case: isinstance(case, Backward)),
    *(target for name in OP_SUITES for target in _of_op(name)),
    *_of_products(),
    *_of_experts(),
    Target(
        "Every GPU cell, vs best peer (or 0.1 µs)",
        [case for case in CASES if not case.host_time and not isinstance(case, Linear | Experts)],
        _against_best_peer_but_for_noise,
        WITHIN_3_PERCENT,
    ),
)
