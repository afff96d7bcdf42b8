"""A norm over channels, and the SiLU after it."""

from __future__ import annotations

import torch

from ..._probe.isolation import needs_gradient
from ...ops.groupnorm.channels import channel_rmsnorm
from ...ops.groupnorm.options import SILU, STEPWISE
from ..steps import ActivationCall, ChannelNormCall, NormCall, Transpose
from .rule import Results, Rule, step, tensor


class ActivatedNorm(Rule):
    is_exact = True

    activation = step(ActivationCall)
    norm = step(ChannelNormCall)
    x = tensor()

    def pattern(self) -> Results:
        return self.activation(self.norm(self.x))

    def kernel(self, stepwise: bool, dtype: torch.dtype) -> Results | None:
        return self.norm(self.x, SILU) if self.activation.name == "silu" else None


class ActivatedView(Rule):
    """The model has moved the channels last for an ordinary norm, and moves them back."""

    is_exact = True

    activation = step(ActivationCall)
    transpose = step(Transpose)
    norm = step(NormCall)
    x = tensor()

    def pattern(self) -> Results:
        return self.activation(self.transpose(self.norm(self.x)))

    def kernel(self, stepwise: bool, dtype: torch.dtype) -> Results | None:
        x, (recipe, weight, bias), options = self.x, self.norm, self.norm.recipe.options
        is_plain = not (options.centered or options.weight_offset) and options.keeps_layout
        if not (is_plain and self.activation.name == "silu" and dtype is x.dtype):
            return None
        if needs_gradient(x, weight, bias) or not recipe.takes(x):
            return None
        flags = SILU | STEPWISE * options.stepwise
        return self.transpose(channel_rmsnorm(x, weight, bias, options.eps, flags)).detach()
