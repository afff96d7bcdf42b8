"""The gated activations and their gradients."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .._options import GELU, GELU_TANH, SILU

_APPROXIMATE = {GELU: "none", GELU_TANH: "tanh"}


def act_and_mul(gate: Tensor, up: Tensor, activation: int) -> Tensor:
    return _activate(gate.float(), activation).to(gate.dtype) * up


def act_and_mul_gradients(
    grad: Tensor, gate: Tensor, up: Tensor, activation: int
) -> tuple[Tensor, Tensor]:
    """The gradients of gate and up, in fp32."""
    grad, gate = grad.float(), gate.float()
    if activation == SILU:
        of_gate = grad * up * silu_slope(gate)
    else:
        approximate = _APPROXIMATE[activation]
        of_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate=approximate)
    return of_gate, grad * _activate(gate, activation)


def silu_slope(x: Tensor) -> Tensor:
    sigmoid = x.sigmoid()
    return sigmoid * (1 + x * (1 - sigmoid))


def _activate(x: Tensor, activation: int) -> Tensor:
    return F.silu(x) if activation == SILU else F.gelu(x, approximate=_APPROXIMATE[activation])
