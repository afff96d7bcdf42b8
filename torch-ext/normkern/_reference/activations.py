"""The gated activations and their gradients.

PyTorch's fp32 activations on the CPU differ in the last bit between their vector and scalar loops,
and so with an element's position. In fp64 that does not reach the result.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .._options import GELU, GELU_TANH, SILU

_APPROXIMATE = {GELU: "none", GELU_TANH: "tanh"}


def act_and_mul(gate: Tensor, up: Tensor, activation: int) -> Tensor:
    return activate(gate, activation).to(gate.dtype) * up


def act_and_mul_gradients(
    grad: Tensor, gate: Tensor, up: Tensor, activation: int
) -> tuple[Tensor, Tensor]:
    """The gradients of gate and up, in fp32."""
    grad = grad.float()
    if activation == SILU:
        of_gate = grad * up * silu_slope(gate)
    else:
        approximate = _APPROXIMATE[activation]
        of_activation = (grad * up).double()
        of_gate = torch.ops.aten.gelu_backward(
            of_activation, gate.double(), approximate=approximate
        )
    return of_gate.float(), grad * activate(gate, activation)


def sigmoid(x: Tensor) -> Tensor:
    return x.double().sigmoid().float()


def silu_slope(x: Tensor) -> Tensor:
    s = sigmoid(x)
    return s * (1 + x.float() * (1 - s))


def activate(x: Tensor, activation: int) -> Tensor:
    x = x.double()
    y = F.silu(x) if activation == SILU else F.gelu(x, approximate=_APPROXIMATE[activation])
    return y.float()
