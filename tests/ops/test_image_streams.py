"""The norms over channels run on the current stream, after whatever came before them."""

import functools

import pytest
import torch

from . import test_streams
from .backward import gradients
from .cases import each, map_tensors, tensors_of
from .compare import assert_identical
from .images import KINDS, both_ways
from .probes import capture

late_copy = test_streams.late_copy


@each("call", KINDS)
def test_a_graph_replays_with_new_values(call, cuda):
    arguments = call.arguments(cuda)
    run = functools.partial(both_ways, call.op, arguments)
    graph, captured = capture(run)
    for tensor in tensors_of(arguments).values():
        tensor.mul_(0.75).add_(0.125)
    graph.replay()
    assert_identical(captured, run())


@each("call", KINDS)
def test_a_side_stream_behind_a_slow_producer(call, cuda):
    arguments = call.arguments(cuda)
    expected = both_ways(call.op, arguments)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        # The first round fills this stream's memory pool, which can wait for the GPU.
        for delay in (0, 5 * test_streams.DELAY_CYCLES):
            late = {**arguments, "input": torch.zeros_like(arguments["input"])}
            side.synchronize()
            torch.cuda._sleep(delay)
            late["input"].copy_(arguments["input"])
            assert_identical(both_ways(call.op, late), expected)


@each("call", KINDS)
def test_nothing_is_read_before_the_previous_kernel_ends(call, cuda, late_copy):
    def delay(tensor):
        values = tensor.clone()
        tensor.data.zero_()  # Through `data`, or autograd would refuse the changed tensor.
        late_copy(tensor, values)

    def forward_then_delay(tensor, **leaves):
        result = call.op(**leaves)
        delay(tensor)
        return result

    arguments = call.arguments(cuda)
    result = call.op(**arguments)
    incoming = {"out": result.clone()}
    expected = gradients(call.op, arguments, incoming)
    for name, tensor in {**tensors_of(arguments), **incoming}.items():
        delay(tensor)
        assert_identical(call.op(**arguments), result, f"late {name}")
        found = gradients(functools.partial(forward_then_delay, tensor), arguments, incoming)
        assert_identical(found, expected, f"backward, late {name}")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each("call", KINDS)
def test_tensors_on_a_gpu_that_is_not_the_current_one(call, cuda):
    arguments = call.arguments(torch.device("cuda:0"))
    with torch.cuda.device(0):
        found = both_ways(call.op, map_tensors(lambda t: t.to("cuda:1"), arguments))
    assert {tensor.device.index for tensor in found.values()} == {1}
    assert_identical(found, both_ways(call.op, arguments))
