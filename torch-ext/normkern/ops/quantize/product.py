"""PyTorch's product of FP8 codes with a scale for each row, and the steps around it, as one call.

Only `QuantizedLinear` calls it. It is in this family since such a layer loads that anyway.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._dispatch import checks, define
from ...formats import FP8
from ..linear.operators import allocate, product
from ..linear.weights import DTYPES

_MULTIPLE = 16  # PyTorch's product asks this of both sizes of the weight.
_ENCODING = FP8()._pack()[1]


def _as_for_quantized_linear(
    input: Tensor, scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Any, is_fp16: bool
) -> tuple[Any, ...]:
    """The same arguments as that operator takes them. It is less strict about their shapes."""
    checks.has_shape("input_scale", scale, (*input.shape[:-1], 1))
    checks.has_shape("weight_scale", weight_scale, (*weight.shape[:-1], 1))
    if any(size % _MULTIPLE for size in weight.shape):
        raise ValueError(
            f"weight must have two sizes that are multiples of 16, not {list(weight.shape)}"
        )
    dtype = DTYPES[torch.float16 if is_fp16 else torch.bfloat16]
    return input, scale, weight, weight_scale, None, _ENCODING, bias, dtype


# Its result is bf16 or fp16. A row of `input` that held an infinity gives no finite result.
scaled_product = define(
    "quantize",
    "scaled_product(Tensor input, Tensor input_scale, Tensor weight, Tensor weight_scale, "
    "Tensor? bias, bool is_fp16) -> Tensor",
    cpu=lambda *args: product(*_as_for_quantized_linear(*args)),
    fake=lambda *args: allocate(*_as_for_quantized_linear(*args)),
    gradient=None,
)
