"""Running error analysis: fp64 values that carry a bound on the error of computing them in fp32."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

UNIT = 2.0**-24  # The largest relative error of one fp32 rounding.
FLOOR = 2.0**-126  # Below this a step may lose its whole result.


def sum_error(width):
    """Relative to the sum of magnitudes: eight additions within a chunk, then a binary tree."""
    return (8 + math.log2(width)) * UNIT


@dataclass
class Interval:
    """A correct kernel holds `value ± error`.

    An error that is not finite promises nothing, as after an overflow. `value` stays finite even
    then, so that it is a NaN only where a NaN went in.
    """

    value: Tensor
    error: Tensor | float = 0.0

    @staticmethod
    def of(tensor):
        if isinstance(tensor, Interval):
            return tensor
        wide = tensor.detach().double()
        return Interval(wide.clamp(-(2.0**128), 2.0**128), wide - wide)

    @staticmethod
    def moved(move, *parts):
        """`move` only rearranges or zeroes the elements of its tensors, so it adds no error."""
        return Interval(move(*(p.value for p in parts)), move(*(p.error for p in parts)))

    def __add__(self, other):
        other = _interval(other)
        return _step(self.value + other.value, self.error + other.error)

    def __sub__(self, other):
        other = _interval(other)
        return _step(self.value - other.value, self.error + other.error)

    def __rsub__(self, number):
        return _step(number - self.value, self.error)

    def __mul__(self, other):
        other = _interval(other)
        error = self.error * (abs(other.value) + other.error) + abs(self.value) * other.error
        return _step(self.value * other.value, error)

    def rsqrt(self):
        value = self.value.clamp(min=FLOOR**2).rsqrt()
        highest = (self.value - self.error).clamp(min=0).rsqrt()
        return _step(value, highest - value, roundings=4)  # rsqrtf is within two last places.

    def sqrt(self):
        return self * self.rsqrt()

    def mean(self):
        """Over each row, in any balanced order."""
        width = self.value.shape[-1]
        total = self._sum(lambda t: t.sum(-1, keepdim=True), sum_error(width))
        return total * (1 / width)

    def sum_to_size(self, shape):
        """Over rows, in any order at all."""
        terms = self.value.numel() // max(math.prod(shape), 1)
        return self._sum(lambda t: t.sum_to_size(shape), terms * UNIT)

    def _sum(self, add_up, relative_error):
        magnitude = add_up(self.value.abs()).float()  # Infinite if a partial sum could be.
        return Interval(
            add_up(self.value), torch.add(add_up(self.error), magnitude, alpha=relative_error)
        )

    def ends(self, dtype):
        """The lowest and highest result in `dtype`. They are equal unless near a rounding tie."""
        error = self.error * 1.001  # For the roundings of the errors themselves.
        return (self.value - error).to(dtype), (self.value + error).to(dtype)

    def rounded(self, dtype):
        if dtype == torch.float32:
            return self
        low, high = (end.double() for end in self.ends(dtype))
        error = (high - low) / 2
        return Interval((low + error).where(error.isfinite(), self.value), error)

    def excludes(self, result):
        """Where no correct kernel could have given `result`."""
        low, high = self.ends(result.dtype)
        inside = ((low <= result) & (result <= high)) | ~(self.error < math.inf)
        return torch.where(self.value.isnan(), ~result.isnan(), ~inside)


def _interval(operand):
    if isinstance(operand, Interval):
        return operand
    return Interval(operand, abs(operand) * UNIT)


def _step(value, error, roundings=1):
    # The cast turns an overflow into an infinite error.
    return Interval(value, torch.add(error + FLOOR, value.float().abs_(), alpha=roundings * UNIT))
