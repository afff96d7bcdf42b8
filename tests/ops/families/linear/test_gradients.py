"""The gradients of the input and the bias, for which the weight is decoded again."""

import pytest
import torch

import normkern as nk
from normkern.ops.linear import operators
from normkern.ops.linear.weights import DTYPES as DTYPE_CODES
from normkern.ops.linear.weights import packed
from ops.support.backward import both_ways
from ops.support.compare import assert_identical
from ops.support.marks import each
from ops.support.placement import LAYOUTS, place
from ops.support.quantized import map_parts
from ops.support.tensors import BF16, DTYPES, FP16, FP32, randn
from ops.support.tracing import compile_whole

from .bounds import assert_exact, assert_gradients_within_bounds, exact
from .paths import CODES, small_integers
from .weights import KINDS, WEIGHT_FORMATS, dyadic_weight, fitting, random_weight


def ordinary_call(format, dtype, device, width=96):
    weight = random_weight(format, 141, width, device)
    arguments = {
        "input": randn((3, 5, fitting(width, format)), dtype, device),
        "weight": weight,
        "bias": randn((len(weight.data),), dtype, device),
    }
    return arguments, randn((3, 5, len(weight.data)), dtype, device)


@pytest.mark.parametrize("format", WEIGHT_FORMATS)
def test_gradients_in_every_format(format, device):
    for dtype in DTYPES.values():
        assert_gradients_within_bounds(*ordinary_call(format, dtype, device, width=77))


@pytest.mark.parametrize("format", WEIGHT_FORMATS)
def test_any_range_of_rows_is_decoded_as_dequantize_does(format, device):
    for width in (77, 256):
        weight = random_weight(format, 141, width, device)
        for part in (weight, map_parts(lambda part: place(part, LAYOUTS["offset-1"]), weight)):
            for (first, count), dtype in zip([(0, 141), (127, 3), (140, 1)], DTYPES.values()):
                found = operators.decode_weight(*packed(part), first, count, DTYPE_CODES[dtype])
                expected = weight.dequantize(dtype)[first : first + count]
                assert_identical(found, expected, f"{count} rows from {first}, width {width}")


def test_an_incoming_gradient_in_any_layout_or_dtype(device):
    arguments, incoming = ordinary_call("nvfp4", BF16, device)
    for name, layout in LAYOUTS.items():
        assert_gradients_within_bounds(arguments, place(incoming, layout), where=name)
    assert_gradients_within_bounds(arguments, incoming[0, 0, 0].expand_as(incoming))
    for dtype in (FP16, FP32):
        assert_gradients_within_bounds({**arguments, "out_dtype": dtype}, incoming.to(dtype))


def test_the_bias_has_a_gradient_beside_an_input_of_codes(device):
    arguments, incoming = ordinary_call("fp8-rows", BF16, device)
    arguments["input"] = small_integers((3, 5, 96), CODES, device)
    assert_gradients_within_bounds(arguments, incoming, ["bias"])


@pytest.mark.parametrize("format", KINDS)
def test_a_weight_is_taken_in_pieces(format, device, monkeypatch):
    monkeypatch.setattr(operators, "_PIECE", 50 * 128)
    weight = dyadic_weight(format, 141, 128, device)
    x, incoming = (small_integers((5, size), FP32, device) for size in (128, 141))
    out = assert_exact({"input": x.requires_grad_(), "weight": weight})
    (found,) = torch.autograd.grad(out, x, incoming)
    assert torch.equal(found.double(), exact(incoming) @ exact(weight))


@each("format", {name: name for name in ("fp8-groups", "mxfp4-swizzled")})
def test_inductor_gives_the_eager_result_and_gradient(format, device):
    arguments, incoming = ordinary_call(format, BF16, device)
    compiled = compile_whole(nk.quantized_linear, "inductor")
    found, expected = (
        both_ways(op, arguments, ["input"], {"out": incoming})
        for op in (compiled, nk.quantized_linear)
    )
    assert_identical(found["out"], expected["out"])
    torch.testing.assert_close(found["input"], expected["input"])
