"""Converts the bytes of the narrow number formats to fp32."""

from __future__ import annotations

import torch
from torch import Tensor


def decode(data: Tensor) -> Tensor:
    """fp32 values of a float8 tensor, or of E2M1 pairs in uint8."""
    if data.dtype == torch.float8_e8m0fnu:
        return decode_e8m0(data.view(torch.uint8))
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
