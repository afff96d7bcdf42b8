"""Calls of the norms over the channels of `[N, C, *]`, and the layouts of their tensors."""

from __future__ import annotations

from typing import NamedTuple

import pytest
import torch

import normkern as nk

from .backward import with_leaves
from .cases import BF16, randn, tensors_of
from .placement import place

# In place of the `cuda` fixture, for a test whose other fixtures need `device`.
ON_CUDA = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)

# The dimensions as they lie in memory, the innermost first.
ORDERS = {
    "first": lambda rank: [*range(rank - 1, -1, -1)],
    "last": lambda rank: [1, *range(rank - 1, 1, -1), 0],
    "frames": lambda rank: [*range(rank - 1, 2, -1), 1, *range(2, min(rank, 3)), 0],
    "reversed": lambda rank: [*range(rank)],
}


class Memory(NamedTuple):
    """A `placement.Layout` for images. `gaps` has elements to add to a dimension's stride."""

    order: str = "first"
    offset: int = 0
    gaps: tuple[tuple[int, int], ...] = ()

    def strides(self, shape):
        gaps = {dim % len(shape): gap for dim, gap in self.gaps}
        strides, extent = [0] * len(shape), 1
        for dim in ORDERS[self.order](len(shape)):
            strides[dim] = extent + gaps.get(dim, 0)
            extent = strides[dim] * shape[dim]
        return strides, extent


FIRST, LAST = Memory("first"), Memory("last")
FORMATS = {"channels-first": FIRST, "channels-last": LAST}
READ_IN_PLACE = {
    **FORMATS,
    "first-misaligned": Memory("first", offset=1),
    "last-misaligned": Memory("last", offset=4),
    "first-some-channels": Memory("first", gaps=((0, 40),)),
    "first-some-frames": Memory("first", gaps=((1, 24),)),
    "first-odd-strides": Memory("first", 3, ((1, 3), (0, 5))),
    "last-some-channels": Memory("last", gaps=((-1, 8),)),
    "last-odd-strides": Memory("last", 2, ((-1, 3), (0, 5))),
}
# `groupnorm` copies these, as their pixels are not evenly spaced.
UNEVEN = {"frame-major": Memory("frames"), "cropped": Memory("first", gaps=((-2, 8),))}
LAYOUTS = {
    **READ_IN_PLACE,
    **UNEVEN,
    "every-other-pixel": Memory("first", gaps=((-1, 1),)),
    "every-other-channel": Memory("last", gaps=((1, 1),)),
    "reversed": Memory("reversed"),
    "gaps-everywhere": Memory("first", gaps=((0, 1), (1, 1), (-2, 1), (-3, 1))),
}


class Call(NamedTuple):
    """`groupnorm` if it has groups, and otherwise `channel_rmsnorm`."""

    shape: tuple[int, ...]
    groups: int | None = None
    memory: Memory = FIRST
    dtype: torch.dtype = BF16
    activation: str | None = "silu"
    parameters: tuple[str, ...] = ("weight", "bias")
    parameter_dtype: torch.dtype | None = None
    options: tuple[tuple[str, object], ...] = ()

    @property
    def op(self):
        return nk.groupnorm if self.groups else nk.channel_rmsnorm

    def but(self, **changes):
        return self._replace(**changes)

    def arguments(self, device, mean=0.0, spread=1.0):
        """Each channel of each sample has a mean of its own, so that a wrong group shows."""
        centers = torch.randn(*self.shape[:2], *[1] * (len(self.shape) - 2))
        x = (torch.randn(self.shape) + centers) * spread + mean
        dtype = self.parameter_dtype or self.dtype
        return {
            "input": place(x.to(self.dtype).to(device), self.memory),
            **{n: place(randn(self.shape[1:2], dtype, device, 1.0, 0.5)) for n in self.parameters},
            **({"num_groups": self.groups} if self.groups else {}),
            "activation": self.activation,
            "eps": 1e-5,
            **dict(self.options),
        }


WAN = (("eps_on", "length"), ("eps", 1e-12), ("rounding", "narrow"))
# Between them these launch every kind of kernel.
KINDS = {
    "groups-as-rows": Call((3, 16, 2, 4, 6), 4),
    "groups-in-tiles": Call((3, 8, 3, 40, 72), 2),
    "groups-channels-last": Call((3, 24, 3, 20, 14), 4, LAST),
    "channels-as-columns": Call((3, 24, 3, 8, 14)),
    "channels-as-rows": Call((3, 24, 3, 8, 14), memory=LAST, options=WAN),
}


def incoming_like(x):
    """A gradient that follows the input, so that neither of its sums over a group cancels."""
    noise = randn(x.shape, torch.float32, x.device, mean=0.5)
    return (noise + x.detach().float().nan_to_num().clamp(-2, 2)).to(x.dtype)


def both_ways(function, arguments, incoming=None):
    """The result and every gradient. The incoming one defaults to the result."""
    leaves = with_leaves(arguments)
    out, tensors = function(**leaves), tensors_of(leaves)
    incoming = out.detach() if incoming is None else incoming
    found = torch.autograd.grad(out, list(tensors.values()), incoming)
    return {"out": out.detach(), **dict(zip(tensors, found))}
