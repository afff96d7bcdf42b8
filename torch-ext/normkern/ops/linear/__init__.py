"""Rows times a quantised weight."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._dispatch import checks
from ...formats import FP8
from ...quantized import Quantized
from . import operators
from .weights import DTYPES, packed


def quantized_linear(
    input: Tensor | Quantized,
    weight: Quantized,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.linear(input, weight.dequantize(), bias)`, summed in fp32 and rounded once.

    `weight` is an `[N, K]` matrix in any format. `input` may also be a producer's result in
    `FP8()`. The result has `out_dtype`, or else the input's dtype, or for codes bfloat16.
    """
    rows, row_scale = _codes_and_scale(input) if isinstance(input, Quantized) else (input, None)
    arguments = (
        rows,
        row_scale,
        *packed(weight),
        bias,
        checks.choose("out_dtype", out_dtype, DTYPES),
    )
    if out is None:
        return operators.quantized_linear(*arguments)
    operators.quantized_linear_out(out, *arguments)
    return out


def _codes_and_scale(input: Quantized) -> tuple[Tensor, Tensor | None]:
    if not isinstance(input.format, FP8) or input.format.group_size is not None:
        raise ValueError(f"input must be a tensor or be in FP8(), not in {input.format}")
    return input.data, input.scale
