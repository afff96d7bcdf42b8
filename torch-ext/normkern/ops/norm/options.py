"""A norm's options, and how its operators take them."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..._dispatch.checks import FLOATS, choose

# The bits of an operator's `flags`, which torch-ext/binding/norm.cpp reads too. Each argument of an
# operator costs host time, so the options that are not numbers share one.
STEPWISE = 1
SIGMOID_GATE = 2
GATE_FIRST = 4
KEEPS_LAYOUT = 8
_DTYPE_SHIFT = 4

SCHEMA = "float eps, float weight_offset, int flags"
ROUNDINGS = {"once": 0, "stepwise": STEPWISE}
GATES = {"silu": 0, "sigmoid": SIGMOID_GATE}
_DTYPES = (None, *FLOATS)
_DTYPE_FLAGS = {dtype: index << _DTYPE_SHIFT for index, dtype in enumerate(_DTYPES)}

Packed = tuple[float, float, int]


class NormOptions(NamedTuple):
    centered: bool = False  # LayerNorm subtracts the mean, and RMSNorm does not.
    eps: float = 0.0
    weight_offset: float = 0.0
    stepwise: bool = False
    sigmoid_gate: bool = False
    gate_first: bool = False
    # The result's dimensions lie in memory in the input's order, as an elementwise op's do.
    keeps_layout: bool = False
    out_dtype: torch.dtype | None = None

    def pack(self) -> Packed:
        """The last arguments of an operator. `centered` is left to the choice of operator."""
        flags = (
            STEPWISE * self.stepwise
            | SIGMOID_GATE * self.sigmoid_gate
            | GATE_FIRST * self.gate_first
            | KEEPS_LAYOUT * self.keeps_layout
        )
        return self.eps, self.weight_offset, flags | dtype_flags(self.out_dtype)

    @classmethod
    def unpack(cls, centered: bool, eps: float, weight_offset: float, flags: int) -> NormOptions:
        return cls(
            centered,
            eps,
            weight_offset,
            stepwise=bool(flags & STEPWISE),
            sigmoid_gate=bool(flags & SIGMOID_GATE),
            gate_first=bool(flags & GATE_FIRST),
            keeps_layout=bool(flags & KEEPS_LAYOUT),
            out_dtype=_DTYPES[flags >> _DTYPE_SHIFT],
        )


def dtype_flags(out_dtype: torch.dtype | None) -> int:
    return choose("out_dtype", out_dtype, _DTYPE_FLAGS)


def flags_for(rounding: str, out_dtype: torch.dtype | None) -> int:
    """The flags for two keywords that every norm takes."""
    flags = choose("rounding", rounding, ROUNDINGS)
    return flags if out_dtype is None else flags | dtype_flags(out_dtype)
