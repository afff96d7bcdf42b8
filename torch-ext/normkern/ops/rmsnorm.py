"""RMSNorm over the last dimension, with its residual, gated and quantising forms."""

from __future__ import annotations

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .._dispatch import checks
from ..formats import Format
from ..quantized import Quantized
from .norm.operators import NormOperators
from .norm.options import GATE_FIRST, GATES, flags_for
from .norm.quantizing import QuantizingNorm

operators = NormOperators("rmsnorm", centered=False)
producer = QuantizingNorm("rmsnorm_quant", centered=False)


def rmsnorm(
    input: Tensor,
    weight: Tensor | None = None,
    eps: Any = 1e-6,
    out: Any = None,
    *,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    rounding: str = "once",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * w + bias`.

    Also takes the output first, as `rmsnorm(out, input, weight, eps)`.
    """
    if not isinstance(eps, float) and _is_output_first(weight, eps, out):
        out, input, weight, eps = input, weight, eps, 1e-6 if out is None else out  # type: ignore[assignment]
    flags = flags_for(rounding, out_dtype)
    if out is None:
        return operators.norm(input, weight, bias, None, eps, weight_offset, flags)
    operators.norm_out(out, None, input, weight, bias, None, None, eps, weight_offset, flags)
    return out


def inplace_rms_norm(
    X: Tensor,
    W: Tensor | None,
    eps: float,
    *,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    rounding: str = "once",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`rmsnorm` with `out=X`."""
    flags = flags_for(rounding, out_dtype)
    try:
        operators.norm_out(X, None, X, W, bias, None, None, eps, weight_offset, flags)
    except ValueError:
        # The operator knows these two by other names.
        checks.required("X", X)
        checks.optional("W", W)
        raise
    return X


def gated_rmsnorm(
    input: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    activation: str = "silu",
    gate_first: bool = False,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    rounding: str = "once",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`rmsnorm(x) * act(gate)`, or `rmsnorm(x * act(gate))` with `gate_first`."""
    if gate is None:  # The operator would run without one.
        raise ValueError("gate must be a tensor, not NoneType")
    flags = flags_for(rounding, out_dtype) | checks.choose("activation", activation, GATES)
    if gate_first:
        flags |= GATE_FIRST
    return operators.norm(input, weight, bias, gate, eps, weight_offset, flags)


def add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    input_scale: Tensor | None = None,
    inplace: bool = False,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    rounding: str = "once",
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`(rmsnorm(summed), summed)`, where `summed = input * input_scale + residual`.

    `summed` has the residual's dtype. With `inplace` the results go to `input` and `residual`.
    """
    tensors = (input, weight, bias, residual, input_scale)
    packed = (eps, weight_offset, flags_for(rounding, out_dtype))
    if inplace:
        return operators.add_norm_in_place(*tensors, packed, out_dtype)
    return operators.add_norm(*tensors, *packed)


def rmsnorm_quant(
    input: Tensor,
    weight: Tensor | None,
    format: Format,
    eps: float = 1e-6,
    *,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    rounding: str = "once",
    residual: Tensor | None = None,
    inplace: bool = False,
    keep_normed: bool = False,
    out: Quantized | None = None,
) -> Quantized:
    """Quantises `rmsnorm(input + residual)`. With `inplace`, `residual` receives the sum."""
    packed = (eps, weight_offset, flags_for(rounding, None))
    return producer(input, weight, bias, residual, packed, format, inplace, keep_normed, out)


def _is_output_first(second: object, third: object, fourth: object) -> bool:
    if not (isinstance(third, Tensor) or (third is None and isinstance(fourth, Real))):
        return False
    if second is None:
        raise ValueError("input must be a tensor in rmsnorm(out, input, weight, eps)")
    checks.optional("weight", second)  # As in F.rms_norm's order, which has a shape here.
    return True
