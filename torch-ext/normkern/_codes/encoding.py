"""A format in the form that operators take it. torch-ext/binding/quantized.cpp reads it too."""

from __future__ import annotations

import math
from typing import NamedTuple, Optional

import torch
from torch import Tensor

from .buffers import Buffer
from .swizzle import round_up, swizzled_shape

# An operator's `encoding` is a scheme, these flags, the group size and the rows to pad to.
FP8_STATIC, FP8_ROWS, FP8_GROUPS, NVFP4_BLOCKS, MXFP8_BLOCKS, MXFP4_BLOCKS = range(6)
POWER_OF_TWO = 1 << 3
SWIZZLED = 1 << 4
COLUMN_MAJOR = 1 << 5
GROUP_SHIFT = 8
PADDING_SHIFT = 16

SCHEMA = "Tensor? scale, int encoding, float divisor"
Packed = tuple[Optional[Tensor], int, float]


class Encoding(NamedTuple):
    scheme: int
    given_scale: Tensor | None
    group_size: int  # The columns that share a group or block scale, or 1 if there is none.
    divisor: float
    power_of_two: bool
    swizzled: bool
    column_major: bool
    pad_rows_to: int

    @classmethod
    def unpack(cls, given_scale: Tensor | None, bits: int, divisor: float) -> Encoding:
        return cls(
            scheme=bits & 7,
            given_scale=given_scale,
            group_size=(bits >> GROUP_SHIFT & 255) or 1,
            divisor=divisor,
            power_of_two=bool(bits & POWER_OF_TWO),
            swizzled=bool(bits & SWIZZLED),
            column_major=bool(bits & COLUMN_MAJOR),
            pad_rows_to=bits >> PADDING_SHIFT,
        )

    def buffers(self, shape: tuple[int, ...]) -> dict[str, Buffer]:
        """What is written for an input of `shape`, by the name of its field in `Quantized`."""
        *leading, width = shape
        if width % self.group_size != 0:
            raise ValueError(
                f"input has width {width}, but the format needs a multiple of {self.group_size}"
            )
        if self.pad_rows_to > 1:
            leading = [round_up(math.prod(leading), self.pad_rows_to)]
        groups = (*leading, width // self.group_size)

        if self.scheme in (NVFP4_BLOCKS, MXFP4_BLOCKS):
            buffers = {"data": Buffer((*leading, width // 2), torch.uint8)}
        else:
            buffers = {"data": Buffer((*leading, width), torch.float8_e4m3fn)}
        if self.scheme == FP8_GROUPS:
            buffers["scale"] = Buffer(groups, torch.float32, self.column_major)
        elif self.scheme in (FP8_ROWS, NVFP4_BLOCKS) and self.given_scale is None:
            buffers["scale"] = Buffer((*leading, 1), torch.float32)
        if self.scheme >= NVFP4_BLOCKS:
            dtype = torch.float8_e4m3fn if self.scheme == NVFP4_BLOCKS else torch.float8_e8m0fnu
            blocks = swizzled_shape(math.prod(leading), groups[-1]) if self.swizzled else groups
            buffers["block_scale"] = Buffer(blocks, dtype)
        return buffers
