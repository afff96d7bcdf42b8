"""A norm with nothing beside it, but for the quantised layers that read its result."""

from __future__ import annotations

import torch

from ...quantized import Quantized
from ..steps import NormCall
from ..steps.norm_calls import Codes
from .rule import Results, Rule, rows, step


class LoneNorm(Rule):
    is_for_codes = True

    norm = step(NormCall)
    x = rows()

    def pattern(self) -> Results:
        return self.norm(self.x)

    def kernel(self, stepwise: bool, dtype: torch.dtype) -> Results:
        norm = self.norm
        return norm.operators.norm(self.x, *norm.parameters(), None, *norm.pack(stepwise, dtype))

    def producer(self, stepwise: bool, dtype: torch.dtype, codes: Codes) -> Quantized | None:
        norm = self.norm
        return norm.produce(codes, norm.pack(stepwise, dtype), self.x, *norm.parameters(), None)
