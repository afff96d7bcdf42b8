"""Calls of the ops that join a model's norms to its matrix products: rotation, gates, modulation.

Their results have the shape [samples, tokens, heads, width]. Unlike the calls in cases.py, some
need an even width, and some give their result the input's order of dimensions.
"""

from __future__ import annotations

import functools

import torch

import normkern as nk

from . import bounds, formulas
from .backward import gradients
from .cases import (
    BF16,
    FP16,
    FP32,
    GATE_AND_UP,
    PER_TOKEN,
    ROWS,
    SHARED,
    ByShape,
    Case,
    Operand,
    tensors_of,
)
from .compare import named
from .verdict import Verdict

SHAPE = (2, 5, 3, 64)
PAIRINGS = ("halves", "adjacent", "adjacent_to_halves")
ROUNDINGS = ("once", "stepwise")


def table(columns=lambda width: width):
    """A row for each token. As angles they give the members of a pair different ones."""
    return Operand(lambda shape: (*shape[:-2], 1, columns(shape[-1])), spread=0.7)


def tables(operand):
    return {"cos": operand, "sin": operand}


def turning(columns, half=False, dtype=None):
    """The keywords that rotate `columns(width)` columns."""
    operand = table(lambda width: columns(width) // (2 if half else 1)).of(dtype)
    return {**tables(operand), "rotary_dim": ByShape(lambda shape: columns(shape[-1]))}


def all_pairs(width):
    return width // 2 * 2


def half_of_the_pairs(width):
    return max(width // 4 * 2, 2)


ALL_HEADS = Operand(lambda shape: (shape[-2] * shape[-1],), 1.0, 0.5)

ROPE = Case(nk.rope, BF16, ROWS, **tables(table()))
RMSNORM_ROPE = Case(nk.rmsnorm_rope, BF16, weight=SHARED, **tables(table()))
ACROSS_HEADS = RMSNORM_ROPE.but(weight=ALL_HEADS, across_heads=True)
ACT_AND_MUL = Case(nk.act_and_mul, BF16, GATE_AND_UP._replace(spread=2.0))
# Rounding lowers these limits, so no value equals one. PyTorch's releases disagree about the
# gradient there.
GPT_OSS = ACT_AND_MUL.but(gate="even", limit=2.6, alpha=1.702, up_offset=1.0)
MODULATE = Case(nk.modulate, BF16, ROWS, scale=table(), shift=table())
SCALED_ADD = Case(nk.scaled_add, BF16, ROWS, residual=ROWS, input_scale=table())

ROTATIONS = {
    "rope": ROPE.but(rounding="stepwise"),
    "rope-partial": ROPE.but(FP16, pairing="adjacent", **turning(half_of_the_pairs, True, FP32)),
    "rope-moving": ROPE.but(FP32, pairing="adjacent_to_halves"),
    "rmsnorm_rope": RMSNORM_ROPE.but(rounding="stepwise", norm_rounding="stepwise"),
    "rmsnorm_rope-moving": RMSNORM_ROPE.but(
        FP32, pairing="adjacent_to_halves", **turning(half_of_the_pairs)
    ),
    "rmsnorm_rope-across": ACROSS_HEADS.but(FP16, pairing="adjacent", **tables(table().of(FP32))),
}
GATES = {
    "act_and_mul-even": GPT_OSS,
    "act_and_mul-second": ACT_AND_MUL.but(FP32, gate="second", activation="gelu"),
    "act_and_mul-apart": ACT_AND_MUL.but(FP16, input=ROWS, up=ROWS, limit=1.3),
}
MODULATIONS = {
    "modulate": MODULATE.but(rounding="stepwise"),
    "modulate-fp32-parameters": MODULATE.but(FP16, scale=table().of(FP32), shift=SHARED.of(FP32)),
    "modulate-per-row": Case(nk.modulate, FP32, ROWS, scale=PER_TOKEN),
    "scaled_add": SCALED_ADD.but(rounding="stepwise"),
    "scaled_add-fp32-scale": SCALED_ADD.but(FP16, input_scale=SHARED.of(FP32)),
}
GLUE = {**ROTATIONS, **GATES, **MODULATIONS}
# One call of each op, for the properties that take long to check.
EACH_OP = {case.op.__name__: case for case in reversed(GLUE.values())}

# The two ops that `rmsnorm_rope` must equal.
unfused = functools.partial(formulas.rmsnorm_rope, steps=(nk.rmsnorm, nk.rope))


def by_sample(arguments):
    """The names of the tensors whose first dimension is the input's."""
    rank = arguments["input"].dim()
    return [name for name, tensor in tensors_of(arguments).items() if tensor.dim() == rank]


def samples(arguments, index):
    """The arguments for `result[index]` alone."""
    return {**arguments, **{name: arguments[name][index] for name in by_sample(arguments)}}


def both_ways(function, arguments, names=None, incoming=None):
    """The result, and the gradients of `names`. The incoming one defaults to the result."""
    result = named(function(**arguments))
    return {**result, **gradients(function, arguments, incoming or result, names)}


def kernel_gradients(arguments):
    """The arguments whose gradients come from a kernel, and so repeat in any layout or batch."""
    return [name for name in ("input", "up", "residual") if name in arguments]


def assert_within_bounds(op, arguments, names=None, where=""):
    """Each element of the result, and of the gradients of `names`, lies in its interval."""
    __tracebackhide__ = True
    result, verdict = named(op(**arguments)), Verdict()
    incoming = {"out": torch.randn(result["out"].shape).to(result["out"])}
    model = bounds.model(op, arguments, result)
    verdict.within(result, model.results(), where)
    verdict.within(gradients(op, arguments, incoming, names), model.gradients(incoming), where)
    verdict.assert_passed()
