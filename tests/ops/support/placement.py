"""Puts tensors at chosen strides and offsets, among guard bytes that read as NaN."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch

from .compare import bits, named
from .tensors import map_tensors

GUARD_BYTE = 0xFF
GUARD_ELEMENTS = 256  # On each side. It keeps an offset of 0 aligned.


class Layout(NamedTuple):
    """`gaps[i]` elements are added to the stride of the i-th dimension, counted from the last."""

    offset: int = 0
    gaps: tuple[int, ...] = ()
    swapped: tuple[int, int] = (0, 0)  # Two dimensions, counted likewise, that change places.

    def strides(self, shape):
        order = list(reversed(range(len(shape))))
        a, b = self.swapped
        if max(a, b) < len(shape):
            order[a], order[b] = order[b], order[a]
        strides, extent = [0] * len(shape), 1
        for dim, gap in zip(order, (*self.gaps, *[0] * len(shape))):
            strides[dim] = extent + gap
            extent = strides[dim] * shape[dim]
        return strides, extent


DENSE = Layout()
READ_IN_PLACE = {
    "offset-1": Layout(offset=1),
    "offset-4": Layout(offset=4),
    "one-stride": Layout(gaps=(0, 24)),
    "odd-stride": Layout(gaps=(0, 3)),
    "two-strides": Layout(gaps=(0, 0, 40)),
    "three-strides": Layout(gaps=(0, 8, 16, 32)),
    "three-odd-strides": Layout(offset=2, gaps=(0, 1, 0, 5, 7)),
    "transposed-heads": Layout(swapped=(1, 2)),
}
MAY_BE_COPIED = {
    "four-strides": Layout(gaps=(0, 8, 8, 8, 8)),
    "transposed": Layout(swapped=(0, 1)),
    "every-other-column": Layout(gaps=(1,)),
}
LAYOUTS = {**READ_IN_PLACE, **MAY_BE_COPIED}


def _guarded(like, strides, extent, offset):
    size = (extent + 2 * GUARD_ELEMENTS + offset) * like.element_size()
    buffer = torch.full((size,), GUARD_BYTE, dtype=torch.uint8, device=like.device)
    return buffer.view(like.dtype).as_strided(like.shape, strides, GUARD_ELEMENTS + offset)


def dirty(like, layout=DENSE):
    """A tensor of guard bytes, for an op to fill."""
    return _guarded(like, *layout.strides(like.shape), layout.offset)


def dirty_quantized(like, offset=0):
    """A `Quantized` of guard bytes for a producer to fill, and its buffers by name."""
    given_scale = getattr(like.format, "scale", None)
    buffers = {
        name: _guarded(tensor, tensor.stride(), tensor.numel(), offset)
        for name, tensor in named(like).items()
        if tensor is not given_scale
    }
    return dataclasses.replace(like, **buffers), buffers


def place(tensor, layout=DENSE):
    return dirty(tensor, layout).copy_(tensor)


def overwritten_guards(tensor):
    """A mask over the whole buffer that `tensor` lies in."""
    view = bits(tensor)
    whole = view.new_empty(0).set_(view.untyped_storage()).clone()
    guard = -1 if view.dtype.is_signed else GUARD_BYTE
    whole.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(guard)
    return whole != guard


def assert_guards_intact(tensors, where=""):
    """Nothing around these tensors, or between their rows, has been written."""
    __tracebackhide__ = True
    counts = [overwritten_guards(tensor).sum() for tensor in tensors.values()]
    for name, count in zip(tensors, torch.stack(counts).tolist()):
        assert count == 0, f"{where}: {count} elements outside {name} were overwritten"


def place_all(tensors, layout):
    return map_tensors(lambda tensor: place(tensor, layout), tensors)
