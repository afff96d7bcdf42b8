"""What each format stores: its tensors, its scales and the code of every element."""

import dataclasses

import pytest
import torch

import normkern as nk
from ops.reference import codes
from ops.support.compare import assert_identical, bits, named
from ops.support.formats import (
    ALL_FORMATS,
    FORMATS,
    ROW_PADDED_FORMATS,
    SWIZZLED_FORMATS,
    format_on,
    width_step,
    widths_for,
)
from ops.support.marks import each
from ops.support.placement import dirty_quantized
from ops.support.shapes import KINDS_OF_WIDTH
from ops.support.tensors import BF16, DTYPES, FP32, randn

from .cases import PRODUCERS

E4M3, E8M0, BYTES = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint8

# For an input of shape (2, 3, 384): the dtype and shape of data, scale and block_scale.
FIELDS = {
    "fp8-static": [(E4M3, 2, 3, 384), (FP32, 1), None],
    "fp8-rows": [(E4M3, 2, 3, 384), (FP32, 2, 3, 1), None],
    "fp8-groups": [(E4M3, 2, 3, 384), (FP32, 2, 3, 3), None],
    "fp8-groups-pow2": [(E4M3, 2, 3, 384), (FP32, 2, 3, 6), None],
    "fp8-static-padded": [(E4M3, 8, 384), (FP32, 1), None],
    "fp8-rows-padded": [(E4M3, 8, 384), (FP32, 8, 1), None],
    "fp8-groups-padded": [(E4M3, 8, 384), (FP32, 8, 3), None],
    "fp8-row-major-padded": [(E4M3, 16, 384), (FP32, 16, 6), None],
    "nvfp4": [(BYTES, 2, 3, 192), (FP32, 2, 3, 1), (E4M3, 2, 3, 24)],
    "nvfp4-static": [(BYTES, 2, 3, 192), (FP32, 1), (E4M3, 2, 3, 24)],
    "nvfp4-swizzled": [(BYTES, 2, 3, 192), (FP32, 2, 3, 1), (E4M3, 128, 24)],
    "mxfp8": [(E4M3, 2, 3, 384), None, (E8M0, 2, 3, 12)],
    "mxfp8-swizzled": [(E4M3, 2, 3, 384), None, (E8M0, 128, 12)],
    "mxfp4": [(BYTES, 2, 3, 192), None, (E8M0, 2, 3, 12)],
    "mxfp4-swizzled": [(BYTES, 2, 3, 192), None, (E8M0, 128, 12)],
}


def varied_rows(width, dtype):
    """Rows whose size changes every few columns, so that a scale in the wrong place shows."""
    sizes = torch.exp2(torch.randint(-6, 4, (3, width // 8 + 1))).repeat_interleave(8, -1)
    return (torch.randn(3, width) * sizes[:, :width]).to(dtype)


def amax(x, size):
    return x.float().abs().unflatten(-1, (-1, size)).amax(-1)


def next_power_of_two(x):
    return torch.exp2(torch.log2(x.double()).ceil())


@pytest.mark.kernels_ci
@pytest.mark.parametrize("name", ALL_FORMATS)
def test_fields(name, device):
    format = format_on(device, ALL_FORMATS[name])
    result = nk.quantize(randn((2, 3, 384), BF16, device), format)
    tensors = (result.data, result.scale, result.block_scale)
    assert [t if t is None else (t.dtype, *t.shape) for t in tensors] == FIELDS[name]
    assert result.format is format
    assert (result.rms, result.residual, result.normed) == (None, None, None)
    assert result.data.is_contiguous()


def test_group_scales_lie_in_the_order_asked_for(device):
    x = randn((2, 3, 512), BF16, device)
    by_column = nk.quantize(x, nk.FP8(group_size=128))
    by_row = nk.quantize(x, nk.FP8(group_size=128, scale_layout="row"))
    assert by_column.scale.view(6, 4).stride() == (1, 6)
    assert by_row.scale.is_contiguous()
    assert_identical(by_column, by_row)


@each("format", FORMATS)
@each("dtype", DTYPES)
def test_every_element_has_the_nearest_code_under_its_stored_scale(format, dtype, device):
    for width in widths_for(format, (1, 72, 769, 7168, 41_000)):
        x = varied_rows(width, dtype)
        result = nk.quantize(x.to(device), format_on(device, format))
        elements, scales = codes.elements(result), codes.element_scales(result)
        wanted = (x / scales).where(scales > 0, 0.0)
        # The quotient is formed in fp32, through a reciprocal, and may cross a near tie.
        limit = codes.distance_to_grid(wanted, codes.grid_of(format)) + 2**-21 * wanted.abs()
        wrong = ~((elements - wanted).abs() <= limit)
        assert not wrong.any(), f"width {width}: {wanted[wrong][:5]} became {elements[wrong][:5]}"
        decoded = result.dequantize().cpu()
        torch.testing.assert_close(decoded, (elements * scales).float(), rtol=2**-23, atol=0)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("group_size", [None, 64, 128])
@pytest.mark.parametrize("power_of_two", [False, True])
def test_an_fp8_scale_is_amax_over_448(group_size, power_of_two, device):
    format = nk.FP8(group_size=group_size, power_of_two=power_of_two)
    for width in KINDS_OF_WIDTH:
        x = varied_rows(width, BF16)
        expected = amax(x, group_size or width) / 448
        expected = next_power_of_two(expected).float() if power_of_two else expected
        assert_identical(nk.quantize(x.to(device), format).scale, expected, f"width {width}")


@pytest.mark.kernels_ci
@each(
    "format",
    {"rows": nk.NVFP4(), "divisor": nk.NVFP4(divisor=1000), "given": FORMATS["nvfp4-static"]},
)
def test_nvfp4_scales(format, device):
    for width in KINDS_OF_WIDTH:
        x = varied_rows(width, BF16)
        scale = amax(x, width) / format.divisor if format.scale is None else format.scale
        block_scale = (amax(x, 16) / 6 / scale).clamp(max=448).to(E4M3)
        result = nk.quantize(x.to(device), format_on(device, format))
        assert_identical(
            {"scale": result.scale, "block_scale": result.block_scale},
            {"scale": scale, "block_scale": block_scale},
            f"width {width}",
        )


@each("format", {"mxfp8": nk.MXFP8(), "mxfp4": nk.MXFP4()})
def test_an_mx_scale_is_the_least_power_of_two_that_avoids_clipping(format, device):
    top = codes.grid_of(format)[-1].float()
    x = varied_rows(2048, FP32)
    # Blocks whose maximum is exactly at the top of a scale's range, and one step beyond it.
    x[0, 0], x[0, 32] = top * 64, torch.nextafter(top * 64, top * 128)
    result = nk.quantize(x.to(device), format)
    assert torch.equal(codes.block_scales(result), next_power_of_two(amax(x, 32).double() / top))


@each("format", {"fp8": nk.FP8(scale=torch.ones(1)), "mxfp8": nk.MXFP8()})
@each("dtype", DTYPES)
def test_e4m3_ties_go_to_the_even_code(format, dtype, device):
    ties = (codes.E4M3[:-1] + codes.E4M3[1:]) / 2
    x = torch.stack([ties, -ties, torch.full_like(ties, 448), *[ties] * 29], -1)
    found = codes.element_codes(nk.quantize(x.to(device, dtype), format_on(device, format)))
    even = (torch.arange(126) + 1) // 2 * 2
    assert found[:, :2].tolist() == torch.stack([even, even + 128], -1).tolist()


@pytest.mark.kernels_ci
@each("format", {"nvfp4": nk.NVFP4(scale=torch.ones(1)), "mxfp4": nk.MXFP4()})
@each("dtype", DTYPES)
def test_e2m1_ties_go_to_the_even_code_and_the_low_nibble_is_first(format, dtype, device):
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0]
    block = [0.5, 1.0, *ties, 6.0, -0.1, -0.75, -2.5, -5.0, -6.0, 0.0]
    result = nk.quantize(torch.tensor(block * 2).to(device, dtype), format_on(device, format))
    assert result.data.tolist() == [0x21, 0x20, 0x42, 0x64, 0x76, 0xA8, 0xEC, 0x0F] * 2


@pytest.mark.parametrize("spread", [0.02, 1.0, 10_000.0])
def test_nvfp4s_error_does_not_follow_the_inputs_size(spread, device):
    x, format = randn((32, 7168), BF16, device, spread=spread), nk.NVFP4()
    weight = torch.full((7168,), 0.3, device=device)  # Constant, so that the rows stay Gaussian.
    normed = torch.nn.functional.rms_norm(x.double(), (7168,), weight.double(), 1e-6)
    pairs = [(nk.quantize(x, format), x.double()), (nk.rmsnorm_quant(x, weight, format), normed)]
    for result, exact in pairs:
        error = (result.dequantize() - exact).norm() / exact.norm()
        assert error.item() == pytest.approx(0.095, abs=0.002)


@each("format", SWIZZLED_FORMATS)
@each("case", PRODUCERS)
def test_swizzled_scales_and_their_padding(case, format, device, plans):
    plain_format = dataclasses.replace(format, swizzled=False)
    shapes = [(rows, width) for rows in (1, 33, 129) for width in (3 * width_step(format), 5472)]
    for shape in [*shapes, (256, 128), (2, 41_120), (2, 262_176)]:
        arguments = case.but(format=format).arguments(shape, device)
        plain = case.op(**{**arguments, "format": plain_format})
        block_scale = codes.swizzled(plain.block_scale).to(device).view(plain.block_scale.dtype)
        expected = dataclasses.replace(plain, format=format, block_scale=block_scale)
        for plan in plans():
            out, _ = dirty_quantized(expected)
            assert_identical(case.op(**arguments, out=out), expected, f"{shape}, {plan}")
        assert_identical(out.dequantize(), plain.dequantize(), f"{shape}, dequantised")


@each("format", ROW_PADDED_FORMATS)
@each("case", PRODUCERS)
def test_padding_rows_are_zero(case, format, device):
    for rows, width in [(1, 72), (33, 769), (16, 128), (3, 2304), (1, 41_088)]:
        (width,) = widths_for(format, [width])
        arguments = case.but(format=format).arguments((rows, width), device)
        plain_format = dataclasses.replace(arguments["format"], pad_rows_to=1)
        expected = named(case.op(**{**arguments, "format": plain_format}))
        for name in ("data", "scale") if format.scale is None else ("data",):
            padding = (0, 0, 0, -rows % format.pad_rows_to)
            padded = torch.nn.functional.pad(bits(expected[name]), padding)
            expected[name] = padded.view(expected[name].dtype)
        out, _ = dirty_quantized(case.op(**arguments))
        assert_identical(case.op(**arguments, out=out), expected, f"{rows} rows of {width}")


@each("format", ALL_FORMATS)
def test_dequantize_takes_a_dtype_and_a_single_row(format, device):
    format = format_on(device, format)
    x = randn((256,), BF16, device)
    expected = nk.quantize(x[None], format).dequantize().to(BF16)
    assert_identical(nk.quantize(x, format).dequantize(BF16).view(-1, 256), expected)


@pytest.mark.parametrize("make", [nk.FP8, nk.NVFP4])
@pytest.mark.parametrize("shape", [(), (1,), (1, 1)], ids=str)
def test_a_given_scale_is_returned_as_it_came(make, shape, device):
    x, scale = randn((3, 64), BF16, device), torch.full(shape, 0.02, device=device)
    result = nk.quantize(x, make(scale=scale))
    assert result.scale is scale
    assert_identical(result.dequantize(), nk.quantize(x, make(scale=scale.view(1))).dequantize())


def test_formats_are_immutable_values():
    scale = torch.ones(1)
    assert len({nk.FP8(), nk.FP8(), nk.FP8(group_size=64), nk.MXFP8(), nk.MXFP4()}) == 4
    assert nk.NVFP4(scale=scale) == nk.NVFP4(scale=scale) != nk.NVFP4(scale=scale.clone())
    with pytest.raises(dataclasses.FrozenInstanceError):
        nk.FP8().group_size = 64
    with pytest.raises(TypeError, match="keyword"):
        nk.FP8(scale)


def test_quantized_is_frozen_and_not_a_tuple():
    result = nk.quantize(torch.ones(32), nk.FP8())
    assert not isinstance(result, tuple)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.scale = None
