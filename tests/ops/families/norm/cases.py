"""The calls of the norms."""

from __future__ import annotations

import functools

import normkern as nk
from ops.support.backward import both_ways
from ops.support.case import OpFamily, Promise
from ops.support.placement import place_all
from ops.support.row_case import PER_HEAD, PER_SAMPLE, PER_TOKEN, ROWS, SHARED, RowCase
from ops.support.shapes import FEWER_ROW_SHAPES
from ops.support.tensors import BF16, FP16, FP32

RMSNORM = RowCase(nk.rmsnorm, BF16, weight=SHARED)
LAYERNORM = RowCase(nk.layernorm, BF16, weight=SHARED, bias=SHARED)
ADD_RMSNORM = RowCase(nk.add_rmsnorm, BF16, residual=ROWS, weight=SHARED)
ADD_LAYERNORM = RowCase(nk.add_layernorm, FP16, residual=ROWS, weight=SHARED, bias=SHARED)
GATED_RMSNORM = RowCase(nk.gated_rmsnorm, BF16, gate=ROWS, weight=SHARED)
NORMS = {
    "rmsnorm": RMSNORM,
    "layernorm": LAYERNORM,
    "add_rmsnorm": ADD_RMSNORM,
    "add_layernorm": ADD_LAYERNORM,
    "gated_rmsnorm": GATED_RMSNORM,
}

# Parameters that differ from row to row.
_BROADCASTS = {
    "rmsnorm-per-head": RMSNORM.but(weight=PER_HEAD, rounding="stepwise"),
    "rmsnorm-per-token": RMSNORM.but(FP16, weight=PER_TOKEN, bias=SHARED.of(FP32)),
    "layernorm-modulated": LAYERNORM.but(weight=PER_SAMPLE, bias=PER_SAMPLE, weight_offset=1.0),
    "add_layernorm-modulated": ADD_LAYERNORM.but(
        BF16, input_scale=PER_SAMPLE, weight=PER_SAMPLE, bias=PER_TOKEN, rounding="stepwise"
    ),
    "gated_rmsnorm-per-head": GATED_RMSNORM.but(FP32, weight=PER_HEAD, bias=PER_SAMPLE),
}
_KERNELS = {
    **_BROADCASTS,
    "add_rmsnorm-fp32-residual": ADD_RMSNORM.but(residual=ROWS.of(FP32), weight=SHARED.of(FP32)),
    "rmsnorm-fp32": RMSNORM.but(FP32),
    "rmsnorm-widening": RMSNORM.but(bias=SHARED, out_dtype=FP32),
    "layernorm-fp32": LAYERNORM.but(FP32),
}
_OPTIONS = {
    "rmsnorm-fp16-bare": RowCase(nk.rmsnorm, FP16, eps=0.25),
    "rmsnorm-fp32-weight": RMSNORM.but(weight=SHARED.of(FP32), weight_offset=1.0),
    "layernorm-narrowing": RowCase(
        nk.layernorm, FP32, weight=SHARED.of(BF16), bias=SHARED.of(FP16), out_dtype=BF16
    ),
    "layernorm-fp16-bias-only": RowCase(nk.layernorm, FP16, bias=SHARED, eps=0.25, out_dtype=BF16),
    "add_rmsnorm-scaled": ADD_RMSNORM.but(FP16, input_scale=SHARED.of(FP32), bias=SHARED),
    "gated_rmsnorm-first": GATED_RMSNORM.but(gate_first=True, rounding="stepwise"),
    "gated_rmsnorm-sigmoid": GATED_RMSNORM.but(
        FP16, activation="sigmoid", gate=ROWS.of(FP32), bias=SHARED, weight_offset=1.0
    ),
    "gated_rmsnorm-sigmoid-first": GATED_RMSNORM.but(FP32, activation="sigmoid", gate_first=True),
}


def _as_variants(cases):
    # Their gradients may need PyTorch's ops around the kernel, to scale, cast or broadcast.
    traits = {"shapes": FEWER_ROW_SHAPES, "exemptions": Promise.ONE_BACKWARD_LAUNCH}
    return {name: case.but(**traits) for name, case in cases.items()}


def _inplace_rms_norm(device, layout):
    x, weight = place_all(RMSNORM.arguments((2, 3, 2, 5, 128), device), layout).values()
    return functools.partial(nk.inplace_rms_norm, x, weight, 1e-6), [x]


def _call_with_an_fp32_residual(device):
    arguments = ADD_RMSNORM.but(residual=ROWS.of(FP32)).arguments((3, 128), device)
    for names in (None, ["input"]):
        both_ways(nk.add_rmsnorm, arguments, names)
    nk.add_rmsnorm(**arguments, inplace=True)


FAMILY = OpFamily(
    ops=NORMS,
    kernels=_as_variants(_KERNELS),
    options={**_as_variants(_OPTIONS), "add_rmsnorm-fp32": ADD_RMSNORM.but(FP32)},
    other_writes={"inplace_rms_norm": _inplace_rms_norm},
    call_other_operators=_call_with_an_fp32_residual,
)
