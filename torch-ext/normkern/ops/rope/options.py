"""A rotation's options, and how its operators take them."""

from __future__ import annotations

from numbers import Integral
from typing import NamedTuple, Optional

import torch

from ..._dispatch.checks import choose

# An operator's `rope_flags` are a pairing and these bits, which torch-ext/binding/rope.cpp reads.
PAIRINGS = {"halves": 0, "adjacent": 1, "adjacent_to_halves": 2}
PAIRING_BITS = 3
STEPWISE = 4
CONTRACTED = 8
CONTIGUOUS = 16
TRANSPOSED = 32
_ROUNDINGS = {"once": 0, "stepwise": STEPWISE}

SCHEMA = "Tensor cos, Tensor sin, int? rotary_dim, int rope_flags"
Packed = tuple[Optional[int], int]


class Rotation(NamedTuple):
    pairing: str = "halves"
    rotary_dim: int | None = None
    stepwise: bool = False
    # A pair's first member has products that are not rounded, as in CUDA's complex multiplication.
    contracted: bool = False
    # A new result is contiguous, whatever the input's order of dimensions.
    contiguous: bool = False
    # The map that takes the result's gradient to the input's.
    transposed: bool = False

    def pack(self) -> Packed:
        """The arguments of an operator that follow the tables."""
        flags = (
            STEPWISE * self.stepwise
            | CONTRACTED * self.contracted
            | CONTIGUOUS * self.contiguous
            | TRANSPOSED * self.transposed
        )
        return self.rotary_dim, PAIRINGS[self.pairing] | flags

    @classmethod
    def unpack(cls, rotary_dim: int | None, flags: int) -> Rotation:
        pairing = choose("pairing", flags & PAIRING_BITS, dict(enumerate(PAIRINGS)))
        bits = (STEPWISE, CONTRACTED, CONTIGUOUS, TRANSPOSED)
        return cls(pairing, rotary_dim, *(bool(flags & bit) for bit in bits))


def pack(pairing: str, rotary_dim: int | None, rounding: str) -> Packed:
    """The keywords of the public functions."""
    if rotary_dim is not None and not isinstance(rotary_dim, (int, Integral, torch.SymInt)):
        raise ValueError(f"rotary_dim must be an integer or None, not {type(rotary_dim).__name__}")
    return rotary_dim, choose("pairing", pairing, PAIRINGS) | choose(
        "rounding", rounding, _ROUNDINGS
    )
