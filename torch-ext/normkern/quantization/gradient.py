"""The backward pass of a layer that quantises its input. It takes that rounding to be exact."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..ops.linear.operators import bias_gradient, input_gradient


class StraightThrough(torch.autograd.Function):
    """Gives a product that is already computed its gradients. It keeps only the weight's codes."""

    @staticmethod
    def forward(
        ctx: Any,
        product: Tensor,
        input: Tensor | None,
        bias: Tensor | None,
        codes: Tensor,
        scale: Tensor | None,
        block_scale: Tensor | None,
        bits: int,
    ) -> Tensor:
        ctx.save_for_backward(codes, scale, block_scale)
        ctx.bits, ctx.width = bits, 0 if input is None else input.shape[-1]
        return product.detach()  # Autograd would forbid in-place ops on an argument or a view.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, needs_input, needs_bias = ctx.needs_input_grad[:3]
        weight = (*ctx.saved_tensors, ctx.bits)
        of_input = input_gradient(grad, weight, ctx.width) if needs_input else None
        return None, of_input, bias_gradient(grad) if needs_bias else None, None, None, None, None
