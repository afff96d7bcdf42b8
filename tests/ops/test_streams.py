"""Ops run on their tensors' GPU and its current stream, after whatever came before them."""

import functools
import itertools

import pytest
import torch

import normkern as nk

from .backward import gradients, incoming_for
from .cases import (
    ADD_LAYERNORM,
    DIFFERENTIABLE,
    FORMATS,
    KINDS_OF_WIDTH,
    OPS,
    PER_SAMPLE,
    QUANTIZE,
    RMSNORM_QUANT,
    ROW_PADDED_FORMATS,
    SWIZZLED_FORMATS,
    each,
    map_tensors,
    tensors_of,
    widths_for,
)
from .compare import assert_identical, bits, named
from .placement import GUARD_BYTE, dirty_quantized
from .probes import capture

CASES = {
    **OPS,
    "add_layernorm": ADD_LAYERNORM.but(input_scale=PER_SAMPLE),
    "quantize-static": QUANTIZE.but(format=FORMATS["fp8-static"]),
    "rmsnorm_quant-static": RMSNORM_QUANT.but(format=FORMATS["nvfp4-static"]),
}
DELAY_CYCLES = 2_000_000  # About a millisecond: far longer than the host takes to launch an op.

LATE_COPY = f"""
extern "C" __global__ void late_copy(unsigned char* to, const unsigned char* from, int bytes) {{
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
  for (long long start = clock64(); clock64() - start < {DELAY_CYCLES};) {{}}
  for (int i = threadIdx.x; i < bytes; i += blockDim.x) to[i] = from[i];
}}
"""


def everything_read(arguments):
    """The tensor arguments, and the format's scale if it has one."""
    return tensors_of({**arguments, "scale": getattr(arguments.get("format"), "scale", None)})


def forward_and_backward(case, arguments):
    result = named(case.op(**arguments))
    if case.formula is None:
        return result
    return {**result, **gradients(case.op, arguments, incoming=result)}


@pytest.mark.kernels_ci
@each("case", CASES)
def test_a_graph_replays_with_new_values(case, cuda):
    # A capture also fails if an op waits for the GPU.
    for width in KINDS_OF_WIDTH:
        arguments = case.arguments((2, 2, width), cuda)
        graph, captured = capture(functools.partial(forward_and_backward, case, arguments))
        for tensor in everything_read(arguments).values():
            tensor.mul_(0.75).add_(0.125)
        graph.replay()
        assert_identical(captured, forward_and_backward(case, arguments), f"width {width}")


@each("format", {**SWIZZLED_FORMATS, **ROW_PADDED_FORMATS})
def test_every_replay_zeroes_the_padding(format, cuda):
    for shape in itertools.product((1, 33, 129), widths_for(format, (48, 5472))):
        arguments = RMSNORM_QUANT.but(format=format).arguments(shape, cuda)
        expected = nk.rmsnorm_quant(**arguments)
        out, buffers = dirty_quantized(expected)
        graph, _ = capture(functools.partial(nk.rmsnorm_quant, **arguments, out=out))
        for replay in range(2):
            for buffer in buffers.values():
                bits(buffer).fill_(0x7F)
            graph.replay()
            assert_identical(out, expected, f"shape {shape}, replay {replay}")


@each("case", OPS)
def test_a_side_stream_behind_a_slow_producer(case, cuda):
    arguments = case.arguments((33, 2304), cuda)
    expected = forward_and_backward(case, arguments)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        # The first round fills this stream's memory pool, which can wait for the GPU.
        for delay in (0, 5 * DELAY_CYCLES):
            late = {**arguments, "input": torch.zeros_like(arguments["input"])}
            side.synchronize()
            torch.cuda._sleep(delay)
            late["input"].copy_(arguments["input"])
            assert_identical(forward_and_backward(case, late), expected)


@pytest.fixture(scope="module")
def late_copy():
    """A copy that lets the next kernel start at once, and only then takes its time to write."""
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("dependent launch needs sm_90")
    kernel = torch.cuda._compile_kernel(LATE_COPY, "late_copy")
    return lambda to, source: kernel((1, 1, 1), (1024, 1, 1), [to, source, to.nbytes])


@each("case", CASES)
def test_nothing_is_read_before_the_previous_kernel_ends(case, cuda, late_copy):
    for width in KINDS_OF_WIDTH:
        arguments = case.arguments((2, 1, width), cuda)
        expected = map_tensors(torch.clone, named(case.op(**arguments)))
        for name, tensor in everything_read(arguments).items():
            values = tensor.clone()
            tensor.zero_()
            late_copy(tensor, values)
            assert_identical(case.op(**arguments), expected, f"width {width}, late {name}")


@each("case", OPS)
def test_rows_that_are_fetched_ahead_are_not_stale(case, cuda, late_copy):
    # More rows than a GPU holds at once, so the first blocks fetch later rows before they wait.
    arguments = case.arguments((4097, 4096), cuda)
    expected = case.op(**arguments)
    values = arguments["input"].clone()
    arguments["input"].zero_()
    late_copy(arguments["input"], values)
    assert_identical(case.op(**arguments), expected)


@each("case", DIFFERENTIABLE)
def test_backward_reads_nothing_before_the_previous_kernel_ends(case, cuda, late_copy):
    def forward_then_delay(tensor, **leaves):
        result = case.op(**leaves)
        values = tensor.clone()
        tensor.data.zero_()  # Through `data`, or autograd would refuse the changed tensor.
        late_copy(tensor, values)
        return result

    arguments = case.arguments((33, 2304), cuda)
    incoming = incoming_for(case.op(**arguments))
    expected = gradients(case.op, arguments, incoming)
    for name, tensor in {**tensors_of(arguments), **incoming}.items():
        found = gradients(functools.partial(forward_then_delay, tensor), arguments, incoming)
        assert_identical(found, expected, f"late {name}")


@each("format", {**SWIZZLED_FORMATS, **ROW_PADDED_FORMATS})
def test_no_padding_is_written_before_the_previous_kernel_ends(format, cuda, late_copy):
    arguments = RMSNORM_QUANT.but(format=format).arguments((33, 384), cuda)
    expected = nk.rmsnorm_quant(**arguments)
    out, buffers = dirty_quantized(expected)
    for name, buffer in buffers.items():
        late_copy(buffer, torch.full((buffer.nbytes,), GUARD_BYTE, dtype=torch.uint8, device=cuda))
        assert_identical(nk.rmsnorm_quant(**arguments, out=out), expected, f"late {name}")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each("case", OPS)
def test_tensors_on_a_gpu_that_is_not_the_current_one(case, cuda):
    arguments = case.arguments((33, 2304), torch.device("cuda:0"))
    moved = map_tensors(lambda t: t.to("cuda:1"), arguments)
    with torch.cuda.device(0):
        found = forward_and_backward(case, moved)
        assert torch.cuda.current_device() == 0
    assert {tensor.device.index for tensor in found.values()} == {1}
    assert_identical(found, forward_and_backward(case, arguments))
    for name in tensors_of(arguments).keys() - {"input"}:
        with pytest.raises(ValueError, match=name):
            case.op(**{**moved, name: arguments[name]})
