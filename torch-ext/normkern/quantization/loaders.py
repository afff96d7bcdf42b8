"""Serves the loaders that do not tell a layer enough. It finds them on the stack.

PyTorch's private names: accelerate writes straight into a module's `_buffers`.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any, Callable

import torch
from torch import Tensor, nn

from .._dispatch.checks import FLOATS


def is_read_by_accelerate() -> bool:
    """Of the property that calls this: whether accelerate is about to set that entry."""
    return sys._getframe(2).f_code.co_name == "set_module_tensor_to_device"


def catch_next_write(layer: nn.Module, name: str, receive: Callable[[Tensor], None]) -> None:
    """`layer._buffers[name] = entry` then calls `receive`, which lays the entry out."""

    class Buffers(dict[str, Any]):
        def __setitem__(self, key: str, value: Any) -> None:
            layer._buffers = dict(self)
            if key == name:
                receive(value)
            else:
                layer._buffers[key] = value

        def __reduce__(self) -> tuple[Any, ...]:
            return dict, (dict(self),)

    layer._buffers = Buffers(layer._buffers)


def dtype_being_assigned() -> torch.dtype | None:
    """That of the largest ordinary weight in the state dict that a whole model is being given.

    A layer sees only its own entries, and without a bias none of them has the model's dtype.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not nn.Module.load_state_dict.__code__:
        frame = frame.f_back
    entries = {} if frame is None else frame.f_locals["state_dict"]
    weights = [
        tensor
        for name, tensor in entries.items()
        if name.endswith("weight") and getattr(tensor, "dtype", None) in FLOATS
    ]
    return max(weights, key=Tensor.numel).dtype if weights else None
