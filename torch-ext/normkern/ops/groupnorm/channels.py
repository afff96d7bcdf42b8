"""The operators of `channel_rmsnorm`. They take the channels as the last dimension of a view."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._dispatch import Gradient, OutForm, define, on_copy_of_input
from . import formulas
from .arguments import check_inputs, reads

_INPUTS = "Tensor input, Tensor? weight, Tensor? bias, float eps, int flags"


def _allocate(input: Tensor, weight: Any, bias: Any, eps: float, _: int) -> Tensor:
    check_inputs(input, weight, bias, eps, channel_dim=-1)
    return torch.empty_like(input)


def _channel_rmsnorm(*args: Any) -> Tensor:
    return _allocate(*args).copy_(formulas.channel_rmsnorm(*args))


def _save(ctx: Any, args: tuple[Any, ...], result: Tensor) -> None:
    ctx.save_for_backward(*args[:3])
    ctx.options = args[3:]


def _of_channel_rmsnorm(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    found = zip(formulas.channel_rmsnorm_gradients(grad, *tensors, *ctx.options), tensors)
    return *(None if of is None else of.to(tensor.dtype) for of, tensor in found), None, None


channel_rmsnorm = define(
    "groupnorm",
    f"channel_rmsnorm({_INPUTS}) -> Tensor",
    cpu=_channel_rmsnorm,
    fake=_allocate,
    gradient=Gradient(_save, _of_channel_rmsnorm),
)
channel_rmsnorm_out = OutForm(
    _allocate, reads, formulas.channel_rmsnorm, on_copy_of_input(channel_rmsnorm)
).define("groupnorm", f"channel_rmsnorm_out(Tensor(a!) out, {_INPUTS}) -> ()")
