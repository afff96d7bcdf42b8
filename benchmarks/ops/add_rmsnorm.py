"""The residual add with RMSNorm. Peers with only one of the two forms, in place or not, use it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor

import normkern as nk
from benchmarks.case import EPS, Call, Case
from benchmarks.inputs import Draw
from benchmarks.ops.rmsnorm import normalize


def add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    summed = x + residual
    return weight * normalize(summed).to(x.dtype), summed


@dataclass(frozen=True, kw_only=True)
class AddRMSNorm(Case):
    name = "add_rmsnorm"
    outputs = 2

    residual_dtype: torch.dtype = torch.bfloat16
    inplace: bool = False

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        x, residual = draw.rows(self.shape, self.dtype), draw.rows(self.shape, self.residual_dtype)
        return x, residual, draw.weight(self.width, self.dtype)

    @property
    def formula(self) -> Callable[..., tuple[Tensor, Tensor]]:
        return add_rmsnorm

    @property
    def bytes_read(self) -> int:
        return self.bytes_written + self.row_bytes

    @property
    def bytes_written(self) -> int:
        return self.tensor_bytes + self.rows * self.width * self.residual_dtype.itemsize

    @property
    def bytes_moved_backward(self) -> int:
        """The sum and two gradients are read; the input and the residual share one gradient."""
        return self.bytes_moved + self.row_bytes

    def offers(self, implementation: str) -> bool:
        if implementation in ("flashinfer", "liger"):
            return self.residual_dtype == self.dtype
        return super().offers(implementation)

    def normkern(self, x: Tensor, residual: Tensor, weight: Tensor) -> Call:
        return partial(nk.add_rmsnorm, x, residual, weight, EPS, inplace=self.inplace)

    def pytorch(self, x: Tensor, residual: Tensor, weight: Tensor) -> Call:
        weight = weight.to(residual.dtype)

        def call() -> tuple[Tensor, Tensor]:
            summed = x + residual
            return F.rms_norm(summed, [self.width], weight, EPS).to(x.dtype), summed

        return call

    def flashinfer(self, x: Tensor, residual: Tensor, weight: Tensor) -> Call:
        norm = import_module("flashinfer.norm").fused_add_rmsnorm

        def call() -> tuple[Tensor, Tensor]:
            norm(x, residual, weight, EPS, enable_pdl=True)
            return x, residual

        return call

    def quack(self, x: Tensor, residual: Tensor, weight: Tensor) -> Call:
        quack = import_module("quack.rmsnorm")
        norm = partial(quack.rmsnorm, prenorm=True) if x.requires_grad else quack.rmsnorm_fwd
        return partial(norm, x, weight, residual=residual, eps=EPS)

    def liger(self, x: Tensor, residual: Tensor, weight: Tensor) -> Call:
        norm = import_module("liger_kernel.ops.fused_add_rms_norm").LigerFusedAddRMSNormFunction
        return partial(norm.apply, x, residual, weight, EPS)
