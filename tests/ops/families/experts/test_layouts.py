"""Strides and alignment, launches, and scratch memory."""

import dataclasses
import functools

import pytest
import torch

import normkern as nk
from ops.families.linear.bounds import assert_within
from ops.families.linear.paths import Failures
from ops.support.compare import assert_identical, bits, named
from ops.support.marks import each
from ops.support.placement import LAYOUTS, Layout, assert_guards_intact, dirty, place
from ops.support.probes import allocated_bytes, capture, count_launches, has_tiled_kernels
from ops.support.quantized import map_parts
from ops.support.tensors import BF16, FP16

from .bounds import assert_result_within_bounds, result_interval
from .mixtures import BY_EXPERT, KINDS, PLAIN, SPREADS, Experts, Routing
from .paths import EXPERTS, FEW, FEW_AND_MANY, PATHS, TILES

PLACES = {
    **{name: LAYOUTS[name] for name in ("offset-1", "offset-4", "odd-stride", "transposed")},
    "every-other-column": LAYOUTS["every-other-column"],
    "offset-16": Layout(16),
    "aligned-stride": Layout(gaps=(0, 48)),
}
OF_STACKS = {
    **PLACES,
    "experts apart": Layout(gaps=(0, 0, 48)),
    "experts an odd way apart": Layout(gaps=(0, 0, 3)),
    "experts inside rows": Layout(swapped=(1, 2)),
    "transposed with gaps": Layout(gaps=(0, 16, 32), swapped=(0, 1)),
}


def exact_call(kind, routing, device, dtype=BF16):
    arguments = Experts(kind, dtype, 96, 64, dtype, is_exact=True).arguments(routing, device)
    return arguments, result_interval(**arguments, is_exact=True)


@pytest.mark.kernels_ci
@each("routing", FEW_AND_MANY)
@pytest.mark.parametrize("kind", ["plain", "nvfp4"])
def test_the_tokens_the_biases_and_out_in_any_layout(kind, routing, device):
    (arguments, interval), failures = exact_call(kind, routing, device), Failures()
    names = ("input", "index", "routing_weights", "gate_up_bias", "down_bias")
    for where, layout in PLACES.items():
        placed = {name: place(arguments[name], layout) for name in names}
        placed["out"] = out = dirty(arguments["input"], layout)
        for moved in [*({name: tensor} for name, tensor in placed.items()), placed]:
            bits(out).fill_(-1)
            with failures.noted():
                found = nk.routed_experts(**{**arguments, **moved})
                assert_within(found, interval, f"{list(moved)} {where}")
                assert found is out if "out" in moved else found.is_contiguous(), where
                assert_guards_intact({"out": out}, where)
    failures.assert_none()


@each("routing", FEW_AND_MANY)
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "transposed"])
def test_each_part_of_a_stack_in_any_layout(kind, routing, device):
    (arguments, interval), failures = exact_call(kind, routing, device), Failures()
    # The CPU's path copies each expert as it goes, whatever the count of slots.
    for name in ("gate_up", "down") if device.type == "cuda" or routing is FEW else ("down",):
        stack = arguments[name]
        for where, layout in OF_STACKS.items():
            if kind == "plain":
                versions = {"": place(stack, layout)}
            else:
                parts = named(map_parts(functools.partial(place, layout=layout), stack))
                versions = {n: dataclasses.replace(stack, **{n: t}) for n, t in parts.items()}
            for part, moved in versions.items():
                with failures.noted():
                    found = nk.routed_experts(**{**arguments, name: moved})
                    assert_within(found, interval, f"{name} {part} {where}")
    failures.assert_none()


@each("routing", FEW_AND_MANY)
def test_expanded_operands(routing, device):
    arguments, _ = exact_call("plain", routing, device)
    for name, tensor in arguments.items():
        for dim in range(tensor.dim()):
            expanded = {**arguments, name: tensor.narrow(dim, 0, 1).expand_as(tensor)}
            assert_result_within_bounds(expanded, f"{name} expanded along {dim}", True)


@each("routing", FEW_AND_MANY)
def test_the_stacks_are_what_quantize_makes_of_them(routing, device):
    arguments, scale = Experts(hidden=128, inner=128).arguments(routing, device), torch.ones(1)
    formats = nk.FP8(), nk.FP8(group_size=128), nk.NVFP4(scale=scale.to(device) / 1024), nk.MXFP8()
    for format in (*formats, nk.NVFP4(swizzled=True), nk.MXFP4(swizzled=True)):
        stacks = {name: nk.quantize(arguments[name], format) for name in ("gate_up", "down")}
        assert_result_within_bounds({**arguments, **stacks})


@pytest.mark.parametrize("kind", KINDS)
@each("dtype", {"bf16": BF16, "fp16": FP16})
def test_few_slots_take_three_launches(dtype, kind, cuda):
    for routing in (Routing(1, 4, EXPERTS), FEW):
        arguments = Experts(kind, dtype, bias_dtype=dtype).arguments(routing, cuda)
        assert count_launches(functools.partial(nk.routed_experts, **arguments)) <= 3


def test_many_slots_take_more_and_no_tokens_none(cuda):
    """Or the tests that are meant for the sorted path would not reach it."""
    many, none = (
        functools.partial(nk.routed_experts, **Experts("nvfp4").arguments(routing, cuda))
        for routing in (TILES, Routing(0, 3, EXPERTS))
    )
    assert count_launches(none) == 0
    assert count_launches(many) > 3 or not has_tiled_kernels()


@pytest.mark.parametrize("kind", [*PLAIN, "fp8-groups", BY_EXPERT])
def test_no_path_copies_an_expert(kind, cuda, use_plan):
    experts = Experts(kind, BF16, 2048, 1024)
    weights = experts.weights(2, cuda)
    for name, path in PATHS.items():
        use_plan(path.plan)
        routing = Routing(min(path.routing.tokens, 5 if "few " in name else 17), 3, 2)
        tokens = path._replace(routing=routing).tokens(experts, cuda)
        call = functools.partial(nk.routed_experts, **tokens, **weights)
        call()  # The first matmul of PyTorch's takes a workspace.
        assert allocated_bytes(call) < weights["down"].data[0].numel() * 2, name


@pytest.mark.parametrize("kind", [*PLAIN, "nvfp4"])
@each("dtype", {"bf16": BF16, "fp16": FP16})
def test_a_graph_follows_any_index(dtype, kind, cuda, use_plan):
    """A capture fails if the op waits for the GPU, and a replay if the host has seen the index."""
    experts = Experts(kind, dtype, 96, 64, dtype)
    weights = experts.weights(EXPERTS, cuda)
    for name, path in PATHS.items():
        use_plan(path.plan)
        tokens = path.tokens(experts, cuda)
        call = functools.partial(nk.routed_experts, **tokens, **weights)
        graph, captured = capture(call)
        for spread in SPREADS:
            tokens["index"].copy_(path.routing._replace(spread=spread).index())
            graph.replay()
            assert_identical(captured, call(), f"{name}, {spread}")


@pytest.mark.parametrize("kind", ["plain", "nvfp4"])
def test_a_chain_of_calls_reads_each_result_after_it_is_written(kind, cuda, use_plan):
    """Each kernel lets the next one start early, and each call gets the scratch of the last."""
    experts = Experts(kind)
    weights = {**experts.weights(EXPERTS, cuda), "limit": 1.0}
    for name, path in PATHS.items():
        use_plan(path.plan)
        tokens = path.tokens(experts, cuda)
        chained = waited = tokens.pop("input")
        torch.cuda._sleep(10_000_000)  # The launches queue up behind it.
        for _ in range(6):
            chained = nk.routed_experts(chained, **tokens, **weights)
        for _ in range(6):
            torch.cuda.synchronize()
            waited = nk.routed_experts(waited, **tokens, **weights)
        assert_identical(chained, waited, name)
