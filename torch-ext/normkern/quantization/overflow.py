"""Makes an infinity show in the results that depend on it.

`quantize` stores one as the largest finite number, which a weight below 1 would turn into an
ordinary result. Its scale tells, since only values from 2.2e38 on get one as large.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._codes.buffers import E8M0
from ..formats import MXFP4, NVFP4, Format
from ..ops.linear.operators import FP8_HEADROOM
from ..quantized import Quantized

_NVFP4_HEADROOM = 4096.0  # The power of two above 2688, by which it divides a largest value.
_OVERFLOWED_MXFP8, _OVERFLOWED_MXFP4, _NAN_E8M0 = 247, 253, 255


def shown(
    format: Format, data: Tensor, scale: Tensor | None, block_scale: Tensor | None
) -> Quantized:
    """Those codes, with a scale that is not finite wherever they stand for an infinity."""
    if scale is not None:
        headroom = _NVFP4_HEADROOM if isinstance(format, NVFP4) else FP8_HEADROOM
        # Such a scale overflows on the way. The others keep their bits, and all keep their layout.
        scale = (scale * headroom).div_(headroom)
    elif block_scale is not None:
        codes = block_scale.view(torch.uint8)
        overflowed = _OVERFLOWED_MXFP4 if isinstance(format, MXFP4) else _OVERFLOWED_MXFP8
        block_scale = codes.masked_fill(codes >= overflowed, _NAN_E8M0).view(E8M0)
    return Quantized(format, data, scale, block_scale)
