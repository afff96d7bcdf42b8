"""Traced rotations, gates and modulations give the eager bits, and their operators pass opcheck."""

import pytest
import torch

import normkern as nk

from .backward import gradients, incoming_for
from .cases import BF16, FORMATS, Case, each, map_tensors, randn, tensors_of
from .compare import assert_identical, assert_same_kind, named
from .glue import (
    ACROSS_HEADS,
    EACH_OP,
    GLUE,
    GPT_OSS,
    RMSNORM_ROPE,
    both_ways,
    by_sample,
    kernel_gradients,
)
from .placement import LAYOUTS, place
from .probes import OperatorCalls
from .test_tracers import TRACERS, assert_trace_has_eager_gradients, writing

# No two sizes are equal, or a trace would give them one symbol.
SHAPES = [(2, 5, 3, 64), (7, 11, 3, 64)]
QUANTIZED = Case(nk.act_and_mul_quant, BF16, **GPT_OSS.keywords, format=FORMATS["fp8-rows"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compile_whole(function, backend="aot_eager", **options):
    # A cached graph would hide a change to an op's fake or backward.
    if backend == "inductor":
        options["options"] = {"fx_graph_cache": False, "compile_threads": 1}
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@each("case", GLUE)
def test_one_graph_each_way_serves_every_batch(case, device):
    compiled = compile_whole(case.op, dynamic=True)
    for shape, stance in zip(SHAPES, ["default", "fail_on_recompile"]):
        arguments = case.arguments(shape, device)
        incoming = incoming_for(case.op(**arguments))
        expected = gradients(case.op, arguments, incoming)
        with torch.compiler.set_stance(stance):
            assert_identical(gradients(compiled, arguments, incoming), expected, f"{shape}")


@each("case", {**GLUE, "act_and_mul_quant": QUANTIZED})
def test_a_compiled_call_without_gradients(case, device):
    arguments = case.arguments(SHAPES[0], device)
    assert_identical(compile_whole(case.op)(**arguments), case.op(**arguments))


@each("case", {"per-head": RMSNORM_ROPE, "across-heads": ACROSS_HEADS})
def test_rows_that_are_too_wide_to_fuse_compile_too(case, device):
    def both_forms(**arguments):
        out = torch.empty_like(arguments["input"])
        return case.op(**arguments), case.op(**arguments, out=out)

    arguments = case.arguments((2, 1, 3, 8200), device)
    incoming = incoming_for(both_forms(**arguments))
    found = both_ways(compile_whole(both_forms), arguments, ["input"], incoming)
    assert_identical(found, both_ways(both_forms, arguments, ["input"], incoming))


def write_into_views(qkv, weight, cos, sin, joined):
    q, k, v = qkv.unflatten(-1, (3, 2, 64)).unbind(-3)
    nk.rmsnorm_rope(q, weight, cos, sin, out=q)
    nk.rope(k, cos, sin, pairing="adjacent_to_halves", out=k)
    nk.rmsnorm_rope(v, None, cos, sin, across_heads=True, out=joined[:, 2:])
    nk.act_and_mul(q, k, limit=1.0, out=v)
    turned = nk.rope(k.transpose(1, 2), cos[:, 0], sin[:, 0])
    return nk.act_and_mul(turned, gate="even", alpha=1.702)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_writes_into_views(backend, device):
    def run(function):
        torch.manual_seed(0)
        shapes = {"qkv": (3, 5, 384), "weight": (64,), "cos": (5, 1, 64), "sin": (5, 1, 64)}
        shapes["joined"] = (3, 7, 2, 64)
        tensors = {name: randn(shape, BF16, device) for name, shape in shapes.items()}
        return {"result": function(**tensors), **tensors}

    assert_identical(run(compile_whole(write_into_views, backend)), run(write_into_views))


def test_inductor_trains_on_heads_that_lie_after_the_tokens(device):
    """Inductor checks the strides of each operator's results against those that were predicted."""

    def attention_inputs(input, weight, cos, sin):
        q, k, _ = input.transpose(1, 2).chunk(3, 1)
        return nk.rmsnorm_rope(q, weight, cos, sin), nk.rope(k, cos, sin)

    shapes = {"input": (2, 5, 9, 64), "weight": (64,), "cos": (5, 64), "sin": (5, 64)}
    arguments = {name: randn(shape, BF16, device) for name, shape in shapes.items()}
    incoming = incoming_for(attention_inputs(**arguments))
    found, expected = (
        gradients(function, arguments, incoming, ["input"])
        for function in (compile_whole(attention_inputs, "inductor"), attention_inputs)
    )
    assert torch.equal(found["input"], expected["input"])


class Call(torch.nn.Module):
    def __init__(self, op, options):
        super().__init__()
        self.op, self.options = op, options

    def forward(self, tensors):
        return self.op(**tensors, **self.options)


@each("case", GLUE)
def test_an_exported_program_has_the_result_and_the_gradients(case, device):
    example, arguments = (case.arguments(shape, device) for shape in SHAPES)
    tensors = tensors_of(example)
    module = Call(case.op, {name: v for name, v in example.items() if name not in tensors})
    dynamic = dict.fromkeys(tensors)
    for name in by_sample(example):
        dynamic[name] = {d: torch.export.Dim.DYNAMIC for d in (0, 1) if tensors[name].shape[d] > 1}
    exported = torch.export.export(module, (tensors,), dynamic_shapes=(dynamic,)).module()
    found = both_ways(lambda **given: exported(given), tensors_of(arguments))
    assert_identical(found, both_ways(case.op, arguments))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*", "ignore::torch.jit.TracerWarning")
@each("case", EACH_OP)
@each("trace", TRACERS)
def test_a_trace_made_without_gradients_has_them_later(trace, case, device):
    assert_trace_has_eager_gradients(trace, case.op, case.arguments(SHAPES[0], device))


@each("case", {**EACH_OP, "across-heads": ACROSS_HEADS})
@each("trace", {name: TRACERS[name] for name in ("export", "make_fx")})
def test_a_traced_write_has_the_eager_gradients(trace, case, device):
    assert_trace_has_eager_gradients(trace, writing(case.op), case.arguments(SHAPES[0], device))


@each("case", GLUE)
def test_meta_tensors_predict_the_result_and_its_strides(case, device):
    real, meta = (case.arguments((2, 5, 3, 4, 64), where) for where in (device, "meta"))
    for name, layout in LAYOUTS.items():
        x = real["input"] = place(real["input"], layout)
        meta["input"] = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        predicted, expected = (both_ways(case.op, a, kernel_gradients(a)) for a in (meta, real))
        assert_same_kind(predicted, expected)
        for field, tensor in named(predicted).items():
            assert tensor.stride() == expected[field].stride(), f"{field}, {name}"


@each("case", {**EACH_OP, "across-heads": GLUE["rmsnorm_rope-across"]})
def test_opcheck_on_an_input_that_is_not_contiguous(case, device):
    arguments = case.arguments((2, 3, 2, 16), device)
    arguments["input"] = arguments["input"].transpose(0, 1).contiguous().transpose(0, 1)
    with OperatorCalls() as recorded:
        result = case.op(**arguments)
        case.op(**arguments, out=torch.empty_like(result))
        names = [name for name in tensors_of(arguments) if name not in ("cos", "sin")]
        gradients(case.op, arguments, {"out": result}, names)
    calls = dict(recorded.calls)
    assert len(calls) >= 3, "it has a new result, a given one, and a backward pass"
    for operator, values in calls.items():
        trains = not (operator._schema.is_mutable or "backward" in operator.name())
        # New values, because opcheck notices a write only where the write changes something.
        fresh = map_tensors(
            lambda t, trains=trains: torch.rand_like(t).requires_grad_(trains),
            dict(enumerate(values)),
        )
        torch.library.opcheck(operator.overloadpacket.default, tuple(fresh.values()))
