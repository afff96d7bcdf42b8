"""The norms' defaults, options and spellings."""

import pytest
import torch
import torch.nn.functional as F

import normkern as nk
from ops.support.compare import assert_accurate, assert_follows, assert_identical
from ops.support.marks import each
from ops.support.tensors import BF16, DTYPES, FP16, FP32, randn

from .cases import LAYERNORM, NORMS, RMSNORM


@each("case", {"rmsnorm": RMSNORM, "layernorm": LAYERNORM})
def test_takes_the_widest_row(case, device):
    arguments = case.arguments((1, 2**24), device)
    assert_follows(case.formula, arguments, case.op(**arguments))


@pytest.mark.kernels_ci
@each("dtype", DTYPES)
def test_defaults_mean_what_pytorchs_norms_do(dtype, device):
    # The rows are so small that eps decides the result.
    x = randn((64, 1024), dtype, device, mean=1e-3, spread=2e-3)
    weight, bias = randn((2, 1024), dtype, device)
    wide_x, wide_weight, wide_bias = x.double(), weight.double(), bias.double()
    assert_accurate(
        nk.rmsnorm(x, weight),
        F.rms_norm(x, (1024,), weight, 1e-6),
        F.rms_norm(wide_x, (1024,), wide_weight, 1e-6),
    )
    assert_accurate(
        nk.layernorm(x, weight, bias),
        F.layer_norm(x, (1024,), weight, bias),
        F.layer_norm(wide_x, (1024,), wide_weight, wide_bias),
    )


@each("case", NORMS)
def test_every_norm_honours_eps_and_out_dtype(case, device):
    for eps, out_dtype in [(0, FP32), (0.0, FP16), (3.0, BF16)]:
        arguments = case.but(eps=eps, out_dtype=out_dtype).arguments((9, 264), device)
        assert_follows(case.formula, arguments, case.op(**arguments), f"eps {eps}, {out_dtype}")


@pytest.mark.kernels_ci
def test_rmsnorm_takes_its_output_first_or_last(device):
    x, weight = RMSNORM.arguments((5, 256), device).values()
    spellings = {
        "first": lambda out: nk.rmsnorm(out, x, weight, 0.5),
        "first, eps by default": lambda out: nk.rmsnorm(out, x, weight),
        "first, integer eps": lambda out: nk.rmsnorm(out, x, weight, 2),
        "first, no weight": lambda out: nk.rmsnorm(out, x, None, 0.5),
        "last": lambda out: nk.rmsnorm(x, weight, 0.5, out),
    }
    meanings = [(weight, 0.5), (weight, 1e-6), (weight, 2.0), (None, 0.5), (weight, 0.5)]
    for (name, call), meaning in zip(spellings.items(), meanings):
        out = torch.zeros_like(x)
        assert call(out) is out, name
        assert_identical(out, nk.rmsnorm(x, *meaning), name)


def test_weight_offset_needs_a_weight(device):
    x = randn((5, 256), BF16, device)
    for op in (nk.rmsnorm, nk.layernorm):
        assert_identical(op(x, weight_offset=2.0), op(x), op.__name__)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("eps", [0, 1])
@pytest.mark.parametrize("weighted", [False, True], ids=["bare", "weighted"])
def test_output_first_with_an_integer_eps(eps, weighted, device):
    x, out = randn((3, 128), BF16, device), torch.zeros((3, 128), dtype=BF16, device=device)
    weight = randn((128,), BF16, device) if weighted else None
    assert nk.rmsnorm(out, x, weight, eps) is out
    assert_identical(out, nk.rmsnorm(x, weight, float(eps)))
