"""Random tensors, from the ordinary to the extreme, described by a few printable fields."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ops.support.placement import DENSE, Layout


def _powers_of_two(shape, reach):
    return torch.exp2(torch.randint(-reach, reach + 1, shape).float())


def _per_row(x):
    return (*x.shape[:-1], 1)


def _with_a_few(x, *specials):
    if x.numel() > 0:
        x.view(-1)[torch.randint(x.numel(), (len(specials),))] = torch.tensor(specials)
    return x


# Each takes Gaussian values, the largest exponent that suits their role, and their dtype's limits.
ORDINARY = {
    "gaussian": lambda x, reach, kind: x,
    "off-centre": lambda x, reach, kind: x / 2 + 1,
}
EXTREME = {
    "scaled": lambda x, reach, kind: x * _powers_of_two((), reach),
    "scaled by row": lambda x, reach, kind: x * _powers_of_two(_per_row(x), reach),
    "scaled by element": lambda x, reach, kind: x * _powers_of_two(x.shape, reach),
    "large means": lambda x, reach, kind: x + _powers_of_two(_per_row(x), 12),
    "constant rows": lambda x, reach, kind: x[..., :1].expand_as(x),
    "mostly zero": lambda x, reach, kind: x * (x.abs() > 2),
    "quarters": lambda x, reach, kind: (4 * x).round() / 4,  # These meet rounding ties.
    "subnormal": lambda x, reach, kind: x * kind.tiny,
    "outliers": lambda x, reach, kind: _with_a_few(x, 2.0**reach, -(2.0**reach)),
}
# For rows only: in a parameter, one of these would leave nothing of the result to check.
POISONED = {
    "largest": lambda x, reach, kind: _with_a_few(x, kind.max, -kind.max),
    "infinite": lambda x, reach, kind: _with_a_few(x, torch.inf, -torch.inf),
    "nan": lambda x, reach, kind: _with_a_few(x, torch.nan),
}
VALUE_KINDS = {**ORDINARY, **EXTREME, **POISONED}


class Values(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    kind: str = "gaussian"
    reach: int = 12
    layout: Layout = DENSE

    def make(self, device):
        """A dense tensor. It is drawn on the CPU, so that every device gets the same values."""
        reach = min(self.reach, 13) if self.dtype == torch.float16 else self.reach
        values = VALUE_KINDS[self.kind](torch.randn(self.shape), reach, torch.finfo(self.dtype))
        return values.to(self.dtype).contiguous().to(device, non_blocking=True)
