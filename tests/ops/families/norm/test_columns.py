"""`rmsnorm` and `layernorm` of a view whose rows lie across memory have the bits of its copy."""

import functools

import pytest
import torch

import normkern as nk
from ops.families.groupnorm.cases import CHANNELS, ImageCase
from ops.families.groupnorm.layouts import (
    IMAGE_LAYOUTS,
    IMAGES_READ_IN_PLACE,
    MEMORY_FORMATS,
    UNEVEN,
)
from ops.support.backward import gradients, incoming_for
from ops.support.compare import assert_identical
from ops.support.marks import each
from ops.support.placement import assert_guards_intact, dirty
from ops.support.probes import allocated_bytes, count_launches
from ops.support.tensors import BF16, DTYPES, FP32, randn

NORMS = {"rmsnorm": nk.rmsnorm, "layernorm": nk.layernorm}
VIDEO = ImageCase((2, 24, 3, 4, 10))


def viewed(case, device, **values):
    arguments = case.example(device, **values)
    del arguments["activation"]
    return {**arguments, "input": arguments["input"].movedim(1, -1)}


def assert_equals_copy(op, arguments, where):
    """As a new result, in either layout of `out`, and in place."""
    __tracebackhide__ = True
    x = arguments["input"]
    expected = op(**{**arguments, "input": x.contiguous()})
    found = op(**arguments)
    assert found.is_contiguous(), where
    assert_identical(found, expected, f"{where}, new result")
    outs = {
        n: dirty(x.movedim(-1, 1), memory).movedim(1, -1) for n, memory in MEMORY_FORMATS.items()
    }
    outs["the input"] = x
    for name, out in outs.items():
        assert_identical(op(**arguments, out=out), expected, f"{where}, into {name}")
    assert_guards_intact(outs, where)


@each("op", NORMS)
@each("dtype", DTYPES)
def test_every_number_of_channels(dtype, op, cuda):
    for channels in CHANNELS:
        for pixels in (264, 75):
            case = ImageCase((2, channels, pixels), dtype=dtype)
            assert_equals_copy(op, viewed(case, cuda), f"{case}")


@each("op", NORMS)
def test_every_layout(op, device):
    for name, memory in IMAGE_LAYOUTS.items():
        assert_equals_copy(op, viewed(VIDEO.but(memory=memory), device), name)
    permuted = viewed(VIDEO, device)
    permuted["input"] = permuted["input"].transpose(2, 3)
    assert_equals_copy(op, permuted, "permuted pixels")


@each("op", NORMS)
def test_every_option(op, device):
    for parameters in [(), ("weight",), ("bias",), ("weight", "bias")]:
        for dtype, parameter_dtype in [(BF16, BF16), (BF16, FP32), (FP32, BF16)]:
            for options in [(), (("rounding", "stepwise"), ("weight_offset", 1.0))]:
                case = VIDEO.but(dtype=dtype, parameter_dtype=parameter_dtype)
                case = case.but(parameters=parameters, options=options)
                assert_equals_copy(op, viewed(case, device), f"{case}")


@each("op", NORMS)
def test_calls_that_the_columns_leave_to_a_copy(op, device):
    arguments = viewed(VIDEO, device)
    for change in [
        {"out_dtype": FP32},
        {"weight": randn((2, 1, 1, 1, 24), BF16, device)},
        {"bias": randn((48,), BF16, device)[::2]},
    ]:
        expected = op(**{**arguments, **change, "input": arguments["input"].contiguous()})
        assert_identical(op(**{**arguments, **change}), expected, f"{list(change)}")


@each("op", NORMS)
@pytest.mark.parametrize("channels", [13, 96, 1025])
def test_some_pixels_far_from_zero_or_not_finite(channels, op, device):
    for dtype in DTYPES.values():
        arguments = viewed(ImageCase((2, channels, 136), dtype=dtype), device)
        x = arguments["input"]
        x[0, ::3] += 1450
        x[1, 5], x[1, 70, 2], x[1, 71, -1] = 300.0, torch.nan, torch.inf
        assert_equals_copy(op, arguments, f"{dtype}")


@each("op", NORMS)
def test_the_input_has_the_gradient_of_its_copy(op, device):
    arguments = viewed(VIDEO, device)
    copied = {**arguments, "input": arguments["input"].contiguous()}
    incoming = incoming_for(op(**copied))
    assert_identical(*(gradients(op, each, incoming, ["input"]) for each in (arguments, copied)))


@each("op", NORMS)
def test_no_copy_is_made(op, cuda):
    for name, memory in {**IMAGES_READ_IN_PLACE, **UNEVEN}.items():
        arguments = viewed(VIDEO.but(memory=memory), cuda)
        assert count_launches(functools.partial(op, **arguments)) == 1, name
        in_place = functools.partial(op, **arguments, out=arguments["input"])
        assert allocated_bytes(in_place) == 0, name
