"""The formats that a Linear layer can run in, and what each needs."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..formats import FP8, MXFP4, MXFP8, NVFP4, Format
from ..ops.quantize.operators import quantize
from . import overflow, products, search
from .weight import Weight

_OUTPUT_MULTIPLE = 16  # PyTorch's product asks this of `out_features` in every format.


@dataclass(frozen=True)
class Recipe:
    """One such format.

    Attributes:
        name: the format as a user writes it.
        format: the format of the quantised operands, laid out as the product reads them.
        input_multiple: what `in_features` must be a multiple of.
        product: multiplies quantised inputs. None if only the weight is quantised.
    """

    name: str
    format: Format
    input_multiple: int
    product: products.Product | None

    @property
    def weight_only(self) -> bool:
        return self.product is None

    @property
    def transposes_scale(self) -> bool:
        """Whether a weight's scales are column-major."""
        return self.product is products.with_group_scales

    def misfit(self, in_features: int, out_features: int) -> str | None:
        """Why a layer of this size cannot run in the format, if it cannot."""
        if in_features == 0 or out_features == 0:
            return "its weight is empty"
        if in_features % self.input_multiple:
            return f"{self.name} needs in_features to be a multiple of {self.input_multiple}"
        if out_features % _OUTPUT_MULTIPLE and not self.weight_only:
            return f"{self.name} needs out_features to be a multiple of {_OUTPUT_MULTIPLE}"
        return None

    def encode_weight(self, weight: Tensor, global_scale: Tensor | None = None) -> Weight:
        """Only NVFP4 has a global scale. Without one, it takes the weight's own."""
        if torch.is_inference_mode_enabled():  # Its tensors could not be saved for a backward pass.
            with torch.inference_mode(False):
                return self.encode_weight(weight, global_scale)
        weight = weight.detach()
        if isinstance(self.format, NVFP4):
            scale = search.global_scale(weight) if global_scale is None else global_scale
            return search.encode(weight, scale.to(weight.device, copy=True), self.format.swizzled)
        rows = quantize(weight, self.format)
        return Weight.from_quantized(
            overflow.shown(self.format, rows.data, rows.scale, rows.block_scale)
        )

    def encode_changed(self, weight: Tensor, old: Weight) -> Weight:
        if not isinstance(self.format, NVFP4) or old.scale is None or old.scale.is_meta:
            return self.encode_weight(weight)
        scale = search.kept_if_it_fits(old.scale.to(weight.device), search.global_scale(weight))
        return self.encode_weight(weight, scale)


# Those that quantise their inputs, and so need a product of PyTorch's.
RECIPES = (
    Recipe("FP8()", FP8(), 16, products.with_row_scales),
    Recipe("FP8(group_size=128)", FP8(group_size=128), 128, products.with_group_scales),
    Recipe("MXFP8()", MXFP8(swizzled=True), 32, products.mxfp8),
    Recipe("NVFP4()", NVFP4(swizzled=True), 32, products.nvfp4),
)
WEIGHT_ONLY_RECIPES = (
    Recipe("FP8()", FP8(), 16, None),
    Recipe("FP8(group_size=128)", FP8(group_size=128, scale_layout="row"), 128, None),
    Recipe("MXFP8()", MXFP8(swizzled=True), 32, None),
    Recipe("NVFP4()", NVFP4(swizzled=True), 32, None),
    Recipe("MXFP4()", MXFP4(swizzled=True), 32, None),
)


def recipe_for(format: object, weight_only: bool | None = None, argument: str = "format") -> Recipe:
    """With `None`, the format's default on a device that has every product."""
    if weight_only is not None and not isinstance(weight_only, bool):
        raise ValueError(f"weight_only must be True, False or None, not {weight_only!r}")
    plain = _without_layout(format)
    found = next((r for r in WEIGHT_ONLY_RECIPES if _without_layout(r.format) == plain), None)
    if found is None:
        names = ", ".join(recipe.name for recipe in WEIGHT_ONLY_RECIPES)
        raise ValueError(f"{argument} must be one of {names}, not {format!r}")
    if weight_only or (weight_only is None and isinstance(format, (NVFP4, MXFP4))):
        return found
    for recipe in RECIPES:
        if recipe.name == found.name:
            return recipe
    raise ValueError(f"weight_only cannot be False in {found.name}, which has no such product")


def recipe_called(name: str, weight_only: bool) -> Recipe:
    """For a graph, which can hold only plain values."""
    return next(r for r in (WEIGHT_ONLY_RECIPES if weight_only else RECIPES) if r.name == name)


def _without_layout(format: object) -> object:
    """A user need not know how a product wants its scales laid out."""
    if isinstance(format, (MXFP8, NVFP4, MXFP4)):
        return replace(format, swizzled=False)
    return replace(format, scale_layout="column") if isinstance(format, FP8) else format
