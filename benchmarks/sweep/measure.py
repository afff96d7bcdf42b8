"""Brief timings, on inputs that cost nothing to make."""

import math
from functools import cache, partial

import torch
from torch import Tensor

from benchmarks.case import Case
from benchmarks.inputs import Draw
from benchmarks.measure import COPIES, bind_copy
from benchmarks.timing import gpu_microseconds

EFFORT = 0.25
POOL_BYTES = 2**30
COPIES_PER_DOUBLING = 4


class PooledDraw(Draw):
    """Hands out the slices of one random buffer in turn."""

    def __init__(self, device: str, fp32_parameters: bool = False) -> None:
        super().__init__(device)
        self._parameter_dtype = torch.float32 if fp32_parameters else None
        self._next_byte = 0

    def rows(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        start = self._next_byte if self._next_byte + size <= POOL_BYTES else 0
        self._next_byte = math.ceil((start + size) / 512) * 512  # As the allocator aligns.
        return _pool(self.device, dtype)[start : start + size].view(dtype).view(shape)

    def weight(self, width: int, dtype: torch.dtype) -> Tensor:
        return self.bias((width,), dtype)

    def bias(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.rows(shape, self._parameter_dtype or dtype)


@cache
def _pool(device: str, dtype: torch.dtype) -> Tensor:
    return torch.randn(POOL_BYTES // dtype.itemsize, dtype=dtype, device=device).view(torch.uint8)


def microseconds(case: Case, implementation: str, draw: Draw) -> float:
    return gpu_microseconds(
        lambda: case.bind(implementation, case.inputs(draw)), case.bytes_moved, EFFORT
    )


def copy_microseconds(bytes_moved: int) -> float:
    """Interpolated between the copies of the two nearest sizes."""
    rung = math.floor(COPIES_PER_DOUBLING * math.log2(bytes_moved))
    (low, low_time), (high, high_time) = _copy(rung), _copy(rung + 1)
    return low_time + (high_time - low_time) * (bytes_moved - low) / (high - low)


@cache
def _copy(rung: int) -> tuple[int, float]:
    size, draw = round(2 ** (rung / COPIES_PER_DOUBLING)), PooledDraw("cuda")
    calls = (partial(bind_copy, copy, size, draw) for copy in COPIES)
    return size, min(gpu_microseconds(make_call, size, EFFORT) for make_call in calls)
