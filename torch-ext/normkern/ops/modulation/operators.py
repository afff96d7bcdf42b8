"""The operators of `modulate` and `scaled_add`, which share their kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._dispatch import Gradient, OutForm, checks, define, on_copy_of_input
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


def _modulate_reads(*args: Any) -> tuple[checks.Named, checks.Named]:
    return {"input": args[0]}, {"scale": args[1], "shift": args[2]}


modulate = define(
    "modulation",
    f"modulate(Tensor input, {SCHEMA}) -> Tensor",
    cpu=_modulate,
    fake=allocate_modulated,
    gradient=Gradient(_save_modulate, _of_modulate),
)
modulate_out = OutForm(
    allocate_modulated, _modulate_reads, _modulate, on_copy_of_input(modulate)
).define("modulation", f"modulate_out(Tensor(a!) out, Tensor input, {SCHEMA}) -> ()")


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


def _scaled_add_reads(*args: Any) -> tuple[checks.Named, checks.Named]:
    return {"input": args[0], "residual": args[1]}, {"input_scale": args[2]}


scaled_add = define(
    "modulation",
    f"scaled_add({_SCALED_ADD}) -> Tensor",
    cpu=_scaled_add,
    fake=_allocate_sum,
    gradient=Gradient(_save_scaled_add, _of_scaled_add),
)
scaled_add_out = OutForm(
    _allocate_sum, _scaled_add_reads, _scaled_add, on_copy_of_input(scaled_add)
).define("modulation", f"scaled_add_out(Tensor(a!) out, {_SCALED_ADD}) -> ()")
