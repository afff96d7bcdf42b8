"""Drawn calls of the norms over channels."""

from __future__ import annotations

import dataclasses
import functools
import math

import torch
from hypothesis import strategies as st

from ops.drawn.draws import Draws
from ops.support.shapes import PLANS
from ops.support.tensors import DTYPES, FP32

from .bounds import check_bounds
from .cases import FORMS, ImageCase
from .layouts import IMAGE_LAYOUTS, ImageLayout

MOST_ELEMENTS = {"cpu": 2**13, "cuda": 2**20}
layouts = st.sampled_from(list(IMAGE_LAYOUTS.values()))


@dataclasses.dataclass
class DrawnImages:
    case: ImageCase
    gradient_memory: ImageLayout | None
    mean: float
    plan: str
    seed: int = 0


def sizes(most):
    """Often whole chunks, which take the kernels' vector paths."""
    any_size = st.integers(1, max(most, 1))
    return any_size | any_size.map(lambda size: size // 8 * 8 or size)


@st.composite
def image_cases(draw, has_groups, most_elements):
    groups = draw(st.sampled_from([1, 2, 3, 8, 32])) if has_groups else None
    shape = [draw(st.integers(1, 3)), (groups or 1) * draw(sizes(40 if groups else 1100))]
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(sizes(min(most_elements // math.prod(shape), 3000))))
    dtype = draw(st.sampled_from(list(DTYPES.values())))
    return ImageCase(
        tuple(shape),
        groups,
        draw(layouts),
        dtype,
        draw(st.sampled_from([None, "silu"])),
        draw(st.sampled_from([("weight", "bias"), ("weight",), ("bias",), ()])),
        draw(st.sampled_from([dtype, FP32])),
        () if groups else draw(st.sampled_from(list(FORMS.values()))),
    )


def check_images(call, device):
    torch.manual_seed(call.seed)
    check_bounds(call.case, device, call.gradient_memory, mean=call.mean)


def image_calls(has_groups, device):
    return st.builds(
        DrawnImages,
        image_cases(has_groups, MOST_ELEMENTS[device.type]),
        st.none() | layouts,
        st.sampled_from([0.0, 30.0]),
        st.sampled_from(list(PLANS)),
    )


DRAWS = {
    name: Draws(functools.partial(image_calls, has_groups), check_images, shards=1, share=0.25)
    for name, has_groups in [("groupnorm", True), ("channel_rmsnorm", False)]
}
