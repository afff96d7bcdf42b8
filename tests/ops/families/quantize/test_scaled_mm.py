"""Results go into PyTorch's scaled matrix product as they are, with no copy."""

import pytest
import torch

import normkern as nk
from ops.support.tensors import BF16, randn

from .cases import RMSNORM_QUANT

DEPTH, COLUMNS = 1024, 256
ROWS = pytest.mark.parametrize("rows", [1, 33, 128])


def operands(rows, format, device):
    """Activations and a weight matrix, whose scales differ by row and by group."""
    x, weight, _ = RMSNORM_QUANT.arguments((rows, DEPTH), device).values()
    sizes = torch.linspace(0.25, 2, DEPTH, device=device)
    matrix = randn((COLUMNS, DEPTH), BF16, device) * sizes
    return nk.rmsnorm_quant(x, weight * sizes, format), nk.quantize(matrix, format)


def assert_right_product(a, b, rows):
    product = torch._scaled_mm(a.data, b.data.t(), a.scale, b.scale.t(), out_dtype=BF16)
    exact = a.dequantize().double() @ b.dequantize().double().t()
    assert (product - exact).norm() <= torch.finfo(BF16).eps / 2 * exact.norm()
    assert not product[rows:].any()


def require_capability(device, lowest, highest=(99, 0)):
    if device.type == "cuda" and not lowest <= torch.cuda.get_device_capability() <= highest:
        pytest.skip("PyTorch has no such product on this GPU")


@ROWS
def test_static_fp8(rows, device):
    require_capability(device, (8, 9))
    format = nk.FP8(scale=torch.tensor([0.03], device=device))
    assert_right_product(*operands(rows, format, device), rows)


@ROWS
def test_fp8_per_row(rows, cuda):
    require_capability(cuda, (8, 9))
    assert_right_product(*operands(rows, nk.FP8(), cuda), rows)


@ROWS
def test_fp8_per_group(rows, cuda):
    require_capability(cuda, (9, 0), (9, 0))
    assert_right_product(*operands(rows, nk.FP8(group_size=128, pad_rows_to=4), cuda), rows)


@ROWS
@pytest.mark.parametrize("make", [nk.NVFP4, nk.MXFP8])
def test_swizzled_blocks_pass_the_products_shape_checks(make, rows):
    # The product itself needs Blackwell.
    a, b = operands(rows, make(swizzled=True), "meta")
    element = torch.float8_e4m3fn if make is nk.MXFP8 else torch.float4_e2m1fn_x2
    left, right = a.data.view(element), b.data.view(element).t()
    product = torch._scaled_mm(left, right, a.block_scale, b.block_scale, out_dtype=BF16)
    assert product.shape == (rows, COLUMNS)
