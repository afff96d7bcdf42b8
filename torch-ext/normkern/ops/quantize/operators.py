"""`quantize`: the producer that computes nothing first."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._codes.buffers import Buffer
from ..._dispatch import checks
from ...formats import Format
from ...quantized import Quantized
from .producer import Producer, Rows


class _Quantize(Producer):
    inputs = "Tensor input"

    def describe(self, input: Tensor, *_: Any) -> tuple[tuple[int, ...], dict[str, Buffer]]:
        checks.rows(input)
        return input.shape, {}

    def compute(self, input: Tensor, *_: Any) -> Rows:
        return Rows(input, {})

    def reads(self, input: Tensor, *_: Any) -> tuple[checks.Named, checks.Named]:
        return {}, {"input": input}


_producer = _Quantize("quantize", name="quantize")
# For callers that cannot spare the time for a `Quantized`. It takes a packed format.
encode = _producer.new


def quantize(input: Tensor, format: Format, *, out: Quantized | None = None) -> Quantized:
    """Quantises the rows of `input`."""
    return _producer.produce((input,), format, out)
