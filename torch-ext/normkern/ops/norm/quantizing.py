"""A norm whose result is quantised in the same launch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._codes.buffers import Buffer
from ..._dispatch import checks
from ...formats import Format
from ...quantized import Quantized
from ..quantize.producer import Producer, Rows
from . import formulas
from .operators import check_inputs
from .options import SCHEMA, NormOptions, Packed


class QuantizingNorm(Producer):
    inputs = f"Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, {SCHEMA}, bool keep"
    extras = ("rms", "residual", "normed")

    def __init__(self, family: str, *, centered: bool) -> None:
        self._centered = centered
        super().__init__(family, name=family)

    def __call__(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        packed: Packed,
        format: Format,
        inplace: bool,
        keep_normed: bool,
        out: Quantized | None,
    ) -> Quantized:
        inputs = (input, weight, bias, residual, *packed, bool(keep_normed))
        if not inplace:
            return self.produce(inputs, format, out)
        if residual is None:
            raise ValueError("inplace needs a residual to receive the sum")
        return self.fill(inputs, format, out, residual=residual)

    def describe(self, input: Tensor, *args: Any) -> tuple[tuple[int, ...], dict[str, Buffer]]:
        weight, bias, residual, eps, _, _, keep_normed = args
        check_inputs(input, weight, bias, residual, None, None, eps)
        return input.shape, self._extra_buffers(input, residual, keep_normed)

    def compute(self, input: Tensor, *args: Any) -> Rows:
        weight, bias, residual, *packed, _ = args
        options = NormOptions.unpack(self._centered, *packed)
        summed = None if residual is None else torch.empty_like(residual)
        rows = formulas.add_residual(summed, input, residual, None, options)
        normed, variance = formulas.norm(rows, weight, bias, None, options, input.dtype)
        normed = normed.to(input.dtype)
        return Rows(normed, {"rms": variance.sqrt(), "residual": rows, "normed": normed})

    def reads(self, input: Tensor, *args: Any) -> tuple[checks.Named, checks.Named]:
        weight, bias, residual, *_ = args
        return {"residual": residual}, {"input": input, "weight": weight, "bias": bias}

    def _extra_buffers(
        self, input: Tensor, residual: Tensor | None, keep_normed: bool
    ) -> dict[str, Buffer]:
        buffers = {}
        if not self._centered:
            buffers["rms"] = Buffer((*input.shape[:-1], 1), torch.float32, optional=True)
        if residual is not None:
            buffers["residual"] = Buffer(input.shape, residual.dtype)
        if keep_normed:
            buffers["normed"] = Buffer(input.shape, input.dtype)
        return buffers
