"""RMSNorm with a gate after it (Qwen3-Next) or before it (Mamba 2)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import normkern as nk
from benchmarks.case import EPS, Call, Case, widen
from benchmarks.inputs import Draw
from benchmarks.ops.rmsnorm import normalize, rmsnorm


@dataclass(frozen=True, kw_only=True)
class Gated(Case):
    name = "gated_rmsnorm"

    activation: Literal["silu", "sigmoid"] = "silu"
    gate_first: bool = False

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        x, gate = draw.rows(self.shape, self.dtype), draw.rows(self.shape, self.dtype)
        return x, gate, draw.weight(self.width, self.dtype)

    @property
    def formula(self) -> Callable[..., Tensor]:
        def gated_rmsnorm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
            gate = F.silu(widen(gate)) if self.activation == "silu" else torch.sigmoid(widen(gate))
            if self.gate_first:
                return weight * normalize(x * gate).to(x.dtype)
            return (rmsnorm(x, weight) * gate).to(x.dtype)

        return gated_rmsnorm

    @property
    def bytes_read(self) -> int:
        return 2 * self.tensor_bytes + self.row_bytes

    def normkern(self, *inputs: Tensor) -> Call:
        norm = partial(nk.gated_rmsnorm, activation=self.activation, gate_first=self.gate_first)
        return partial(norm, *inputs, eps=EPS)
