"""The result of a producer."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ._codes.decoding import dequantize
from ._codes.encoding import Encoding
from ._dispatch.private import register_dataclass
from .formats import FP8, MXFP4, MXFP8, NVFP4, Format


@dataclass(frozen=True, eq=False)
class Quantized:
    """Quantised rows and their scales.

    Attributes:
        format: what it was made with.
        data: `float8_e4m3fn [..., N]`, or `uint8 [..., N/2]` for FP4, low nibble first.
        scale: fp32. One element if given, `[..., 1]` per row, `[..., N/group]` per group.
        block_scale: `float8_e4m3fn [..., N/16]` for NVFP4, `float8_e8m0fnu [..., N/32]` for MX,
            or the padded two-dimensional buffer if swizzled.
        rms: from `rmsnorm_quant`, fp32 `[..., 1]`: `sqrt(mean(x²) + eps)`.
        residual: input + residual, where a residual was given.
        normed: the unquantised rows, under `keep_normed`.
    """

    format: Format
    data: Tensor
    scale: Tensor | None = None
    block_scale: Tensor | None = None
    rms: Tensor | None = None
    residual: Tensor | None = None
    normed: Tensor | None = None

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """`data * block_scale * scale`, computed in fp32 by PyTorch."""
        encoding = Encoding.unpack(*self.format._pack())
        return dequantize(self.data, self.scale, self.block_scale, encoding).to(dtype)


for _class in (Quantized, FP8, NVFP4, MXFP8, MXFP4):
    register_dataclass(_class, f"{__package__}.{_class.__name__}")
