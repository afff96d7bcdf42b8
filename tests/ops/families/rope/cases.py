"""The calls of `rope` and `rmsnorm_rope`."""

from __future__ import annotations

import normkern as nk
from ops.support.case import OpFamily, Promise
from ops.support.row_case import ROWS, SHARED, ByShape, Operand, RowCase, over_heads
from ops.support.shapes import HEAD_SHAPES
from ops.support.tensors import BF16, FP16, FP32

PAIRINGS = ("halves", "adjacent", "adjacent_to_halves")


def tables(operand):
    return {"cos": operand, "sin": operand}


def turning(columns, half=False, dtype=None):
    """The keywords that rotate `columns(width)` columns."""
    operand = over_heads(lambda width: columns(width) // (2 if half else 1)).of(dtype)
    return {**tables(operand), "rotary_dim": ByShape(lambda shape: columns(shape[-1]))}


def all_pairs(width):
    return width // 2 * 2


def half_of_the_pairs(width):
    return max(width // 4 * 2, 2)


ALL_HEADS = Operand(lambda shape: (shape[-2] * shape[-1],), 1.0, 0.5)

# A result has its input's order of dimensions.
_TRAITS = {"shapes": HEAD_SHAPES, "exemptions": Promise.SAME_STRIDES_IN_ANY_LAYOUT}
ROPE = RowCase(nk.rope, BF16, ROWS, **tables(over_heads()), **_TRAITS)
RMSNORM_ROPE = RowCase(nk.rmsnorm_rope, BF16, weight=SHARED, **tables(over_heads()), **_TRAITS)
# Its Python code reads the input's shape, which a symbolic trace does not know.
ACROSS_HEADS = RMSNORM_ROPE.but(
    weight=ALL_HEADS, across_heads=True, exemptions=RMSNORM_ROPE.exemptions | Promise.SYMBOLIC_TRACE
)

FAMILY = OpFamily(
    ops={
        "rope": ROPE.but(rounding="stepwise"),
        "rmsnorm_rope": RMSNORM_ROPE.but(rounding="stepwise", norm_rounding="stepwise"),
        "rmsnorm_rope-across": ACROSS_HEADS.but(
            FP16, pairing="adjacent", **tables(over_heads().of(FP32))
        ),
    },
    kernels={
        "rope-partial": ROPE.but(
            FP16, pairing="adjacent", **turning(half_of_the_pairs, True, FP32)
        ),
        "rope-moving": ROPE.but(FP32, pairing="adjacent_to_halves"),
        "rmsnorm_rope-moving": RMSNORM_ROPE.but(
            FP32, pairing="adjacent_to_halves", **turning(half_of_the_pairs)
        ),
    },
)
