"""Conversions between fp32 and the bytes of the narrow number formats."""

from __future__ import annotations

import torch
from torch import Tensor


def encode_e4m3(values: Tensor) -> Tensor:
    """Saturates at 448, which PyTorch's cast does not, and has one NaN."""
    codes = values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    return codes.masked_fill(values.isnan(), 0x7F)


def encode_e4m3fnuz(values: Tensor) -> Tensor:
    """Saturates at 224, as vLLM does."""
    return values.clamp(-224, 224).to(torch.float8_e4m3fnuz).view(torch.uint8)


def encode_e2m1(values: Tensor) -> Tensor:
    """Two to a byte, low nibble first."""
    # Codes are spaced 0.5 apart up to 2, then 1 apart up to 4, then 2 apart.
    a = values.abs()
    codes = torch.minimum((2 * a).round(), torch.minimum(a.round() + 2, (a / 2).round() + 4))
    nibbles = codes.nan_to_num(7).clamp(max=7).to(torch.uint8) + 8 * values.signbit().byte()
    return nibbles[..., 0::2] + 16 * nibbles[..., 1::2]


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
