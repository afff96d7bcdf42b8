"""GroupNorm's operators. The forward pass also returns each group's moments, for the backward."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from ..._dispatch import Gradient, OutForm, define, on_copy_of_input
from . import formulas
from .arguments import check_inputs, reads

_INPUTS = "Tensor input, Tensor? weight, Tensor? bias, int num_groups, float eps, int flags"


def check(input: Tensor, weight: Any, bias: Any, groups: int, eps: float, _: int) -> None:
    check_inputs(input, weight, bias, eps, channel_dim=1)
    if groups < 1 or input.shape[1] % groups:
        raise ValueError(f"num_groups must divide the {input.shape[1]} channels, not be {groups}")


def _allocate(
    input: Tensor, weight: Any, bias: Any, groups: int, eps: float, flags: int
) -> tuple[Tensor, Tensor]:
    check(input, weight, bias, groups, eps, flags)
    moments = input.new_empty((input.shape[0], groups, 2), dtype=torch.float32)
    return torch.empty_like(input), moments


def _groupnorm(*args: Any) -> tuple[Tensor, Tensor]:
    (out, moments), (input, weight, bias, groups, eps, flags) = _allocate(*args), args
    if input.numel() == 0:
        return out, moments.zero_()
    moments.copy_(formulas.moments(input, groups, eps))
    return out.copy_(formulas.groupnorm(input, moments, weight, bias, flags)), moments


def _save(ctx: Any, args: tuple[Any, ...], result: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(result[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(result[1], *args[:3])
    ctx.options = args[3:]


def _of_groupnorm(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 6
    found = backward(grad, *ctx.saved_tensors, *ctx.options, *ctx.needs_input_grad[:3])
    return *found, None, None, None


def _without_moments(function: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., Tensor]:
    return lambda *args: function(*args)[0]


def _gradient_formulas(grad: Tensor, _: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    """They find the moments again, as those depend on the input too."""
    found = formulas.groupnorm_gradients(grad, *args[:6])
    return tuple(
        gradient.to(tensor.dtype) if is_wanted and gradient is not None else None
        for gradient, tensor, is_wanted in zip(found, args, args[6:])
    )


def _allocate_gradients(grad: Tensor, _: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    return tuple(
        torch.empty_like(tensor) if is_wanted and tensor is not None else None
        for tensor, is_wanted in zip(args, args[6:])
    )


def _gradients(*args: Any) -> tuple[Tensor | None, ...]:
    pairs = zip(_allocate_gradients(*args), _gradient_formulas(*args))
    return tuple(None if out is None or found is None else out.copy_(found) for out, found in pairs)


groupnorm = define(
    "groupnorm",
    f"groupnorm({_INPUTS}) -> (Tensor, Tensor)",
    cpu=_groupnorm,
    fake=_allocate,
    gradient=Gradient(_save, _of_groupnorm),
)
groupnorm_out = OutForm(
    _without_moments(_allocate),
    reads,
    _without_moments(_groupnorm),
    on_copy_of_input(_without_moments(groupnorm)),
).define("groupnorm", f"groupnorm_out(Tensor(a!) out, {_INPUTS}) -> ()")
backward = define(
    "groupnorm",
    f"groupnorm_backward(Tensor grad, Tensor moments, {_INPUTS}, bool for_input, bool for_weight,"
    " bool for_bias) -> (Tensor?, Tensor?, Tensor?)",
    cpu=_gradients,
    fake=_allocate_gradients,
    gradient=_gradient_formulas,
)
