"""Quantised weights for the tests. They are made on the CPU, so every device gets the same."""

from __future__ import annotations

import dataclasses
import functools
import math

import torch

import normkern as nk
from ops.reference import codes
from ops.support.compare import bits
from ops.support.formats import ALL_FORMATS, width_step
from ops.support.quantized import quantized_on

WEIGHT_FORMATS = {
    **ALL_FORMATS,
    "nvfp4-static-swizzled": nk.NVFP4(scale=torch.tensor([0.011]), swizzled=True),
}
# Each has kernels of its own, or a way of its own to find the scales.
KINDS = ("fp8-rows", "fp8-groups", "nvfp4", "nvfp4-static-swizzled", "mxfp8-swizzled", "mxfp4")
E4M3_ONE, E8M0_ONE = 56, 127


def fitting(width, format):
    """The least width from `width` on that the format takes."""
    step = width_step(WEIGHT_FORMATS[format])
    return math.ceil(width / step) * step


@functools.lru_cache(maxsize=64)
def _random_weight(format, rows, width, mean, spread):
    random = torch.Generator().manual_seed(rows * 100_003 + width)
    # Rows and blocks differ in size, so that a scale from the wrong place shows.
    of_rows = torch.empty(rows, 1).uniform_(0.25, 1, generator=random)
    of_blocks = torch.empty(rows, width // 16 + 1).uniform_(0.25, 1, generator=random)
    sizes = of_rows * of_blocks.repeat_interleave(16, -1)[:, :width]
    values = torch.randn(rows, width, generator=random) * sizes * spread + mean
    return nk.quantize(values, WEIGHT_FORMATS[format])


def random_weight(format, rows, width, device, mean=0.0, spread=1.0):
    """The same arguments give the same values, since an exported program keeps its weight."""
    return quantized_on(device, _random_weight(format, rows, fitting(width, format), mean, spread))


def from_codes(format, elements, block_codes, scale):
    """A weight with one of `elements` for each column, and one of `block_codes` for each block.

    `scale(shape)` makes the fp32 scales.
    """
    format = WEIGHT_FORMATS[format]
    rows, width = elements.shape
    assert rows % getattr(format, "pad_rows_to", 1) == 0
    like = nk.quantize(torch.zeros(rows, width, dtype=torch.bfloat16), format)
    if codes.grid_of(format) is codes.E2M1:
        elements = elements[:, ::2] + 16 * elements[:, 1::2]
    bits(like.data).copy_(elements)
    if like.block_scale is not None:
        block_codes = block_codes[:, : width // width_step(format)].to(torch.uint8)
        bits(like.block_scale).copy_(
            codes.swizzled(block_codes) if format.swizzled else block_codes
        )
    if like.scale is None:
        return like
    return dataclasses.replace(
        like, scale=torch.empty_like(like.scale).copy_(scale(like.scale.shape))
    )


def dyadic_weight(format, rows, width, device):
    """Its values are E2M1's times a half, one or two under each scale.

    Their sums with small integers are exact in fp32 in any order, so a result has only one value.
    """
    chosen = WEIGHT_FORMATS[format]
    padding, width = getattr(chosen, "pad_rows_to", 1), fitting(width, format)
    rows = math.ceil(rows / padding) * padding
    elements = torch.randint(16, (rows, width), dtype=torch.uint8)
    if codes.grid_of(chosen) is codes.E4M3:
        magnitudes = torch.searchsorted(codes.E4M3, codes.E2M1).to(torch.uint8)
        elements = torch.cat([magnitudes, magnitudes + 128])[elements.int()]
    powers = torch.randint(-1, 2, (rows, width // 16))
    block_codes = E4M3_ONE + 8 * powers if isinstance(chosen, nk.NVFP4) else E8M0_ONE + powers
    weight = from_codes(
        format, elements, block_codes, lambda shape: 2.0 ** torch.randint(-1, 2, shape)
    )
    return quantized_on(device, weight)
