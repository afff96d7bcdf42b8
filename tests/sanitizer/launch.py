"""Makes one call of the sweep. It launches one row kernel of normkern's and none of PyTorch's."""

from __future__ import annotations

import functools

import torch
from ops.cases import ALL_FORMATS, PLANS, format_on
from ops.compare import named

import normkern as nk
from normkern._operators.activation import act_and_mul_backward
from normkern._operators.limits import impose_limits
from normkern._operators.norm_autograd import norm_backward
from normkern._options import CENTERED, SILU

PARAMETERS = ("weight", "bias", "input_scale")


def random_buffer(size, dtype, device):
    """All of it is initialised, as a ragged load may read the two bytes before a row."""
    return _noise(dtype)[:size].to(device, copy=True)


def empty_buffer(size, dtype, device):
    return torch.empty(size, dtype=dtype, device=device)


def launch(call, device, make_buffer=random_buffer):
    """Returns the tensors that the call wrote."""

    def tensor(name, make):
        shape = (call.width,) if name in PARAMETERS else (call.rows, call.width)
        # It ends where its buffer does, so that memcheck sees one byte too many.
        buffer = make(call.offset + torch.Size(shape).numel(), call.dtypes[name], device)
        return buffer[call.offset :].view(shape)

    def gradient(name):
        return tensor(name, empty_buffer) if name in call.dtypes else None

    inputs = {name: tensor(name, make_buffer) for name in call.dtypes}
    impose_limits(inputs["input"], *PLANS[call.plan])
    if call.op == "act_and_mul_backward":
        outputs = [gradient("input"), gradient("up")]
        act_and_mul_backward(*outputs, inputs["grad"], inputs["input"], inputs["up"], SILU)
    elif call.op.endswith("_backward"):
        copy = gradient("grad") if "residual" in inputs else None
        outputs = [gradient("input"), copy, *map(gradient, ("weight", "bias", "gate"))]
        read = map(inputs.get, ("grad", "residual", "input", "weight", "bias", "gate"))
        norm_backward(*outputs, *read, 1e-6, 0.0, CENTERED if "layernorm" in call.op else 0)
    else:
        outputs = _forward(call, inputs, gradient, device)
    return [output for output in outputs if output is not None]


def _forward(call, inputs, empty_like, device):
    options = dict(call.options)
    if call.format:
        options["format"] = _format(call.format, device)
    if "residual" in inputs:
        # A streamed row reads its sum back. In a new tensor, the two bytes before an odd row
        # might not be written yet, which is harmless but would be reported.
        options["inplace"] = call.offset > 0 or call.width % 2 == 1
    elif call.op in ("rmsnorm", "layernorm", "silu_and_mul") and "out_dtype" not in options:
        options["out"] = empty_like("input")
    return named(getattr(nk, call.op)(**inputs, **options)).values()


@functools.cache
def _format(name, device):
    return format_on(device, ALL_FORMATS[name])


@functools.cache
def _noise(dtype):
    # The mean drifts, so that only some rows take LayerNorm's second pass.
    drift = 2 * torch.sin(torch.arange(2**19) / 1500) + 1
    return (torch.randn(2**19, generator=torch.Generator().manual_seed(0)) + drift).to(dtype)
