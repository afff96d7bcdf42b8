"""The RMSNorm over channels: its values, its gradients and the roundings of the models."""

import pytest
import torch
import torch.nn.functional as F

import normkern as nk
from ops.reference.formulas import along_channels
from ops.support.backward import assert_accurate_penalty
from ops.support.compare import assert_identical, assert_mostly_identical
from ops.support.marks import ON_CUDA, each
from ops.support.placement import place
from ops.support.tensors import BF16, DTYPES, FP16, FP32, map_tensors

from .bounds import check_bounds
from .cases import CHANNELS, FORMS, WAN, ImageCase
from .layouts import LAST, MEMORY_FORMATS

SHAPES = [(5, 24), (3, 1, 9), (2, 3, 5, 11), (2, 96, 2, 4, 6), (1, 523, 19), (1, 4100, 3)]


@each("memory", MEMORY_FORMATS)
@each("options", FORMS)
def test_the_result_and_its_gradients(options, memory, device):
    for shape in SHAPES:
        for dtype, activation in [(FP32, None), (BF16, "silu"), (FP16, None)]:
            check_bounds(ImageCase(shape, None, memory, dtype, activation, options=options), device)


@each("memory", MEMORY_FORMATS)
@each("options", FORMS)
def test_absent_parameters_and_those_of_another_dtype(options, memory, device):
    case = ImageCase((2, 24, 5, 8), memory=memory, options=options)
    for parameters in [(), ("weight",), ("bias",)]:
        check_bounds(case.but(parameters=parameters), device)
    for dtype, parameter_dtype in [(BF16, FP32), (FP32, FP16)]:
        check_bounds(case.but(dtype=dtype, parameter_dtype=parameter_dtype), device)


@each("memory", MEMORY_FORMATS)
def test_eps_takes_its_place(memory, device):
    """About half of the pixels are shorter than eps."""
    for eps_on in ("length", "mean_square"):
        options = (("eps_on", eps_on), ("eps", 5.5))
        check_bounds(ImageCase((2, 16, 40), None, memory, FP32, options=options), device)


@each("memory", MEMORY_FORMATS)
def test_squares_beyond_fp16_and_pixels_of_zeros(memory, device):
    check_bounds(ImageCase((2, 16, 40), None, memory, FP16), device, mean=50_000, spread=500)
    for options in FORMS.values():
        case = ImageCase((2, 16, 40), None, memory, activation=None, options=options)
        arguments = case.example(device, spread=0.0)
        x = arguments["input"]
        expected = along_channels(arguments["bias"], x).expand_as(x)
        assert_identical(nk.channel_rmsnorm(**arguments), expected, f"{options}")


@ON_CUDA
@each("dtype", DTYPES)
@pytest.mark.parametrize("channels", [*CHANNELS, 16_384, 70_001])
def test_both_layouts_have_the_same_bits(channels, dtype, device, plans):
    for pixels in (264, 75) if channels < 4000 else (8, 11):
        for options in (FORMS["once"], WAN):
            case = ImageCase((2, channels, pixels), dtype=dtype, options=options)
            check_bounds(case, device)
            arguments = case.example(device)
            expected = nk.channel_rmsnorm(**arguments)
            arguments["input"] = place(arguments["input"], LAST)
            for plan in plans():
                assert_identical(nk.channel_rmsnorm(**arguments), expected, f"{case}, {plan}")


@each("memory", MEMORY_FORMATS)
@pytest.mark.parametrize("rounding", ["once", "stepwise"])
def test_it_has_the_bits_of_rmsnorm(rounding, memory, device):
    for dtype in DTYPES.values():
        case = ImageCase(
            (2, 96, 5, 8), None, memory, dtype, None, options=(("rounding", rounding),)
        )
        arguments = case.example(device)
        found = nk.channel_rmsnorm(**arguments)
        del arguments["activation"]
        rows = arguments.pop("input").movedim(1, -1).contiguous()
        assert_identical(found, nk.rmsnorm(rows, **arguments).movedim(-1, 1), f"{dtype}")


def wan(x, weight, bias):
    return F.normalize(x, dim=1) * x.shape[1] ** 0.5 * weight + bias


def wan_in_fp32(x, weight, bias):
    return F.normalize(x.float(), dim=1).to(x.dtype) * x.shape[1] ** 0.5 * weight + bias


def ltx_video(x, weight, bias):
    variance = x.float().pow(2).mean(1, keepdim=True)
    return (x * torch.rsqrt(variance + 1e-5)).to(x.dtype) * weight + bias


@each("memory", MEMORY_FORMATS)
@pytest.mark.parametrize(
    ("eager", "form"),
    [(wan, "length-narrow"), (wan_in_fp32, "length-stepwise"), (ltx_video, "stepwise")],
)
def test_it_rounds_as_the_models_do(eager, form, memory, device):
    for dtype, parameter_dtype in [(BF16, BF16), (FP16, FP16), (BF16, FP32)]:
        case = ImageCase((2, 96, 40, 50), None, memory, dtype, None, options=FORMS[form])
        arguments = case.but(parameter_dtype=parameter_dtype).example(device)
        x, weight, bias, *_ = map_tensors(torch.Tensor.cpu, arguments).values()
        expected = eager(x, along_channels(weight, x), along_channels(bias, x)).to(dtype)
        for activation, wanted in [(None, expected), ("silu", F.silu(expected))]:
            found = nk.channel_rmsnorm(**{**arguments, "activation": activation}).cpu()
            assert_mostly_identical(found, wanted, f"{dtype}, {parameter_dtype}, {activation}")


def test_second_derivatives_of_the_mean_square_form_in_channels_last(device):
    case = ImageCase((2, 12, 3, 64), memory=LAST, dtype=FP32)
    assert_accurate_penalty(case, case.example(device))
