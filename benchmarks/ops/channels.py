"""The norms of VAEs and UNets, with the SiLU that follows them. Shapes are [N, C, H, W]."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor

import normkern as nk
from benchmarks.case import EPS, Call, Case, widen
from benchmarks.inputs import Draw
from benchmarks.ops.rmsnorm import RMSNorm

GROUPS = 32
LARGEST_GROUP_READ_ONCE = 32768
WAN_EPS = 1e-12


def wan_norm(x: Tensor, weight: Tensor) -> Tensor:
    unit = F.normalize(widen(x), dim=1, eps=WAN_EPS).to(x.dtype)
    return F.silu(unit * math.sqrt(x.shape[1]) * weight[:, None, None])


def ltx_norm(x: Tensor, weight: Tensor) -> Tensor:
    rstd = torch.rsqrt(widen(x).square().mean(1, keepdim=True) + EPS)
    return F.silu((x * rstd).to(x.dtype) * weight[:, None, None])


def liger_rmsnorm() -> Callable[[Tensor, Tensor, float], Tensor]:
    function = import_module("liger_kernel.ops.rms_norm").LigerRMSNormFunction
    return lambda x, weight, eps: function.apply(x, weight, eps)


@dataclass(frozen=True, kw_only=True)
class OverChannels(Case):
    """A video's frames count as more rows of pixels."""

    row_dims = 3

    channels_last: bool = False

    @property
    def channels(self) -> int:
        return self.shape[1]

    @property
    def parameter_bytes(self) -> int:
        return self.channels * self.dtype.itemsize

    def like_result(self, draw: Draw) -> Tensor:
        x = super().like_result(draw)
        return x.contiguous(memory_format=torch.channels_last) if self.channels_last else x


@dataclass(frozen=True)
class GroupNorm(OverChannels):
    name = "groupnorm"

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        bias = draw.bias((self.channels,), self.dtype)
        return self.like_result(draw), draw.weight(self.channels, self.dtype), bias

    @property
    def formula(self) -> Callable[..., Tensor]:
        size = self.channels // GROUPS  # The check passes only some of the groups.
        return lambda x, weight, bias: F.silu(
            F.group_norm(x, x.shape[1] // size, weight, bias, EPS)
        )

    @property
    def reads(self) -> int:
        """How often the input must be read."""
        is_small = math.prod(self.shape[1:]) <= GROUPS * LARGEST_GROUP_READ_ONCE
        return 1 if is_small and not self.channels_last else 2

    @property
    def bytes_read(self) -> int:
        return self.reads * self.tensor_bytes + 2 * self.parameter_bytes

    @property
    def bytes_moved_backward(self) -> int:
        """The input and the incoming gradient are each read twice."""
        return 5 * self.tensor_bytes + 4 * self.parameter_bytes

    def rows_of(self, tensor: Tensor) -> Tensor:
        """The first and the last group."""
        dim = min(tensor.dim() - 1, 1)
        groups = tensor.detach().chunk(GROUPS, dim)
        return torch.cat((groups[0], groups[-1]), dim).contiguous()

    def normkern(self, x: Tensor, weight: Tensor, bias: Tensor) -> Call:
        return partial(nk.groupnorm, x, GROUPS, weight, bias, EPS, activation="silu")

    def offers(self, implementation: str) -> bool:
        # The formula is PyTorch's own op.
        return implementation != "eager" and super().offers(implementation)

    def pytorch(self, *inputs: Tensor) -> Call:
        return self.eager(*inputs)

    def liger(self, x: Tensor, weight: Tensor, bias: Tensor) -> Call:
        norm = import_module("liger_kernel.ops.group_norm").LigerGroupNormFunction
        return lambda: F.silu(norm.apply(x, weight, bias, self.channels, GROUPS, EPS))


@dataclass(frozen=True, kw_only=True)
class ChannelRMSNorm(OverChannels):
    name = "channel_rmsnorm"
    element_limit = 3.0  # Wan rounds four times.

    wan: bool = False

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        return self.like_result(draw), draw.weight(self.channels, self.dtype)

    @property
    def formula(self) -> Callable[..., Tensor]:
        return wan_norm if self.wan else ltx_norm

    @property
    def bytes_read(self) -> int:
        return self.tensor_bytes + self.parameter_bytes

    def rows_of(self, tensor: Tensor) -> Tensor:
        """The first and the last row of pixels."""
        return tensor if tensor.dim() == 1 else tensor.detach()[:, :, [0, -1]]

    def normkern(self, x: Tensor, weight: Tensor) -> Call:
        eps, eps_on = (WAN_EPS, "length") if self.wan else (EPS, "mean_square")
        norm = partial(nk.channel_rmsnorm, activation="silu", rounding="stepwise")
        return partial(norm, x, weight, eps, eps_on=eps_on)

    # On these inputs Wan's norm differs from theirs only in its roundings.
    def pytorch(self, x: Tensor, weight: Tensor) -> Call:
        rows = x.movedim(1, -1)
        return lambda: F.silu(F.rms_norm(rows, weight.shape, weight, EPS)).movedim(-1, 1)

    def liger(self, x: Tensor, weight: Tensor) -> Call:
        norm, rows = liger_rmsnorm(), x.movedim(1, -1)
        return lambda: F.silu(norm(rows, weight, EPS)).movedim(-1, 1)


@dataclass(frozen=True)
class MovedRMSNorm(RMSNorm):
    """`rmsnorm` of a [N, pixels, C] view of a channels-first tensor."""

    name = "rmsnorm movedim"

    def inputs(self, draw: Draw) -> tuple[Tensor, ...]:
        x, weight = super().inputs(draw)
        return x.mT.contiguous().mT, weight

    def offers(self, implementation: str) -> bool:
        # These two take only dense rows.
        return implementation not in ("flashinfer", "quack") and super().offers(implementation)

    def liger(self, x: Tensor, weight: Tensor) -> Call:
        return partial(liger_rmsnorm(), x, weight, EPS)
