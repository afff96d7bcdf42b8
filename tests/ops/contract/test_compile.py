"""torch.compile, torch.export and meta tensors: a traced op gives the eager one's bits."""

import torch

from ops.registry import EACH_KERNEL, EACH_KERNEL_AND_FORMAT, EACH_OPTION
from ops.support.backward import both_ways, gradients, incoming_for
from ops.support.compare import assert_identical, assert_same_kind, named
from ops.support.marks import each
from ops.support.placement import place
from ops.support.quantized import with_options_on
from ops.support.tensors import floats_of, map_tensors, tensors_of
from ops.support.tracing import KeywordCall, compile_whole

STANCES = ["default", "fail_on_recompile"]
EXPORTED_FORMATS = ("quantize-nvfp4-static", "quantize-mxfp4-swizzled")


def traced_call(case, shape, device):
    """Arguments that are no views, whose bases dynamo would guard, and incoming gradients."""
    arguments = map_tensors(torch.clone, case.arguments(shape, device))
    if not case.formula:
        return arguments, None
    # In the result's layout, or a compiled backward pass would copy them and sum in another order.
    result = named(case.op(**arguments))
    incoming = {n: torch.empty_like(result[n]).copy_(t) for n, t in incoming_for(result).items()}
    return arguments, incoming


@each("case", EACH_KERNEL_AND_FORMAT)
def test_one_graph_each_way_serves_every_shape(case, device):
    compiled, names = compile_whole(case.op, dynamic=True), None if case.formula else []
    for shape, stance in zip(case.shapes.traced, STANCES):
        arguments, incoming = traced_call(case, shape, device)
        expected = both_ways(case.op, arguments, names, incoming)
        with torch.compiler.set_stance(stance):
            found = both_ways(compiled, arguments, names, incoming)
        assert_identical(found, expected, f"{shape}")


@each("case", {**EACH_KERNEL, **{name: EACH_OPTION[name] for name in EXPORTED_FORMATS}})
def test_an_exported_program_takes_other_shapes_and_has_the_gradients(case, device):
    first, second = map(list, case.shapes.traced)
    second[case.row_dim] = first[case.row_dim]
    example, _ = traced_call(case, first, device)
    arguments, incoming = traced_call(case, second, device)
    dynamic = {
        name: {
            dim: torch.export.Dim.DYNAMIC
            for dim, size in enumerate(tensor.shape)
            if size != arguments[name].shape[dim]
        }
        for name, tensor in tensors_of(example).items()
    }
    module, names = KeywordCall(case.op, example), None if case.formula else []
    program = torch.export.export(
        module, (tensors_of(example),), dynamic_shapes=(dynamic,)
    ).module()
    found = both_ways(lambda **given: program(given), tensors_of(arguments), names, incoming)
    assert_identical(found, both_ways(case.op, arguments, names, incoming))


def on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def assert_predicted(case, real, names, where=""):
    __tracebackhide__ = True
    meta = with_options_on("meta", map_tensors(on_meta, real))
    predicted, expected = (both_ways(case.op, arguments, names) for arguments in (meta, real))
    assert_same_kind(predicted, expected, where)
    for name, tensor in predicted.items():
        assert tensor.is_meta and tensor.stride() == expected[name].stride(), f"{name}, {where}"


@each("case", EACH_OPTION)
def test_meta_tensors_predict_the_result_the_gradients_and_their_strides(case, device):
    real = case.arguments(case.shapes.traced[0], device)
    assert_predicted(case, real, names=[])
    if case.formula:
        meta = with_options_on("meta", map_tensors(on_meta, real))
        assert_same_kind(gradients(case.op, meta, named(case.op(**meta))), floats_of(real))
    real = case.arguments(case.shapes.strided[-1], device)
    for name, layout in case.layouts.items():
        real["input"] = place(real["input"], layout)
        assert_predicted(case, real, case.stable_gradients(), name)
