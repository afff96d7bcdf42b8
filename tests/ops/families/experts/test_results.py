"""Every kind of weight and gate on every path, against fp64."""

import dataclasses
import itertools

import pytest
import torch

import normkern as nk
from ops.families.linear.paths import Failures
from ops.support.compare import assert_identical
from ops.support.marks import each
from ops.support.placement import Layout, assert_guards_intact, dirty
from ops.support.tensors import BF16, DTYPES, FP16, FP32

from .bounds import assert_result_within_bounds, decoded
from .mixtures import (
    ALL_KINDS,
    BY_EXPERT,
    GATINGS,
    GPT_OSS,
    KINDS,
    PLAIN,
    SPREADS,
    Experts,
    Routing,
)
from .paths import EXPERTS, FEW_AND_MANY, describe, paths_on

HALVES = {"bf16": BF16, "fp16": FP16}


def check_every_path(experts, device, use_plan, gatings=("silu",), spread=None, **dtypes):
    __tracebackhide__ = True
    weights, failures = experts.weights(EXPERTS, device), Failures()
    stacks = decoded(weights)
    for (name, path), gating in itertools.product(paths_on(device).items(), gatings):
        use_plan(path.plan)
        if spread:
            path = path._replace(routing=path.routing._replace(spread=spread))
        arguments = {**path.tokens(experts, device, **dtypes), **weights, **GATINGS[gating]}
        with failures.noted():
            assert_result_within_bounds(arguments, f"{name}, {gating}", experts.is_exact, stacks)
    failures.assert_none()


@pytest.mark.kernels_ci
@pytest.mark.parametrize("kind", ALL_KINDS)
@each("dtype", DTYPES)
def test_exact_gates_on_every_path(dtype, kind, device, use_plan):
    check_every_path(Experts(kind, dtype, is_exact=True), device, use_plan)


@pytest.mark.parametrize("kind", KINDS)
@each("dtype", DTYPES)
def test_ordinary_values_on_every_path(dtype, kind, device, use_plan):
    """The widths are small, so that the bound notices a weight that was rounded to 16 bits."""
    check_every_path(Experts(kind, dtype, 32, 32, bias_dtype=dtype), device, use_plan)


@pytest.mark.parametrize("kind", [*PLAIN, "mxfp4-swizzled"])
@each("dtype", HALVES)
def test_every_gate_with_biases(dtype, kind, device, use_plan):
    hidden, inner = (288, 160) if device.type == "cuda" else (64, 32)
    experts = Experts(kind, dtype, hidden, inner, bias_dtype=dtype, is_exact=True)
    check_every_path(experts, device, use_plan, GATINGS)


@pytest.mark.parametrize("kind", KINDS)
def test_interleaved_gates_in_every_kind(kind, device, use_plan):
    experts = Experts(kind, BF16, 64, 160, bias_dtype=BF16, is_exact=True)
    check_every_path(experts, device, use_plan, ["gpt-oss"])


@pytest.mark.parametrize("spread", SPREADS)
@each("index_dtype", {"int32": torch.int32, "int64": torch.int64})
@pytest.mark.parametrize("kind", ["plain", "nvfp4"])
def test_any_spread_over_the_experts(kind, index_dtype, spread, device, use_plan):
    """On one expert, each token names it three times."""
    experts = Experts(kind, BF16, 64, 32, bias_dtype=BF16, is_exact=True)
    check_every_path(experts, device, use_plan, spread=spread, index_dtype=index_dtype)


@pytest.mark.parametrize("kind", [*PLAIN, "fp8-rows"])
def test_routing_weights_and_biases_in_other_dtypes(kind, device, use_plan):
    for dtype, other in [(BF16, FP32), (FP16, FP32), (FP32, BF16), (FP32, FP16)]:
        for routing_dtype, bias_dtype in [(other, dtype), (dtype, other)]:
            experts = Experts(kind, dtype, 64, 32, bias_dtype, is_exact=True)
            check_every_path(experts, device, use_plan, routing_dtype=routing_dtype)


@each("routing", FEW_AND_MANY)
def test_each_bias_alone(routing, device):
    arguments = Experts(bias_dtype=BF16, is_exact=True).arguments(routing, device)
    for name in ("gate_up_bias", "down_bias"):
        assert_result_within_bounds({**arguments, name: None}, f"without {name}", True)


@each("routing", FEW_AND_MANY)
def test_the_two_stacks_may_differ_in_layout_or_format(routing, device):
    for first, second in [PLAIN, PLAIN[::-1], ("nvfp4", "fp8-rows"), ("mxfp8", BY_EXPERT)]:
        experts = Experts(first, hidden=64, inner=32, is_exact=True)
        down = dataclasses.replace(experts, kind=second).weights(EXPERTS, device)["down"]
        arguments = {**experts.arguments(routing, device), "down": down}
        assert_result_within_bounds(arguments, f"down is {second}", True)


WIDTHS = {
    "the least": (1, 1),
    "odd": (77, 13),
    "one vector": (8, 8),
    "whole vectors": (264, 136),
    "an odd count of blocks": (80, 48),
    "whole tiles": (256, 128),
    "a long first sum": (2880, 32),
    "a long second sum": (32, 1440),
}


@pytest.mark.parametrize("kind", [*PLAIN, "fp8-rows", "nvfp4-swizzled", "mxfp4"])
@each("widths", WIDTHS)
def test_sizes_that_fill_no_tile_between_guard_cells(widths, kind, device, use_plan):
    failures, counts = Failures(), (1, 8, 9, 127, 129, 257) if device.type == "cuda" else (9,)
    for dtype, options in [(BF16, {}), (FP16, GPT_OSS)]:
        experts = Experts(kind, dtype, *widths, bias_dtype=dtype, is_exact=True)
        weights = experts.weights(3, device)
        stacks = decoded(weights)
        for tokens, plan in zip(counts, itertools.cycle(["default plan", "GB10's plan"])):
            use_plan(plan)
            given = experts.tokens(Routing(tokens, 1, 3, "all on one"), device)
            out = dirty(given["input"], Layout(gaps=(0, 8)))
            arguments = {**given, **weights, **options, "out": out}
            with failures.noted():
                assert assert_result_within_bounds(arguments, plan, True, stacks) is out
                assert_guards_intact({"out": out}, describe(arguments))
    failures.assert_none()


ROUTINGS = {
    "one expert": Routing(9, 1, 1),
    "the most that are few": Routing(32, 8, 40),
    "one slot more": Routing(257, 1, 40),
    "256 slots of one expert": Routing(32, 8, 40, "all on one"),
    "more slots for a token than a warp has lanes": Routing(2, 70, 40),
    "as many, sorted": Routing(9, 70, 40, "with strays"),
    "more experts than a block has threads": Routing(3, 4, 1100),
    "as many, and most without a token": Routing(100, 4, 1100),
    "more slots than a block sorts at once": Routing(5000, 4, 7, "with strays"),
    "no slots": Routing(5, 0, 3),
}


@pytest.mark.parametrize("kind", ["plain", "nvfp4"])
@each("routing", ROUTINGS)
def test_any_count_of_slots_and_experts(routing, kind, device, use_plan):
    arguments = Experts(kind, BF16, 32, 32, BF16, is_exact=True).arguments(routing, device)
    for plan in ["default plan", "GB10's plan"][: 1 + (device.type == "cuda")]:
        use_plan(plan)
        assert_result_within_bounds(arguments, plan, True)


@pytest.mark.parametrize("kind", [*PLAIN, "nvfp4"])
def test_a_result_repeats(kind, device, use_plan):
    experts = Experts(kind)
    weights = experts.weights(EXPERTS, device)
    for name, path in paths_on(device).items():
        use_plan(path.plan)
        arguments = {**path.tokens(experts, device), **weights}
        first, *others = (nk.routed_experts(**arguments) for _ in range(4))
        for other in others:
            assert_identical(other, first, name)
