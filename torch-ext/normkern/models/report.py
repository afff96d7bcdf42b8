"""What `quantize_model` did, and why it did no more."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass

from ..patching import Report


@dataclass(frozen=True, repr=False)
class QuantizationReport:
    """The outcome of `quantize_model`.

    Attributes:
        format: the format's name.
        weight_only: whether its layers multiply their inputs as they come.
        quantized: the names of the layers that are now quantised.
        experts: for each module of stacked experts that is now quantised, how many it has.
        heads: for the output heads among them, their own format and `weight_only` in words.
        skipped: for each other module with a weight matrix, why it does not.
        bytes_before, bytes_after: the size of the model's parameters and buffers.
        unquantized_share: the share of the model's weights, by count, that is still in 16 bits,
            or in 32.
        patch: the report of `patch`.
    """

    format: str
    weight_only: bool
    quantized: list[str]
    experts: dict[str, int]
    heads: dict[str, str]
    skipped: dict[str, str]
    bytes_before: int
    bytes_after: int
    unquantized_share: float
    patch: Report

    def __repr__(self) -> str:
        groups, usual = defaultdict(list), describe(self.format, self.weight_only)
        for name in self.quantized:
            groups["changed", self.heads.get(name, usual)].append(name)
        for name, count in self.experts.items():
            groups["changed", f"{count} experts in {describe(self.format, True)}"].append(name)
        for name, reason in self.skipped.items():
            groups["skipped", reason].append(name)
        rows = [(*key, len(names), _sample(names)) for key, names in groups.items()]
        width = max((len(sample) for *_, sample in rows), default=0)
        experts = f" and {sum(self.experts.values())} experts," if self.experts else ""
        lines = [
            f"normkern quantised {len(self.quantized)} layers{experts} and skipped "
            f"{len(self.skipped)}: {_size(self.bytes_before)} of weights became "
            f"{_size(self.bytes_after)}",
            f"{self.unquantized_share:.1%} of the weights are still in 16 bits or more",
            *(f"{state} {n:4}  {sample:{width}}  {text}" for state, text, n, sample in rows),
        ]
        return "\n".join([*lines, repr(self.patch)])


def describe(format: str, weight_only: bool) -> str:
    return f"{format}, {'weight-only' if weight_only else 'with quantised inputs'}"


def _sample(names: list[str]) -> str:
    """The first name, with a star for the number of its block."""
    first, *others = dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in names)
    return (first or "(the model)") + (", ..." if others else "")


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
