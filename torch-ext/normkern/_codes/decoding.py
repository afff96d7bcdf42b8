"""Converts the bytes of the narrow number formats to fp32."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .encoding import NVFP4_BLOCKS, Encoding
from .swizzle import unswizzle


def dequantize(
    data: Tensor,
    scale: Tensor | None,
    block_scale: Tensor | None,
    encoding: Encoding,
    rows: slice = slice(None),
) -> Tensor:
    """`data * block_scale * scale` in fp32, for a range of the first dimension."""
    values = decode(data[rows])
    if block_scale is not None:
        codes = block_scale.view(torch.uint8)
        if encoding.swizzled:
            leading, blocks = data.shape[:-1], values.shape[-1] // encoding.group_size
            codes = unswizzle(codes, math.prod(leading), blocks).reshape(*leading, blocks)
        if encoding.scheme == NVFP4_BLOCKS:
            values = scale_groups(values, codes[rows].view(torch.float8_e4m3fn).float())
        else:
            values = scale_groups(values, decode_e8m0(codes[rows]))
    if scale is not None:
        values = scale_groups(values, scale.reshape(1) if scale.numel() == 1 else scale[rows])
    return values


def decode(data: Tensor) -> Tensor:
    """fp32 values of e4m3 codes, or of E2M1 pairs in uint8."""
    if data.dtype != torch.uint8:
        return data.float()
    nibbles = torch.stack((data & 15, data >> 4), -1).flatten(-2)
    code = (nibbles & 7).float()
    magnitude = torch.maximum(code / 2, torch.maximum(code - 2, 2 * code - 8))
    return torch.where(nibbles > 7, -magnitude, magnitude)


def decode_e8m0(codes: Tensor) -> Tensor:
    # Code 0 is 2^-127, an fp32 subnormal.
    powers = (codes.int() << 23).clamp(min=1 << 22).view(torch.float32)
    return powers.masked_fill(codes == 255, torch.nan)


def scale_groups(values: Tensor, scales: Tensor) -> Tensor:
    """Each scale multiplies an equal run of the last dimension."""
    groups = scales.shape[-1]
    grouped = values.unflatten(-1, (groups, values.shape[-1] // groups))
    return (grouped * scales.unsqueeze(-1)).flatten(-2)
