"""Every code under every scale, values at the ends of a dtype's range, and NaN."""

import pytest
import torch

import normkern as nk
from normkern.ops.linear.operators import decode_weight
from normkern.ops.linear.weights import DTYPES as DTYPE_CODES
from normkern.ops.linear.weights import packed
from ops.reference import codes
from ops.reference.intervals import FLOOR, Interval
from ops.support.compare import assert_identical, bits, named
from ops.support.marks import each
from ops.support.quantized import quantized_on
from ops.support.tensors import BF16, DTYPES, FP16, FP32, randn

from .bounds import assert_exact, assert_result_within_bounds, assert_within, exact
from .paths import INPUT_KINDS, PATHS, Failures, as_input, describe, small_integers
from .weights import KINDS, WEIGHT_FORMATS, dyadic_weight, from_codes, random_weight

CODE_FORMATS = ("fp8-rows", "fp8-groups", "nvfp4", "nvfp4-swizzled", "mxfp8", "mxfp4-swizzled")


def every_code_under_every_scale(format, width, device):
    """A row has one code, in a column that moves along, and zeros. So a NaN hides nothing."""
    chosen = WEIGHT_FORMATS[format]
    count = 16 if codes.grid_of(chosen) is codes.E2M1 else 256
    row = torch.arange(count * (5 if isinstance(chosen, nk.FP8) else 256))
    elements = torch.zeros(len(row), width, dtype=torch.uint8)
    elements[row, (row + row // count) % width] = (row % count).to(torch.uint8)
    block_codes = (row // count)[:, None].expand(-1, width // 16)
    powers = 2.0 ** (row[:, None] // count % 5 * 8 - 16)
    return quantized_on(device, from_codes(format, elements, block_codes, powers.expand))


def exactly(value):
    """But for what lies outside fp32's normal range."""
    error = torch.zeros_like(value).masked_fill((value != 0) & (value.abs() < FLOOR), FLOOR)
    return Interval(value, error.masked_fill(value.abs() >= 2.0**128, torch.inf))


@pytest.mark.parametrize("format", CODE_FORMATS)
def test_every_code_under_every_scale(format, device, use_plan):
    width, failures = 128 if format == "fp8-groups" else 32, Failures()
    weight = every_code_under_every_scale(format, width, device)
    values = exact(weight).sum(-1)
    assert values.isnan().any()
    paths = PATHS if device.type == "cuda" else {"the CPU's": PATHS["one tile of rows"]}
    for name, path in paths.items():
        use_plan(path.plan)
        ones = torch.ones(path.tokens, width)
        for kind in INPUT_KINDS.values():
            input = small_integers(ones.shape, kind, device, path.layout)
            input.data.copy_(ones.to(input.data.dtype))
            arguments = {"input": input, "weight": weight, "out_dtype": FP32}
            # A scale of the input would only move the end of the range.
            if isinstance(input, nk.Quantized):
                input.scale.fill_(1.0)
            found = nk.quantized_linear(**arguments)[[0, -1]]
            with failures.noted():
                assert_within(found, exactly(values.expand(2, -1)), f"{describe(arguments)} {name}")
    failures.assert_none()


@pytest.mark.parametrize("format", CODE_FORMATS)
def test_every_code_under_every_scale_is_decoded_for_the_gradient(format, device):
    weight = every_code_under_every_scale(format, 128 if format == "fp8-groups" else 32, device)
    expected = exactly(exact(weight))
    for name, dtype in DTYPES.items():
        found = decode_weight(*packed(weight), 0, len(weight.data), DTYPE_CODES[dtype])
        assert_within(found, expected, name)


@pytest.mark.parametrize("format", KINDS)
def test_fp16_rows_of_60000_under_small_weights(format, device, use_plan):
    spread = 0.02 if "static" in format else 1e-3  # A given scale has no room for smaller ones.
    weight, failures = random_weight(format, 70, 128, device, spread=spread), Failures()
    for name, path in PATHS.items():
        use_plan(path.plan)
        input = as_input(torch.full((path.tokens, 128), 60_000.0), FP16, device, path.layout)
        with failures.noted():
            found = assert_result_within_bounds({"input": input, "weight": weight}, name)
            assert found.isfinite().all() and found.abs().max() > 100, name
    failures.assert_none()


@pytest.mark.parametrize("format", KINDS)
def test_subnormal_fp16_inputs_count(format, device, use_plan):
    weight, failures = dyadic_weight(format, 70, 128, device), Failures()
    for name, path in PATHS.items():
        use_plan(path.plan)
        values = torch.randint(-1023, 1024, (path.tokens, 128)) * 2.0**-24
        input = as_input(values, FP16, device, path.layout)
        with failures.noted():
            assert_exact({"input": input, "weight": weight, "out_dtype": FP32}, name)
    failures.assert_none()


@pytest.mark.parametrize("format", KINDS)
@each("dtype", {"bf16": BF16, "fp16": FP16})
def test_a_long_sum_with_a_mean_is_within_a_rounding(dtype, format, device, use_plan):
    """Every truncation then errs the same way."""
    weight = random_weight(format, 24, 32_768, device, mean=0.5)
    matrix, failures = exact(weight), Failures()
    paths = PATHS if device.type == "cuda" else {"the CPU's": PATHS["one tile of rows"]}
    for name, path in paths.items():
        use_plan(path.plan)
        row = torch.randn(1, 32_768) + 1
        input = as_input(row.to(dtype).expand(path.tokens, -1), dtype, device, path.layout)
        arguments = {"input": input, "weight": weight, "out_dtype": FP32}
        value = (exact(input[:1]) @ matrix.T).expand(path.tokens, -1)
        rounding = Interval(value, value.abs() * torch.finfo(dtype).eps / 2)
        with failures.noted():
            found = nk.quantized_linear(**arguments)
            assert_within(found, rounding, f"{describe(arguments)} {name}")
    failures.assert_none()


@pytest.mark.kernels_ci
@pytest.mark.parametrize("format", KINDS)
@each("kind", INPUT_KINDS)
def test_a_tokens_garbage_shows_in_its_own_row_alone(kind, format, device, use_plan):
    weight = random_weight(format, 70, 160, device)
    width = weight.data.shape[1] * (2 if weight.data.dtype == torch.uint8 else 1)
    for name, path in PATHS.items():
        use_plan(path.plan)
        input = as_input(torch.randn(path.tokens, width), kind, device, path.layout)
        expected, where = nk.quantized_linear(input, weight), f"{format}, {name}"
        if isinstance(input, nk.Quantized):
            bits(input.data)[0, 0], input.scale[-1] = 0x7F, torch.inf
        else:
            input[0, 0], input[-1, -1] = torch.nan, torch.inf
        found = nk.quantized_linear(input, weight)
        assert_identical(found[1:-1], expected[1:-1], where)
        assert found[0].isnan().all() and not found[-1].isfinite().any(), where


@pytest.mark.parametrize("format", ["fp8-rows", "fp8-groups", "nvfp4", "mxfp8", "mxfp4"])
@each("kind", INPUT_KINDS)
def test_a_nan_in_the_weight_shows_in_its_own_column_alone(kind, format, device, use_plan):
    spoilt_rows, others = [0, 37, 69], [row for row in range(70) if row not in (0, 37, 69)]
    weight = random_weight(format, 70, 256, device)
    # Four-bit codes have no NaN.
    parts = [name for name, part in named(weight).items() if part.dtype != torch.uint8]
    for name, path in PATHS.items():
        use_plan(path.plan)
        input = as_input(torch.randn(path.tokens, 256), kind, device, path.layout)
        expected = nk.quantized_linear(input, weight)
        for part in parts:
            spoilt, where = quantized_on(device, weight), f"{name}, a NaN in {part}"
            # With every bit set, a value of each of these dtypes is a NaN.
            bits(getattr(spoilt, part))[spoilt_rows, -1] = -1 if part == "scale" else 255
            found = nk.quantized_linear(input, spoilt)
            assert_identical(found[:, others], expected[:, others], where)
            assert found[:, spoilt_rows].isnan().all(), where


def test_a_result_beyond_fp16_is_infinite_there_and_finite_in_fp32(device):
    x, weight = randn((3, 64), FP16, device).fill_(60_000), dyadic_weight("nvfp4", 24, 64, device)
    arguments = {"input": x, "weight": weight}
    assert assert_result_within_bounds(arguments).isinf().any()
    assert assert_result_within_bounds({**arguments, "out_dtype": FP32}).isfinite().all()
