"""Inputs that overflow or cancel unless the arithmetic is in fp32 and in the right order."""

import pytest
import torch
import torch.nn.functional as F

import normkern as nk
from ops.support.compare import assert_accurate, assert_identical
from ops.support.marks import each
from ops.support.shapes import KINDS_OF_WIDTH
from ops.support.tensors import BF16, DTYPES, FP16, FP32, randn

WIDTHS = (13, 769, *KINDS_OF_WIDTH)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("rounding", ["once", "stepwise"])
@pytest.mark.parametrize(("value", "factor"), [(300.0, 1.0), (60_000.0, 1.0), (30_000.0, 4.0)])
def test_fp16_rows_do_not_overflow(value, factor, rounding, device):
    for width in (64, *KINDS_OF_WIDTH[1:]):
        signs = torch.tensor([1.0, -1.0], dtype=FP16, device=device).repeat(2, width // 2)
        x, weight = signs * value, torch.full((width,), factor, dtype=FP16, device=device)
        results = {
            "rmsnorm": nk.rmsnorm(x, weight, rounding=rounding),
            "layernorm": nk.layernorm(x, weight, rounding=rounding),
            "add_rmsnorm": nk.add_rmsnorm(x / 2, x / 2, weight, rounding=rounding)[0],
            # The product with the gate is beyond fp16.
            "gated_rmsnorm": nk.gated_rmsnorm(
                x, x.abs(), weight, gate_first=True, rounding=rounding
            ),
            "rmsnorm_quant": nk.rmsnorm_quant(x, weight, nk.FP8(), rounding=rounding).dequantize(
                FP16
            ),
        }
        assert_identical(results, dict.fromkeys(results, signs * factor), f"width {width}")


@pytest.mark.parametrize("op", [nk.rmsnorm, nk.layernorm])
def test_the_weight_offset_is_added_in_fp32(op, device):
    # In bf16 the factors would be 1 and 16.75.
    weight = torch.tensor([0.002, 15.8125], dtype=BF16, device=device).repeat(32)
    signs = torch.tensor([1.0, -1.0], device=device).repeat(3, 32)
    result = op(signs.to(BF16), weight, eps=0.0, weight_offset=1.0, out_dtype=FP32)
    torch.testing.assert_close(result, signs * (1 + weight.float()), rtol=2**-22, atol=0)


@pytest.mark.parametrize(("mean", "spread"), [(1450.0, 0.5), (-30_000.0, 3.0)])
def test_variance_survives_a_large_mean(mean, spread, device, plans):
    for width in WIDTHS:
        # The error is that of each row's mean, so it takes a few rows to compare two of them.
        x = randn((16, width), FP32, device, mean, spread)
        eager, exact = F.layer_norm(x, (width,)), F.layer_norm(x.double(), (width,))
        for plan in plans():
            assert_accurate(nk.layernorm(x), eager, exact, f"width {width}, {plan}")


@each("dtype", DTYPES)
def test_layernorm_of_a_constant_row_is_the_bias(dtype, device):
    values = torch.tensor([[0.0], [0.1], [-3.0], [1450.3]], dtype=dtype, device=device)
    for width in (1, *WIDTHS):
        weight, bias = randn((2, width), dtype, device, mean=8.0)
        result = nk.layernorm(values.repeat(1, width), weight, bias)
        assert_identical(result, bias.expand(4, width), f"width {width}")


def test_layernorm_of_any_constant_row_is_exactly_zero(device):
    values = randn((500, 1), FP32, device, spread=2000.0)
    assert not nk.layernorm(values.repeat(1, 8191)).any()


def test_layernorm_when_the_squares_overflow_but_the_variance_does_not(device):
    x = randn((3, 4096), FP32, device, mean=1e18, spread=1e15)
    torch.testing.assert_close(nk.layernorm(x), F.layer_norm(x.double(), (4096,)).float())


def test_rmsnorm_of_a_zero_row_is_zero(device):
    for width in WIDTHS:
        zeros = torch.zeros(2, width, dtype=BF16, device=device)
        assert_identical(nk.rmsnorm(zeros), zeros, f"width {width}")
