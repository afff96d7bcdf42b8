"""The residual add, and the norm after it."""

from __future__ import annotations

import torch
from torch import Tensor

from ...quantized import Quantized
from ..steps import NormCall
from ..steps.norm_calls import Codes
from . import columns
from .rule import Results, Rule, factor, optional, rows, step


class AddThenNorm(Rule):
    norm = step(NormCall)
    residual = rows()
    x = rows()
    gate = optional(factor())

    def pattern(self) -> Results:
        total = self.residual + (self.x if self.gate is None else self.x * self.gate)
        return self.norm(total), total

    def kernel(self, stepwise: bool, dtype: torch.dtype) -> Results:
        norm = self.norm
        return norm.operators.add_norm(
            self.x, *norm.parameters(), self.residual, self.gate, *norm.pack(stepwise, dtype)
        )

    def on_columns(self, stepwise: bool, out: Tensor, kept: Tensor | None) -> Tensor:
        """The column kernels take no residual, so the sum has a launch of its own."""
        norm, total = self.norm, torch.empty_like(self.residual) if kept is None else kept
        columns.add(total, self.x, self.residual, self.gate, stepwise)
        packed = norm.pack(norm.recipe.options.stepwise, out.dtype)
        return columns.normalise(norm, out, total, *norm.parameters(), packed)

    def producer(self, stepwise: bool, dtype: torch.dtype, codes: Codes) -> Quantized | None:
        norm, inputs = self.norm, (self.x, *self.norm.parameters(), self.residual)
        return (
            norm.produce(codes, norm.pack(stepwise, dtype), *inputs) if self.gate is None else None
        )
