"""Compiled rotations of wide rows, of views, and of heads that lie after the tokens."""

import pytest
import torch

import normkern as nk
from ops.support.backward import both_ways, gradients, incoming_for
from ops.support.compare import assert_identical
from ops.support.marks import each
from ops.support.tensors import BF16, randn
from ops.support.tracing import compile_whole

from .cases import ACROSS_HEADS, RMSNORM_ROPE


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
