"""A gated residual add that has no norm after it."""

from __future__ import annotations

import torch
from torch import Tensor

from ...ops.modulation.operators import scaled_add
from . import columns
from .rule import Results, Rule, factor, rows


class ScaledAdd(Rule):
    residual = rows()
    x = rows()
    gate = factor()

    def pattern(self) -> Results:
        return self.residual + self.x * self.gate

    def kernel(self, stepwise: bool, dtype: torch.dtype) -> Results:
        return scaled_add(self.x, self.residual, self.gate, stepwise)

    def on_columns(self, stepwise: bool, out: Tensor, kept: Tensor | None) -> Tensor:
        return columns.add(out, self.x, self.residual, self.gate, stepwise)
