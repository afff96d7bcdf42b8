"""PyTorch's private names. Look here first when a new release of it breaks something.

docs/architecture.md lists the few other modules that use one. A name that runs in every call is
imported as it is, so that it costs no host time. The others are looked up when they are used.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from torch import _disable_dynamo as without_dynamo
from torch._C import DisableTorchFunctionSubclass as without_torch_function
from torch._C import _are_functorch_transforms_active as are_transforms_active
from torch._C import _get_tracing_state as jit_tracing_state
from torch._C import _is_any_autocast_enabled as is_any_autocast_enabled
from torch._ops import OpOverload
from torch.nn.attention import SDPBackend
from torch.utils._pytree import GetAttrKey, register_pytree_node, tree_leaves, tree_map_only

__all__ = [
    "OpOverload",
    "are_transforms_active",
    "attention_backend",
    "base_of",
    "call_cuda_kernel",
    "convolves_with_cudnn",
    "is_any_autocast_enabled",
    "is_exporting",
    "jit_tracing_state",
    "register_dataclass",
    "schema_of",
    "tensor_without_storage",
    "tree_leaves",
    "tree_map_only",
    "without_dynamo",
    "without_torch_function",
]


def is_exporting() -> bool:
    """Dynamo calls this for its answer. In torch 2.11 it takes the public one to be always true."""
    return torch.compiler.is_exporting()


# This is `torch.compiler.assume_constant_result`, without its slow import of dynamo.
is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def schema_of(operator: OpOverload) -> torch.FunctionSchema:
    return operator._schema


def call_cuda_kernel(operator: OpOverload, *args: Any) -> Any:
    return operator._op_dk(torch.DispatchKey.CUDA, *args)


def register_dataclass(cls: type, name: str) -> None:
    """`torch.export.register_dataclass`, but an object is put together again without its checks.

    Code that only looks at a tree's leaves, as checkpointing does, puts None in place of each.
    """

    def flatten(value: Any) -> tuple[list[Any], list[list[str]]]:
        names = [field.name for field in fields(value)]
        given = [name for name in names if getattr(value, name) is not None]
        missing = [name for name in names if name not in given]
        return [getattr(value, name) for name in given], [given, missing]

    def flatten_with_keys(value: Any) -> Any:
        leaves, context = flatten(value)
        return list(zip(map(GetAttrKey, context[0]), leaves)), context

    def unflatten(leaves: Iterable[Any], context: list[list[str]]) -> Any:
        (given, missing), value = context, object.__new__(cls)  # type: ignore[var-annotated]
        for name, leaf in [*zip(given, leaves), *dict.fromkeys(missing).items()]:
            object.__setattr__(value, name, leaf)
        return value

    register_pytree_node(
        cls, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=flatten_with_keys
    )


def attention_backend(*tensors: Tensor, enable_gqa: bool) -> SDPBackend:
    """The one that `scaled_dot_product_attention` would choose for these arguments."""
    return SDPBackend(torch._fused_sdp_choice(*tensors, enable_gqa=enable_gqa))  # type: ignore[arg-type]


def convolves_with_cudnn(x: Tensor, weight: Tensor, bias: Tensor, *geometry: Any) -> bool:
    """`geometry` is the stride, the padding, the dilation and the groups."""
    internals: Any = torch._C
    *sizes, groups = geometry
    backend = internals._select_conv_backend(x, weight, bias, *sizes, False, (0,), groups)
    return backend == internals._ConvBackend.Cudnn


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def tensor_without_storage(cls: Any, outline: Tensor, device: torch.device) -> Any:
    """An instance of the subclass `cls`, with the layout and the dtype of `outline`."""
    layout = outline.shape, outline.stride(), outline.storage_offset()
    return Tensor._make_wrapper_subclass(cls, *layout, dtype=outline.dtype, device=device)
