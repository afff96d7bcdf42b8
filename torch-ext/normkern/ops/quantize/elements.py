"""Converts fp32 to the bytes of the narrow number formats."""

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
