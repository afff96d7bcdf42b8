"""The operators that add a convolution's bias on their way, and the SiLU that the family shares."""

import pytest
import torch
import torch.nn.functional as F

import normkern as nk
from normkern.ops.groupnorm.biased import biased_add, biased_groupnorm
from normkern.ops.groupnorm.options import SILU
from ops.support.compare import assert_identical, assert_mostly_identical
from ops.support.marks import each
from ops.support.placement import place
from ops.support.tensors import BF16, DTYPES, FP32, randn

from .bounds import assert_near_reference, incoming_like
from .cases import ImageCase
from .layouts import IMAGE_LAYOUTS, MEMORY_FORMATS
from .test_groupnorm import SHAPES

each_shape = pytest.mark.parametrize(("shape", "count"), SHAPES.values(), ids=SHAPES)


def over_pixels(addend, x):
    return addend.view(*addend.shape, *[1] * (x.dim() - 2))


def check_groupnorm(case, device, shift_rows):
    arguments = case.example(device)
    x, channels = arguments["input"], case.shape[1]
    input_bias = randn((channels,), x.dtype, device)
    shift = shift_rows and randn((shift_rows, 2 * channels), x.dtype, device)[:, channels:]
    total = x + over_pixels(input_bias, x)
    total = total if shift is None else total + over_pixels(shift, x)
    norm = (arguments["weight"], arguments["bias"], case.groups, arguments["eps"], SILU)
    biased_groupnorm(x, *norm, input_bias, shift)
    assert_near_reference({"out": x}, arguments | {"input": total}, incoming_like(x), case)
    if x.dtype != FP32:
        assert_mostly_identical(x, nk.groupnorm(**arguments | {"input": total}))


def check_add(shape, memory, dtype, device, has_other_bias):
    x, other = (place(randn(shape, dtype, device), memory) for _ in range(2))
    input_bias, other_bias = (randn(shape[1:2], dtype, device) for _ in range(2))
    second = other + over_pixels(other_bias, x) if has_other_bias else other
    expected = (x + over_pixels(input_bias, x)) + second
    biased_add(x, input_bias, other, other_bias if has_other_bias else None)
    assert_identical(x, expected)


@each("memory", MEMORY_FORMATS)
@each_shape
def test_the_norm_of_the_rounded_sums(shape, count, memory, device):
    for dtype, shift_rows in zip(DTYPES.values(), (shape[0], None, 1), strict=True):
        check_groupnorm(ImageCase(shape, count, memory, dtype), device, shift_rows)


@each("memory", MEMORY_FORMATS)
@each_shape
def test_the_add_has_pytorchs_bits(shape, count, memory, device):
    for dtype in DTYPES.values():
        for has_other_bias in (False, True):
            check_add(shape, memory, dtype, device, has_other_bias)


@each("memory", IMAGE_LAYOUTS)
def test_every_layout(memory, device):
    check_groupnorm(ImageCase((3, 8, 3, 4, 6), 2, memory), device, shift_rows=3)
    check_add((3, 8, 3, 4, 6), memory, BF16, device, has_other_bias=True)


def test_an_absent_bias_keeps_the_sign_of_zero(device):
    x, other = (torch.full((1, 8, 16), -0.0, dtype=BF16, device=device) for _ in range(2))
    biased_add(x, x[0, :, 0].clone(), other, None)
    assert x.signbit().all()


MISTAKES = {
    "a short bias": ("input_bias", lambda given: given["input_bias"][1:]),
    "a wide bias": ("input_bias", lambda given: given["input_bias"].float()),
    "a strided bias": ("input_bias", lambda given: given["input_bias"].repeat(2)[::2]),
    "too few shifts": ("shift", lambda given: given["shift"][1:]),
    "a smaller residual": ("other", lambda given: given["other"][:1]),
    "a wide residual": ("other", lambda given: given["other"].float()),
    "a short second bias": ("other_bias", lambda given: given["other_bias"][1:]),
}


@each("mistake", MISTAKES)
def test_a_mistake_is_named_and_nothing_is_written(mistake, device):
    shapes = {"input_bias": (8,), "shift": (3, 8), "other": (3, 8, 5), "other_bias": (8,)}
    given = {name: randn(shape, BF16, device) for name, shape in shapes.items()}
    (name, change), x = mistake, randn((3, 8, 5), BF16, device)
    input_bias, shift, other, other_bias = (given | {name: change(given)}).values()
    before = x.clone()
    with pytest.raises(ValueError, match=f"^{name} must"):
        if name == "shift":
            biased_groupnorm(x, None, None, 2, 1e-5, 0, input_bias, shift)
        else:
            biased_add(x, input_bias, other, other_bias)
    assert torch.equal(x, before)


def test_the_silu_has_pytorchs_bits_for_every_bf16_value(cuda):
    """A norm of zeros gives its bias, which here takes each value in turn."""
    values = torch.arange(-(2**15), 2**15, device=cuda).short().view(BF16)
    for bias in values.split(4096):
        x = torch.zeros(1, len(bias), 8, dtype=BF16, device=cuda)
        for y in (
            nk.channel_rmsnorm(x, bias=bias, activation="silu"),
            nk.groupnorm(x, len(bias), bias=bias, activation="silu"),
        ):
            torch.testing.assert_close(y[0, :, 0], F.silu(bias), rtol=0, atol=0, equal_nan=True)
