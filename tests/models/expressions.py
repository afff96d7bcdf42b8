"""One module for each expression that a rule fuses.

They have no matrix products, which would spread one rounding over a whole row.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import nn

from .compare import normal
from .specimens import WIDTH, Scaled

ROWS, FACTOR, HEADS, TABLE = (2, 9, WIDTH), (2, 1, WIDTH), (2, 9, 3, WIDTH), (9, 1, WIDTH)


def apply_rotary(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


class Parts(nn.Module):
    """Subclasses have a forward that uses some of these."""

    def __init__(self):
        super().__init__()
        self.norm, self.other_norm, self.layer_norm = Scaled(), Scaled(), nn.LayerNorm(WIDTH)
        self.bare_norm = nn.LayerNorm(WIDTH, elementwise_affine=False)
        self.act, self.dropout, self.multiplier = nn.SiLU(), nn.Dropout(0.5), 0.22
        self.eval()


class PreNorm(Parts):
    def forward(self, residual, x):
        residual = residual + x
        y = self.norm(residual).sin()
        return residual + y


class PreNormInOneStatement(Parts):
    """As nanoGPT writes it."""

    def forward(self, residual, x):
        residual = residual + x
        return residual + self.norm(residual).sin()


class Multiplied(Parts):
    def forward(self, residual, x):
        residual = residual + x * self.multiplier
        y = self.norm(residual).sin()
        return residual + y


class Dropped(Parts):
    def forward(self, residual, x):
        residual = residual + self.dropout(x)
        y = self.norm(residual).sin()
        return residual + y


class PostNorm(Parts):
    def forward(self, residual, x):
        return self.layer_norm(self.dropout(x) + residual)


class Gate(Parts):
    def forward(self, gate, up):
        return self.act(gate) * up


class ScaledAdd(Parts):
    def forward(self, residual, x, gate):
        return residual + gate * x


class Modulation(Parts):
    def forward(self, x, scale, shift):
        return x * (1 + scale) + shift


class ModulatedNorm(Parts):
    def forward(self, x, scale, shift):
        return self.bare_norm(x) * (1 + scale) + shift


class AddThenModulatedNorm(Parts):
    def forward(self, residual, x, gate, scale, shift):
        residual = residual + x * gate
        y = (self.norm(residual) * (1 + scale) + shift).sin()
        return residual + y


class Widened(Parts):
    """As Wan writes it."""

    def forward(self, x, scale, shift):
        return (self.bare_norm(x.float()) * (1 + scale) + shift).type_as(x)


class Rotation(Parts):
    def forward(self, x, cos, sin):
        return apply_rotary(x, cos, sin)


class NormThenRotation(Parts):
    def forward(self, x, cos, sin):
        return apply_rotary(self.norm(x), cos, sin)


class JoinThenRotation(Parts):
    def forward(self, x, y, cos, sin):
        return apply_rotary(torch.cat([self.norm(x), self.other_norm(y)], dim=1), cos, sin)


class Case(NamedTuple):
    cls: type
    shapes: list
    in_inference: dict  # The operators that one call launches.
    in_training: dict | None = None  # If they are others.

    def inputs(self, device, dtype=torch.float32):
        return [normal(*s, device=device, dtype=dtype, seed=i) for i, s in enumerate(self.shapes)]


CASES = [
    Case(PreNorm, [ROWS, ROWS], {"add_rmsnorm": 1}),
    Case(PreNormInOneStatement, [ROWS, ROWS], {"add_rmsnorm": 1}),
    Case(Multiplied, [ROWS, ROWS], {"add_rmsnorm": 1}),
    Case(Dropped, [ROWS, ROWS], {"add_rmsnorm": 1}),
    Case(PostNorm, [ROWS, ROWS], {"add_layernorm": 1}),
    Case(Gate, [ROWS, ROWS], {"act_and_mul": 1}),
    Case(ScaledAdd, [ROWS, ROWS, FACTOR], {"scaled_add": 1}),
    Case(Modulation, [ROWS, FACTOR, FACTOR], {"modulate": 1}),
    Case(ModulatedNorm, [ROWS, FACTOR, FACTOR], {"layernorm": 1}),
    Case(AddThenModulatedNorm, [ROWS, ROWS, FACTOR, FACTOR, FACTOR], {"modulated_norm": 1}),
    Case(Widened, [ROWS, FACTOR, FACTOR], {"layernorm": 1}),
    Case(Rotation, [HEADS, TABLE, TABLE], {"rope": 1}),
    Case(NormThenRotation, [HEADS, TABLE, TABLE], {"rmsnorm_rope": 1}),
    Case(
        JoinThenRotation,
        [HEADS, HEADS, (18, 1, WIDTH), (18, 1, WIDTH)],
        {"rmsnorm_rope_out": 2},
        {"rmsnorm": 2, "rope": 1},
    ),
]
