"""Whether a kernel is worth its host time.

A launch of ours costs the host about as much as one of PyTorch's. With a gradient it costs as much
as three, because its backward pass goes through Python. A kernel that replaces fewer ops than that
saves only GPU time, and on a small tensor the GPU is waiting for the host anyway.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

REASON = "PyTorch's own ops are as fast on a tensor this small"


class Threshold(NamedTuple):
    """A kernel runs if it replaces that many of PyTorch's ops, or has that many elements."""

    ops: int
    elements: int


# By the type of device, without a gradient and with one. The CPU path is there to be tested, so it
# always runs.
THRESHOLDS = {"cuda": (Threshold(2, 2**20), Threshold(4, 2**23))}


def is_small(x: Any) -> bool:
    """Whether a single op on it is sure not to pay. This is cheap enough to ask in each call."""
    thresholds = type(x) is Tensor and THRESHOLDS.get("cuda" if x.is_cuda else "cpu")
    return bool(thresholds) and x.numel() < thresholds[False].elements  # type: ignore[index]


def pays(stock_ops: int, x: Tensor, needs_gradient: bool) -> bool:
    thresholds = THRESHOLDS.get("cuda" if x.is_cuda else "cpu")
    if thresholds is None:
        return True
    ops, elements = thresholds[needs_gradient]
    return stock_ops >= ops or x.numel() >= elements
