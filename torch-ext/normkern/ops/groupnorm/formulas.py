"""The two norms and their gradients in plain PyTorch. Results are for the caller to round."""

from __future__ import annotations

import math
from typing import Any, Optional

import torch
from torch import Tensor

from ..activation.formulas import silu, silu_slope
from ..norm import formulas as norm_formulas
from ..norm.options import NormOptions
from .options import CLAMPS, ROUNDS_STATISTICS, SILU, STEPWISE

Gradients = tuple[Tensor, Optional[Tensor], Optional[Tensor]]


def moments(input: Tensor, groups: int, eps: float) -> Tensor:
    """The mean and the reciprocal deviation of each group, as `[N, groups, 2]`."""
    x = _by_group(input, groups).double()
    mean = x.mean(-1, keepdim=True)
    variance = (x - mean).square().mean(-1, keepdim=True)
    return torch.cat((mean, (variance + eps).rsqrt()), -1).float()


def groupnorm(input: Tensor, found: Tensor, weight: Any, bias: Any, flags: int) -> Tensor:
    """`found` are the input's moments."""
    y = _normalized(input, found.to(input.dtype) if flags & ROUNDS_STATISTICS else found)
    y = y if weight is None else y * along_channels(weight, y)
    y = y if bias is None else y + along_channels(bias, y)
    return silu(y.to(input.dtype)) if flags & SILU else y


def groupnorm_gradients(
    grad: Tensor, input: Tensor, weight: Any, bias: Any, groups: int, eps: float, flags: int
) -> Gradients:
    found, grad = moments(input, groups, eps), grad.float()
    if flags & SILU:
        grad = grad * silu_slope(groupnorm(input, found, weight, bias, 0).to(input.dtype))
    n = _normalized(input, found)
    of_n = _by_group(grad if weight is None else grad * along_channels(weight, grad), groups)
    grouped = _by_group(n, groups)
    projected = of_n - _mean(of_n) - grouped * _mean(of_n * grouped)
    of_input = (projected * found.narrow(-1, 1, 1)).reshape(input.shape)
    others = [0, *range(2, input.dim())]
    of_weight = None if weight is None else (grad * n).sum(others, dtype=torch.float64)
    return of_input, of_weight, None if bias is None else grad.sum(others, dtype=torch.float64)


def channel_rmsnorm(rows: Tensor, weight: Any, bias: Any, eps: float, flags: int) -> Tensor:
    """Here and below, the channels are the last dimension."""
    if not flags & CLAMPS:
        options = NormOptions(eps=eps, stepwise=bool(flags & STEPWISE))
        y, _ = norm_formulas.norm(rows, weight, bias, None, options, rows.dtype)
    else:
        length = _length(rows).clamp_min(eps)
        length = length.to(rows.dtype) if flags & ROUNDS_STATISTICS else length
        y = (rows.float() / length).to(rows.dtype if flags & STEPWISE else torch.float32)
        y = (y.float() * math.sqrt(rows.shape[-1])).to(y.dtype)
        y = y if weight is None else y * weight
        y = y if bias is None else y + bias
    return silu(y.to(rows.dtype)) if flags & SILU else y


def channel_rmsnorm_gradients(
    grad: Tensor, rows: Tensor, weight: Any, bias: Any, eps: float, flags: int
) -> Gradients:
    x, grad, width = rows.float(), grad.float(), rows.shape[-1]
    if flags & SILU:
        y = channel_rmsnorm(rows, weight, bias, eps, flags & ~SILU)
        grad = grad * silu_slope(y.to(rows.dtype))
    if not flags & CLAMPS:
        options = NormOptions(eps=eps)
        return norm_formulas.norm_gradients(grad, None, rows, weight, bias, None, options)[:3]
    length = _length(rows)
    factor = math.sqrt(width) / length.clamp_min(eps)
    n, of_n = x * factor, grad if weight is None else grad * weight
    of_rows = (of_n - n * _mean(of_n * n) * (length >= eps)) * factor
    of_weight = None if weight is None else (grad * n).sum_to_size(weight.shape)
    return of_rows, of_weight, None if bias is None else grad.sum_to_size(bias.shape)


def along_channels(parameter: Tensor, x: Tensor) -> Tensor:
    """A `[C]` or `[N, C]` tensor, in a shape that broadcasts over the pixels of `x`."""
    return parameter.reshape(*parameter.shape, *[1] * (x.dim() - 2))


def _by_group(x: Tensor, groups: int) -> Tensor:
    return x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)


def _normalized(input: Tensor, found: Tensor) -> Tensor:
    mean, rstd = found.float().chunk(2, -1)
    return ((_by_group(input, found.shape[1]) - mean) * rstd).reshape(input.shape)


def _mean(values: Tensor) -> Tensor:
    return values.mean(-1, keepdim=True, dtype=torch.float64).float()


def _length(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=torch.float64).float()
