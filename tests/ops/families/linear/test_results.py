"""Every format on every path, in sums that are exact and in sums of ordinary values."""

import itertools

import pytest
import torch

import normkern as nk
from ops.support.compare import assert_identical, assert_mostly_identical
from ops.support.marks import each
from ops.support.placement import Layout, assert_guards_intact, dirty
from ops.support.tensors import BF16, DTYPES, FP16, FP32, randn

from .bounds import assert_exact, assert_result_within_bounds, exact, in_eager
from .paths import (
    CODES,
    FEW_TOKENS,
    INPUT_KINDS,
    MANY_TOKENS,
    PATHS,
    Failures,
    as_input,
    describe,
    small_integers,
)
from .weights import KINDS, WEIGHT_FORMATS, dyadic_weight, fitting, random_weight


@pytest.mark.kernels_ci
@pytest.mark.parametrize("format", WEIGHT_FORMATS)
@each("kind", INPUT_KINDS)
def test_exact_sums_on_every_path(kind, format, device, use_plan):
    # More rows than a tile of swizzled scales has, and a width that ends inside a step.
    width, failures = fitting(416, format), Failures()
    weight = dyadic_weight(format, 141, width, device)
    bias = small_integers((len(weight.data),), FP32, device)
    for name, path in PATHS.items():
        use_plan(path.plan)
        input = small_integers((path.tokens, width), kind, device, path.layout)
        with failures.noted():
            assert_exact({"input": input, "weight": weight, "bias": bias, "out_dtype": FP32}, name)
    failures.assert_none()


@pytest.mark.parametrize("format", WEIGHT_FORMATS)
@each("kind", INPUT_KINDS)
def test_ordinary_values_on_every_path(kind, format, device, use_plan):
    """The width is small, so that the bound notices an input's lowest bits."""
    width, failures = fitting(32, format), Failures()
    weight = random_weight(format, 70, width, device)
    bias = randn((len(weight.data),), FP16 if kind == CODES else kind, device)
    for (name, path), out_dtype in itertools.product(PATHS.items(), (None, FP32)):
        use_plan(path.plan)
        input = as_input(torch.randn(path.tokens, width), kind, device, path.layout)
        with failures.noted():
            arguments = {"input": input, "weight": weight, "bias": bias, "out_dtype": out_dtype}
            found = assert_result_within_bounds(arguments, name)
            assert found.dtype == (out_dtype or (BF16 if kind == CODES else kind))
    failures.assert_none()


@pytest.mark.parametrize("format", KINDS)
@each("dtype", DTYPES)
def test_every_bit_of_an_input_counts(dtype, format, device, use_plan):
    """Each token has one element, and the weight's values have two significant bits."""
    weight, failures = dyadic_weight(format, 70, 128, device), Failures()
    for name, path in PATHS.items():
        use_plan(path.plan)
        # With 22 significant bits, the products are exact in fp32 too.
        values = torch.randint(2**21, 2**22, (path.tokens, 1)) * 2.0**-21
        values = values * torch.eye(128)[torch.randint(128, (path.tokens,))]
        input = as_input(values, dtype, device, path.layout)
        with failures.noted():
            assert_exact({"input": input, "weight": weight, "out_dtype": FP32}, name)
    failures.assert_none()


SIZES = {
    "one row": (1, 128),
    "24 rows": (24, 2880),
    "a vocabulary": (50_257, 32),
    "the least width": (129, 1),
    "an odd width": (33, 1029),
    "an odd count of blocks": (65, 1040),
}


@pytest.mark.parametrize("format", KINDS)
@each("size", SIZES)
def test_sizes_that_fill_no_tile_between_guard_cells(size, format, device):
    rows, width = size[0], fitting(size[1], format)
    weight, failures = dyadic_weight(format, rows, width, device), Failures()
    counts = (1, 7, 9, 17, 33, FEW_TOKENS, MANY_TOKENS + 1) if device.type == "cuda" else (9,)
    for tokens, dtype in zip(counts, itertools.cycle((BF16, FP16, BF16))):
        out = dirty(torch.empty(tokens, rows, dtype=dtype, device=device), Layout(1, (0, 3)))
        arguments = {
            "input": small_integers((tokens, width), dtype, device),
            "weight": weight,
            "bias": small_integers((rows,), dtype, device),
            "out": out,
        }
        with failures.noted():
            assert assert_exact(arguments) is out
            assert_guards_intact({"out": out}, describe(arguments))
    failures.assert_none()


@pytest.mark.parametrize("format", KINDS)
@each("dtype", {"bf16": BF16, "fp16": FP16})
def test_any_number_of_blocks_may_share_a_row(dtype, format, device, use_plan):
    """The kernel in tiles takes these rows whole on one multiprocessor, and in parts on 48."""
    width, failures = fitting(4256, format), Failures()
    weight = dyadic_weight(format, 301, width, device)
    counts = (17, 33, 97, 129) if device.type == "cuda" else (17,)
    for plan, tokens in itertools.product(("many-rows plan", "GB10's plan"), counts):
        use_plan(plan)
        input = small_integers((tokens, width), dtype, device)
        with failures.noted():
            assert_exact({"input": input, "weight": weight, "out_dtype": FP32}, plan)
    failures.assert_none()


@pytest.mark.parametrize("format", KINDS)
def test_any_number_of_warps_may_share_a_row(format, device, plans):
    failures = Failures()
    for width in (128, 256, 384, 1152, 4224):
        weight = dyadic_weight(format, 200, width, device)
        inputs = [small_integers((tokens, width), BF16, device) for tokens in (2, 16, 40)]
        for plan in plans():
            for input in inputs:
                with failures.noted():
                    assert_exact({"input": input, "weight": weight, "out_dtype": FP32}, plan)
    failures.assert_none()


@pytest.mark.parametrize("format", KINDS)
@each("dtype", {"bf16": BF16, "fp16": FP16})
def test_a_row_is_the_same_alone_and_in_a_batch(dtype, format, device):
    """Only the order of a sum differs. A weight rounded to 16 bits would be 100 times as far."""
    weight, x = random_weight(format, 264, 1024, device), randn((MANY_TOKENS, 1024), dtype, device)
    expected = exact(x[:8]) @ exact(weight).T
    for tokens in (1, 8, 16, FEW_TOKENS, 300, MANY_TOKENS):
        arguments = {"input": x[:tokens], "weight": weight, "out_dtype": FP32}
        found, wanted = nk.quantized_linear(**arguments)[:8], expected[:tokens]
        # Each of the 64 instructions that add to a sum truncates it, once for each of two terms.
        error = (found - wanted).norm() / wanted.norm()
        assert error <= 2 * 64 * 2**-24, f"{describe(arguments)}: a relative error of {error:.3g}"


@pytest.mark.parametrize("format", KINDS)
def test_a_result_is_rounded_once_and_repeats(format, device):
    weight, bias = random_weight(format, 520, 256, device), randn((520,), BF16, device)
    for tokens in (FEW_TOKENS, MANY_TOKENS):
        arguments = {"input": randn((tokens, 256), BF16, device), "weight": weight, "bias": bias}
        found, where = nk.quantized_linear(**arguments), describe(arguments)
        assert_mostly_identical(found, in_eager(**arguments), where)
        assert_identical(found, nk.quantized_linear(**arguments, out_dtype=FP32).to(BF16), where)
        with torch.autocast(device.type, FP16):
            assert_identical(nk.quantized_linear(**arguments), found, where)


@pytest.mark.parametrize("tokens", [5, MANY_TOKENS])
def test_the_bias_and_the_result_may_have_any_dtype(tokens, device):
    weight = random_weight("nvfp4", 40, 64, device)
    for dtype, bias_dtype, out_dtype in itertools.product(DTYPES.values(), repeat=3):
        input, bias = randn((tokens, 64), dtype, device), randn((40,), bias_dtype, device)
        arguments = {"input": input, "weight": weight, "bias": bias, "out_dtype": out_dtype}
        assert assert_result_within_bounds(arguments, f"{bias_dtype} bias").dtype == out_dtype


@pytest.mark.parametrize("format", ["fp8-static", "fp8-rows", "fp8-rows-padded"])
def test_the_input_may_be_a_producers_result(format, device):
    x, weight = randn((3, 5, 256), BF16, device), random_weight("fp8-rows", 72, 256, device)
    rows = nk.rmsnorm_quant(x, None, random_weight(format, 4, 16, device).format)
    found = assert_result_within_bounds({"input": rows, "weight": weight})
    assert (found.dtype, found.shape) == (BF16, (*rows.data.shape[:-1], 72))


def test_a_weight_without_rows_gives_a_result_without_columns(device):
    x = randn((3, 128), BF16, device).requires_grad_()
    for format in KINDS:
        out = nk.quantized_linear(x, random_weight(format, 0, 128, device))
        assert out.shape == (3, 0)
        assert_identical(torch.autograd.grad(out.sum(), x)[0], torch.zeros_like(x), format)
