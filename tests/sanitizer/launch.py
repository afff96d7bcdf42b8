"""Makes one call of the sweep. It runs one operator, and no kernel of PyTorch's but a matmul."""

from __future__ import annotations

import functools
import math

import torch
from ops.support.compare import named
from ops.support.formats import ALL_FORMATS, format_on
from ops.support.shapes import PLANS
from ops.support.tensors import FP32

import normkern as nk
from normkern._dispatch.checks import FLOATS
from normkern._dispatch.limits import impose_limits
from normkern.ops import layernorm, rmsnorm
from normkern.ops.activation import operators as activation
from normkern.ops.activation.options import Gating
from normkern.ops.cache import write_cache
from normkern.ops.groupnorm import biased, groups
from normkern.ops.groupnorm.options import SILU
from normkern.ops.modulation import gradients as modulation
from normkern.ops.modulation.fused import modulated_norm
from normkern.ops.norm import gradients
from normkern.ops.rope import fused
from normkern.ops.rope.options import Rotation

from .products import launch_experts, launch_product

PARAMETERS = ("weight", "bias", "input_scale", "scale", "shift")
TABLES = ("cos", "sin")
NOISE = 2**20


def random_buffer(size, dtype, device):
    """All of it is initialised, as a ragged load may read the two bytes before a row."""
    return _noise(dtype)[:size].to(device, copy=True)


def empty_buffer(size, dtype, device):
    return torch.empty(size, dtype=dtype, device=device)


def launch(call, device, make_buffer=random_buffer):
    """Returns the tensors that the call wrote."""
    if call.op == "routed_experts":
        return launch_experts(call, device, make_buffer, empty_buffer)
    if "weight_rows" in call.options:
        return launch_product(call, device, make_buffer, empty_buffer)

    def tensor(name, make=make_buffer):
        shape = _shape(call, name)
        # It ends where its buffer does, so that memcheck sees one byte too many.
        dtype = call.dtypes["input" if name == "out" else name]
        return make(call.offset + math.prod(shape), dtype, device)[call.offset :].view(shape)

    inputs = {name: tensor(name) for name in call.dtypes}
    impose_limits(inputs["input"], *PLANS[call.plan])
    if "layout" in call.options:
        outputs = _over_channels(call, inputs, tensor("out", empty_buffer), make_buffer)
    elif call.op == "write_cache":
        outputs = _write_cache(inputs["input"], *(tensor("out", empty_buffer) for _ in "kv"))
    elif "rope" in call.op:
        outputs = _rotate(call, inputs, tensor("out", empty_buffer))
    elif call.op == "modulated_norm":
        norm = map(inputs.get, ("input", "weight", "bias", "residual", "input_scale"))
        options = (1e-6, 0.0, 0, call.options["centered"])
        outputs = modulated_norm(*norm, *options, inputs["scale"], inputs["shift"], 1.0, True)
    elif call.op.endswith("_backward"):
        outputs = _backward(call, inputs)
    else:
        outputs = _forward(call, inputs, tensor("out", empty_buffer), device)
    return [output for output in outputs if output is not None]


def _shape(call, name):
    if layout := call.options.get("layout"):
        pixels = call.options["pixels"]
        channels = call.width // pixels if layout == "group" else call.width
        if name in PARAMETERS:
            return (channels,)
        samples = call.rows if layout == "group" else 1
        return (samples, pixels, channels) if layout == "last" else (samples, channels, pixels)
    if head := call.options.get("head_width"):
        if name == "weight":
            return (call.width if "across_heads" in call.options else head,)
        return call.rows, 1 if name in TABLES else call.width // head, head
    if name in PARAMETERS:
        return (call.width,)
    if name in TABLES:
        columns = _rotary_dim(call) // (2 if call.options["tables"] == "half" else 1)
        return call.rows, *([call.options["heads"]] if "heads" in call.options else []), columns
    if call.op == "modulation_backward":
        return 2, call.rows, call.width
    packed = name == "input" and "gate" in call.options
    return call.rows, call.width * (2 if packed else 1)


def _rotary_dim(call):
    width = call.width // call.options.get("heads", 1)
    return (max(width // 16 * 8, 2) if call.options["tables"] == "partial" else width) // 2 * 2


def _forward(call, inputs, out, device):
    options = dict(call.options)
    if call.format:
        options["format"] = _format(call.format, device)
    if "norm" in call.op and "residual" in inputs:
        # A streamed row reads its sum back. In a new tensor, the two bytes before an odd row
        # might not be written yet, which is harmless but would be reported.
        options["inplace"] = call.offset > 0 or call.width % 2 == 1
    elif not (call.format or "gate" in inputs or "out_dtype" in options):
        options["out"] = out
    return named(getattr(nk, call.op)(**inputs, **options)).values()


def _backward(call, inputs):
    if call.op == "act_and_mul_backward":
        tensors = map(inputs.get, ("grad", "input", "up"))
        return activation.backward(*tensors, *Gating(**call.options).pack(), True, "up" in inputs)
    if call.op == "modulation_backward":
        # The last stripe is short, and the longer ones take more than one step.
        tensors, stripes = map(inputs.get, ("grad", "input", "scale")), call.rows // 6 + 2
        stripes = call.rows if call.width == 512 else stripes  # A parameter for each token.
        dtypes = (FLOATS.index(dtype) for dtype in (call.dtypes["input"], FP32, FP32))
        return modulation.backward(*tensors, 1.0, stripes, *dtypes)
    bits = {
        "input": gradients.ROWS,
        "weight": gradients.WEIGHT,
        "bias": gradients.BIAS,
        "gate": gradients.GATE,
        "residual": gradients.ROWS_AS_GRAD,
    }
    wanted = sum(bit for name, bit in bits.items() if name in inputs)
    tensors = map(inputs.get, ("grad", "residual", "input", "weight", "bias", "gate"))
    family = layernorm if "layernorm" in call.op else rmsnorm
    return family.operators.gradients.backward(*tensors, 1e-6, 0.0, 0, wanted)


def _over_channels(call, inputs, out, make_buffer):
    x, weight, bias, grad = map(inputs.get, ("input", "weight", "bias", "grad"))
    if call.op in ("rmsnorm", "layernorm"):
        return [getattr(nk, call.op)(x.mT, weight, bias=bias, out=out.view(x.mT.shape))]
    count = 1
    if call.options["layout"] == "last":
        x, out, grad = (None if tensor is None else tensor.mT for tensor in (x, out, grad))
        count = math.gcd(call.width, 4)
    if call.op == "channel_rmsnorm":
        options = {key: call.options[key] for key in ("eps_on", "rounding") if key in call.options}
        return [nk.channel_rmsnorm(x, weight, bias=bias, activation="silu", out=out, **options)]
    arguments = (x, weight, bias, count, 1e-5, SILU)
    if call.op == "biased_add":
        biased.biased_add(x, weight, grad, bias)
        return [x]
    if call.op == "biased_groupnorm":
        shift = make_buffer(x.shape[:2].numel(), x.dtype, x.device).view(x.shape[:2])
        biased.biased_groupnorm(*arguments, bias, shift)
        return [x]
    if call.op == "groupnorm":
        return groups.groupnorm(*arguments)
    moments = make_buffer(len(x) * count * 2, FP32, x.device).view(len(x), count, 2)
    return groups.backward(grad, moments, *arguments, True, True, True)


def _write_cache(rows, keys, values):
    """The caches have one slot, so all of them is written."""
    token, keys, values = (each[None, :, None] for each in (rows, keys, values))
    write_cache(keys, values, token, token, torch.tensor([5]).to(rows.device), 2)
    return keys, values


def _rotate(call, inputs, out):
    options, cos, sin = call.options, inputs["cos"], inputs["sin"]
    if "head_width" in options:
        keywords = {key: options[key] for key in ("pairing", "across_heads") if key in options}
        return [getattr(nk, call.op)(**inputs, **keywords, out=out)]
    if options["tables"] == "interleaved":
        cos, sin = cos[..., 0::2], sin[..., 1::2]
    rotation = {"pairing": options["pairing"], "rotary_dim": _rotary_dim(call)}
    if call.op == "rope":
        return [nk.rope(inputs["input"], cos, sin, **rotation, out=out)]
    norm = (inputs["input"], inputs["weight"], 1e-6, 0.0, 0, options.get("heads", 0))
    arguments = (*norm, cos, sin, *Rotation(**rotation).pack())
    if call.op == "rmsnorm_rope":
        return [fused.run(out, *arguments)]
    return fused.backward(inputs["grad"], *arguments, True)


@functools.cache
def _format(name, device):
    return format_on(device, ALL_FORMATS[name])


@functools.cache
def _noise(dtype):
    # The mean drifts, so that only some rows take LayerNorm's second pass.
    drift = 2 * torch.sin(torch.arange(NOISE) / 1500) + 1
    return (torch.randn(NOISE, generator=torch.Generator().manual_seed(0)) + drift).to(dtype)
