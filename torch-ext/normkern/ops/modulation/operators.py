"""The operators of `modulate` and `scaled_add`, which share their kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._dispatch import Gradient, checks, define
from ..._dispatch.overlap import check_writes
from . import formulas, gradients

SCHEMA = "Tensor scale, Tensor? shift, float offset, bool stepwise"
_SCALED_ADD = "Tensor input, Tensor residual, Tensor input_scale, bool stepwise"


def allocate_modulated(input: Tensor, scale: Tensor, shift: Tensor | None, *_: Any) -> Tensor:
    checks.rows(input)
    checks.parameter("scale", scale, input)
    checks.parameter("shift", shift, input)
    return input.new_empty(input.shape)


def _modulate(*args: Any) -> Tensor:
    return allocate_modulated(*args).copy_(formulas.modulate(*args))


def _save_modulate(ctx: Any, args: tuple[Any, ...], result: Tensor) -> None:
    gradients.save(ctx, args[:3], ctx.needs_input_grad[:3], args[3])


def _of_modulate(ctx: Any, grad: Tensor) -> gradients.Gradients:
    return *gradients.of_modulation(ctx, grad), None, None


def _check_modulate_out(out: Tensor, input: Tensor, *args: Any) -> None:
    checks.like("out", out, input, allocate_modulated(input, *args).dtype)


def _modulate_writes(out: Tensor, *args: Any) -> tuple[checks.Named, ...]:
    return {"out": out}, {"input": args[0]}, {"scale": args[1], "shift": args[2]}


def _modulate_out(out: Tensor, *args: Any) -> None:
    _check_modulate_out(out, *args)
    check_writes(*_modulate_writes(out, *args))
    out.copy_(formulas.modulate(*args))


def _modulate_and_copy(out: Tensor, input: Tensor, *args: Any) -> None:
    _check_modulate_out(out, input, *args)
    checks.before_copy(*_modulate_writes(out, input, *args))
    # The backward pass reads the input, which `out` may be about to replace.
    out.copy_(modulate(input.clone(), *args))


modulate = define(
    "modulation",
    f"modulate(Tensor input, {SCHEMA}) -> Tensor",
    cpu=_modulate,
    fake=allocate_modulated,
    gradient=Gradient(_save_modulate, _of_modulate),
)
modulate_out = define(
    "modulation",
    f"modulate_out(Tensor(a!) out, Tensor input, {SCHEMA}) -> ()",
    cpu=_modulate_out,
    fake=_check_modulate_out,
    gradient=_modulate_and_copy,
)


def _allocate_sum(input: Tensor, residual: Tensor, input_scale: Tensor, _: bool) -> Tensor:
    checks.rows(input)
    checks.like("residual", residual, input, input.dtype, torch.float32)
    checks.parameter("input_scale", input_scale, input)
    return residual.new_empty(residual.shape)


def _scaled_add(input: Tensor, residual: Tensor, input_scale: Tensor, stepwise: bool) -> Tensor:
    out = _allocate_sum(input, residual, input_scale, stepwise)
    return out.copy_(formulas.modulate(input, input_scale, residual, 0.0, stepwise))


def _save_scaled_add(ctx: Any, args: tuple[Any, ...], result: Tensor) -> None:
    order = (0, 2, 1)
    gradients.save(ctx, [args[i] for i in order], [ctx.needs_input_grad[i] for i in order], 0.0)


def _of_scaled_add(ctx: Any, grad: Tensor) -> gradients.Gradients:
    of_input, of_scale, of_residual = gradients.of_modulation(ctx, grad)
    return of_input, of_residual, of_scale, None


def _check_scaled_add_out(out: Tensor, input: Tensor, *args: Any) -> None:
    checks.like("out", out, input, _allocate_sum(input, *args).dtype)


def _scaled_add_writes(out: Tensor, *args: Any) -> tuple[checks.Named, ...]:
    return {"out": out}, {"input": args[0], "residual": args[1]}, {"input_scale": args[2]}


def _scaled_add_out(out: Tensor, *args: Any) -> None:
    _check_scaled_add_out(out, *args)
    check_writes(*_scaled_add_writes(out, *args))
    out.copy_(_scaled_add(*args))


def _add_and_copy(out: Tensor, input: Tensor, *args: Any) -> None:
    _check_scaled_add_out(out, input, *args)
    checks.before_copy(*_scaled_add_writes(out, input, *args))
    out.copy_(scaled_add(input.clone(), *args))


scaled_add = define(
    "modulation",
    f"scaled_add({_SCALED_ADD}) -> Tensor",
    cpu=_scaled_add,
    fake=_allocate_sum,
    gradient=Gradient(_save_scaled_add, _of_scaled_add),
)
scaled_add_out = define(
    "modulation",
    f"scaled_add_out(Tensor(a!) out, {_SCALED_ADD}) -> ()",
    cpu=_scaled_add_out,
    fake=_check_scaled_add_out,
    gradient=_add_and_copy,
)
