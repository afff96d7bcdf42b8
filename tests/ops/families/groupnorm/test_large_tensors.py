"""The norms over channels on more samples than a grid's y has, and on one huge sample."""

import pytest
import torch

from ops.support.backward import training_step
from ops.support.compare import bits
from ops.support.marks import each, huge
from ops.support.tensors import BF16, FP32

from .bounds import assert_near_reference, check_bounds, incoming_like
from .cases import ImageCase
from .layouts import LAST, MEMORY_FORMATS

# No period is a power of two, so an offset that wraps lands on other values.
PERIODS = {
    "one-group": ImageCase((1, 8, 56), 1),
    "one-group-channels-last": ImageCase((1, 8, 56), 1, LAST),
    "one-ragged-channel": ImageCase((1, 1, 231), 1),
    "channels-as-columns": ImageCase((1, 16, 56)),
    "channels-as-rows": ImageCase((1, 16, 56), memory=LAST),
}


@pytest.mark.parametrize("groups", [1, None], ids=["groupnorm", "channel_rmsnorm"])
@each("memory", MEMORY_FORMATS)
def test_more_samples_than_a_grid_has_in_y_or_z(memory, groups, cuda):
    check_bounds(ImageCase((70_001, 8, 8), groups, memory, FP32), cuda)


@huge
@each("case", PERIODS)
def test_a_sample_beyond_32_bits(case, cuda, reserve):
    """It repeats a few pixels, and so has their statistics. Its sums are a multiple of theirs."""
    reserve(6 * 2**32 * BF16.itemsize)
    (_, channels, period), groups = case.shape, case.groups
    arguments, repeats = case.example(cuda), 2**32 // (channels * period) + 2
    incoming = incoming_like(arguments["input"])

    def repeated(x):
        if case.memory is LAST:
            return x.mT.repeat(1, repeats, 1).mT
        return x.repeat(1, 1, repeats)

    whole = {**arguments, "input": repeated(arguments["input"])}
    found = (
        training_step(case.op, whole, repeated(incoming)) if groups else {"out": case.op(**whole)}
    )
    first = {name: found[name][..., :period] for name in ("out", "input") if name in found}
    assert_near_reference(first, arguments, incoming, case)
    for name, expected in first.items():
        periods = bits(found[name]).unflatten(-1, (repeats, period))
        assert (periods == bits(expected)[:, :, None]).all().item(), f"{name} does not repeat"
    if groups:
        expected = training_step(case.op, arguments, incoming)
        for name in ("weight", "bias"):
            sums = expected[name].float()
            tolerance = 2 * torch.finfo(BF16).eps * sums.abs().max().item()
            torch.testing.assert_close(found[name].float() / repeats, sums, rtol=0, atol=tolerance)
