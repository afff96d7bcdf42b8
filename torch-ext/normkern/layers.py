"""Layers for `kernels.kernelize`.

It binds a layer's `forward` to the module being replaced, so a layer has no state or methods of
its own. The annotations name what it reads from that module.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ._options import CENTERED, GATES, STEPWISE, choose
from .activations import silu_and_mul
from .patching.calls import run_norm
from .patching.plans import Plan
from .patching.rounding import rounding_of

__all__ = ["LayerNorm", "RMSNorm", "RMSNormGated", "RMSNormZeroCentered", "SiluAndMul"]

_GATES = {**GATES, "swish": GATES["silu"]}


class RMSNorm(nn.Module):
    """Llama's norm, or OLMo 2's if the module's class rounds as that does."""

    has_backward = True
    can_torch_compile = True

    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight, dtype = self.weight, hidden_states.dtype
        flags = rounding_of(type(self), False)
        if flags & STEPWISE and weight.dtype != dtype:
            dtype = torch.promote_types(dtype, weight.dtype)
        plan = Plan(self.variance_epsilon, 0.0, flags, dtype, keeps_layout=True)
        return run_norm(plan, hidden_states, weight, None, None)


class RMSNormZeroCentered(nn.Module):
    """Scales by `1 + weight`, as Gemma and Qwen3.5 do."""

    has_backward = True
    can_torch_compile = True

    weight: Tensor
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        plan = Plan(self.eps, 1.0, 0, x.dtype, keeps_layout=True)
        return run_norm(plan, x, self.weight, None, None)


class RMSNormGated(nn.Module):
    """`rmsnorm(x) * act(gate)`. `activation` is "silu", as when it is absent, or "sigmoid"."""

    has_backward = True
    can_torch_compile = True

    weight: Tensor
    variance_epsilon: float
    activation: str

    def forward(self, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
        flags = choose("activation", getattr(self, "activation", "silu"), _GATES)
        flags |= rounding_of(type(self), True)
        plan = Plan(self.variance_epsilon, 0.0, flags, hidden_states.dtype, keeps_layout=True)
        return run_norm(plan, hidden_states, self.weight, None, gate)


class LayerNorm(nn.Module):
    """`torch.nn.LayerNorm`, which CUDA's autocast runs in fp32."""

    has_backward = True
    can_torch_compile = True

    normalized_shape: tuple[int, ...]
    weight: Tensor | None
    bias: Tensor | None
    eps: float

    def forward(self, input: Tensor) -> Tensor:
        shape = tuple(self.normalized_shape)
        if input.shape[-len(shape) :] != shape:
            raise ValueError(f"input must end in the shape {list(shape)}, not {list(input.shape)}")
        widened = input.is_cuda and torch.is_autocast_enabled("cuda")
        dtype = torch.float32 if widened else input.dtype
        plan = Plan(self.eps, 0.0, CENTERED, dtype, keeps_layout=False)
        if len(shape) == 1:
            return run_norm(plan, input, self.weight, self.bias, None)
        weight, bias = (None if p is None else p.flatten() for p in (self.weight, self.bias))
        return run_norm(plan, input.flatten(-len(shape)), weight, bias, None).view(input.shape)


class SiluAndMul(nn.Module):
    """`silu(x[..., :d]) * x[..., d:]`."""

    has_backward = True
    can_torch_compile = True

    def forward(self, x: Tensor) -> Tensor:
        return silu_and_mul(x)
