"""The calls of the producers."""

from __future__ import annotations

import dataclasses
import functools

import torch

import normkern as nk
from ops.families.activation.cases import GPT_OSS
from ops.support.case import OpFamily, Promise
from ops.support.formats import FORMATS, ROW_PADDED_FORMATS, SWIZZLED_FORMATS
from ops.support.placement import dirty_quantized, place, place_all
from ops.support.row_case import GATE_AND_UP, PER_HEAD, ROWS, SHARED, RowCase
from ops.support.tensors import BF16, FP16, FP32, randn

QUANTIZE = RowCase(nk.quantize, BF16, format=nk.MXFP8())
RMSNORM_QUANT = RowCase(nk.rmsnorm_quant, BF16, weight=SHARED.of(FP32), format=nk.NVFP4())
LAYERNORM_QUANT = RowCase(
    nk.layernorm_quant,
    FP16,
    weight=SHARED,
    bias=SHARED,
    residual=ROWS,
    keep_normed=True,
    format=nk.FP8(),
)
ACT_AND_MUL_QUANT = RowCase(nk.act_and_mul_quant, BF16, GATE_AND_UP, format=nk.FP8(group_size=128))
PRODUCERS = {
    "quantize": QUANTIZE,
    "rmsnorm_quant": RMSNORM_QUANT,
    "layernorm_quant": LAYERNORM_QUANT,
    "act_and_mul_quant": ACT_AND_MUL_QUANT,
}


def _quantize_to(formats, exemptions=Promise.NONE):
    return {
        f"quantize-{name}": QUANTIZE.but(format=format, exemptions=exemptions)
        for name, format in formats.items()
    }


def _inplace_producer(device, layout):
    arguments = LAYERNORM_QUANT.arguments((2, 3, 2, 5, 128), device)
    out, _ = dirty_quantized(dataclasses.replace(nk.layernorm_quant(**arguments), residual=None))
    placed = place_all(arguments, layout)
    call = functools.partial(nk.layernorm_quant, **placed, inplace=True, out=out)
    return call, [placed["residual"]]


def _silu_and_mul_quant(device, layout):
    x, scale = place(randn((2, 3, 2, 5, 256), BF16, device), layout), torch.ones(1, device=device)
    out = torch.empty(2, 3, 2, 5, 128, dtype=torch.float8_e4m3fn, device=device)
    return functools.partial(nk.silu_and_mul_quant, out, x, scale), [out]


FAMILY = OpFamily(
    ops={
        **PRODUCERS,
        "act_and_mul_quant-apart": ACT_AND_MUL_QUANT.but(
            input=ROWS, up=ROWS, format=FORMATS["fp8-static"]
        ),
    },
    kernels={
        **_quantize_to({"fp8-static": FORMATS["fp8-static"]}),
        "rmsnorm_quant-static": RMSNORM_QUANT.but(format=FORMATS["nvfp4-static"]),
        "rmsnorm_quant-per-head": RMSNORM_QUANT.but(weight=PER_HEAD),
    },
    options={
        "rmsnorm_quant-residual": RMSNORM_QUANT.but(weight=SHARED, residual=ROWS),
        "act_and_mul_quant-even": RowCase(
            nk.act_and_mul_quant, BF16, **GPT_OSS.keywords, format=FORMATS["fp8-rows"]
        ),
        **_quantize_to({name: f for name, f in FORMATS.items() if name != "fp8-static"}),
        **_quantize_to({**SWIZZLED_FORMATS, **ROW_PADDED_FORMATS}, Promise.RESULT_BY_SAMPLE),
    },
    other_writes={
        "layernorm_quant in place": _inplace_producer,
        "silu_and_mul_quant": _silu_and_mul_quant,
    },
)
