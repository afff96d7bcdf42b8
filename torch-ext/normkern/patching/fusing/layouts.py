"""The samples and the results of a fusion whose rows are a transposed view.

PyTorch lays a result out by the order of the operands, and a norm by how it is written. So the
model's own steps run on samples with the call's layouts, and show which the results must have.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..rules import columns

_FEW_TOKENS = 65


class Sample(NamedTuple):
    leading: tuple[int, ...]
    is_column_major: bool = False

    def lay_out(self, x: Tensor) -> Tensor:
        return x.mT.contiguous().mT if self.is_column_major else x


class Output(NamedTuple):
    dtype: torch.dtype
    is_column_major: bool

    @classmethod
    def like(cls, x: Tensor) -> Output:
        return cls(x.dtype, columns.is_column_major(x))

    def allocate(self, like: Tensor) -> Tensor:
        _, tokens, width = shape = tuple(like.shape)
        strides = (1, tokens) if self.is_column_major else (width, 1)
        return like.new_empty_strided(shape, (tokens * width, *strides), dtype=self.dtype)


def samples_of(tensors: Sequence[Tensor]) -> tuple[Sample, ...]:
    """They take the same launches as the call. There are none unless it has a transposed view."""
    stream = next(filter(columns.is_column_major, tensors), None)
    if stream is None:
        return ()
    tokens = columns.FEWEST_TOKENS if columns.run_length(stream.shape[1]) else _FEW_TOKENS
    sizes = (min(stream.shape[0], columns.MOST_SAMPLES + 1), tokens)

    def leading(x: Tensor) -> tuple[int, ...]:
        return tuple(
            1 if own == 1 else size for own, size in zip(x.shape[:-1], sizes[3 - x.dim() :])
        )

    return tuple(Sample(leading(x), columns.is_column_major(x)) for x in tensors)
