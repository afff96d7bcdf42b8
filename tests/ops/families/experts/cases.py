"""The calls of `routed_experts`."""

from __future__ import annotations

import dataclasses

import torch

import normkern as nk
from ops.support.backward import assert_accurate_gradients
from ops.support.case import OpCase, OpFamily, Promise
from ops.support.shapes import Shapes
from ops.support.tensors import BF16, FP16, FP32, randn

from .bounds import assert_result_within_bounds, in_eager
from .mixtures import GATINGS, Experts, Routing

# The number of slots, the launch plan and the alignment choose the order of a sum, so this family's
# own tests check those against bounds. The backward pass is a loop over the experts that were hit.
_EXEMPTIONS = (
    Promise.ACCURATE_AS_EAGER
    | Promise.SAME_BITS_IN_ANY_LAYOUT
    | Promise.RESULT_BY_SAMPLE
    | Promise.ONE_LAUNCH
    | Promise.CAPTURED_BACKWARD
)
_TOP, _EXPERTS, _INNER = 3, 4, 32
# Up to 10 tokens have few slots.
_SHAPES = Shapes(
    small=(9, 64),
    several_blocks=(150, 288),
    fetched_ahead=(4097, 288),
    traced=((5, 96), (131, 96)),
    routes=[(6, 64)],
    launches=[(2, 128), (50, 96), (2, 26), (50, 26)],
    wide=[(2, 2304)],
    empty=[(0, 64)],
    strided=[(33, 26), (33, 128)],
    awkward=[(3, 13)],
    batched=[(1, 64)],
    isolated=[(1, 64)],
)


@dataclasses.dataclass(frozen=True)
class ExpertsCase(OpCase):
    kind: str
    dtype: torch.dtype = BF16
    has_biases: bool = False
    gating: str = "silu"
    index_dtype: torch.dtype = torch.int64
    routing_dtype: torch.dtype | None = None

    op = staticmethod(nk.routed_experts)
    formula = staticmethod(in_eager)
    shapes = _SHAPES
    exemptions = _EXEMPTIONS

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def arguments(self, shape, device):
        bias_dtype = self.dtype if self.has_biases else None
        found = Experts(self.kind, self.dtype, shape[1], _INNER, bias_dtype).arguments(
            Routing(shape[0], _TOP, _EXPERTS),
            device,
            index_dtype=self.index_dtype,
            routing_dtype=self.routing_dtype,
        )
        return {**found, **GATINGS[self.gating]}

    def row_operands(self):
        return ["input"]

    def shares_parameters(self):
        return False

    def stable_gradients(self):
        return []

    def targets(self):
        return ["buffer"]

    def assert_within_bounds(self, arguments, names=None, where=""):
        """The gradients are held to eager code's error, since no kernel of this op makes them."""
        __tracebackhide__ = True
        out = assert_result_within_bounds(arguments, where)
        incoming = {"out": randn(out.shape, out.dtype, out.device)}
        # A limit makes them jump wherever a gate rounds across it. It is tested in fp32.
        assert_accurate_gradients(self, {**arguments, "limit": None}, incoming, where, names)


FAMILY = OpFamily(
    ops={"routed_experts": ExpertsCase("plain")},
    kernels={
        "routed_experts-gpt-oss": ExpertsCase("transposed", FP16, True, "gpt-oss", torch.int32),
        "routed_experts-nvfp4": ExpertsCase("nvfp4", routing_dtype=FP32),
    },
    options={
        "routed_experts-fp32": ExpertsCase("plain", FP32, True, "gelu"),
        "routed_experts-mx": ExpertsCase("mxfp4-swizzled", FP16, True, "gpt-oss"),
    },
)
