"""The calls of `quantized_linear`."""

from __future__ import annotations

import dataclasses

import torch

import normkern as nk
from normkern.ops.activation.options import Gating
from normkern.ops.linear import joined, search
from normkern.ops.linear.weights import packed
from ops.support.case import OpCase, OpFamily, Promise
from ops.support.shapes import Shapes
from ops.support.tensors import BF16, FP16, FP32, randn

from .bounds import assert_gradients_within_bounds, assert_result_within_bounds, in_eager
from .paths import MANY_TOKENS
from .weights import fitting, random_weight

# The number of rows, the launch plan and the alignment choose the order of a sum. So this family's
# own tests check those, with sums that are exact in any order. The backward pass is PyTorch's
# matmul, and the bias may have any dtype, since an input of codes has none for it to follow.
_EXEMPTIONS = (
    Promise.ACCURATE_AS_EAGER
    | Promise.SAME_BITS_IN_ANY_LAYOUT
    | Promise.RESULT_BY_SAMPLE
    | Promise.ONE_BACKWARD_LAUNCH
    | Promise.ONE_16_BIT_DTYPE
)
_SHAPES = Shapes(
    small=(3, 7, 72),
    several_blocks=(33, 264),
    fetched_ahead=(MANY_TOKENS, 264),
    traced=((2, 5, 72), (3, 131, 72)),  # A graph is for one shape of weight.
    routes=[(2, 3, 72)],
    launches=[(2, 2, 128), (2, 7, 72), (2, 20, 40), (2, MANY_TOKENS // 2, 72)],
    wide=[(2, 2, 520)],
    empty=[(0, 72), (2, 0, 72)],
    strided=[(2, 3, 2, 5, 13), (2, 3, 2, 1, 128)],
    awkward=[(3, 13)],
    batched=[(1, 72)],
    isolated=[(1, 72)],
    one_launch=[(11, 264), (2, 1, 24), (3, 11, 72)],
)


@dataclasses.dataclass(frozen=True)
class LinearCase(OpCase):
    """The input is a little wider than the result."""

    format: str
    dtype: torch.dtype = BF16
    has_bias: bool = True
    bias_dtype: torch.dtype | None = None
    out_dtype: torch.dtype | None = None
    width_step: int = 32

    op = staticmethod(nk.quantized_linear)
    formula = staticmethod(in_eager)
    shapes = _SHAPES
    exemptions = _EXEMPTIONS

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def arguments(self, shape, device):
        *leading, rows = shape
        width = fitting((rows // self.width_step + 1) * self.width_step, self.format)
        arguments = {
            "input": randn((*leading, width), self.dtype, device),
            "weight": random_weight(self.format, rows, width, device, spread=0.25),
        }
        if self.has_bias:
            arguments["bias"] = randn((rows,), self.bias_dtype or self.dtype, device)
        return {**arguments, **({"out_dtype": self.out_dtype} if self.out_dtype else {})}

    def row_operands(self):
        return ["input"]

    def shares_parameters(self):
        return False  # The tests that ask for this would take the weight for a row.

    def stable_gradients(self):
        return []

    def targets(self):
        return ["buffer"]

    def assert_within_bounds(self, arguments, names=None, where=""):
        __tracebackhide__ = True
        out = assert_result_within_bounds(arguments, where)
        incoming = randn(out.shape, out.dtype, out.device)
        assert_gradients_within_bounds(arguments, incoming, names, where)


def call_other_operators(device):
    x, bias = randn((3, 64), BF16, device), randn((24,), BF16, device)
    *tensors, bits = packed(random_weight("nvfp4", 24, 64, device))
    layers = *tensors, bias, *tensors, None
    for third in (layers[:4], [None] * 4):
        joined.joined_linear(x, None, *layers, *third, bits, 0)
    joined.gated_linear(x, *layers, bits, *Gating().pack())
    search.search_nvfp4(x, torch.ones(1, device=device))


FAMILY = OpFamily(
    call_other_operators=call_other_operators,
    # In four bits, because opcheck cannot take float8 tensors.
    ops={"quantized_linear": LinearCase("nvfp4")},
    kernels={
        "quantized_linear-fp16": LinearCase("fp8-rows", FP16, bias_dtype=FP32),
        "quantized_linear-mx": LinearCase("mxfp4-swizzled", has_bias=False),
        "quantized_linear-odd-width": LinearCase("fp8-static", FP32, width_step=7),
    },
    options={
        "quantized_linear-groups": LinearCase("fp8-groups", out_dtype=FP32),
        "quantized_linear-mxfp8": LinearCase("mxfp8", FP16),
    },
)
