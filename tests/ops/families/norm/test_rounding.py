"""Where the norms round. Tolerances cannot tell the orders apart, so these count bits."""

import pytest
import torch

import normkern as nk
from ops.reference import formulas
from ops.support.compare import assert_identical, assert_mostly_identical, bits, differences, named
from ops.support.marks import each
from ops.support.row_case import PER_SAMPLE, ROWS, SHARED
from ops.support.shapes import KINDS_OF_WIDTH, WIDTHS, shape_for
from ops.support.tensors import BF16, FP16, FP32

from .cases import ADD_LAYERNORM, ADD_RMSNORM, GATED_RMSNORM, LAYERNORM, RMSNORM

HALVES = {"fp16": FP16, "bf16": BF16}
MANY_ROWS = (4, 128, 520)


def rounded_rmsnorm(input, weight, rounding, weight_offset):
    """The fp64 formula, rounded where the promise says."""
    n = formulas.rmsnorm(input.double())
    w = weight.double() + weight_offset
    if rounding == "stepwise":
        n, w = n.to(input.dtype).double(), w.to(weight.dtype).double()
    return (n * w).to(input.dtype)


def steps_apart(a, b):
    """How many representable 16-bit numbers lead from one to the other."""
    a, b = (torch.where(bits(t) < 0, -bits(t.abs()), bits(t)).int() for t in (a, b))
    return (a - b).abs()


@each("dtype", HALVES)
@pytest.mark.parametrize("rounding", ["once", "stepwise"])
@pytest.mark.parametrize(
    ("weight", "offset"),
    [(SHARED, 0.0), (SHARED, 1.0), (SHARED.of(FP32), 0.0)],
    ids=["plain", "offset", "fp32-weight"],
)
def test_rmsnorm_has_the_bits_of_the_fp64_formula(dtype, rounding, weight, offset, device):
    case = RMSNORM.but(dtype, weight=weight, rounding=rounding, weight_offset=offset)
    # One near tie recurs all along a 16-bit row, so the share is counted over all the widths.
    results, expectations = [], []
    for width in WIDTHS:
        arguments = case.arguments(shape_for(width), device)
        results.append(nk.rmsnorm(**arguments).flatten())
        expectations.append(rounded_rmsnorm(**arguments).flatten())
        steps = steps_apart(results[-1], expectations[-1]).max().item()
        assert steps <= (2 if rounding == "stepwise" else 1), f"width {width}: {steps} steps off"
    assert_mostly_identical(torch.cat(results), torch.cat(expectations))


@pytest.mark.kernels_ci
def test_the_two_orders_differ(device):
    arguments = RMSNORM.arguments(MANY_ROWS, device)
    once, stepwise = (nk.rmsnorm(**arguments, rounding=order) for order in ("once", "stepwise"))
    assert 0.2 < differences(once, stepwise).float().mean().item() < 0.3


ORDERS = {
    "rmsnorm-bias": RMSNORM.but(bias=SHARED),
    "rmsnorm-fp32-weight": RMSNORM.but(weight=SHARED.of(FP32), bias=SHARED),
    "rmsnorm-fp32-bias": RMSNORM.but(bias=SHARED.of(FP32)),
    "rmsnorm-fp32-input": RMSNORM.but(FP32, weight=SHARED.of(BF16), out_dtype=BF16),
    "layernorm": LAYERNORM,
    "layernorm-bias-only": LAYERNORM.but(weight=None),
    "layernorm-modulated": LAYERNORM.but(weight=PER_SAMPLE, bias=PER_SAMPLE, weight_offset=1.0),
    "add_rmsnorm-fp32-residual": ADD_RMSNORM.but(residual=ROWS.of(FP32)),
    "add_layernorm-scaled": ADD_LAYERNORM.but(BF16, input_scale=PER_SAMPLE),
    "gated_rmsnorm": GATED_RMSNORM,
    "gated_rmsnorm-fp32-weight": GATED_RMSNORM.but(weight=SHARED.of(FP32), activation="sigmoid"),
    "gated_rmsnorm-first": GATED_RMSNORM.but(gate_first=True),
}


@each("case", ORDERS)
@pytest.mark.parametrize("rounding", ["once", "stepwise"])
def test_norms_round_where_eager_code_does(case, rounding, device):
    arguments = case.but(rounding=rounding).arguments(MANY_ROWS, device)
    expected = named(case.formula(**arguments))
    for name, result in named(case.op(**arguments)).items():
        assert_mostly_identical(result, expected[name], name)


def test_the_last_rounding_goes_to_out_dtype(device):
    x, weight = RMSNORM.arguments(MANY_ROWS, device).values()
    result = nk.rmsnorm(x, weight, rounding="stepwise", out_dtype=FP32)
    assert_mostly_identical(result, formulas.rmsnorm(x).float() * weight.float())


@each("case", {"rmsnorm": ADD_RMSNORM, "layernorm": ADD_LAYERNORM})
@each("dtype", {**HALVES, "fp32": FP32})
def test_the_fused_add_equals_an_add_and_a_norm(case, dtype, device):
    norm = nk.rmsnorm if case is ADD_RMSNORM else nk.layernorm
    for width in (13, 769, *KINDS_OF_WIDTH):
        for residual in dict.fromkeys([dtype, FP32]):
            arguments = case.but(dtype, residual=ROWS.of(residual)).arguments((3, width), device)
            fused = case.op(**arguments)
            summed = arguments.pop("input") + arguments.pop("residual")
            unfused = norm(summed, **arguments, out_dtype=dtype), summed
            assert_identical(fused, unfused, f"width {width}, {residual} residual")
