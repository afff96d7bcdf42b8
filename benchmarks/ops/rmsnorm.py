"""RMSNorm."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import normkern as nk
from benchmarks.case import EPS, Call, Case, widen
from benchmarks.inputs import Draw


def normalize(x: Tensor) -> Tensor:
    wide = widen(x)
    return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)


def rmsnorm(x: Tensor, weight: Tensor) -> Tensor:
    return weight * normalize(x).to(x.dtype)


@dataclass(frozen=True, kw_only=True)
class RMSNorm(Case):
    name = "rmsnorm"

    layout: Literal["dense", "misaligned", "qkv"] = "dense"
    inplace: bool = False

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        if self.layout == "qkv":
            # The queries of a fused projection with a quarter as many key and value heads.
            tokens, heads, width = self.shape
            x = draw.rows((tokens, heads + heads // 2, width), self.dtype)[:, :heads]
        else:
            x = draw.rows(self.shape, self.dtype)
        if self.layout == "misaligned":
            x = x.new_empty(x.numel() + 1)[1:].view(self.shape).copy_(x)
        return x, draw.weight(self.width, self.dtype)

    @property
    def formula(self) -> Callable[..., Tensor]:
        return rmsnorm

    @property
    def bytes_read(self) -> int:
        return self.tensor_bytes + self.row_bytes

    def offers(self, implementation: str) -> bool:
        # The others would copy all of it to fp32, or might index it with 32 bits.
        if self.rows * self.width >= 2**31:
            return implementation in ("normkern", "copy", "pytorch", "liger")
        return super().offers(implementation)

    def normkern(self, x: Tensor, weight: Tensor) -> Call:
        if not self.inplace:
            return partial(nk.rmsnorm, x, weight, EPS)

        def call() -> Tensor:
            nk.inplace_rms_norm(x, weight, EPS)
            return x

        return call

    def pytorch(self, x: Tensor, weight: Tensor) -> Call:
        return partial(F.rms_norm, x, [self.width], weight, EPS)

    def flashinfer(self, x: Tensor, weight: Tensor) -> Call:
        # Three dimensions select its kernel for attention heads.
        rows = x if self.layout == "qkv" else x.flatten(0, -2)
        return partial(import_module("flashinfer.norm").rmsnorm, rows, weight, EPS, enable_pdl=True)

    def quack(self, x: Tensor, weight: Tensor) -> Call:
        quack = import_module("quack.rmsnorm")
        if self.layout == "qkv":
            # It reads a slice where it lies only if each head has its own weight.
            return partial(quack.rmsnorm_fwd, x, weight.repeat(self.shape[1], 1), eps=EPS)
        norm = quack.rmsnorm if x.requires_grad else quack.rmsnorm_fwd
        return partial(norm, x.flatten(0, -2), weight, eps=EPS)

    def liger(self, x: Tensor, weight: Tensor) -> Call:
        norm = import_module("liger_kernel.ops.rms_norm").LigerRMSNormFunction
        offset, overwrite_gradient = 0.0, False
        return partial(norm.apply, x, weight, EPS, offset, "llama", overwrite_gradient)
