"""Quantising zeros, tiny and huge values, infinities and NaNs."""

import dataclasses
import itertools

import pytest
import torch

import normkern as nk
from ops.reference import codes
from ops.support.compare import assert_identical, bits
from ops.support.formats import ALL_FORMATS, FORMATS, format_on, width_step, widths_for
from ops.support.marks import each
from ops.support.shapes import KINDS_OF_WIDTH
from ops.support.tensors import BF16, DTYPES, FP32, map_tensors

from .cases import PRODUCERS

pytestmark = pytest.mark.kernels_ci

DYNAMIC = {name: format for name, format in FORMATS.items() if "static" not in name}


def quantize_on(device, x, format):
    return nk.quantize(x.to(device), format_on(device, format))


@each("format", FORMATS)
def test_zeros_decode_to_zeros_under_finite_scales(format, device):
    x = torch.randn(3, 512)
    x[0], x[1, 128:256] = 0, 0
    result = quantize_on(device, x.to(BF16), format)
    assert codes.element_scales(result).isfinite().all()
    assert not codes.element_codes(result)[x == 0].any()
    assert not result.dequantize().cpu()[x == 0].any()


@each("case", PRODUCERS)
def test_every_producer_turns_zero_rows_into_zeros(case, device):
    for name, format in ALL_FORMATS.items():
        arguments = map_tensors(
            torch.zeros_like, case.but(format=format).arguments((2, 128), device)
        )
        assert not case.op(**arguments).dequantize().any(), name


@each("format", FORMATS)
@pytest.mark.parametrize("largest", [6e-38, 1e-42, 1e-33])
def test_tiny_rows_have_finite_scales_and_no_nan(format, largest, device):
    x = torch.linspace(-1, 1, 256).double().mul(largest).float()[None]
    result = quantize_on(device, x, format)
    assert result.scale is None or result.scale.reciprocal().isfinite().all()
    assert ((result.dequantize().cpu() - x).abs() <= x.abs()).all()


# Subnormal ones, the smallest normal one, and one whose product with a block scale is subnormal.
TINY_SCALES = [1e-45, 1e-39, 2.0**-126, 1e-36]


@each("case", PRODUCERS)
@pytest.mark.parametrize("make", [nk.FP8, nk.NVFP4])
def test_zeros_stay_zeros_under_a_tiny_given_scale(case, make, device):
    for scale, dtype in itertools.product(TINY_SCALES, DTYPES.values()):
        tiny = case.but(dtype, format=make(scale=torch.tensor([scale])))
        result = case.op(**map_tensors(torch.zeros_like, tiny.arguments((2, 128), device)))
        assert not bits(result.data).any(), (scale, dtype)
        assert not result.dequantize().any(), (scale, dtype)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_vllms_op_keeps_zeros_under_a_tiny_scale(dtype, device):
    x = torch.zeros(2, 256, dtype=BF16, device=device)
    for scale in TINY_SCALES:
        out = torch.ones(2, 128, dtype=torch.uint8, device=device)
        nk.silu_and_mul_quant(out.view(dtype), x, torch.tensor([scale], device=device))
        assert not out.any(), scale


@pytest.mark.parametrize("make", [nk.FP8, nk.NVFP4])
@each("dtype", {"bf16": BF16, "fp32": FP32})
def test_a_tiny_scale_gives_the_codes_of_a_larger_row_under_a_larger_scale(make, dtype, device):
    x = (torch.randn(4, 256, dtype=torch.float64) * 2.0**-124).to(dtype)
    x[0, :32], x[1, 5], x[2, 70] = 0, 1.0, -1.0  # The last two saturate.
    for scale in torch.tensor(TINY_SCALES[1:]).split(1):
        found = quantize_on(device, x, make(scale=scale))
        expected = nk.quantize(x * 2.0**80, make(scale=scale * 2.0**80))
        assert_identical(dataclasses.replace(found, scale=expected.scale), expected, f"{scale}")


@each("format", DYNAMIC)
def test_huge_rows_keep_their_precision(format, device):
    x = torch.randn(2, 256)
    expected = quantize_on(device, x, format).dequantize() * 2.0**124
    assert_identical(quantize_on(device, x * 2.0**124, format).dequantize(), expected)


@each("dtype", {"bf16": BF16, "fp32": FP32})
@pytest.mark.parametrize("exponent", [-100, 0, 100, 109, 112, 115])
def test_nvfp4_rounds_the_neighbours_of_every_tie(dtype, exponent, device):
    """Products within a few bits of a tie, which an inexact multiplier or sum would move."""
    ties = ((codes.E2M1[1:] + codes.E2M1[:-1]) / 2).float()
    for mantissa in (1.0, 1.125, 1.25, 1.375, 1.5, 1.75):
        for nudge in range(-3, 4):
            scale = torch.tensor([(mantissa + nudge * 2.0**-23) * 2.0**exponent])
            block = torch.cat([ties, -ties, torch.tensor([6.0, -6.0])])
            x = (codes.E4M3[1:, None] * block * mantissa * 2.0**exponent).to(dtype)
            result = quantize_on(device, x, nk.NVFP4(scale=scale))

            products = x.float() * (1 / scale / codes.block_scales(result).float())
            magnitudes = products.abs()[..., None]
            passed = torch.where(torch.arange(7) % 2 == 1, magnitudes >= ties, magnitudes > ties)
            expected = passed.sum(-1) + 8 * products.signbit()
            assert torch.equal(codes.element_codes(result), expected), (mantissa, nudge)


@pytest.mark.parametrize("excess", [1.04, 10.0, 1e30, torch.inf])
def test_values_beyond_a_given_scale_saturate(excess, device):
    signs = torch.tensor([1.0, -1.0]).repeat(2, 16)
    scale = torch.tensor([0.5])
    for format, top in [(nk.FP8(scale=scale), 448 * 0.5), (nk.NVFP4(scale=scale), 6 * 448 * 0.5)]:
        result = quantize_on(device, signs * top * excess, format)
        assert_identical(result.dequantize(), signs * top, type(format).__name__)


def test_a_block_scale_of_ten_thousand_saturates(device):
    result = quantize_on(device, torch.full((1, 16), 6e4), nk.NVFP4(scale=torch.ones(1)))
    assert codes.block_scales(result).item() == 448
    assert (codes.elements(result) == 6).all()


@each("format", DYNAMIC)
def test_an_infinity_is_scaled_as_the_largest_fp32_and_saturates(format, device):
    x = torch.randn(2, 256)
    x[0, 3], x[1, 200] = torch.inf, -torch.inf
    result, finite = (quantize_on(device, rows, format) for rows in (x, x.nan_to_num()))
    assert torch.equal(codes.element_scales(result), codes.element_scales(finite))
    top = x.sign() * codes.grid_of(format)[-1]
    assert torch.equal(codes.elements(result), codes.elements(finite).where(x.isfinite(), top))


@each("format", FORMATS)
@each("dtype", DTYPES)
def test_a_nan_survives_and_spoils_only_what_shares_its_scale(format, dtype, device):
    per_row = format in (nk.FP8(), nk.NVFP4())
    for width in KINDS_OF_WIDTH[:3]:
        x = torch.randn(4, width).to(dtype)
        x[0, 0], x[1, width // 2 + 5], x[2, -1] = torch.nan, -torch.nan, torch.nan
        reach = width if per_row else width_step(format)
        expected = x.isnan().view(4, -1, reach).any(-1).repeat_interleave(reach, -1)
        found = quantize_on(device, x, format).dequantize().isnan()
        assert_identical(found, expected, f"width {width}")


@each("case", PRODUCERS)
def test_a_nan_passes_through_every_producer(case, device):
    for name, format in ALL_FORMATS.items():
        arguments = case.but(format=format).arguments((2, 256), device)
        arguments["input"][0, 77].fill_(torch.nan)
        found = case.op(**arguments).dequantize().isnan().cpu()
        assert found[0, 77] and not found[1:].any(), name


@pytest.mark.parametrize(("value", "scale_byte"), [(0.0, 0), (1e-6, 0), (torch.nan, 0x7F)])
def test_an_nvfp4_block_without_a_usable_scale_has_zero_codes(value, scale_byte, device):
    result = quantize_on(device, torch.full((1, 16), -value), nk.NVFP4(scale=torch.ones(1)))
    assert bits(result.block_scale).item() == scale_byte
    assert not result.data.any()


def hard_rows(width, dtype):
    """Every exponent, exact ties, their neighbours, and sprinklings of the special values."""
    kind = torch.finfo(dtype)
    gaussian = torch.randn(12, width)
    exponents = torch.linspace(-1.2, 1, 12)[:, None] * torch.tensor(kind.max).log2()
    by_row = gaussian * torch.exp2(exponents - 3)
    by_element = gaussian[:2] * torch.exp2(torch.randint(-24, 8, (2, width)))
    # Few mantissa bits under a maximum of 448 or 6 make scales powers of two, and many ties.
    ties = torch.randint(-24, 25, (4, width)) / 4
    ties[:2] *= 32
    ties[:2].clamp_(-448, 448)
    nudged = torch.nextafter(ties.to(dtype), torch.randn(4, width).to(dtype) * 1000)
    any_bits = torch.randint(256, (2, width * kind.bits // 8), dtype=torch.uint8).view(dtype)
    specials = [0.0, -0.0, torch.inf, -torch.inf, torch.nan, kind.max, kind.tiny / 4]
    sprinkled = gaussian[: len(specials)].clone()
    sprinkled[:, ::97] = torch.tensor(specials)[:, None]
    constant = torch.tensor(specials)[:, None].expand(-1, width)
    parts = (by_row, by_element, ties, nudged, any_bits, any_bits.nan_to_num(), sprinkled, constant)
    return torch.cat([part.to(dtype) for part in parts])


@each("format", ALL_FORMATS)
def test_the_gpu_writes_the_cpus_bytes(format, cuda):
    for dtype in DTYPES.values():
        for width in widths_for(format, (72, 769, 7168, *([41_000] if dtype == FP32 else []))):
            x = hard_rows(width, dtype)
            expected = nk.quantize(x, format)
            assert_identical(quantize_on(cuda, x, format), expected, f"{dtype}, width {width}")
