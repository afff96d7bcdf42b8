"""Agreement with torchao, an independent implementation, and each place where we mean to differ."""

import pytest
import torch

import normkern as nk
from ops.reference import codes
from ops.support.compare import assert_identical, bits
from ops.support.marks import each
from ops.support.tensors import BF16, FP32

nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
mx_utils = pytest.importorskip("torchao.prototype.mx_formats.utils")
primitives = pytest.importorskip("torchao.quantization.quant_primitives")

DTYPES = {"bf16": BF16, "fp32": FP32}  # torchao refuses fp16.
MX = {
    "mxfp8": (nk.MXFP8(), torch.float8_e4m3fn),
    "mxfp4": (nk.MXFP4(), torch.float4_e2m1fn_x2),
}
ONE = torch.ones(1)


def stored(block_scale, data):
    return {"block_scale": bits(block_scale), "data": bits(data)}


def their_nvfp4(x, scale):
    return stored(*nvfp4.nvfp4_quantize(x, 16, scale))


def their_mx(x, element):
    return stored(*mx.to_mx(x, element, 32, mx.ScaleCalculationMode.RCEIL))


def their_fp8(x, group_size):
    scale = primitives._choose_scale_float8(x.float(), [1, group_size])
    return scale, primitives._quantize_affine_float8(x, scale)


def ours(x, format, device):
    result = nk.quantize(x.to(device), format)
    return stored(result.block_scale.cpu(), result.data.cpu())


@each("dtype", DTYPES)
def test_nvfp4_agrees(dtype, device):
    x = torch.randn(64, 7168).to(dtype)
    per_row = nvfp4.per_tensor_amax_to_scale(x.abs().amax(-1, keepdim=True))
    assert_identical(nk.quantize(x.to(device), nk.NVFP4()).scale, per_row)
    assert_identical(ours(x, nk.NVFP4(), device), their_nvfp4(x, per_row), "per row")
    given = per_row.max()
    assert_identical(ours(x, nk.NVFP4(scale=given.to(device)), device), their_nvfp4(x, given))


@each("dtype", DTYPES)
@each("pair", MX)
def test_mx_agrees(pair, dtype, device):
    format, element = pair
    x = (torch.randn(64, 2048) * torch.logspace(-20, 20, 64)[:, None]).to(dtype)
    x[5, :32] = 0
    assert_identical(ours(x, format, device), their_mx(x, element))


@pytest.mark.parametrize("shape", [(1, 16), (33, 80), (130, 112), (256, 7168)], ids=str)
def test_the_swizzle_agrees(shape, device):
    x = torch.randn(shape).to(device)
    expected = mx_utils.to_blocked(bits(nk.quantize(x, nk.NVFP4()).block_scale).cpu())
    result = nk.quantize(x, nk.NVFP4(swizzled=True))
    assert_identical(bits(result.block_scale).flatten(), expected.flatten())


@each("dtype", DTYPES)
@pytest.mark.parametrize("group_size", [None, 64, 128])
def test_fp8_agrees_except_at_ties_that_the_reciprocal_moves(group_size, dtype, device):
    x = torch.randn(64, 2048).to(dtype)
    scale, data = their_fp8(x, group_size or 2048)
    result = nk.quantize(x.to(device), nk.FP8(group_size=group_size))
    assert_identical(result.scale, scale)
    moved = bits(result.data).cpu() != bits(data)
    midpoints = (codes.elements(result) + data.double()) / 2
    quotients = x / codes.element_scales(result)
    torch.testing.assert_close(quotients[moved], midpoints[moved], rtol=2**-22, atol=0)


def test_differs_where_the_reciprocal_moves_a_tie(device):
    # Under a scale of 7, 7 * 1.5625 divides to a tie, but 1/7 rounds up and takes it past.
    x = torch.tensor([[7 * 448, 7 * 1.5625]])
    assert their_fp8(x, 2)[1].float().tolist() == [[448, 1.5]]
    assert codes.elements(nk.quantize(x.to(device), nk.FP8())).tolist() == [[448, 1.625]]


def test_differs_on_a_zero_nvfp4_block(device):
    x = torch.zeros(1, 16)
    assert their_nvfp4(x, ONE[0])["block_scale"].item() == 0x08
    assert ours(x, nk.NVFP4(scale=ONE.to(device)), device)["block_scale"].item() == 0


def test_differs_by_using_subnormal_nvfp4_scales(device):
    x = codes.E2M1.repeat(1, 2).float() * 2.0**-9
    assert their_nvfp4(x, ONE[0])["block_scale"].item() == 0x08
    result = nk.quantize(x.to(device), nk.NVFP4(scale=ONE.to(device)))
    assert bits(result.block_scale).item() == 0x01
    assert_identical(result.dequantize(), x)


def test_differs_by_keeping_a_zero_row_free_of_nans(device):
    x = torch.zeros(1, 16)
    assert their_fp8(x, 16)[1].float().isnan().all()
    assert nvfp4.nvfp4_quantize(x, 16, torch.tensor(0.0))[0].float().isnan().all()
    for format in (nk.FP8(), nk.NVFP4()):
        assert_identical(nk.quantize(x.to(device), format).dequantize(), x)


def test_differs_by_using_the_smallest_mx_scale(device):
    x = torch.full((1, 32), 2.0**-120)
    assert not their_mx(x, torch.float8_e4m3fn)["data"].any()
    assert_identical(nk.quantize(x.to(device), nk.MXFP8()).dequantize(), x)


def test_differs_by_rounding_an_mx_exponent_up_exactly(device):
    # An fp32 logarithm cannot see that this is beyond 448 * 2^20.
    x = torch.nextafter(torch.full((1, 32), 448 * 2.0**20), torch.tensor(torch.inf))
    assert their_mx(x, torch.float8_e4m3fn)["block_scale"].item() == 127 + 20
    assert ours(x, nk.MXFP8(), device)["block_scale"].item() == 127 + 21
