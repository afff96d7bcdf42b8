"""Makes one of the sweep's calls that multiply by a weight."""

from __future__ import annotations

import functools
import math

import torch
from ops.families.experts.mixtures import GPT_OSS, Routing
from ops.support.formats import ALL_FORMATS
from ops.support.shapes import PLANS_WITH_GB10
from ops.support.tensors import FP32

import normkern as nk
from normkern._codes.encoding import Encoding
from normkern._dispatch.limits import impose_limits
from normkern.ops.activation.options import Gating
from normkern.ops.linear import joined, operators, search
from normkern.ops.linear.weights import DTYPES, packed
from normkern.ops.quantize.product import scaled_product


def launch_product(call, device, make_buffer, empty_buffer):
    tensor = functools.partial(_tensor, call, device, make=make_buffer)
    weight = _weight(ALL_FORMATS[call.format], (call.options["weight_rows"], call.width), tensor)
    impose_limits(weight.data, *PLANS_WITH_GB10[call.plan])
    rows, dtype = len(weight.data), call.dtypes["input"]
    if call.op == "decode_weight":
        return [operators.decode_weight(*packed(weight), 1, rows - 1, DTYPES[dtype])]
    input = tensor((call.rows, call.width), dtype)
    if call.op == "search_nvfp4":
        return list(search.search_nvfp4(input, tensor((1,), FP32)))
    if dtype == torch.float8_e4m3fn:
        input = nk.Quantized(nk.FP8(), input, tensor((call.rows, 1), FP32))
    bias = tensor((rows,), call.dtypes["bias"])
    if call.op == "scaled_product":
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
            return []  # PyTorch has no such product there.
        return [scaled_product(input.data, input.scale, weight.data, weight.scale, bias, False)]
    if call.op != "quantized_linear":
        return _launch_layers(call.op, input, weight, bias)
    out = tensor((call.rows, rows), bias.dtype, make=empty_buffer)
    return [nk.quantized_linear(input, weight, bias, out=out, out_dtype=out.dtype)]


def _launch_layers(op, input, weight, bias):
    *tensors, bits = packed(weight)
    layers = [*tensors, bias, *tensors, None]
    if op == "gated_linear":  # The noise is far from zero, and would overflow without a limit.
        return [joined.gated_linear(input, *layers, bits, *Gating(limit=0.25).pack())]
    rows = (input, None) if isinstance(input, torch.Tensor) else (input.data, input.scale)
    return list(joined.joined_linear(*rows, *layers, *layers[:4], bits, DTYPES[bias.dtype]))


def launch_experts(call, device, make_buffer, empty_buffer):
    tensor, options = functools.partial(_tensor, call, device, make=make_buffer), call.options
    dtype, (experts, inner) = call.dtypes["input"], options["stack"]
    arguments = {"input": tensor((call.rows, call.width), dtype)}
    impose_limits(arguments["input"], *PLANS_WITH_GB10[call.plan])

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        index = Routing(call.rows, options["top"], experts, "with strays").index(
            call.dtypes["index"]
        )
    arguments["index"] = index.to(device)
    arguments["routing_weights"] = tensor(index.shape, call.dtypes["routing_weights"])
    for name, (rows, width) in {
        "gate_up": (2 * inner, call.width),
        "down": (call.width, inner),
    }.items():
        if call.format == "plain":
            arguments[name] = tensor((experts, rows, width), dtype)
        elif call.format == "transposed":
            arguments[name] = tensor((experts, width, rows), dtype).mT
        else:
            arguments[name] = _weight(ALL_FORMATS[call.format], (experts, rows, width), tensor)
        if "bias" in call.dtypes:
            arguments[f"{name}_bias"] = tensor((experts, rows), call.dtypes["bias"])
    # The noise is far from zero, so without a limit its sums would overflow fp16.
    gating = {**(GPT_OSS if options["gate"] == "even" else {}), "limit": 0.25}
    out = tensor((call.rows, call.width), dtype, make=empty_buffer)
    return [nk.routed_experts(**arguments, **gating, out=out)]


def _tensor(call, device, shape, dtype, make):
    """It ends where its buffer does, so that memcheck sees one byte too many."""
    return make(call.offset + math.prod(shape), dtype, device)[call.offset :].view(shape)


def _weight(format, shape, tensor):
    encoding = Encoding.unpack(*format._pack())
    parts = {} if encoding.given_scale is None else {"scale": tensor((1,), FP32)}
    for name, buffer in encoding.buffers(shape).items():
        if buffer.column_major:
            parts[name] = tensor((buffer.shape[-1], *buffer.shape[:-1]), buffer.dtype).movedim(
                0, -1
            )
        else:
            parts[name] = tensor(buffer.shape, buffer.dtype)
    return nk.Quantized(format, **parts)
