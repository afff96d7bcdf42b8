"""The mathematics of a recognised norm, apart from rounding."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ops.norm import formulas
from ..ops.norm.options import NormOptions


@dataclass(frozen=True)
class Formula:
    """`weight`, `bias` and `gate` are names: of two attributes, and of a forward's argument."""

    options: NormOptions
    weight: str | None = None
    bias: str | None = None
    gate: str | None = None

    def evaluate(
        self, tensors: Mapping[str, Tensor], x: Tensor, gate: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The fp32 result, and each row's variance plus eps."""
        weight, bias = self.parameters(tensors)
        return formulas.norm(x, weight, bias, gate, self.options, torch.float32)

    def parameters(self, by_name: Mapping[str, Any]) -> tuple[Any, Any]:
        """The entries for the weight and the bias, or None for one that it lacks."""
        return by_name.get(self.weight or ""), by_name.get(self.bias or "")

    def row_magnitudes(self, dtype: torch.dtype) -> tuple[float, ...]:
        """For sample rows. They show where eps enters, and whether squares overflow fp16."""
        small = max(self.options.eps**0.5, torch.finfo(dtype).tiny ** 0.5, 1e-12)
        return (1.0, small, 300.0, 8 * small)

    def __str__(self) -> str:
        parts = ["LayerNorm" if self.options.centered else "RMSNorm", f"eps {self.options.eps:g}"]
        if self.weight is None:
            parts.append("no weight")
        elif self.options.weight_offset:
            parts.append(f"{self.options.weight_offset:g} + weight")
        if self.bias is not None:
            parts.append("bias")
        if self.gate is not None:
            activation = "sigmoid" if self.options.sigmoid_gate else "silu"
            parts.append(f"{activation} gate {'before' if self.options.gate_first else 'after'}")
        return ", ".join(parts)
