"""LayerNorm, alone and after a residual add."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import torch.nn.functional as F
from torch import Tensor

import normkern as nk
from benchmarks.case import EPS, Call, Case, widen
from benchmarks.inputs import Draw
from benchmarks.ops.rmsnorm import normalize


def layernorm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    wide = widen(x)
    return (normalize(wide - wide.mean(-1, keepdim=True)) * weight + bias).to(x.dtype)


def add_layernorm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    summed = x + residual
    return F.layer_norm(summed, weight.shape, weight, bias, EPS), summed


@dataclass(frozen=True)
class LayerNorm(Case):
    name = "layernorm"
    without_backward = ("flashinfer", "quack")

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        weight, bias = draw.weight(self.width, self.dtype), draw.bias((self.width,), self.dtype)
        return draw.rows(self.shape, self.dtype), weight, bias

    @property
    def formula(self) -> Callable[..., Tensor]:
        return layernorm

    @property
    def bytes_read(self) -> int:
        return self.tensor_bytes + 2 * self.row_bytes

    def normkern(self, x: Tensor, weight: Tensor, bias: Tensor) -> Call:
        return partial(nk.layernorm, x, weight, bias, EPS)

    def pytorch(self, x: Tensor, weight: Tensor, bias: Tensor) -> Call:
        return partial(F.layer_norm, x, [self.width], weight, bias, EPS)

    # FlashInfer and quack take fp32 parameters only.
    def flashinfer(self, x: Tensor, weight: Tensor, bias: Tensor) -> Call:
        norm = import_module("flashinfer.norm").layernorm
        return partial(norm, x, weight.float(), bias.float(), EPS)

    def quack(self, x: Tensor, weight: Tensor, bias: Tensor) -> Call:
        norm = import_module("quack.rmsnorm").layernorm_fwd
        return partial(norm, x, weight.float(), bias.float(), EPS)

    def liger(self, x: Tensor, weight: Tensor, bias: Tensor) -> Call:
        norm = import_module("liger_kernel.ops.layer_norm").LigerLayerNormFunction
        return partial(norm.apply, x, weight, bias, EPS)


@dataclass(frozen=True)
class AddLayerNorm(Case):
    name = "add_layernorm"
    outputs = 2

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        x, residual = draw.rows(self.shape, self.dtype), draw.rows(self.shape, self.dtype)
        weight, bias = draw.weight(self.width, self.dtype), draw.bias((self.width,), self.dtype)
        return x, residual, weight, bias

    @property
    def formula(self) -> Callable[..., tuple[Tensor, ...]]:
        return add_layernorm

    @property
    def bytes_read(self) -> int:
        return 2 * (self.tensor_bytes + self.row_bytes)

    @property
    def bytes_written(self) -> int:
        return 2 * self.tensor_bytes

    @property
    def bytes_moved_backward(self) -> int:
        """The sum and two gradients are read; the input and the residual share one gradient."""
        return self.bytes_moved + self.row_bytes

    def normkern(self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Call:
        return partial(nk.add_layernorm, x, residual, weight, bias, EPS)
