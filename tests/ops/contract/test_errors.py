"""Bad input raises a ValueError that names the argument, before anything is written."""

import math

import pytest
import torch

import normkern as nk
from ops.registry import EACH_KERNEL, EACH_OP, EACH_OPTION, differentiable, taking
from ops.support.case import Promise
from ops.support.marks import each
from ops.support.refusals import GoodCall, another_device, assert_raises_untouched
from ops.support.tensors import BF16, FP16, FP32, randn, tensors_of

pytestmark = pytest.mark.kernels_ci

# Beside a 16-bit input, the other 16-bit dtype is wrong for every tensor.
IN_16_BITS = {
    name: case.but(dtype=BF16) if case.dtype == FP32 else case
    for name, case in EACH_OPTION.items()
    if case.op is not nk.quantize and (name in EACH_KERNEL or case.dtype != FP32)
}
WITH_OUT = taking("out", differentiable(EACH_KERNEL))
# The weight of a product is a matrix, and does not broadcast.
WITH_PARAMETER = {
    name: case
    for name, case in taking("weight", EACH_OP).items()
    if case.op is not nk.quantized_linear
}
# An option that several ops have means the same in each.
BAD_OPTIONS = {
    "eps": [-1e-6, math.nan, None, "1e-6"],
    "weight_offset": [None, "1"],
    "rounding": ["twice", True, None],
    "norm_rounding": ["twice", None],
    "activation": ["relu"],
    "approximate": ["relu"],
    "format": ["relu"],
    "out_dtype": [torch.float64, torch.int8],
}


def good_calls(case, device):
    return [GoodCall(case, shape, device) for shape in case.shapes.routes]


def no_dense_tensor(tensor):
    return {
        "a number": 1.0,
        "a list": [1.0],
        "text": "x",
        "an array": tensor.float().cpu().numpy(),
        "sparse": tensor.to_sparse(),
    }


def spoilt(tensor, input):
    """Versions of a tensor that no op takes beside that 16-bit input."""
    width, rank = tensor.shape[-1], input.dim()
    right = input.dtype if tensor.dtype == FP32 else tensor.dtype
    return {
        **no_dense_tensor(tensor),
        "fp64": tensor.double(),
        "integers": tensor.to(torch.int16),
        "the other 16-bit dtype": tensor.to(FP16 if right == BF16 else BF16),
        "too narrow": tensor[..., : width * 3 // 8].clone(),
        "too wide": torch.cat([tensor] * 3, -1),
        "width 1": tensor[..., :1].clone(),
        "no dimensions": tensor.flatten()[0].clone(),
        "other samples": tensor.new_ones(7, *[1] * (rank - 2), width),
        "other rows": tensor.new_ones(7, width),
        "a higher rank": tensor.new_ones(*[1] * rank, width),
        "one more dimension": tensor.new_ones(
            *[1] * max(rank + 1 - tensor.dim(), 1), *tensor.shape
        ),
        "another device": tensor.to(another_device(tensor.device)),
    }


@each("case", EACH_KERNEL)
def test_input(case, device):
    for good in good_calls(case, device):
        x, tensors = good.arguments["input"], tensors_of(good.arguments)
        too_wide = [0, *[1] * (x.dim() - 1)]
        too_wide[case.row_dim] = 2**25 + 256
        for why, bad in {**no_dense_tensor(x), "nothing": None}.items():
            good.assert_refuses("input", why, input=bad)
        for why, bad in {
            "fp64": x.double(),
            "integers": x.to(torch.int32),
            "fp8": x.cpu().to(torch.float8_e4m3fn).to(device),
            "no dimensions": x.flatten()[0],
            "width 0": x.narrow(case.row_dim, 0, 0),
            "too wide": x.new_empty(too_wide),
        }.items():
            good.assert_refuses("input", why, input=bad)
            # Here the other tensors agree with the input, so that only its own check can fail.
            absent = {name: None for name in ("weight", "bias") if name in tensors}
            alike = dict.fromkeys(case.row_operands(), bad)
            good.assert_refuses("input", f"{why} throughout", **absent, **alike)


@each("case", IN_16_BITS)
def test_other_tensors(case, device):
    for good in good_calls(case, device):
        tensors = tensors_of(good.forms[-1])
        input = tensors.pop("input")
        for name, tensor in tensors.items():
            versions = spoilt(tensor, input)
            if Promise.ONE_16_BIT_DTYPE in case.exemptions and name != "out":
                del versions["the other 16-bit dtype"]
            if name == "index":  # Its width is free, and the routing weights must follow it.
                del versions["too narrow"], versions["too wide"], versions["width 1"]
            if name in ("gate_up", "down"):  # A stack of one row is blamed on its bias.
                del versions["a higher rank"]
            for why, bad in versions.items():
                good.assert_refuses(name, why, **{name: bad})
        if "out" in tensors:
            other = BF16 if good.out.dtype == FP32 else FP32
            good.assert_refuses_options({"out": [good.out.to(other), good.out[:1].clone()]})


@each("case", WITH_PARAMETER)
def test_a_parameter_never_enlarges_the_input(case, device):
    good = GoodCall(case, (1, *case.shapes.routes[0][1:]), device)
    weight, rank = good.arguments["weight"], good.arguments["input"].dim()
    good.assert_refuses(
        "weight", "three samples for one", weight=weight.repeat(3, *[1] * (rank - 1))
    )


@each("case", {name: case for name, case in EACH_OP.items() if any(map(case.takes, BAD_OPTIONS))})
def test_options(case, device):
    options = {name: values for name, values in BAD_OPTIONS.items() if case.takes(name)}
    for good in good_calls(case, device):
        good.assert_refuses_options(options)


def assert_out_may_not_overlap_itself(good):
    buffer = good.out.contiguous()
    outs = [buffer.narrow(dim, 0, 1).expand_as(buffer) for dim in range(buffer.dim())]
    halved = [max(stride // 2, 1) for stride in buffer.stride()]
    for out in (*outs, buffer.as_strided(buffer.shape, halved)):
        arguments = {**good.arguments, "out": out}
        assert_raises_untouched(good.case.op, arguments, "^out overlaps itself", f"{out.stride()}")


@each("case", WITH_OUT)
def test_out_may_overlap_neither_itself_nor_part_of_an_argument(case, device):
    assert_out_may_not_overlap_itself(GoodCall(case, case.shapes.routes[0], device))
    for good in good_calls(case, device):
        shape, size = good.out.shape, good.out.numel()
        buffer = randn((64 * size,), good.out.dtype, device)
        first = buffer[:size].view(shape)
        for name, tensor in tensors_of(good.arguments).items():
            inside = buffer.view(tensor.dtype)[8 : 8 + tensor.numel()].view(tensor.shape)
            overlaps = {"inside out": (inside, first)}
            if (tensor.shape, tensor.dtype) == (shape, buffer.dtype):
                shifts = {"an element": 1, "a row": shape[-1], "all but an element": size - 1}
                for why, shift in shifts.items():
                    overlaps[f"{why} along"] = first, buffer[shift : shift + size].view(shape)
                swapped = buffer[:size].view(shape[1], shape[0], *shape[2:]).transpose(0, 1)
                overlaps["transposed"] = first, swapped
            for why, (argument, out) in overlaps.items():
                arguments = {**good.arguments, name: argument, "out": out}
                assert_raises_untouched(case.op, arguments, f"^out overlaps {name}", why)
