"""LayerNorm over the last dimension, with its residual and quantising forms."""

from __future__ import annotations

import torch
from torch import Tensor

from ..formats import Format
from ..quantized import Quantized
from .norm.operators import NormOperators
from .norm.options import flags_for
from .norm.quantizing import QuantizingNorm

operators = NormOperators("layernorm", centered=True)
producer = QuantizingNorm("layernorm_quant", centered=True)


def layernorm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    out: Tensor | None = None,
    *,
    weight_offset: float = 0.0,
    rounding: str = "once",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * w + bias`."""
    flags = flags_for(rounding, out_dtype)
    if out is None:
        return operators.norm(input, weight, bias, None, eps, weight_offset, flags)
    operators.norm_out(out, None, input, weight, bias, None, None, eps, weight_offset, flags)
    return out


def add_layernorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    input_scale: Tensor | None = None,
    inplace: bool = False,
    weight_offset: float = 0.0,
    rounding: str = "once",
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`add_rmsnorm` with a LayerNorm."""
    tensors = (input, weight, bias, residual, input_scale)
    packed = (eps, weight_offset, flags_for(rounding, out_dtype))
    if inplace:
        return operators.add_norm_in_place(*tensors, packed, out_dtype)
    return operators.add_norm(*tensors, *packed)


def layernorm_quant(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    format: Format,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    rounding: str = "once",
    residual: Tensor | None = None,
    inplace: bool = False,
    keep_normed: bool = False,
    out: Quantized | None = None,
) -> Quantized:
    """Quantises `layernorm(input + residual)`. With `inplace`, `residual` receives the sum."""
    packed = (eps, weight_offset, flags_for(rounding, None))
    return producer(input, weight, bias, residual, packed, format, inplace, keep_normed, out)
