"""The norms as differentiable operators.

They save the rows that were normalised and nothing else of that size. The backward kernel finds
the row statistics again in a reduction that it needs anyway.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._options import GATE_FIRST, STEPWISE
from .._reference import norms as reference
from .library import differentiable_op, kernel_op
from .norm import OPTIONS, norm_out


@kernel_op(
    "(Tensor(a!)? grad_rows, Tensor(b!)? grad_copy, Tensor(c!)? grad_weight, Tensor(d!)? grad_bias,"
    " Tensor(e!)? grad_gate, Tensor grad, Tensor? grad_summed, Tensor rows, Tensor? weight,"
    f" Tensor? bias, Tensor? gate, {OPTIONS}) -> ()",
    fake=lambda *_: None,
)
def norm_backward(
    grad_rows: Tensor | None,
    grad_copy: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
    grad_gate: Tensor | None,
    *inputs: Any,
) -> None:
    """Fills the gradients that are given. `grad_copy` is `grad_rows` in another dtype.

    `grad_weight` and `grad_bias` are for parameters that all rows share.
    """
    of_rows, *others = reference.norm_gradients(*inputs)
    targets = (grad_rows, grad_copy, grad_weight, grad_bias, grad_gate)
    for target, gradient in zip(targets, (of_rows, of_rows, *others)):
        if target is not None and gradient is not None:
            target.copy_(gradient)


def _gradients(
    saved: Sequence[Any],
    options: tuple[float, float, int],
    grad: Tensor,
    grad_summed: Tensor | None,
    needs: tuple[bool, bool, bool, bool],
    copy_dtype: torch.dtype | None = None,
) -> list[Tensor | None]:
    """Of the saved rows, weight, bias and gate, as `needs` asks; then of rows in `copy_dtype`."""
    rows, weight, bias, gate = saved
    if torch.is_grad_enabled():
        # A second derivative is coming, and only PyTorch's own ops can record for it.
        formulas = reference.norm_gradients(grad, grad_summed, rows, weight, bias, gate, *options)
        return [*(g if needed else None for g, needed in zip(formulas, needs)), formulas[0]]

    shared = [p is not None and all(size == 1 for size in p.shape[:-1]) for p in (weight, bias)]
    in_kernel = (needs[0], needs[1] and shared[0], needs[2] and shared[1], needs[3])
    of_rows, of_weight, of_bias, of_gate = (
        tensor.new_empty(tensor.shape) if wanted else None
        for tensor, wanted in zip(saved, in_kernel)
    )
    copy = None if copy_dtype is None else rows.new_empty(rows.shape, dtype=copy_dtype)
    if any(in_kernel):
        targets = (of_rows, copy, of_weight, of_bias, of_gate)
        norm_backward(*targets, grad, grad_summed, *saved, *options)

    eps, _, flags = options
    if needs[1] and not shared[0]:
        unweighted = rows.new_empty(rows.shape, dtype=torch.float32)
        norm_out(unweighted, None, rows, None, None, None, None, gate, eps, 0.0, flags & ~STEPWISE)
        of_weight = unweighted.mul_(grad).sum_to_size(weight.shape)
    if needs[2] and not shared[1]:
        gated = gate is not None and not flags & GATE_FIRST
        terms = grad * reference.gate_factor(gate, flags) if gated else grad.float()
        of_bias = terms.sum_to_size(bias.shape)
    return [of_rows, of_weight, of_bias, of_gate, copy]


def _save_norm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:7]


def _norm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _gradients(ctx.saved_tensors, ctx.options, grad, None, ctx.needs_input_grad[:4])
    return (*gradients[:4], None, None, None, None)


@differentiable_op(
    f"(Tensor input, Tensor? weight, Tensor? bias, Tensor? gate, {OPTIONS}, ScalarType dtype)"
    " -> Tensor",
    _save_norm,
    _norm_backward,
)
def norm_with_grad(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    gate: Tensor | None,
    eps: float,
    weight_offset: float,
    flags: int,
    dtype: torch.dtype,
) -> Tensor:
    out = input.new_empty(input.shape, dtype=dtype)
    norm_out(out, None, input, weight, bias, None, None, gate, eps, weight_offset, flags)
    return out


def _save_add_norm(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    input, weight, bias, _, input_scale = inputs[:5]
    scaled_input = input if input_scale is not None and input_scale.requires_grad else None
    ctx.save_for_backward(output[1], weight, bias, None, scaled_input, input_scale)
    ctx.options = inputs[5:8]
    ctx.input_dtype = input.dtype
    ctx.set_materialize_grads(False)


def _add_norm_backward(
    ctx: Any, grad: Tensor | None, grad_summed: Tensor | None
) -> tuple[Tensor | None, ...]:
    for_input, for_weight, for_bias, for_residual, for_scale = ctx.needs_input_grad[:5]
    *saved, input, input_scale = ctx.saved_tensors
    of_sum, of_weight, of_bias, copy = grad_summed, None, None, None
    if grad is not None:
        needs = (for_input or for_residual or for_scale, for_weight, for_bias, False)
        narrower = for_input and input_scale is None and ctx.input_dtype != saved[0].dtype
        of_sum, of_weight, of_bias, _, copy = _gradients(
            saved, ctx.options, grad, grad_summed, needs, ctx.input_dtype if narrower else None
        )

    of_input, of_scale = of_sum if copy is None else copy, None
    if of_sum is not None and input_scale is not None:
        of_input = of_sum * input_scale if for_input else None
        if for_scale:
            of_scale = (of_sum.float() * input).sum_to_size(input_scale.shape)
    return (of_input, of_weight, of_bias, of_sum, of_scale, None, None, None, None)


@differentiable_op(
    "(Tensor input, Tensor? weight, Tensor? bias, Tensor residual, Tensor? input_scale,"
    f" {OPTIONS}, ScalarType dtype) -> (Tensor, Tensor)",
    _save_add_norm,
    _add_norm_backward,
)
def add_norm_with_grad(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor,
    input_scale: Tensor | None,
    eps: float,
    weight_offset: float,
    flags: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    out = input.new_empty(input.shape, dtype=dtype)
    summed = residual.new_empty(residual.shape)
    norm_out(
        out, summed, input, weight, bias, residual, input_scale, None, eps, weight_offset, flags
    )
    return out, summed
