"""Random tensors for probes, and the test of whether two results are the same."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch.checks import PLAIN_TENSORS
from .._dispatch.recorded import Recorded

# The right rounding order reproduces over 99.7% of 16-bit results, and a wrong one about 75%.
ENOUGH = 0.98
# Enough elements to tell those apart.
_ELEMENTS = 4096
_PLAIN = (*PLAIN_TENSORS, Recorded)


class Sampler:
    """Draws on the CPU from a generator of its own, so every probe sees the same numbers."""

    def __init__(self) -> None:
        self._generator = torch.Generator("cpu").manual_seed(0)

    def normal(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        drawn = torch.complex64 if dtype.is_complex else torch.float32
        return torch.randn(shape, generator=self._generator, dtype=drawn, device="cpu").to(dtype)

    def parameters(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
        return {name: self.normal(shape) for name, shape in shapes.items()}

    def rows(self, leading: Sequence[int], row: Sequence[int], scales: Sequence[float]) -> Tensor:
        """Rows at each of `scales` in turn, with a mean that tells the two kinds of norm apart."""
        values = self.normal((math.prod(leading), math.prod(row))) + 0.5
        factors = values.new_tensor([scales[i % len(scales)] for i in range(len(values))])
        return (values * factors[:, None]).view(*leading, *row)


def leading_sizes(rank: int, row: Sequence[int]) -> tuple[int, ...]:
    """`rank` sizes that make a sample large enough to count roundings in."""
    rows = max(4, _ELEMENTS // math.prod(row))
    if rank < 2:
        return (rows,) * rank
    return (2, rows // 2 + 1, *(1,) * (rank - 2))


def agreement(actual: Tensor, expected: Tensor) -> float:
    """The share of elements that are bit-equal in 16 bits, or equal but for fp32's noise."""
    if actual.shape != expected.shape:
        return 0.0
    actual, expected = actual.detach().cpu(), expected.detach().to("cpu", actual.dtype)
    if not torch.allclose(actual, expected, rtol=0.05, atol=0.1):
        return 0.0
    noise = 1e-5 if actual.dtype == torch.float32 else 0.0
    return torch.isclose(actual, expected, rtol=noise, atol=noise).float().mean().item()


def strides(tensor: Tensor) -> list[int]:
    """Those that matter: a dimension of one element may have any."""
    return [stride for stride, size in zip(tensor.stride(), tensor.shape) if size > 1]


def is_addressable(x: Any) -> bool:
    """Whether it is a plain tensor with rows in memory that the operators can reach."""
    return (
        type(x) in _PLAIN
        and (x.is_cuda or x.is_cpu)
        and x.layout is torch.strided
        and not x.is_nested
        and x.ndim > 0
    )


def is_row_major(x: Tensor) -> bool:
    """Whether its rows are dense, and elementwise code makes a contiguous result of it."""
    if x.is_contiguous():
        return True
    steps = strides(x)
    return x.stride(-1) == 1 and all(outer > inner for outer, inner in zip(steps, steps[1:]))
