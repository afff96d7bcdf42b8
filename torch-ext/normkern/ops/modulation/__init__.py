"""Diffusion's two expressions, for the places where no norm can take them along.

The scales and the shift broadcast over the input's leading dimensions, as a norm's weight does.
`rounding="once"` computes in fp32, and `"stepwise"` rounds each step as eager PyTorch would.
"""

from __future__ import annotations

from torch import Tensor

from ..._dispatch.checks import choose
from . import fused, operators

# Only `patch` calls `fused`. Importing it here defines its operator along with the family's others.
__all__ = ["fused", "modulate", "scaled_add"]

_STEPWISE = {"once": False, "stepwise": True}


def modulate(
    input: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    *,
    rounding: str = "once",
    out: Tensor | None = None,
) -> Tensor:
    """`input * (1 + scale) + shift`, in the input's dtype."""
    args = (input, scale, shift, 1.0, choose("rounding", rounding, _STEPWISE))
    if out is None:
        return operators.modulate(*args)
    operators.modulate_out(out, *args)
    return out


def scaled_add(
    input: Tensor,
    residual: Tensor,
    input_scale: Tensor,
    *,
    rounding: str = "once",
    out: Tensor | None = None,
) -> Tensor:
    """`residual + input * input_scale`, in the residual's dtype."""
    args = (input, residual, input_scale, choose("rounding", rounding, _STEPWISE))
    if out is None:
        return operators.scaled_add(*args)
    operators.scaled_add_out(out, *args)
    return out
