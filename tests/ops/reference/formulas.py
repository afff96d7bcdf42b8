"""The differentiable ops as model code would write them, under the same names and arguments.

On a call's own tensors these are the eager baseline. On `in_fp64` of them every cast does
nothing, and they are the exact formulas.
"""

from __future__ import annotations

import math
from functools import partial

import torch
import torch.nn.functional as F

GATES = {"silu": F.silu, "sigmoid": torch.sigmoid}
ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh")}


def in_fp64(arguments):
    return {
        name: value.double() if torch.is_tensor(value) and value.is_floating_point() else value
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


def split_gate(input, up=None, gate="first"):
    """The gate and `up`, as views."""
    if up is not None:
        return input, up
    if gate == "even":
        return input[..., ::2], input[..., 1::2]
    first, second = input.chunk(2, -1)
    return (first, second) if gate == "first" else (second, first)


def act_and_mul(
    input, up=None, activation="silu", gate="first", limit=None, alpha=1.0, up_offset=0.0
):
    g, u = split_gate(input, up, gate)
    if limit is not None:
        g, u = g.clamp(max=limit), u.clamp(-limit, limit)
    activated = ACTIVATIONS[activation](g) if alpha == 1 else g * torch.sigmoid(g * alpha)
    return activated * (u + up_offset if up_offset else u)


def rope(input, cos, sin, pairing="halves", rotary_dim=None, rounding="once"):
    width = rotary_dim or input.shape[-1]
    x, rest = input[..., :width], input[..., width:]
    if rounding == "once":
        x, cos, sin = map(_widen, (x, cos, sin))
    if pairing == "adjacent_to_halves":
        x = torch.cat((x[..., ::2], x[..., 1::2]), -1)
    if pairing == "adjacent":
        partner = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
        cos, sin = (t.repeat_interleave(width // t.shape[-1], -1) for t in (cos, sin))
    else:
        partner = torch.cat((-x[..., width // 2 :], x[..., : width // 2]), -1)
        cos, sin = (torch.cat([t] * (width // t.shape[-1]), -1) for t in (cos, sin))
    return torch.cat(((x * cos + partner * sin).to(input.dtype), rest), -1)


def rmsnorm_rope(
    input,
    weight,
    cos,
    sin,
    eps=1e-6,
    across_heads=False,
    weight_offset=0.0,
    norm_rounding="once",
    *,
    steps=(rmsnorm, rope),
    **rotation,
):
    """`steps` are the functions that normalise and rotate."""
    rows = input.flatten(-2) if across_heads else input
    if across_heads and weight is not None:
        weight = weight.flatten()
    norm = {"weight": weight, "eps": eps, "weight_offset": weight_offset, "rounding": norm_rounding}
    return steps[1](steps[0](rows, **norm).reshape(input.shape), cos, sin, **rotation)


def modulate(input, scale, shift=None, rounding="once"):
    x, scale = (input, scale) if rounding == "stepwise" else (_widen(input), _widen(scale))
    scaled = x * (1 + scale)
    return (scaled if shift is None else scaled + shift).to(input.dtype)


def scaled_add(input, residual, input_scale, rounding="once"):
    term = input if rounding == "stepwise" else _widen(input)
    return (residual + term * input_scale).to(residual.dtype)


def over_channels(input, eps, weight=None, bias=None, activation=None, num_groups=None, **options):
    """`groupnorm` if it has groups, and otherwise `channel_rmsnorm`."""
    if num_groups:
        y = torch.group_norm(input.contiguous(), num_groups, eps=eps)
    elif options.get("eps_on") == "length":
        y = F.normalize(input, dim=1, eps=eps) * math.sqrt(input.shape[1])
    else:
        y = input / (input.square().mean(1, keepdim=True) + eps).sqrt()
    y = y if weight is None else y * along_channels(weight, y)
    y = y if bias is None else y + along_channels(bias, y)
    return F.silu(y) if activation else y


def along_channels(parameter, x):
    return parameter.view(-1, *[1] * (x.dim() - 2))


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
