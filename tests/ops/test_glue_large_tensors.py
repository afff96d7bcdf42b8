"""Rotations, gates and modulations of more rows than a grid's y has, and beyond 32-bit offsets."""

import torch

from . import test_large_tensors
from .cases import BF16, FP32, each, tensors_of
from .compare import assert_identical
from .glue import EACH_OP, GLUE, both_ways, by_sample
from .repeating import PERIOD, assert_repeats
from .test_large_tensors import huge

reserve = test_large_tensors.reserve

HUGE_CASES = {**EACH_OP, "across-heads": GLUE["rmsnorm_rope-across"]}
# Two arguments, their result and a gradient. The fifth is for the allocator's gaps.
TENSORS_AT_ONCE = 5


def check_repeating_samples(case, shape, elements, device):
    """An input of over `elements` repeats a few samples, and so must its result and gradient."""
    period = case.arguments((PERIOD, *shape), device)
    repeats = elements // period["input"].numel() + 2
    whole = {**period, **{n: period[n].repeat(repeats, 1, 1, 1) for n in by_sample(period)}}
    expected = both_ways(case.op, period, ["input"])
    leaf = whole["input"].requires_grad_()
    result = case.op(**whole)
    (gradient,) = torch.autograd.grad(result, leaf, result.detach())
    assert_repeats({"out": result, "input": gradient}, expected, f"{shape}")


@each("case", GLUE)
def test_more_rows_than_a_grid_has_in_y_or_z(case, device):
    rows = 262_141 if device.type == "cuda" else 70
    check_repeating_samples(case, (1, 1, 32), rows * 64, device)


@huge
@each("case", HUGE_CASES)
def test_offsets_beyond_32_bits(case, cuda, reserve):
    for width in (128, 126):
        reserve(TENSORS_AT_ONCE * 2**32 * BF16.itemsize)
        check_repeating_samples(case, (2, 16, width), 2**32, cuda)


@huge
@each("case", HUGE_CASES)
def test_strides_beyond_32_bits(case, cuda, reserve):
    reserve(2**32 * FP32.itemsize)
    buffer = torch.empty(2**32 + 2**16, dtype=FP32, device=cuda)
    for width, stride in [(128, 2**32 + 8), (26, 2**32 + 1)]:
        arguments = case.arguments((2, 3, 2, width), cuda)
        expected = both_ways(case.op, arguments, ["input"])
        for name, tensor in {**tensors_of(arguments), "out": expected["out"]}.items():
            if tensor.dim() < 4:
                continue
            far = buffer.view(tensor.dtype).as_strided(tensor.shape, (stride, *tensor.stride()[1:]))
            if name == "out":
                assert_identical(case.op(**arguments, out=far.zero_()), tensor, f"{width}, out")
            else:
                found = both_ways(case.op, {**arguments, name: far.copy_(tensor)}, ["input"])
                assert_identical(found, expected, f"{width}, {name}")
