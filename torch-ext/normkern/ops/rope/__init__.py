"""Rotary embedding: a pair `(a, b)` becomes `(a * cos₁ - b * sin₁, b * cos₂ + a * sin₂)`.

The first R = `rotary_dim` columns turn, and the rest are copied. The tables broadcast against the
input with any strides. They are R wide and laid out like the result, or R / 2 wide with one angle
for each pair. A new result has the input's dtype and order of dimensions.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..._dispatch import checks
from ..norm.options import ROUNDINGS
from . import fused, operators
from .options import pack


def rope(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    pairing: str = "halves",
    rotary_dim: int | None = None,
    rounding: str = "once",
    out: Tensor | None = None,
) -> Tensor:
    """Rotates the last dimension of `input`.

    Args:
        pairing: "halves" pairs column i with i + R / 2, and "adjacent" 2i with 2i + 1.
            "adjacent_to_halves" reads pairs as the second does and writes them as the first.
        rotary_dim: R. It is the input's width by default, and must be given for narrower tables.
        rounding: "once" computes in fp32. "stepwise" rounds both products and their sum.
    """
    packed = pack(pairing, rotary_dim, rounding)
    if out is None:
        return operators.rope(input, cos, sin, *packed)
    operators.rope_out(out, input, cos, sin, *packed)
    return out


def rmsnorm_rope(
    input: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    *,
    across_heads: bool = False,
    weight_offset: float = 0.0,
    norm_rounding: str = "once",
    pairing: str = "halves",
    rotary_dim: int | None = None,
    rounding: str = "once",
    out: Tensor | None = None,
) -> Tensor:
    """`rope(rmsnorm(input))`, bit for bit.

    With `across_heads` the input is `[..., H, D]`, the norm spans both of those dimensions, and
    the weight has H * D elements.
    """
    norm = (eps, weight_offset, checks.choose("norm_rounding", norm_rounding, ROUNDINGS))
    packed = pack(pairing, rotary_dim, rounding)
    if not across_heads:
        return fused.run(out, input, weight, *norm, 0, cos, sin, *packed)

    for name, tensor in (("input", input), ("cos", cos), ("sin", sin)):
        checks.required(name, tensor)
    checks.optional("weight", weight)
    checks.optional("out", out)
    checks.rows(input)
    if input.dim() < 2 or input.shape[-2] == 0:
        raise ValueError(f"input must be [..., H, D] for across_heads, not {list(input.shape)}")
    if weight is not None and weight.shape[-2:] == input.shape[-2:]:
        weight = weight.flatten(-2)
    tables = [table[None] if table.dim() == 1 else table for table in (cos, sin)]
    rows, args = input.flatten(-2), (weight, *norm, input.shape[-2], *tables, *packed)
    if out is None:
        result = fused.run(None, rows, *args).unflatten(-1, input.shape[-2:])
        return result if _heads_are_dense(input) else torch.empty_like(input).copy_(result)
    checks.like("out", out, input, input.dtype)
    if _heads_are_dense(input) and _heads_are_dense(out):
        fused.run(out.flatten(-2), rows, *args)
        return out
    checks.before_copy({"out": out}, {"input": input}, {"weight": weight, "cos": cos, "sin": sin})
    return out.copy_(fused.run(None, rows.clone(), *args).unflatten(-1, input.shape[-2:]))


def _heads_are_dense(tensor: Tensor) -> bool:
    """Whether flattening the last two dimensions gives a view."""
    return tensor.shape[-2] == 1 or tensor.stride(-2) == tensor.shape[-1] * tensor.stride(-1)
