"""Ops that write FP8 or FP4, each in one launch. None is differentiable.

Each equals `quantize` of its unquantised op, bit for bit. `out` is a `Quantized` whose tensors
are filled in place of new ones.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ._effects import mark_written, needs_gradient
from ._operators import checks, quantizing
from ._options import ACTIVATIONS, CENTERED, ROUNDINGS, SILU, choose
from .formats import FP8, Buffer, Format
from .quantized import Quantized

Tensors = dict[str, Tensor]

_E8M0 = torch.float8_e8m0fnu


def quantize(input: Tensor, format: Format, *, out: Quantized | None = None) -> Quantized:
    """Quantises the rows of `input`."""
    tensors = _provide(_buffers(format, input.shape), input, out)
    quantizing.quantize(*_destination(tensors), input, *format._encoding())
    return _result(format, tensors, out)


def rmsnorm_quant(
    input: Tensor,
    weight: Tensor | None,
    format: Format,
    eps: float = 1e-6,
    *,
    bias: Tensor | None = None,
    weight_offset: float = 0.0,
    rounding: str = "once",
    residual: Tensor | None = None,
    inplace: bool = False,
    keep_normed: bool = False,
    out: Quantized | None = None,
) -> Quantized:
    """Quantises `rmsnorm(input + residual)`. With `inplace`, `residual` receives the sum."""
    options = (eps, weight_offset, choose("rounding", rounding, ROUNDINGS))
    return _norm_quant(input, weight, bias, residual, options, format, inplace, keep_normed, out)


def layernorm_quant(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    format: Format,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    rounding: str = "once",
    residual: Tensor | None = None,
    inplace: bool = False,
    keep_normed: bool = False,
    out: Quantized | None = None,
) -> Quantized:
    """Quantises `layernorm(input + residual)`. With `inplace`, `residual` receives the sum."""
    options = (eps, weight_offset, CENTERED | choose("rounding", rounding, ROUNDINGS))
    return _norm_quant(input, weight, bias, residual, options, format, inplace, keep_normed, out)


def act_and_mul_quant(
    input: Tensor,
    format: Format,
    *,
    up: Tensor | None = None,
    activation: str = "silu",
    out: Quantized | None = None,
) -> Quantized:
    """Quantises `act(gate) * up`, for "silu", "gelu" or "gelu_tanh"."""
    kind = choose("activation", activation, ACTIVATIONS)
    tensors = _provide(_buffers(format, checks.gated_shape(input, up)), input, out)
    quantizing.act_and_mul_quant(*_destination(tensors), input, up, kind, *format._encoding())
    return _result(format, tensors, out)


def silu_and_mul_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    """vLLM's op: writes `silu_and_mul(input) / scale` to `out`, in e4m3fn or e4m3fnuz."""
    checks.required("scale", scale)
    if out.dtype not in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        raise ValueError(f"out must be float8_e4m3fn or float8_e4m3fnuz, not {out.dtype}")
    checks.has_shape("out", out, checks.gated_shape(input, None))
    checks.has_device("out", out, input.device)
    encoding = FP8(scale=scale)._encoding()
    if out.is_contiguous():
        quantizing.act_and_mul_quant(out, None, None, input, None, SILU, *encoding)
        mark_written(out)
    else:
        checks.before_copy({"out": out}, out, {"input": input, "scale": scale})
        dense = out.new_empty(out.shape)
        quantizing.act_and_mul_quant(dense, None, None, input, None, SILU, *encoding)
        out.copy_(dense)


def _norm_quant(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    options: tuple[float, float, int],
    format: Format,
    inplace: bool,
    keep_normed: bool,
    out: Quantized | None,
) -> Quantized:
    if inplace and residual is None:
        raise ValueError("inplace needs a residual to receive the sum")
    if inplace and needs_gradient(residual):
        raise ValueError("residual requires a gradient, so a producer cannot write it in place")

    buffers = _buffers(format, input.shape)
    if not options[2] & CENTERED and (out is None or getattr(out, "rms", None) is not None):
        buffers["rms"] = Buffer((*input.shape[:-1], 1), torch.float32)
    if keep_normed:
        buffers["normed"] = Buffer(input.shape, input.dtype)
    if residual is not None and not inplace:
        buffers["residual"] = Buffer(input.shape, residual.dtype)
    tensors = _provide(buffers, input, out)
    if residual is not None and inplace:
        tensors["residual"] = residual

    extras = (tensors.get("rms"), tensors.get("normed"), tensors.get("residual"))
    inputs = (input, weight, bias, residual)
    quantizing.norm_quant(*_destination(tensors), *extras, *inputs, *options, *format._encoding())
    if inplace:
        mark_written(residual)
    return _result(format, tensors, out)


def _buffers(format: Format, shape: tuple[int, ...]) -> dict[str, Buffer]:
    if not isinstance(format, Format):
        raise ValueError(f"format must be FP8(), NVFP4(), MXFP8() or MXFP4(), not {format!r}")
    checks.has_rows(shape)
    return format._buffers(tuple(shape[:-1]), shape[-1])


def _provide(buffers: dict[str, Buffer], input: Tensor, out: Quantized | None) -> Tensors:
    """The tensors to write: those of `out`, or new ones."""
    if out is None:
        tensors = {name: _allocate(buffer, input) for name, buffer in buffers.items()}
    elif isinstance(out, Quantized):
        tensors = {name: _fit(f"out.{name}", getattr(out, name), buffers[name]) for name in buffers}
    else:
        raise ValueError(f"out must be a Quantized, not {type(out).__name__}")
    blocks = buffers.get("block_scale")
    if blocks is not None and blocks.dtype == _E8M0 and torch.compiler.is_compiling():
        # Inductor cannot lower an operator that writes e8m0, so it writes bytes for `_as_e8m0`.
        tensors["block_scale"] = input.new_empty(blocks.shape, dtype=torch.uint8)
    return tensors


def _as_e8m0(codes: Tensor, out: Quantized | None) -> Tensor:
    if out is None or out.block_scale is None:
        return codes.view(_E8M0)
    out.block_scale.view(torch.uint8).copy_(codes)
    return out.block_scale


def _column_major_strides(shape: tuple[int, ...]) -> list[int]:
    leading = shape[:-1]
    return [math.prod(leading[dim + 1 :]) for dim in range(len(leading))] + [math.prod(leading)]


def _allocate(buffer: Buffer, input: Tensor) -> Tensor:
    if buffer.column_major:
        strides = _column_major_strides(buffer.shape)
        return input.new_empty_strided(buffer.shape, strides, dtype=buffer.dtype)
    return input.new_empty(buffer.shape, dtype=buffer.dtype)


def _fit(name: str, tensor: Tensor, buffer: Buffer) -> Tensor:
    checks.required(name, tensor)
    checks.has_dtype(name, tensor, buffer.dtype)
    checks.has_shape(name, tensor, buffer.shape)
    if buffer.column_major:
        if not tensor.movedim(-1, 0).is_contiguous():
            raise ValueError(f"{name} must be column-major, as scale_layout says")
    elif not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous")
    return tensor


def _destination(tensors: Tensors) -> tuple[Tensor, Tensor | None, Tensor | None]:
    return tensors["data"], tensors.get("scale"), tensors.get("block_scale")


def _result(format: Format, tensors: Tensors, out: Quantized | None) -> Quantized:
    if "block_scale" in tensors and tensors["block_scale"].dtype == torch.uint8:
        tensors["block_scale"] = _as_e8m0(tensors["block_scale"], out)
    given_scale = format._encoding().given_scale
    fields = {"scale": given_scale, **tensors}
    if out is not None:
        mark_written(*tensors.values())
        names = ("scale", "block_scale", "rms", "residual", "normed")
        if out.format == format and all(getattr(out, name) is fields.get(name) for name in names):
            return out
    return Quantized(format, **fields)  # type: ignore[arg-type]
