"""The tensors that a producer writes: allocating them, or checking the caller's."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._dispatch import checks

E8M0 = torch.float8_e8m0fnu


class Buffer(NamedTuple):
    """One tensor of a result, before it is allocated."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    column_major: bool = False
    optional: bool = False  # Whether the caller's `out` may lack it.

    def allocate(self, input: Tensor) -> Tensor:
        """Inductor cannot lower an operator that writes e8m0, so operators write those as bytes."""
        dtype = torch.uint8 if self.dtype == E8M0 else self.dtype
        if not self.column_major:
            return input.new_empty(self.shape, dtype=dtype)
        leading = self.shape[:-1]
        strides = [math.prod(leading[dim + 1 :]) for dim in range(len(leading))]
        return input.new_empty_strided(self.shape, [*strides, math.prod(leading)], dtype=dtype)

    def check(self, name: str, tensor: Tensor) -> None:
        checks.required(name, tensor)
        checks.has_dtype(name, tensor, self.dtype)
        checks.has_shape(name, tensor, self.shape)
        if self.column_major:
            if not tensor.movedim(-1, 0).is_contiguous():
                raise ValueError(f"{name} must be column-major, as scale_layout says")
        elif not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous")
