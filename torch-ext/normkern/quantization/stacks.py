"""The codes and scales of one projection of all the experts.

They are a `Weight` of `[E, N, ...]` tensors, with no swizzling. Codes and block scales are bytes,
which no loader casts. NVFP4's global scale is repeated in each row, since a checkpoint may have
one for an expert's gate and another for its up.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..formats import FP8, MXFP4, NVFP4
from ..quantized import Quantized
from .decoded import DecodedWeight, Source
from .recipes import Recipe
from .weight import Weight


def unswizzled(recipe: Recipe) -> Recipe:
    """Of a weight-only recipe. Each expert's scales can then be read and written alone."""
    format: Any = recipe.format
    if isinstance(format, FP8):
        return recipe
    return replace(recipe, format=replace(format, swizzled=False))


def dtype_of_codes(recipe: Recipe) -> torch.dtype:
    """As the operators take them."""
    return torch.uint8 if isinstance(recipe.format, (NVFP4, MXFP4)) else torch.float8_e4m3fn


def typed(recipe: Recipe, stack: Weight) -> Weight:
    return stack._replace(codes=stack.codes.view(dtype_of_codes(recipe)))


def encode(recipe: Recipe, weights: Tensor) -> Weight:
    """One expert at a time, so that the work needs little memory."""
    stack = _empty(recipe, weights.shape, weights.device)
    for expert in range(0 if weights.is_meta else len(weights)):
        _write(stack, expert, recipe.encode_weight(weights[expert].contiguous()))
    return stack


def adopt(recipe: Recipe, given: Quantized, shape: Sequence[int]) -> Weight:
    """Takes codes that were made elsewhere. Their `scale` may be one that broadcasts."""
    codes, scale, blocks = Weight.from_quantized(given)
    outline = _empty(recipe, shape, torch.device("meta"))
    if scale is not None and outline.scale is not None:
        scale = scale.float().expand(outline.scale.shape)
    stack = Weight(codes.view(torch.uint8), scale, blocks)
    actual, wanted = (
        [x if x is None else list(x.shape) for x in each] for each in (stack, outline)
    )
    if actual != wanted:
        raise ValueError(f"{recipe.name} needs codes and scales of shapes {wanted}, not {actual}")
    return Weight._make(x if x is None else x.contiguous() for x in stack)


def _empty(recipe: Recipe, shape: Sequence[int], device: torch.device) -> Weight:
    matrix = torch.empty(tuple(shape[1:]), dtype=torch.float32, device="meta")
    outline = _as_bytes(recipe.encode_weight(matrix))
    with torch.inference_mode(False):  # Its tensors could not be saved for a backward pass.
        return Weight._make(
            x if x is None else x.new_empty((*shape[:2], x.shape[-1]), device=device)
            for x in outline
        )


def _write(stack: Weight, expert: int, weight: Weight) -> None:
    for whole, part in zip(stack, _as_bytes(weight)):
        if whole is not None and part is not None:
            whole[expert].copy_(part)


def _as_bytes(weight: Weight) -> Weight:
    return weight._replace(codes=weight.codes.view(torch.uint8))


class StackSource(Source):
    """The codes behind a stack's decoded weight. Its shape is `[E, N, K]`."""

    def decode(self, dtype: torch.dtype) -> Tensor:
        return self._as_matrix(slice(None)).decode(dtype).view(self.shape)

    def overwrite(self, values: Tensor) -> None:
        """An expert whose values are as they were keeps its codes."""
        for expert, matrix in enumerate([] if values.is_meta else values):
            old = self._as_matrix(slice(expert, expert + 1))
            if not torch.equal(old.decode(values.dtype), matrix):
                scale = None if old.weight.scale is None else old.weight.scale.amax().view(1)
                new = self.recipe.encode_changed(
                    matrix.contiguous(), old.weight._replace(scale=scale)
                )
                _write(self.weight, expert, new)

    def _as_matrix(self, experts: slice) -> Source:
        stack = typed(self.recipe, self.weight)
        rows = Weight._make([x if x is None else x[experts].flatten(0, 1) for x in stack])
        return Source(self.recipe, rows, (len(rows.codes), self.shape[-1]))


class DecodedStack(DecodedWeight):
    @property
    def source(self) -> Source:
        recipe, weight, shape = super().source
        return StackSource(unswizzled(recipe), weight, shape)
