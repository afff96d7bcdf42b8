"""Layers for `kernels.kernelize`.

It binds a layer's `forward` to the module being replaced, so a layer has no state or methods of
its own, and `self` is that module. Nor may a layer annotate attributes: on Python 3.14 that adds a
member to its class, which `kernelize` refuses.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ._dispatch.checks import choose
from ._plans import guards
from ._plans.cache import Plans
from ._plans.recording import Recording
from ._plans.step import Part, Step
from ._probe.isolation import Skip
from ._probe.layer_rounding import rounds_stepwise
from ._probe.rotary_calls import rotary_call
from ._probe.tracers import is_traced
from .ops import layernorm, rmsnorm
from .ops.activation import silu_and_mul
from .ops.norm.options import GATES, KEEPS_LAYOUT, STEPWISE, dtype_flags

__all__ = [
    "ApplyRotary",
    "LayerNorm",
    "RMSNorm",
    "RMSNormGated",
    "RMSNormZeroCentered",
    "SiluAndMul",
]

_GATES = {**GATES, "swish": GATES["silu"]}


class RMSNorm(nn.Module):
    """Llama's norm, or OLMo 2's if the module's class rounds as that does."""

    has_backward = True
    can_torch_compile = True

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        weight, eps, flags = self.weight, self.variance_epsilon, KEEPS_LAYOUT
        if rounds_stepwise(type(self), False):
            flags |= STEPWISE | dtype_flags(torch.promote_types(hidden_states.dtype, weight.dtype))
        return rmsnorm.operators.norm(hidden_states, weight, None, None, eps, 0.0, flags)


class RMSNormZeroCentered(nn.Module):
    """Scales by `1 + weight`, as Gemma and Qwen3.5 do."""

    has_backward = True
    can_torch_compile = True

    def forward(self: Any, x: Tensor) -> Tensor:
        return rmsnorm.operators.norm(x, self.weight, None, None, self.eps, 1.0, KEEPS_LAYOUT)


class RMSNormGated(nn.Module):
    """`rmsnorm(x) * act(gate)`. `activation` is "silu", as when it is absent, or "sigmoid"."""

    has_backward = True
    can_torch_compile = True

    def forward(self: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
        flags = choose("activation", getattr(self, "activation", "silu"), _GATES)
        flags |= KEEPS_LAYOUT | STEPWISE * rounds_stepwise(type(self), True)
        packed = (self.variance_epsilon, 0.0, flags)
        return rmsnorm.operators.norm(hidden_states, self.weight, None, gate, *packed)


class LayerNorm(nn.Module):
    """`torch.nn.LayerNorm`, which CUDA's autocast runs in fp32."""

    has_backward = True
    can_torch_compile = True

    def forward(self: Any, input: Tensor) -> Tensor:
        shape = tuple(self.normalized_shape)
        if input.shape[-len(shape) :] != shape:
            raise ValueError(f"input must end in the shape {list(shape)}, not {list(input.shape)}")
        widened = input.is_cuda and torch.is_autocast_enabled("cuda")
        packed = (self.eps, 0.0, dtype_flags(torch.float32 if widened else None))
        if len(shape) == 1:
            return layernorm.operators.norm(input, self.weight, self.bias, None, *packed)
        weight, bias = (None if p is None else p.flatten() for p in (self.weight, self.bias))
        rows = input.flatten(-len(shape))
        return layernorm.operators.norm(rows, weight, bias, None, *packed).view(input.shape)


class SiluAndMul(nn.Module):
    """`silu(x[..., :d]) * x[..., d:]`."""

    has_backward = True
    can_torch_compile = True

    def forward(self, x: Tensor) -> Tensor:
        return silu_and_mul(x)


class ApplyRotary(nn.Module):
    """For transformers' `rotary_pos_emb`, a name that functions of several kinds share.

    It probes the function that it replaces. If the kernel cannot give that one's bits, or a
    compiler is tracing, the function itself runs.
    """

    has_backward = True
    can_torch_compile = True

    def forward(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
    ) -> tuple[Tensor, Tensor]:
        cls = type(self)
        if cls.forward is ApplyRotary.forward:
            raise ValueError("ApplyRotary has no function to replace here; call `rope` instead")
        args = (q, k, cos, sin, unsqueeze_dim)
        if not is_traced():
            (rotated,) = _rotations.run(self, _RotaryCall(((cls,), args)))
            if rotated is not None:
                return rotated
        return cls.forward(self, *args)


class _RotaryCall(Step):
    __slots__ = ()
    parts = (Part.FINDING, Part.ARGUMENT)


def _plan_rotation(recording: Recording, values: Any) -> list[Any]:
    (((cls,), args),) = values
    tensors: list[Tensor] = []
    call = rotary_call(cls, args, {}, tensors)
    if isinstance(call, Skip) or len(call.recipes) != 2:
        return [None]
    recording.require(guards.of_dependencies(call.dependencies))
    return [tuple(r.run(x, *r.tables(tensors)) for r, x in zip(call.recipes, args))]


_rotations = Plans(_plan_rotation)
