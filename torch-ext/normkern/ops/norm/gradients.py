"""The gradients of the norms.

They save the rows that were normalised and nothing else of that size. The backward kernel finds
the row statistics again, in a reduction that it needs anyway.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Optional

import torch
from torch import Tensor

from ..._dispatch import define
from . import formulas
from .options import SCHEMA

if TYPE_CHECKING:
    from .operators import NormOperators

Gradients = tuple[Optional[Tensor], ...]

# The backward operator's results, as the bits of its argument `wanted`. ROWS_AS_GRAD is the rows'
# gradient again, in the dtype of the incoming one.
ROWS, WEIGHT, BIAS, GATE, ROWS_AS_GRAD = (1 << index for index in range(5))
_NO_OPTIONS = (None, None, None)


def is_shared(parameter: Tensor) -> bool:
    """Whether all rows have the same parameter. The kernels sum only such a one's gradient."""
    return parameter.dim() == 1 or all(size == 1 for size in parameter.shape[:-1])


class NormGradients:
    def __init__(self, family: str, operators: NormOperators) -> None:
        self._operators = operators
        self.backward = define(
            family,
            f"{family}_backward(Tensor grad, Tensor? grad_summed, Tensor rows, Tensor? weight,"
            f" Tensor? bias, Tensor? gate, {SCHEMA}, int wanted)"
            " -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
            cpu=self._backward,
            fake=_allocate,
            gradient=self._backward,
        )

    def save_norm(self, ctx: Any, args: tuple[Any, ...], result: Tensor) -> None:
        ctx.save_for_backward(*args[:4])
        ctx.packed = args[4:]

    def of_norm(self, ctx: Any, grad: Tensor) -> Gradients:
        rows, weight, bias, gate = ctx.needs_input_grad[:4]
        wanted = ROWS * rows | WEIGHT * weight | BIAS * bias | GATE * gate
        return self(grad, None, ctx.saved_tensors, ctx.packed, wanted)[:4] + _NO_OPTIONS

    def save_add_norm(self, ctx: Any, args: tuple[Any, ...], result: tuple[Tensor, Tensor]) -> None:
        input, weight, bias, _, input_scale = args[:5]
        scaled_input = input if ctx.needs_input_grad[4] else None
        ctx.save_for_backward(result[1], weight, bias, None, scaled_input, input_scale)
        ctx.packed, ctx.input_dtype = args[5:], input.dtype
        if not any(ctx.needs_input_grad[i] for i in (0, 3, 4)):
            ctx.mark_non_differentiable(result[1])  # The weight and bias have no part in the sum.
        ctx.set_materialize_grads(False)

    def of_add_norm(self, ctx: Any, grad: Tensor | None, grad_summed: Tensor | None) -> Gradients:
        for_input, for_weight, for_bias, for_residual, for_scale = ctx.needs_input_grad[:5]
        *saved, input, input_scale = ctx.saved_tensors
        of_sum, of_weight, of_bias, narrow = grad_summed, None, None, None
        if grad is not None:
            wanted = ROWS * (for_input or for_residual or for_scale)
            wanted |= WEIGHT * for_weight | BIAS * for_bias
            # Beside an fp32 residual, this spares autograd a pass to cast the input's gradient.
            is_widened = saved[0].dtype != ctx.input_dtype == grad.dtype
            if for_input and input_scale is None and is_widened:
                wanted |= ROWS_AS_GRAD
            found = self(grad, grad_summed, saved, ctx.packed, wanted)
            of_sum, of_weight, of_bias, _, narrow = found

        of_input, of_scale = of_sum if narrow is None else narrow, None
        if of_sum is not None and input_scale is not None:
            of_input = of_sum * input_scale if for_input else None
            if for_scale:
                of_scale = (of_sum.float() * input).sum_to_size(input_scale.shape)
        return (of_input, of_weight, of_bias, of_sum, of_scale, *_NO_OPTIONS)

    def __call__(
        self, grad: Tensor, grad_summed: Tensor | None, saved: Any, packed: Any, wanted: int
    ) -> Gradients:
        rows, weight, bias, gate = saved
        unshared = WEIGHT if wanted & WEIGHT and not is_shared(weight) else 0
        unshared |= BIAS if wanted & BIAS and not is_shared(bias) else 0
        found = self.backward(grad, grad_summed, *saved, *packed, wanted & ~unshared)
        if not unshared:
            return found

        of_rows, of_weight, of_bias, *others = found
        options = self._operators.options(*packed)
        if unshared & WEIGHT:
            in_fp32 = options._replace(stepwise=False, out_dtype=torch.float32)
            unweighted = self._operators.norm(rows, None, None, gate, *in_fp32.pack())
            of_weight = (unweighted * grad).sum_to_size(weight.shape)
        if unshared & BIAS:
            gated = gate is not None and not options.gate_first
            terms = grad * formulas.gate_factor(gate, options) if gated else grad.float()
            of_bias = terms.sum_to_size(bias.shape)
        return (of_rows, of_weight, of_bias, *others)

    def _backward(self, grad: Tensor, grad_summed: Tensor | None, *args: Any) -> Gradients:
        rows, weight, bias, gate, *packed, _ = args
        options = self._operators.options(*packed)
        found = formulas.norm_gradients(grad, grad_summed, rows, weight, bias, gate, options)
        return tuple(
            None if like is None or gradient is None else _dense_copy(gradient, like.dtype)
            for like, gradient in zip(_wanted(grad, *args), (*found, found[0]))
        )


def _dense_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, copy=True).contiguous()


def _wanted(grad: Tensor, *args: Any) -> Gradients:
    """For each result that is wanted, the argument that has its shape and dtype."""
    models, wanted = (*args[:4], grad), args[-1]
    return tuple(model if wanted >> index & 1 else None for index, model in enumerate(models))


def _allocate(grad: Tensor, grad_summed: Tensor | None, *args: Any) -> Gradients:
    return tuple(None if t is None else t.new_empty(t.shape) for t in _wanted(grad, *args))
