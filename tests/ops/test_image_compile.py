"""Traced norms over channels give the eager results, and second derivatives are right."""

import pytest
import torch

from . import test_glue_compile
from .backward import with_leaves
from .cases import FP32, each, map_tensors, tensors_of
from .compare import assert_identical
from .formulas import in_fp64
from .image_bounds import assert_within_bounds, reference
from .images import FORMATS, LAST, LAYOUTS, WAN, Call, both_ways, incoming_like
from .test_glue_compile import compile_whole
from .test_tracers import TRACERS, assert_trace_has_eager_gradients, writing

fresh_compiler = test_glue_compile.fresh_compiler

CALLS = {"groupnorm": Call((2, 12, 3, 64), 4), "channel_rmsnorm": Call((2, 12, 3, 64), options=WAN)}


@each("call", CALLS)
def test_one_graph_each_way_serves_every_image(call, device):
    compiled = compile_whole(call.op, dynamic=True)
    for shape, stance in [(call.shape, "default"), ((5, 12, 7, 9), "fail_on_recompile")]:
        arguments = map_tensors(torch.clone, call.but(shape=shape).arguments(device))
        with torch.compiler.set_stance(stance):
            found = both_ways(compiled, arguments)
        assert_identical(found, both_ways(call.op, arguments), f"{shape}")


@each("call", CALLS)
def test_inductor_trains_on_channels_last(call, device):
    """Inductor checks the strides of each operator's results against those that were predicted."""
    if device.type == "cpu" and not call.groups:
        pytest.skip("its backward pass would take a C++ compiler many seconds")
    arguments = map_tensors(torch.clone, call.but(memory=LAST, dtype=FP32).arguments(device))
    incoming = incoming_like(arguments["input"])
    found = both_ways(compile_whole(call.op, "inductor"), arguments, incoming)
    assert_within_bounds(found, arguments, incoming, call)


@each("call", CALLS)
def test_a_compiled_write_into_a_view(call, device):
    def write(input, **others):
        call.op(input[1:], **others, out=input[1:])

    arguments = call.arguments(device)
    found, expected = (map_tensors(torch.clone, arguments) for _ in range(2))
    compile_whole(write)(**found)
    write(**expected)
    assert_identical(found["input"], expected["input"])


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*", "ignore::torch.jit.TracerWarning")
@each("call", CALLS)
@each("trace", {name: trace for name, trace in TRACERS.items() if name != "symbolic_trace"})
def test_a_trace_made_without_gradients_has_them_later(trace, call, device):
    assert_trace_has_eager_gradients(trace, call.op, call.arguments(device))


@each("call", CALLS)
def test_an_exported_write_has_the_eager_gradients(call, device):
    assert_trace_has_eager_gradients(TRACERS["export"], writing(call.op), call.arguments(device))


@each("call", CALLS)
def test_meta_tensors_predict_the_strides(call, device):
    for name, memory in LAYOUTS.items():
        real = call.but(shape=(2, 12, 3, 4, 5), memory=memory).arguments(device)
        meta = map_tensors(
            lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"), real
        )
        predicted, expected = both_ways(call.op, meta), both_ways(call.op, real)
        for field in expected if call.groups else ["out"]:
            assert predicted[field].stride() == expected[field].stride(), f"{field}, {name}"


@each("memory", FORMATS)
@each("call", {**CALLS, "mean-square": Call((2, 12, 3, 64))})
def test_second_derivatives(call, memory, device):
    def of_penalty(function, arguments):
        leaves = tensors_of(arguments := with_leaves(arguments))
        loss = function(**arguments).square().sum()
        first = torch.autograd.grad(loss, list(leaves.values()), create_graph=True)
        penalty = sum(gradient.square().mean() for gradient in first)
        return dict(zip(leaves, torch.autograd.grad(penalty, list(leaves.values()))))

    arguments = call.but(dtype=FP32, memory=memory).arguments(device)
    found = of_penalty(call.op, arguments)
    for name, exact in of_penalty(reference, in_fp64(arguments)).items():
        assert (found[name] - exact).norm() <= 1e-5 * exact.norm(), name
