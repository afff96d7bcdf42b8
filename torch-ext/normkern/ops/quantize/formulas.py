"""Quantisation, in the operations and the order of common/formats/, so that the bytes agree."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..._codes.decoding import decode_e8m0
from ..._codes.encoding import MXFP4_BLOCKS, MXFP8_BLOCKS, NVFP4_BLOCKS, Encoding
from ..._codes.swizzle import swizzle
from .elements import encode_e2m1, encode_e4m3, encode_e4m3fnuz

_FLOAT32 = torch.finfo(torch.float32)
# Under a smaller scale, NVFP4's 1 / (scale * block scale) could overflow.
_SMALLEST_NVFP4_SCALE = 2.0**-117


class _Encoded(NamedTuple):
    data: Tensor
    scale: Tensor | None = None
    block_scale: Tensor | None = None


def encode_into(
    data: Tensor, scale: Tensor | None, block_scale: Tensor | None, rows: Tensor, encoding: Encoding
) -> None:
    """Quantises `rows` into the buffers, and zeroes their padding."""
    y = rows.float().reshape(-1, rows.shape[-1])
    if encoding.scheme == NVFP4_BLOCKS:
        encoded = _nvfp4(y, encoding)
    elif encoding.scheme in (MXFP8_BLOCKS, MXFP4_BLOCKS):
        encoded = _mx(y, four_bits=encoding.scheme == MXFP4_BLOCKS)
    elif encoding.given_scale is None:
        encoded = _dynamic_fp8(y, encoding)
    else:
        encode = encode_e4m3fnuz if data.dtype == torch.float8_e4m3fnuz else encode_e4m3
        y, given = _magnify(y, encoding.given_scale.reshape(1), _FLOAT32.tiny)
        encoded = _Encoded(encode(y * given.reciprocal()))

    _fill(data.view(torch.uint8), encoded.data.flatten(1))
    if scale is not None and encoded.scale is not None:
        _fill(scale, encoded.scale.flatten(1))
    if block_scale is not None and encoded.block_scale is not None:
        codes = encoded.block_scale.flatten(1)
        _fill(block_scale.view(torch.uint8), swizzle(codes) if encoding.swizzled else codes)


def _fill(buffer: Tensor, rows: Tensor) -> None:
    if buffer.numel() > 0:
        padding = buffer.numel() // rows.shape[1] - rows.shape[0]
        buffer.copy_(torch.nn.functional.pad(rows, (0, 0, 0, padding)).reshape(buffer.shape))


def _split(y: Tensor, size: int) -> Tensor:
    return y.unflatten(1, (y.shape[1] // size, size))


def _amax(groups: Tensor) -> Tensor:
    """Keeps a NaN, and counts an infinity as the largest finite number."""
    return groups.abs().amax(-1, keepdim=True).clamp(max=_FLOAT32.max)


def _magnify(y: Tensor, scale: Tensor, smallest: float) -> tuple[Tensor, Tensor]:
    """Enlarges the rows and their scale alike, if the scale is too small to have a reciprocal."""
    is_tiny = scale.abs() < smallest
    larger = (scale.abs() * 2.0**64).clamp(min=_SMALLEST_NVFP4_SCALE).copysign(scale)
    return torch.where(is_tiny, y * 2.0**64, y), torch.where(is_tiny, larger, scale)


def _dynamic_fp8(y: Tensor, encoding: Encoding) -> _Encoded:
    groups = _split(y, encoding.group_size if encoding.group_size > 1 else y.shape[1])
    scale = (_amax(groups) / 448).clamp(min=_FLOAT32.tiny)
    if encoding.power_of_two:
        powers = ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
        scale = torch.where(scale.isnan(), scale, powers)
    return _Encoded(encode_e4m3(groups * scale.reciprocal()), scale)


def _nvfp4(y: Tensor, encoding: Encoding) -> _Encoded:
    blocks = _split(y, 16)
    if encoding.given_scale is None:
        scale = (_amax(y.unsqueeze(1)) / encoding.divisor).clamp(min=_SMALLEST_NVFP4_SCALE)
    else:
        given = encoding.given_scale.reshape(1, 1, 1)
        blocks, scale = _magnify(blocks, given, _SMALLEST_NVFP4_SCALE)
    codes = encode_e4m3(_amax(blocks) / 6 / scale)
    stored = codes.view(torch.float8_e4m3fn).float()
    data = encode_e2m1(blocks * (scale.reciprocal() / stored))
    return _Encoded(data * (stored > 0), scale, codes)


def _mx(y: Tensor, four_bits: bool) -> _Encoded:
    blocks = _split(y, 32)
    amax = _amax(blocks)
    # ceil(log2(amax / largest)), from the bits: the exponents' difference, plus one if amax has
    # the larger mantissa.
    largest_bits = 0x40C00000 if four_bits else 0x43E00000
    exponent = (amax.view(torch.int32) - largest_bits + 0x7FFFFF) >> 23
    codes = (exponent + 127).clamp(min=0).masked_fill(amax.isnan(), 255).to(torch.uint8)
    scaled = blocks * decode_e8m0(codes).reciprocal()
    data = encode_e2m1(scaled) * (codes != 255) if four_bits else encode_e4m3(scaled)
    return _Encoded(data, None, codes)
