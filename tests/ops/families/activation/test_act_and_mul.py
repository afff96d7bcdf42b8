"""`act_and_mul`: each layout and option by itself and together, and in every format."""

import itertools

import pytest
import torch

import normkern as nk
from ops.reference import formulas
from ops.support.backward import both_ways
from ops.support.compare import (
    assert_follows,
    assert_identical,
    assert_mostly_identical,
    bits,
    named,
)
from ops.support.formats import ALL_FORMATS, format_on, widths_for
from ops.support.marks import each
from ops.support.placement import assert_guards_intact, dirty_quantized
from ops.support.row_case import ROWS, assert_within_bounds
from ops.support.tensors import BF16, DTYPES, FP16, FP32, randn

from .cases import ACT_AND_MUL, GPT_OSS

SPREAD_ROWS = ROWS._replace(spread=2.0)
POSITIONS = {
    **{gate: ACT_AND_MUL.but(gate=gate) for gate in ("first", "second", "even")},
    "apart": ACT_AND_MUL.but(input=SPREAD_ROWS, up=SPREAD_ROWS),
}
# A tenth of the gates, and a fifth of the factors, are past this limit. No dtype holds it exactly.
LIMIT = 2.6
OPTIONS = [
    {"activation": activation, "alpha": alpha, "limit": limit, "up_offset": up_offset}
    for activation, alpha in [("silu", 1.0), ("silu", 1.702), ("gelu", 1.0), ("gelu_tanh", 1.0)]
    for limit in (None, LIMIT)
    for up_offset in (0.0, 1.0)
]


@pytest.mark.kernels_ci
@each("case", POSITIONS)
@each("dtype", DTYPES)
def test_every_combination_of_options(dtype, case, device):
    for options, width in itertools.product(OPTIONS, (72, 37)):
        arguments = case.but(dtype, **options).arguments((9, width), device)
        assert_within_bounds(nk.act_and_mul, arguments, where=f"{options}, width {width}")


@each("case", POSITIONS)
@each("dtype", {"bf16": BF16, "fp16": FP16})
def test_rounds_as_eager_code_does(dtype, case, device):
    for options in OPTIONS:
        arguments = case.but(dtype, **options).arguments((64, 256), device)
        found, stock = nk.act_and_mul(**arguments), formulas.act_and_mul(**arguments)
        if options["activation"] == "silu":
            assert_mostly_identical(found, stock, str(options))
        else:  # Far below zero, a GELU is what little is left of 1 + erf or 1 + tanh.
            gate, _ = formulas.split_gate(
                arguments["input"], arguments.get("up"), arguments.get("gate")
            )
            assert_mostly_identical(found[gate > -2], stock[gate > -2], str(options))


@each("dtype", {"bf16": BF16, "fp16": FP16})
@each(
    "options",
    {
        "gpt-oss": {"gate": "even", "limit": 7.0, "alpha": 1.702, "up_offset": 1.0},
        "deepseek-v4": {"limit": 10.0},
        "swiglu": {"gate": "second"},
        "geglu": {"gate": "second", "activation": "gelu"},
    },
)
def test_every_16_bit_gate_gives_the_value_of_eager_code_on_a_gpu(options, dtype, cuda):
    x = randn((16, 8192), dtype, cuda, spread=5.0)
    gate, _ = formulas.split_gate(x, None, options.get("gate", "first"))
    gate.copy_(torch.arange(-(2**15), 2**15).short().view(dtype).view(gate.shape))
    # Further out, 1 + exp(-g) nears the end of fp32, and the kernels' quotient is zero.
    gate.masked_fill_(~(gate.abs() <= 50), 1)
    assert torch.equal(nk.act_and_mul(x, **options), formulas.act_and_mul(x, **options))


@each("dtype", DTYPES)
@each("case", {"even": GPT_OSS, "second": GPT_OSS.but(gate="second")})
def test_every_width_under_every_plan(case, dtype, device, plans):
    for width in (1, 4, 8, 13, 24, 72, 769, 2880, 3584, 8191, 40_008):
        arguments = case.but(dtype).arguments((min(131, 2**13 // width + 2), width), device)
        assert_within_bounds(nk.act_and_mul, arguments, where=f"width {width}")
        results = {plan: both_ways(nk.act_and_mul, arguments) for plan in plans()}
        for plan, result in results.items():
            assert_identical(result, results["default plan"], f"width {width}, {plan}")


def test_the_defaults_are_silu_and_mul(device):
    x = randn((5, 256), BF16, device)
    assert_identical(nk.act_and_mul(x), nk.silu_and_mul(x))
    for activation, approximate in [("gelu", "none"), ("gelu_tanh", "tanh")]:
        expected = nk.gelu_and_mul(x, approximate=approximate)
        assert_identical(nk.act_and_mul(x, activation=activation), expected)


@each("dtype", DTYPES)
@pytest.mark.parametrize("limit", [torch.inf, 1e300, 1e6, 10**6], ids=repr)
def test_a_limit_that_nothing_reaches_changes_nothing(limit, dtype, device):
    x = randn((5, 256), dtype, device)
    assert_identical(nk.act_and_mul(x, limit=limit), nk.act_and_mul(x))


@each("dtype", DTYPES)
def test_the_limit_is_one_sided_for_the_gate_and_passes_gradients_up_to_itself(dtype, device):
    values = torch.tensor([-torch.inf, -9.0, -7.0, -1.0, 0.5, 7.0, 9.0, torch.inf])
    gate, up = torch.cartesian_prod(values[1:], values).to(device, dtype).T
    arguments = {"input": gate.contiguous(), "up": up.contiguous(), "limit": 7}
    found = both_ways(nk.act_and_mul, arguments, incoming={"out": torch.ones_like(up)})
    assert_follows(formulas.act_and_mul, arguments, found["out"])
    assert torch.equal(found["input"] == 0, gate > 7)
    assert torch.equal(found["up"] == 0, up.abs() > 7)


@each("case", POSITIONS)
def test_the_limit_keeps_a_nan(case, device):
    arguments = case.but(limit=7.0).arguments((2, 16), device)
    parts = formulas.split_gate(arguments["input"], arguments.get("up"), arguments.get("gate"))
    for row, part in enumerate(parts):
        part[row] = torch.nan
    assert nk.act_and_mul(**arguments).isnan().all()


def test_no_offset_keeps_the_sign_of_a_zero(device):
    gate, up = torch.ones(16, device=device), torch.full((16,), -0.0, device=device)
    assert_identical(nk.act_and_mul(gate, up, limit=7.0), up)


@each("format", ALL_FORMATS)
def test_every_format_with_every_option(format, device):
    format, widths = format_on(device, format), widths_for(format, (40, 384))
    alone = [{"limit": LIMIT}, {"alpha": 1.702}, {"up_offset": -1.0}, {"activation": "gelu"}, {}]
    together = {"limit": LIMIT, "alpha": 1.702, "up_offset": 1.0}
    for index, (layout, options) in enumerate(itertools.product(POSITIONS, [*alone, together])):
        # These periods have no common factor with each other, or with that of the options.
        dtype, width = (BF16, FP16, FP32, BF16, FP16)[index % 5], widths[index % 7 % 2]
        arguments = POSITIONS[layout].but(dtype, **options).arguments((5, width), device)
        expected = nk.quantize(nk.act_and_mul(**arguments), format)
        found = nk.act_and_mul_quant(**arguments, format=format)
        assert_identical(found, expected, f"{layout}, {options}, {dtype}, width {width}")


@each("format", ALL_FORMATS)
def test_interleaved_rows_fill_dirty_buffers_under_every_plan(format, device, plans):
    format = format_on(device, format)
    shapes = [(33, 48), (3, 5472), (2, 41_088)] if device.type == "cuda" else [(33, 48)]
    for (rows, least), dtype in itertools.product(shapes, (BF16, FP32)):
        (width,) = widths_for(format, [least])
        arguments = GPT_OSS.but(dtype).arguments((rows, width), device)
        expected = nk.quantize(nk.act_and_mul(**arguments), format)
        for plan in plans():
            out, buffers = dirty_quantized(expected)
            nk.act_and_mul_quant(**arguments, format=format, out=out)
            assert_identical(out, expected, f"width {width}, {dtype}, {plan}")
            assert_guards_intact(buffers)


@each("case", POSITIONS)
@pytest.mark.parametrize("real", [0, 1, 17])
def test_the_padding_rows_of_an_experts_buffer_reach_no_real_row(real, case, device):
    def run(arguments):
        found = both_ways(nk.act_and_mul, arguments)
        for name in ("fp8-rows", "fp8-groups", "nvfp4", "mxfp4"):
            quantized = nk.act_and_mul_quant(**arguments, format=ALL_FORMATS[name])
            found.update({f"{name} {field}": t for field, t in named(quantized).items()})
        return {name: bits(tensor)[:real] for name, tensor in found.items()}

    case = case.but(limit=LIMIT, alpha=1.702, up_offset=1.0)
    arguments = case.arguments((32, 128), device)
    rows = [name for name in ("input", "up") if name in arguments]
    alone = {**arguments, **{name: arguments[name][:real].clone() for name in rows}}
    for name in rows:
        arguments[name][real:] = torch.nan
    assert_identical(run(arguments), run(alone))
