"""Every norm and activation against its fp64 formula, at every width and under every plan."""

import pytest
import torch
import torch.nn.functional as F

import normkern as nk

from .cases import (
    BF16,
    DIFFERENTIABLE,
    DTYPES,
    FP16,
    FP32,
    LAYERNORM,
    RMSNORM,
    VARIANTS,
    WIDTHS,
    each,
    randn,
    shape_for,
)
from .compare import assert_accurate, assert_follows, assert_identical, named


@each("case", VARIANTS)
def test_is_accurate_and_the_same_under_every_plan(case, device, plans):
    for width in WIDTHS:
        arguments = case.arguments(shape_for(width), device)
        results = {plan: case.op(**arguments) for plan in plans()}
        default = results.pop("default plan")
        assert_follows(case.formula, arguments, default, f"width {width}")
        for plan, result in results.items():
            assert_identical(result, default, f"width {width}, {plan}")


@pytest.mark.kernels_ci
@each("case", DIFFERENTIABLE)
def test_takes_any_rank(case, device):
    for leading in [(), (1,), (33,), (2, 1, 3), (2, 3, 1, 2, 2, 3)]:
        arguments = case.arguments((*leading, 4096), device)
        result = case.op(**arguments)
        assert_follows(case.formula, arguments, result, f"leading shape {leading}")
        assert all(tensor.is_contiguous() for tensor in named(result).values())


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


@each("case", {name: case for name, case in DIFFERENTIABLE.items() if "norm" in name})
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
