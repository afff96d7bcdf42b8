"""Lets a capture get past `torch.tensor(0.0, device="cuda")`, which would copy from the host."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch.overrides import TorchFunctionMode


def with_constants_on_the_gpu(function: Callable[[], Any]) -> Any:
    """It slows every call of PyTorch, so it is only for a second try."""
    with _Constants():
        return function()


class _Constants(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.tensor and len(args) == 1 and type(args[0]) in (bool, int, float):
            return torch.full((), args[0], **kwargs)
        return func(*args, **kwargs)
