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
    "is_alias_of",
    "is_any_autocast_enabled",
    "schema_of",
    "tensor_without_storage",
    "tree_leaves",
    "tree_map_only",
    "version_and_address",
]


def schema_of(operator: OpOverload) -> torch.FunctionSchema:
    return operator._schema


def call_cuda_kernel(operator: OpOverload, *args: Any) -> Any:
    return operator._op_dk(torch.DispatchKey.CUDA, *args)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def is_alias_of(tensor: Tensor, other: Tensor) -> bool:
    return torch._C._is_alias_of(tensor, other)  # type: ignore[attr-defined]


def version_and_address(tensor: Any) -> tuple[int, int]:
    """A write changes the first, and new storage the second."""
    return tensor._version, tensor.data_ptr()


def tensor_without_storage(cls: Any, outline: Tensor, device: torch.device) -> Any:
    """An instance of the subclass `cls`, with the shape, strides and dtype of `outline`."""
    return Tensor._make_wrapper_subclass(
        cls, outline.shape, outline.stride(), dtype=outline.dtype, device=device
    )
