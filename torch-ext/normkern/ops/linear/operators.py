"""The operators of `quantized_linear`, and the one that decodes a weight for its gradient."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._dispatch import Gradient, checks, define
from ..._dispatch.out_form import OutForm
from .weights import DTYPES, SCHEMA, Matrix

FP8_HEADROOM = 512.0  # The power of two above the largest code.
_INPUTS = f"Tensor input, Tensor? input_scale, {SCHEMA}, Tensor? bias, int dtype"
_DTYPES = tuple(DTYPES)
# The most values of a weight that are decoded at once. linear/linear.h has the same number.
_PIECE = 2**26


def allocate(input: Tensor, input_scale: Tensor | None, *args: Any) -> Tensor:
    *weight, bias, dtype = args
    checks.has_dtype(
        "input", input, *(checks.FLOATS if input_scale is None else [torch.float8_e4m3fn])
    )
    checks.has_rows(input.shape)
    rows, width = Matrix(*weight).checked_shape(input.device)
    if input.shape[-1] != width:
        raise ValueError(f"input must have the weight's width, {width}, not {input.shape[-1]}")
    if input_scale is not None:
        checks.has_device("input_scale", input_scale, input.device)
        checks.has_dtype("input_scale", input_scale, torch.float32)
        if input_scale.numel() != 1:
            checks.has_shape("input_scale", input_scale, (*input.shape[:-1], 1))
    if bias is not None:
        checks.has_device("bias", bias, input.device)
        checks.has_dtype("bias", bias, *checks.FLOATS)
        checks.has_shape("bias", bias, (rows,))
    usual = input.dtype if input_scale is None else torch.bfloat16
    return input.new_empty((*input.shape[:-1], rows), dtype=_DTYPES[dtype] or usual)


def _pieces(rows: int, width: int) -> list[tuple[int, int]]:
    """The first row of each, and their number. A weight without rows is one empty piece."""
    count = max(1, _PIECE // width)
    return [(first, min(count, rows - first)) for first in range(0, max(rows, 1), count)]


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    return nullcontext() if tensor.is_meta else torch.autocast(tensor.device.type, enabled=False)


def product(input: Tensor, input_scale: Tensor | None, *args: Any) -> Tensor:
    out, weight, bias = allocate(input, input_scale, *args), Matrix(*args[:4]), args[4]
    # A fresh copy, so that the order of the sums does not depend on the input's layout.
    x = input.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if input_scale is not None:
        # Codes hold an infinity as their largest value. Its scale tells, and overflows here.
        scale = input_scale * FP8_HEADROOM / FP8_HEADROOM
        x *= scale.reshape(1) if scale.numel() == 1 else scale
    with without_autocast(input):
        for first, count in _pieces(out.shape[-1], input.shape[-1]):
            sums = F.linear(x, weight.decode(first, count).contiguous())
            out.narrow(-1, first, count).copy_(
                sums if bias is None else sums + bias[first : first + count]
            )
    return out


def _save(ctx: Any, args: tuple[Any, ...], result: Tensor) -> None:
    ctx.save_for_backward(*args[2:5])
    ctx.bits, ctx.width = args[5], args[0].shape[-1]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weight, needs = (*ctx.saved_tensors, ctx.bits), ctx.needs_input_grad
    of_input = input_gradient(grad, weight, ctx.width) if needs[0] else None
    return of_input, None, None, None, None, None, bias_gradient(grad) if needs[6] else None, None


def input_gradient(grad: Tensor, weight: tuple[Any, ...], width: int) -> Tensor | None:
    """It decodes the weight again in pieces, rounded to the gradient's dtype."""
    total = None
    with without_autocast(grad):
        for piece in _pieces(grad.shape[-1], width):
            term = grad.narrow(-1, *piece) @ decode_weight(*weight, *piece, DTYPES[grad.dtype])
            total = term if total is None else term.float() + total
    return total


def bias_gradient(grad: Tensor) -> Tensor:
    return grad.unsqueeze(0).sum(tuple(range(grad.dim())), dtype=torch.float32)


def _reads(*args: Any) -> tuple[checks.Named, checks.Named]:
    names = ("input", "input_scale", "weight", "weight_scale", "weight_block_scale")
    return {}, {**dict(zip(names, args)), "bias": args[6]}


def _allocate_decoded(*args: Any) -> Tensor:
    weight, (first, count, dtype) = Matrix(*args[:4]), args[4:]
    rows, width = weight.checked_shape(weight.data.device)
    if not 0 <= first <= first + count <= rows:
        raise ValueError(f"count must leave the rows inside the weight's {rows}")
    return weight.data.new_empty((count, width), dtype=_DTYPES[dtype] or torch.float32)


def _decode(*args: Any) -> Tensor:
    return _allocate_decoded(*args).copy_(Matrix(*args[:4]).decode(*args[4:6]))


quantized_linear = define(
    "linear",
    f"quantized_linear({_INPUTS}) -> Tensor",
    cpu=product,
    fake=allocate,
    gradient=Gradient(_save, _backward),
)
quantized_linear_out = OutForm(allocate, _reads, product, quantized_linear).define(
    "linear", f"quantized_linear_out(Tensor(a!) out, {_INPUTS}) -> ()"
)
decode_weight = define(
    "linear",
    f"decode_weight({SCHEMA}, int first, int count, int dtype) -> Tensor",
    cpu=_decode,
    fake=_allocate_decoded,
    gradient=None,
)
