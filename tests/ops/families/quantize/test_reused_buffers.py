"""A `Quantized` that a producer fills through `out=` decodes rightly, or is left untouched."""

import dataclasses
import itertools

import pytest
import torch

import normkern as nk
from ops.support.compare import assert_identical, named
from ops.support.formats import ALL_FORMATS, format_on
from ops.support.marks import each
from ops.support.tensors import BF16, map_tensors, randn

from .cases import PRODUCERS

pytestmark = pytest.mark.kernels_ci


def assert_refused_untouched(call, out):
    __tracebackhide__ = True
    originals = map_tensors(torch.clone, named(out))
    with pytest.raises(ValueError, match=r"\bout\b"):
        call(out=out)
    assert_identical(out, originals, "after the refusal")


@each("case", PRODUCERS)
@pytest.mark.parametrize("make", [nk.NVFP4, nk.MXFP8, nk.MXFP4])
@pytest.mark.parametrize("swizzled", [False, True], ids=["into-swizzled", "into-plain"])
def test_the_other_order_of_block_scales_is_refused(case, make, swizzled, device):
    # Whole tiles, so that the block scales have one shape in both orders.
    first, second = (case.arguments((128, 128), device) for _ in range(2))
    out = case.op(**{**first, "format": make(swizzled=not swizzled)})
    second["format"] = make(swizzled=swizzled)
    assert_refused_untouched(lambda out: case.op(**second, out=out), out)


@each("case", PRODUCERS)
@pytest.mark.parametrize("make", [nk.FP8, nk.NVFP4])
def test_a_given_scale_is_never_an_output(case, make, device):
    # One row, so that a computed scale has the shape of the given one.
    arguments, scale = case.arguments((1, 128), device), torch.full((1, 1), 0.03, device=device)
    out = case.op(**{**arguments, "format": make(scale=scale)})
    for format in (make(), make(scale=scale * 2)):
        assert_refused_untouched(
            lambda out, f=format: case.op(**arguments | {"format": f}, out=out), out
        )


@pytest.mark.parametrize("make", [nk.FP8, nk.NVFP4])
def test_a_given_scale_that_lies_in_an_output_is_refused(make, device):
    x = randn((1, 128), BF16, device)
    rms = torch.ones(1, 1, device=device)
    format = make(scale=rms)
    out = dataclasses.replace(nk.rmsnorm_quant(x, None, format), rms=rms)
    assert_refused_untouched(lambda out: nk.rmsnorm_quant(x, None, format, out=out), out)


@pytest.mark.parametrize("shape", [(128, 128), (1, 128)])
def test_any_format_into_the_result_of_any_other(shape, device):
    x, y = randn(shape, BF16, device), randn(shape, BF16, device, spread=5.0)
    formats = {name: format_on(device, format) for name, format in ALL_FORMATS.items()}
    for old, new in itertools.product(formats, formats):
        out, where = nk.quantize(x, formats[old]), f"{new} into {old}"
        originals = map_tensors(torch.clone, named(out))
        try:
            result = nk.quantize(y, formats[new], out=out)
        except ValueError:
            assert old != new, where
            assert_identical(out, originals, where)
        else:
            expected = nk.quantize(y, formats[new]).dequantize()
            assert_identical(result.dequantize(), expected, where)
            assert_identical(out.dequantize(), expected, where)


@pytest.mark.parametrize(
    ("old", "new"), [(nk.NVFP4(), nk.NVFP4(divisor=6.0)), (nk.FP8(), nk.FP8(power_of_two=True))]
)
def test_an_option_that_does_not_change_the_decoding_is_accepted(old, new, device):
    x = randn((3, 128), BF16, device)
    out = nk.quantize(x, old)
    assert nk.quantize(x, new, out=out).format == new
    assert_identical(out, nk.quantize(x, new))
