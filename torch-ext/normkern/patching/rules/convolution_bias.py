"""A convolution's bias, in the GroupNorm or the residual add after it.

In `kernel`, `x` is the convolution's result without its bias, and is overwritten.
"""

from __future__ import annotations

import torch

from ..._probe.isolation import needs_gradient
from ..._probe.samples import strides
from ...ops.groupnorm.biased import biased_add
from ...ops.groupnorm.options import SILU
from ..steps import ActivationCall, ChannelNormCall, ConvolutionCall
from ..steps.convolution import is_shift_of
from .rule import Results, Rule, optional, step, tensor


class BiasThenNorm(Rule):
    """`shift` is a UNet's time embedding."""

    is_exact = True

    activation = optional(step(ActivationCall))
    norm = step(ChannelNormCall)
    convolution = step(ConvolutionCall)
    x = tensor()
    shift = optional(tensor())

    def pattern(self) -> Results:
        y = self.convolution(self.x)
        y = self.norm(y if self.shift is None else y + self.shift)
        return y if self.activation is None else self.activation(y)

    def kernel(self, stepwise: bool, dtype: torch.dtype) -> Results | None:
        norm, x, shift = self.norm, self.x, self.shift
        if not norm.recipe.formula.groups or dtype is not x.dtype:
            return None
        if self.activation is not None and self.activation.name != "silu":
            return None
        if shift is not None and not is_shift_of(shift, x):
            return None
        if needs_gradient(norm.weight, norm.bias, shift):
            return None
        addends = self.convolution.bias, None if shift is None else shift.flatten(1)
        return norm.in_place(x, 0 if self.activation is None else SILU, *addends)


class BiasThenAdd(Rule):
    is_exact = True

    convolution = step(ConvolutionCall)
    x = tensor()
    other_convolution = optional(step(ConvolutionCall))
    residual = tensor()

    def pattern(self) -> Results:
        shortcut = self.other_convolution
        return self.convolution(self.x) + (shortcut(self.residual) if shortcut else self.residual)

    def kernel(self, stepwise: bool, dtype: torch.dtype) -> Results | None:
        x, residual, shortcut = self.x, self.residual, self.other_convolution
        if 1 in (x.shape[1], x.shape[2:].numel()):
            return None  # Such a tensor fits both memory formats, and the add chooses the strides.
        # The sum keeps the layout of `x`. PyTorch's has that of whichever operand comes first.
        if strides(residual) != strides(x) or needs_gradient(residual):
            return None
        biased_add(x, self.convolution.bias, residual, shortcut.bias if shortcut else None)
        return x
