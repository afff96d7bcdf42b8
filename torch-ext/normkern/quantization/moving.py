"""Lets `.to`, `.half` and their kin move a module's codes and scales, but not cast them."""

from __future__ import annotations

from typing import Callable

import torch
from torch import Tensor, nn

Convert = Callable[[Tensor], Tensor]


def sparing_buffers(module: nn.Module, convert: Convert) -> Convert:
    def convert_bias_only(tensor: Tensor) -> Tensor:
        if not any(tensor is buffer for buffer in module._buffers.values()):
            return convert(tensor)
        # Only `.type` casts integers.
        bits = tensor.view(torch.int32 if tensor.dtype == torch.float32 else torch.uint8)
        converted = convert(bits)
        if converted is bits or converted.dtype != bits.dtype:
            return tensor.to(converted.device)
        return converted.view(tensor.dtype)

    return convert_bias_only
