"""Far more calls than it takes to reach every kernel. The survey keeps the few that are needed."""

from __future__ import annotations

import itertools
import math
import random
from typing import NamedTuple

import torch
from ops.families.experts.mixtures import ALL_KINDS, PLAIN
from ops.families.linear.paths import MANY_TOKENS
from ops.families.rope.cases import PAIRINGS
from ops.support.formats import ALL_FORMATS, widths_for
from ops.support.shapes import PLANS
from ops.support.tensors import BF16, DTYPES, FP16, FP32

from normkern.ops.rope.fused import MAX_WIDTH

WIDTHS = (8, 72, 264, 512, 768, 1024, 1528, 2056, 4096, 7168, 16_384, 40_008, 131_080)
# The many-rows plan counts more elements than this as many, and loops over them when persistent.
MANY_ELEMENTS = 8192
MAX_COLUMN_CHANNELS = 4096
# Of a product: less than a step, some steps and a part, and several steps for each of its warps.
PRODUCT_WIDTHS = (32, 416, 4256)
STAGED_TOKENS = 170
# The weight's rows end inside a tile, and one multiprocessor counts these as few and as many.
TOKENS_AND_WEIGHT_ROWS = (
    (3, 21),
    (7, 141),
    (13, 141),
    (57, 77),
    (STAGED_TOKENS, 77),
    (MANY_TOKENS + 1, 141),
)
# H and I of three experts. The first pair is less than a tile, and the last is no whole vectors.
EXPERT_WIDTHS = ((32, 32), (288, 160), (1056, 32), (40, 24), (29, 13))
# Its tokens and their slots: few, more than a tile for an expert, sorted, and several tiles.
TOKENS_AND_SLOTS = ((1, 2), (6, 4), (9, 3), (230, 3))
PLAN_NAMES = [name for name in PLANS if name != "default plan"]
# The first of these words that an op's name contains tells its family.
FAMILY_BY_WORD = (
    ("experts", "experts"),
    ("linear", "linear"),
    ("decode_weight", "linear"),
    ("search", "linear"),
    ("cache", "cache"),
    ("rope", "rope"),
    ("groupnorm", "groupnorm"),
    ("channel", "groupnorm"),
    ("biased_add", "groupnorm"),
    ("modulat", "modulation"),
    ("scaled_add", "modulation"),
    ("and_mul", "activation"),
    ("quantize", "quantize"),
    ("scaled_product", "quantize"),
    ("layernorm", "layernorm"),
    ("rmsnorm", "rmsnorm"),
)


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
    for tensors, options in [
        (pair, {"limit": 2.0}),
        ({"input": dtype}, {"gate": "even", "limit": 2.0, "alpha": 1.702, "up_offset": 1.0}),
    ]:
        yield "act_and_mul", tensors, options
        yield "act_and_mul_quant", tensors, options
        yield "act_and_mul_backward", {**tensors, "grad": dtype}, options


def _rotations(dtype):
    other = BF16 if dtype == FP32 else FP32
    for angles in dict.fromkeys((dtype, FP32)):
        tensors = {"input": dtype, "cos": angles, "sin": angles}
        normed = {**tensors, "weight": dtype}
        # Full tables reach the vector kernels at every width, which a drawn kind might not.
        yield "rmsnorm_rope", {**tensors, "weight": other}, {"tables": "full"}
        for options in ({"tables": "full"}, {}):
            yield "rope", tensors, options
            yield "rmsnorm_rope", normed, options
            yield "rmsnorm_rope_backward", {**normed, "grad": dtype}, options
        for pairing in PAIRINGS[:2]:
            usual = {"tables": "full", "pairing": pairing, "head_width": 64}
            yield "rope", tensors, usual
            yield "rmsnorm_rope", normed, usual
            yield "rmsnorm_rope", normed, {**usual, "across_heads": True}


def _modulations(dtype):
    other = BF16 if dtype == FP32 else FP32
    for scale, shift in [(dtype, dtype), (other, dtype), (other, other), (dtype, other)]:
        yield "modulate", {"input": dtype, "scale": scale, "shift": shift}, {}
    yield "scaled_add", {"input": dtype, "residual": dtype, "input_scale": dtype}, {}
    for grad in dict.fromkeys((dtype, FP32)):
        yield "modulation_backward", {"input": dtype, "scale": dtype, "grad": grad}, {}
    modulated = {"input": dtype, "weight": dtype, "scale": dtype, "shift": dtype}
    added = {"bias": dtype, "residual": dtype, "input_scale": dtype}
    for centered, tensors in itertools.product((False, True), (modulated, {**modulated, **added})):
        yield "modulated_norm", tensors, {"centered": centered}


def _drawn_rotation(op, width, options, choose):
    """`options` with a pairing, and if they leave the tables open, with those and with heads."""
    drawn = {"pairing": choose(PAIRINGS), **options}
    if "tables" not in options:
        drawn["tables"] = choose(["half", "partial", "interleaved"])
        if op != "rope":
            step = 1 if width % 8 else 8
            counts = range(1, min(width // 2, 16) + 1)
            drawn["heads"] = max(count for count in counts if width % (count * step) == 0)
    return drawn


def programs():
    """Each op with each mixture of tensors that might have a kernel of its own."""
    families = (_norms, _gated, _rotations, _modulations)
    return [program for dtype in DTYPES.values() for of in families for program in of(dtype)]


def _over_channels(dtype):
    """Each has an image's "layout": the width counts its channels, or all of a "group"."""
    usual = {"input": dtype, "weight": dtype, "bias": dtype}
    for layout in ("group", "last"):
        yield "groupnorm", usual, {"layout": layout}
        yield "groupnorm_backward", {**usual, "grad": dtype}, {"layout": layout}
        yield "biased_groupnorm", usual, {"layout": layout}
        yield "biased_add", {**usual, "grad": dtype}, {"layout": layout}
    for op in ("channel_rmsnorm", "rmsnorm", "layernorm"):
        yield op, usual, {"layout": "first"}
    yield "channel_rmsnorm", {**usual, "weight": FP32}, {"layout": "first"}
    yield "channel_rmsnorm", usual, {"layout": "last"}


def _image_calls():
    choose = random.Random(0).choice
    programs = [program for dtype in DTYPES.values() for program in _over_channels(dtype)]
    for (op, dtypes, options), width, ragged, plan in itertools.product(
        programs, WIDTHS, (False, True), PLAN_NAMES
    ):
        offset, excess = choose([(0, -1), (1, 0), (3, 5)]) if ragged else (0, 0)
        layout, width = options["layout"], width + excess
        rows = _rows(width, plan)
        if layout == "group":
            pixels = width // choose([count for count in (1, 3, 4) if width % count == 0])
        else:
            has_row_kernels = (op, layout) == ("channel_rmsnorm", "last")
            if width > MAX_COLUMN_CHANNELS and not has_row_kernels:
                continue
            pixels = rows = rows if ragged or layout == "last" else -(-rows // 8) * 8
        options = {**options, "pixels": pixels}
        if op == "channel_rmsnorm":
            options |= choose([{}, {"eps_on": "length", "rounding": "narrow"}])
        yield Call(op, dtypes, options, None, rows, width, offset, plan)


def _product_calls():
    """Those of many tokens are few, since a sanitizer also slows PyTorch's matmul."""
    dtypes = (*DTYPES.values(), torch.float8_e4m3fn)
    edges = ((0, 0), (0, -1), (0, -16), (1, 0))
    for format, dtype, width, (offset, excess), (tokens, rows), plan in itertools.product(
        ALL_FORMATS, dtypes, PRODUCT_WIDTHS, edges, TOKENS_AND_WEIGHT_ROWS, PLAN_NAMES[:2]
    ):
        is_plain = (offset, excess) == (0, 0)
        if (tokens > MANY_TOKENS and width > 32) or (not is_plain and plan != PLAN_NAMES[0]):
            continue
        if excess and widths_for(ALL_FORMATS[format], [width + excess]) != [width + excess]:
            continue
        (width,) = widths_for(ALL_FORMATS[format], [width + excess])
        if tokens == STAGED_TOKENS:  # These plans take the kernel in tiles, whole and in parts.
            plan = "plan without clusters" if plan == PLAN_NAMES[0] else "GB10's plan"
        rest = ({"weight_rows": rows}, format, tokens, width, offset, plan)
        bias = FP32 if dtype == FP16 else BF16  # The result has its dtype.
        yield Call("quantized_linear", {"input": dtype, "bias": bias}, *rest)
        if tokens in (3, 13) and width < 1024 and is_plain:
            yield Call("joined_linear", {"input": dtype, "bias": bias}, *rest)
            if dtype in DTYPES.values():
                yield Call("gated_linear", {"input": dtype, "bias": bias}, *rest)
        if tokens == 3 and dtype in DTYPES.values():
            yield Call("decode_weight", {"input": dtype}, *rest)
            if format == "nvfp4":
                yield Call("search_nvfp4", {"input": dtype}, *rest)


def _scaled_product_calls():
    dtypes = {"input": torch.float8_e4m3fn, "bias": BF16}
    for tokens, width in ((3, 32), (MANY_TOKENS + 1, 416)):
        rest = ({"weight_rows": 48}, "fp8-rows", tokens, width, 0, PLAN_NAMES[0])
        yield Call("scaled_product", dtypes, *rest)


def _expert_calls():
    choose = random.Random(0).choice
    kinds = [*PLAIN, *(kind for kind in ALL_KINDS if kind in ALL_FORMATS)]
    for kind, dtype, widths, (tokens, top), plan, gate in itertools.product(
        kinds,
        DTYPES.values(),
        EXPERT_WIDTHS,
        TOKENS_AND_SLOTS,
        (*PLAN_NAMES[:2], "GB10's plan"),
        ("first", "even"),
    ):
        if kind not in PLAIN:
            widths = [widths_for(ALL_FORMATS[kind], [width])[0] for width in widths]
        dtypes = {
            "input": dtype,
            "index": choose([torch.int32, torch.int64]),
            "routing_weights": choose([dtype, FP32]),
            **choose([{}, {"bias": dtype}, {"bias": FP32}]),
        }
        options, offset = {"stack": (3, widths[1]), "top": top, "gate": gate}, choose([0] * 7 + [1])
        yield Call("routed_experts", dtypes, options, kind, tokens, widths[0], offset, plan)


def _cache_calls():
    for dtype, width, offset in itertools.product(DTYPES.values(), (8, 13, 264), (0, 1)):
        yield Call("write_cache", {"input": dtype}, {}, None, 3, width, offset, PLAN_NAMES[0])


def family_of(call):
    """The table in build.toml that has the call's kernels."""
    suffix = "_quant" if call.op.endswith("_quant") else ""
    return next(family for word, family in FAMILY_BY_WORD if word in call.op) + suffix


def _rows(width, plan):
    return 3 if plan == "few-rows plan" else math.ceil(MANY_ELEMENTS / width) + 2


def sweep(family=None):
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
        if "rope" in op:
            if op != "rope" and width > MAX_WIDTH:
                continue
            if "head_width" in options:
                width = -(-width // options["head_width"]) * options["head_width"]
            options = _drawn_rotation(op, width, options, choose)
        elif op == "modulated_norm":
            # It cannot write its sum in place. `launch` says why odd rows would need that.
            width += width % 2 if "residual" in dtypes else 0
        elif "weight" in dtypes and "grad" not in dtypes:
            options = {**options, "rounding": choose(["once", "stepwise"])}
        calls.append(Call(op, dtypes, options, format, _rows(width, plan), width, offset, plan))
    calls += [*_cache_calls(), *_image_calls(), *_product_calls(), *_expert_calls()]
    calls += _scaled_product_calls()
    chosen = [call for call in calls if family in (None, family_of(call))]
    return sorted(chosen, key=lambda call: call.rows * call.width)
