"""A rotation, gate or modulation is one launch, on the current stream, after what came before."""

import functools

import pytest
import torch

from . import test_streams
from .backward import gradients, incoming_for
from .cases import each, map_tensors, tensors_of
from .compare import assert_identical
from .glue import EACH_OP, GLUE, both_ways, kernel_gradients
from .probes import allocated_bytes, capture, count_launches

SHAPES = [(2, 3, 4, 128), (2, 3, 2, 26), (2, 1, 1, 2304)]

late_copy = test_streams.late_copy


def trained(arguments):
    return [name for name in tensors_of(arguments) if name not in ("cos", "sin")]


@pytest.mark.kernels_ci
@each("case", GLUE)
def test_a_graph_replays_with_new_values(case, cuda):
    # A capture also fails if an op waits for the GPU.
    for shape, names in zip([*SHAPES, (2, 1, 1, 8200)], [trained, tensors_of] * 2):
        arguments = case.arguments(shape, cuda)
        run = functools.partial(both_ways, case.op, arguments, names(arguments))
        graph, captured = capture(run)
        for tensor in tensors_of(arguments).values():
            tensor.mul_(0.75).add_(0.125)
        graph.replay()
        assert_identical(captured, run(), f"{shape}")


@each("case", GLUE)
def test_one_launch_each_way_and_none_without_rows(case, cuda):
    for shape, launches in [((3, 11, 4, 128), 1), ((3, 11, 4, 26), 1), ((2, 0, 4, 128), 0)]:
        arguments = case.arguments(shape, cuda)
        assert count_launches(functools.partial(case.op, **arguments)) == launches, f"{shape}"
        incoming = incoming_for(case.op(**arguments))
        train = functools.partial(gradients, case.op, arguments, incoming, ["input"])
        assert count_launches(train) == 2 * launches, f"{shape}, with the backward pass"


@each("case", GLUE)
def test_a_slice_of_a_projection_is_read_where_it_lies(case, cuda):
    arguments = case.arguments((3, 11, 4, 128), cuda)
    arguments["input"] = arguments["input"].repeat(1, 1, 3, 1)[:, :, 4:8]
    call = functools.partial(case.op, **arguments, out=case.op(**arguments))
    assert allocated_bytes(call) == 0
    assert count_launches(call) == 1


@each("case", EACH_OP)
def test_a_side_stream_behind_a_slow_producer(case, cuda):
    arguments = case.arguments((3, 11, 4, 128), cuda)
    expected = both_ways(case.op, arguments, trained(arguments))
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        # The first round fills this stream's memory pool, which can wait for the GPU.
        for delay in (0, 5 * test_streams.DELAY_CYCLES):
            late = {**arguments, "input": torch.zeros_like(arguments["input"])}
            side.synchronize()
            torch.cuda._sleep(delay)
            late["input"].copy_(arguments["input"])
            assert_identical(both_ways(case.op, late, trained(late)), expected)


@each("case", GLUE)
def test_nothing_is_read_before_the_previous_kernel_ends(case, cuda, late_copy):
    def delay(tensor):
        values = tensor.clone()
        tensor.data.zero_()  # Through `data`, or autograd would refuse the changed tensor.
        late_copy(tensor, values)

    def forward_then_delay(tensor, **leaves):
        result = case.op(**leaves)
        delay(tensor)
        return result

    for shape in SHAPES:
        arguments = case.arguments(shape, cuda)
        result, names = case.op(**arguments), kernel_gradients(arguments)
        incoming = incoming_for(result)
        expected = gradients(case.op, arguments, incoming, names)
        for name, tensor in {**tensors_of(arguments), **incoming}.items():
            delay(tensor)
            assert_identical(case.op(**arguments), result, f"{shape}, late {name}")
            delayed = functools.partial(forward_then_delay, tensor)
            found = gradients(delayed, arguments, incoming, names)
            assert_identical(found, expected, f"{shape}, backward, late {name}")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each("case", EACH_OP)
def test_tensors_on_a_gpu_that_is_not_the_current_one(case, cuda):
    arguments = case.arguments(SHAPES[0], torch.device("cuda:0"))
    moved = map_tensors(lambda t: t.to("cuda:1"), arguments)
    with torch.cuda.device(0):
        found = both_ways(case.op, moved, trained(moved))
    assert {tensor.device.index for tensor in found.values()} == {1}
    assert_identical(found, both_ways(case.op, arguments, trained(arguments)))
