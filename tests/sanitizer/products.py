"""Makes one of the sweep's calls that take a quantised weight."""

from __future__ import annotations

import math

import torch
from ops.support.formats import ALL_FORMATS
from ops.support.shapes import PLANS
from ops.support.tensors import FP32

import normkern as nk
from normkern._codes.encoding import Encoding
from normkern._dispatch.limits import impose_limits
from normkern.ops.linear import operators
from normkern.ops.linear.weights import DTYPES, packed


def launch_product(call, device, make_buffer, empty_buffer):
    def tensor(shape, dtype, make=make_buffer):
        # It ends where its buffer does, so that memcheck sees one byte too many.
        return make(call.offset + math.prod(shape), dtype, device)[call.offset :].view(shape)

    weight = _weight(ALL_FORMATS[call.format], call.options["weight_rows"], call.width, tensor)
    impose_limits(weight.data, *PLANS[call.plan])
    rows, dtype = len(weight.data), call.dtypes["input"]
    if call.op == "decode_weight":
        return [operators.decode_weight(*packed(weight), 1, rows - 1, DTYPES[dtype])]
    input = tensor((call.rows, call.width), dtype)
    if dtype == torch.float8_e4m3fn:
        input = nk.Quantized(nk.FP8(), input, tensor((call.rows, 1), FP32))
    bias = tensor((rows,), call.dtypes["bias"])
    out = tensor((call.rows, rows), bias.dtype, empty_buffer)
    return [nk.quantized_linear(input, weight, bias, out=out, out_dtype=out.dtype)]


def _weight(format, rows, width, tensor):
    encoding = Encoding.unpack(*format._pack())
    parts = {} if encoding.given_scale is None else {"scale": tensor((1,), FP32)}
    for name, buffer in encoding.buffers((rows, width)).items():
        if buffer.column_major:
            parts[name] = tensor(buffer.shape[::-1], buffer.dtype).T
        else:
            parts[name] = tensor(buffer.shape, buffer.dtype)
    return nk.Quantized(format, **parts)
