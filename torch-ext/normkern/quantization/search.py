"""Gives each block of an NVFP4 weight the scale that leaves it the least squared error.

Every step is one correctly rounded operation, or is exact, and sums have a fixed order. So the
CPU and a GPU choose the same scales. Nothing waits for the GPU.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._codes.swizzle import swizzle
from ..ops.quantize.elements import encode_e2m1, encode_e4m3
from .weight import Weight

_BLOCK = 16
# The largest block gets a scale of 256 rather than 448, which leaves room for the larger codes.
_DIVISOR = 6 * 256
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny
# From the e4m3 code that maps a block's largest value to 6. Of equal errors, the first is taken.
_STEPS = (0, -1, 1, -2, 2, 3, 4, 5, 6)
_LARGEST_CODE, _NAN_CODE = 0x7E, 0x7F
_EXPONENT_BITS, _BITS_OF_ONE = 0x7F800000, 0x3F800000
# The values in one piece, which needs about 30 bytes for each. The CPU's stays in its cache.
_GPU_PIECE, _CPU_PIECE = 2**22, 2**17


def global_scale(weight: Tensor) -> Tensor:
    """It ignores values that are not finite, which would otherwise spoil every row."""
    if weight.is_meta:
        return weight.new_empty(1, dtype=torch.float32)
    pieces = (each.nan_to_num(0, 0, 0).abs_().amax() for each in _pieces(weight.detach()))
    largest = torch.stack(list(pieces)).amax().float().view(1)
    # A GPU would divide by a number through its reciprocal, and the CPU would not.
    scale = (largest * (1 / _DIVISOR)).clamp(min=_SMALLEST_SCALE)
    # compressed-tensors stores the reciprocal, which after this gives the same bits back.
    return scale.reciprocal().reciprocal()


def kept_if_it_fits(old: Tensor, needed: Tensor) -> Tensor:
    """A changed weight keeps its global scale where it can, as other layers may share that."""
    return torch.where((needed <= old * (448 / 256)) & (needed * 16 >= old), old, needed)


def encode(weight: Tensor, scale: Tensor, swizzled: bool = True) -> Weight:
    """A block with a value that is not finite gets a NaN for its scale."""
    rows, width = weight.shape
    codes = weight.new_empty((rows, width // 2), dtype=torch.uint8)
    block_scale = weight.new_empty((rows, width // _BLOCK), dtype=torch.uint8)
    if not weight.is_meta:
        pieces = _pieces(weight)
        count = len(pieces[0])
        for piece, to, scales_to in zip(pieces, codes.split(count), block_scale.split(count)):
            blocks = (piece.float() / scale).reshape(-1, _BLOCK)
            chosen = _best_codes(blocks)
            to.view(-1, _BLOCK // 2).copy_(encode_e2m1(blocks / _values(chosen).unsqueeze(1)))
            is_finite = blocks.isfinite().all(1)
            to.view(-1, _BLOCK // 2).mul_(is_finite.unsqueeze(1))
            scales_to.view(-1).copy_(chosen.masked_fill_(~is_finite, _NAN_CODE))
    return Weight(codes, scale, swizzle(block_scale) if swizzled else block_scale)


def _pieces(weight: Tensor) -> tuple[Tensor, ...]:
    size = _CPU_PIECE if weight.is_cpu else _GPU_PIECE
    return weight.split(max(1, size // weight.shape[1]))


def _values(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def _best_codes(blocks: Tensor) -> Tensor:
    columns = blocks.t().contiguous().abs_()  # With a block in each, every step is on long rows.
    usual = encode_e4m3(columns.amax(0) * (1 / 6)).short()
    candidates = torch.stack([usual + step for step in _STEPS]).clamp_(1, _LARGEST_CODE).byte()
    errors = torch.stack([_squared_error(columns, scale) for scale in _values(candidates)])
    return candidates.gather(0, errors.min(0, keepdim=True).indices)[0]


def _squared_error(columns: Tensor, scale: Tensor) -> Tensor:
    nearest = (columns / scale).clamp_(max=6)
    # Adding 2^22 times a value's power of two leaves it one bit of mantissa, as E2M1 has.
    power = (nearest.view(torch.int32) & _EXPONENT_BITS).clamp_(min=_BITS_OF_ONE)
    nearest.add_(power.view(torch.float32), alpha=2**22)
    nearest.sub_(power.view(torch.float32), alpha=2**22)
    error = torch.addcmul(columns, nearest, scale, value=-1, out=nearest)
    error *= error
    while len(error) > 1:
        error = torch.add(*error.chunk(2))
    return error[0]
