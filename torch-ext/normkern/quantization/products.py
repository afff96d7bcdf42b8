"""`rows @ weight.T + bias` for quantised operands: one function for each kind of scale.

Each takes rows with any leading dimensions, and returns a matrix. All but `dequantized` call
`torch._scaled_mm`, which on the CPU takes none of these scales.

PyTorch's private names: this is the one Python module that calls `_scaled_mm`.
"""

from __future__ import annotations

from typing import Callable, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from ..quantized import Quantized
from .weight import Weight

# Whether the product with row scales leaves its sums in the tensor cores' narrower accumulators,
# rather than moving them to fp32 at intervals. PyTorch's other scaled products have no use for it.
# binding/scaled_product.h makes the same choice.
FAST_ACCUMULATION = True
# cuBLAS refuses group scales unless each of their columns starts on a 16-byte boundary.
_GROUP_ROW_MULTIPLE = 4

Product = Callable[[Quantized, Weight, Optional[Tensor], torch.dtype], Tensor]


def dequantized(rows: Quantized, weight: Weight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """What the others compute, in fp32 by PyTorch's ordinary product."""
    with torch.autocast(rows.data.device.type, enabled=False):
        product = F.linear(
            _matrix(rows.dequantize()), weight.as_quantized(rows.format).dequantize()
        )
    return (product if bias is None else product + bias).to(dtype)


def with_row_scales(
    rows: Quantized, weight: Weight, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if dtype == torch.float32:  # On most GPUs this product has only 16-bit results.
        return _add_bias(with_row_scales(rows, weight, None, torch.bfloat16), bias, dtype)
    if bias is None and dtype == torch.float16:
        # The CUTLASS kernel of torch 2.10 and 2.11 takes the result's type from the bias. Without
        # one it writes bf16 bits into the fp16 result (pytorch/pytorch#187569).
        bias = weight.codes.new_zeros(weight.codes.shape[0], dtype=dtype)
    elif bias is not None and bias.dtype != dtype:
        bias = bias.to(dtype)
    assert rows.scale is not None and weight.scale is not None
    operands = _matrix(rows.data), weight.codes.t(), _matrix(rows.scale), weight.scale.t()
    return torch._scaled_mm(*operands, bias, None, dtype, FAST_ACCUMULATION)


def with_group_scales(
    rows: Quantized, weight: Weight, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    assert rows.scale is not None and weight.scale is not None
    codes, scale = _matrix(rows.data), _matrix(rows.scale)
    count = codes.shape[0]
    # A compiled graph always pads, since a branch would make one for each kind of length.
    if torch.compiler.is_compiling() or count % _GROUP_ROW_MULTIPLE:
        padding = _GROUP_ROW_MULTIPLE - count % _GROUP_ROW_MULTIPLE
        codes = F.pad(codes.view(torch.uint8), (0, 0, 0, padding)).view(codes.dtype)
        scale = F.pad(scale.t(), (0, padding)).contiguous().t()
    operands = codes, weight.codes.t(), scale, weight.scale.t()
    return _add_bias(torch._scaled_mm(*operands, out_dtype=dtype)[:count], bias, dtype)


def mxfp8(rows: Quantized, weight: Weight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    assert rows.block_scale is not None and weight.block_scale is not None
    tiles = weight.block_scale.view(rows.block_scale.dtype)
    operands = _matrix(rows.data), weight.codes.t(), rows.block_scale, tiles
    return _add_bias(torch._scaled_mm(*operands, out_dtype=dtype), bias, dtype)


def nvfp4(rows: Quantized, weight: Weight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The product takes only the block scales. Without the fp32 ones it would overflow fp16."""
    assert rows.block_scale is not None and weight.block_scale is not None
    assert rows.scale is not None and weight.scale is not None
    left, right = (t.view(torch.float4_e2m1fn_x2) for t in (_matrix(rows.data), weight.codes))
    operands = left, right.t(), rows.block_scale, weight.block_scale.view(rows.block_scale.dtype)
    product = torch._scaled_mm(*operands, out_dtype=torch.bfloat16)
    return _add_bias(product.mul_(_matrix(rows.scale) * weight.scale), bias, dtype)


def _matrix(tensor: Tensor) -> Tensor:
    return tensor.view(-1, tensor.shape[-1])


def _add_bias(product: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    product = product.to(dtype)
    return product if bias is None else product.add_(bias)
