"""The gradients, which PyTorch ops compute one expert at a time."""

import pytest
import torch

import normkern as nk
from ops.support.backward import both_ways, expected_gradients, gradients
from ops.support.compare import assert_accurate, assert_identical
from ops.support.marks import each
from ops.support.tensors import BF16, DTYPES, FP32, floats_of, randn
from ops.support.tracing import compile_whole

from .bounds import in_eager
from .mixtures import GATINGS, KINDS, SPREADS, Experts, Routing

ROUTING = Routing(40, 3, 4)


def assert_as_accurate_as_eager(arguments, where=""):
    __tracebackhide__ = True
    x = arguments["input"]
    incoming = {"out": randn(x.shape, x.dtype, x.device)}
    found = gradients(nk.routed_experts, arguments, incoming)
    assert found.keys() == floats_of(arguments).keys()
    assert_accurate(found, *expected_gradients(in_eager, arguments, incoming), where)
    return found


@pytest.mark.parametrize("kind", KINDS)
@each("dtype", DTYPES)
def test_gradients_in_every_kind(dtype, kind, device):
    assert_as_accurate_as_eager(Experts(kind, dtype, 64, 32, dtype).arguments(ROUTING, device))


@each("options", GATINGS)
def test_gradients_of_every_gate(options, device):
    arguments = Experts("plain", FP32, 40, 24, FP32).arguments(ROUTING, device)
    assert_as_accurate_as_eager({**arguments, **options})


@pytest.mark.parametrize("spread", SPREADS)
def test_a_stray_and_an_expert_without_tokens_get_zeros(spread, device):
    routing = ROUTING._replace(spread=spread)
    arguments = Experts("plain", BF16, 40, 24, FP32).arguments(routing, device, routing_dtype=FP32)
    found, index = assert_as_accurate_as_eager(arguments), arguments["index"]
    assert not found["routing_weights"][(index < 0) | (index >= routing.experts)].any()
    is_idle = ~torch.isin(torch.arange(routing.experts, device=device), index)
    for name in ("gate_up", "gate_up_bias", "down", "down_bias"):
        assert not found[name][is_idle].any(), name


def test_inductor_gives_the_eager_result_and_gradient(device):
    arguments = Experts("mxfp4-swizzled", BF16, 64, 32).arguments(ROUTING, device)
    found, expected = (
        both_ways(op, arguments, ["input", "routing_weights"])
        for op in (compile_whole(nk.routed_experts, "inductor"), nk.routed_experts)
    )
    assert_identical(found, expected)
