"""Bad input raises a ValueError that names the argument, before anything is written."""

import dataclasses
import math
import re

import pytest
import torch

import normkern as nk

from .backward import with_leaves
from .cases import (
    ACT_AND_MUL_QUANT,
    ADD_RMSNORM,
    BF16,
    FORMATS,
    FP16,
    FP32,
    GELU_AND_MUL,
    LAYERNORM,
    LAYERNORM_QUANT,
    OPS,
    PRODUCERS,
    RMSNORM,
    RMSNORM_QUANT,
    ROWS,
    SHARED,
    SILU_AND_MUL,
    each,
    map_tensors,
    randn,
    tensors_of,
    width_step,
)
from .compare import assert_identical, bits, named
from .placement import dirty_quantized

pytestmark = pytest.mark.kernels_ci

SHAPE = (2, 3, 128)
CASES = {
    **OPS,
    "add_rmsnorm": ADD_RMSNORM.but(input_scale=SHARED, bias=SHARED),
    "rmsnorm_quant": RMSNORM_QUANT.but(weight=SHARED, residual=ROWS),
}
NORMS = {name: case for name, case in CASES.items() if "norm" in name}
WITH_OUT = {
    "rmsnorm": RMSNORM,
    "layernorm": LAYERNORM,
    "silu_and_mul": SILU_AND_MUL,
    "gelu_and_mul": GELU_AND_MUL,
}


@pytest.fixture
def elsewhere(device):
    return torch.device("cpu" if device.type == "cuda" else "meta")


def assert_refused(name, op, arguments, why):
    """Checks the call as it is and, as that takes another route, when it needs a gradient."""
    __tracebackhide__ = True
    tensors = tensors_of(arguments)
    trainable = [k for k in ("weight", "up") if k in tensors and tensors[k].is_floating_point()]
    if isinstance(arguments.get("out"), nk.Quantized):
        tensors.update(named(arguments["out"]))
    watched = {k: bits(t) for k, t in tensors.items() if t.device == tensors["input"].device}
    originals = map_tensors(torch.clone, watched)
    for attempt in (arguments, with_leaves(arguments, trainable)):
        try:
            op(**attempt)
        except ValueError as error:
            assert re.search(rf"\b{name}\b", str(error)), f"{why}: '{error}' does not name {name}"
        else:
            pytest.fail(f"{name} was accepted: {why}")
    assert_identical(watched, originals, f"after refusing {why}")


def spoilt(tensor, elsewhere):
    """Versions of a bf16 or fp16 tensor that no op takes beside the original's companions."""
    return {
        "fp64": tensor.double(),
        "integers": tensor.to(torch.int16),
        "the other 16-bit dtype": tensor.to(FP16 if tensor.dtype == BF16 else BF16),
        "too narrow": tensor[..., :64].clone(),
        "width 1": tensor[..., :1].clone(),
        "no dimensions": tensor.flatten()[0].clone(),
        "other rows": tensor.new_ones(2, 2, 128),
        "a higher rank": tensor.new_ones(1, *SHAPE),
        "another device": tensor.to(elsewhere),
    }


@each("case", CASES)
def test_input(case, device):
    arguments = case.arguments(SHAPE, device)
    x = arguments["input"]
    options = {key: value for key, value in arguments.items() if key == "format"}
    options.update({key: None for key in ("weight", "bias") if key in arguments})
    for why, bad in {
        "fp64": x.double(),
        "integers": x.to(torch.int32),
        "fp8": x.cpu().to(torch.float8_e4m3fn).to(device),
        "no dimensions": x[0, 0, 0],
        "width 0": x[..., :0],
        "too wide": x[0, 0, :1].expand(0, 2**25 + 256),
    }.items():
        companions = dict.fromkeys(case.row_operands(), bad)
        assert_refused("input", case.op, {**options, **companions}, why)


@each(
    "case",
    {
        **NORMS,
        "gelu_and_mul": GELU_AND_MUL,
        "act_and_mul_quant": ACT_AND_MUL_QUANT.but(input=ROWS, up=ROWS),
    },
)
def test_other_tensors(case, device, elsewhere):
    arguments = case.arguments(SHAPE, device)
    for name in tensors_of(arguments).keys() - {"input"}:
        for why, bad in spoilt(arguments[name], elsewhere).items():
            assert_refused(name, case.op, {**arguments, name: bad}, why)


@each("case", NORMS)
def test_a_parameter_never_enlarges_the_input(case, device):
    arguments = case.arguments((1, 128), device)
    weight = arguments["weight"].repeat(3, 1)
    assert_refused("weight", case.op, {**arguments, "weight": weight}, "three rows for one")


@pytest.mark.parametrize(
    ("op", "name"),
    [("add_rmsnorm", "residual"), ("add_layernorm", "residual"), ("gated_rmsnorm", "gate")],
)
def test_rows_are_required_and_do_not_broadcast(op, name, device):
    arguments = OPS[op].arguments(SHAPE, device)
    for why, bad in {"None": None, "one row": arguments[name][0, 0]}.items():
        assert_refused(name, OPS[op].op, {**arguments, name: bad}, why)


@each("case", NORMS)
def test_norm_options(case, device):
    arguments = case.arguments(SHAPE, device)
    options = [("eps", -1e-6), ("eps", math.nan), ("rounding", "twice")]
    if case.formula is not None:
        options += [("out_dtype", torch.float64), ("out_dtype", torch.int8)]
    for name, value in options:
        assert_refused(name, case.op, {**arguments, name: value}, repr(value))


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("gated_rmsnorm", "activation"),
        ("gelu_and_mul", "approximate"),
        ("act_and_mul_quant", "activation"),
        ("quantize", "format"),
        ("rmsnorm_quant", "format"),
    ],
)
def test_unknown_choices(op, name, device):
    arguments = OPS[op].arguments(SHAPE, device)
    assert_refused(name, OPS[op].op, {**arguments, name: "relu"}, "relu")


@each("case", {"plain": SILU_AND_MUL, "quantised": ACT_AND_MUL_QUANT.but(format=nk.FP8())})
def test_gate_and_up_need_an_even_width(case, device):
    arguments = {**case.arguments(SHAPE, device), "input": randn((3, 129), BF16, device)}
    assert_refused("input", case.op, arguments, "width 129")


@each("case", WITH_OUT)
def test_out(case, device, elsewhere):
    arguments = case.arguments(SHAPE, device)
    out = randn(SHAPE, case.dtype, device)
    bad_outs = {
        **spoilt(out, elsewhere),
        "fp32": out.float(),
        "stride 0": out[:, :1].expand(SHAPE),
        "rows that overlap": out.as_strided(SHAPE, (192, 64, 1)),
    }
    for why, bad in bad_outs.items():
        assert_refused("out", case.op, {**arguments, "out": bad}, why)


@each("case", {"rmsnorm": RMSNORM, "layernorm": LAYERNORM, "gelu_and_mul": GELU_AND_MUL})
def test_out_that_partly_overlaps_an_input(case, device):
    arguments = case.arguments((4, 4, 128), device)
    buffer = randn((2 * 4 * 4 * 128,), case.dtype, device)

    def view(offset=0, strides=(512, 128, 1)):
        return buffer.as_strided((4, 4, 128), strides, offset)

    for name in case.row_operands():
        for why, out in {
            "an element along": view(1),
            "a row along": view(128),
            "by the last element": view(2047),
            "transposed": view(strides=(128, 512, 1)),
        }.items():
            call = {**arguments, name: view(), "out": out}
            assert_refused("out", case.op, call, f"on {name}, {why}")
    for name in tensors_of(arguments).keys() - case.row_operands():
        call = {**arguments, name: view()[1, 2], "out": view()}
        assert_refused("out", case.op, call, f"on {name}")


def test_inplace(device):
    arguments = {**ADD_RMSNORM.arguments(SHAPE, device), "inplace": True}
    x, residual = arguments["input"], arguments["residual"]
    for name, why, changes in [
        ("residual", "the input itself", {"residual": x}),
        ("residual", "stride 0", {"residual": residual[:1].expand(SHAPE)}),
        ("residual", "holding the weight", {"weight": residual[0, 0]}),
        ("out_dtype", "unlike the input's", {"out_dtype": FP32}),
    ]:
        assert_refused(name, nk.add_rmsnorm, {**arguments, **changes}, why)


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
def test_a_width_that_the_format_cannot_divide(case, device):
    for name, format in FORMATS.items():
        if width_step(format) > 1:
            arguments = case.but(format=format).arguments((4, width_step(format) * 3 // 2), device)
            assert_refused("input", case.op, arguments, name)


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
