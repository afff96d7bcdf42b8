"""Reads a `Quantized` from the definitions of its formats, in fp64 on the CPU."""

from __future__ import annotations

import math

import torch

import normkern as nk
from ops.support.compare import bits
from ops.support.formats import width_step

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
E4M3 = torch.tensor(
    [(code % 8 + (8 if code > 7 else 0)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)],
    dtype=torch.float64,
)


def grid_of(format):
    """The magnitudes that an element can take, in the order of their codes."""
    return E2M1 if isinstance(format, (nk.NVFP4, nk.MXFP4)) else E4M3


def element_codes(result):
    """One code for each element."""
    data = bits(result.data).cpu().long()
    if grid_of(result.format) is E4M3:
        return data
    return torch.stack([data % 16, data // 16], -1).flatten(-2)


def elements(result):
    """The value of each element's code, before any scale."""
    grid = grid_of(result.format)
    return _by_code(grid)[element_codes(result)]


def _by_code(grid):
    if grid is E4M3:
        grid = torch.cat([grid, grid.new_tensor([math.nan])])
    return torch.cat([grid, -grid])


def block_scales(result):
    codes = bits(result.block_scale).cpu().long()
    if result.format.swizzled:
        *leading, width = element_codes(result).shape
        offsets = _swizzled_offsets(math.prod(leading), width // width_step(result.format))
        codes = codes.flatten()[offsets].view(*leading, -1)
    if isinstance(result.format, nk.NVFP4):
        return _by_code(E4M3)[codes]
    return torch.exp2(codes.double() - 127).masked_fill(codes == 255, math.nan)


def element_scales(result):
    """The product of all the scales over each element."""
    width = element_codes(result).shape[-1]
    product = torch.ones(width, dtype=torch.float64)
    if result.scale is not None:
        scale = torch.atleast_1d(result.scale.detach().cpu().double())
        product = product * scale.repeat_interleave(width // scale.shape[-1], -1)
    if result.block_scale is not None:
        product = product * block_scales(result).repeat_interleave(width_step(result.format), -1)
    return product


def values(result):
    return elements(result) * element_scales(result)


def distance_to_grid(values, grid):
    """How far each value lies from the nearest number that the grid can hold."""
    magnitudes = values.abs()
    above = torch.bucketize(magnitudes, grid).clamp(1, len(grid) - 1)
    return torch.minimum((magnitudes - grid[above]).abs(), (magnitudes - grid[above - 1]).abs())


def _swizzled_offsets(rows, columns):
    r, c, tiles_across = torch.arange(rows)[:, None], torch.arange(columns), math.ceil(columns / 4)
    return (r // 128 * tiles_across + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4


def swizzled(scales):
    """Scale bytes `[rows, columns]` in tiles of 128 by 4, with zeros for padding."""
    rows, columns = scales.shape
    tiles_down, tiles_across = math.ceil(rows / 128), math.ceil(columns / 4)
    buffer = torch.zeros(tiles_down * tiles_across * 512, dtype=torch.uint8)
    buffer[_swizzled_offsets(rows, columns)] = bits(scales).cpu()
    return buffer.view(tiles_down * 128, tiles_across * 4)
