"""Writes one token's keys and values into a cache, in one launch. Only `cudagraph` calls it."""

from __future__ import annotations

import torch
from torch import Tensor

from .._dispatch import checks
from .._dispatch.library import define
from .._dispatch.overlap import check_writes


def _check(
    keys: Tensor, values: Tensor, key: Tensor, value: Tensor, position: Tensor, first: int
) -> None:
    checks.has_dtype("position", position, torch.int64)
    checks.has_shape("position", position, (1,))
    for name, cache, token in (("key", keys, key), ("value", values, value)):
        checks.has_device(f"{name}s", cache, position.device)
        checks.has_device(name, token, position.device)
        checks.has_dtype(name, token, *checks.FLOATS)
        checks.has_dtype(f"{name}s", cache, token.dtype)
        if cache.dim() != 4 or cache.shape[2] == 0:
            raise ValueError(
                f"{name}s must have shape [batch, heads, capacity, width], not {list(cache.shape)}"
            )
        checks.has_shape(name, token, (*cache.shape[:2], 1, cache.shape[3]))


def _cpu(
    keys: Tensor, values: Tensor, key: Tensor, value: Tensor, position: Tensor, first: int
) -> None:
    _check(keys, values, key, value, position, first)
    inputs = {"key": key, "value": value, "position": position}
    check_writes({"keys": keys, "values": values}, {}, inputs)
    for cache, token in ((keys, key), (values, value)):
        cache.index_copy_(2, (position - first) % cache.shape[2], token)


# `keys` and `values` are [batch, heads, capacity, width]. The token goes to the slot
# `(position - first) mod capacity`, and `position` is read on the device.
write_cache = define(
    "cache",
    "write_cache(Tensor(a!) keys, Tensor(b!) values, Tensor key, Tensor value, Tensor position, "
    "int first) -> ()",
    cpu=_cpu,
    fake=_check,
    gradient=None,
)
