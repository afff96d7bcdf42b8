"""Fused equals unfused, bit for bit, for every producer and format; and vLLM's activation op."""

import dataclasses

import pytest
import torch

import normkern as nk
from ops.reference.unfused import unquantized_call
from ops.support.backward import with_leaves
from ops.support.compare import assert_follows, assert_identical, named
from ops.support.formats import ALL_FORMATS, FORMATS
from ops.support.marks import each
from ops.support.placement import LAYOUTS, assert_guards_intact, dirty, place
from ops.support.row_case import PER_HEAD, PER_SAMPLE, ROWS, SHARED
from ops.support.shapes import KINDS_OF_WIDTH, shape_for
from ops.support.tensors import BF16, FP16, FP32, randn

from .cases import ACT_AND_MUL_QUANT, LAYERNORM_QUANT, PRODUCERS, QUANTIZE, RMSNORM_QUANT

FUSED = {name: case for name, case in PRODUCERS.items() if case is not QUANTIZE}
OPTIONS = {
    "rmsnorm-llama": RMSNORM_QUANT.but(weight=SHARED, rounding="stepwise", residual=ROWS),
    "rmsnorm-gemma": RMSNORM_QUANT.but(FP16, weight=SHARED, weight_offset=1.0, eps=0.5),
    "rmsnorm-bare": RMSNORM_QUANT.but(weight=None, keep_normed=True),
    "rmsnorm-fp32": RMSNORM_QUANT.but(FP32, weight=PER_HEAD.of(BF16), bias=SHARED),
    "rmsnorm-fp32-residual": RMSNORM_QUANT.but(residual=ROWS.of(FP32), keep_normed=True),
    "layernorm-modulated": LAYERNORM_QUANT.but(
        BF16, weight=PER_SAMPLE, bias=PER_SAMPLE, weight_offset=1.0, rounding="stepwise"
    ),
    "layernorm-fp32-bare": LAYERNORM_QUANT.but(
        FP32, weight=None, bias=None, residual=None, keep_normed=False
    ),
    "gelu": ACT_AND_MUL_QUANT.but(FP16, input=ROWS, up=ROWS, activation="gelu"),
    "gelu_tanh-fp32": ACT_AND_MUL_QUANT.but(FP32, activation="gelu_tanh"),
}


def unfused(producer, format, keep_normed=False, **arguments):
    """What a producer should return, from the unquantised op and `quantize`. It has no `rms`."""
    op, arguments = unquantized_call(producer, format, **arguments)
    rows = named(op(**arguments))
    normed = rows["out"] if keep_normed else None
    result = nk.quantize(rows["out"], format)
    return dataclasses.replace(result, residual=rows.get("summed"), normed=normed)


def assert_equals_unfused(op, arguments, result, where):
    __tracebackhide__ = True
    assert_identical(dataclasses.replace(result, rms=None), unfused(op, **arguments), where)


@each("format", FORMATS)
@each("case", FUSED)
def test_fused_equals_unfused_at_every_width(case, format, device):
    case = case.but(format=format)
    for width in case.widths():
        arguments = case.arguments(shape_for(width), device)
        assert_equals_unfused(case.op, arguments, case.op(**arguments), f"width {width}")


@each("case", OPTIONS)
def test_fused_equals_unfused_with_every_option(case, device):
    for name, format in ALL_FORMATS.items():
        variant = case.but(format=format)
        for width in variant.widths((72, 769, 7168, 41_000)):
            arguments = variant.arguments((2, 2, width), device)
            assert_equals_unfused(case.op, arguments, case.op(**arguments), f"{name}, {width}")


@each("format", FORMATS)
@each("case", PRODUCERS)
def test_every_plan_gives_the_same_bytes(case, format, device, plans):
    case = case.but(format=format)
    for width in case.widths((72, 384, 769, 1152, 1536, 2048, 7168, 16_391, 70_001)):
        arguments = case.arguments(shape_for(width), device)
        results = {plan: case.op(**arguments) for plan in plans()}
        default = results.pop("default plan")
        for plan, result in results.items():
            assert_identical(result, default, f"width {width}, {plan}")


@pytest.mark.kernels_ci
@each("case", {"plain": RMSNORM_QUANT, "residual": RMSNORM_QUANT.but(residual=ROWS)})
def test_rms_is_the_root_of_the_mean_square_plus_eps(case, device):
    def formula(rows):
        return (rows.square().mean(-1, keepdim=True) + 0.25).sqrt()

    for width in KINDS_OF_WIDTH:
        arguments = case.but(eps=0.25).arguments((2, 8, width), device)
        result = nk.rmsnorm_quant(**arguments)
        rows = arguments["input"] + arguments.get("residual", 0)
        assert_follows(formula, {"rows": rows.float()}, result.rms, f"width {width}")


def test_only_rmsnorm_returns_an_rms(device):
    for name, case in PRODUCERS.items():
        result = case.op(**case.arguments((2, 128), device))
        assert (result.rms is not None) == (case is RMSNORM_QUANT), name


@each("case", PRODUCERS)
def test_producers_are_not_differentiable(case, device):
    arguments = case.arguments((2, 128), device)
    result = case.op(**with_leaves(arguments))
    assert_identical(result, case.op(**arguments))
    assert [name for name, tensor in named(result).items() if tensor.requires_grad] == []


@pytest.mark.kernels_ci
@each("dtype", {"fp16": FP16, "bf16": BF16})
@pytest.mark.parametrize(
    ("fp8", "top"), [(torch.float8_e4m3fn, 448), (torch.float8_e4m3fnuz, 224)], ids=["fn", "fnuz"]
)
def test_silu_and_mul_quant_is_vllms_op(fp8, top, dtype, device):
    # Under this scale the products reach from below the subnormals to beyond the top.
    scale = torch.tensor([0.007])
    for tokens, d in [(0, 64), (1, 1), (7, 13), (83, 512), (5, 769), (3, 14_336), (2, 70_001)]:
        x = randn((tokens, 2 * d), dtype, device)
        product = nk.silu_and_mul(x).cpu().float()
        expected = (product * scale.reciprocal()).clamp(-top, top).to(fp8)
        out = dirty(expected.to(device))
        assert nk.silu_and_mul_quant(out, x, scale.to(device)) is None
        assert_identical(out, expected, f"{tokens} tokens of {d}")
        assert_guards_intact({"out": out}, f"{tokens} tokens of {d}")


@pytest.mark.parametrize(
    ("fp8", "top"), [(torch.float8_e4m3fn, 448), (torch.float8_e4m3fnuz, 224)], ids=["fn", "fnuz"]
)
def test_silu_and_mul_quant_converts_every_bf16(fp8, top, device):
    # silu(64) is 64, which the scale undoes, so the product is rounded to FP8 as it stands.
    up = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(BF16)
    x = torch.cat([torch.full_like(up, 64), up])[None].to(device)
    out = torch.empty(1, 2**16, dtype=fp8, device=device)
    nk.silu_and_mul_quant(out, x, torch.tensor([64.0], device=device))
    assert_identical(out.cpu().float(), up[None].float().clamp(-top, top).to(fp8).float())


def test_silu_and_mul_quant_takes_any_layout(device):
    x, scale = randn((2, 3, 2, 5, 2 * 72), BF16, device), torch.tensor(0.02, device=device)
    expected = nk.act_and_mul_quant(x, nk.FP8(scale=scale)).data
    for name, layout in LAYOUTS.items():
        out = dirty(expected, layout)
        nk.silu_and_mul_quant(out, place(x, layout), scale)
        assert_identical(out, expected, name)
        assert_guards_intact({"out": out}, name)


@each("case", PRODUCERS)
def test_no_rows_quantise_to_nothing(case, device):
    for name, format in ALL_FORMATS.items():
        for shape in [(0, 4096), (2, 0, 4096)]:
            values = case.op(**case.but(format=format).arguments(shape, device)).dequantize()
            assert (values.numel(), values.shape[-1]) == (0, 4096), f"{name}, {shape}"
