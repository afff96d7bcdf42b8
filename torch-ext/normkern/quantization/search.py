"""The scales of an NVFP4 weight. Nothing here waits for the GPU."""

from __future__ import annotations

import torch
from torch import Tensor

from .._codes.swizzle import swizzle
from ..ops.linear.search import search_nvfp4
from .weight import Weight

# The largest block gets a scale of 256 rather than 448, which leaves room for the larger codes.
_DIVISOR = 6 * 256
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny
_PIECE = 2**23  # That many values are copied at a time.


def global_scale(weight: Tensor) -> Tensor:
    """It ignores values that are not finite, which would otherwise spoil every row."""
    if weight.is_meta:
        return weight.new_empty(1, dtype=torch.float32)
    pieces = weight.detach().split(max(1, _PIECE // weight.shape[1]))
    largest = (
        torch.stack([each.nan_to_num(0, 0, 0).abs_().amax() for each in pieces])
        .amax()
        .float()
        .view(1)
    )
    # A GPU would divide by a number through its reciprocal, and the CPU would not.
    scale = (largest * (1 / _DIVISOR)).clamp(min=_SMALLEST_SCALE)
    # compressed-tensors stores the reciprocal, which after this gives the same bits back.
    return scale.reciprocal().reciprocal()


def kept_if_it_fits(old: Tensor, needed: Tensor) -> Tensor:
    """A changed weight keeps its global scale where it can, as other layers may share that."""
    return torch.where((needed <= old * (448 / 256)) & (needed * 16 >= old), old, needed)


def encode(weight: Tensor, scale: Tensor, swizzled: bool = True) -> Weight:
    codes, block_scale = search_nvfp4(weight, scale)
    return Weight(codes, scale, swizzle(block_scale) if swizzled else block_scale)
