"""Hypothesis strategies for whole calls. Each list starts with its most ordinary choice."""

from __future__ import annotations

import dataclasses
import math

import torch
from hypothesis import strategies as st

import normkern as nk
from ops.support.formats import ALL_FORMATS, width_step
from ops.support.placement import DENSE, LAYOUTS, Layout
from ops.support.shapes import PLANS
from ops.support.tensors import BF16, FP16, FP32

from .values import EXTREME, ORDINARY, VALUE_KINDS, Values

NORMS = ("rmsnorm", "layernorm", "add_rmsnorm", "add_layernorm", "gated_rmsnorm")
ACTIVATIONS = ("silu_and_mul", "gelu_and_mul")
QUANTIZING = ("rmsnorm_quant", "layernorm_quant", "act_and_mul_quant", "quantize")
VLLM = "silu_and_mul_quant"
DIFFERENTIABLE = (*NORMS, *ACTIVATIONS)
ROTATIONS = ("rope", "rmsnorm_rope")
MODULATIONS = ("modulate", "scaled_add")
OVER_HEADS = (*ROTATIONS, *MODULATIONS, "act_and_mul")
EVERY_OP = (*[*DIFFERENTIABLE, *QUANTIZING, *OVER_HEADS] * 2, *ROTATIONS, VLLM)

# A launch plan changes at powers of two and at three times those.
EDGES = sorted(factor * 2**power for factor in (2, 3) for power in range(18))[:-1]
WIDTH_EDGES = (768, *EDGES, *[edge for edge in EDGES if 16 <= edge <= 16_384] * 2)
ROW_COUNTS = (5, 0, 1, 1, 2, 3, 4, 7, 8, 9, 17, 31, 33, 64, 127, 129, 133, 265, 530)
ELEMENT_LIMITS = (*[2**13] * 8, *[2**15] * 8, *[2**17] * 3, 2**20)
ALIGNED_LAYOUTS = (DENSE, Layout(8), Layout(gaps=(0, 24)), Layout(gaps=(0, 8, 16, 32)))
ANY_LAYOUTS = (DENSE, *LAYOUTS.values(), Layout(3, (0, 1)), Layout(7), Layout(2, (0, 2)))
# A table's columns may be the real or the imaginary parts of complex numbers.
TABLE_LAYOUTS = (Layout(0, (1,)), Layout(1, (1,)))
GIVEN_SCALES = (0.03, 0.0007, 1.0, 0.5, 37.0)
# Under the largest gate, whether a gradient overflows depends on the order of its factors.
GATE_KINDS = [kind for kind in VALUE_KINDS if kind != "largest"]
MOST_CHOICES = 96


@dataclasses.dataclass
class DrawnCall:
    """All that a case depends on. Its repr is the source code that makes it again."""

    op: str
    tensors: dict[str, Values]
    options: dict[str, object]
    plan: str = "default plan"
    out: Layout | None = None  # Where the caller puts the result.
    inplace: bool = False
    incoming: dict[str, Values] = dataclasses.field(default_factory=dict)
    differentiated: tuple[str, ...] = ()
    seed: int = 0

    def result_dtype(self):
        like = self.tensors["residual" if self.op == "scaled_add" else "input"]
        return self.options.get("out_dtype") or like.dtype


class _Drawer:
    """Makes a call from drawn bytes, one for each choice.

    With a draw for each choice Hypothesis takes ten times as long, and spends a fifth of its
    examples on copies of earlier ones.
    """

    def __init__(self, drawn):
        self.drawn = iter(drawn)

    def pick(self, *choices):
        return choices[next(self.drawn) % len(choices)]

    def call(self, ops):
        op = self.pick(*ops)
        self.dtype = self.pick(BF16, FP16, FP32)
        # Chosen for the whole call, since one odd tensor keeps it from the specialised kernels.
        self.mixed = self.pick(False, False, True)
        self.layouts = self.pick((DENSE,), ALIGNED_LAYOUTS, ANY_LAYOUTS)
        self.extreme = self.pick(False, True)
        options = {"format": self.format()} if op in QUANTIZING else {}
        self.shape = self.result_shape(width_step(options["format"]) if options else 1)

        call = DrawnCall(op, {}, options, self.pick(*PLANS))
        if op == "quantize":
            call.tensors["input"] = self.rows(self.dtype, reach=120)
        elif "_and_mul" in op:
            self.add_activation(call)
        elif op in ROTATIONS:
            self.add_rotation(call)
        elif op in MODULATIONS:
            self.add_modulation(call)
        else:
            self.add_norm(call)
        if op in (*DIFFERENTIABLE, *OVER_HEADS) and self.pick(False, True):
            self.add_backward(call)
        else:
            self.add_destination(call)
        return call

    def format(self):
        format = self.pick(*ALL_FORMATS.values())
        if getattr(format, "scale", None) is not None:
            return dataclasses.replace(format, scale=torch.tensor([self.pick(*GIVEN_SCALES)]))
        if isinstance(format, nk.NVFP4):
            return dataclasses.replace(format, divisor=self.pick(2688.0, 1536.0))
        return format

    def result_shape(self, step):
        edge = self.pick(*WIDTH_EDGES)
        between = edge // 56 * 8
        width = edge + self.pick(0, 0, 8, -8, between, -between, 1, -1, 2, -4, between + 3)
        width = math.ceil(max(width, 1) / step) * step
        rows = min(self.pick(*ROW_COUNTS), max(self.pick(*ELEMENT_LIMITS) // width, 2))
        outer = self.pick((), (), (2,), (3,), (1,), (2, 2), (3, 1, 2), (2, 2, 2))
        if rows == 1 and not outer:
            return self.pick((1, width), (width,))
        if math.prod(outer) * width > 2**19:
            outer = ()
        return (*outer, math.ceil(rows / math.prod(outer)), width)

    def rows(self, dtype, shape=None, reach=40, kinds=VALUE_KINDS):
        kind = self.pick(*(kinds if self.extreme else ORDINARY))
        return Values(shape or self.shape, dtype, kind, reach, self.pick(*self.layouts))

    def factors(self, dtype, shape):
        kind = self.pick(*ORDINARY, *([*ORDINARY, *EXTREME] if self.extreme else ()))
        return Values(shape, dtype, kind, layout=self.pick(*self.layouts))

    def parameter_dtype(self):
        others = (BF16, FP16) if self.dtype == FP32 else (FP32, FP32)
        return self.pick(self.dtype, *others) if self.mixed else self.dtype

    def parameter(self):
        *leading, width = self.shape
        if self.pick(True, True, False):
            return self.factors(self.parameter_dtype(), (width,))
        kept = [self.pick(size, 1) for size in leading][self.pick(0, 1) :]
        return self.factors(self.parameter_dtype(), (*kept, width))

    def add_activation(self, call):
        if call.op == VLLM or self.pick(True, False):
            call.tensors["input"] = self.rows(self.dtype, (*self.shape[:-1], 2 * self.shape[-1]))
        else:
            call.tensors.update(input=self.rows(self.dtype), up=self.rows(self.dtype))
        if call.op == "gelu_and_mul":
            call.options["approximate"] = self.pick("none", "tanh")
        elif call.op.startswith("act_and_mul"):
            call.options["activation"] = self.pick("silu", "gelu", "gelu_tanh")
            if call.op == "act_and_mul" or self.pick(False, True):
                self.add_gating(call)
        elif call.op == VLLM:
            call.options["scale"] = self.pick(*GIVEN_SCALES)
            call.options["dtype"] = self.pick(torch.float8_e4m3fn, torch.float8_e4m3fnuz)

    def add_gating(self, call):
        if "up" not in call.tensors:
            call.options["gate"] = self.pick("first", "second", "even", "even")
        call.options["limit"] = self.pick(None, 7.0, 1.0, 0.3)
        call.options["up_offset"] = self.pick(0.0, 1.0, 0.0, -0.375)
        if call.options["activation"] == "silu":
            call.options["alpha"] = self.pick(1.0, 1.702, 0.5)

    def add_rotation(self, call):
        tensors, options = call.tensors, call.options
        *leading, width = self.shape
        across_heads = call.op == "rmsnorm_rope" and self.pick(False, True)
        if across_heads:
            leading.append(self.pick(2, 1, 3, 4, 12, 16))
            step = 1 if width % 8 else 8
            width = math.ceil(width / leading[-1] / step) * step
        width = max(width, 2)
        self.shape = (*leading, width)
        tensors["input"] = self.rows(self.dtype)

        turned = max(self.pick(width, width, width // 16 * 8, width // 2, width - 8) // 2 * 2, 2)
        columns = turned // self.pick(1, 2)
        options["rotary_dim"] = self.pick(None, width) if columns == width else turned
        options["pairing"] = self.pick("halves", "adjacent", "adjacent_to_halves")
        options["rounding"] = self.pick("once", "stepwise")
        dtype = self.pick(self.dtype, FP32, self.parameter_dtype())
        kept = [self.pick(size, size, 1) for size in leading][self.pick(0, 1) :]
        interleaved = self.pick(False, False, False, True)
        for name, layout in zip(("cos", "sin"), TABLE_LAYOUTS):
            table = self.factors(dtype, (*kept, columns))
            tensors[name] = table._replace(layout=layout) if interleaved else table
        if call.op == "rope":
            return
        options.update(across_heads=across_heads, eps=self.pick(1e-6, 1e-5, 0.25, 0.0))
        options["norm_rounding"] = self.pick("once", "stepwise")
        options["weight_offset"] = self.pick(0.0, 0.0, 1.0)
        if self.pick(False, False, False, True):
            options["weight"] = None
        elif across_heads:
            shape = self.pick((leading[-1] * width,), (leading[-1], width))
            tensors["weight"] = self.factors(self.parameter_dtype(), shape)
        else:
            tensors["weight"] = self.parameter()

    def add_modulation(self, call):
        call.tensors["input"] = self.rows(self.dtype)
        call.options["rounding"] = self.pick("once", "stepwise")
        if call.op == "scaled_add":
            dtype = self.pick(self.dtype, FP32) if self.mixed else self.dtype
            call.tensors.update(residual=self.rows(dtype), input_scale=self.parameter())
            return
        call.tensors["scale"] = self.parameter()
        if self.pick(True, True, False):
            call.tensors["shift"] = self.parameter()

    def add_norm(self, call):
        op, tensors, options = call.op, call.tensors, call.options
        tensors["input"] = self.rows(self.dtype)
        options["eps"] = self.pick(1e-6, 1e-5, 1e-12, 0.25, 0.0)
        options["rounding"] = self.pick("once", "stepwise")
        if self.pick(True, True, True, False):
            tensors["weight"] = self.parameter()
            options["weight_offset"] = self.pick(0.0, 0.0, 1.0, -0.375)
        if self.pick(True, True, True, False) == ("layernorm" in op):
            tensors["bias"] = self.parameter()
        if op.startswith("add_") or (op in QUANTIZING and self.pick(False, True)):
            dtype = self.pick(self.dtype, FP32) if self.mixed else self.dtype
            tensors["residual"] = self.rows(dtype)
        if op.startswith("add_") and self.pick(False, False, True):
            tensors["input_scale"] = self.parameter()
        if op == "gated_rmsnorm":
            tensors["gate"] = self.rows(self.parameter_dtype(), reach=12, kinds=GATE_KINDS)
            options["activation"] = self.pick("silu", "sigmoid")
            options["gate_first"] = self.pick(False, True)
        if op in QUANTIZING:
            options["keep_normed"] = self.pick(False, True)
            options.update({name: None for name in ("weight", "bias") if name not in tensors})
        elif self.mixed:
            options["out_dtype"] = self.pick(None, None, FP32, BF16, FP16)

    def add_backward(self, call):
        call.incoming["out"] = self.factors(call.result_dtype(), self.shape)
        if call.op.startswith("add_") and self.pick(True, False):
            call.incoming["summed"] = self.factors(call.tensors["residual"].dtype, self.shape)
        some = tuple(name for name in call.tensors if self.pick(True, True, True, False))
        call.differentiated = some or ("input",)

    def add_destination(self, call):
        has_out = call.op in ("rmsnorm", "layernorm", *ACTIVATIONS, *OVER_HEADS)
        packed = "_and_mul" in call.op and "up" not in call.tensors
        if "residual" in call.tensors:
            in_place = call.op not in MODULATIONS
        else:
            in_place = has_out and not packed
        if in_place:
            same_dtype = call.options.get("out_dtype") in (None, self.dtype)
            call.inplace = same_dtype and self.pick(False, True)
        takes_out = has_out and not call.inplace
        if call.op in (*QUANTIZING, VLLM) or (takes_out and self.pick(True, True, False)):
            call.out = self.pick(*self.layouts)


def calls(ops=EVERY_OP):
    choices = st.binary(min_size=MOST_CHOICES, max_size=MOST_CHOICES)
    return choices.map(lambda drawn: _Drawer(drawn).call(ops))
