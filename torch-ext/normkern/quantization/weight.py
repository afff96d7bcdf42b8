"""A layer's codes and scales."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._codes.buffers import E8M0
from ..formats import NVFP4, Format
from ..quantized import Quantized


class Weight(NamedTuple):
    """An `[N, K]` matrix, as the operator `quantized_linear` takes it."""

    codes: Tensor
    scale: Tensor | None
    block_scale: Tensor | None  # Swizzled, and as bytes, since Inductor cannot pass on e8m0.

    @classmethod
    def from_quantized(cls, rows: Quantized) -> Weight:
        blocks = rows.block_scale
        return cls(rows.data, rows.scale, None if blocks is None else blocks.view(torch.uint8))

    def addresses(self) -> list[int]:
        return [part.data_ptr() for part in self if part is not None]

    def as_quantized(self, format: Format) -> Quantized:
        blocks, dtype = self.block_scale, torch.float8_e4m3fn if isinstance(format, NVFP4) else E8M0
        return Quantized(
            format, self.codes, self.scale, None if blocks is None else blocks.view(dtype)
        )
