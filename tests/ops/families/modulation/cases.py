"""The calls of `modulate` and `scaled_add`."""

from __future__ import annotations

import normkern as nk
from normkern.ops.modulation.fused import modulated_norm
from ops.families.norm.cases import ADD_RMSNORM
from ops.support.case import OpFamily
from ops.support.row_case import PER_TOKEN, ROWS, SHARED, RowCase, over_heads
from ops.support.shapes import HEAD_SHAPES
from ops.support.tensors import BF16, FP16, FP32

MODULATE = RowCase(
    nk.modulate, BF16, ROWS, scale=over_heads(), shift=over_heads(), shapes=HEAD_SHAPES
)
SCALED_ADD = RowCase(
    nk.scaled_add, BF16, ROWS, residual=ROWS, input_scale=over_heads(), shapes=HEAD_SHAPES
)


def _call_modulated_norm(device):
    """It has no public function."""
    x, residual, weight = ADD_RMSNORM.arguments((3, 128), device).values()
    modulated_norm(x, weight, None, residual, None, 1e-6, 0.0, 0, False, weight, x, 1.0, True)


FAMILY = OpFamily(
    ops={
        "modulate": MODULATE.but(rounding="stepwise"),
        "scaled_add": SCALED_ADD.but(rounding="stepwise"),
    },
    kernels={
        "modulate-fp32-parameters": MODULATE.but(
            FP16, scale=over_heads().of(FP32), shift=SHARED.of(FP32)
        ),
        "modulate-per-row": RowCase(nk.modulate, FP32, ROWS, scale=PER_TOKEN, shapes=HEAD_SHAPES),
        "scaled_add-fp32-scale": SCALED_ADD.but(FP16, input_scale=SHARED.of(FP32)),
    },
    call_other_operators=_call_modulated_norm,
)
