"""Calls in several passes, and offsets beyond 32 bits. Tokens or experts repeat."""

import dataclasses

import pytest
import torch

import normkern as nk
from ops.families.linear.bounds import assert_within
from ops.support.compare import bits
from ops.support.marks import ON_CUDA, each, huge
from ops.support.quantized import map_parts
from ops.support.repeating import PERIOD, SLAB
from ops.support.tensors import BF16, FP16, FP32

from .bounds import result_interval
from .mixtures import Experts, Routing

GIB = 2**30
MOST_SCRATCH = GIB
OF_TOKENS = ("input", "index", "routing_weights")


def repeating_tokens(experts, tokens, top, device):
    """The arguments for that many tokens or a few more, and the interval of their first period."""
    period = experts.arguments(Routing(PERIOD, top, 5, "with strays"), device)
    whole = {name: period[name].repeat(-(-tokens // PERIOD), 1) for name in OF_TOKENS}
    return {**period, **whole}, result_interval(**period, is_exact=True)


def assert_repeats_within(found, interval):
    __tracebackhide__ = True
    assert interval.error.isfinite().all()
    low, high = interval.ends(found.dtype)
    for number, slab in enumerate(found.unflatten(0, (-1, PERIOD)).split(SLAB // low.numel())):
        wrong = ~((low <= slab) & (slab <= high)).all(-1).flatten()
        assert not wrong.any(), f"tokens {wrong.nonzero()[:8, 0].tolist()} of slab {number}"


def test_tokens_that_repeat_give_results_that_repeat(device):
    arguments, interval = repeating_tokens(Experts(is_exact=True), 70, 2, device)
    assert_repeats_within(nk.routed_experts(**arguments), interval)


@huge
@pytest.mark.parametrize("plan", ["default plan", "GB10's plan"])
@ON_CUDA
@each("widths", {"wide tokens": (4096, 32), "wide experts": (64, 2048)})
def test_several_passes_bound_the_scratch(widths, plan, device, use_plan, reserve):
    """In one pass, the slots' rows would take more than twice as much."""
    reserve(4 * GIB)
    use_plan(plan)
    for kind, dtype in [("plain", BF16), ("transposed", FP16), ("nvfp4", BF16)]:
        experts = Experts(kind, dtype, *widths, dtype, is_exact=True)
        arguments, interval = repeating_tokens(experts, 70_001, 8, device)
        out = torch.empty_like(arguments["input"])
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        nk.routed_experts(**arguments, out=out)
        # PyTorch rounds each buffer up, and its first matmul takes a workspace.
        assert torch.cuda.max_memory_allocated() - before <= MOST_SCRATCH + 2**26, kind
        assert_repeats_within(out, interval)


@each("dtype", {"bf16": BF16, "fp32": FP32})
def test_more_tokens_than_a_grid_has_in_y(dtype, cuda):
    experts = Experts("nvfp4", dtype, 32, 32, is_exact=True)
    arguments, interval = repeating_tokens(experts, 2**21 + 9, 2, cuda)
    assert_repeats_within(nk.routed_experts(**arguments), interval)


@huge
def test_tokens_beyond_32_bit_offsets(cuda, reserve):
    reserve(19 * GIB)
    experts = Experts("mxfp4", BF16, 4096, 32, is_exact=True)
    arguments, interval = repeating_tokens(experts, 2**20 + 16, 1, cuda)
    assert_repeats_within(nk.routed_experts(**arguments), interval)


@huge
@pytest.mark.parametrize("kind", ["plain", "transposed", "fp8-rows", "nvfp4-swizzled"])
def test_a_stack_beyond_32_bit_offsets(kind, cuda, reserve):
    """Its experts repeat three, and the tokens choose among the last."""
    reserve(14 * GIB)
    experts = Experts(kind, BF16, 1024, 1024, is_exact=True)
    weights = experts.weights(3, cuda)
    repeats = 2**32 // weights["gate_up"].data.numel() + 3

    def repeated(part):
        is_transposed = kind == "transposed"
        whole = (part.mT if is_transposed else part).repeat(repeats, *[1] * (part.dim() - 1))
        return whole.mT if is_transposed else whole

    stacks = {
        name: repeated(stack) if torch.is_tensor(stack) else map_parts(repeated, stack)
        for name, stack in weights.items()
    }
    for count in (2, 150):
        tokens = experts.tokens(Routing(count, 2, 3), cuda)
        found = nk.routed_experts(
            **{**tokens, "index": tokens["index"] + 3 * (repeats - 1)}, **stacks
        )
        assert_within(found, result_interval(**tokens, **weights, is_exact=True), f"{count} tokens")


@huge
@pytest.mark.parametrize("kind", ["plain", "nvfp4"])
def test_a_stride_beyond_32_bits(kind, cuda, reserve):
    reserve(16 * GIB)
    buffer = torch.empty(2**32 + 2**20, dtype=FP32, device=cuda)

    def far(tensor, stride):
        strides = stride, *tensor.stride()[1:]
        view = buffer.view(bits(tensor).dtype).as_strided(tensor.shape, strides)
        return view.copy_(bits(tensor)).view(tensor.dtype)

    def with_one_far(arguments, stride):
        for name, given in arguments.items():
            if torch.is_tensor(given):
                yield name, {name: far(given, stride)}
                continue
            for field in ("data", "scale", "block_scale"):
                moved = dataclasses.replace(given, **{field: far(getattr(given, field), stride)})
                yield f"{name}.{field}", {name: moved}

    experts = Experts(kind, BF16, 64, 32, BF16, is_exact=True)
    for top in (2, 9):  # Few slots, and many.
        arguments = experts.arguments(Routing(2, top, 2), cuda, index_dtype=torch.int32)
        interval = result_interval(**arguments, is_exact=True)
        for stride in (2**32 + 16, 2**32 + 1):
            movable = {**arguments, "out": torch.zeros_like(arguments["input"])}
            for name, moved in with_one_far(movable, stride):
                found = nk.routed_experts(**{**arguments, **moved})
                assert_within(found, interval, f"{name} with stride {stride}, k={top}")
