"""Quantisation, alone and fused into the op that produces the rows."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import normkern as nk
from benchmarks.accuracy import Accuracy, compare_quantized
from benchmarks.case import EPS, Call, Case, Checker
from benchmarks.formats import Format, Packed
from benchmarks.inputs import Draw
from benchmarks.ops.activation import Activation
from benchmarks.ops.layernorm import LayerNorm
from benchmarks.ops.rmsnorm import RMSNorm

# A static scale is calibrated for this magnitude, which the random rows stay below.
STATIC_AMAX = 32.0


@dataclass(frozen=True, kw_only=True)
class Quantize(Case):
    """The first input is the static scale, which only some formats use."""

    name = "quantize"

    format: Format

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        scale = torch.full((1,), STATIC_AMAX / self.format.largest, device=draw.device)
        return scale, *self.operands(draw)

    def operands(self, draw: Draw) -> tuple[Tensor, ...]:
        return (draw.rows(self.shape, self.dtype),)

    @property
    def unquantized(self) -> Callable[..., Tensor]:
        return lambda rows: rows

    @property
    def formula(self) -> Callable[..., Packed]:
        produce, encode = self.unquantized, self.format.encode
        return lambda scale, *operands: encode(produce(*operands), scale)

    @property
    def bytes_read(self) -> int:
        return self.tensor_bytes

    @property
    def bytes_written(self) -> int:
        return self.rows * self.format.row_bytes(self.width)

    def checker(self, inputs: tuple[Tensor, ...]) -> Checker:
        exact = self.unquantized(*self.sample(inputs[1:]))
        ideal = self.format.decode(self.format.encode(exact, inputs[0]), exact.shape)

        def check(result: Any) -> Accuracy:
            packed = Packed(result.data, result.scale, result.block_scale)
            (decoded,) = self.sample((self.format.decode(packed, self.shape),))
            return compare_quantized(decoded, ideal, exact)

        return check

    def normkern(self, scale: Tensor, *operands: Tensor) -> Call:
        return partial(self.fused, *operands, format=self.format.for_normkern(scale))

    @property
    def fused(self) -> Callable[..., Any]:
        return nk.quantize


@dataclass(frozen=True)
class FusedQuantize(Quantize):
    @property
    @abstractmethod
    def producer(self) -> Case:
        """The same op without quantisation."""

    def operands(self, draw: Draw) -> tuple[Tensor, ...]:
        return self.producer.inputs(draw)

    @property
    def unquantized(self) -> Callable[..., Tensor]:
        return self.producer.formula

    @property
    def bytes_read(self) -> int:
        return self.producer.bytes_read

    def unfused(self, scale: Tensor, *operands: Tensor) -> Call:
        produce, format = self.producer.bind("normkern", operands), self.format.for_normkern(scale)
        return lambda: nk.quantize(produce(), format)


@dataclass(frozen=True, kw_only=True)
class RMSNormQuant(FusedQuantize):
    name = "rmsnorm_quant"

    weight_dtype: torch.dtype = torch.bfloat16

    @property
    def producer(self) -> Case:
        return RMSNorm(self.shape, dtype=self.dtype)

    def operands(self, draw: Draw) -> tuple[Tensor, ...]:
        return draw.rows(self.shape, self.dtype), draw.weight(self.width, self.weight_dtype)

    @property
    def bytes_read(self) -> int:
        return self.tensor_bytes + self.width * self.weight_dtype.itemsize

    @property
    def fused(self) -> Callable[..., Any]:
        return partial(nk.rmsnorm_quant, eps=EPS)

    def offers(self, implementation: str) -> bool:
        # Its FP4 kernels need Blackwell's conversion instruction.
        if implementation == "flashinfer":
            return self.format == Format("fp8", static=True) and self.weight_dtype == self.dtype
        return super().offers(implementation)

    def flashinfer(self, scale: Tensor, x: Tensor, weight: Tensor) -> Call:
        norm = import_module("flashinfer.norm").rmsnorm_quant

        def call() -> Packed:
            data = torch.empty_like(x, dtype=torch.float8_e4m3fn)
            norm(data, x, weight, scale, EPS, enable_pdl=True)
            return Packed(data, scale)

        return call


@dataclass(frozen=True)
class LayerNormQuant(FusedQuantize):
    name = "layernorm_quant"

    @property
    def producer(self) -> Case:
        return LayerNorm(self.shape, dtype=self.dtype)

    @property
    def fused(self) -> Callable[..., Any]:
        return partial(nk.layernorm_quant, eps=EPS)


@dataclass(frozen=True)
class ActivationQuant(FusedQuantize):
    name = "act_and_mul_quant"

    @property
    def producer(self) -> Case:
        return Activation(self.shape, dtype=self.dtype)

    @property
    def fused(self) -> Callable[..., Any]:
        return nk.act_and_mul_quant
