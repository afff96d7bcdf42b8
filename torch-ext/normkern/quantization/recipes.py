"""The formats that a Linear layer can run in, and what each needs."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..formats import FP8, MXFP8, NVFP4, Format
from ..ops.quantize.operators import quantize
from . import products

_OUTPUT_MULTIPLE = 16  # PyTorch's product asks this of `out_features` in every format.


@dataclass(frozen=True)
class Recipe:
    """One such format.

    Attributes:
        name: the format as a user writes it.
        format: the format of both operands, laid out as the product reads them.
        input_multiple: what `in_features` must be a multiple of.
    """

    name: str
    format: Format
    input_multiple: int
    product: products.Product

    def misfit(self, in_features: int, out_features: int) -> str | None:
        """Why a layer of this size cannot run in the format, if it cannot."""
        if in_features == 0 or in_features % self.input_multiple:
            return f"{self.name} needs in_features to be a multiple of {self.input_multiple}"
        if out_features == 0 or out_features % _OUTPUT_MULTIPLE:
            return f"{self.name} needs out_features to be a multiple of {_OUTPUT_MULTIPLE}"
        return None

    def encode_weight(self, weight: Tensor) -> products.Weight:
        weight, format = weight.detach(), self.format
        if isinstance(format, NVFP4):
            # One scale for the whole weight can be applied to the product together with the rows'
            # scales. One for each of its rows would take a second pass over the result.
            # A GPU divides by a number through its reciprocal. In fp64 it agrees with the CPU.
            scale = (weight.abs().amax().double() / format.divisor).float().view(1)
            format = NVFP4(scale=scale.clamp(min=torch.finfo(torch.float32).tiny), swizzled=True)
        return products.Weight.from_quantized(quantize(weight, format))


RECIPES = (
    Recipe("FP8()", FP8(), 16, products.with_row_scales),
    Recipe("FP8(group_size=128)", FP8(group_size=128), 128, products.with_group_scales),
    Recipe("MXFP8()", MXFP8(swizzled=True), 32, products.mxfp8),
    Recipe("NVFP4()", NVFP4(swizzled=True), 32, products.nvfp4),
)


def recipe_for(format: object) -> Recipe:
    for recipe in RECIPES:
        if format in (recipe.format, _unswizzled(recipe.format)):
            return recipe
    names = ", ".join(recipe.name for recipe in RECIPES)
    raise ValueError(f"format must be one of {names}, not {format!r}")


def _unswizzled(format: Format) -> Format:
    """A user need not know how the product wants its block scales laid out."""
    return replace(format, swizzled=False) if isinstance(format, (MXFP8, NVFP4)) else format
