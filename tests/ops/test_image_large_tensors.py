"""The norms over channels on more samples than a grid's y has, and beyond 32-bit offsets."""

import pytest
import torch

from . import test_large_tensors
from .cases import BF16, FP32, each
from .compare import assert_identical, bits
from .image_bounds import assert_within_bounds, check
from .images import FORMATS, KINDS, LAST, Call, both_ways, incoming_like
from .test_large_tensors import huge

reserve = test_large_tensors.reserve

# No period is a power of two, so an offset that wraps lands on other values.
PERIODS = {
    "one-group": Call((1, 8, 56), 1),
    "one-group-channels-last": Call((1, 8, 56), 1, LAST),
    "one-ragged-channel": Call((1, 1, 231), 1),
    "channels-as-columns": Call((1, 16, 56)),
    "channels-as-rows": Call((1, 16, 56), memory=LAST),
}


@pytest.mark.parametrize("groups", [1, None], ids=["groupnorm", "channel_rmsnorm"])
@each("memory", FORMATS)
def test_more_samples_than_a_grid_has_in_y_or_z(memory, groups, cuda):
    check(Call((70_001, 8, 8), groups, memory, FP32), cuda)


@huge
@each("call", PERIODS)
def test_a_sample_beyond_32_bits(call, cuda, reserve):
    """It repeats a few pixels, and so has their statistics. Its sums are a multiple of theirs."""
    reserve(6 * 2**32 * BF16.itemsize)
    (_, channels, period), groups = call.shape, call.groups
    arguments, repeats = call.arguments(cuda), 2**32 // (channels * period) + 2
    incoming = incoming_like(arguments["input"])

    def repeated(x):
        if call.memory is LAST:
            return x.mT.repeat(1, repeats, 1).mT
        return x.repeat(1, 1, repeats)

    whole = {**arguments, "input": repeated(arguments["input"])}
    found = both_ways(call.op, whole, repeated(incoming)) if groups else {"out": call.op(**whole)}
    first = {name: found[name][..., :period] for name in ("out", "input") if name in found}
    assert_within_bounds(first, arguments, incoming, call)
    for name, expected in first.items():
        periods = bits(found[name]).unflatten(-1, (repeats, period))
        assert (periods == bits(expected)[:, :, None]).all().item(), f"{name} does not repeat"
    if groups:
        expected = both_ways(call.op, arguments, incoming)
        for name in ("weight", "bias"):
            sums = expected[name].float()
            tolerance = 2 * torch.finfo(BF16).eps * sums.abs().max().item()
            torch.testing.assert_close(found[name].float() / repeats, sums, rtol=0, atol=tolerance)


@huge
@each("call", KINDS)
def test_strides_beyond_32_bits(call, cuda, reserve):
    reserve(2**33 * BF16.itemsize)
    buffer = torch.empty(2**33 + 2**20, dtype=BF16, device=cuda)
    arguments = call.arguments(cuda)
    x, expected = arguments["input"], call.op(**arguments)
    for stride in (2**32 + 8, 2**32 + 1):
        far = buffer.as_strided(x.shape, (stride, *x.stride()[1:])).copy_(x)
        moved = {**arguments, "input": far}
        if call.groups:
            assert_identical(both_ways(call.op, moved, far), both_ways(call.op, arguments, x))
        assert_identical(call.op(**moved, out=far), expected, f"stride {stride}")
