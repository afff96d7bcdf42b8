"""The operator that modulates a norm which has parameters of its own.

It equals `modulate(norm(...))` bit for bit, and runs as those two when a gradient is needed. With a
residual it normalises the sum, and returns that too. Both results are contiguous.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._dispatch import define
from .. import layernorm, rmsnorm
from ..norm import options
from ..norm.operators import check_fused, check_inputs
from . import operators


def _allocate(
    input: Tensor, weight: Any, bias: Any, residual: Any, input_scale: Any, eps: float, *args: Any
) -> tuple[Tensor, Tensor | None]:
    check_inputs(input, weight, bias, residual, input_scale, None, eps)
    check_fused(input, flags=args[1])
    summed = None if residual is None else residual.new_empty(residual.shape)
    return operators.allocate_modulated(input, *args[3:]), summed


def _two_steps(
    input: Tensor, weight: Any, bias: Any, residual: Any, input_scale: Any, *args: Any
) -> tuple[Tensor, Tensor | None]:
    eps, weight_offset, flags, centered, *modulation = args
    check_fused(input, flags)
    packed = eps, weight_offset, flags & ~options.KEEPS_LAYOUT
    norm = (layernorm if centered else rmsnorm).operators
    if residual is None:
        normed, summed = norm.norm(input, weight, bias, None, *packed), None
    else:
        normed, summed = norm.add_norm(input, weight, bias, residual, input_scale, *packed)
    return operators.modulate(normed, *modulation), summed


modulated_norm = define(
    "modulation",
    "modulated_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? residual,"
    f" Tensor? input_scale, {options.SCHEMA}, bool centered, {operators.SCHEMA})"
    " -> (Tensor, Tensor?)",
    cpu=_two_steps,
    fake=_allocate,
    gradient=_two_steps,
)
