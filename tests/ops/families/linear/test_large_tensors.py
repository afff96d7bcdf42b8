"""Products that are cut into pieces, and offsets beyond 32 bits. Rows repeat, and so must sums."""

import dataclasses

import pytest
import torch

import normkern as nk
from ops.support.compare import assert_identical, bits
from ops.support.marks import each, huge
from ops.support.quantized import map_parts
from ops.support.repeating import PERIOD, assert_repeats
from ops.support.tensors import BF16, FP16, FP32

from .bounds import assert_exact, exact
from .paths import MANY_TOKENS, small_integers
from .weights import dyadic_weight

GIB = 2**30


def assert_product_repeats(tokens, rows, width, format, dtype, device):
    """The counts are rounded up to whole periods."""
    __tracebackhide__ = True
    period = {
        "input": small_integers((PERIOD, width), dtype, device),
        "weight": dyadic_weight(format, PERIOD, width, device),
        "bias": small_integers((PERIOD,), dtype, device),
    }
    down, across = -(-tokens // PERIOD), -(-rows // PERIOD)
    expected = assert_exact(period).repeat(1, across)
    found = nk.quantized_linear(
        period["input"].repeat(down, 1),
        map_parts(lambda part: part.repeat(across, 1), period["weight"]),
        period["bias"].repeat(across),
    )
    where = f"{tokens} tokens of {dtype}, N={rows}, K={width}, {format}"
    assert_repeats({"out": found}, {"out": expected}, where)


def test_rows_that_repeat_give_sums_that_repeat(device):
    assert_product_repeats(20, 30, 64, "nvfp4", BF16, device)


@each(
    "sizes",
    {
        "two pieces of the weight": (MANY_TOKENS, 16_395, 4096),
        "two pieces of the tokens": (8200, 4100, 128),
        "pieces of both": (4200, 16_395, 4096),
        "more tokens than a grid has in y": (2**21 + 9, 7, 128),
    },
)
def test_many_tokens_in_pieces(sizes, cuda):
    for format, dtype in [("nvfp4", BF16), ("fp8-rows", FP16), ("mxfp4", FP16)]:
        assert_product_repeats(*sizes, format, dtype, cuda)


def test_swizzled_scales_in_pieces_both_ways(cuda):
    """The second piece starts inside a tile of scales."""
    rows, width = 129 * 128, 4096
    tile = dyadic_weight("mxfp4-swizzled", 3 * 128, width, cuda)
    weight = map_parts(lambda part: part.repeat(43, 1), tile)
    x = small_integers((MANY_TOKENS, width), BF16, cuda).requires_grad_()
    expected = assert_exact({"input": x, "weight": tile, "out_dtype": FP32}).repeat(1, 43)
    out = nk.quantized_linear(x, weight, out_dtype=FP32)
    assert_identical(out, expected)
    incoming = small_integers((1, rows), FP32, cuda).expand_as(out)
    wanted = exact(incoming[0]).view(43, -1).sum(0) @ exact(tile)
    assert torch.equal(torch.autograd.grad(out, x, incoming)[0], wanted.to(BF16).expand_as(x))


@huge
@pytest.mark.parametrize("format", ["fp8-rows", "fp8-groups", "nvfp4"])
def test_a_weight_beyond_32_bit_offsets(format, cuda, reserve):
    reserve(8 * GIB)
    rows = (2**33 if format == "nvfp4" else 2**32) // 16_384 + 200
    for tokens, dtype in [(7, BF16), (7, FP32), (MANY_TOKENS, BF16)]:
        assert_product_repeats(tokens, rows, 16_384, format, dtype, cuda)


@huge
@each("sizes", {"input": (2**20 + 16, 7, 4096), "result": (2**18 + 16, 16_384, 128)})
def test_tokens_beyond_32_bit_offsets(sizes, cuda, reserve):
    reserve(12 * GIB)
    # Only the first goes through PyTorch's matmul.
    for format, dtype in [("fp8-rows", BF16), ("mxfp4", FP16)]:
        assert_product_repeats(*sizes, format, dtype, cuda)


@huge
def test_a_stride_between_rows_beyond_32_bits(cuda, reserve):
    reserve(16 * GIB)
    buffer = torch.empty(2**32 + 2**20, dtype=FP32, device=cuda)

    def far(tensor, stride):
        view = buffer.view(bits(tensor).dtype).as_strided(tensor.shape, (stride, 1))
        return view.copy_(bits(tensor)).view(tensor.dtype)

    x, weight = small_integers((2, 128), BF16, cuda), dyadic_weight("nvfp4", 2, 128, cuda)
    expected = assert_exact({"input": x, "weight": weight})
    for stride in (2**32 + 16, 2**32 + 1):
        assert_identical(nk.quantized_linear(far(x, stride), weight), expected, f"input, {stride}")
        found = nk.quantized_linear(x, weight, out=far(torch.zeros_like(expected), stride))
        assert_identical(found, expected, f"out, {stride}")
        for name in ("data", "scale", "block_scale"):
            moved = dataclasses.replace(weight, **{name: far(getattr(weight, name), stride)})
            assert_identical(nk.quantized_linear(x, moved), expected, f"{name}, {stride}")
