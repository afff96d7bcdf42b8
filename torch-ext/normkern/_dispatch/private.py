"""PyTorch's private names. Look here first when a new release of it breaks something.

docs/architecture.md lists the few other modules that use one. A name that runs in every call is
imported as it is, so that it costs no host time. The others are looked up when they are used.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled as is_any_autocast_enabled
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "OpOverload",
    "base_of",
    "call_cuda_kernel",
    "is_any_autocast_enabled",
    "schema_of",
    "tensor_without_storage",
    "tree_leaves",
    "tree_map_only",
]


def schema_of(operator: OpOverload) -> torch.FunctionSchema:
    return operator._schema


def call_cuda_kernel(operator: OpOverload, *args: Any) -> Any:
    return operator._op_dk(torch.DispatchKey.CUDA, *args)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def tensor_without_storage(cls: Any, outline: Tensor, device: torch.device) -> Any:
    """An instance of the subclass `cls`, with the layout and the dtype of `outline`."""
    layout = outline.shape, outline.stride(), outline.storage_offset()
    return Tensor._make_wrapper_subclass(cls, *layout, dtype=outline.dtype, device=device)
