"""Serves the loaders that do not tell a layer enough. It finds them on the stack.

PyTorch's private names: accelerate writes straight into a module's `_buffers`.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any, Callable, Optional

import torch
from torch import Tensor, nn

from .._dispatch.checks import FLOATS

_SETTER = "set_module_tensor_to_device"  # accelerate's. It reads an entry, and then writes it.

# It takes the entry, and the dtype that the model is to have if the caller has named one.
Receiver = Callable[[Tensor, Optional[torch.dtype]], None]


def is_read_by_accelerate() -> bool:
    """Of the property that calls this: whether accelerate is about to set that entry."""
    return sys._getframe(2).f_code.co_name == _SETTER


def catch_next_write(layer: nn.Module, name: str, old: Tensor, receive: Receiver) -> None:
    """accelerate's `layer._buffers[name] = entry` then calls `receive`.

    That gets the entry as it was before accelerate's cast, which would round an fp32 scale.
    """
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name != _SETTER:
        frame = frame.f_back
    given, dtype = frame.f_locals.get("value"), frame.f_locals.get("dtype")
    if not isinstance(given, Tensor):  # The entry only moves.
        given, dtype = old, None

    class Buffers(dict[str, Any]):
        def __setitem__(self, key: str, value: Any) -> None:
            layer._buffers = dict(self)
            # If accelerate has raised an error meanwhile, this is somebody else's write.
            if key == name and sys._getframe(1).f_code.co_name == _SETTER:
                receive(given.to(value.device), dtype if dtype in FLOATS else None)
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
