"""Drawn calls of the norms over channels lie within their bounds."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from .cases import DTYPES, FP32, PLANS
from .image_bounds import check
from .images import LAYOUTS, Call
from .test_channel_rmsnorm import FORMS

MOST_ELEMENTS = {"cpu": 2**13, "cuda": 2**20}
layouts = st.sampled_from(list(LAYOUTS.values()))


def sizes(most):
    """Often whole chunks, which take the kernels' vector paths."""
    any_size = st.integers(1, max(most, 1))
    return any_size | any_size.map(lambda size: size // 8 * 8 or size)


@st.composite
def calls(draw, has_groups, most_elements):
    groups = draw(st.sampled_from([1, 2, 3, 8, 32])) if has_groups else None
    shape = [draw(st.integers(1, 3)), (groups or 1) * draw(sizes(40 if groups else 1100))]
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(sizes(min(most_elements // math.prod(shape), 3000))))
    dtype = draw(st.sampled_from(list(DTYPES.values())))
    return Call(
        tuple(shape),
        groups,
        draw(layouts),
        dtype,
        draw(st.sampled_from([None, "silu"])),
        draw(st.sampled_from([("weight", "bias"), ("weight",), ("bias",), ()])),
        draw(st.sampled_from([dtype, FP32])),
        () if groups else draw(st.sampled_from(list(FORMS.values()))),
    )


@pytest.mark.parametrize("has_groups", [True, False], ids=["groupnorm", "channel_rmsnorm"])
def test_drawn_calls(has_groups, device, use_plan, pytestconfig):
    @settings(
        max_examples=max(pytestconfig.getoption("cases") // 4, 1),
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        calls(has_groups, MOST_ELEMENTS[device.type]),
        st.none() | layouts,
        st.sampled_from([0.0, 30.0]),
        st.sampled_from(list(PLANS)),
    )
    def run(call, gradient_memory, mean, plan):
        torch.manual_seed(0)
        use_plan(plan)
        check(call, device, gradient_memory, mean=mean)

    run()
