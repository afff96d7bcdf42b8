"""The RMSNorm over channels: its values, its gradients and the roundings of the models."""

import pytest
import torch
import torch.nn.functional as F

import normkern as nk

from .cases import BF16, DTYPES, FP16, FP32, each, map_tensors
from .compare import assert_identical, assert_mostly_identical
from .image_bounds import along_channels, check
from .images import FORMATS, LAST, ON_CUDA, WAN, Call
from .placement import place

FORMS = {
    "once": (),
    "stepwise": (("rounding", "stepwise"),),
    "length-once": WAN[:2],
    "length-stepwise": (*WAN[:2], ("rounding", "stepwise")),
    "length-narrow": WAN,
}
SHAPES = [(5, 24), (3, 1, 9), (2, 3, 5, 11), (2, 96, 2, 4, 6), (1, 523, 19), (1, 4100, 3)]
# On both sides of each change in how many pixels a block takes, and of the most that it can hold.
CHANNELS = (1, 2, 8, 13, 16, 17, 64, 72, 96, 192, 256, 257, 384, 1024, 1025, 2048, 2056, 4096, 4097)


@each("memory", FORMATS)
@each("options", FORMS)
def test_the_result_and_its_gradients(options, memory, device):
    for shape in SHAPES:
        for dtype, activation in [(FP32, None), (BF16, "silu"), (FP16, None)]:
            check(Call(shape, None, memory, dtype, activation, options=options), device)


@each("memory", FORMATS)
@each("options", FORMS)
def test_absent_parameters_and_those_of_another_dtype(options, memory, device):
    call = Call((2, 24, 5, 8), memory=memory, options=options)
    for parameters in [(), ("weight",), ("bias",)]:
        check(call.but(parameters=parameters), device)
    for dtype, parameter_dtype in [(BF16, FP32), (FP32, FP16)]:
        check(call.but(dtype=dtype, parameter_dtype=parameter_dtype), device)


@each("memory", FORMATS)
def test_eps_takes_its_place(memory, device):
    """About half of the pixels are shorter than eps."""
    for eps_on in ("length", "mean_square"):
        options = (("eps_on", eps_on), ("eps", 5.5))
        check(Call((2, 16, 40), None, memory, FP32, options=options), device)


@each("memory", FORMATS)
def test_squares_beyond_fp16_and_pixels_of_zeros(memory, device):
    check(Call((2, 16, 40), None, memory, FP16), device, mean=50_000, spread=500)
    for options in FORMS.values():
        call = Call((2, 16, 40), None, memory, activation=None, options=options)
        arguments = call.arguments(device, spread=0.0)
        x = arguments["input"]
        expected = along_channels(arguments["bias"], x).expand_as(x)
        assert_identical(nk.channel_rmsnorm(**arguments), expected, f"{options}")


@ON_CUDA
@each("dtype", DTYPES)
@pytest.mark.parametrize("channels", [*CHANNELS, 16_384, 70_001])
def test_both_layouts_have_the_same_bits(channels, dtype, device, plans):
    for pixels in (264, 75) if channels < 4000 else (8, 11):
        for options in (FORMS["once"], WAN):
            call = Call((2, channels, pixels), dtype=dtype, options=options)
            check(call, device)
            arguments = call.arguments(device)
            expected = nk.channel_rmsnorm(**arguments)
            arguments["input"] = place(arguments["input"], LAST)
            for plan in plans():
                assert_identical(nk.channel_rmsnorm(**arguments), expected, f"{call}, {plan}")


@each("memory", FORMATS)
@pytest.mark.parametrize("rounding", ["once", "stepwise"])
def test_it_has_the_bits_of_rmsnorm(rounding, memory, device):
    for dtype in DTYPES.values():
        call = Call((2, 96, 5, 8), None, memory, dtype, None, options=(("rounding", rounding),))
        arguments = call.arguments(device)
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


@each("memory", FORMATS)
@pytest.mark.parametrize(
    ("eager", "form"),
    [(wan, "length-narrow"), (wan_in_fp32, "length-stepwise"), (ltx_video, "stepwise")],
)
def test_it_rounds_as_the_models_do(eager, form, memory, device):
    for dtype, parameter_dtype in [(BF16, BF16), (FP16, FP16), (BF16, FP32)]:
        call = Call((2, 96, 40, 50), None, memory, dtype, None, options=FORMS[form])
        arguments = call.but(parameter_dtype=parameter_dtype).arguments(device)
        x, weight, bias, *_ = map_tensors(torch.Tensor.cpu, arguments).values()
        expected = eager(x, along_channels(weight, x), along_channels(bias, x)).to(dtype)
        for activation, wanted in [(None, expected), ("silu", F.silu(expected))]:
            found = nk.channel_rmsnorm(**{**arguments, "activation": activation}).cpu()
            assert_mostly_identical(found, wanted, f"{dtype}, {parameter_dtype}, {activation}")
