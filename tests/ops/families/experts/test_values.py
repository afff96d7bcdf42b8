"""NaN, infinity and values at the ends of a dtype's range."""

import pytest
import torch

import normkern as nk
from ops.support.compare import assert_identical, bits, named
from ops.support.marks import each
from ops.support.tensors import BF16, FP16

from .bounds import assert_result_within_bounds
from .mixtures import GPT_OSS, PLAIN, Experts
from .paths import EXPERTS, paths_on

SOME_KINDS = pytest.mark.parametrize("kind", [*PLAIN, "fp8-rows", "nvfp4", "mxfp4"])


@pytest.fixture
def calls(device, use_plan):
    """`calls(experts)` gives the name and the arguments of a call on each path, under its plan."""

    def each_call(experts, spread="even"):
        for name, path in paths_on(device).items():
            use_plan(path.plan)
            routing = path.routing._replace(tokens=max(path.routing.tokens, 3), spread=spread)
            tokens = path._replace(routing=routing).tokens(experts, device)
            yield name, {**tokens, **experts.weights(EXPERTS, device)}

    return each_call


@pytest.mark.kernels_ci
@SOME_KINDS
@each("options", {"silu": {}, "gpt-oss": GPT_OSS})
def test_a_tokens_garbage_shows_in_its_own_row_alone(options, kind, calls):
    for name, arguments in calls(Experts(kind, BF16, 96, 32)):
        expected = nk.routed_experts(**arguments, **options)
        arguments["input"][0, 0], arguments["routing_weights"][-1, -1] = torch.nan, torch.inf
        found = nk.routed_experts(**arguments, **options)
        assert_identical(found[1:-1], expected[1:-1], name)
        assert found[0].isnan().all() and not found[-1].isfinite().any(), name


@SOME_KINDS
@pytest.mark.parametrize("stack", ["gate_up", "down"])
def test_an_experts_garbage_shows_in_its_own_tokens_alone(stack, kind, calls):
    """Its neighbours' tiles end inside it, in memory."""
    for name, arguments in calls(Experts(kind, BF16, 96, 32, bias_dtype=BF16)):
        arguments["index"][0], arguments["index"][1, 0] = 3, 2
        expected, weight = nk.routed_experts(**arguments), arguments[stack]
        # With every bit set, a value of each of these dtypes is a NaN.
        for part in (*named(weight).values(), arguments[f"{stack}_bias"]):
            bits(part)[2] = 255 if part.element_size() == 1 else -1
        found, is_hit = nk.routed_experts(**arguments), (arguments["index"] == 2).any(1)
        assert_identical(found[~is_hit], expected[~is_hit], name)
        assert found[is_hit].isnan().all(), name


@pytest.mark.parametrize("kind", ["plain", "nvfp4"])
def test_a_stray_adds_nothing_whatever_its_weight_its_token_or_the_scratch_holds(kind, calls):
    for name, arguments in calls(Experts(kind, BF16, 96, 32, bias_dtype=BF16), "with strays"):
        index = arguments["index"]
        index[0] = EXPERTS
        expected = assert_result_within_bounds(arguments, name)
        # This leaves NaNs in the memory that the next call gets.
        poisoned = {"index": torch.zeros_like(index), "input": arguments["input"] * torch.nan}
        nk.routed_experts(**{**arguments, **poisoned})
        arguments["routing_weights"][(index < 0) | (index >= EXPERTS)] = torch.nan
        arguments["input"][0] = torch.nan
        assert_identical(nk.routed_experts(**arguments), expected, name)
        assert not expected[0].any(), name


@pytest.mark.parametrize("kind", [*PLAIN, "fp8-rows", "fp8-groups", "nvfp4", "mxfp8", "mxfp4"])
@each("size", {"large inputs under small weights": 2.0**12, "the other way round": 2.0**-19})
def test_fp16_at_the_ends_of_its_range(size, kind, calls):
    """A quantised weight may lie outside that range altogether."""
    factor = 1 / size if kind not in PLAIN else min(1 / size, 2.0**14)
    for name, arguments in calls(Experts(kind, FP16, 32, 32)):
        arguments["input"].mul_(size)
        weight = arguments["gate_up"]
        if kind in PLAIN:
            weight.mul_(factor)
        elif weight.scale is not None:
            weight.scale.mul_(factor)
        else:
            scales = bits(weight.block_scale)
            scales.copy_(scales + torch.tensor(factor).log2().item())
        found = assert_result_within_bounds(arguments, name)
        assert found.isfinite().all() and found.abs().max() > 2**-10, name
