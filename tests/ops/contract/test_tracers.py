"""No tracer or transform loses a gradient: each gives the eager one, or raises."""

import pytest
import torch
from torch._dynamo import compiled_autograd

from ops.registry import EACH_OP, differentiable
from ops.support.backward import gradients, incoming_for, with_leaves
from ops.support.case import Promise
from ops.support.compare import assert_identical
from ops.support.marks import each
from ops.support.tensors import FP32, tensors_of
from ops.support.tracing import (
    TRACERS,
    SkipBlock,
    assert_trace_has_eager_gradients,
    decomposed,
    exported,
    writing,
)

CASES = differentiable(EACH_OP)
WRITING = {name: case for name, case in CASES.items() if case.targets()}
TRACES = {
    f"{name}-{tracer}": (case, trace)
    for name, case in CASES.items()
    for tracer, trace in TRACERS.items()
    if tracer != "symbolic_trace" or Promise.SYMBOLIC_TRACE not in case.exemptions
}


def tiny(case, device):
    return case.arguments(case.shapes.routes[0], device)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(("case", "trace"), TRACES.values(), ids=TRACES)
def test_a_trace_made_without_gradients_has_them_later(case, trace, device):
    assert_trace_has_eager_gradients(trace, case.op, tiny(case, device))


@each("case", CASES)
def test_an_export_made_with_gradients_keeps_them(case, device):
    assert_trace_has_eager_gradients(exported, case.op, with_leaves(tiny(case, device)))


@each("case", {name: CASES[name] for name in ("layernorm", "add_rmsnorm", "silu_and_mul")})
def test_compiled_autograd_traces_the_backward_pass(case, device):
    arguments = tiny(case, device)
    incoming = incoming_for(case.op(**arguments))
    expected = gradients(case.op, arguments, incoming)
    torch.compiler.reset()
    with compiled_autograd._enable(torch.compile(backend="aot_eager")):
        assert_identical(gradients(case.op, arguments, incoming), expected)


@each("case", WRITING)
@each("trace", {name: TRACERS[name] for name in ("export", "make_fx")})
def test_a_traced_write_has_the_eager_gradients(trace, case, device):
    assert_trace_has_eager_gradients(trace, writing(case.op), tiny(case, device))


@each("case", {name: CASES[name] for name in ("layernorm", "add_rmsnorm")})
def test_a_functionalised_write_has_the_eager_gradients_or_raises(case, device):
    try:
        assert_trace_has_eager_gradients(decomposed, writing(case.op), tiny(case, device))
    except RuntimeError as error:
        assert "autograd" in str(error).lower()


def through_vmap(function, x):
    leaf = x.detach().requires_grad_()
    torch.vmap(function)(leaf[None]).sum().backward()
    return leaf.grad


def through_functionalize(function, x):
    leaf = x.detach().requires_grad_()
    torch.func.functionalize(function)(leaf).sum().backward()
    return leaf.grad


def through_dual_tensors(function, x):
    def along(direction):
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x, direction.view_as(x))
            return torch.autograd.forward_ad.unpack_dual(function(dual).sum()).tangent

    return torch.stack([along(row) for row in torch.eye(x.numel(), device=x.device)]).view_as(x)


TRANSFORMS = {
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
    "jacrev": lambda function, x: torch.func.jacrev(lambda x: function(x).sum())(x),
    "jacfwd": lambda function, x: torch.func.jacfwd(lambda x: function(x).sum())(x),
    "grad-of-vmap": lambda function, x: torch.func.grad(
        lambda x: torch.vmap(function)(x[None]).sum()
    )(x),
    "vmap": through_vmap,
    "functionalize": through_functionalize,
    "dual-tensors": through_dual_tensors,
}


def assert_eager_gradient_or_error(transform, op, arguments):
    block, (x, *others) = SkipBlock(op, arguments), tensors_of(arguments).values()

    def function(input):
        return block(input, *others)

    leaf = x.detach().requires_grad_()
    function(leaf).sum().backward()
    try:
        found = transform(function, x)
    except RuntimeError as error:
        assert "normkern" in str(error)
    else:
        torch.testing.assert_close(found, leaf.grad)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@each("case", CASES)
@each("transform", TRANSFORMS)
def test_a_transform_gives_the_eager_gradient_or_raises(transform, case, device):
    arguments = tiny(case.but(dtype=FP32), device)
    assert_eager_gradient_or_error(transform, case.op, arguments)
    if case.targets():
        assert_eager_gradient_or_error(transform, writing(case.op), arguments)
