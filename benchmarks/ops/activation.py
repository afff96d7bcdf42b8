"""The gated activations."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import normkern as nk
from benchmarks.case import Call, Case
from benchmarks.inputs import Draw


@dataclass(frozen=True, kw_only=True)
class Activation(Case):
    name = "act_and_mul"
    built_by_nvcc = ("flashinfer",)

    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu"
    two_tensors: bool = False
    gate: Literal["first", "second", "even"] = "first"
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        if self.two_tensors:
            return draw.rows(self.shape, self.dtype), draw.rows(self.shape, self.dtype)
        packed = draw.rows((*self.shape[:-1], 2 * self.width), self.dtype)
        if self.limit is not None:
            # Some values must lie beyond the limit, or a kernel that ignored it would pass. None
            # may lie on it, where releases of PyTorch disagree about the gradient.
            packed.mul_(self.limit / 2)
            packed.masked_fill_(packed.abs() == self.limit, 0)
        return (packed,)

    @property
    def approximate(self) -> Literal["none", "tanh"]:
        return "tanh" if self.activation == "gelu_tanh" else "none"

    @property
    def is_plain(self) -> bool:
        return (self.gate, self.limit, self.alpha, self.up_offset) == ("first", None, 1.0, 0.0)

    @property
    def formula(self) -> Callable[..., Tensor]:
        def act_and_mul(*inputs: Tensor) -> Tensor:
            gate, up = inputs if self.two_tensors else _unpack(inputs[0], self.gate)
            if self.limit is not None:
                gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
            if self.up_offset:
                up = up + self.up_offset
            if self.activation != "silu":
                return F.gelu(gate, approximate=self.approximate) * up
            if self.alpha != 1:
                return gate * torch.sigmoid(gate * self.alpha) * up
            return F.silu(gate) * up

        return act_and_mul

    @property
    def bytes_read(self) -> int:
        return 2 * self.tensor_bytes

    def offers(self, implementation: str) -> bool:
        silu = self.is_plain and self.activation == "silu"
        if implementation == "flashinfer":
            return silu and not self.two_tensors
        if implementation == "liger":
            return silu or (self.is_plain and self.activation == "gelu_tanh" and self.two_tensors)
        return super().offers(implementation)

    def normkern(self, *inputs: Tensor) -> Call:
        return partial(
            nk.act_and_mul,
            *inputs,
            activation=self.activation,
            gate=self.gate,
            limit=self.limit,
            alpha=self.alpha,
            up_offset=self.up_offset,
        )

    def flashinfer(self, packed: Tensor) -> Call:
        return partial(import_module("flashinfer.activation").silu_and_mul, packed, enable_pdl=True)

    def liger(self, *inputs: Tensor) -> Call:
        swiglu = import_module("liger_kernel.ops.swiglu")
        if not self.two_tensors:
            function = swiglu.LigerFusedGateUpSiLUMulFunction
        elif self.activation == "silu":
            function = swiglu.LigerSiLUMulFunction
        else:
            function = import_module("liger_kernel.ops.geglu").LigerGELUMulFunction
        return partial(function.apply, *inputs)


def _unpack(packed: Tensor, gate: str) -> tuple[Tensor, Tensor]:
    if gate == "even":
        return packed[..., ::2], packed[..., 1::2]
    first, second = packed.chunk(2, dim=-1)
    return (first, second) if gate == "first" else (second, first)
