"""The differentiable ops as model code would write them, under the same names and arguments.

On a call's own tensors these are the eager baseline. On `in_fp64` of them every cast does
nothing, and they are the exact formulas.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F

GATES = {"silu": F.silu, "sigmoid": torch.sigmoid}


def in_fp64(arguments):
    return {
        name: value.double() if isinstance(value, torch.Tensor) else value
        for name, value in arguments.items()
        if name != "out_dtype"
    }


def rmsnorm(input, eps=1e-6, out_dtype=None, **affine):
    return _affine(_rms(input, eps), input.dtype, **affine).to(out_dtype or input.dtype)


def layernorm(input, eps=1e-5, out_dtype=None, **affine):
    return _affine(_standard(input, eps), input.dtype, **affine).to(out_dtype or input.dtype)


def add_rmsnorm(input, residual, eps=1e-6, **options):
    return _add_norm(_rms, input, residual, eps, **options)


def add_layernorm(input, residual, eps=1e-5, **options):
    return _add_norm(_standard, input, residual, eps, **options)


def gated_rmsnorm(
    input, gate, eps=1e-6, activation="silu", gate_first=False, out_dtype=None, **affine
):
    factor = GATES[activation](_widen(gate))
    if gate_first:
        result = _affine(_rms(input * factor, eps), input.dtype, **affine)
    else:
        result = _affine(_rms(input, eps), input.dtype, **affine) * factor
    return result.to(out_dtype or input.dtype)


def silu_and_mul(input, up=None):
    gate, up = input.chunk(2, -1) if up is None else (input, up)
    return F.silu(gate) * up


def gelu_and_mul(input, up=None, approximate="none"):
    gate, up = input.chunk(2, -1) if up is None else (input, up)
    return F.gelu(gate, approximate=approximate) * up


def _widen(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _rms(rows, eps):
    x = _widen(rows)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _standard(rows, eps):
    x = _widen(rows)
    return _rms(x - x.mean(-1, keepdim=True), eps)


def _affine(n, dtype, weight=None, bias=None, weight_offset=0.0, rounding="once"):
    stepwise = rounding == "stepwise"
    result = n.to(dtype) if stepwise else n
    if weight is not None:
        result = result * ((weight if stepwise else _widen(weight)) + weight_offset)
    return result if bias is None else result + bias


def _add_norm(normalise, input, residual, eps, input_scale=None, out_dtype=None, **affine):
    term = input if affine.get("rounding") == "stepwise" else _widen(input)
    summed = (residual + (term if input_scale is None else term * input_scale)).to(residual.dtype)
    normed = _affine(normalise(summed, eps), input.dtype, **affine)
    return normed.to(out_dtype or input.dtype), summed
