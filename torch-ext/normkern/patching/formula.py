"""The mathematics of a recognised norm, apart from rounding."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .._options import CENTERED, GATE_FIRST, SIGMOID_GATE
from .._reference import norms as reference


@dataclass(frozen=True)
class Formula:
    """`weight`, `bias` and `gate` are names: of two attributes, and of a forward's argument."""

    flags: int
    weight: str | None = None
    bias: str | None = None
    gate: str | None = None
    weight_offset: float = 0.0
    eps: float = 0.0

    def evaluate(
        self, tensors: Mapping[str, Tensor], x: Tensor, gate: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The fp32 result, and each row's variance plus eps."""
        weight, bias = self.parameters(tensors)
        options = (self.eps, self.weight_offset, self.flags, torch.float32)
        return reference.norm(x, weight, bias, gate, *options)

    def parameters(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor | None, Tensor | None]:
        return tensors.get(self.weight or ""), tensors.get(self.bias or "")

    def telling_scales(self, dtype: torch.dtype) -> tuple[float, ...]:
        """Row magnitudes that show where eps enters, and whether squares overflow fp16."""
        small = max(self.eps**0.5, torch.finfo(dtype).tiny ** 0.5, 1e-12)
        return (1.0, small, 300.0, 8 * small)

    def __str__(self) -> str:
        parts = ["LayerNorm" if self.flags & CENTERED else "RMSNorm", f"eps {self.eps:g}"]
        if self.weight is None:
            parts.append("no weight")
        elif self.weight_offset:
            parts.append(f"{self.weight_offset:g} + weight")
        if self.bias is not None:
            parts.append("bias")
        if self.gate is not None:
            activation = "sigmoid" if self.flags & SIGMOID_GATE else "silu"
            parts.append(f"{activation} gate {'before' if self.flags & GATE_FIRST else 'after'}")
        return ", ".join(parts)
