"""The operators of the rotation by itself."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._dispatch import Gradient, OutForm, checks, define
from . import formulas
from .options import PAIRING_BITS, SCHEMA, TRANSPOSED, Packed, Rotation


def check_inputs(input: Tensor, cos: Tensor, sin: Tensor, *packed: Any) -> Rotation:
    rotation = Rotation.unpack(*packed)
    checks.rows(input)
    given = rotation.rotary_dim is not None
    width = input.shape[-1] if rotation.rotary_dim is None else rotation.rotary_dim
    if width % 2 != 0 or not 2 <= width <= input.shape[-1]:
        if not given:
            raise ValueError("input must have an even width, unless rotary_dim is given")
        raise ValueError(f"rotary_dim must be even, and from 2 to the input's width, not {width}")
    for name, table in (("cos", cos), ("sin", sin)):
        checks.has_device(name, table, input.device)
        checks.has_dtype(name, table, *checks.parameter_dtypes(input))
        if not checks.broadcasts_over_rows(table, input):
            shape = list(table.shape)
            raise ValueError(f"{name} must broadcast against the input, not have shape {shape}")
        if table.shape[-1] != width and not given:
            raise ValueError(f"{name} must have the input's width, unless rotary_dim is given")
        if table.shape[-1] != width and 2 * table.shape[-1] != width:
            raise ValueError(f"{name} must be rotary_dim wide, or half of that")
    checks.has_dtype("sin", sin, cos.dtype)
    return rotation


def new_result(input: Tensor, rotation: Rotation) -> Tensor:
    return input.new_empty(input.shape) if rotation.contiguous else torch.empty_like(input)


def _allocate(input: Tensor, *args: Any) -> Tensor:
    return new_result(input, check_inputs(input, *args))


def _formula(input: Tensor, cos: Tensor, sin: Tensor, *packed: Any) -> Tensor:
    return formulas.rotate(input, cos, sin, Rotation.unpack(*packed))


def _rope(*args: Any) -> Tensor:
    return _allocate(*args).copy_(_formula(*args))


def _save(ctx: Any, args: tuple[Any, ...], result: Tensor) -> None:
    input, cos, sin, *ctx.packed = args
    ctx.save_for_backward(input if any(ctx.needs_input_grad[1:3]) else None, cos, sin)


def gradients(
    grad: Tensor, input: Any, cos: Tensor, sin: Tensor, packed: Packed, for_tables: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Of the input, and if they are wanted, of the tables. Only those need the input."""
    rotary_dim, flags = packed
    of_input = _backward(grad, cos, sin, rotary_dim, flags & PAIRING_BITS | TRANSPOSED)
    if not for_tables:
        return of_input, None, None
    return of_input, *formulas.table_gradients(grad, input, cos, sin, Rotation.unpack(*packed))


def _of_rope(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (input, cos, sin), for_tables = ctx.saved_tensors, any(ctx.needs_input_grad[1:3])
    return *gradients(grad, input, cos, sin, ctx.packed, for_tables), None, None


def _reads(input: Tensor, cos: Tensor, sin: Tensor, *_: Any) -> tuple[checks.Named, checks.Named]:
    return {"input": input}, {"cos": cos, "sin": sin}


def _keeping_input(input: Tensor, cos: Tensor, sin: Tensor, *packed: Any) -> Tensor:
    """The tables' gradients read the input, which `out` may be about to replace."""
    kept = input.clone() if cos.requires_grad or sin.requires_grad else input
    return rope(kept, cos, sin, *packed)


rope = define(
    "rope",
    f"rope(Tensor input, {SCHEMA}) -> Tensor",
    cpu=_rope,
    fake=_allocate,
    gradient=Gradient(_save, _of_rope),
)
rope_out = OutForm(_allocate, _reads, _rope, _keeping_input).define(
    "rope", f"rope_out(Tensor(a!) out, Tensor input, {SCHEMA}) -> ()"
)
_backward = define(
    "rope",
    f"rope_backward(Tensor grad, {SCHEMA}) -> Tensor",
    cpu=_rope,
    fake=_allocate,
    gradient=_formula,
)
