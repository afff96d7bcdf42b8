"""The ops of the sweep, and the random shapes that each is given."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.case import Case
from benchmarks.formats import Format
from benchmarks.ops.activation import Activation
from benchmarks.ops.add_rmsnorm import AddRMSNorm
from benchmarks.ops.backward import Backward
from benchmarks.ops.channels import GroupNorm
from benchmarks.ops.gated import Gated
from benchmarks.ops.layernorm import AddLayerNorm, LayerNorm
from benchmarks.ops.modulate import ScaledAdd
from benchmarks.ops.quantize import ActivationQuant, LayerNormQuant, Quantize, RMSNormQuant
from benchmarks.ops.rmsnorm import RMSNorm
from benchmarks.suites import FORMATS, FP8_ROW, NVFP4_ROW

FP32 = torch.float32
USUAL_WIDTHS, WIDE_WIDTHS = (64, 2**16), (2**16, 2**24)
IMAGE_CHANNELS = 64
LARGE_BYTES = 256 * 2**20
SIZES = ("large", "large, odd", "medium", "few rows", "wide")

Make = Callable[[tuple[int, int]], Case]


@dataclass(frozen=True)
class Family:
    """One op with one set of options, at any shape."""

    make: Make
    fp32_parameters: bool = False

    @property
    def name(self) -> str:
        op, _shape, *options = self.make((1, 128)).label.split()
        return " ".join([op, *options, *["weight_fp32"] * self.fp32_parameters])

    @property
    def step(self) -> int:
        """The widths that it takes are the multiples of this."""
        format: Format | None = getattr(self.make((1, 128)), "format", None)
        return (format.group or format.block or 1) if format else 1

    def shapes(self, size: str, count: int) -> Iterator[tuple[int, int]]:
        """The rows and the width of each case."""
        if size == "large, odd" and self.step > 1:
            return
        draw = random.Random(f"{self.name} {size}")
        for index in range(count):
            widths = WIDE_WIDTHS if size == "wide" else USUAL_WIDTHS
            width = _width(draw, widths, index / count, (index + 1) / count, max(self.step, 8))
            if size == "large, odd" or (size != "large" and self.step == 1 and index % 3 == 1):
                width = min(width + 1, WIDE_WIDTHS[1] - 1)
            row_bytes = self.make((2, width)).bytes_moved - self.make((1, width)).bytes_moved
            if size == "few rows":
                rows = round(_log_uniform(draw, 1, 32))
            elif size == "medium":
                rows = math.ceil(_log_uniform(draw, 2**21, 2**26) / row_bytes)
            elif size == "wide":
                rows = math.ceil(_log_uniform(draw, row_bytes, LARGE_BYTES) / row_bytes)
            else:
                rows = math.ceil(LARGE_BYTES / row_bytes)
            yield rows, width


def _log_uniform(draw: random.Random, low: float, high: float) -> float:
    return low * (high / low) ** draw.random()


def _width(
    draw: random.Random, widths: tuple[int, int], start: float, end: float, step: int
) -> int:
    """From that part of the range, so that a few draws cover all of it."""
    narrowest, widest = widths
    width = narrowest * (widest / narrowest) ** draw.uniform(start, end)
    if draw.random() < 0.25:
        # The plan changes at powers of two, and just past one the most threads are idle.
        return (2 ** int(math.log2(width)) // step + 1) * step
    return math.ceil(width / step) * step


def _backward(make: Make) -> Make:
    return lambda shape: Backward.of(make(shape))


def _images(channels_last: bool) -> Make:
    """A row is a sample."""
    return lambda shape: GroupNorm(
        (shape[0], IMAGE_CHANNELS, 1, math.ceil(shape[1] / IMAGE_CHANNELS)),
        channels_last=channels_last,
    )


def _scaled_add(shape: tuple[int, int]) -> Case:
    return ScaledAdd((1, *shape))


_OTHERS_IN_PYTORCH = (_images(channels_last=False), _images(channels_last=True), _scaled_add)
_NORMS: tuple[Make, ...] = (RMSNorm, AddRMSNorm, LayerNorm, AddLayerNorm, Gated)
_PLAIN: tuple[Make, ...] = (*_NORMS, Activation)
_PRODUCERS = (Quantize, RMSNormQuant, LayerNormQuant, ActivationQuant)

FAMILIES = (
    *(Family(make) for make in _PLAIN),
    *(Family(partial(make, dtype=FP32)) for make in (RMSNorm, LayerNorm, Gated, Activation)),
    *(Family(make, fp32_parameters=True) for make in _NORMS),
    Family(partial(AddRMSNorm, residual_dtype=FP32)),
    *(Family(partial(make, format=format)) for make in _PRODUCERS for format in FORMATS),
    *(Family(partial(make, format=FP8_ROW, dtype=FP32)) for make in _PRODUCERS),
    *(Family(partial(RMSNormQuant, format=format), True) for format in (FP8_ROW, NVFP4_ROW)),
    *(Family(_backward(make)) for make in _PLAIN),
    *(Family(_backward(partial(make, dtype=FP32))) for make in (RMSNorm, LayerNorm)),
    Family(_backward(RMSNorm), fp32_parameters=True),
    *(Family(make) for make in _OTHERS_IN_PYTORCH),
    *(Family(_backward(make)) for make in _OTHERS_IN_PYTORCH),
)
