"""A gated activation's options, and how its operators take them."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from ..._dispatch.checks import choose, number

# The numbers are those of activation/activation.h.
ACTIVATIONS = {"silu": 0, "gelu": 1, "gelu_tanh": 2}
GATES = {"first": 0, "second": 1, "even": 2}

SCHEMA = "int activation, int gate, float limit, float alpha, float up_offset"
Packed = tuple[int, int, float, float, float]
_LARGEST_FP32 = torch.finfo(torch.float32).max


class Gating(NamedTuple):
    """`act(min(g, limit)) * (clip(u, ±limit) + up_offset)`. `alpha` scales SiLU's sigmoid."""

    activation: str = "silu"
    gate: str = "first"  # Where it lies in a packed input.
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    def pack(self) -> Packed:
        """The last arguments of an operator."""
        activation, gate, limit, alpha, up_offset = self
        if limit is None:
            limit = math.inf
        elif type(limit) is not float:
            number("limit", limit)
        codes = choose("activation", activation, ACTIVATIONS), choose("gate", gate, GATES)
        return *codes, limit, alpha, up_offset

    @classmethod
    def unpack(
        cls, activation: int, gate: int, limit: float, alpha: float, up_offset: float
    ) -> Gating:
        name = choose("activation", activation, dict(enumerate(ACTIVATIONS)))
        position = choose("gate", gate, dict(enumerate(GATES)))
        if not limit > 0:
            raise ValueError(f"limit must be positive, not {limit}")
        if alpha != 1 and name != "silu":
            raise ValueError(f"alpha applies to silu only, not to {name}")
        return cls(name, position, None if limit > _LARGEST_FP32 else limit, alpha, up_offset)
