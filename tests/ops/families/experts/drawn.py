"""Drawn calls of `routed_experts`."""

from __future__ import annotations

import dataclasses
import functools

import torch
from hypothesis import strategies as st

import normkern as nk
from ops.drawn.draws import Draws
from ops.families.linear.drawn import mostly_dense
from ops.support.checklist import Checklist
from ops.support.placement import LAYOUTS, Layout, assert_guards_intact, dirty, place
from ops.support.quantized import map_parts, weight_parts
from ops.support.shapes import PLANS_WITH_GB10
from ops.support.tensors import BF16, FP16, FP32, map_tensors, tensors_of

from .bounds import assert_result_within_bounds
from .mixtures import ALL_KINDS, PLAIN, SPREADS, Experts, Routing

MOST_WIDTH = {"cpu": 96, "cuda": 416}
ANYWHERE = [*LAYOUTS.values(), Layout(16), Layout(gaps=(0, 48)), Layout(gaps=(0, 0, 64))]


@dataclasses.dataclass
class DrawnMixture:
    experts: Experts
    routing: Routing
    gating: dict
    index_dtype: torch.dtype
    routing_dtype: torch.dtype
    layouts: dict  # Of the arguments that are moved. Without one for "out", the op allocates it.
    plan: str
    seed: int = 0


@st.composite
def gatings(draw):
    gating = {
        "activation": draw(st.sampled_from(["silu", "silu", "gelu", "gelu_tanh"])),
        "gate": draw(st.sampled_from(["first", "second", "even"])),
        "limit": draw(st.sampled_from([None, 0.3, 7.0])),
        "up_offset": draw(st.sampled_from([0.0, 1.0, -0.3])),
    }
    alphas = [1.0, 1.702] if gating["activation"] == "silu" else [1.0]
    return {**gating, "alpha": draw(st.sampled_from(alphas))}


@st.composite
def mixtures(draw, most):
    dtype, step = (
        draw(st.sampled_from([BF16, FP16] * 3 + [FP32])),
        draw(st.sampled_from([32, 32, 8, 1])),
    )
    widths = st.integers(1, most // step).map(lambda count: count * step)
    experts = Experts(
        draw(st.sampled_from(PLAIN) | st.sampled_from(ALL_KINDS)),
        dtype,
        draw(widths),
        draw(widths),
        draw(st.sampled_from([None, dtype, FP32])),
        draw(st.sampled_from([True, True, False])),
    )
    routing = Routing(
        draw(st.one_of(*(st.integers(1, count) for count in (3, 20, most)))),
        draw(st.integers(1, 8)),
        draw(st.integers(1, 12)),
        draw(st.sampled_from(["even", *SPREADS])),
    )
    names = ["input", "index", "routing_weights", "gate_up", "down", "out"]
    names += ["gate_up_bias", "down_bias"] * bool(experts.bias_dtype)
    return DrawnMixture(
        experts,
        routing,
        draw(gatings()),
        draw(st.sampled_from([torch.int32, torch.int64])),
        draw(st.sampled_from([dtype, FP32])),
        draw(st.dictionaries(st.sampled_from(names), mostly_dense(ANYWHERE), max_size=3)),
        draw(st.sampled_from(list(PLANS_WITH_GB10))),
    )


def check_mixture(call, device):
    torch.manual_seed(call.seed)
    arguments = call.experts.arguments(
        call.routing, device, index_dtype=call.index_dtype, routing_dtype=call.routing_dtype
    )
    for name in call.layouts.keys() - {"out"}:
        given, move = arguments[name], functools.partial(place, layout=call.layouts[name])
        arguments[name] = map_parts(move, given) if isinstance(given, nk.Quantized) else move(given)
    read, checklist = {**tensors_of(arguments), **weight_parts(arguments)}, Checklist()
    originals = map_tensors(torch.clone, read)
    if "out" in call.layouts:
        arguments["out"] = dirty(arguments["input"], call.layouts["out"])
    found = assert_result_within_bounds({**arguments, **call.gating}, "", call.experts.is_exact)
    if "out" in call.layouts:
        assert_guards_intact({"out": found})
    checklist.identical(read, originals, "an argument")
    checklist.assert_passed()


DRAWS = {
    "routed_experts": Draws(
        lambda device: mixtures(MOST_WIDTH[device.type]), check_mixture, shards=12, share=0.25
    )
}
