"""What the variables of a pattern can stand for."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from ..._probe.activations import Activation as Activation
from ..._probe.norm_recipes import NormRecipe
from ..._probe.rotary_calls import RotaryRecipe
from ...ops import layernorm, rmsnorm
from ...ops.norm.operators import NormOperators
from ...ops.norm.options import Packed
from ...ops.rope import fused
from ...quantized import Quantized
from ..channel_norms import ChannelCall
from .rule import Codes

Rows = Tensor  # All of a pattern's have one shape, with dimensions in their order in memory.
Factor = Tensor  # It has their width, and broadcasts over them.
Heads = Tensor  # What is to be rotated, in any layout.
Planes = Tensor  # An image or a video, in any layout.
One = float  # The literal in `1 + scale`.
ChannelNorm = ChannelCall


def kept_apart(factor: Any) -> Any:
    """For what a kernel saves for autograd and the model did not, and so may overwrite."""
    return factor.clone() if factor is not None and torch.is_grad_enabled() else factor


class Norm(NamedTuple):
    """A patched norm, with the parameters that it has in this call."""

    recipe: NormRecipe
    weight: Any
    bias: Any

    def __call__(self, x: Tensor) -> Tensor:
        return self.recipe.run_stock(x, self.weight, self.bias)

    @property
    def operators(self) -> NormOperators:
        return self.recipe.operators

    def parameters(self) -> tuple[Any, Any]:
        """The weight and bias as the operators take them."""
        return self.recipe.factor(self.weight), self.bias

    def pack(
        self, stepwise: bool, dtype: torch.dtype | None, offset: float | None = None
    ) -> Packed:
        return self.recipe.pack(stepwise, dtype, offset)

    def pack_alone(self) -> Packed:
        """For a kernel that rounds the norm's result as the module does, before it goes on."""
        return self.recipe.pack(self.recipe.options.stepwise, None)

    def produce(self, codes: Codes, packed: Packed, x: Tensor, *others: Any) -> Quantized | None:
        """`others` are the weight, the bias and the residual."""
        if self.operators.options(*packed).out_dtype is not x.dtype:
            return None  # A producer rounds to the dtype of its rows.
        producer = (layernorm if self.recipe.options.centered else rmsnorm).producer
        return producer.produce((x, *others, *packed, codes.keeps_rows), codes.format, None)


class Rotation(NamedTuple):
    """One result of a call of the model's rotary function."""

    recipe: RotaryRecipe
    cos: Tensor
    sin: Tensor
    # What it rotates. If that is a norm's result, this is the same view of the norm's input.
    input: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return self.recipe.run(x, self.cos, self.sin)

    def can_follow(self, norm: Norm) -> bool:
        is_rms = not norm.recipe.options.centered and norm.bias is None
        return is_rms and not self.recipe.turn.widens_input

    def after(self, norm: Norm, x: Tensor, heads: int = 0, out: Tensor | None = None) -> Tensor:
        """`self(norm(x))`. Unless `heads` is 0, each row of `x` consists of that many."""
        weight, tables = norm.recipe.factor(norm.weight), (self.cos, self.sin)
        return fused.run(out, x, weight, *norm.pack_alone(), heads, *tables, *self.recipe.packed)


# A view that cuts rows into heads, and one that swaps leading dimensions.
Split = Callable[[Tensor], Tensor]
Transpose = Callable[[Tensor], Tensor]


class Join(NamedTuple):
    """`torch.cat` of two tensors along a leading dimension."""

    dim: int

    def __call__(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.cat((first, second), self.dim)

    def allocate(self, first: Tensor, second: Tensor) -> Tensor | None:
        """The result, still empty. None unless the two fit, and would give a contiguous one."""
        shape, other = list(first.shape), list(second.shape)
        if len(shape) != len(other) or not -len(shape) <= self.dim < len(shape):
            return None
        shape[self.dim] = other[self.dim] = shape[self.dim] + other[self.dim]
        is_leading = self.dim % len(shape) != len(shape) - 1
        has_dense_rows = shape[-1] > 1 and first.stride(-1) == second.stride(-1) == 1
        return first.new_empty(shape) if shape == other and is_leading and has_dense_rows else None
