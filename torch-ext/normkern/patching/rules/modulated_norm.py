"""A norm with its modulation, and the gated residual add before it if there is one."""

from __future__ import annotations

import torch
from torch import Tensor

from ...ops.modulation.fused import modulated_norm
from ...quantized import Quantized
from ..steps import NormCall, PlusOne
from ..steps.norm_calls import Codes
from . import columns
from .rule import Results, Rule, factor, kept_apart, optional, rows, step


class ModulatedNorm(Rule):
    norm = step(NormCall)
    x = rows()
    scale = factor()
    one = optional(step(PlusOne))
    shift = optional(factor())
    residual = optional(rows())
    gate = optional(factor())

    def pattern(self) -> Results:
        total = self.x
        if self.residual is not None:
            total = self.residual + (self.x if self.gate is None else self.x * self.gate)
        y = self.norm(total) * (self.scale if self.one is None else self.one + self.scale)
        return y if self.shift is None else y + self.shift, None if total is self.x else total

    def kernel(self, stepwise: bool, dtype: torch.dtype) -> Results:
        norm, offset, added = self.norm, self.one or 0.0, (self.residual, self.gate)
        scale = self.scale if self.one is None else kept_apart(self.scale)
        if norm.weight is not None or norm.bias is not None:
            options = (*norm.pack_alone(), norm.operators.centered)
            modulation = (scale, self.shift, offset, stepwise)
            return modulated_norm(self.x, *norm.parameters(), *added, *options, *modulation)
        # The scale and shift take the place of the parameters that the norm lacks.
        inputs, packed = (self.x, scale, kept_apart(self.shift)), norm.pack(stepwise, dtype, offset)
        if self.residual is None:
            return norm.operators.norm(*inputs, None, *packed)
        return norm.operators.add_norm(*inputs, *added, *packed)

    def on_columns(self, stepwise: bool, out: Tensor, kept: Tensor | None) -> Tensor:
        norm, x, offset, factors = self.norm, self.x, self.one or 0.0, (self.scale, self.shift)
        if self.residual is not None:
            total = torch.empty_like(self.residual) if kept is None else kept
            x = columns.add(total, x, self.residual, self.gate, stepwise)
        if norm.weight is None and norm.bias is None and columns.can_be_parameters(x, *factors):
            return columns.normalise(norm, out, x, *factors, norm.pack(stepwise, out.dtype, offset))
        columns.normalise(norm, out, x, *norm.parameters(), norm.pack_alone())
        return columns.modulate(out, out, *factors, offset, stepwise)

    def producer(self, stepwise: bool, dtype: torch.dtype, codes: Codes) -> Quantized | None:
        if any(t is not None for t in (self.gate, self.norm.weight, self.norm.bias)):
            return None
        packed = self.norm.pack(stepwise, dtype, self.one or 0.0)
        return self.norm.produce(codes, packed, self.x, self.scale, self.shift, self.residual)
