"""The operators of `channel_rmsnorm`. They take the channels as the last dimension of a view."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._dispatch import Gradient, checks, define
from ..._dispatch.overlap import check_writes
from . import formulas
from .arguments import check_inputs, writes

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


def _check_out(out: Tensor, input: Tensor, *args: Any) -> None:
    checks.like("out", out, input, _allocate(input, *args).dtype)


def _channel_rmsnorm_out(out: Tensor, *args: Any) -> None:
    _check_out(out, *args)
    check_writes(*writes(out, *args))
    out.copy_(formulas.channel_rmsnorm(*args))


def _compute_and_copy(out: Tensor, input: Tensor, *args: Any) -> None:
    _check_out(out, input, *args)
    checks.before_copy(*writes(out, input, *args))
    # The backward pass reads the input, which `out` may be about to replace.
    out.copy_(channel_rmsnorm(input.clone(), *args))


channel_rmsnorm = define(
    "groupnorm",
    f"channel_rmsnorm({_INPUTS}) -> Tensor",
    cpu=_channel_rmsnorm,
    fake=_allocate,
    gradient=Gradient(_save, _of_channel_rmsnorm),
)
channel_rmsnorm_out = define(
    "groupnorm",
    f"channel_rmsnorm_out(Tensor(a!) out, {_INPUTS}) -> ()",
    cpu=_channel_rmsnorm_out,
    fake=_check_out,
    gradient=_compute_and_copy,
)
