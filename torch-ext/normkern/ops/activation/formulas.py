"""The gated activations and their gradients in plain PyTorch.

PyTorch's fp32 activations on the CPU differ in the last bit between their vector and scalar loops,
and so with an element's position. In fp64 that does not reach the result.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .options import Gating

_APPROXIMATE = {"gelu": "none", "gelu_tanh": "tanh"}


def split(input: Tensor, position: str) -> tuple[Tensor, Tensor]:
    """The gate and `up`, as views of a packed input."""
    if position == "even":
        return input[..., 0::2], input[..., 1::2]
    first, second = input.chunk(2, -1)
    return (first, second) if position == "first" else (second, first)


def join(gate: Tensor, up: Tensor, position: str) -> Tensor:
    """The inverse of `split`."""
    if position == "even":
        return torch.stack((gate, up), -1).reshape(*gate.shape[:-1], 2 * gate.shape[-1])
    return torch.cat((gate, up) if position == "first" else (up, gate), -1)


def act_and_mul(gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
    gate, up = _limited(gate, up, gating)
    if gating.alpha != 1:
        activated = gate * sigmoid((gate.float() * gating.alpha).to(gate.dtype)).to(gate.dtype)
    else:
        activated = _activate(gate, gating).to(gate.dtype)
    return activated * (_shifted(up, gating).to(up.dtype))


def act_and_mul_gradients(
    grad: Tensor, gate: Tensor, up: Tensor, gating: Gating
) -> tuple[Tensor, Tensor]:
    """The gradients of gate and up, in fp32. Roundings count as identities."""
    grad, (limited_gate, limited_up) = grad.float(), _limited(gate, up, gating)
    of_activated = grad * _shifted(limited_up, gating)
    if gating.activation == "silu":
        of_gate = of_activated * silu_slope(limited_gate.float() * gating.alpha)
    else:
        of_gate = torch.ops.aten.gelu_backward(
            of_activated.double(),
            limited_gate.double(),
            approximate=_APPROXIMATE[gating.activation],
        ).float()
    of_up = grad * _activate(limited_gate, gating)
    if gating.limit is None:
        return of_gate, of_up
    return of_gate.masked_fill(gate > limited_gate, 0), of_up.masked_fill(
        up.abs() > limited_up.abs(), 0
    )


def sigmoid(x: Tensor) -> Tensor:
    return x.double().sigmoid().float()


def silu(x: Tensor) -> Tensor:
    return F.silu(x.double()).float()


def silu_slope(x: Tensor) -> Tensor:
    s = sigmoid(x)
    return s * (1 + x.float() * (1 - s))


def _limited(gate: Tensor, up: Tensor, gating: Gating) -> tuple[Tensor, Tensor]:
    if gating.limit is None:
        return gate, up
    # In fp32, where a limit that the dtype cannot hold is no error.
    limited = gate.float().clamp(max=gating.limit), up.float().clamp(-gating.limit, gating.limit)
    return limited[0].to(gate.dtype), limited[1].to(up.dtype)


def _shifted(up: Tensor, gating: Gating) -> Tensor:
    # Adding zero would change the sign of a negative zero.
    return up.float() + gating.up_offset if gating.up_offset else up.float()


def _activate(x: Tensor, gating: Gating) -> Tensor:
    if gating.alpha != 1:
        return x.float() * sigmoid(x.float() * gating.alpha)
    if gating.activation == "silu":
        return silu(x)
    return F.gelu(x.double(), approximate=_APPROXIMATE[gating.activation]).float()
