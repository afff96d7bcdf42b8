"""Gated activations: `T(T(act(gate)) * up)`, where `T(v)` rounds to the input's dtype.

Without `up`, the input is `[..., 2d]` and holds both.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..._dispatch import checks
from ...formats import FP8, Format
from ...quantized import Quantized
from . import operators
from .options import Gating, Packed

_SILU = Gating("silu").pack()
_GELUS = {"none": Gating("gelu").pack(), "tanh": Gating("gelu_tanh").pack()}


def act_and_mul(
    input: Tensor,
    up: Tensor | None = None,
    *,
    activation: str = "silu",
    gate: str = "first",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """`act(min(g, limit)) * (clip(u, ±limit) + up_offset)`, rounded after each step.

    Args:
        activation: "silu", "gelu" or "gelu_tanh".
        gate: where the gate lies in a packed input: the "first" half, the "second" half or the
            "even" columns.
        alpha: makes SiLU `g * sigmoid(alpha * g)`.
    """
    return _run(input, up, Gating(activation, gate, limit, alpha, up_offset).pack(), out)


def silu_and_mul(input: Tensor, up: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`."""
    return _run(input, up, _SILU, out)


def gelu_and_mul(
    input: Tensor, up: Tensor | None = None, out: Tensor | None = None, *, approximate: str = "none"
) -> Tensor:
    """`gelu(gate) * up`. `approximate` is "none" or "tanh", as in PyTorch."""
    return _run(input, up, checks.choose("approximate", approximate, _GELUS), out)


def act_and_mul_quant(
    input: Tensor,
    format: Format,
    *,
    up: Tensor | None = None,
    activation: str = "silu",
    gate: str = "first",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    out: Quantized | None = None,
) -> Quantized:
    """Quantises `act_and_mul(input, up)`."""
    packed = Gating(activation, gate, limit, alpha, up_offset).pack()
    return operators.producer.produce((input, up, *packed), format, out)


def silu_and_mul_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    """vLLM's op: writes `silu_and_mul(input) / scale` to `out`, in e4m3fn or e4m3fnuz."""
    for name, tensor in (("out", out), ("input", input), ("scale", scale)):
        checks.required(name, tensor)
    if out.dtype not in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        raise ValueError(f"out must be float8_e4m3fn or float8_e4m3fnuz, not {out.dtype}")
    if input.dim() > 0 and input.shape[-1] % 2 == 0:  # The operator refuses any other input.
        checks.has_shape("out", out, (*input.shape[:-1], input.shape[-1] // 2))
    checks.has_device("out", out, input.device)
    inputs = (input, None, *_SILU, *FP8(scale=scale)._pack())
    if out.is_contiguous():
        operators.producer.write(out, None, None, *inputs)
    else:
        checks.before_copy({"out": out}, {}, {"input": input, "scale": scale})
        dense = out.new_empty(out.shape)
        operators.producer.write(dense, None, None, *inputs)
        out.copy_(dense)


def _run(input: Tensor, up: Tensor | None, packed: Packed, out: Tensor | None) -> Tensor:
    if out is None:
        return operators.act_and_mul(input, up, *packed)
    operators.act_and_mul_out(out, input, up, *packed)
    return out
