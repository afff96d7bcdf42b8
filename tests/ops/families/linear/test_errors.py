"""Bad weights and bad codes. The CPU path and the binding must name the same argument."""

import dataclasses

import pytest
import torch

import normkern as nk
from normkern.ops.linear.operators import decode_weight
from normkern.ops.linear.weights import packed
from ops.support.compare import named
from ops.support.quantized import map_parts, quantized_on
from ops.support.refusals import another_device, assert_raises_untouched
from ops.support.tensors import BF16, FP32, randn

from .paths import CODES, small_integers
from .weights import KINDS, random_weight

pytestmark = pytest.mark.kernels_ci

NAMES = {"data": "weight", "scale": "weight_scale", "block_scale": "weight_block_scale"}


def assert_refuses(name, why, input, weight):
    __tracebackhide__ = True
    arguments = {"input": input, "weight": weight}
    for form in (
        arguments,
        {**arguments, "out": torch.zeros(3, 24, dtype=BF16).to(input.data.device)},
    ):
        assert_raises_untouched(nk.quantized_linear, form, f"^{name} must ", why)


def spoilt(part):
    rows = torch.atleast_2d(part.view(torch.uint8) if part.element_size() == 1 else part)
    return {
        "nothing": None,
        "text": "x",
        "another dtype": rows.to(BF16),
        "three dimensions": torch.stack([rows, rows]).view(part.dtype),
        "one dimension": rows.flatten().repeat(2).view(part.dtype),
        "no columns": rows[:, :0].view(part.dtype),
        "another device": rows.to(another_device(part.device)).view(part.dtype),
    }


@pytest.mark.parametrize("format", [*KINDS, "fp8-static"])
def test_a_bad_part_of_the_weight(format, device):
    x, weight = randn((3, 256), BF16, device), random_weight(format, 24, 256, device)
    for field, name in NAMES.items():
        part = getattr(weight, field)
        versions = {"unwanted": torch.ones(1, device=device)} if part is None else spoilt(part)
        if part is not None and field != "data" and part.numel() > 1:
            versions["a row short"] = part[:-1]
        if field == "data":
            versions["other bytes"] = part.view(torch.float8_e5m2)
        for why, bad in versions.items():
            assert_refuses(name, f"{field}: {why}", x, dataclasses.replace(weight, **{field: bad}))


def test_block_scales_of_the_other_kind(device):
    x = randn((3, 256), BF16, device)
    for format, dtype in [("nvfp4", torch.float8_e8m0fnu), ("mxfp4", torch.float8_e4m3fn)]:
        weight = random_weight(format, 24, 256, device)
        other = dataclasses.replace(weight, block_scale=weight.block_scale.view(dtype))
        assert_refuses("weight_block_scale", f"{dtype} in {format}", x, other)
        swizzled = dataclasses.replace(weight.format, swizzled=True)
        other = dataclasses.replace(weight, format=swizzled)
        assert_refuses("weight_block_scale", "not swizzled", x, other)


def test_a_weight_that_is_no_matrix_of_whole_blocks(device):
    x, weight = randn((3, 256), BF16, device), random_weight("nvfp4", 24, 256, device)
    too_wide = weight.data.new_zeros(1, 1).expand(24, 2**23 + 8)
    for why, bad in {
        "a tensor": weight.dequantize(),
        "nothing": None,
        "a stack": map_parts(lambda part: part[None], weight),
        "half a block": dataclasses.replace(weight, data=weight.data[:, :-4]),
        "too wide": dataclasses.replace(weight, data=too_wide),
        "no format": dataclasses.replace(weight, format="nvfp4"),
        "elsewhere": quantized_on(another_device(device), weight),
    }.items():
        assert_refuses("weight", why, x, bad)
    assert_refuses("input", "the width of the bytes", x[:, :128], weight)


def test_bad_codes_as_the_input(device):
    rows, weight = (
        small_integers((3, 256), CODES, device),
        random_weight("fp8-rows", 24, 256, device),
    )
    for format in ("fp8-groups", "nvfp4", "mxfp8"):
        assert_refuses("input", format, random_weight(format, 3, 256, device), weight)
    for why, data in {
        "bf16": randn((3, 256), BF16, device),
        "bytes": rows.data.view(torch.uint8),
        "too narrow": rows.data[:, :128],
        "no dimensions": rows.data[0, 0],
    }.items():
        assert_refuses("input", why, dataclasses.replace(rows, data=data), weight)
    assert_refuses("input", "no scale", dataclasses.replace(rows, scale=None), weight)
    for why, scale in {**spoilt(rows.scale), "a row short": rows.scale[:2]}.items():
        if scale is not None:
            assert_refuses("input_scale", why, dataclasses.replace(rows, scale=scale), weight)


def test_out_may_not_be_the_input_or_lie_in_the_weight(device):
    x, weight = randn((1, 128), FP32, device), random_weight("nvfp4", 128, 128, device)
    arguments = {"input": x, "weight": weight}
    assert_raises_untouched(nk.quantized_linear, {**arguments, "out": x}, "^out overlaps input")
    for field, part in named(weight).items():
        out = part.flatten().view(torch.uint8).view(FP32)[None, :128]
        pattern = rf"^out overlaps {NAMES[field]}\b"
        assert_raises_untouched(nk.quantized_linear, {**arguments, "out": out}, pattern)


def test_rows_outside_the_weight_are_not_decoded(device):
    weight = packed(random_weight("nvfp4", 24, 256, device))
    for first, count in [(-1, 2), (0, 25), (24, 1), (3, -1)]:
        with pytest.raises(ValueError, match=r"^count must"):
            decode_weight(*weight, first, count, 0)
