"""Huge inputs that repeat a few rows: quick to make, and every element of a result is known."""

from __future__ import annotations

import math

import torch

from .compare import assert_same_kind, bits
from .row_case import GATE_AND_UP
from .tensors import map_tensors, randn

PERIOD = 7  # Odd, so an offset that wraps at a power of two lands on other values.
SLAB = 2**28  # Elements to compare at once, which limits the size of the mask.


class RepeatingRows:
    """One buffer, of which all operands are views that start in different rows."""

    def __init__(self, count, width, dtype, device):
        self.width, self.dtype = width, dtype
        self.count = math.ceil(count / (2 * PERIOD)) * 2 * PERIOD
        period = randn((PERIOD, width), dtype, device, mean=0.5)
        self._buffer = period.expand(self.count // PERIOD + 1, -1, -1).contiguous().view(-1, width)

    def rows(self, count, shift):
        return self._buffer[shift : shift + count]

    def arguments(self, case):
        """Those for the whole buffer, and copies of those for its first `PERIOD` rows."""
        whole = case.arguments((1, self.width), self._buffer.device)
        for shift, name in enumerate(case.row_operands()):
            whole[name] = self.rows(self.count, shift)
        if case.keywords["input"].shape is GATE_AND_UP.shape:
            whole["input"] = whole["input"].view(-1, 2 * self.width)
        return whole, map_tensors(torch.clone, case.on_rows(whole, slice(PERIOD)))


def assert_repeats(whole, period, where):
    """Each tensor of `whole` is that of `period` over and over. A given scale has no rows."""
    __tracebackhide__ = True
    assert_same_kind({name: tensor[:PERIOD] for name, tensor in whole.items()}, period, where)
    names, wrong = [], []
    for name, expected in period.items():
        if expected.dim() > 1:
            repeats = bits(whole[name]).unflatten(0, (-1, PERIOD))
            step = max(SLAB // expected.numel(), 1)
            for start in range(0, len(repeats), step):
                names.append(f"{name}, rows {start * PERIOD} to {(start + step) * PERIOD}")
                wrong.append((repeats[start : start + step] != bits(expected)).any())
    failures = [name for name, failed in zip(names, torch.stack(wrong).tolist()) if failed]
    assert not failures, f"{where}: wrong values in {failures}"
