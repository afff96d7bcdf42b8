"""The product in a gated MLP."""

from __future__ import annotations

import torch

from ...ops.activation.operators import act_and_mul, producer
from ...quantized import Quantized
from .roles import Activation, Rows
from .rule import Codes, Results, Rule


class Gate(Rule):
    activation: Activation
    gate: Rows
    up: Rows

    def pattern(self) -> Results:
        return self.activation(self.gate) * self.up

    def kernel(self, stepwise: bool, dtype: torch.dtype) -> Results:
        return act_and_mul(self.gate, self.up, *self.activation.packed)

    def producer(self, stepwise: bool, dtype: torch.dtype, codes: Codes) -> Quantized | None:
        inputs = (self.gate, self.up, *self.activation.packed)
        return None if codes.keeps_rows else producer.produce(inputs, codes.format, None)
