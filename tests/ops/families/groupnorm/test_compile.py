"""Compiled norms over channels, on channels-last tensors and on views."""

import pytest
import torch

from ops.support.backward import training_step
from ops.support.compare import assert_identical
from ops.support.marks import each
from ops.support.tensors import FP32, map_tensors
from ops.support.tracing import compile_whole

from .bounds import assert_near_reference, incoming_like
from .cases import WAN, ImageCase
from .layouts import LAST

CASES = {
    "groupnorm": ImageCase((2, 12, 3, 64), 4),
    "channel_rmsnorm": ImageCase((2, 12, 3, 64), options=WAN),
}


@each("case", CASES)
def test_inductor_trains_on_channels_last(case, device):
    """Inductor checks the strides of each operator's results against those that were predicted."""
    if device.type == "cpu" and not case.groups:
        pytest.skip("its backward pass would take a C++ compiler many seconds")
    arguments = map_tensors(torch.clone, case.but(memory=LAST, dtype=FP32).example(device))
    incoming = incoming_like(arguments["input"])
    found = training_step(compile_whole(case.op, "inductor"), arguments, incoming)
    assert_near_reference(found, arguments, incoming, case)


@each("case", CASES)
def test_a_compiled_write_into_a_view(case, device):
    def write(input, **others):
        case.op(input[1:], **others, out=input[1:])

    arguments = case.example(device)
    found, expected = (map_tensors(torch.clone, arguments) for _ in range(2))
    compile_whole(write)(**found)
    write(**expected)
    assert_identical(found["input"], expected["input"])
