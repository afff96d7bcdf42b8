"""How many kernels a call launches, counted as the nodes of its CUDA graph."""

import functools

from .backward import gradients, incoming_for
from .cases import ALL_FORMATS, BROADCASTS, DIFFERENTIABLE, OPS, PRODUCERS, each
from .probes import count_launches


@each("case", {**OPS, **BROADCASTS})
def test_an_op_is_one_launch_and_none_without_rows(case, cuda):
    for shape, launches in [((3, 11, 4096), 1), ((2, 1, 65_536), 1), ((2, 0, 4096), 0)]:
        call = functools.partial(case.op, **case.arguments(shape, cuda))
        assert count_launches(call) == launches, f"shape {shape}"


@each("format", ALL_FORMATS)
def test_scales_and_padding_take_no_launch_of_their_own(format, cuda):
    for name, case in PRODUCERS.items():
        call = functools.partial(case.op, **case.but(format=format).arguments((33, 384), cuda))
        assert count_launches(call) == 1, name


@each("case", DIFFERENTIABLE)
def test_frozen_weights_leave_one_launch_each_way(case, cuda):
    arguments = case.arguments((33, 4096), cuda)
    incoming = incoming_for(case.op(**arguments))
    assert count_launches(lambda: gradients(case.op, arguments, incoming, case.row_operands())) == 2
