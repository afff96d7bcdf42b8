"""The check behind the `ok` column."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

SAMPLED_ROWS = 128

# In units of the dtype's epsilon. One rounding gives a relative L2 error of 0.21, and eager code
# rounds up to four times. The second limit finds one bad element, which a norm would average away.
L2_LIMIT = 0.6
ELEMENT_LIMIT = 2.0
# In fp32 the order of summation and approximate roots outweigh the last rounding.
SMALLEST_UNIT = 2.0**-19

# As multiples of the error that the format itself causes.
QUANTIZED_L2_LIMIT = 1.1
QUANTIZED_ELEMENT_LIMIT = 3.0


class Accuracy(NamedTuple):
    ok: bool
    error: float  # relative L2 error against fp64, of the worst output


def sample_rows(tensor: Tensor, shape: tuple[int, ...], row_dims: int = 1) -> Tensor:
    """A copy of the first, the last and some random rows of a tensor that broadcasts to `shape`.

    A row spans the last `row_dims` dimensions. A vector applies to every row, and is returned as
    it is.
    """
    if tensor.dim() <= 1:
        return tensor
    leading = shape[:-row_dims]
    count = math.prod(leading)
    chosen = {0, count - 1, *random.Random(0).sample(range(count), min(count, SAMPLED_ROWS))}
    rows = tensor.detach().expand(*leading, *[-1] * row_dims)
    return torch.stack([rows[_unravel(row, leading)] for row in sorted(chosen)])


def compare(
    results: Sequence[Tensor], expected: Sequence[Tensor], element_limit: float = ELEMENT_LIMIT
) -> Accuracy:
    """Whether each result is its fp64 reference, but for rounding to the result's dtype."""
    ok, worst = True, 0.0
    for result, exact in zip(results, expected, strict=True):
        unit = max(torch.finfo(result.dtype).eps, SMALLEST_UNIT)
        miss = (result.double() - exact).abs()
        error = float(miss.norm() / exact.norm())
        # Terms may cancel, so an element's error is bounded by its row's size as well as its own.
        size = exact.abs() + exact.square().mean(-1, keepdim=True).sqrt()
        ok = ok and error <= L2_LIMIT * unit and bool((miss <= element_limit * unit * size).all())
        worst = max(error, worst)
    return Accuracy(ok, worst)


def compare_quantized(result: Tensor, ideal: Tensor, exact: Tensor) -> Accuracy:
    """Whether decoded rows are as near to `exact` as `ideal`, its own quantised form, is."""
    miss, unavoidable = (result - exact).abs(), (ideal - exact).abs()
    ok = bool(miss.norm() <= QUANTIZED_L2_LIMIT * unavoidable.norm()) and bool(
        miss.max() <= QUANTIZED_ELEMENT_LIMIT * unavoidable.max()
    )
    return Accuracy(ok, float(miss.norm() / exact.norm()))


def _unravel(row: int, leading: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(row // math.prod(leading[dim + 1 :]) % size for dim, size in enumerate(leading))
