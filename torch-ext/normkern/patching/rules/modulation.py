"""A modulation that has no norm beside it."""

from __future__ import annotations

import torch

from ...ops.modulation.operators import modulate
from .roles import Factor, One, Rows, kept_apart
from .rule import Results, Rule


class Modulation(Rule):
    x: Rows
    one: One
    scale: Factor
    shift: Factor | None = None

    def pattern(self) -> Results:
        y = self.x * (self.one + self.scale)
        return y if self.shift is None else y + self.shift

    def kernel(self, stepwise: bool, dtype: torch.dtype) -> Results:
        return modulate(self.x, kept_apart(self.scale), self.shift, self.one, stepwise)
