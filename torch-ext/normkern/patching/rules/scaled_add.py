"""A gated residual add that has no norm after it."""

from __future__ import annotations

import torch

from ...ops.modulation.operators import scaled_add
from .roles import Factor, Rows
from .rule import Results, Rule


class ScaledAdd(Rule):
    residual: Rows
    x: Rows
    gate: Factor

    def pattern(self) -> Results:
        return self.residual + self.x * self.gate

    def kernel(self, stepwise: bool, dtype: torch.dtype) -> Results:
        return scaled_add(self.x, self.residual, self.gate, stepwise)
