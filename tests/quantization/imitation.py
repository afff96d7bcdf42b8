"""`torch._scaled_mm` for the CPU, with the demands and layouts of PyTorch's CUDA one.

They are read from ScaledBlas.cpp. That of a multiple of 4 rows is cuBLAS's, seen on an H100.
"""

import torch
from ops.reference import codes

import normkern as nk

FP4 = torch.float4_e2m1fn_x2
_on_meta = torch._scaled_mm


def scaled_mm(a, b, a_scale, b_scale, bias=None, result_scale=None, out_dtype=None, fast=False):
    _on_meta(*(t.to("meta") for t in (a, b, a_scale, b_scale)), out_dtype=out_dtype)
    assert a.is_contiguous() and b.t().is_contiguous()
    assert bias is None or bias.dtype == out_dtype != torch.float32
    if a_scale.dtype != torch.float32:
        assert not fast and a_scale.is_contiguous() and b_scale.is_contiguous()
        left, right = _under_blocks(a, a_scale), _under_blocks(b.t(), b_scale)
    else:
        if a_scale.shape[1] == 1:
            assert out_dtype != torch.float32
        else:
            assert not fast and len(a) % 4 == 0
        assert a_scale.t().is_contiguous() and b_scale.is_contiguous()
        left, right = _scaled(a.double(), a_scale), _scaled(b.t().double(), b_scale.t())
    return (left @ right.T + (0 if bias is None else bias.double())).to(out_dtype)


def with_result_type_from_bias(a, b, a_scale, b_scale, bias=None, _=None, out_dtype=None, *rest):
    """The row-wise CUTLASS kernel of torch 2.10 and 2.11, which without a bias writes bf16."""
    if bias is None and a_scale.dtype == torch.float32 and a_scale.shape[1] == 1:
        return scaled_mm(a, b, a_scale, b_scale, None, None, torch.bfloat16, *rest).view(out_dtype)
    return scaled_mm(a, b, a_scale, b_scale, bias, None, out_dtype, *rest)


def _under_blocks(operand, tiles):
    format, block = (nk.NVFP4(), 16) if operand.dtype == FP4 else (nk.MXFP8(), 32)
    elements = codes.elements(nk.Quantized(format, operand.view(torch.uint8)))
    rows, blocks = len(elements), elements.shape[1] // block
    r, c = torch.arange(rows)[:, None], torch.arange(blocks)
    tile = r // 128 * -(-blocks // 4) + c // 4
    scales = tiles.view(torch.uint8).flatten()[tile * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4]
    return _scaled(elements, codes.block_scales(nk.Quantized(format, operand, None, scales)))


def _scaled(elements, scales):
    return elements * scales.double().repeat_interleave(elements.shape[1] // scales.shape[1], 1)
