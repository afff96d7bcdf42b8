"""Diffusion's modulation and gated add, with no norm. Shapes are [batch, tokens, width]."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import normkern as nk
from benchmarks.case import Call, Case
from benchmarks.inputs import Draw


def modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return (x * (1 + scale) + shift).to(x.dtype)


def scaled_add(x: Tensor, residual: Tensor, scale: Tensor) -> Tensor:
    return (residual + x * scale).to(x.dtype)


@dataclass(frozen=True, kw_only=True)
class Conditioned(Case):
    """An op whose parameters are strided chunks of one projection of the timestep."""

    parameter_dtype: torch.dtype = torch.bfloat16
    per_token: bool = False

    @property
    def parameter_rows(self) -> tuple[int, int]:
        return self.shape[0], self.shape[1] if self.per_token else 1

    @property
    def parameter_bytes(self) -> int:
        batch, tokens = self.parameter_rows
        return batch * tokens * self.width * self.parameter_dtype.itemsize

    @property
    def rounding(self) -> str:
        """The formula's own: fp32 parameters promote every step but the last."""
        return "stepwise" if self.parameter_dtype == self.dtype else "once"

    def parameters(self, draw: Draw) -> tuple[Tensor, ...]:
        return draw.bias((*self.parameter_rows, 6, self.width), self.parameter_dtype).unbind(2)


@dataclass(frozen=True)
class Modulate(Conditioned):
    name = "modulate"

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        shift, scale, *_ = self.parameters(draw)
        return draw.rows(self.shape, self.dtype), scale, shift

    @property
    def formula(self) -> Callable[..., Tensor]:
        return modulate

    @property
    def bytes_read(self) -> int:
        return self.tensor_bytes + 2 * self.parameter_bytes

    @property
    def bytes_moved_backward(self) -> int:
        """The shift is not read. If it is like the result, its gradient is the incoming one."""
        passes_through = self.per_token and self.parameter_dtype == self.dtype
        return 3 * self.tensor_bytes + (2 if passes_through else 3) * self.parameter_bytes

    def normkern(self, x: Tensor, scale: Tensor, shift: Tensor) -> Call:
        return partial(nk.modulate, x, scale, shift, rounding=self.rounding)


@dataclass(frozen=True)
class ScaledAdd(Conditioned):
    name = "scaled_add"

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        x, residual = draw.rows(self.shape, self.dtype), draw.rows(self.shape, self.dtype)
        return x, residual, self.parameters(draw)[2]

    @property
    def formula(self) -> Callable[..., Tensor]:
        return scaled_add

    @property
    def bytes_read(self) -> int:
        return 2 * self.tensor_bytes + self.parameter_bytes

    @property
    def bytes_moved_backward(self) -> int:
        """The residual is not read, and its gradient is the incoming one."""
        return 3 * self.tensor_bytes + 2 * self.parameter_bytes

    def offers(self, implementation: str) -> bool:
        if implementation == "pytorch":
            return self.parameter_dtype == self.dtype
        return super().offers(implementation)

    def normkern(self, x: Tensor, residual: Tensor, scale: Tensor) -> Call:
        return partial(nk.scaled_add, x, residual, scale, rounding=self.rounding)

    def pytorch(self, x: Tensor, residual: Tensor, scale: Tensor) -> Call:
        return partial(torch.addcmul, residual, x, scale)
