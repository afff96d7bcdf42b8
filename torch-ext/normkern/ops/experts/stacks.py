"""One projection of all the experts, as the operators take it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..._dispatch import checks
from ...quantized import Quantized
from ..linear import weights
from ..linear.operators import decode_weight

PLAIN = -1  # The encoding of a stack that is not quantised.


def schema(name: str) -> str:
    return (
        f"Tensor {name}, Tensor? {name}_scale, Tensor? {name}_block_scale, int {name}_encoding, "
        f"Tensor? {name}_bias"
    )


class Stack(NamedTuple):
    """`[E, N, K]` weights and `[E, N]` biases."""

    data: Tensor
    scale: Tensor | None
    block_scale: Tensor | None
    bits: int
    bias: Tensor | None

    def checked_shape(self, name: str, input: Tensor) -> tuple[int, int, int]:
        if self.data.dim() != 3 or 0 in self.data.shape:
            raise ValueError(
                f"{name} must be a stack of matrices, not have shape {list(self.data.shape)}"
            )
        experts, rows, width = self.data.shape
        if self.bits == PLAIN:
            checks.has_device(name, self.data, input.device)
            checks.has_dtype(name, self.data, input.dtype)
            if self.scale is not None or self.block_scale is not None:
                raise ValueError(f"{name}_scale must be None for a plain weight")
        else:
            self._check_leading_sizes(name)
            _, width = self._matrix().checked_shape(input.device, name)
        if self.bias is not None:
            checks.has_device(f"{name}_bias", self.bias, input.device)
            checks.has_dtype(f"{name}_bias", self.bias, *checks.parameter_dtypes(input))
            checks.has_shape(f"{name}_bias", self.bias, (experts, rows))
        return experts, rows, width

    def weight_of(self, expert: int, dtype: torch.dtype) -> Tensor:
        if self.bits == PLAIN:
            return self.data[expert].to(dtype)
        rows = self.data.shape[1]
        return decode_weight(*self._matrix(), expert * rows, rows, weights.DTYPES[dtype])

    def _check_leading_sizes(self, name: str) -> None:
        experts, rows, _ = self.data.shape
        scale, blocks = self.scale, self.block_scale
        if scale is not None and scale.numel() != 1:
            last = scale.shape[-1]
            if scale.shape != (experts, 1, last):
                checks.has_shape(f"{name}_scale", scale, (experts, rows, last))
        if blocks is not None and not weights.Matrix(*self[:4]).encoding.swizzled:
            checks.has_shape(f"{name}_block_scale", blocks, (experts, rows, *blocks.shape[-1:]))

    def _matrix(self) -> weights.Matrix:
        """The rows of all experts, one below the other."""
        scale, blocks = self.scale, self.block_scale
        if scale is not None and scale.numel() != 1:
            scale = scale.expand(*self.data.shape[:2], -1).flatten(0, 1)
        if blocks is not None and blocks.dim() == 3:
            blocks = blocks.flatten(0, 1)
        return weights.Matrix(self.data.flatten(0, 1), scale, blocks, self.bits)


def packed(name: str, weight: Tensor | Quantized, bias: Tensor | None) -> Stack:
    if isinstance(weight, Quantized):
        return Stack(*weights.packed(weight, name), bias)
    return Stack(weight, None, None, PLAIN, bias)
