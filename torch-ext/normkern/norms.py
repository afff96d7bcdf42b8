"""RMSNorm and LayerNorm over the last dimension, with their residual and gated forms.

Below, `T(v)` rounds to the input's dtype, `n` is the normalised row and `w` is
`weight + weight_offset`. Weight and bias broadcast over the input's leading dimensions.

    rounding="once"        T(n * w + bias)                 PyTorch, Gemma
    rounding="stepwise"    T(T(T(n) * T(w)) + bias)        Llama, diffusers' modulation

The last rounding goes to `out_dtype` if that is given.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._effects import mark_written, needs_gradient
from ._operators import checks
from ._operators.library import may_skip_python
from ._operators.norm import add_norm, direct_add_norm, direct_norm, direct_norm_out, norm, norm_out
from ._operators.norm_autograd import add_norm_with_grad, norm_with_grad
from ._options import CENTERED, GATE_FIRST, GATES, ROUNDINGS, choose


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
    if not isinstance(eps, float) and (isinstance(eps, Tensor) or isinstance(out, float)):
        if weight is None:
            raise ValueError("input must be a tensor in rmsnorm(out, input, weight, eps)")
        out, input, weight, eps = input, weight, eps, 1e-6 if out is None else out
    flags = choose("rounding", rounding, ROUNDINGS)
    return _norm(input, weight, bias, None, eps, weight_offset, flags, out, out_dtype)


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
    flags = choose("rounding", rounding, ROUNDINGS)
    return _norm(X, W, bias, None, eps, weight_offset, flags, X, out_dtype)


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
    flags = CENTERED | choose("rounding", rounding, ROUNDINGS)
    return _norm(input, weight, bias, None, eps, weight_offset, flags, out, out_dtype)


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
    checks.required("gate", gate)
    flags = choose("rounding", rounding, ROUNDINGS) | choose("activation", activation, GATES)
    if gate_first:
        flags |= GATE_FIRST
    return _norm(input, weight, bias, gate, eps, weight_offset, flags, None, out_dtype)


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
    flags = choose("rounding", rounding, ROUNDINGS)
    return _add_norm(
        input, weight, bias, residual, input_scale, eps, weight_offset, flags, inplace, out_dtype
    )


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
    flags = CENTERED | choose("rounding", rounding, ROUNDINGS)
    return _add_norm(
        input, weight, bias, residual, input_scale, eps, weight_offset, flags, inplace, out_dtype
    )


def _norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    gate: Tensor | None,
    eps: float,
    weight_offset: float,
    flags: int,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    differentiable = needs_gradient(input, weight, bias, gate, out)
    if out is None and out_dtype is None and gate is None and not differentiable:
        op = direct_norm if may_skip_python(input, weight, bias) else norm
        return op(input, weight, bias, eps, weight_offset, flags)

    dtype = checks.result_dtype(input, out_dtype)
    if out is not None:
        checks.has_dtype("out", out, dtype)
    if differentiable:
        if out is None:
            return norm_with_grad(input, weight, bias, gate, eps, weight_offset, flags, dtype)
        checks.before_copy({"out": out}, input, {"weight": weight, "bias": bias})
        # The backward pass reads the input, which `out` may be about to replace.
        kept = input.clone()
        return out.copy_(norm_with_grad(kept, weight, bias, gate, eps, weight_offset, flags, dtype))

    result = input.new_empty(input.shape, dtype=dtype) if out is None else out
    norm_out(result, None, input, weight, bias, None, None, gate, eps, weight_offset, flags)
    if out is not None:
        mark_written(out)
    return result


def _add_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor,
    input_scale: Tensor | None,
    eps: float,
    weight_offset: float,
    flags: int,
    inplace: bool,
    out_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    checks.required("residual", residual)
    dtype = checks.result_dtype(input, out_dtype)
    if inplace and dtype != input.dtype:
        raise ValueError(f"out_dtype must be the input's dtype under inplace, not {dtype}")
    options = (eps, weight_offset, flags)

    if needs_gradient(input, weight, bias, residual, input_scale):
        if not inplace:
            return add_norm_with_grad(input, weight, bias, residual, input_scale, *options, dtype)
        parameters = {"weight": weight, "bias": bias, "input_scale": input_scale}
        checks.before_copy({"input": input, "residual": residual}, input, parameters)
        # Only the gradient of input_scale reads the input again.
        kept = input if input_scale is None else input.clone()
        out, summed = add_norm_with_grad(kept, weight, bias, residual, input_scale, *options, dtype)
        return input.copy_(out), residual.copy_(summed)

    plain = may_skip_python(input, weight, bias, residual, input_scale)
    if not inplace and input_scale is None and out_dtype is None:
        return (direct_add_norm if plain else add_norm)(input, weight, bias, residual, *options)
    out = input if inplace else input.new_empty(input.shape, dtype=dtype)
    summed = residual if inplace else residual.new_empty(residual.shape)
    op = direct_norm_out if plain else norm_out
    op(out, summed, input, weight, bias, residual, input_scale, None, *options)
    if inplace:
        mark_written(out, summed)
    return out, summed
