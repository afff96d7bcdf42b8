"""The calls, formats and widths that the tests sweep, and random arguments for them."""

from __future__ import annotations

import dataclasses
import math
from typing import Callable, NamedTuple

import pytest
import torch

import normkern as nk

from . import formulas

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
DTYPES = {"fp16": FP16, "bf16": BF16, "fp32": FP32}

# Between them these reach every kernel variant, with whole vectors and with a ragged end.
WIDTHS = (
    *(1, 13, 64, 72, 128, 256, 512, 769, 1024),  # Several rows to a warp or block.
    *(2048, 2880, 3584, 4096, 7168, 8191, 8192, 16_384, 16_391, 32_768),  # One block to a row.
    *(65_536, 70_001, 131_072, 262_144),  # A cluster of blocks to a row.
    *(262_152, 262_147),  # Streamed.
)
# One of each of those kinds, for tests with a sweep of their own. Every format divides them.
KINDS_OF_WIDTH = (128, 2304, 41_088, 262_272)

# Arguments of `impose_limits` that send a small input down each kind of launch.
PLANS = {
    "default plan": (0, 0, False),
    "many-rows plan": (1, 0, False),
    "few-rows plan": (100_000, 0, False),
    "plan without clusters": (1, 1, False),
}


def shape_for(width):
    """Enough rows to fill several blocks and leave the last one short, and never under three."""
    return 3, min(343, max(1, 2**16 // (3 * width))), width


def shapes_of_one_pass(device):
    """Each multiprocessor gets a few rows, whose teams of one to four warps then share a block."""
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    rows_and_widths = ((7, 392), (5, 1026), (4, 1474), (3, 1480), (2, 2002))
    return [(1, rows * multiprocessors - 1, width) for rows, width in rows_and_widths]


def randn(shape, dtype, device, mean=0.0, spread=1.0):
    if math.prod(shape) > 2**24:
        return torch.empty(shape, dtype=dtype, device=device).normal_(mean, spread)
    # Drawn on the CPU, so that every device is tested on the same values.
    return torch.empty(shape).normal_(mean, spread).to(dtype).to(device, non_blocking=True)


def format_on(device, format):
    if getattr(format, "scale", None) is None:
        return format
    return dataclasses.replace(format, scale=format.scale.to(device, non_blocking=True, copy=True))


def width_step(format):
    """The widths that a format takes are the multiples of this."""
    if isinstance(format, nk.FP8):
        return format.group_size or 1
    return 16 if isinstance(format, nk.NVFP4) else 32


def widths_for(format, widths=WIDTHS):
    step = width_step(format)
    return sorted({math.ceil(width / step) * step for width in widths})


FORMATS = {
    "fp8-static": nk.FP8(scale=torch.tensor([0.03])),
    "fp8-rows": nk.FP8(),
    "fp8-groups": nk.FP8(group_size=128),
    "fp8-groups-pow2": nk.FP8(group_size=64, power_of_two=True, scale_layout="row"),
    "nvfp4": nk.NVFP4(),
    "nvfp4-static": nk.NVFP4(scale=torch.tensor([0.011])),
    "mxfp8": nk.MXFP8(),
    "mxfp4": nk.MXFP4(),
}
SWIZZLED_FORMATS = {
    "nvfp4-swizzled": nk.NVFP4(swizzled=True),
    "mxfp8-swizzled": nk.MXFP8(swizzled=True),
    "mxfp4-swizzled": nk.MXFP4(swizzled=True),
}
ROW_PADDED_FORMATS = {
    "fp8-static-padded": nk.FP8(scale=torch.tensor([0.03]), pad_rows_to=4),
    "fp8-rows-padded": nk.FP8(power_of_two=True, pad_rows_to=4),
    "fp8-groups-padded": nk.FP8(group_size=128, pad_rows_to=4),
    "fp8-row-major-padded": nk.FP8(group_size=64, scale_layout="row", pad_rows_to=16),
}
ALL_FORMATS = {**FORMATS, **SWIZZLED_FORMATS, **ROW_PADDED_FORMATS}


class Operand(NamedTuple):
    """A random tensor whose shape follows the result's. Its dtype defaults to the input's."""

    shape: Callable
    mean: float = 0.0
    spread: float = 1.0
    dtype: torch.dtype | None = None

    def of(self, dtype):
        return self._replace(dtype=dtype)


class ByShape(NamedTuple):
    """An option whose value follows the result's shape."""

    of: Callable


ROWS = Operand(lambda shape: shape)
OFF_CENTRE_ROWS = ROWS._replace(mean=0.5)  # So that a LayerNorm is unlike an RMSNorm.
GATE_AND_UP = Operand(lambda shape: (*shape[:-1], 2 * shape[-1]))
SHARED = Operand(lambda shape: shape[-1:], 1.0, 0.5)
PER_HEAD = Operand(lambda shape: shape[-2:], 1.0, 0.5)
PER_SAMPLE = Operand(lambda shape: (shape[0], *[1] * (len(shape) - 2), shape[-1]), 0.5, 0.5)
PER_TOKEN = Operand(lambda shape: shape, 1.0, 0.5)


class Case:
    """A public op and its keyword arguments, with `Operand`s standing for the tensors."""

    def __init__(self, op, dtype, input=OFF_CENTRE_ROWS, **keywords):
        self.op, self.dtype, self.keywords = op, dtype, {"input": input, **keywords}
        self.formula = getattr(formulas, op.__name__, None)

    def but(self, dtype=None, **keywords):
        return Case(self.op, dtype or self.dtype, **{**self.keywords, **keywords})

    def arguments(self, shape, device):
        """Keyword arguments for a result of `shape`."""

        def make(value):
            if isinstance(value, ByShape):
                return value.of(shape)
            if not isinstance(value, Operand):
                return format_on(device, value)
            dtype = value.dtype or self.dtype
            return randn(value.shape(shape), dtype, device, value.mean, value.spread)

        return {name: make(value) for name, value in self.keywords.items()}

    def widths(self, widths=WIDTHS):
        return widths_for(self.keywords["format"], widths) if "format" in self.keywords else widths

    def row_operands(self):
        """The names of the tensors that have one row for each row of the result."""
        kinds = (ROWS.shape, GATE_AND_UP.shape, PER_TOKEN.shape)
        return [
            name
            for name, value in self.keywords.items()
            if isinstance(value, Operand) and value.shape in kinds
        ]

    def on_rows(self, arguments, index):
        """The arguments for `result[index]` alone, if the parameters are shared."""
        return {**arguments, **{name: arguments[name][index] for name in self.row_operands()}}


RMSNORM = Case(nk.rmsnorm, BF16, weight=SHARED)
LAYERNORM = Case(nk.layernorm, BF16, weight=SHARED, bias=SHARED)
ADD_RMSNORM = Case(nk.add_rmsnorm, BF16, residual=ROWS, weight=SHARED)
ADD_LAYERNORM = Case(nk.add_layernorm, FP16, residual=ROWS, weight=SHARED, bias=SHARED)
GATED_RMSNORM = Case(nk.gated_rmsnorm, BF16, gate=ROWS, weight=SHARED)
SILU_AND_MUL = Case(nk.silu_and_mul, BF16, GATE_AND_UP)
GELU_AND_MUL = Case(nk.gelu_and_mul, FP16, ROWS, up=ROWS)

QUANTIZE = Case(nk.quantize, BF16, format=nk.MXFP8())
RMSNORM_QUANT = Case(nk.rmsnorm_quant, BF16, weight=SHARED.of(FP32), format=nk.NVFP4())
LAYERNORM_QUANT = Case(
    nk.layernorm_quant,
    FP16,
    weight=SHARED,
    bias=SHARED,
    residual=ROWS,
    keep_normed=True,
    format=nk.FP8(),
)
ACT_AND_MUL_QUANT = Case(nk.act_and_mul_quant, BF16, GATE_AND_UP, format=nk.FP8(group_size=128))

# One call of each op, for properties that its options do not touch.
DIFFERENTIABLE = {
    "rmsnorm": RMSNORM,
    "layernorm": LAYERNORM,
    "add_rmsnorm": ADD_RMSNORM,
    "add_layernorm": ADD_LAYERNORM,
    "gated_rmsnorm": GATED_RMSNORM,
    "silu_and_mul": SILU_AND_MUL,
    "gelu_and_mul": GELU_AND_MUL,
}
PRODUCERS = {
    "quantize": QUANTIZE,
    "rmsnorm_quant": RMSNORM_QUANT,
    "layernorm_quant": LAYERNORM_QUANT,
    "act_and_mul_quant": ACT_AND_MUL_QUANT,
}
OPS = {**DIFFERENTIABLE, **PRODUCERS}

# Parameters that differ from row to row.
BROADCASTS = {
    "rmsnorm-per-head": RMSNORM.but(weight=PER_HEAD, rounding="stepwise"),
    "rmsnorm-per-token": RMSNORM.but(FP16, weight=PER_TOKEN, bias=SHARED.of(FP32)),
    "layernorm-modulated": LAYERNORM.but(weight=PER_SAMPLE, bias=PER_SAMPLE, weight_offset=1.0),
    "add_layernorm-modulated": ADD_LAYERNORM.but(
        BF16, input_scale=PER_SAMPLE, weight=PER_SAMPLE, bias=PER_TOKEN, rounding="stepwise"
    ),
    "gated_rmsnorm-per-head": GATED_RMSNORM.but(FP32, weight=PER_HEAD, bias=PER_SAMPLE),
}
# Every option, dtype and mixture of dtypes appears at least once.
VARIANTS = {
    **DIFFERENTIABLE,
    **BROADCASTS,
    "rmsnorm-fp16-bare": Case(nk.rmsnorm, FP16, eps=0.25),
    "rmsnorm-fp32": RMSNORM.but(FP32),
    "rmsnorm-fp32-weight": RMSNORM.but(weight=SHARED.of(FP32), weight_offset=1.0),
    "rmsnorm-widening": RMSNORM.but(bias=SHARED, out_dtype=FP32),
    "layernorm-fp32": LAYERNORM.but(FP32),
    "layernorm-narrowing": Case(
        nk.layernorm, FP32, weight=SHARED.of(BF16), bias=SHARED.of(FP16), out_dtype=BF16
    ),
    "layernorm-fp16-bias-only": Case(nk.layernorm, FP16, bias=SHARED, eps=0.25, out_dtype=BF16),
    "add_rmsnorm-fp32": ADD_RMSNORM.but(FP32),
    "add_rmsnorm-fp32-residual": ADD_RMSNORM.but(residual=ROWS.of(FP32), weight=SHARED.of(FP32)),
    "add_rmsnorm-scaled": ADD_RMSNORM.but(FP16, input_scale=SHARED.of(FP32), bias=SHARED),
    "gated_rmsnorm-first": GATED_RMSNORM.but(gate_first=True, rounding="stepwise"),
    "gated_rmsnorm-sigmoid": GATED_RMSNORM.but(
        FP16, activation="sigmoid", gate=ROWS.of(FP32), bias=SHARED, weight_offset=1.0
    ),
    "gated_rmsnorm-sigmoid-first": GATED_RMSNORM.but(FP32, activation="sigmoid", gate_first=True),
    "silu_and_mul-fp32": SILU_AND_MUL.but(FP32, input=ROWS, up=ROWS),
    "gelu_and_mul-fp32": Case(nk.gelu_and_mul, FP32, GATE_AND_UP),
    "gelu_and_mul-tanh": GELU_AND_MUL.but(BF16, approximate="tanh"),
}


def each(name, table):
    """Parametrises the argument `name` over a dict, whose keys become the tests' ids."""
    return pytest.mark.parametrize(name, table.values(), ids=table.keys())


def tensors_of(arguments):
    return {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}


def map_tensors(function, arguments):
    return {**arguments, **{name: function(t) for name, t in tensors_of(arguments).items()}}
