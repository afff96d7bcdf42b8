"""A norm with nothing beside it, but for the quantised layers that read its result."""

from __future__ import annotations

import torch

from ...quantized import Quantized
from .roles import Norm, Rows
from .rule import Codes, Results, Rule


class LoneNorm(Rule):
    is_for_codes = True

    norm: Norm
    x: Rows

    def pattern(self) -> Results:
        return self.norm(self.x)

    def kernel(self, stepwise: bool, dtype: torch.dtype) -> Results:
        norm = self.norm
        return norm.operators.norm(self.x, *norm.parameters(), None, *norm.pack(stepwise, dtype))

    def producer(self, stepwise: bool, dtype: torch.dtype, codes: Codes) -> Quantized | None:
        norm = self.norm
        return norm.produce(codes, norm.pack(stepwise, dtype), self.x, *norm.parameters(), None)
