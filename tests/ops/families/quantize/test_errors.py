"""Bad formats, and bad buffers for a producer."""

import dataclasses
import math

import pytest
import torch

import normkern as nk
from ops.support.formats import FORMATS, format_on, width_step
from ops.support.marks import each
from ops.support.placement import dirty_quantized
from ops.support.refusals import another_device, assert_refused
from ops.support.tensors import BF16, randn

from .cases import LAYERNORM_QUANT, PRODUCERS, RMSNORM_QUANT

pytestmark = pytest.mark.kernels_ci

SHAPE = (2, 3, 128)


@pytest.fixture
def elsewhere(device):
    return another_device(device)


@each("case", PRODUCERS)
def test_a_width_that_the_format_cannot_divide(case, device):
    for name, format in FORMATS.items():
        if width_step(format) > 1:
            arguments = case.but(format=nk.FP8()).arguments(
                (4, width_step(format) * 3 // 2), device
            )
            arguments["format"] = format_on(device, format)
            assert_refused("input", case.op, arguments, name)


def test_an_inplace_producer(device):
    arguments = {**LAYERNORM_QUANT.arguments(SHAPE, device), "inplace": True}
    residual = arguments["residual"]
    for why, bad in {
        "None": None,
        "the input itself": arguments["input"],
        "stride 0": residual[:1].expand(SHAPE),
        "needing a gradient": residual.clone().requires_grad_(),
    }.items():
        assert_refused("residual", nk.layernorm_quant, {**arguments, "residual": bad}, why)


@each("case", PRODUCERS)
@pytest.mark.parametrize("make", [nk.FP8, nk.NVFP4])
def test_a_scale_on_another_device(case, make, device, elsewhere):
    format = make(scale=torch.ones(1, device=elsewhere))
    assert_refused("scale", case.op, {**case.arguments(SHAPE, device), "format": format}, "device")


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        *(
            (make, "scale", scale)
            for make in (nk.FP8, nk.NVFP4)
            for scale in (0.5, torch.ones(1).half(), torch.ones(1).double(), torch.ones(2))
        ),
        (nk.FP8, "group_size", 32),
        (nk.FP8, "scale_layout", "diagonal"),
        (nk.FP8, "pad_rows_to", 0),
        (nk.NVFP4, "divisor", 0.0),
        (nk.NVFP4, "divisor", math.inf),
        (nk.NVFP4, "divisor", math.nan),
    ],
)
def test_format_options(make, name, value):
    with pytest.raises(ValueError, match=name):
        make(**{name: value})


@pytest.mark.parametrize(("name", "value"), [("group_size", 128), ("power_of_two", True)])
def test_options_that_contradict_a_given_scale(name, value):
    with pytest.raises(ValueError, match=name):
        nk.FP8(scale=torch.ones(1), **{name: value})


@pytest.mark.parametrize("make", [nk.FP8, nk.NVFP4])
def test_a_given_scale_of_the_wrong_type(make, device):
    for scale in ([0.5], "0.5", torch.ones(1, device=device).to_sparse()):
        with pytest.raises(ValueError, match=r"^scale must be a"):
            make(scale=scale)


def test_a_divisor_of_the_wrong_type():
    with pytest.raises(ValueError, match="divisor must be a number"):
        nk.NVFP4(divisor=None)


@each("case", PRODUCERS)
def test_a_producers_buffers(case, device, elsewhere):
    arguments = case.arguments(SHAPE, device)
    out, buffers = dirty_quantized(case.op(**arguments))
    assert_refused("out", case.op, {**arguments, "out": out.data}, "a bare tensor")
    for field, buffer in buffers.items():
        bad_buffers = {
            "dtype": torch.empty_like(buffer, dtype=torch.int32),
            "shape": buffer[:1],
            "strides": buffer[:1].expand_as(buffer),
            "device": torch.empty_like(buffer, device=elsewhere),
            **({} if field == "rms" else {"missing": None}),
        }
        for why, bad in bad_buffers.items():
            call = {**arguments, "out": dataclasses.replace(out, **{field: bad})}
            assert_refused("out", case.op, call, f"{field}: {why}")


def test_a_producers_buffer_on_its_input(device):
    arguments = RMSNORM_QUANT.arguments(SHAPE, device)
    out = nk.rmsnorm_quant(**arguments)
    data = arguments["input"].view(torch.uint8).flatten()[: out.data.numel()].view_as(out.data)
    call = {**arguments, "out": dataclasses.replace(out, data=data)}
    assert_refused("out", nk.rmsnorm_quant, call, "data on the input")


@each("case", PRODUCERS)
def test_a_producers_buffer_of_the_wrong_type(case, device):
    arguments = case.but(format=nk.FP8()).arguments(SHAPE, device)
    out, _ = dirty_quantized(case.op(**arguments))
    for value, takes in [
        (0.5, "a tensor"),
        (torch.ones(2, 3, 1, device=device).to_sparse(), "a dense"),
    ]:
        with pytest.raises(ValueError, match=rf"out\.scale must be {takes}"):
            case.op(**arguments, out=dataclasses.replace(out, scale=value))


def test_silu_and_mul_quant(device, elsewhere):
    x, scale = randn((3, 256), BF16, device), torch.ones(1, device=device)
    out = torch.zeros(3, 128, dtype=torch.uint8, device=device).view(torch.float8_e4m3fn)
    for name, why, bad in [
        ("out", "e5m2", out.view(torch.float8_e5m2)),
        ("out", "too narrow", out[:, :64]),
        ("out", "stride 0", out[:1].expand(3, 128)),
        ("out", "another device", out.to(elsewhere)),
        ("input", "fp64", x.double()),
        ("input", "an odd width", x[:, :255]),
        ("scale", "None", None),
        ("scale", "a number", 1.0),
        ("scale", "bf16", scale.bfloat16()),
        ("scale", "one per row", scale.repeat(3)),
        ("scale", "another device", scale.to(elsewhere)),
    ]:
        call = {"out": out, "input": x, "scale": scale, name: bad}
        assert_refused(name, nk.silu_and_mul_quant, call, why)
