"""A quantised weight's entries in a state dict. Users store these, so they must never change.

Every entry is row-major and unpadded, whatever layout the product reads.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from .._codes.encoding import Encoding
from .._codes.swizzle import swizzle, unswizzle
from ..quantized import Quantized

# The buffer of `QuantizedLinear` that each entry comes from.
BUFFERS = {"weight": "codes", "weight_scale": "scale", "weight_block_scale": "block_scale"}
# compressed-tensors stores its scales in the model's dtype. They widen exactly.
_NARROW_SCALES = (torch.bfloat16, torch.float16)

# A layer calls these before it adds its entries to a state dict. models/saving.py has one.
before_saving: list[Callable[[], None]] = []


def entries(weight: Quantized, in_features: int) -> dict[str, Tensor]:
    found = {"weight": weight.data}
    if weight.scale is not None:
        found["weight_scale"] = weight.scale.contiguous()
    if weight.block_scale is not None:
        blocks = in_features // Encoding.unpack(*weight.format._pack()).group_size
        scales = unswizzle(weight.block_scale.view(torch.uint8), len(weight.data), blocks)
        found["weight_block_scale"] = scales.contiguous().view(weight.block_scale.dtype)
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


def as_buffer(name: str, entry: Tensor) -> Tensor:
    """The entry in the layout that the product reads."""
    if name == "weight_scale":
        return entry.float().t().contiguous()
    if name == "weight_block_scale":
        return swizzle(entry.view(torch.uint8)).view(entry.dtype)
    return entry.contiguous().t()


def _describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
