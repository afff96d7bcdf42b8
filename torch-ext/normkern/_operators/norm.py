"""The forward operators of the norms."""

from __future__ import annotations

import torch
from torch import Tensor

from .._reference import norms as reference
from . import checks
from .library import direct, kernel_op
from .overlap import check_writes

OPTIONS = "float eps, float weight_offset, int flags"


def check_inputs(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    input_scale: Tensor | None,
    gate: Tensor | None,
    eps: float,
) -> None:
    checks.rows(input)
    checks.parameter("weight", weight, input)
    checks.parameter("bias", bias, input)
    checks.like("residual", residual, input, input.dtype, torch.float32)
    checks.parameter("input_scale", input_scale, input)
    checks.like("gate", gate, input, *checks.parameter_dtypes(input))
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, not {eps}")


def _fake_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, *_: float
) -> Tensor:
    check_inputs(input, weight, bias, None, None, None, eps)
    return input.new_empty(input.shape)


@kernel_op(f"(Tensor input, Tensor? weight, Tensor? bias, {OPTIONS}) -> Tensor", _fake_norm)
def norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    weight_offset: float,
    flags: int,
) -> Tensor:
    """The commonest call, with few arguments because each one costs host time."""
    out = _fake_norm(input, weight, bias, eps)
    normed, _ = reference.norm(input, weight, bias, None, eps, weight_offset, flags, input.dtype)
    return out.copy_(normed)


def _fake_add_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor,
    eps: float,
    *_: float,
) -> tuple[Tensor, Tensor]:
    check_inputs(input, weight, bias, residual, None, None, eps)
    return input.new_empty(input.shape), residual.new_empty(residual.shape)


@kernel_op(
    f"(Tensor input, Tensor? weight, Tensor? bias, Tensor residual, {OPTIONS}) -> (Tensor, Tensor)",
    _fake_add_norm,
)
def add_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor,
    eps: float,
    weight_offset: float,
    flags: int,
) -> tuple[Tensor, Tensor]:
    """The same for a residual. Allocating in Python would double the call's host time."""
    out, summed = _fake_add_norm(input, weight, bias, residual, eps)
    norm_out(out, summed, input, weight, bias, residual, None, None, eps, weight_offset, flags)
    return out, summed


def _check_norm_out(
    out: Tensor,
    summed: Tensor | None,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    input_scale: Tensor | None,
    gate: Tensor | None,
    eps: float,
    *_: float,
) -> None:
    check_inputs(input, weight, bias, residual, input_scale, gate, eps)
    checks.like("out", out, input, *checks.FLOATS)


@kernel_op(
    "(Tensor(a!) out, Tensor(b!)? summed, Tensor input, Tensor? weight, Tensor? bias,"
    f" Tensor? residual, Tensor? input_scale, Tensor? gate, {OPTIONS}) -> ()",
    _check_norm_out,
)
def norm_out(
    out: Tensor,
    summed: Tensor | None,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    input_scale: Tensor | None,
    gate: Tensor | None,
    eps: float,
    weight_offset: float,
    flags: int,
) -> None:
    """Every form of norm. `summed` is given if and only if `residual` is."""
    _check_norm_out(out, summed, input, weight, bias, residual, input_scale, gate, eps)
    check_writes(
        {"out": out, "residual": summed},
        {"input": input, "residual": residual, "gate": gate},
        {"weight": weight, "bias": bias, "input_scale": input_scale},
    )
    rows = reference.add_residual(summed, input, residual, input_scale, flags)
    out.copy_(reference.norm(rows, weight, bias, gate, eps, weight_offset, flags, input.dtype)[0])


direct_norm, direct_add_norm, direct_norm_out = direct(norm), direct(add_norm), direct(norm_out)
