"""Diffusion's AdaLN: a scale and a shift for each sample, both strided chunks of one tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

import normkern as nk
from benchmarks.case import EPS, Call, Case
from benchmarks.inputs import Draw


def modulated_layernorm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift


def modulated_rmsnorm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.rms_norm(x, [x.shape[-1]], eps=EPS) * (1 + scale) + shift


@dataclass(frozen=True, kw_only=True)
class Modulated(Case):
    name = "modulated"

    norm: Literal["layernorm", "rmsnorm"]

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        shift, scale, *_ = draw.bias((self.shape[0], 6, self.width), self.dtype).chunk(6, dim=1)
        return draw.rows(self.shape, self.dtype), scale, shift

    @property
    def formula(self) -> Callable[..., Tensor]:
        return modulated_layernorm if self.norm == "layernorm" else modulated_rmsnorm

    @property
    def bytes_read(self) -> int:
        return self.tensor_bytes + 2 * self.shape[0] * self.row_bytes

    def offers(self, implementation: str) -> bool:
        return (
            self.norm == "rmsnorm" if implementation == "liger" else super().offers(implementation)
        )

    def normkern(self, x: Tensor, scale: Tensor, shift: Tensor) -> Call:
        return partial(getattr(nk, self.norm), x, scale, bias=shift, eps=EPS, weight_offset=1.0)

    def liger(self, x: Tensor, scale: Tensor, shift: Tensor) -> Call:
        norm = import_module("liger_kernel.ops.modulated_rms_norm").LigerModulatedRMSNormFunction
        return partial(norm.apply, x, None, scale.contiguous(), shift.contiguous(), EPS)
