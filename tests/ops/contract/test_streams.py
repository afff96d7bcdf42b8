"""Ops run on their tensors' GPU and its current stream, after whatever came before them."""

import functools

import pytest
import torch

from ops.registry import EACH_KERNEL, EACH_OP, differentiable
from ops.support.backward import both_ways, gradients, with_incoming
from ops.support.case import Promise, distinct
from ops.support.compare import assert_identical, named
from ops.support.late_copy import DELAY_CYCLES
from ops.support.marks import each
from ops.support.probes import capture
from ops.support.quantized import weight_parts, with_options_on
from ops.support.tensors import floats_of, map_tensors, tensors_of


def everything_read(arguments):
    """The tensor arguments, and the format's scale if it has one."""
    scale = getattr(arguments.get("format"), "scale", None)
    return tensors_of({**arguments, "format.scale": scale})


def change(tensor):
    if tensor.is_floating_point():
        tensor.mul_(0.75).add_(0.125)
    else:
        tensor.copy_(tensor.flip(0, -1))


def write_late(tensor, late_copy):
    values = tensor.clone()
    tensor.data.zero_()  # Through `data`, or autograd would refuse the changed tensor.
    late_copy(tensor, values)


@pytest.mark.kernels_ci
@each("case", EACH_KERNEL)
def test_a_graph_replays_with_new_values(case, cuda):
    # A capture also fails if an op waits for the GPU.
    for shape in case.shapes.launches:
        arguments = case.arguments(shape, cuda)
        subsets = distinct(case.trained(arguments), floats_of(arguments) if case.formula else [])
        for names in [[]] if Promise.CAPTURED_BACKWARD in case.exemptions else subsets:
            run = functools.partial(both_ways, case.op, arguments, names)
            graph, captured = capture(run)
            for tensor in everything_read(arguments).values():
                change(tensor)
            graph.replay()
            assert_identical(captured, run(), f"{shape}, gradients of {names}")


def test_a_side_stream_behind_a_slow_producer(cuda):
    for name, case in EACH_KERNEL.items():
        arguments = case.arguments(case.shapes.several_blocks, cuda)
        names = case.trained(arguments)
        expected = both_ways(case.op, arguments, names)
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            # The first round fills this stream's memory pool, which can wait for the GPU.
            for delay in (0, 5 * DELAY_CYCLES):
                late = {**arguments, "input": torch.zeros_like(arguments["input"])}
                side.synchronize()
                torch.cuda._sleep(delay)
                late["input"].copy_(arguments["input"])
                assert_identical(both_ways(case.op, late, names), expected, name)


@each("case", EACH_KERNEL)
def test_nothing_is_read_before_the_previous_kernel_ends(case, cuda, late_copy):
    for shape in case.shapes.launches:
        arguments = case.arguments(shape, cuda)
        expected = map_tensors(torch.clone, named(case.op(**arguments)))
        for name, tensor in {**everything_read(arguments), **weight_parts(arguments)}.items():
            write_late(tensor, late_copy)
            assert_identical(case.op(**arguments), expected, f"{shape}, late {name}")


@each("case", EACH_OP)
def test_rows_that_are_fetched_ahead_are_not_stale(case, cuda, late_copy):
    # More rows than a GPU holds at once, so the first blocks fetch later rows before they wait.
    arguments = case.arguments(case.shapes.fetched_ahead, cuda)
    expected = case.op(**arguments)
    write_late(arguments["input"], late_copy)
    assert_identical(case.op(**arguments), expected)


@each("case", differentiable(EACH_KERNEL))
def test_backward_reads_nothing_before_the_previous_kernel_ends(case, cuda, late_copy):
    def forward_then_delay(tensor, **leaves):
        result = case.op(**leaves)
        write_late(tensor, late_copy)
        return result

    for shape in dict.fromkeys([case.shapes.several_blocks, *case.shapes.launches[:3]]):
        arguments, incoming = with_incoming(case, shape, cuda)
        # With the rows' gradients alone, none of PyTorch's kernels comes between and waits.
        for names in distinct(case.trained(arguments), case.row_operands()):
            expected = gradients(case.op, arguments, incoming, names)
            for name, tensor in {**tensors_of(arguments), **incoming}.items():
                delayed = functools.partial(forward_then_delay, tensor)
                found = gradients(delayed, arguments, incoming, names)
                assert_identical(found, expected, f"{shape}, gradients of {names}, late {name}")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_the_current_one(cuda):
    for where, case in EACH_KERNEL.items():
        arguments = case.arguments(case.shapes.several_blocks, torch.device("cuda:0"))
        moved, names = map_tensors(lambda t: t.to("cuda:1"), arguments), case.trained(arguments)
        moved = with_options_on("cuda:1", moved)
        with torch.cuda.device(0):
            found = both_ways(case.op, moved, names)
            assert torch.cuda.current_device() == 0, where
        assert {tensor.device.index for tensor in found.values()} == {1}, where
        assert_identical(found, both_ways(case.op, arguments, names), where)
        for name in tensors_of(arguments).keys() - {"input"}:
            with pytest.raises(ValueError, match=name):
                case.op(**{**moved, name: arguments[name]})
