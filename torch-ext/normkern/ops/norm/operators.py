"""The operators that RMSNorm and LayerNorm each have."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._dispatch import Gradient, OutForm, checks, define
from . import formulas
from .gradients import NormGradients
from .options import SCHEMA, NormOptions, Packed

_PARAMETERS = "Tensor input, Tensor? weight, Tensor? bias"


def check_inputs(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    input_scale: Tensor | None,
    gate: Tensor | None,
    eps: float,
) -> None:
    checks.rows(input)
    checks.parameter("weight", weight, input)
    checks.parameter("bias", bias, input)
    checks.like("residual", residual, input, input.dtype, torch.float32)
    checks.parameter("input_scale", input_scale, input)
    checks.like("gate", gate, input, *checks.parameter_dtypes(input))
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, not {eps}")


def check_fused(input: Tensor, flags: int) -> None:
    """A kernel that goes on after the norm rounds the norm's result to the input's dtype."""
    out_dtype = NormOptions.unpack(False, 0.0, 0.0, flags).out_dtype
    if out_dtype not in (None, input.dtype):
        raise ValueError(f"out_dtype must be the input's dtype in a fused norm, not {out_dtype}")


class NormOperators:
    """Three operators, which all end with `NormOptions.pack()`.

    `norm` and `add_norm` return new tensors. `norm_out` fills the caller's, for every form of norm.
    """

    def __init__(self, family: str, *, centered: bool) -> None:
        self.centered = centered
        self.gradients = gradients = NormGradients(family, self)
        self.norm = define(
            family,
            f"{family}({_PARAMETERS}, Tensor? gate, {SCHEMA}) -> Tensor",
            cpu=self._norm,
            fake=self._allocate_norm,
            gradient=Gradient(gradients.save_norm, gradients.of_norm),
        )
        self.add_norm = define(
            family,
            f"add_{family}({_PARAMETERS}, Tensor residual, Tensor? input_scale, {SCHEMA})"
            " -> (Tensor, Tensor)",
            cpu=self._add_norm,
            fake=self._allocate_add_norm,
            gradient=Gradient(gradients.save_add_norm, gradients.of_add_norm),
        )
        out_form = OutForm(
            self._allocate_out, _reads, self._results, self._results_of_copies, ("out", "residual")
        )
        self.norm_out = out_form.define(
            family,
            f"{family}_out(Tensor(a!) out, Tensor(b!)? summed, {_PARAMETERS}, Tensor? residual,"
            f" Tensor? input_scale, {SCHEMA}) -> ()",
        )

    def add_norm_in_place(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor,
        input_scale: Tensor | None,
        packed: Packed,
        out_dtype: torch.dtype | None,
    ) -> tuple[Tensor, Tensor]:
        if residual is None:  # The operator would run without one.
            raise ValueError("residual must be a tensor, not NoneType")
        try:
            self.norm_out(input, residual, input, weight, bias, residual, input_scale, *packed)
        except ValueError:
            # The operator knows these two as its outputs, and would name those.
            checks.required("input", input)
            checks.required("residual", residual)
            if out_dtype not in (None, input.dtype):
                message = f"out_dtype must be the input's dtype under inplace, not {out_dtype}"
                raise ValueError(message) from None
            raise
        return input, residual

    def options(self, *packed: Any) -> NormOptions:
        return NormOptions.unpack(self.centered, *packed)

    def _allocate_norm(
        self, input: Tensor, weight: Any, bias: Any, gate: Tensor | None, *packed: Any
    ) -> Tensor:
        options = self.options(*packed)
        check_inputs(input, weight, bias, None, None, gate, options.eps)
        return _new_result(input, options.out_dtype, options)

    def _norm(self, input: Tensor, weight: Any, bias: Any, gate: Any, *packed: Any) -> Tensor:
        out = self._allocate_norm(input, weight, bias, gate, *packed)
        normed, _ = formulas.norm(input, weight, bias, gate, self.options(*packed), input.dtype)
        return out.copy_(normed)

    def _allocate_add_norm(
        self, input: Tensor, weight: Any, bias: Any, residual: Tensor, scale: Any, *packed: Any
    ) -> tuple[Tensor, Tensor]:
        options = self.options(*packed)
        check_inputs(input, weight, bias, residual, scale, None, options.eps)
        return _new_result(input, options.out_dtype, options), _new_result(residual, None, options)

    def _add_norm(
        self, input: Tensor, weight: Any, bias: Any, residual: Tensor, scale: Any, *packed: Any
    ) -> tuple[Tensor, Tensor]:
        out, summed = self._allocate_add_norm(input, weight, bias, residual, scale, *packed)
        options = self.options(*packed)
        rows = formulas.add_residual(summed, input, residual, scale, options)
        return out.copy_(formulas.norm(rows, weight, bias, None, options, input.dtype)[0]), summed

    def _allocate_out(self, *inputs: Any) -> Tensor:
        input, weight, bias, residual, input_scale, *packed = inputs
        options = self.options(*packed)
        check_inputs(input, weight, bias, residual, input_scale, None, options.eps)
        return _new_result(input, options.out_dtype, options)

    def _results(self, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        """`norm_out` is given `summed` if and only if it is given `residual`."""
        input, weight, bias, residual, _, *packed = inputs
        if residual is None:
            return self._norm(input, weight, bias, None, *packed), None
        return self._add_norm(*inputs)

    def _results_of_copies(self, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        input, weight, bias, residual, input_scale, *packed = inputs
        if residual is None:
            # The backward pass reads the input, which `out` may be about to replace.
            return self.norm(input.clone(), weight, bias, None, *packed), None
        # Here only the gradient of input_scale reads it again.
        kept = input if input_scale is None else input.clone()
        return self.add_norm(kept, weight, bias, residual, input_scale, *packed)


def _new_result(like: Tensor, dtype: torch.dtype | None, options: NormOptions) -> Tensor:
    if options.keeps_layout:
        return torch.empty_like(like, dtype=dtype)
    return like.new_empty(like.shape, dtype=dtype)


def _reads(*inputs: Any) -> tuple[checks.Named, checks.Named]:
    input, weight, bias, residual, input_scale = inputs[:5]
    return (
        {"input": input, "residual": residual},
        {"weight": weight, "bias": bias, "input_scale": input_scale},
    )
