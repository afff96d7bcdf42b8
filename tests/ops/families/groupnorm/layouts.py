"""The ways in which images lie in memory."""

from __future__ import annotations

from typing import NamedTuple

# The dimensions as they lie in memory, the innermost first.
ORDERS = {
    "first": lambda rank: [*range(rank - 1, -1, -1)],
    "last": lambda rank: [1, *range(rank - 1, 1, -1), 0],
    "frames": lambda rank: [*range(rank - 1, 2, -1), 1, *range(2, min(rank, 3)), 0],
    "reversed": lambda rank: [*range(rank)],
}


class ImageLayout(NamedTuple):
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


FIRST, LAST = ImageLayout("first"), ImageLayout("last")
MEMORY_FORMATS = {"channels-first": FIRST, "channels-last": LAST}
IMAGES_READ_IN_PLACE = {
    **MEMORY_FORMATS,
    "first-misaligned": ImageLayout("first", offset=1),
    "last-misaligned": ImageLayout("last", offset=4),
    "first-some-channels": ImageLayout("first", gaps=((0, 40),)),
    "first-some-frames": ImageLayout("first", gaps=((1, 24),)),
    "first-odd-strides": ImageLayout("first", 3, ((1, 3), (0, 5))),
    "last-some-channels": ImageLayout("last", gaps=((-1, 8),)),
    "last-odd-strides": ImageLayout("last", 2, ((-1, 3), (0, 5))),
}
# `groupnorm` copies these, as their pixels are not evenly spaced.
UNEVEN = {"frame-major": ImageLayout("frames"), "cropped": ImageLayout("first", gaps=((-2, 8),))}
IMAGE_LAYOUTS = {
    **IMAGES_READ_IN_PLACE,
    **UNEVEN,
    "every-other-pixel": ImageLayout("first", gaps=((-1, 1),)),
    "every-other-channel": ImageLayout("last", gaps=((1, 1),)),
    "reversed": ImageLayout("reversed"),
    "gaps-everywhere": ImageLayout("first", gaps=((0, 1), (1, 1), (-2, 1), (-3, 1))),
}
