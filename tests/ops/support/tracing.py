"""Compiles and traces ops, and compares a trace's gradients with the eager ones."""

from __future__ import annotations

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from .backward import gradients, incoming_for
from .compare import assert_identical, named
from .tensors import floats_of, map_tensors, tensors_of


def compile_whole(function, backend="aot_eager", **options):
    torch.compiler.reset()
    # A cached graph would hide a change to an op's fake or backward, and a pool of compile
    # workers takes longer to start than these graphs take to build.
    if backend == "inductor":
        options["options"] = {"fx_graph_cache": False, "compile_threads": 1}
    return torch.compile(function, fullgraph=True, backend=backend, **options)


class KeywordCall(torch.nn.Module):
    """An op with its options fixed, which takes its tensors as a dict."""

    def __init__(self, op, arguments):
        super().__init__()
        self.op = op
        self.options = {k: v for k, v in arguments.items() if not isinstance(v, torch.Tensor)}

    def forward(self, tensors):
        return self.op(**tensors, **self.options)


class PositionalCall(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


class SkipBlock(torch.nn.Module):
    """An op beside a skip connection, through which a lost term still leaves some gradient."""

    def __init__(self, op, arguments):
        super().__init__()
        self.op, self.names = op, list(tensors_of(arguments))
        self.options = {k: v for k, v in arguments.items() if k not in self.names}
        example = named(op(**arguments))
        self.width, self.has_sum = example["out"].shape[-1], "summed" in example

    def forward(self, *tensors):
        result = self.op(**dict(zip(self.names, tensors)), **self.options)
        total = result[0] + result[1] if self.has_sum else result
        return tensors[0][..., : self.width] + total


def by_name(function):
    return lambda **tensors: function(*tensors.values())


def exported(block, tensors, **options):
    return torch.export.export(block, tensors, **options).module()


def decomposed(block, tensors):
    return torch.export.export(block, tensors).run_decompositions().module()


def symbolic(block, tensors):
    def forward(a, b, c, d, e):
        return block.forward(*(a, b, c, d, e)[: len(tensors)])

    traced = torch.fx.symbolic_trace(forward)
    return lambda *given: traced(*given, *[None] * (5 - len(given)))


def jit_trace(block, tensors):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    return torch.jit.trace(block, tensors, check_trace=False)


TRACERS = {
    "export": exported,
    "strict-export": lambda block, tensors: exported(block, tensors, strict=True),
    "decomposed-export": decomposed,
    "make_fx": lambda block, tensors: make_fx(block)(*tensors),
    "jit.trace": jit_trace,
    "symbolic_trace": symbolic,
}


def assert_trace_has_eager_gradients(trace, op, arguments):
    block, tensors = SkipBlock(op, arguments), tensors_of(arguments)
    traced = trace(block, tuple(tensors.values()))
    # Other values, so that a result which the trace froze into a constant shows.
    tensors = map_tensors(lambda tensor: tensor.detach().flip(-1), tensors)
    incoming = incoming_for(block(*tensors.values()))
    expected = gradients(by_name(block), tensors, incoming)
    assert expected.keys() == floats_of(tensors).keys()
    assert_identical(gradients(by_name(traced), tensors, incoming), expected)


def writing(op):
    """`op` in the form that overwrites the caller's tensors, which here are copies."""

    def write(**arguments):
        result, copies = op(**arguments), map_tensors(torch.clone, arguments)
        if isinstance(result, tuple):
            op(**copies, inplace=True)
            return copies["input"], copies["residual"]
        out = torch.zeros_like(result)
        op(**copies, out=out)
        return out

    return write
