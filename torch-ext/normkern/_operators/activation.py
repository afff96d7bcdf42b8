"""The operators of the gated activations. Without `up`, `input` holds the gate and then `up`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._reference import activations as reference
from . import checks
from .library import differentiable_op, direct, kernel_op
from .overlap import check_writes

INPUTS = "Tensor input, Tensor? up, int activation"


def _fake_act_and_mul(input: Tensor, up: Tensor | None, activation: int) -> Tensor:
    gate, _ = checks.gate_and_up(input, up)
    return input.new_empty(gate.shape)


@kernel_op(f"({INPUTS}) -> Tensor", _fake_act_and_mul)
def act_and_mul(input: Tensor, up: Tensor | None, activation: int) -> Tensor:
    return reference.act_and_mul(*checks.gate_and_up(input, up), activation).contiguous()


direct_act_and_mul = direct(act_and_mul)


def _check_out(out: Tensor, input: Tensor, up: Tensor | None, activation: int) -> None:
    gate, _ = checks.gate_and_up(input, up)
    checks.like("out", out, gate, input.dtype)


@kernel_op(f"(Tensor(a!) out, {INPUTS}) -> ()", _check_out)
def act_and_mul_out(out: Tensor, input: Tensor, up: Tensor | None, activation: int) -> None:
    _check_out(out, input, up, activation)
    gate, up = checks.gate_and_up(input, up)
    check_writes({"out": out}, {"input": gate, "up": up}, {})
    out.copy_(reference.act_and_mul(gate, up, activation))


def _gradient_formulas(
    grad: Tensor, input: Tensor, up: Tensor | None, activation: int
) -> tuple[Tensor, Tensor | None]:
    gradients = reference.act_and_mul_gradients(grad, *checks.gate_and_up(input, up), activation)
    return (torch.cat(gradients, -1), None) if up is None else gradients


@kernel_op(
    f"(Tensor(a!)? grad_input, Tensor(b!)? grad_up, Tensor grad, {INPUTS}) -> ()",
    fake=lambda *_: None,
)
def act_and_mul_backward(grad_input: Tensor | None, grad_up: Tensor | None, *inputs: Any) -> None:
    """Fills the gradients that are given."""
    for target, gradient in zip((grad_input, grad_up), _gradient_formulas(*inputs)):
        if target is not None and gradient is not None:
            target.copy_(gradient)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, up, ctx.activation = inputs
    ctx.save_for_backward(input, up)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    input, up = ctx.saved_tensors
    if torch.is_grad_enabled():
        # A second derivative is coming, and only PyTorch's own ops can record for it.
        return (*_gradient_formulas(grad, input, up, ctx.activation), None)
    of_input = input.new_empty(input.shape) if ctx.needs_input_grad[0] else None
    of_up = up.new_empty(up.shape) if ctx.needs_input_grad[1] else None
    act_and_mul_backward(of_input, of_up, grad, input, up, ctx.activation)
    return of_input, of_up, None


@differentiable_op(f"({INPUTS}) -> Tensor", _save, _backward)
def act_and_mul_with_grad(input: Tensor, up: Tensor | None, activation: int) -> Tensor:
    return act_and_mul(input, up, activation)
