"""The first half of a gated MLP whose layers are weight-only."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...ops.activation.operators import act_and_mul
from ...quantization import joined
from ...quantization.linear import QuantizedLinear
from ..steps import ActivationCall, ProductCall
from .rule import Results, Rule, rows, step


class GatedProducts(Rule):
    activation = step(ActivationCall)
    gate = step(ProductCall)
    up = step(ProductCall)
    x = rows()
    other_x = rows()

    def pattern(self) -> Results:
        return self.activation(self.gate(self.x)) * self.up(self.other_x)

    def kernel(self, stepwise: bool, dtype: torch.dtype) -> Results | None:
        if self.gate.layer is None:  # On samples, only the gate's roundings are in question.
            return act_and_mul(self.x, self.other_x, *self.activation.packed)
        if self.gate.out_features != self.up.out_features:
            return None
        inputs: Any = (self.x, self.other_x, self.gate.layer, self.up.layer)
        return inputs[0].record(gated_products, *inputs, *self.activation.packed)


def gated_products(
    x: Tensor, other_x: Tensor, gate: QuantizedLinear, up: QuantizedLinear, *gating: Any
) -> Tensor:
    """A plan knows neither the layers nor whether two tensors are the same, so each call asks."""
    result = joined.gated(x, gate, up, gating) if x is other_x and joined.has_few_rows(x) else None
    if result is None:
        return act_and_mul(gate.forward(x), up.forward(other_x), *gating)
    return result
