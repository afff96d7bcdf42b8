"""A quantised weight's entries in a state dict. Users store these, so they must never change.

Every entry is row-major and unpadded, whatever layout the product reads.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from .._codes.buffers import E8M0
from .._codes.encoding import Encoding
from .._codes.swizzle import swizzle, unswizzle
from ..quantized import Quantized
from .recipes import Recipe

# The field of `Weight` that each entry comes from.
FIELDS = {"weight": "codes", "weight_scale": "scale", "weight_block_scale": "block_scale"}
# compressed-tensors stores its scales in the model's dtype. They widen exactly.
_NARROW_SCALES = (torch.bfloat16, torch.float16)

# A layer calls these before it adds its entries to a state dict. late_saving.py has one.
before_saving: list[Callable[[], None]] = []


def entries(weight: Quantized, in_features: int) -> dict[str, Tensor]:
    found = {"weight": weight.data}
    if weight.scale is not None:
        found["weight_scale"] = weight.scale.contiguous()
    if weight.block_scale is not None:
        blocks = in_features // Encoding.unpack(*weight.format._pack()).group_size
        scales = unswizzle(weight.block_scale.view(torch.uint8), len(weight.data), blocks)
        # A slice of the padded buffer may be contiguous, but safetensors saves no part of a tensor.
        scales = scales.clone(memory_format=torch.contiguous_format)
        found["weight_block_scale"] = scales.view(weight.block_scale.dtype)
    return found


def from_compressed_tensors(given: dict[str, Tensor]) -> dict[str, Tensor]:
    """`Trainer` resumes by loading the file of `save_pretrained`, whose names are that format's."""
    scale = given.get("weight_scale")
    names = {"weight_packed": "weight"}
    if scale is not None and scale.element_size() == 1:
        names["weight_scale"] = "weight_block_scale"
        given = {**given, "weight_scale": scale.view(E8M0) if scale.dtype == torch.uint8 else scale}
    found = {names.get(name, name): tensor for name, tensor in given.items()}
    if "weight_global_scale" in found:
        found["weight_scale"] = found.pop("weight_global_scale").reciprocal()
    return found


def mismatch(given: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> str | None:
    """How `given` shows itself to be of another format than `own`, if it does.

    It may lack entries, as one shard of a checkpoint does.
    """
    for name, tensor in given.items():
        if name not in own:
            return f"it has a {name}"
        dtype = own[name].dtype
        widens = dtype == torch.float32 and tensor.dtype in _NARROW_SCALES
        if tensor.shape != own[name].shape or not (tensor.dtype == dtype or widens):
            return f"its {name} is {_describe(tensor)}, not {_describe(own[name])}"
    return None


def refusal(name: str, recipe: Recipe, mismatch: str) -> str:
    return (
        f"{name} is in {recipe.name}, but the state dict is not: {mismatch}. "
        "Give quantize_model the format that was saved, or load 16-bit weights before it."
    )


def without_cast(entry: Tensor, dtype: torch.dtype) -> Tensor:
    """Codes of 8 bits that a loader has widened, as they were. Anything else stays as it is."""
    if entry.dtype == dtype or dtype.itemsize > 1 or not dtype.is_floating_point:
        return entry
    codes = entry.to(dtype)
    if entry.is_meta or ((codes.to(entry.dtype) == entry) | entry.isnan()).all():
        return codes
    return entry


def as_field(name: str, entry: Tensor, recipe: Recipe) -> Tensor:
    """The entry in the layout that the product reads."""
    if name == "weight_block_scale":
        return swizzle(entry.view(torch.uint8))
    if name == "weight":
        return entry.contiguous()
    scale = entry.float()
    return scale.t().contiguous().t() if recipe.transposes_scale else scale.contiguous()


def _describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
