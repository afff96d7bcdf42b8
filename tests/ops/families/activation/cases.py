"""The calls of the gated activations."""

from __future__ import annotations

import normkern as nk
from ops.support.case import OpFamily
from ops.support.row_case import GATE_AND_UP, ROWS, RowCase
from ops.support.shapes import FEWER_ROW_SHAPES, HEAD_SHAPES
from ops.support.tensors import BF16, FP16, FP32

SILU_AND_MUL = RowCase(nk.silu_and_mul, BF16, GATE_AND_UP)
GELU_AND_MUL = RowCase(nk.gelu_and_mul, FP16, ROWS, up=ROWS)
ACT_AND_MUL = RowCase(nk.act_and_mul, BF16, GATE_AND_UP._replace(spread=2.0), shapes=HEAD_SHAPES)
# Rounding lowers these limits, so no value equals one. PyTorch's releases disagree about the
# gradient there.
GPT_OSS = ACT_AND_MUL.but(gate="even", limit=2.6, alpha=1.702, up_offset=1.0)

FAMILY = OpFamily(
    ops={"silu_and_mul": SILU_AND_MUL, "gelu_and_mul": GELU_AND_MUL, "act_and_mul": GPT_OSS},
    kernels={
        "act_and_mul-second": ACT_AND_MUL.but(FP32, gate="second", activation="gelu"),
        "act_and_mul-apart": ACT_AND_MUL.but(FP16, input=ROWS, up=ROWS, limit=1.3),
    },
    options={
        "silu_and_mul-fp32": SILU_AND_MUL.but(FP32, input=ROWS, up=ROWS, shapes=FEWER_ROW_SHAPES),
        "gelu_and_mul-fp32": RowCase(nk.gelu_and_mul, FP32, GATE_AND_UP, shapes=FEWER_ROW_SHAPES),
        "gelu_and_mul-tanh": GELU_AND_MUL.but(BF16, approximate="tanh", shapes=FEWER_ROW_SHAPES),
    },
)
