"""The gated activations. FlashInfer's are left out: their first call runs nvcc."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

import normkern as nk
from benchmarks.case import Call, Case
from benchmarks.inputs import Draw


@dataclass(frozen=True, kw_only=True)
class Activation(Case):
    name = "act_and_mul"

    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu"
    two_tensors: bool = False

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        if self.two_tensors:
            return draw.rows(self.shape, self.dtype), draw.rows(self.shape, self.dtype)
        return (draw.rows((*self.shape[:-1], 2 * self.width), self.dtype),)

    @property
    def approximate(self) -> Literal["none", "tanh"]:
        return "tanh" if self.activation == "gelu_tanh" else "none"

    @property
    def formula(self) -> Callable[..., Tensor]:
        def act_and_mul(*inputs: Tensor) -> Tensor:
            gate, up = inputs if self.two_tensors else inputs[0].chunk(2, dim=-1)
            if self.activation == "silu":
                return F.silu(gate) * up
            return F.gelu(gate, approximate=self.approximate) * up

        return act_and_mul

    @property
    def bytes_read(self) -> int:
        return 2 * self.tensor_bytes

    def offers(self, implementation: str) -> bool:
        if implementation == "liger":
            return self.activation == "silu" or (
                self.activation == "gelu_tanh" and self.two_tensors
            )
        return super().offers(implementation)

    def normkern(self, *inputs: Tensor) -> Call:
        if self.activation == "silu":
            return partial(nk.silu_and_mul, *inputs)
        return partial(nk.gelu_and_mul, *inputs, approximate=self.approximate)

    def liger(self, *inputs: Tensor) -> Call:
        swiglu = import_module("liger_kernel.ops.swiglu")
        if not self.two_tensors:
            function = swiglu.LigerFusedGateUpSiLUMulFunction
        elif self.activation == "silu":
            function = swiglu.LigerSiLUMulFunction
        else:
            function = import_module("liger_kernel.ops.geglu").LigerGELUMulFunction
        return partial(function.apply, *inputs)
