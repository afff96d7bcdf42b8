"""Far more calls than it takes to reach every kernel. The survey keeps the few that are needed."""

from __future__ import annotations

import itertools
import math
import random
from typing import NamedTuple

from ops.cases import ALL_FORMATS, BF16, DTYPES, FP16, FP32, PLANS, widths_for

WIDTHS = (8, 72, 264, 512, 768, 1024, 1528, 2056, 4096, 7168, 16_384, 40_008, 131_080)
# The many-rows plan counts more elements than this as many, and loops over them when persistent.
MANY_ELEMENTS = 8192
PLAN_NAMES = [name for name in PLANS if name != "default plan"]


class Call(NamedTuple):
    op: str
    dtypes: dict  # Of the tensors, by name.
    options: dict
    format: str | None
    rows: int
    width: int
    offset: int  # Elements from the start of each buffer to its tensor.
    plan: str


def _norms(dtype):
    """Each norm's tensors, forward, quantising and backward, for one dtype of input."""
    others = (BF16,) if dtype == FP32 else (FP32,)
    for centered, parameter in itertools.product((False, True), (dtype, *others)):
        norm = "layernorm" if centered else "rmsnorm"
        usual = {"input": dtype, "weight": parameter, **({"bias": parameter} if centered else {})}
        biased = {**usual, "bias": parameter}
        residuals = [{"residual": residual} for residual in dict.fromkeys((dtype, FP32))]
        for tensors in (usual, *([] if centered else [biased])):
            yield norm, tensors, {}
            yield f"{norm}_quant", tensors, {"keep_normed": "bias" in tensors}
        for residual in residuals:
            yield f"add_{norm}", {**usual, **residual}, {}
            yield f"{norm}_quant", {**usual, **residual}, {}
        if parameter != dtype:
            continue
        yield norm, usual, {"out_dtype": others[0]}
        yield f"add_{norm}", {**biased, "residual": dtype, "input_scale": dtype}, {}
        for grad in (BF16, FP16, FP32) if dtype == FP32 else (dtype, FP32):
            yield f"{norm}_backward", {**usual, "grad": grad}, {}
            yield f"{norm}_backward", {**biased, "grad": grad, "residual": dtype}, {}
            if not centered:
                yield "rmsnorm_backward", {**usual, "grad": grad, "residual": dtype}, {}


def _gated(dtype):
    other = BF16 if dtype == FP32 else FP32
    gated = {"input": dtype, "gate": dtype, "weight": dtype}
    for tensors in (gated, {**gated, "weight": other}, {**gated, "gate": other, "bias": dtype}):
        yield "gated_rmsnorm", tensors, {"gate_first": tensors is gated}
        yield "rmsnorm_backward", {**tensors, "grad": dtype}, {}
    pair = {"input": dtype, "up": dtype}
    yield "silu_and_mul", pair, {}
    yield "act_and_mul_quant", pair, {"activation": "gelu"}
    yield "act_and_mul_backward", {**pair, "grad": dtype}, {}
    yield "quantize", {"input": dtype}, {}
    # This format has kernels of its own, which a draw could miss.
    yield "act_and_mul_quant", pair, {"format": "fp8-static"}
    yield "quantize", {"input": dtype}, {"format": "fp8-static"}


def programs():
    """Each op with each mixture of tensors that might have a kernel of its own."""
    return [program for dtype in DTYPES.values() for program in (*_norms(dtype), *_gated(dtype))]


def sweep():
    """The same calls in every process, the smallest first."""
    choose, calls = random.Random(0).choice, []
    for (op, dtypes, options), width, ragged, plan in itertools.product(
        programs(), WIDTHS, (False, True), PLAN_NAMES
    ):
        offset, excess = choose([(0, -1), (1, 0), (3, 5)]) if ragged else (0, 0)
        options, width = dict(options), width + excess
        format = options.pop("format", choose(list(ALL_FORMATS))) if "quant" in op else None
        if format:
            (width,) = widths_for(ALL_FORMATS[format], [width])
            offset = offset or int(ragged and width % 8 == 0)
        if "weight" in dtypes and "grad" not in dtypes:
            options = {**options, "rounding": choose(["once", "stepwise"])}
        rows = 3 if plan == "few-rows plan" else math.ceil(MANY_ELEMENTS / width) + 2
        calls.append(Call(op, dtypes, options, format, rows, width, offset, plan))
    return sorted(calls, key=lambda call: call.rows * call.width)
