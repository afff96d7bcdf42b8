"""Gives each block of an NVFP4 weight the scale that leaves it the least squared error.

Every step is one correctly rounded operation, or is exact, and sums have a fixed order. So the
CPU and linear/search.cu choose the same scales.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..._dispatch import checks, define
from ..quantize.elements import encode_e2m1, encode_e4m3

_BLOCK = 16
# From the e4m3 code that maps a block's largest value to 6. Of equal errors, the first is taken.
_STEPS = (0, -1, 1, -2, 2, 3, 4, 5, 6)
_LARGEST_CODE, _NAN_CODE = 0x7E, 0x7F
_EXPONENT_BITS, _BITS_OF_ONE = 0x7F800000, 0x3F800000
_PIECE = 2**17  # That many values stay in the CPU's cache.


def _allocate(input: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    checks.rows(input)
    *leading, width = input.shape
    if width % _BLOCK != 0:
        raise ValueError(f"input must have whole blocks of {_BLOCK}")
    checks.has_device("scale", scale, input.device)
    checks.has_dtype("scale", scale, torch.float32)
    codes = input.new_empty((*leading, width // 2), dtype=torch.uint8)
    return codes, codes.new_empty((*leading, width // _BLOCK))


def _encode(input: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """A block with a value that is not finite gets a NaN for its scale."""
    results, count = _allocate(input, scale), max(1, _PIECE // input.shape[-1])
    pieces = (each.reshape(-1, each.shape[-1]).split(count) for each in (input, *results))
    for piece, to, scales_to in zip(*pieces):
        blocks = (piece.float() / scale).reshape(-1, _BLOCK)
        chosen = _best_codes(blocks)
        to.view(-1, _BLOCK // 2).copy_(encode_e2m1(blocks / _values(chosen).unsqueeze(1)))
        is_finite = blocks.isfinite().all(1)
        to.view(-1, _BLOCK // 2).mul_(is_finite.unsqueeze(1))
        scales_to.view(-1).copy_(chosen.masked_fill_(~is_finite, _NAN_CODE))
    return results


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


search_nvfp4 = define(
    "linear",
    "search_nvfp4(Tensor input, Tensor scale) -> (Tensor, Tensor)",
    cpu=_encode,
    fake=_allocate,
    gradient=None,
)
