"""The norms and their gradients in plain PyTorch. Results are fp32, for the caller to round."""

from __future__ import annotations

import torch
from torch import Tensor

from ..activation.formulas import sigmoid, silu, silu_slope
from .options import NormOptions


def add_residual(
    summed: Tensor | None,
    input: Tensor,
    residual: Tensor | None,
    input_scale: Tensor | None,
    options: NormOptions,
) -> Tensor:
    """The rows to normalise: `input`, or its sum with `residual`, which `summed` receives."""
    if summed is None or residual is None:
        return input
    if input_scale is not None:
        input = input * input_scale if options.stepwise else input.float() * input_scale
    return summed.copy_(input.float() + residual)


def gate_factor(gate: Tensor, options: NormOptions) -> Tensor:
    return sigmoid(gate) if options.sigmoid_gate else silu(gate)


def norm(
    rows: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    gate: Tensor | None,
    options: NormOptions,
    step_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The result, and each row's variance plus eps. Stepwise rounding goes to `step_dtype`."""
    x = rows.float()
    if gate is not None and options.gate_first:
        x, gate = x * gate_factor(gate, options), None
    x, variance = _statistics(x, options)
    rstd = variance.rsqrt()

    # Eager code stops rounding once an fp32 parameter has promoted the result.
    dtype = step_dtype if options.stepwise else torch.float32
    if weight is None:
        y = _round(x * rstd, dtype)
    elif options.stepwise:
        y = _round(x * rstd, dtype)
        dtype = torch.promote_types(dtype, weight.dtype)
        y = y * _round(_offset(weight, options.weight_offset), dtype)
    else:
        y = x * _offset(weight, options.weight_offset) * rstd
    if bias is not None:
        y = _round(y, dtype) + bias
        dtype = torch.promote_types(dtype, bias.dtype)
    if gate is not None:
        y = _round(y, dtype) * gate_factor(gate, options)
    return y, variance


def norm_gradients(
    grad: Tensor,
    grad_summed: Tensor | None,
    rows: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    gate: Tensor | None,
    options: NormOptions,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of rows, weight, bias and gate. Roundings count as identities."""
    x, grad = rows.float(), grad.float()
    factor = 1.0 if gate is None else gate_factor(gate, options)
    before, after = (factor, 1.0) if options.gate_first else (1.0, factor)
    centered, variance = _statistics(x * before, options)
    rstd = variance.rsqrt()
    n = centered * rstd
    w = 1.0 if weight is None else _offset(weight, options.weight_offset)

    of_affine = grad * after
    of_n = of_affine * w
    projected = of_n - n * _mean(of_n * n).float()
    if options.centered:
        projected = projected - _mean(of_n).float()
    of_normalised = projected * rstd

    of_rows = of_normalised * before + (0.0 if grad_summed is None else grad_summed)
    of_weight = None if weight is None else (of_affine * n).sum_to_size(weight.shape)
    of_bias = None if bias is None else of_affine.sum_to_size(bias.shape)
    if gate is None:
        return of_rows, of_weight, of_bias, None
    affine = n * w + (0.0 if bias is None else bias)
    of_factor = of_normalised * x if options.gate_first else grad * affine
    return of_rows, of_weight, of_bias, of_factor * _gate_slope(gate.float(), options)


def _gate_slope(gate: Tensor, options: NormOptions) -> Tensor:
    return sigmoid(gate) * sigmoid(-gate) if options.sigmoid_gate else silu_slope(gate)


def _offset(weight: Tensor, weight_offset: float) -> Tensor:
    return weight.float() + weight_offset if weight_offset else weight.float()


def _round(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype).float()


def _mean(values: Tensor) -> Tensor:
    # PyTorch's summation order follows the batch size. In fp64 that does not reach the result.
    return values.mean(-1, keepdim=True, dtype=torch.float64)


def _statistics(x: Tensor, options: NormOptions) -> tuple[Tensor, Tensor]:
    """The row about its centre, and its variance plus eps."""
    if options.centered:
        x = (x - _mean(x)).float()
    return x, (_mean(x * x) + options.eps).float()
