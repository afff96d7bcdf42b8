"""How many kernels a call launches, counted as the nodes of its CUDA graph."""

import functools

import torch

from ops.registry import EACH_KERNEL, differentiable, having, taking
from ops.support.backward import gradients, with_incoming
from ops.support.case import Promise, distinct
from ops.support.marks import each
from ops.support.probes import allocated_bytes, count_launches

CASES = having(Promise.ONE_LAUNCH, EACH_KERNEL)
WIDEST_IN_ONE_BACKWARD_LAUNCH = 4096  # Wider rows may be read twice.


def shapes_and_launches(case):
    return [*((shape, 1) for shape in case.shapes.one_launch), (case.shapes.empty[-1], 0)]


@each("case", CASES)
def test_an_op_is_one_launch_and_none_without_rows(case, cuda):
    for shape, launches in shapes_and_launches(case):
        call = functools.partial(case.op, **case.arguments(shape, cuda))
        assert count_launches(call) == launches, f"{shape}"


@each("case", having(Promise.ONE_BACKWARD_LAUNCH, differentiable(CASES)))
def test_frozen_parameters_leave_one_launch_each_way(case, cuda):
    for shape, launches in shapes_and_launches(case):
        if shape[-1] <= WIDEST_IN_ONE_BACKWARD_LAUNCH:
            arguments, incoming = with_incoming(case, shape, cuda)
            for names in distinct(["input"], case.row_operands()):
                train = functools.partial(gradients, case.op, arguments, incoming, names)
                assert count_launches(train) == 2 * launches, f"{shape}, gradients of {names}"


@each("case", taking("out", differentiable(CASES)))
def test_a_slice_of_a_projection_is_read_without_a_copy(case, cuda):
    arguments = case.arguments(case.shapes.one_launch[0], cuda)
    arguments["input"] = torch.cat([arguments["input"]] * 3, -2).chunk(3, -2)[1]
    call = functools.partial(case.op, **arguments, out=case.op(**arguments))
    assert allocated_bytes(call) == 0
    assert count_launches(call) == 1
