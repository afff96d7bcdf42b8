"""The product in a gated MLP."""

from __future__ import annotations

import torch

from ...ops.activation.operators import act_and_mul, producer
from ...quantized import Quantized
from ..steps import ActivationCall
from ..steps.norm_calls import Codes
from .rule import Results, Rule, rows, step


class Gate(Rule):
    activation = step(ActivationCall)
    gate = rows()
    up = rows()

    def pattern(self) -> Results:
        return self.activation(self.gate) * self.up

    def kernel(self, stepwise: bool, dtype: torch.dtype) -> Results:
        return act_and_mul(self.gate, self.up, *self.activation.packed)

    def producer(self, stepwise: bool, dtype: torch.dtype, codes: Codes) -> Quantized | None:
        inputs = (self.gate, self.up, *self.activation.packed)
        return None if codes.keeps_rows else producer.produce(inputs, codes.format, None)
