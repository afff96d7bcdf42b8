"""Keeps keys and values from being repeated for each query head, whichever attention a model has.

The cache returns them as `Heads`. That follows the views with which transformers repeats them,
without making the copy. The products then read each stored head once, for all of its queries.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from ..._dispatch.private import (
    attention_backend,
    tensor_without_storage,
    tree_map_only,
    without_torch_function,
)

# By the id of a boolean mask: the mask, and what attention adds to its scores for it.
Biases = dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]]

_ALL = slice(None)
_HIDDEN = -65504.0  # It is finite, so that a kernel's tile of nothing but hidden keys gives no NaN.


class Heads(Tensor):
    """Stands for `stored` with each head repeated, along dimension 1 or along a new dimension 2."""

    stored: Tensor
    biases: Biases

    @staticmethod
    def of(stored: Tensor, biases: Biases, *shape: int) -> Heads:
        outline = torch.empty(shape or stored.shape, dtype=stored.dtype, device="meta")
        heads = tensor_without_storage(Heads, outline, stored.device)
        heads.stored, heads.biases = stored, biases
        return heads

    def repeated(self) -> Tensor:
        repeats = self.shape[2] if self.dim() == 5 else self.shape[1] // self.stored.shape[1]
        return self.stored.unsqueeze(2).expand(-1, -1, repeats, -1, -1).reshape(self.shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_torch_function():
            result = _SHORTCUTS[func](*args, **kwargs) if func in _SHORTCUTS else None
            return func(*args, **kwargs) if result is None else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Heads, Heads.repeated, (args, kwargs or {}))
        return func(*args, **kwargs)


# Each shortcut returns None for a call that it does not know, which then gets the repeated tensor.


def _index(heads: Any, index: Any) -> Heads | None:
    is_plain = type(index) is tuple and all(i is None or type(i) is slice for i in index)
    if is_plain and index == (_ALL, _ALL, None, _ALL, _ALL) and heads.shape == heads.stored.shape:
        return Heads.of(heads.stored, heads.biases, *heads.shape[:2], 1, *heads.shape[2:])
    return None


def _expand(heads: Heads, *sizes: Any, **others: Any) -> Heads | None:
    is_new_dimension = heads.dim() == len(sizes) == 5 and heads.shape[2] == 1
    if is_new_dimension and sizes[:2] + sizes[3:] == heads.stored.shape and sizes[2] > 0:
        return Heads.of(heads.stored, heads.biases, *sizes)
    return None


def _reshape(heads: Heads, *sizes: Any, **others: Any) -> Heads | None:
    shape = heads.shape
    if len(shape) == 5 and sizes == (shape[0], shape[1] * shape[2], *shape[3:]):
        return Heads.of(heads.stored, heads.biases, *sizes)
    return None


def _transpose(heads: Heads, *dims: int, **others: Any) -> Heads | None:
    if heads.dim() == 4 and sorted(dim % 4 for dim in dims) == [2, 3]:
        return Heads.of(heads.stored.mT, heads.biases, *heads.shape[:2], *heads.shape[:1:-1])
    return None


def _matmul(rows: Any = None, heads: Any = None, **others: Any) -> Tensor | None:
    if others or not _has_rows_for(heads, rows):
        return None
    grouped = rows.reshape(*heads.stored.shape[:2], -1, rows.shape[3])
    return (grouped @ heads.stored).view(*rows.shape[:3], -1)


def _attend(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if not (_has_rows_for(key, query) and _has_rows_for(value, query)) or dropout_p or is_causal:
        return None
    groups = key.stored.shape[:2]
    if value.stored.shape[:2] != groups or type(attn_mask) is not Tensor or attn_mask.dim() != 4:
        return None
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    bias = _bias(attn_mask, dtype, key.biases)
    if bias.shape[1:3] != (1, 1):
        bias = bias.expand(*query.shape[:3], -1).reshape(len(query), -1, 1, bias.shape[3])
    # Each query counts as a head, whether or not transformers has grouped them already.
    queries = query.reshape(len(query), -1, 1, query.shape[3])
    tensors = queries.to(dtype), key.stored.to(dtype), value.stored.to(dtype), bias.to(dtype)
    scale = query.shape[3] ** -0.5 if scale is None else scale
    with torch.autocast(device, enabled=False):
        if attention_backend(*tensors, enable_gqa=True) == SDPBackend.CUDNN_ATTENTION:
            result = F.scaled_dot_product_attention(*tensors, scale=scale, enable_gqa=True)
        else:
            result = _in_two_products(*tensors, scale)
    return result.reshape(*query.shape[:3], -1)


def _in_two_products(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float
) -> Tensor:
    """With a mask, PyTorch's other kernels read a head's keys in one block, or repeat them.

    On an H200 that takes twice as long as this at 512 keys, and twelve times at 9216.
    """
    rows, keys = queries.reshape(keys.shape[:2].numel(), -1, keys.shape[3]), keys.flatten(0, 1).mT
    if rows.is_cuda and rows.dtype != torch.float32:
        scores = torch.bmm(rows, keys, out_dtype=torch.float32)
    else:
        scores = torch.bmm(rows.float(), keys.float())
    weights = torch.add(bias, scores.view(*queries.shape[:3], -1), alpha=scale).softmax(-1)
    return torch.bmm(weights.to(values.dtype).view(scores.shape), values.flatten(0, 1))


def _has_rows_for(heads: Any, rows: Any) -> bool:
    is_pair = type(heads) is Heads and type(rows) is Tensor
    return is_pair and heads.dim() == rows.dim() == 4 and heads.shape[:2] == rows.shape[:2]


def _bias(mask: Tensor, dtype: torch.dtype, biases: Biases) -> Tensor:
    """PyTorch would make it again in each layer."""
    if mask.dtype != torch.bool:
        return mask
    if (id(mask), dtype) not in biases:
        bias = torch.full(mask.shape, _HIDDEN, dtype=dtype, device=mask.device)
        biases[id(mask), dtype] = mask, bias.masked_fill_(mask, 0.0)
    return biases[id(mask), dtype][1]


_SHORTCUTS: dict[Any, Callable[..., Tensor | None]] = {
    Tensor.__getitem__: _index,
    Tensor.expand: _expand,
    Tensor.reshape: _reshape,
    Tensor.transpose: _transpose,
    torch.matmul: _matmul,
    Tensor.matmul: _matmul,
    Tensor.__matmul__: _matmul,
    F.scaled_dot_product_attention: _attend,
}
