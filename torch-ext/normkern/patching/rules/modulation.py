"""A modulation that has no norm beside it."""

from __future__ import annotations

import torch
from torch import Tensor

from ...ops.modulation.operators import modulate
from ..steps import PlusOne
from . import columns
from .rule import Results, Rule, factor, kept_apart, optional, rows, step


class Modulation(Rule):
    x = rows()
    one = step(PlusOne)
    scale = factor()
    shift = optional(factor())

    def pattern(self) -> Results:
        y = self.x * (self.one + self.scale)
        return y if self.shift is None else y + self.shift

    def kernel(self, stepwise: bool, dtype: torch.dtype) -> Results:
        return modulate(self.x, kept_apart(self.scale), self.shift, self.one, stepwise)

    def on_columns(self, stepwise: bool, out: Tensor, kept: Tensor | None) -> Tensor:
        return columns.modulate(out, self.x, self.scale, self.shift, self.one, stepwise)
