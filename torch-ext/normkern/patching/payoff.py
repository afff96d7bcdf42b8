"""Whether a method's kernels are worth their host time.

On a small tensor the GPU waits for the host. There a kernel of ours gains only if it replaces many
of PyTorch's ops, since its guards and its launch cost the host as much as two or three of them.
A method with no such kernel runs as it is written until its input is large.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

REASON = "PyTorch's own ops are as fast on a tensor this small"

# A tensor is large if one pass over it keeps the GPU busy for as long as a launch keeps the host.
_LAUNCH_SECONDS = 5e-6
_MOST_BYTES = 2**24
# Generated code calls a Linear without Python's layers, and that many of them pay for one fusion.
_LINEARS_PER_FUSION = 3


class SizeRule(NamedTuple):
    """A call runs as it is written if its first argument, times `growth`, is small."""

    growth: float = 1.0
    only_with_gradient: bool = False  # Which costs more, as our backward pass goes through Python.


class _LargeBytes(dict[int, float]):
    """By `Tensor.get_device()`. The CPU path is there to be tested, so it always runs."""

    def __missing__(self, index: int) -> float:
        self[index] = 0
        if 0 <= index < torch.cuda.device_count():
            gpu = torch.cuda.get_device_properties(index)
            # The clock is in kHz, and the bus moves its bits twice in each cycle.
            bytes_per_second = gpu.memory_clock_rate * 2e3 * gpu.memory_bus_width / 8
            self[index] = min(bytes_per_second * _LAUNCH_SECONDS, _MOST_BYTES)
        return self[index]


LARGE_BYTES = _LargeBytes()


def share_of_large(x: Any, growth: float) -> float:
    """Below 1, the tensor is small."""
    try:
        large = type(x) is Tensor and LARGE_BYTES[x.get_device()]
        return x.nbytes * growth / large if large else math.inf
    except RuntimeError:  # A sparse tensor has no size in bytes.
        return math.inf


def of_forward(module: nn.Module, fusions: int) -> SizeRule:
    """For one whose fusions each replace few ops. They may work on what its Linears return."""
    linears = [child for child in module.children() if isinstance(child, nn.Linear)]
    growths = (each.out_features / each.in_features for each in linears if each.in_features)
    growth = max(growths, default=1.0)
    if len(linears) >= _LINEARS_PER_FUSION * fusions:
        return SizeRule(growth, True)
    # One wide tensor does not make the GPU the bottleneck of a model whose others are small.
    return SizeRule(min(growth, 1.0), False)
