"""Gated activations: `T(T(act(gate)) * up)`, where `T(v)` rounds to the input's dtype.

Without `up`, the input is `[..., 2d]` with the gate in its first half.
"""

from __future__ import annotations

from torch import Tensor

from ._effects import mark_written, needs_gradient
from ._operators import checks
from ._operators.activation import act_and_mul, act_and_mul_out, act_and_mul_with_grad
from ._options import GELU_APPROXIMATIONS, SILU, choose


def silu_and_mul(input: Tensor, up: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`."""
    return _act_and_mul(input, up, SILU, out)


def gelu_and_mul(
    input: Tensor, up: Tensor | None = None, out: Tensor | None = None, *, approximate: str = "none"
) -> Tensor:
    """`gelu(gate) * up`. `approximate` is "none" or "tanh", as in PyTorch."""
    return _act_and_mul(input, up, choose("approximate", approximate, GELU_APPROXIMATIONS), out)


def _act_and_mul(input: Tensor, up: Tensor | None, activation: int, out: Tensor | None) -> Tensor:
    if needs_gradient(input, up, out):
        if out is None:
            return act_and_mul_with_grad(input, up, activation)
        gate, factor = checks.gate_and_up(input, up)
        checks.has_dtype("out", out, input.dtype)
        checks.before_copy({"out": out}, gate, {}, {"up": factor})
        # The backward pass reads both inputs, and `out` may be about to replace either.
        return out.copy_(act_and_mul_with_grad(gate.clone(), factor.clone(), activation))
    if out is None:
        return act_and_mul(input, up, activation)
    act_and_mul_out(out, input, up, activation)
    mark_written(out)
    return out
